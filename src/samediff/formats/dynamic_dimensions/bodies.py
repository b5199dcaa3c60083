"""Finds old sizes that cannot follow a change: in branches, loops, functions and attributes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from samediff.core.errors import SameDiffError, ShapeError
from samediff.core.sizes import Symbol, symbols_in
from samediff.core.types import TensorType, ValueType
from samediff.formats.dynamic_dimensions.roles import (
    RESHAPES,
    SIZES_INPUT,
    bodies,
    describe,
    op_type,
    settings,
)
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.inference import infer_types, located
from samediff.graph.subgraph import SubgraphStep

# None stands for a value that depends on a loop's state, or comes after a node that does not fit.
Kinds: TypeAlias = Sequence[ValueType | None]

_SLICES = ("Slice", "slice", "strided_slice")
_SIZES_INPUT = SIZES_INPUT | dict.fromkeys(_SLICES, 2)
# Old opsets of ONNX have attributes in the place of those inputs.
_SIZES_ATTRIBUTE = {"Reshape": "shape", "Slice": "ends"}


@dataclass(frozen=True)
class SizesInBodies:
    """Follows types into bodies, so that it knows a constant however the file spells it."""

    old_sizes: Mapping[Symbol, int]

    def require_none(self, model: Graph) -> None:
        for node in model.nodes:
            kinds = [x.type for x in node.inputs]
            if any(kind.symbols for kind in kinds):
                with located(describe(node)):
                    self._enter(node.op, kinds)
                    if len(kinds) == 1 and (sizes := self._old_constant(node.op, kinds)):
                        raise ShapeError(f"it has the constant {sizes} as an attribute.")

    def _enter(self, op: DynamicCustomOp, kinds: Kinds) -> None:
        for body in bodies(op):
            if op.op_name == "onnx_function":
                body.replay(kinds[: body.input_count], self._step)
                continue
            # The bodies of our own branches and loops take all inputs but the condition.
            count = getattr(op, "captured_count", len(kinds) - 1)
            captured = kinds[len(kinds) - min(count, body.input_count) :]
            body.replay([*[None] * (body.input_count - len(captured)), *captured], self._step)

    def _step(self, step: SubgraphStep, kinds: Kinds) -> Kinds:
        self._enter(step.op, kinds)
        if sizes := self._old_constant(step.op, kinds):
            raise ShapeError(
                f"{op_type(step.op)} {step.name!r} inside it has the constant {sizes}."
            )
        if len(known := [kind for kind in kinds if kind is not None]) == len(kinds):
            with contextlib.suppress(SameDiffError):
                return infer_types(step.op, known)
        return [None] * step.output_count

    def _old_constant(self, op: DynamicCustomOp, kinds: Kinds) -> list[object]:
        """The sizes that `op` is given, if they may hold an old one. Otherwise none."""
        if (kind := op_type(op)) not in _SIZES_INPUT or settings(op).get("domain"):
            return []
        sizes = list(settings(op).get(_SIZES_ATTRIBUTE.get(kind, ""), ()))
        for given in kinds[_SIZES_INPUT[kind] :][:1]:
            if isinstance(given, TensorType) and given.known is not None:
                sizes = given.elements.ravel().tolist()
        if isinstance(x := kinds[0], TensorType) and x.shape is not None:
            own = x.symbols & self.old_sizes.keys()
            if not x.symbols or (own and own <= symbols_in(*sizes)):
                return []
        return sizes if any(_may_hold(sizes, old, kind) for old in self.old_sizes.values()) else []


def _may_hold(sizes: Sequence[object], old: int, kind: str) -> bool:
    if old <= 1:
        return kind not in _SLICES and old == 1 and sizes[:1] == [1]
    if kind in RESHAPES and -1 in sizes:  # which would take up the change without complaint
        return any(isinstance(size, int) and size > 0 and size % old == 0 for size in sizes)
    return old in sizes
