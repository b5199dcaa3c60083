"""Making tensors, reading their shapes, and rearranging them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from samediff.core.dtypes import DataTypeLike, as_array, as_dtype
from samediff.core.errors import ArgumentError
from samediff.graph.contract.calling import Operand
from samediff.graph.inference import located
from samediff.graph.variable import Axes, Dim, SDVariable
from samediff.ops.namespaces.arguments import axes_of, typed
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.primitives import logic, shapes, slicing
from samediff.ops.tensors import creation, selection, splitting


class Shapes(Namespace[T]):
    """Making tensors, reading their shapes, and rearranging them."""

    def fill(
        self,
        shape: Operand,
        value: Operand,
        dtype: DataTypeLike | None = None,
        *,
        name: str | None = None,
    ) -> T:
        """A tensor of this shape in which every element is `value`."""
        return self._apply(shapes.BroadcastTo(), typed(value, dtype), shape, name=name)

    def zeros_like(self, x: Operand, *, name: str | None = None) -> T:
        """Zeros of the type and the run-time shape of x."""
        return self._apply(shapes.ZerosLike(), x, name=name)

    def ones_like(
        self, x: Operand, dtype: DataTypeLike | None = None, *, name: str | None = None
    ) -> T:
        """Ones of the run-time shape of x, and of its type unless another is named."""
        if dtype is None:
            return self._apply(creation.OnesLike(), x, name=name)
        return self._apply_after(lambda x: x.cast_to(dtype), creation.OnesLike(), x, name=name)

    def scalar_set(self, x: Operand, value: float, *, name: str | None = None) -> T:
        """A tensor like x in which every element is `value`."""
        return self._apply_after(
            lambda x: (typed(value, x.dtype), shapes.shape_of(x)),
            shapes.BroadcastTo(),
            x,
            name=name,
        )

    def range(
        self,
        start: Operand,
        stop: Operand = None,
        step: Operand = 1,
        dtype: DataTypeLike | None = None,
        *,
        name: str | None = None,
    ) -> T:
        """start, start + step, ... up to but without `stop`. One bound alone is the stop."""
        bounds = (0, start, step) if stop is None else (start, stop, step)
        return self._apply(creation.Range(), *(typed(x, dtype) for x in bounds), name=name)

    def linspace(
        self,
        start: Operand,
        stop: Operand,
        num: Operand,
        dtype: DataTypeLike | None = None,
        *,
        name: str | None = None,
    ) -> T:
        """`num` evenly spaced floats, of which the first is `start` and the last is `stop`."""
        ends = (float(x) if isinstance(x, int) else x for x in (start, stop))
        return self._apply(creation.Linspace(), *(typed(x, dtype) for x in ends), num, name=name)

    def one_hot(
        self,
        indices: Operand,
        depth: Operand,
        axis: int = -1,
        on: Operand = 1,
        off: Operand = 0,
        dtype: DataTypeLike = "float32",
        *,
        name: str | None = None,
    ) -> T:
        """A new axis of size `depth` that holds `on` at each index, and `off` elsewhere.

        An index outside 0 to depth - 1 gives `off` throughout.
        """
        values = typed(on, dtype), typed(off, dtype)
        return self._apply(creation.OneHot(axis), indices, depth, *values, name=name)

    def sequence_mask(
        self,
        lengths: Operand,
        max_len: Operand = None,
        dtype: DataTypeLike = "bool",
        *,
        name: str | None = None,
    ) -> T:
        """A new last axis whose first `lengths` elements are true. By default the longest fits."""
        return self._apply(creation.SequenceMask(as_dtype(dtype)), lengths, max_len, name=name)

    def shape(self, x: Operand, *, name: str | None = None) -> T:
        """The run-time shape, as an int64 vector."""
        return self._apply(shapes.ShapeOf(), x, name=name)

    def rank(self, x: Operand, *, name: str | None = None) -> T:
        """The number of axes, as a rank-0 int64."""
        return self._apply(creation.Rank(), x, name=name)

    def size(self, x: Operand, *, name: str | None = None) -> T:
        """The number of elements, as a rank-0 int64."""
        return self._apply(creation.Size(), x, name=name)

    def size_at(self, x: Operand, dimension: int, *, name: str | None = None) -> T:
        """The run-time size of one axis, as a rank-0 int64."""
        return self._apply(shapes.SizeAt(dimension), x, name=name)

    def is_numeric_tensor(self, x: Operand, *, name: str | None = None) -> T:
        """Whether x holds numbers, rather than booleans or strings."""
        return self._apply(creation.IsNumeric(), x, name=name)

    def identity(self, x: Operand, *, name: str | None = None) -> T:
        """x itself, under another name."""
        return self._apply(shapes.Identity(), x, name=name)

    def stop_gradient(self, x: Operand, *, name: str | None = None) -> T:
        """x itself, but no gradient flows back through it."""
        return self._apply(shapes.StopGradient(), x, name=name)

    def cast_to(self, x: Operand, dtype: DataTypeLike, *, name: str | None = None) -> T:
        """x in another type. Floats become integers by truncation, and saturate."""
        return self._apply(logic.Cast(as_dtype(dtype)), x, name=name)

    def reshape(self, x: Operand, shape: Operand, *, name: str | None = None) -> T:
        """The same elements in row-major order, in another shape. One size may be -1."""
        return self._apply(shapes.Reshape(), x, shape, name=name)

    def broadcast_to(self, x: Operand, shape: Operand, *, name: str | None = None) -> T:
        """x repeated along new leading axes, and along those of size 1."""
        return self._apply(shapes.BroadcastTo(), x, shape, name=name)

    def expand_dims(self, x: Operand, axis: int | Sequence[int], *, name: str | None = None) -> T:
        """x with new axes of size 1, at these positions of the result."""
        return self._apply(shapes.ExpandDims(axes_of(axis)), x, name=name)

    def squeeze(self, x: Operand, axis: Axes = None, *, name: str | None = None) -> T:
        """x without these axes of size 1, or without all that it has."""
        return self._apply(shapes.Squeeze(axes_of(axis)), x, name=name)

    def permute(self, x: Operand, axes: Sequence[int], *, name: str | None = None) -> T:
        """Axis i of the result is axis `axes[i]` of x."""
        return self._apply(shapes.Permute(axes_of(axes)), x, name=name)

    def transpose(self, x: Operand, *, name: str | None = None) -> T:
        """x with its axes in reverse order."""
        return self._apply(shapes.Transpose(), x, name=name)

    def reverse(self, x: Operand, axis: int | Sequence[int], *, name: str | None = None) -> T:
        """x with the order of its elements reversed along these axes."""
        return self._apply(slicing.Reverse(axes_of(axis)), x, name=name)

    def reverse_sequence(
        self,
        x: Operand,
        seq_lengths: Operand,
        seq_axis: int = -1,
        batch_axis: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """Reverses the first `seq_lengths[i]` steps of batch entry i, and leaves the rest."""
        return self._apply(
            selection.ReverseSequence(seq_axis, batch_axis), x, seq_lengths, name=name
        )

    def tile(self, x: Operand, repeats: Operand, *, name: str | None = None) -> T:
        """x repeated so many times along each axis. Ranks are matched from the end."""
        return self._apply(splitting.Tile(), x, repeats, name=name)

    def concat(self, inputs: Sequence[Operand], axis: int = 0, *, name: str | None = None) -> T:
        """The inputs joined along an axis that they have."""
        return self._apply(slicing.Concat(axis), *inputs, name=name)

    def stack(self, inputs: Sequence[Operand], axis: int = 0, *, name: str | None = None) -> T:
        """Inputs of one shape, joined along a new axis."""
        return self._apply(slicing.Stack(axis), *inputs, name=name)

    def split(
        self, x: Operand, num_split: int | Sequence[Dim], axis: int = 0, *, name: str | None = None
    ) -> tuple[T, ...]:
        """`num_split` equal pieces along an axis, or pieces of these sizes. One may be -1."""
        if isinstance(num_split, Sequence) or np.ndim(num_split):
            sizes = list(cast(Sequence[Dim], num_split))
            return self._apply_all(splitting.SplitSizes(len(sizes), axis), x, sizes, name=name)
        return self._apply_all(splitting.Split(num_split, axis), x, name=name)

    def unstack(
        self, x: Operand, axis: int = 0, num: int | None = None, *, name: str | None = None
    ) -> tuple[T, ...]:
        """The slices along an axis. `num` says how many there are, if the size is not fixed."""
        count = _slice_count(x, axis) if num is None else num
        return self._apply_all(splitting.Unstack(count, axis), x, name=name)

    def slice(self, x: Operand, begin: Operand, size: Operand, *, name: str | None = None) -> T:
        """`size[i]` elements of axis i from `begin[i]`. A size of -1 takes all that follow."""
        return self._apply(splitting.SliceBySize(), x, begin, size, name=name)

    def strided_slice(
        self,
        x: Operand,
        begin: Operand,
        end: Operand,
        strides: Operand = None,
        begin_mask: int = 0,
        end_mask: int = 0,
        ellipsis_mask: int = 0,
        new_axis_mask: int = 0,
        shrink_axis_mask: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """`x[begin[0]:end[0]:strides[0], ...]`, in which bit i of a mask changes item i.

        `begin_mask` and `end_mask` leave that bound out. The others make the item `...`, `None`,
        or the index `begin[i]`.
        """
        masks = begin_mask, ellipsis_mask, end_mask, new_axis_mask, shrink_axis_mask
        return self._apply(splitting.StridedSlice(*masks), x, begin, end, strides, name=name)


def _slice_count(x: Operand, axis: int) -> int:
    shape = x.shape if isinstance(x, SDVariable) else as_array(x).shape
    with located("unstack"):
        size = None if shape is None else shape[shapes.Identity().require_axis(axis, shape)]
        if not isinstance(size, int):
            raise ArgumentError(f"axis {axis} has no fixed size. Give the count of slices as num=.")
    return size
