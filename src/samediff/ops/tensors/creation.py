"""Tensors made from sizes and indices: ranges, identity matrices, masks and one-hot codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array, DataType, is_float
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import d_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dim, as_dims, as_number, as_scalar, larger
from samediff.ops.math.functions import IsFinite
from samediff.ops.primitives.arithmetic import Ceil, maximum
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import full_like, move_axis, shape_of
from samediff.ops.primitives.sources import Iota


def iota(count: Dim, beside: SDVariable) -> SDVariable:
    """0, 1, ..., count - 1, in the graph of `beside`."""
    return Iota()(as_scalar(count, beside))


def diagonal_numbers(rows: Dim, columns: Dim, beside: SDVariable) -> SDVariable:
    """Which diagonal each element of a matrix is on: 0 is the main one, and 1 the next above."""
    return iota(columns, beside) - iota(rows, beside).expand_dims(1)


def count_of_ids(ids: SDVariable) -> Dim:
    """One more than the largest of `ids`, or 0 if there are none."""
    return as_dim(maximum(ids.cast_to(INT64).max(), -1) + 1)


class Size(CompositeOp):
    """The number of elements, as a rank-0 int64."""

    op_name = "size"

    def decompose(self, x: SDVariable) -> SDVariable:
        return shape_of(x).prod()


class Rank(CompositeOp):
    """The number of axes, as a rank-0 int64."""

    op_name = "rank"

    def decompose(self, x: SDVariable) -> SDVariable:
        return Size()(shape_of(x))


class IsNumeric(CompositeOp):
    """Whether the elements are numbers, rather than booleans or strings."""

    op_name = "is_numeric_tensor"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x.graph.literal(x.dtype.kind not in "bO")


class OnesLike(CompositeOp):
    """Ones of the input's type and shape."""

    op_name = "ones_like"

    def decompose(self, x: SDVariable) -> SDVariable:
        return full_like(x, 1)


class Range(CompositeOp):
    """start, start + step, ... up to but without stop."""

    op_name = "range"

    def decompose(self, start: SDVariable, stop: SDVariable, step: SDVariable) -> SDVariable:
        dtype = self.require_numeric(start.dtype, stop.dtype, step.dtype)
        self._require_an_end(*(x.tensor_type.constant for x in (start, stop, step)))
        start, stop, step = (x.reshape(()) for x in (start, stop, step))
        if is_float(dtype):
            steps = Ceil()((stop - start) / step)
            count, ends = steps.cast_to(INT64), IsFinite()(steps)
            start, step = start.cast_to(FLOAT64), step.cast_to(FLOAT64)
        else:
            start, stop, step = (x.cast_to(INT64) for x in (start, stop, step))
            count, ends = -((start - stop) // step), step.neq(0)
        count = where(ends, maximum(count, 0), -1)  # Iota refuses a negative count
        return (start + Iota()(count).cast_to(start.dtype) * step).cast_to(dtype)

    def reference(self, start: Array, stop: Array, step: Array) -> Sequence[Array]:
        self._require_an_end(start, stop, step)
        return super().reference(start, stop, step)

    def _require_an_end(self, start: Array | None, stop: Array | None, step: Array | None) -> None:
        if step is not None and not step.all():
            self.refuse("the step cannot be 0.")
        for bound in (start, stop):
            if bound is not None and is_float(bound.dtype) and not np.isfinite(bound).all():
                self.refuse(f"start and stop must be finite, not {bound}.")


class Linspace(CompositeOp):
    """`count` evenly spaced floats, of which the first is start and the last is stop."""

    op_name = "lin_space"
    same_type_inputs = (0, 1)

    def decompose(self, start: SDVariable, stop: SDVariable, count: SDVariable) -> SDVariable:
        dtype = self.require_float(start.dtype, stop.dtype)
        self.require_integer(count.dtype)
        start, stop = start.cast_to(FLOAT64), stop.cast_to(FLOAT64)
        share = iota(as_dim(count), start).cast_to(FLOAT64)
        share /= as_number(larger(as_dim(count) - 1, 1), share)
        share = share.reshape([share.dim(0)] + [1] * max(start.ndim, stop.ndim))
        return where(share.eq(1), stop, start + (stop - start) * share).cast_to(dtype)


@op_dataclass
class Eye(CompositeOp):
    """Matrices of a given shape, [..., rows, columns], with ones on diagonal `k`."""

    op_name = "eye"
    same_type_inputs = ()

    k: int = i_arg(0, default=0)
    dtype: DataType = d_arg(0, default=FLOAT32)

    def calculate_output_data_types(self, shape: DataType) -> list[DataType]:
        return [self.dtype]

    def is_one(self, diagonals: SDVariable) -> SDVariable:
        return diagonals.eq(self.k)

    def decompose(self, shape: SDVariable) -> SDVariable:
        if len(sizes := shape.tensor_type.as_sizes()) < 2:
            raise ShapeError(f"{shape_text(sizes)} must end in the rows and the columns.")
        *_, rows, columns = as_dims(shape)
        ones = self.is_one(diagonal_numbers(rows, columns, shape))
        return ones.cast_to(self.dtype).broadcast_to(shape)


class Tri(Eye):
    """Matrices of a given shape, [..., rows, columns], with ones on and below diagonal `k`."""

    op_name = "tri"

    def is_one(self, diagonals: SDVariable) -> SDVariable:
        return diagonals <= self.k


@op_dataclass
class OneHot(CompositeOp):
    """A new axis of size `depth` that holds `on` at each index, and `off` elsewhere.

    An index outside the axis, which a negative one is, gives `off` throughout.
    """

    op_name = "onehot"
    setting_inputs = (2, 3)
    same_type_inputs = (2, 3)

    axis: int = i_arg(0, default=-1)

    def decompose(
        self, indices: SDVariable, depth: SDVariable, on: SDVariable, off: SDVariable
    ) -> SDVariable:
        self.require_integer(indices.dtype)
        self.require_integer(depth.dtype)
        hot = indices.cast_to(INT64).expand_dims(-1).eq(iota(as_dim(depth), indices))
        return where(move_axis(hot, -1, self.require_axis(self.axis, hot.dims)), on, off)


@op_dataclass
class SequenceMask(CompositeOp):
    """A new last axis, in which the first `lengths` elements are 1. By default the longest fits."""

    op_name = "sequence_mask"
    same_type_inputs = ()

    dtype: DataType = d_arg(0, default=BOOL)

    def decompose(self, lengths: SDVariable, width: SDVariable | None = None) -> SDVariable:
        self.require_integer(lengths.dtype)
        lengths = lengths.cast_to(INT64)
        width = maximum(lengths.max(), 0) if width is None else width
        self.require_integer(width.dtype)
        return (iota(as_dim(width), lengths) < lengths.expand_dims(-1)).cast_to(self.dtype)


@op_dataclass
class Meshgrid(CompositeOp):
    """Each vector repeated over a grid that has an axis for each. "xy" swaps the first two."""

    op_name = "meshgrid"

    indexing: Literal["ij", "xy"] = i_arg(0, default="xy")

    def decompose(self, first: SDVariable, *others: SDVariable) -> list[SDVariable]:
        vectors = [x.reshape(-1) for x in (first, *others)]
        axes = list(range(len(vectors)))
        if self.indexing == "xy":
            axes[:2] = axes[1::-1]
        grid = [vectors[axis].dim(0) for axis in axes]
        return [
            x.reshape([size if i == axis else 1 for i, size in enumerate(grid)]).broadcast_to(grid)
            for x, axis in zip(vectors, axes)
        ]
