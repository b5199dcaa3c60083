"""Reading and writing at indices."""

from __future__ import annotations

from samediff.core.dtypes import INT64, DataType
from samediff.formats.operands import integer, require_among
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import filled
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.gather_scatter import Gather, NonZero, ScatterMode
from samediff.ops.primitives.logic import WrapIndex, from_front
from samediff.ops.primitives.reductions import CumProd
from samediff.ops.tensors import selection


def _refusing(bad_indices_policy: str) -> None:
    require_among("bad_indices_policy", bad_indices_policy, ["", "DEFAULT", "ERROR"])


@translation("GatherV2")
def gather(
    x: SDVariable, indices: SDVariable, axis: SDVariable, *, batch_dims: int = 0
) -> SDVariable:
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    # TensorFlow reads axis 0, which a batch axis cannot be, as the first after those.
    return Gather(integer(axis) or batch, batch)(x, from_front(indices))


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
    return selection.GatherNd()(x, from_front(points))


@translation("ScatterNd")
def scatter_points(
    points: SDVariable, updates: SDVariable, shape: SDVariable, *, bad_indices_policy: str = ""
) -> SDVariable:
    _refusing(bad_indices_policy)
    mode: ScatterMode = "maximum" if updates.dtype == bool else "add"
    return selection.ScatterNd(mode)(filled(updates, 0, shape), _points(points), updates)


def _points(points: SDVariable) -> SDVariable:
    points = from_front(points)
    return points.expand_dims(1) if points.shape is not None and points.ndim == 1 else points


def _enter_scatter(op_types: str, mode: ScatterMode, negated: bool = False) -> None:
    @translation(*op_types.split())
    def scatter(
        x: SDVariable, points: SDVariable, updates: SDVariable, *, bad_indices_policy: str = ""
    ) -> SDVariable:
        _refusing(bad_indices_policy)
        return selection.ScatterNd(mode)(x, _points(points), -updates if negated else updates)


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
    return selection.DynamicPartition(num_partitions).outputs(x, from_front(partitions))


@translation("DynamicStitch", "ParallelDynamicStitch")
def stitch(*inputs: SDVariable) -> SDVariable:
    half = len(inputs) // 2
    return selection.DynamicStitch()(*map(from_front, inputs[:half]), *inputs[half:])


@translation("UnravelIndex")
def unravel(indices: SDVariable, sizes: SDVariable) -> SDVariable:
    wide = sizes.cast_to(INT64)
    strides = CumProd(exclusive=True, reverse=True)(wide)
    checked = WrapIndex()(from_front(indices).cast_to(INT64), wide.prod())
    return (checked.expand_dims(-1) // strides % wide).T.cast_to(indices.dtype)
