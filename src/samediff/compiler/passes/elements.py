"""Builds the expression for one element of a value, down to the values that are in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from samediff.compiler.ir.buffers import Buffer, flat_index
from samediff.compiler.ir.expressions import (
    Apply,
    Constant,
    Expr,
    Guarded,
    Indexed,
    Load,
    Reduction,
    SizeValue,
)
from samediff.compiler.ir.ops import Sizes, Stored
from samediff.core.dtypes import INT64, DataType
from samediff.core.sizes import (
    Shape,
    Size,
    Symbol,
    bounds,
    is_nonnegative,
    minimum,
    product,
    symbols_in,
)
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import AtIndices, Gather
from samediff.ops.primitives.logic import WrapIndex
from samediff.ops.primitives.padding import PadConstant, fill_value
from samediff.ops.primitives.reductions import Reduce, ReduceSum
from samediff.ops.primitives.shapes import BroadcastTo, Permute, Reshape, inverse_permutation
from samediff.ops.primitives.slicing import Slice
from samediff.ops.primitives.sources import Iota, Literal
from samediff.ops.primitives.windows import Fold, Unfold

Index: TypeAlias = tuple[Size, ...]


def loop_index(shape: Sequence[Size]) -> Index:
    """An index that ranges over `shape`: a new symbol for each axis that is longer than 1."""
    return tuple(0 if size == 1 else Symbol("i", extent=size).size for size in shape)


def loop_symbols(index: Sequence[Size]) -> list[Symbol]:
    return [
        symbol
        for coordinate in index
        for symbol in symbols_in(coordinate)
        if symbol.extent is not None
    ]


class Elements:
    """`supplied` gives the values that the kernel computes by other means, whatever the index."""

    def __init__(
        self,
        buffers: Mapping[SDVariable, Buffer],
        supplied: Mapping[SDVariable, Expr] | None = None,
    ) -> None:
        self._buffers, self._supplied = buffers, supplied or {}
        self._built: dict[tuple[SDVariable, Index], Expr] = {}

    def at(self, x: SDVariable, index: Sequence[Size]) -> Expr:
        key = (x, tuple(index))
        if key not in self._built:
            self._built[key] = self._build(*key)
        return self._built[key]

    def _build(self, x: SDVariable, index: Index) -> Expr:
        constant = x.tensor_type.constant
        if constant is not None and constant.size == 1:
            return Constant(x.dtype, constant.item())
        if x in self._supplied:
            return self._supplied[x]
        if (buffer := self._buffers.get(x)) is not None:
            return Load(x.dtype, buffer, buffer.offset(index))
        assert x.producer is not None
        return self.computed(x.producer, index)

    def computed(self, node: Node, index: Index) -> Expr:
        """An element of the output of `node`, from those of its inputs."""
        op, y = node.op, node.outputs[0]
        if isinstance(op, Iota):
            return SizeValue(INT64, index[0])
        if isinstance(op, Sizes):
            return _choice(y.dtype, op.elements, flat_index(index, y.dims))
        assert not isinstance(op, Literal), "a literal is a number, or has a buffer"
        x, *others = node.inputs
        match op:
            case WrapIndex():
                symbol = Symbol("index")
                given, size = (self.at(z, _broadcast(index, z.dims, y.dims)) for z in node.inputs)
                return Indexed(y.dtype, symbol, given, size, SizeValue(y.dtype, symbol.size))
            case Elementwise():
                operands = (self.at(z, _broadcast(index, z.dims, y.dims)) for z in node.inputs)
                return Apply(y.dtype, op, tuple(operands))
            case Stored() | BroadcastTo():
                return self.at(x, _broadcast(index, x.dims, y.dims))
            case Reshape() if 0 in x.dims:  # no run gets as far as asking for an element
                return Constant(y.dtype, 0)
            case Reshape():
                return self.at(x, reshaped(index, y.dims, x.dims))
            case Permute(axes=axes):
                return self.at(x, [index[position] for position in inverse_permutation(axes)])
            case Slice(steps=steps):
                starts = others[0].tensor_type.as_sizes()
                return self.at(
                    x, [start + i * step for start, i, step in zip(starts, index, steps)]
                )
            case PadConstant(fill=fill):
                before, after = (amounts.tensor_type.as_sizes() for amounts in others)
                source = [i - amount for i, amount in zip(index, before)]
                padded = [axis for axis in range(x.ndim) if (before[axis], after[axis]) != (0, 0)]
                return self._within(x, source, padded, fill)
            case Unfold():
                source, taps = list(index[: x.ndim]), index[x.ndim :]
                for i, (axis, offset) in enumerate(zip(op.axes, others[0].tensor_type.as_sizes())):
                    source[axis] = index[axis] * op.strides[i] - offset + taps[i] * op.dilations[i]
                return (
                    self.at(x, source)
                    if op.fill is None
                    else self._within(x, source, op.axes, op.fill)
                )
            case Fold():
                return self._folded(op, x, others[0].tensor_type.as_sizes(), index)
            case Reduce():
                axes, kept = op.require_axes(op.axes, x.dims), iter(index)
                terms = dict(zip(sorted(axes), loop_index([x.dims[axis] for axis in sorted(axes)])))
                outer = [next(kept) if op.keepdims or a not in axes else 0 for a in range(x.ndim)]
                body = self.at(x, [terms.get(axis, i) for axis, i in enumerate(outer)])
                return _reduction(op, list(terms.values()), body)
            case Gather():
                symbol, size, given, place = self.through_indices(op, x, others[0], index)
                return Indexed(y.dtype, symbol, given, size, self.at(x, place))
        raise AssertionError(f"{op} is not computed element by element")

    def through_indices(
        self, op: AtIndices, x: SDVariable, indices: SDVariable, index: Index
    ) -> tuple[Symbol, Expr, Expr, Index]:
        """For a gathered element: a symbol for its index, the limit, the index, and its place."""
        axis, batch = op.axis % x.ndim, op.batch_axes
        end, symbol = axis + indices.ndim - batch, Symbol("index", extent=x.dims[axis])
        given = self.at(indices, index[:batch] + index[axis:end])
        return (
            symbol,
            SizeValue(INT64, x.dims[axis]),
            given,
            (*index[:axis], symbol.size, *index[end:]),
        )

    def _within(
        self, x: SDVariable, index: Sequence[Size], axes: Sequence[int], fill: float
    ) -> Expr:
        margins = [margin for a in axes for margin in (index[a], x.dims[a] - 1 - index[a])]
        return _guarded(
            margins, self.at(x, index), Constant(x.dtype, fill_value(fill, x.dtype).item())
        )

    def _folded(self, op: Fold, windows: SDVariable, before: Shape, index: Index) -> Expr:
        """Each element sums the taps that lie on it, so that no two threads write to one place."""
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
        term = _guarded(margins, self.at(windows, source + taps), Constant(windows.dtype, 0))
        return _reduction(ReduceSum(), turns, term)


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


def _broadcast(index: Index, source: Shape, target: Shape) -> Index:
    """An axis that may or may not be repeated is read with a stride that says which."""
    skipped = len(target) - len(source)
    return tuple(
        0 if size == 1 else i if size == full or isinstance(size, int) else i * minimum(size - 1, 1)
        for i, size, full in zip(index[skipped:], source, target[skipped:])
    )


def reshaped(index: Sequence[Size], shape: Shape, new_shape: Shape) -> Index:
    """The index in `new_shape` of the element at `index` in `shape`.

    Axes are split and merged in the smallest groups that match, so the others stay as they are.
    """
    if shape == new_shape:
        return tuple(index)
    old = [axis for axis, size in enumerate(shape) if size != 1]
    new = [axis for axis, size in enumerate(new_shape) if size != 1]
    result: list[Size] = [0] * len(new_shape)
    while old or new:
        old_group, new_group = _innermost_group(old, shape, new, new_shape)
        position = flat_index(
            [index[axis] for axis in old_group], [shape[axis] for axis in old_group]
        )
        for axis in new_group[:0:-1]:
            result[axis], position = position % new_shape[axis], position // new_shape[axis]
        for axis in new_group[:1]:
            result[axis] = position
        old, new = old[: len(old) - len(old_group)], new[: len(new) - len(new_group)]
    return tuple(result)


def _innermost_group(
    old: list[int], shape: Shape, new: list[int], new_shape: Shape
) -> tuple[list[int], list[int]]:
    counts = {product(new_shape[a] for a in new[start:]): start for start in range(len(new))}
    for start in reversed(range(len(old))):
        if (match := counts.get(product(shape[a] for a in old[start:]))) is not None:
            return old[start:], new[match:]
    return old, new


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
