"""Turns one fused group into kernel specs, and gives its result a layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import cast

from samediff.compiler.ir.buffers import Buffer, estimate_count, flat_index
from samediff.compiler.ir.expressions import (
    Accumulated,
    Apply,
    Constant,
    Expr,
    Guarded,
    Indexed,
    Load,
    Store,
)
from samediff.compiler.ir.indexing import Index, loop_index, loop_symbols
from samediff.compiler.ir.ops import Anchor, Result, RowMajor, Standalone
from samediff.compiler.ir.specs import Epilogue, InTurn, KernelSpec, LoopSpec, by_size
from samediff.compiler.passes.element_rules import through_indices
from samediff.compiler.passes.elements import Elements
from samediff.compiler.passes.fusion import Group
from samediff.compiler.passes.layout import (
    before_views,
    buffer_for,
    leading_offset,
    through_views,
    whole_buffer,
)
from samediff.compiler.passes.row_cache import RowCache, worth_caching
from samediff.compiler.passes.spec_builder import SpecBuilder
from samediff.core.dtypes import FLOAT32, FLOAT64, DataType
from samediff.core.sizes import Size, is_less, product, symbols_in
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import Add, Maximum, Minimum, Multiply
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.logic import Cast
from samediff.ops.primitives.reductions import Cumulative
from samediff.ops.primitives.slicing import Concat

_COMBINING = {"add": Add(), "multiply": Multiply(), "maximum": Maximum(), "minimum": Minimum()}


class GroupSpecBuilder(SpecBuilder):
    def result_of(self, node: Node, group: Group) -> Buffer:
        if group.anchor is not None:
            return self._anchored(node, group.anchor, group)
        match node.op:
            case Standalone() as op:
                buffer = Buffer.row_major(node.outputs[0].dtype, node.outputs[0].dims)
                self.specs.append(op.spec(self, buffer, *node.inputs))
                return buffer
            case Concat() as op:
                return self._concatenated(op, node.inputs, node.outputs[0])
            case Scatter() as op:
                return self._scattered(op, *node.inputs)
            case Cumulative() as op:
                return self._accumulated(op, node.inputs[0])
        return self._looped(node, group)

    def _anchored(self, node: Node, anchor: Node, group: Group) -> Buffer:
        """The result of `node`, computed in the epilogue of its `anchor`."""
        product = anchor.outputs[0]
        result = Accumulated(product.dtype, self.tile.index(product.dims))
        buffer, store = self.after_anchor(node, group, result.index, result)
        self.specs.append(
            cast(Anchor, anchor.op).spec(self, Epilogue(result, store), *anchor.inputs)
        )
        return buffer

    def after_anchor(
        self, node: Node, group: Group, index: Index, result: Expr
    ) -> tuple[Buffer, Store]:
        """A buffer for `node`, and what fills it, given its anchor's `result` at each `index`."""
        y, product = node.outputs[0], cast(Node, group.anchor).outputs[0]
        elements = Elements(self.buffers, {product: result})
        probe, place = loop_index(y.dims), through_views(index, group.views)
        order = flat_index(before_views(probe, group.views), product.dims)
        buffer = buffer_for(y, probe, None if isinstance(node.op, RowMajor) else order)
        buffer = self.room.holding(buffer)
        value = result if node is group.anchor else elements.computed(node, place)
        return buffer, Store(y.dtype, buffer, buffer.offset(place), (value,))

    def _looped(self, node: Node, group: Group) -> Buffer:
        y, index = node.outputs[0], self.tile.index(node.outputs[0].dims)
        elements = Elements(self.buffers)
        value = elements.computed(node, index)
        if not isinstance(node.op, Result) and (whole := whole_buffer(value, y, index)):
            return whole
        is_fixed = isinstance(node.op, RowMajor) or group.row_reductions > 0
        buffer = buffer_for(y, index, None if is_fixed else leading_offset(value, index))
        buffer = self.room.holding(buffer)
        if (cached := worth_caching(y, group)) is not None:
            elements = RowCache(self.buffers, cached, buffer, index)
        self.fill(buffer, index, functools.partial(elements.computed, node))
        return buffer

    def _concatenated(self, op: Concat, inputs: Sequence[SDVariable], y: SDVariable) -> Buffer:
        axis, indices = op.axis % y.ndim, [loop_index(x.dims) for x in inputs]
        values = [self.element(x, index) for x, index in zip(inputs, indices)]
        largest = max(range(len(inputs)), key=lambda i: estimate_count(inputs[i].dims))
        buffer = buffer_for(y, indices[largest], leading_offset(values[largest], indices[largest]))
        start: Size = 0
        for x, index in zip(inputs, indices):
            corner = [start if i == axis else 0 for i in range(y.ndim)]
            self.fill(buffer, index, self.reader(x), buffer.offset(corner))
            start += x.dims[axis]
        return buffer

    def _scattered(
        self, op: Scatter, x: SDVariable, indices: SDVariable, updates: SDVariable
    ) -> Buffer:
        buffer, index = Buffer.row_major(x.dtype, x.dims), loop_index(updates.dims)
        whole = loop_index(x.dims)
        if (leading := leading_offset(self.element(x, whole), whole)) is not None:
            buffer = buffer_for(x, whole, leading)
        elif updates.ndim == x.ndim:
            leading = leading_offset(self.reader(updates)(index), index)
            buffer = buffer_for(x, index, leading)
        self.fill(buffer, whole, self.reader(x))
        self.scatter_into(buffer, op, x, indices, updates, is_in_place=False)
        return buffer

    def scatter_into(
        self,
        buffer: Buffer,
        op: Scatter,
        x: SDVariable,
        indices: SDVariable,
        updates: SDVariable,
        *,
        is_in_place: bool = True,
    ) -> None:
        """Apply the updates to `buffer`, which holds `x`. In place, it touches no other element."""
        elements, index = Elements(self.buffers), loop_index(updates.dims)
        symbol, size, given, place = through_indices(op, elements.at, index, x, indices)
        offset, update = buffer.offset(place), elements.at(updates, index)
        symbols = loop_symbols([index[a] for a in buffer.order] if len(index) == x.ndim else index)
        in_order = [s for s in symbols if s not in symbols_in(offset)]

        def stored(target: Buffer, value: Expr) -> LoopSpec:
            store = Store(target.dtype, target, offset, (value,))
            return LoopSpec(symbols, [Indexed(target.dtype, symbol, given, size, store)], in_order)

        def combined(target: Buffer, value: Expr) -> LoopSpec:
            operands = Load(target.dtype, target, offset), value
            return stored(target, Apply(target.dtype, _COMBINING[op.mode], operands))

        def converted(source: Buffer, target: Buffer) -> LoopSpec:
            if is_in_place:
                return stored(target, _cast(Load(source.dtype, source, offset), target.dtype))
            flat = loop_index([product(x.dims)])
            value = _cast(Load(source.dtype, source, flat[0]), target.dtype)
            return LoopSpec(loop_symbols(flat), [Store(target.dtype, target, flat[0], (value,))])

        spec: KernelSpec = (stored if op.mode == "update" else combined)(buffer, update)
        if x.dtype == FLOAT32 and op.rounds:
            excess = op.excess_terms(x.dims, indices.dims)
            wide = Buffer.row_major(FLOAT64, (is_less(0, excess) * product(x.dims),))
            total = combined(wide, _cast(update, FLOAT64))
            long = InTurn([converted(buffer, wide), total, converted(wide, buffer)])
            spec = by_size(excess, 0, spec, long)
        self.specs.append(spec)

    def _accumulated(self, op: Cumulative, x: SDVariable) -> Buffer:
        index, element, length = loop_index(x.dims), self.reader(x), x.dims[op.axis]
        buffer = buffer_for(x, index, leading_offset(element(index), index))
        spec: KernelSpec = _running_totals(op, buffer, element)
        if x.dtype == FLOAT32:
            wide, long = Buffer.row_major(FLOAT64, x.dims), SpecBuilder(self.buffers)
            long.specs.append(_running_totals(op, wide, lambda at: _cast(element(at), FLOAT64)))
            long.fill(
                buffer, index, lambda at: _cast(Load(FLOAT64, wide, wide.offset(at)), FLOAT32)
            )
            spec = by_size(length, op.MOST_NARROW_TERMS, spec, InTurn(long.specs))
        self.specs.append(spec)
        return buffer


def _running_totals(op: Cumulative, buffer: Buffer, element: Callable[[Index], Expr]) -> LoopSpec:
    """Each total is the one before it, read back from the result, and one more element."""
    dtype, index = buffer.dtype, loop_index(buffer.shape)
    axis = op.axis % len(index)
    here, before = (
        (*index[:axis], buffer.shape[axis] - 1 - i if op.reverse else i, *index[axis + 1 :])
        for i in (index[axis], index[axis] - 1)
    )
    first = Constant(dtype, op.function.identity) if op.exclusive else element(here)
    operands = (
        Load(dtype, buffer, buffer.offset(before)),
        element(before) if op.exclusive else first,
    )
    later = Apply(dtype, _COMBINING[op.function.__name__], operands)
    total = Guarded(dtype, (index[axis] - 1,), later, first)
    store = Store(dtype, buffer, buffer.offset(here), (total,))
    symbols = loop_symbols([index[a] for a in buffer.order])
    return LoopSpec(symbols, [store], loop_symbols([index[axis]]))


def _cast(value: Expr, dtype: DataType) -> Expr:
    return Apply(dtype, Cast(dtype), (value,))
