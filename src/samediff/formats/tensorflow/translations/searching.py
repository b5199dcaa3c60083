"""Ranking, searching, and finding what is distinct."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import INT32, INT64, DataType
from samediff.formats.operands import integers, require_rank
from samediff.formats.tensorflow.table import translation
from samediff.graph.variable import SDVariable
from samediff.ops.math.functions import IsFinite
from samediff.ops.math.sorting import ListDiff, TopK, Unique
from samediff.ops.primitives.logic import where
from samediff.ops.tensors.selection import TakeAlongAxis


@translation("Bucketize", outputs="output:int32")
def bucketize(x: SDVariable, *, boundaries: tuple[float, ...]) -> SDVariable:
    """Integers are compared as float32, which the boundaries are."""
    floats = x if x.dtype == np.float64 else x.cast_to(np.float32)
    return (~(floats.expand_dims(-1) < np.array(boundaries))).cast_to(INT32).sum(-1)


@translation("LowerBound", outputs="output:out_type")
def lower_bound(rows: SDVariable, x: SDVariable, *, out_type: DataType = INT32) -> SDVariable:
    return (rows.expand_dims(1) < x.expand_dims(2)).cast_to(out_type).sum(2)


@translation("UpperBound", outputs="output:out_type")
def upper_bound(rows: SDVariable, x: SDVariable, *, out_type: DataType = INT32) -> SDVariable:
    return (~(x.expand_dims(2) < rows.expand_dims(1))).cast_to(out_type).sum(2)


@translation("TopKV2", outputs="values indices:index_type")
def top_k(
    x: SDVariable, k: SDVariable, *, sorted: bool = True, index_type: DataType = INT32
) -> list[SDVariable]:
    """Without `sorted` any order is right, so that one serves too."""
    values, indices = TopK().outputs(x, k)
    return [values, indices.cast_to(index_type)]


@translation("TopK", outputs="values indices:int32")
def top_fixed_k(x: SDVariable, *, k: int, sorted: bool = True) -> list[SDVariable]:
    return top_k(x, x.graph.literal(k))


@translation("NthElement")
def nth_element(x: SDVariable, n: SDVariable, *, reverse: bool = False) -> SDVariable:
    return TopK(largest=reverse).outputs(x, n + 1)[0][..., -1]


@translation("InTopKV2", outputs="precision:bool")
def in_top_k(predictions: SDVariable, targets: SDVariable, k: SDVariable) -> SDVariable:
    """Ties count as inside. A target that is no class, or a score that is not finite, does not."""
    require_rank("batch, classes", predictions)
    targets = targets.cast_to(INT64)
    is_class = (targets >= 0) & (targets < predictions.dim(1))
    own = TakeAlongAxis()(predictions, where(is_class, targets, 0).expand_dims(1))
    better = (predictions > own).cast_to(INT64).sum(1)
    return is_class & IsFinite()(predictions).min(1) & (better < k.cast_to(INT64))


@translation("InTopK", outputs="precision:bool")
def in_top_fixed_k(predictions: SDVariable, targets: SDVariable, *, k: int) -> SDVariable:
    return in_top_k(predictions, targets, targets.graph.literal(k))


@translation("UniqueWithCounts", "UniqueWithCountsV2", outputs="y idx:out_idx count:out_idx")
def unique_with_counts(
    x: SDVariable, axis: SDVariable | None = None, *, out_idx: DataType = INT32
) -> list[SDVariable]:
    axes = [] if axis is None else integers(axis)
    values, _, groups, counts = Unique(axes[0] if axes else None, ordered=False).outputs(x)
    return [values, groups.cast_to(out_idx), counts.cast_to(out_idx)]


@translation("Unique", "UniqueV2", outputs="y idx:out_idx")
def unique(
    x: SDVariable, axis: SDVariable | None = None, *, out_idx: DataType = INT32
) -> list[SDVariable]:
    return unique_with_counts(x, axis, out_idx=out_idx)[:2]


@translation("ListDiff", outputs="out idx:out_idx")
def difference(x: SDVariable, y: SDVariable, *, out_idx: DataType = INT32) -> list[SDVariable]:
    values, indices = ListDiff().outputs(x, y)
    return [values, indices.cast_to(out_idx)]
