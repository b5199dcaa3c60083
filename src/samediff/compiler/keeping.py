"""Computes a costly term of a row's reduction once: a softmax needs each power twice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from samediff.compiler.buffers import Buffer
from samediff.compiler.elements import Elements, Index
from samediff.compiler.expressions import Expr, Load, Store
from samediff.compiler.fusion import Group
from samediff.compiler.kernels.operations import cost_of
from samediff.core.dtypes import working_type
from samediff.core.sizes import Size
from samediff.graph.variable import SDVariable
from samediff.ops.elementwise import Elementwise
from samediff.ops.reductions import Reduce


def worth_keeping(y: SDVariable, group: Group) -> SDVariable | None:
    """A term of a reduction along the rows of `y` that can wait in the memory of `y`."""
    for node in group.members if group.row_reductions else ():
        if isinstance(node.op, Reduce) and (term := node.inputs[0]).producer in group.members:
            op = term.producer.op if term.producer else None
            is_costly = isinstance(op, Elementwise) and cost_of(op) > 1
            fits = term.type == y.type and y.dtype == working_type(y.dtype)
            if is_costly and fits and len(term.consumers) > 1:
                return term
    return None


class Keeping(Elements):
    """The reduction stores each `term` in `buffer`. The kernel's own `index` finds it there."""

    def __init__(
        self, buffers: Mapping[SDVariable, Buffer], term: SDVariable, buffer: Buffer, index: Index
    ) -> None:
        super().__init__(buffers)
        self._term, self._buffer, self._index = term, buffer, index

    def at(self, x: SDVariable, index: Sequence[Size]) -> Expr:
        if x is not self._term:
            return super().at(x, index)
        place = x.dtype, self._buffer, self._buffer.offset(index)
        return (
            Load(*place) if tuple(index) == self._index else Store(*place, (super().at(x, index),))
        )
