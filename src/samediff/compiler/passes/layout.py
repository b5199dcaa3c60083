"""Chooses the order in which a result's axes lie in memory.

A result lies in memory as the largest of its inputs does. A convolution reads and writes
channels-last, so that layout spreads through a network with no transposes.
"""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.ir.buffers import Buffer, flat_index
from samediff.compiler.ir.expressions import Expr, Load
from samediff.compiler.ir.indexing import Index, loop_symbols, reshaped
from samediff.compiler.ir.strides import in_memory_order, main_load
from samediff.core.sizes import Size, product
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.shapes import Permute, inverse_permutation


def whole_buffer(value: Expr, x: SDVariable, index: Index) -> Buffer | None:
    """The buffer that holds all of `x` in row-major order, if `value` shows that one does."""
    if not isinstance(value, Load) or value.offset != flat_index(index, x.dims):
        return None
    is_whole = product(value.buffer.shape) == product(x.dims)
    return Buffer.row_major(x.dtype, x.dims, value.buffer.owner) if is_whole else None


def leading_offset(value: Expr, index: Index) -> Size | None:
    load = main_load([value], loop_symbols(index))
    return None if load is None else load.offset


def buffer_for(y: SDVariable, index: Index, offset: Size | None) -> Buffer:
    """A buffer whose axes are in the order in which `offset` steps along those of `index`."""
    if offset is None:
        return Buffer.row_major(y.dtype, y.dims)
    axes = {symbol: axis for axis, i in enumerate(index) for symbol in loop_symbols([i])}
    moving = (axes[symbol] for symbol in in_memory_order(list(axes), offset))
    order = (next(moving) if axis in axes.values() else axis for axis in range(len(index)))
    return Buffer(y.dtype, y.dims, tuple(order))


def through_views(index: Index, views: Sequence[Node]) -> Index:
    """Where an element ends up after these reshapes and permutes, the last of which comes first."""
    for view in reversed(views):
        if isinstance(view.op, Permute):
            index = tuple(index[axis] for axis in view.op.axes)
        else:
            index = reshaped(index, view.inputs[0].dims, view.outputs[0].dims)
    return index


def before_views(index: Index, views: Sequence[Node]) -> Index:
    """The inverse of `through_views`."""
    for view in views:
        if isinstance(view.op, Permute):
            index = tuple(index[axis] for axis in inverse_permutation(view.op.axes))
        else:
            index = reshaped(index, view.outputs[0].dims, view.inputs[0].dims)
    return index
