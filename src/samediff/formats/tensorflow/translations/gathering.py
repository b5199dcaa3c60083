"""Reading and writing at indices, and the ops on sparse and ragged tensors that come to that."""

from __future__ import annotations

from samediff.core.dtypes import INT64, DataType, is_float
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import count_to, filled, integer, one_of
from samediff.graph.variable import SDVariable
from samediff.ops import picking
from samediff.ops.arithmetic import Ceil, maximum
from samediff.ops.gathering import Gather, NonZero, Scatter, ScatterMode
from samediff.ops.logic import WrapIndex
from samediff.ops.padding import pad_axis
from samediff.ops.reductions import CumProd, CumSum
from samediff.ops.segments import SegmentReduce
from samediff.ops.shapes import shape_of


def _refusing(bad_indices_policy: str) -> None:
    one_of("bad_indices_policy", bad_indices_policy, ["", "DEFAULT", "ERROR"])


@translation("GatherV2")
def gather(
    x: SDVariable, indices: SDVariable, axis: SDVariable, *, batch_dims: int = 0
) -> SDVariable:
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    # TensorFlow reads axis 0, which a batch axis cannot be, as the first after those.
    return Gather(integer(axis) or batch, batch)(x, indices)


@translation("Gather", "ResourceGather")
def gather_rows(
    x: SDVariable,
    indices: SDVariable,
    *,
    batch_dims: int = 0,
    validate_indices: bool = True,
    dtype: DataType | None = None,
) -> SDVariable:
    return gather(x, indices, x.graph.literal(0), batch_dims=batch_dims)


@translation("GatherNd", "ResourceGatherNd")
def gather_points(
    x: SDVariable,
    points: SDVariable,
    *,
    bad_indices_policy: str = "",
    dtype: DataType | None = None,
) -> SDVariable:
    _refusing(bad_indices_policy)
    return picking.GatherNd()(x, points)


@translation("ScatterNd")
def scatter_points(
    points: SDVariable, updates: SDVariable, shape: SDVariable, *, bad_indices_policy: str = ""
) -> SDVariable:
    _refusing(bad_indices_policy)
    mode: ScatterMode = "maximum" if updates.dtype == bool else "add"
    return picking.ScatterNd(mode)(filled(updates, 0, shape), _points(points), updates)


def _points(points: SDVariable) -> SDVariable:
    return points.expand_dims(1) if points.shape is not None and points.ndim == 1 else points


def _enter_scatter(op_types: str, mode: ScatterMode, negated: bool = False) -> None:
    @translation(*op_types.split())
    def scatter(
        x: SDVariable, points: SDVariable, updates: SDVariable, *, bad_indices_policy: str = ""
    ) -> SDVariable:
        _refusing(bad_indices_policy)
        return picking.ScatterNd(mode)(x, _points(points), -updates if negated else updates)


_enter_scatter("TensorScatterUpdate", "update")
_enter_scatter("TensorScatterAdd ScatterNdNonAliasingAdd", "add")
_enter_scatter("TensorScatterSub", "add", negated=True)
_enter_scatter("TensorScatterMax", "maximum")
_enter_scatter("TensorScatterMin", "minimum")


@translation("Where")
def where_true(x: SDVariable) -> SDVariable:
    return NonZero()(x)


@translation("DynamicPartition", outputs="outputs*num_partitions")
def partition(x: SDVariable, partitions: SDVariable, *, num_partitions: int) -> list[SDVariable]:
    return picking.DynamicPartition(num_partitions).outputs(x, partitions)


@translation("DynamicStitch", "ParallelDynamicStitch")
def stitch(*inputs: SDVariable) -> SDVariable:
    return picking.DynamicStitch()(*inputs)


@translation("UnravelIndex")
def unravel(indices: SDVariable, sizes: SDVariable) -> SDVariable:
    wide = sizes.cast_to(INT64)
    strides = CumProd(exclusive=True, reverse=True)(wide)
    checked = WrapIndex()(indices.cast_to(INT64), wide.prod())
    return (checked.expand_dims(-1) // strides % wide).T.cast_to(indices.dtype)


@translation("SparseToDense", outputs="dense:values")
def to_dense(
    points: SDVariable,
    shape: SDVariable,
    values: SDVariable,
    default: SDVariable,
    *,
    validate_indices: bool = True,
) -> SDVariable:
    points = points if points.ndim == 2 else points.reshape(-1, 1)
    updates = values.broadcast_to([points.dim(0)])
    return picking.ScatterNd()(default.broadcast_to(shape), points, updates)


@translation("SparseTensorDenseAdd")
def add_sparse(
    points: SDVariable, values: SDVariable, shape: SDVariable, x: SDVariable
) -> SDVariable:
    return picking.ScatterNd("add")(x, points, values)


@translation("SparseTensorDenseMatMul", outputs="product:values")
def multiply_sparse(
    points: SDVariable,
    values: SDVariable,
    shape: SDVariable,
    b: SDVariable,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> SDVariable:
    row, column = (1, 0) if adjoint_a else (0, 1)
    terms = Gather()(b.T if adjoint_b else b, points[:, column]) * values.expand_dims(1)
    return SegmentReduce()(terms, points[:, row], shape[row])


@translation("RaggedRange", outputs="rt_nested_splits:Tsplits rt_dense_values")
def ragged_range(
    starts: SDVariable, limits: SDVariable, deltas: SDVariable, *, Tsplits: DataType = INT64
) -> list[SDVariable]:
    """The ranges end to end, and where each begins."""
    rows = shape_of((starts + limits + deltas).reshape(-1))
    starts, spans, deltas = (x.broadcast_to(rows) for x in (starts, limits - starts, deltas))
    counts = Ceil()(spans / deltas) if is_float(spans.dtype) else -(-spans // deltas)
    ends = CumSum()(maximum(counts.cast_to(INT64), 0))
    splits = pad_axis(ends, 0, 1, 0)
    places = count_to(ends, splits[-1])
    marks = Scatter(mode="add")(filled(ends, 0, [splits[-1] + 1]), ends, filled(ends, 1, rows))
    row = CumSum()(marks)[:-1]
    values = starts[row] + (places - splits[row]).cast_to(starts.dtype) * deltas[row]
    return [splits.cast_to(Tsplits), values]
