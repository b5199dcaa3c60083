"""Makes the constant sizes of `Reshape` and `Resize` nodes follow dimensions that change.

The file is compared with itself: as it was declared, and with symbols for the sizes that change.
Each constant entry that stands for such a size then follows the input axis that has it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from samediff.core.checks import shape_text
from samediff.core.errors import ShapeError
from samediff.core.sizes import Size, Symbol, symbols_in
from samediff.core.types import TensorType
from samediff.formats.dynamic_dimensions.roles import RESHAPES, SIZES_INPUT, op_type, settings
from samediff.graph.contract.calling import as_variable
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dims, dim_product


@dataclass(frozen=True)
class WithDynamicSizes(CompositeOp):
    """`op`, with some entries of its sizes input growing in step with axes of its first input.

    Each of `links` is (entry, its declared value, the axes' declared product, *axes).
    """

    op_name = "onnx_with_freed_sizes"  # as archives spell it
    same_type_inputs = ()

    op: DynamicCustomOp
    links: tuple[tuple[int, ...], ...]

    def decompose(self, x: SDVariable, *others: SDVariable | None) -> SDVariable:
        inputs, position = [x, *others], SIZES_INPUT[op_type(self.op)]
        sizes = as_dims(as_variable(x.graph, inputs[position]))
        for entry, declared, product, *axes in self.links:
            common = math.gcd(declared, product)
            grown = dim_product([declared // common, *map(x.dim, axes)])
            sizes[entry] = grown if product == common else grown // (product // common)
        inputs[position] = as_variable(x.graph, sizes)
        return self.op(*inputs)


class Factor(NamedTuple):
    """A run of an axis. One that `is_dynamic` changes with the inputs."""

    declared: int
    is_dynamic: bool


class SizeFollower:
    """Adapts the nodes of one graph, in order. `original` is that graph as the file has it."""

    def __init__(self, original: Graph, changed: Set[Symbol]) -> None:
        self._original, self._changed = original, changed
        # Both go by the name of a node's result. A guess is a reshape that ignored the change.
        self.ops: dict[str, DynamicCustomOp] = {}
        self.guesses: set[str] = set()
        # What each axis that a Reshape merged is made of, major factor first. None if in doubt.
        self._merged: dict[Size, list[Factor] | None] = {}

    def adapted(
        self, name: str, op: DynamicCustomOp, inputs: Sequence[SDVariable]
    ) -> DynamicCustomOp:
        """The op that makes `name` of `inputs`, in the place of `op`."""
        if len(inputs) <= SIZES_INPUT.get(op_type(op), math.inf) or settings(op).get("domain"):
            return op
        node = self._original[name].producer if name in self._original else None
        if node is None or node.op != op:
            return op
        if op_type(op) in RESHAPES and self._ignores_change(inputs, node.inputs[0]):
            self.guesses.add(name)
        self.ops[name] = self._following(op, inputs, node.inputs[0], node.outputs[0])
        return self.ops[name]

    def _ignores_change(self, inputs: Sequence[SDVariable], declared: SDVariable) -> bool:
        """Whether a reshape's input may have changed dimensions that its new shape lacks."""
        if inputs[0].tensor_type.static_shape:
            return False
        own, given = inputs[0].type.symbols & self._changed, inputs[-1].type.symbols
        if own:
            return not own <= given
        return inputs[0].type != declared.type and self._changed.isdisjoint(given)

    def _following(
        self,
        op: DynamicCustomOp,
        inputs: Sequence[SDVariable],
        declared_input: SDVariable,
        declared_output: SDVariable,
    ) -> DynamicCustomOp:
        x, sizes = inputs[0], inputs[SIZES_INPUT[op_type(op)]].type
        old, result = declared_input.shape, declared_output.shape
        if not isinstance(sizes, TensorType) or sizes.known is None or not sizes.known.size:
            return op
        if x.shape is None or old is None or result is None or len(x.shape) != len(old):
            return op
        changed = {i: n for i, n in enumerate(old) if isinstance(n, int) and x.shape[i] != n}
        if not changed or symbols_in(*(x.shape[i] for i in changed)) <= sizes.symbols:
            return op
        if 0 in old[: max(changed) + 1]:  # no elements show where such a size goes
            return op
        if op_type(op) == "Resize":
            axes = [axis % x.ndim for axis in settings(op).get("axes") or range(x.ndim)]
            following = {j: [axis] for j, axis in enumerate(axes) if axis in changed}
        elif all(isinstance(size, int) for size in (*old, *result)):
            following = self._reshaped(x.shape, old, result, sizes.elements.ravel().tolist())  # type: ignore[arg-type]
        else:
            following = {0: [0]} if 0 in changed and result[:1] == old[:1] else {}
        values = sizes.elements.ravel().tolist()
        links = tuple(
            (j, values[j], math.prod(changed[i] for i in axes), *axes)
            for j, axes in following.items()
            if isinstance(values[j], int) and values[j] > 0  # 0 and -1 follow by themselves
        )
        return WithDynamicSizes(op, links) if links else op

    def _reshaped(
        self,
        new: Sequence[Size],
        old: Sequence[int],
        result: Sequence[int],
        given: Sequence[object],
    ) -> dict[int, list[int]]:
        """For each axis of the result that changes, the axes of the input that it follows."""

        def refuse() -> NoReturn:
            raise ShapeError(
                f"it is not clear where {shape_text(new)} has its dynamic dimensions once it is "
                f"reshaped from {shape_text(old)} to the constant {shape_text(result)}."
            )

        factors: list[Factor] = []
        owners: list[int] = []
        for axis, (size, declared) in enumerate(zip(new, old)):
            own = self._merged.get(size, [Factor(declared, size != declared)]) or refuse()
            factors += own
            owners += [axis] * len(own)
        rest = given.index(-1) if -1 in given else None
        places = {
            k: _place(factors, k, result, rest) for k, f in enumerate(factors) if f.is_dynamic
        }
        following: dict[int, list[int]] = {}
        for axis in sorted({owners[k] for k in places}):
            entry, *others = {place for k, place in places.items() if owners[k] == axis}
            if entry is None or others:
                refuse()
            following.setdefault(entry, []).append(axis)
        for entry, axes in following.items():
            size = (
                result[entry] * math.prod(new[i] for i in axes) // math.prod(old[i] for i in axes)
            )
            parts = _parts(factors, [k for k in places if places[k] == entry], result, entry)
            self._merged[size] = parts if self._merged.get(size, parts) == parts else None
        return following


def _edges(sizes: Sequence[int]) -> list[int]:
    """Reshaping keeps the order of elements, so a place is the product of the sizes before it."""
    return list(itertools.accumulate(sizes, operator.mul, initial=1))


def _place(
    factors: Sequence[Factor], k: int, result: Sequence[int], rest: int | None
) -> int | None:
    """The axis of `result` that takes factor `k`. `rest` is the one that was given as -1."""
    own, edges = _edges([factor.declared for factor in factors]), _edges(result)
    start, end = own[k], own[k + 1]
    around = [j for j in range(len(result)) if edges[j] <= start and end <= edges[j + 1]]
    if start != end:
        cut = [j for j in range(len(result)) if start <= edges[j] and edges[j + 1] <= end]
        return around[0] if around else rest if rest in cut else None
    # A size of 1 takes no room, so that more than one axis may touch its place.
    if units := [j for j in around if result[j] == 1]:
        peers = [i for i, f in enumerate(factors) if f.declared == 1 and own[i] == start]
        if len(peers) != len(units):
            peers = [i for i in peers if factors[i].is_dynamic]
        return units[min(peers.index(k), len(units) - 1)]
    if len(around) < 2 or rest in around:
        return rest if rest in around else next(iter(around), None)
    # Between two axes, it multiplies heads that are split off after it, and otherwise rows.
    before, after = around
    splits = edges[after + 1] not in own
    return after if splits else before


def _parts(
    factors: Sequence[Factor], dynamic: Sequence[int], result: Sequence[int], entry: int
) -> list[Factor]:
    """One axis of `result`, cut at the dynamic factors that it took."""
    own, edges = _edges([factor.declared for factor in factors]), _edges(result)
    parts, reached = [], edges[entry]
    for k in dynamic:
        if own[k] < reached or own[k + 1] > edges[entry + 1]:  # the -1 of an axis that was cut
            return [Factor(result[entry], True)]
        parts += [Factor(own[k] // reached, False), factors[k]]
        reached = own[k + 1]
    parts.append(Factor(edges[entry + 1] // reached, False))
    return [part for part in parts if part.is_dynamic or part.declared != 1]
