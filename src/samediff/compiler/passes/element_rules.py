"""One element of each primitive's result, as an expression in the elements of its inputs.

A rule takes the op, a way to read inputs, the element's index, the result and the inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from samediff.compiler.ir.buffers import flat_index
from samediff.compiler.ir.expressions import (
    Apply,
    Constant,
    Expr,
    Guarded,
    Indexed,
    Reduction,
    SizeValue,
)
from samediff.compiler.ir.indexing import Index, broadcast_index, loop_index, loop_symbols, reshaped
from samediff.compiler.ir.ops import Sizes
from samediff.core.dtypes import INT64, DataType
from samediff.core.sizes import Size, Symbol, bounds, is_nonnegative
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import AtIndices, Gather
from samediff.ops.primitives.logic import WrapIndex
from samediff.ops.primitives.padding import PadConstant, fill_value
from samediff.ops.primitives.reductions import Reduce, ReduceSum
from samediff.ops.primitives.shapes import Permute, Reshape, inverse_permutation
from samediff.ops.primitives.slicing import Slice
from samediff.ops.primitives.sources import Iota
from samediff.ops.primitives.windows import Fold, Unfold

Reader: TypeAlias = Callable[[SDVariable, Sequence[Size]], Expr]


def iota(op: Iota, at: Reader, index: Index, y: SDVariable, *_: SDVariable) -> Expr:
    return SizeValue(INT64, index[0])


def sizes(op: Sizes, at: Reader, index: Index, y: SDVariable) -> Expr:
    return _choice(y.dtype, op.elements, flat_index(index, y.dims))


def elementwise(op: Elementwise, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    return Apply(y.dtype, op, tuple(at(x, broadcast_index(index, x.dims, y.dims)) for x in xs))


def wrap_index(op: WrapIndex, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    symbol, (given, size) = Symbol("index"), elementwise(op, at, index, y, *xs).operands
    return Indexed(y.dtype, symbol, given, size, SizeValue(y.dtype, symbol.size))


def broadcast(op: object, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    return at(xs[0], broadcast_index(index, xs[0].dims, y.dims))


def reshape(op: Reshape, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    if 0 in xs[0].dims:  # no run gets as far as asking for an element
        return Constant(y.dtype, 0)
    return at(xs[0], reshaped(index, y.dims, xs[0].dims))


def permute(op: Permute, at: Reader, index: Index, y: SDVariable, x: SDVariable) -> Expr:
    return at(x, [index[position] for position in inverse_permutation(op.axes)])


def strided_slice(op: Slice, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    starts = xs[1].tensor_type.as_sizes()
    return at(xs[0], [start + i * step for start, i, step in zip(starts, index, op.steps)])


def pad(op: PadConstant, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    x, (before, after) = xs[0], (amounts.tensor_type.as_sizes() for amounts in xs[1:])
    source = [i - amount for i, amount in zip(index, before)]
    padded = [axis for axis in range(x.ndim) if (before[axis], after[axis]) != (0, 0)]
    return _within(at, x, source, padded, op.fill)


def unfold(op: Unfold, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    x, before = xs[0], xs[1].tensor_type.as_sizes()
    source, taps = list(index[: x.ndim]), index[x.ndim :]
    for i, (axis, offset) in enumerate(zip(op.axes, before)):
        source[axis] = index[axis] * op.strides[i] - offset + taps[i] * op.dilations[i]
    return at(x, source) if op.fill is None else _within(at, x, source, op.axes, op.fill)


def fold(op: Fold, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    """Each element sums the taps that lie on it, so that no two threads write to one place."""
    windows, before = xs[0], xs[1].tensor_type.as_sizes()
    source, taps, turns, margins = list(index), [], [], []
    for axis, offset, size, stride, dilation in zip(
        op.axes, before, op.kernel, op.strides, op.dilations
    ):
        position = index[axis] + offset
        (turn,) = loop_index([-(-size // stride) if dilation == 1 else size])
        if dilation == 1:  # go through the windows that reach this far, from the last
            window = position // stride - turn
            tap = position - window * stride
            margins += [size - 1 - tap] if size % stride else []
        else:
            window, tap = (position - turn * dilation) // stride, turn
            margins.append(window * stride + tap * dilation - position)
        margins += [window, windows.dims[axis] - 1 - window]
        source[axis] = window
        taps.append(tap)
        turns.append(turn)
    term = _guarded(margins, at(windows, source + taps), Constant(windows.dtype, 0))
    return _reduction(ReduceSum(), turns, term)


def reduce(op: Reduce, at: Reader, index: Index, y: SDVariable, x: SDVariable) -> Expr:
    axes, kept = op.require_axes(op.axes, x.dims), iter(index)
    terms = dict(zip(sorted(axes), loop_index([x.dims[axis] for axis in sorted(axes)])))
    outer = [next(kept) if op.keepdims or a not in axes else 0 for a in range(x.ndim)]
    body = at(x, [terms.get(axis, i) for axis, i in enumerate(outer)])
    return _reduction(op, list(terms.values()), body)


def gather(op: Gather, at: Reader, index: Index, y: SDVariable, *xs: SDVariable) -> Expr:
    symbol, size, given, place = through_indices(op, at, index, *xs)
    return Indexed(y.dtype, symbol, given, size, at(xs[0], place))


def through_indices(
    op: AtIndices, at: Reader, index: Index, x: SDVariable, indices: SDVariable
) -> tuple[Symbol, Expr, Expr, Index]:
    """For a gathered element: a symbol for its index, the limit, the index, and its place."""
    axis, batch = op.axis % x.ndim, op.batch_axes
    end, symbol = axis + indices.ndim - batch, Symbol("index", extent=x.dims[axis])
    given = at(indices, index[:batch] + index[axis:end])
    return symbol, SizeValue(INT64, x.dims[axis]), given, (*index[:axis], symbol.size, *index[end:])


def _within(
    at: Reader, x: SDVariable, index: Sequence[Size], axes: Sequence[int], fill: float
) -> Expr:
    margins = [margin for a in axes for margin in (index[a], x.dims[a] - 1 - index[a])]
    return _guarded(margins, at(x, index), Constant(x.dtype, fill_value(fill, x.dtype).item()))


def _reduction(op: Reduce, index: Sequence[Size], body: Expr) -> Expr:
    symbols = tuple(loop_symbols(index))
    return Reduction(body.dtype, op, symbols, body) if symbols else body


def _guarded(margins: Sequence[Size], value: Expr, otherwise: Expr) -> Expr:
    if any(bounds(margin)[1] < 0 for margin in margins):
        return otherwise
    open_margins = tuple(margin for margin in margins if not is_nonnegative(margin))
    return Guarded(value.dtype, open_margins, value, otherwise) if open_margins else value


def _choice(dtype: DataType, sizes: Sequence[Size], position: Size) -> Expr:
    if len(sizes) == 1:
        return SizeValue(dtype, sizes[0])
    half = len(sizes) // 2
    later = _choice(dtype, sizes[half:], position - half)
    return _guarded([half - 1 - position], _choice(dtype, sizes[:half], position), later)
