"""The row cache: computes a costly term of a row's reduction once.

A softmax needs each power twice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.expressions import Expr, Load, Store, cost_of
from samediff.compiler.ir.indexing import Index
from samediff.compiler.passes.elements import Elements
from samediff.compiler.passes.fusion import Group
from samediff.core.dtypes import working_type
from samediff.core.sizes import Size, as_symbol
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.reductions import Reduce


class CachedTerm(NamedTuple):
    """A `term` of a reduction along the rows of `result`, which can wait in the result's memory."""

    term: SDVariable
    result: SDVariable


def worth_caching(y: SDVariable, group: Group) -> CachedTerm | None:
    for node in group.members if group.row_reductions else ():
        if isinstance(node.op, Reduce) and (term := node.inputs[0]).producer in group.members:
            op = term.producer.op if term.producer else None
            is_costly = isinstance(op, Elementwise) and cost_of(op) > 1
            fits = term.type == y.type and y.dtype == working_type(y.dtype)
            if is_costly and fits and len(term.consumers) > 1:
                return CachedTerm(term, y)
    return None


class RowCache(Elements):
    """The reduction stores each term in `buffer`. The kernel's own `index` finds it there."""

    def __init__(
        self, buffers: Mapping[SDVariable, Buffer], cached: CachedTerm, buffer: Buffer, index: Index
    ) -> None:
        super().__init__(buffers)
        self._cached, self._buffer, self._index = cached, buffer, index
        self._plain = Elements(buffers)

    def computed(self, node: Node, index: Index) -> Expr:
        if node.outputs[0] is self._cached.result and index != self._index:
            # This kernel does only part of each row, and must leave the other results alone.
            return self._plain.computed(node, index)
        return super().computed(node, index)

    def at(self, x: SDVariable, index: Sequence[Size]) -> Expr:
        is_own_row = x is self._cached.term and tuple(index[:-1]) == self._index[:-1]
        if not is_own_row or as_symbol(index[-1]) is None:
            return super().at(x, index)
        place = x.dtype, self._buffer, self._buffer.offset(index)
        if index[-1] == self._index[-1]:
            return Load(*place)
        return Store(*place, (super().at(x, index),))
