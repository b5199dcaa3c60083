"""Ops that read, write or find indices."""

from __future__ import annotations

from samediff.core.dtypes import INT64, STRING, is_float, working_type
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.operands import axis_of, chosen
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.math.sorting import TopK, Unique
from samediff.ops.primitives.gather_scatter import Gather, NonZero, Scatter, ScatterMode
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import full_like
from samediff.ops.tensors.creation import OneHot, iota
from samediff.ops.tensors.selection import (
    GatherNd,
    PutAlongAxis,
    ReverseSequence,
    ScatterNd,
    TakeAlongAxis,
)

MODES: dict[str, ScatterMode] = {
    "none": "update",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


@equivalent("Gather")
def gather(*, axis: int = 0) -> DynamicCustomOp:
    return Gather(axis)


@equivalent("GatherElements")
def gather_elements(*, axis: int = 0) -> DynamicCustomOp:
    return TakeAlongAxis(axis)


@equivalent("GatherND")
def gather_nd(*, batch_dims: int = 0) -> DynamicCustomOp:
    return GatherNd(batch_dims)


@equivalent("ScatterElements", "Scatter")
def scatter_elements(*, axis: int = 0, reduction: str = "none") -> DynamicCustomOp | None:
    return (
        None if reduction == "mean" else PutAlongAxis(axis, chosen("reduction", reduction, MODES))
    )


@equivalent("ScatterND")
def scatter_nd(*, reduction: str = "none") -> DynamicCustomOp | None:
    return None if reduction == "mean" else ScatterNd(chosen("reduction", reduction, MODES))


@translation("ScatterElements")
def mean_at_elements(
    x: SDVariable, indices: SDVariable, updates: SDVariable, *, axis: int = 0, reduction: str
) -> SDVariable:
    return _mean(PutAlongAxis(axis, "add"), x, indices, updates)


@translation("ScatterND")
def mean_at_points(
    x: SDVariable, indices: SDVariable, updates: SDVariable, *, reduction: str
) -> SDVariable:
    return _mean(ScatterNd("add"), x, indices, updates)


def _mean(
    add: DynamicCustomOp, x: SDVariable, indices: SDVariable, updates: SDVariable
) -> SDVariable:
    wide = working_type(x.dtype) if is_float(x.dtype) or x.dtype.itemsize == 8 else INT64
    start, updates = x.cast_to(wide), updates.cast_to(wide)
    total = add(start, indices, updates)
    count = add(full_like(start, 1), indices, full_like(updates, 1))
    return (total / count if is_float(wide) else total // count).cast_to(x.dtype)


@translation("TensorScatter")
def tensor_scatter(
    cache: SDVariable,
    update: SDVariable,
    starts: SDVariable | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> SDVariable:
    places = iota(update.dim(axis), cache).broadcast_to(update.dim(0), update.dim(axis))
    places = places if starts is None else places + starts.expand_dims(1)
    if chosen("mode", mode, {"linear": False, "circular": True}):
        places %= cache.dim(axis)
    return Scatter(axis_of(cache, axis), batch_axes=1)(cache, places, update)


@equivalent("ReverseSequence")
def reverse_sequence(*, batch_axis: int = 1, time_axis: int = 0) -> DynamicCustomOp:
    return ReverseSequence(time_axis, batch_axis)


@translation("NonZero")
def nonzero(x: SDVariable) -> SDVariable:
    return NonZero()(x.neq("") if x.dtype == STRING else x).permute(1, 0)


@translation("Compress")
def compress(x: SDVariable, condition: SDVariable, *, axis: int | None = None) -> SDVariable:
    return Gather(axis or 0)(x.reshape(-1) if axis is None else x, NonZero()(condition).reshape(-1))


@translation("OneHot")
def one_hot(
    indices: SDVariable, depth: SDVariable, values: SDVariable, *, axis: int = -1
) -> SDVariable:
    indices, depth = indices.cast_to(INT64), depth.cast_to(INT64).reshape(())
    return OneHot(axis)(where(indices < 0, indices + depth, indices), depth, values[1], values[0])


@translation("TopK")
def top_k(
    x: SDVariable, k: SDVariable, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[SDVariable]:
    """Without `sorted` any order will do, so it is this one too."""
    return TopK(axis, bool(largest)).outputs(x, k.reshape(()))


@translation("Unique")
def unique(x: SDVariable, *, axis: int | None = None, sorted: int = 1) -> list[SDVariable]:
    return Unique(axis, bool(sorted)).outputs(x.reshape(-1) if axis is None else x)
