"""Reductions along axes and over segments, and counting."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import INT32, INT64, DataType, is_float
from samediff.formats.operands import axis_of, integer, integers
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import filled
from samediff.graph.variable import SDVariable
from samediff.ops.math.segments import SegmentMode, SegmentReduce
from samediff.ops.math.statistics import LogSumExp, Norm2, SquaredNorm
from samediff.ops.primitives import reductions
from samediff.ops.primitives.arithmetic import Floor, maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import from_front, where
from samediff.ops.primitives.shapes import full_like, move_axis
from samediff.ops.primitives.transcendental import sqrt
from samediff.ops.tensors.creation import iota


def _enter_reduction(op_type: str, op_class: type[reductions.AlongAxes]) -> None:
    @translation(op_type)
    def reduction(x: SDVariable, axes: SDVariable, *, keep_dims: bool = False) -> SDVariable:
        return op_class(tuple(integers(axes)), keep_dims)(x)


_enter_reduction("Sum", reductions.ReduceSum)
_enter_reduction("Prod", reductions.ReduceProd)
_enter_reduction("Mean", reductions.ReduceMean)
_enter_reduction("Max", reductions.ReduceMax)
_enter_reduction("Min", reductions.ReduceMin)
_enter_reduction("Any", reductions.ReduceMax)
_enter_reduction("All", reductions.ReduceMin)


@translation("EuclideanNorm")
def norm(x: SDVariable, axes: SDVariable, *, keep_dims: bool = False) -> SDVariable:
    if is_float(x.dtype):
        return Norm2(tuple(integers(axes)), keep_dims)(x)
    squares = SquaredNorm(tuple(integers(axes)), keep_dims)(x)
    return sqrt(squares.cast_to(np.float64)).cast_to(x.dtype)


@translation("ArgMax", outputs="output:output_type")
def argmax(x: SDVariable, axis: SDVariable, *, output_type: DataType = INT64) -> SDVariable:
    return x.argmax(integer(axis)).cast_to(output_type)


@translation("ArgMin", outputs="output:output_type")
def argmin(x: SDVariable, axis: SDVariable, *, output_type: DataType = INT64) -> SDVariable:
    return x.argmin(integer(axis)).cast_to(output_type)


@translation("Cumsum")
def running_sum(
    x: SDVariable, axis: SDVariable, *, exclusive: bool = False, reverse: bool = False
) -> SDVariable:
    return reductions.CumSum(exclusive, reverse, integer(axis))(x)


@translation("Cumprod")
def running_product(
    x: SDVariable, axis: SDVariable, *, exclusive: bool = False, reverse: bool = False
) -> SDVariable:
    return reductions.CumProd(exclusive, reverse, integer(axis))(x)


@translation("CumulativeLogsumexp")
def running_log_sum_exp(
    x: SDVariable, axis: SDVariable, *, exclusive: bool = False, reverse: bool = False
) -> SDVariable:
    """Each result is scaled by its own largest term, which takes a triangle of them."""
    along = axis_of(x, axis)
    places = iota(x.dim(along), x)
    lead = (places.expand_dims(1) - places) * (-1 if reverse else 1)
    terms = where(lead >= int(exclusive), move_axis(x, along, -1).expand_dims(-2), -np.inf)
    return move_axis(LogSumExp((-1,))(terms), -1, along)


def _enter_segments(name: str, mode: SegmentMode) -> None:
    @translation(f"UnsortedSegment{name}", f"Segment{name}V2")
    def counted(x: SDVariable, ids: SDVariable, count: SDVariable) -> SDVariable:
        return SegmentReduce(mode)(x, ids, count)

    @translation(f"Segment{name}")
    def ascending(x: SDVariable, ids: SDVariable) -> SDVariable:
        return SegmentReduce(mode)(x, from_front(ids))


def _enter_sparse_segments(name: str, mode: SegmentMode) -> None:
    @translation(f"SparseSegment{name}", f"SparseSegment{name}WithNumSegments")
    def of_rows(
        x: SDVariable,
        rows: SDVariable,
        ids: SDVariable,
        count: SDVariable | None = None,
        *,
        sparse_gradient: bool = False,
    ) -> SDVariable:
        return SegmentReduce(mode)(Gather()(x, from_front(rows)), from_front(ids), count)


_enter_segments("Sum", "sum")
_enter_segments("Prod", "prod")
_enter_segments("Max", "max")
_enter_segments("Min", "min")
_enter_sparse_segments("Sum", "sum")
_enter_sparse_segments("Mean", "mean")
_enter_sparse_segments("SqrtN", "sqrt_n")


@translation("SegmentMean")
def segment_mean(x: SDVariable, ids: SDVariable) -> SDVariable:
    return SegmentReduce("mean")(x, from_front(ids))


@translation("Bincount", outputs="bins:weights")
def bincount(x: SDVariable, size: SDVariable, weights: SDVariable) -> SDVariable:
    return dense_bincount(x.reshape(-1), size, weights)


@translation("DenseBincount", outputs="output:weights")
def dense_bincount(
    x: SDVariable, size: SDVariable, weights: SDVariable, *, binary_output: bool = False
) -> SDVariable:
    """Each row is counted by itself. Empty weights are ones, and values from `size` are dropped."""
    x, size = from_front(x).cast_to(INT64), size.cast_to(INT64).reshape(())
    is_weighted = not binary_output and 0 not in map(weights.fixed_dim, range(weights.ndim))
    amounts = weights.reshape(x.sizes) if is_weighted else filled(weights, 1, x.sizes)
    rows = x.dim(0) if x.ndim == 2 else 1
    bins = x + iota(rows, x).expand_dims(1) * size if x.ndim == 2 else x
    counts = SegmentReduce()(amounts, where(x < size, bins, -1), size * rows)
    counts = counts.reshape(rows, size) if x.ndim == 2 else counts
    return minimum(counts, 1) if binary_output else counts


@translation("HistogramFixedWidth", outputs="out:dtype")
def histogram(
    x: SDVariable, ends: SDVariable, count: SDVariable, *, dtype: DataType = INT32
) -> SDVariable:
    """Values beyond either end count towards the bin at that end."""
    low, high, bins = (v.cast_to(np.float64) for v in (ends[0], ends[1], count))
    offsets = (maximum(x, ends[0]) - ends[0]).cast_to(np.float64).reshape(-1)
    ids = minimum(Floor()(offsets / ((high - low) / bins)), bins - 1).cast_to(INT64)
    return SegmentReduce()(full_like(ids, 1), ids, count).cast_to(dtype)
