"""Makes the kernels of one fused group."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from samediff.compiler.cpu.backend import anchored, partial_sums
from samediff.compiler.ir.buffers import Buffer, estimate_count
from samediff.compiler.ir.expressions import Apply, Constant, Guarded, Indexed, Load, Store
from samediff.compiler.ir.ops import PartialSums, Result, RowMajor
from samediff.compiler.passes.elements import Elements, loop_index, loop_symbols
from samediff.compiler.passes.fusion import Group
from samediff.compiler.passes.layout import buffer_for, leading_offset, whole_buffer
from samediff.compiler.passes.row_cache import Keeping, worth_keeping
from samediff.compiler.passes.spec_builder import Filler
from samediff.core.sizes import Size, symbols_in
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import Add, Maximum, Minimum, Multiply
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.reductions import Cumulative
from samediff.ops.primitives.slicing import Concat

_COMBINING = {"add": Add(), "multiply": Multiply(), "maximum": Maximum(), "minimum": Minimum()}


class Generator(Filler):
    """It knows which kernels each kind of group needs."""

    def result_of(self, node: Node, group: Group) -> Buffer:
        if group.anchor is not None:
            return anchored(self, node, group.anchor, group.views)
        if isinstance(node.op, Concat):
            return self._concatenated(node.op, node.inputs, node.outputs[0])
        if isinstance(node.op, PartialSums):
            return partial_sums(self, node)
        if isinstance(node.op, Scatter):
            return self._scattered(node.op, *node.inputs)
        if isinstance(node.op, Cumulative):
            return self._accumulated(node.op, node.inputs[0])
        y, index = node.outputs[0], self.slab.index(node.outputs[0].dims)
        elements = Elements(self.buffers)
        value = elements.computed(node, index)
        if not isinstance(node.op, Result) and (whole := whole_buffer(value, y, index)):
            return whole
        is_fixed = isinstance(node.op, RowMajor) or group.row_reductions > 0
        buffer = buffer_for(y, index, None if is_fixed else leading_offset(value, index))
        buffer = self.room.holding(buffer)
        if (kept := worth_keeping(y, group)) is not None:
            elements = Keeping(self.buffers, kept, buffer, index)
        self.fill(buffer, index, functools.partial(elements.computed, node))
        return buffer

    def _concatenated(self, op: Concat, inputs: Sequence[SDVariable], y: SDVariable) -> Buffer:
        axis, indices = op.axis % y.ndim, [loop_index(x.dims) for x in inputs]
        values = [Elements(self.buffers).at(x, index) for x, index in zip(inputs, indices)]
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
        if updates.ndim == x.ndim:
            leading = leading_offset(self.reader(updates)(index), index)
            buffer = buffer_for(x, index, leading)
        self.fill(buffer, loop_index(x.dims), self.reader(x))
        self.scatter_into(buffer, op, x, indices, updates)
        return buffer

    def scatter_into(
        self, buffer: Buffer, op: Scatter, x: SDVariable, indices: SDVariable, updates: SDVariable
    ) -> None:
        """Apply the updates to `buffer`, which holds `x`."""
        elements, index = Elements(self.buffers), loop_index(updates.dims)
        symbol, size, given, place = elements.through_indices(op, x, indices, index)
        offset, value = buffer.offset(place), elements.at(updates, index)
        if op.mode != "update":
            value = Apply(x.dtype, _COMBINING[op.mode], (Load(x.dtype, buffer, offset), value))
        statement = Indexed(x.dtype, symbol, given, size, Store(x.dtype, buffer, offset, (value,)))
        symbols = loop_symbols([index[a] for a in buffer.order] if len(index) == x.ndim else index)
        in_order = [s for s in symbols if s not in symbols_in(offset)]
        self.add_loops(symbols, [statement], in_order)

    def _accumulated(self, op: Cumulative, x: SDVariable) -> Buffer:
        """Each total is the one before it, read back from the result, and one more element."""
        axis, index, element = op.axis % x.ndim, loop_index(x.dims), self.reader(x)
        buffer = buffer_for(x, index, leading_offset(element(index), index))
        here, before = (
            (*index[:axis], x.dims[axis] - 1 - i if op.reverse else i, *index[axis + 1 :])
            for i in (index[axis], index[axis] - 1)
        )
        first = Constant(x.dtype, op.function.identity) if op.exclusive else element(here)
        operands = (
            Load(x.dtype, buffer, buffer.offset(before)),
            element(before) if op.exclusive else first,
        )
        later = Apply(x.dtype, _COMBINING[op.function.__name__], operands)
        total = Guarded(x.dtype, (index[axis] - 1,), later, first)
        store = Store(x.dtype, buffer, buffer.offset(here), (total,))
        symbols = loop_symbols([index[a] for a in buffer.order])
        self.add_loops(symbols, [store], loop_symbols([index[axis]]))
        return buffer
