"""Finds constants that an exporter may have worked out from a size that `shapes=` now changes.

A file does not say where a number came from, so one that fits such a size, in a place where that
would make sense, is refused.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Set
from typing import Any

import numpy as np

from samediff.core.dtypes import Array, is_float
from samediff.core.errors import SameDiffError, ShapeError
from samediff.core.sizes import Size, Substitution, Symbol, symbols_in
from samediff.core.types import TensorType
from samediff.formats.dynamic_dimensions.change import ShapeChange
from samediff.formats.dynamic_dimensions.reshapes import WithDynamicSizes
from samediff.formats.dynamic_dimensions.roles import (
    bodies,
    constant_of,
    describe,
    is_among,
    op_type,
    settings,
)
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.evaluation import evaluate_op
from samediff.graph.graph import Graph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.sources import Literal

_SCALING = {"Div", "Mul", "Mod", "divide", "true_divide", "multiply"}
_SCALING |= {"floordiv", "floormod", "truncatediv", "truncatemod"}
# The input that counts elements.
_COUNTING = {"Expand": 1, "Tile": 1, "TopK": 1, "Range": 1, "ConstantOfShape": 0}
_COUNTING |= {"broadcast_to": 1, "tile": 1, "top_k": 1, "range": 1, "sequence_mask": 1}
_SUMS = ("sum", "matmul", "gemm", "contract", "tensordot", "reducel", "reducenorm", "sqnorm")
# Smaller numbers are everywhere, so they count only beside a sum over a dimension of their size.
_LEAST_SIZE = 3
# How many nodes may lie between a reduction and the factor that belongs to it.
_REACH = 6


def require_no_derived_constants(model: Graph, change: ShapeChange, compared: Set[Symbol]) -> None:
    """The `compared` dimensions are batches whose examples are known to stay apart."""
    finder = _Finder(change, compared)
    for node in model.nodes:
        if node not in model.gradient_nodes:
            for reason in finder.doubts(node):
                raise ShapeError(reason, describe(node))


class _Finder:
    """Is shown the nodes of one graph, in order."""

    def __init__(self, change: ShapeChange, compared: Set[Symbol]) -> None:
        self._change = change
        self._changed = change.old_sizes.keys()
        self._lengths = self._changed - compared
        # The sizes of the lengths, and the number of elements that they span together.
        sizes = [change.old_sizes[symbol] for symbol in self._lengths]
        self._sizes = {n for n in (*sizes, math.prod(sizes)) if n >= _LEAST_SIZE}

    def doubts(self, node: Node) -> Iterator[str]:
        for number in self._derived(node):
            yield (
                f"it has the constant {number:g}, which may have been computed from a size that "
                "changes, and would keep its value."
            )
        if node.inputs and self._axes(node.inputs[0], self._changed):
            yield from self._picks_of_the_end(node)
            yield from self._resizing(node)

    def _derived(self, node: Node) -> Iterator[float]:
        kind = op_type(node.op)
        constants = [constant_of(x) for x in node.inputs]
        if kind in _SCALING and len(constants) == 2:
            for constant, x in zip(constants, node.inputs[::-1]):
                if constant is not None and constant_of(x) is None:
                    found = [*_among(constant, _with_inverses(self._factors(node, x)))]
                    yield from found if len(found) == constant.size else ()
        elif kind in ("Sub", "subtract") and not is_float(node.outputs[0].dtype):
            # A position that is counted back from the end.
            if constants[1] is None:
                yield from _among(constants[0], {n - k for n in self._sizes for k in (0, 1)})
        elif kind in ("TopK", "top_k") and self._keeps_lengths(node):
            return
        elif kind in _COUNTING:
            yield from _among(_at(constants, _COUNTING[kind]), self._sizes)
        elif is_among(node, "pool") and node.inputs:
            x = node.inputs[0]
            spans = {self._old(x.dims[axis]) for axis in self._axes(x, self._lengths)} - {1}
            yield from _among(_kernel(node.op), spans)
        elif bodies(node.op) and any(x.type.symbols & self._lengths for x in node.inputs):
            numbers = [*constants, *_literals_within(node.op)]
            for number in (x for x in numbers if x is not None and x.size == 1):
                yield from _among(number, _with_inverses(self._sizes))
                if is_float(number.dtype) and 2 in map(self._change.old_sizes.get, self._lengths):
                    yield from _among(number, (2, 0.5) if _has_sum(node.op) else ())

    # Divisors and factors

    def _factors(self, node: Node, x: SDVariable) -> set[float]:
        """The numbers by which `node` must not scale `x`."""
        factors = {*map(float, self._sizes)} - self._explained(x)
        for other in (*_neighbours(node, is_forward=False), *_neighbours(node, is_forward=True)):
            for n in self._reduced_counts(other):
                if n >= _LEAST_SIZE:  # a mean, and a variance with or without its correction
                    factors |= {n, n / (n - 1)}
                if is_among(other, *_SUMS):
                    factors |= {n, n - 1, math.sqrt(n), math.sqrt(max(n - 1, 1))}
        return factors - ({0} if is_among(node, "div") else {0, 1})

    def _explained(self, x: SDVariable) -> set[float]:
        """What fixed dimensions account for: the scale of attention, or a mean over features."""
        found = {math.sqrt(size) for size in (x.shape or ())[-1:] if isinstance(size, int)}
        if x.producer is not None and is_among(x.producer, *_SUMS) and x.type.symbols:
            for size in (x.producer.inputs[0].shape or ())[-1:]:
                if isinstance(size, int) and not self._reduced_counts(x.producer):
                    found |= {size, math.sqrt(size)}
        return found

    def _reduced_counts(self, node: Node) -> set[int]:
        """If `node` reduces a dimension that changes, how many elements went into one result."""
        counts: set[int] = set()
        if not is_among(node, *_SUMS, "reduce", "pool", "argm", "moments"):
            return counts
        y = node.outputs[0]
        kept = [y.dims[axis] for axis in self._axes(y, self._changed)]
        for x in node.inputs:
            lost = [x.dims[axis] for axis in self._axes(x, self._changed)]
            if is_among(node, "cumsum"):
                counts.update(map(self._old, lost))
            elif len(lost) > len(kept) or (is_among(node, "matmul") and self._ends_in_length(node)):
                for size in (size for size in kept if size in lost and len(lost) > 1):
                    lost.remove(size)
                sizes = [*map(self._old, lost)]
                whole, rest = (math.prod(map(self._old, z.shape or ())) for z in (x, y))
                counts.update(sizes, [math.prod(sizes)])
                if rest and whole % rest == 0 and not is_among(node, "matmul", "gemm"):
                    counts.add(whole // rest)
        return counts - {0}

    def _keeps_lengths(self, node: Node) -> bool:
        x, y = node.inputs[0], node.outputs[0]
        return self._axes(x, self._lengths) == self._axes(y, self._lengths)

    def _ends_in_length(self, node: Node) -> bool:
        return bool(symbols_in(*(node.inputs[0].shape or ())[-1:]) & self._changed)

    # Positions

    def _picks_of_the_end(self, node: Node) -> Iterator[str]:
        """An index or an end that reaches just the last element may mean that, or its number."""
        if not is_among(node, "gather", "slice") or is_among(node, "elements", "gathernd"):
            return
        x = node.inputs[0]
        for axis in self._axes(x, self._changed):
            size = self._old(x.dims[axis])
            if size == 1 and (is_among(node, "gather") or node.outputs[0].shape is None):
                continue  # the first element is as likely to be meant
            if size == 1 and node.outputs[0].ndim < x.ndim:
                continue
            grown = {s: n * (2 if s in symbols_in(x.dims[axis]) else 1) for s, n in self._olds()}
            with contextlib.suppress(SameDiffError):
                before = _last_picked(node, axis, self._change.as_in_file)
                if before == size - 1 == _last_picked(node, axis, Substitution(grown)):
                    yield (
                        f"it stops at the constant {size if is_among(node, 'slice') else before}, "
                        f"which may or may not mean the end of axis {axis}."
                    )

    def _resizing(self, node: Node) -> Iterator[str]:
        """Constant sizes may be a fixed resolution, or a multiple of the input's."""
        if isinstance(node.op, WithDynamicSizes) and op_type(node.op.op) == "Resize":
            pairs = [(new, old) for _, new, old, *_ in node.op.links if new % old and old % new]
        elif op_type(node.op) in ("resize", "image_resize") and node.outputs[0].shape is not None:
            x, y = node.inputs[0], node.outputs[0]
            sizes = [(y.dims[i], self._old(x.dims[i])) for i in self._axes(x, self._lengths)]
            pairs = [(new, old) for new, old in sizes if isinstance(new, int) and old]
            pairs = [(new, old) for new, old in pairs if new % old == 0 or new in self._sizes]
        else:
            return
        for new, old in pairs:
            yield f"it resizes {old} to the constant {new}, which may or may not grow in step."

    def _axes(self, x: SDVariable, symbols: Set[Symbol]) -> list[int]:
        return [axis for axis, size in enumerate(x.shape or ()) if symbols_in(size) & symbols]

    def _old(self, size: Size) -> int:
        """A size as it was in the file. 0 if it was dynamic there."""
        return old if isinstance(old := self._change.as_in_file(size), int) else 0

    def _olds(self) -> Iterable[tuple[Symbol, int]]:
        return self._change.old_sizes.items()


def _neighbours(node: Node, is_forward: bool) -> set[Node]:
    """The nodes on one side whose results a factor at `node` may be meant to scale."""
    found: set[Node] = set()
    edge = {node}
    for _ in range(_REACH):
        if is_forward:
            edge = {reader for n in edge for y in n.outputs for reader in y.consumers}
        else:
            edge = {x.producer for n in edge for x in n.inputs if x.producer is not None}
        edge = {n for n in edge - found if not _is_barrier(n, is_forward)}
        found |= edge
        edge = {n for n in edge if not (is_forward and is_among(n, *_SUMS, "reduce", "pool"))}
    return found


def _is_barrier(node: Node, is_forward: bool) -> bool:
    """A factor does not pass through an activation, and weights would have absorbed it."""
    has_weights = any(x.weight is not None and x.weight.array.ndim > 1 for x in node.inputs)
    is_layer = has_weights and is_among(node, "matmul", "gemm", "conv")
    is_weighted_mean = not is_forward and any(
        x.producer is not None and is_among(x.producer, "softmax") for x in node.inputs
    )
    activations = ("softmax", "sigmoid", "tanh", "erf", "gelu", "layernorm")
    return is_layer or is_weighted_mean or is_among(node, *activations)


def _last_picked(node: Node, axis: int, sized: Substitution) -> int | None:
    """The last position on `axis` that `node` reads at these sizes, if constants decide that."""
    x, *others = node.inputs
    operands = [_value(other, sized) for other in others]
    if any(value is None and isinstance(o.type, TensorType) for value, o in zip(operands, others)):
        return None
    shape = [size if isinstance(size := sized(own), int) else 2 for own in x.dims]
    positions = np.arange(shape[axis], dtype=np.int32).reshape([-1] + [1] * (x.ndim - 1 - axis))
    picked = evaluate_op(node.op, [np.broadcast_to(positions, shape), *operands])[0]
    return int(picked.max()) if picked.size else None


def _value(x: SDVariable, sized: Substitution) -> Array | None:
    if (constant := constant_of(x)) is not None:
        return constant
    if not isinstance(x.type, TensorType) or x.type.known is None:
        return None
    elements = [*map(sized, x.type.elements.flat)]
    if not all(isinstance(element, int) for element in elements):
        return None
    return np.array(elements, x.dtype).reshape(x.type.known.shape)


def _kernel(op: DynamicCustomOp) -> Array:
    own = settings(op)
    return np.array(own.get("kernel_shape") or own.get("kernel") or ())


def _ops_within(op: DynamicCustomOp) -> Iterator[DynamicCustomOp]:
    for step in (step for body in bodies(op) for step in body.steps):
        yield step.op
        yield from _ops_within(step.op)


def _literals_within(op: DynamicCustomOp) -> Iterator[Array]:
    for inner in _ops_within(op):
        own = (value for name, value in settings(inner).items() if name.startswith("value"))
        for value in (inner, *own) if op_type(inner) in ("Constant", "literal") else ():
            if isinstance(value, Literal):
                yield value.reference()[0]
            elif isinstance(value, int | float):
                yield np.array(value)


def _has_sum(op: DynamicCustomOp) -> bool:
    return any("sum" in op_type(inner).lower() for inner in _ops_within(op))


def _at(items: list[Any], position: int) -> Any:
    return items[position] if position < len(items) else None


def _with_inverses(numbers: Collection[float]) -> list[float]:
    return [*numbers, *(1 / number for number in numbers)]


def _among(values: Array | None, numbers: Collection[float]) -> Iterator[float]:
    if values is not None and values.dtype.kind != "c":
        tolerance = 4e-3 if values.dtype.itemsize == 2 and is_float(values.dtype) else 1e-6
        for value in values.astype(float).flat:
            if np.isclose(value, [*numbers], tolerance, 0).any():
                yield value
