"""Reading and writing at indices, which is also how sliding windows are spelled out."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import BOOL, INT32, INT64
from samediff.core.types import TensorType
from samediff.formats.onnx.export.native import (
    Exported,
    NotExportableError,
    Onnx,
    exporter,
    opset_of,
)
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, dim_product, larger
from samediff.ops.primitives.gather_scatter import AtIndices, Gather, NonZero, Scatter
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.shapes import move_axis, shape_of
from samediff.ops.primitives.sources import Iota
from samediff.ops.primitives.windows import Fold, Sliding, Unfold

# ScatterElements' name for each mode, and the opset that brought it.
_REDUCTIONS = {
    "update": (None, 11),
    "add": ("add", 16),
    "multiply": ("mul", 16),
    "maximum": ("max", 18),
    "minimum": ("min", 18),
}


@exporter(Gather)
def gather(op: Gather, x: SDVariable, indices: SDVariable) -> Exported:
    if not op.batch_axes:
        return Onnx("Gather", x, _index_type(indices), axis=op.axis)
    blocks, places = _blocks(op, x, indices)
    found = Onnx("GatherElements", blocks, places, axis=2).like(places, x.dtype)
    axis = op.axis % x.ndim
    return found.reshape([*x.sizes[:axis], *indices.sizes[op.batch_axes :], *x.sizes[axis + 1 :]])


@exporter(Scatter)
def scatter(op: Scatter, x: SDVariable, indices: SDVariable, updates: SDVariable) -> Exported:
    """Not ScatterND, whose kernel in ONNX Runtime races where an index occurs twice."""
    reduction, least = _REDUCTIONS[op.mode]
    if opset_of(x.graph) < least:
        raise NotExportableError(
            f"ScatterElements has no such mode before opset {least}", later=True
        )
    if x.dtype == BOOL and reduction:
        return op(x.cast_to(INT32), indices, updates.cast_to(INT32)).cast_to(BOOL)
    blocks, places = _blocks(op, x, indices)
    values = updates.reshape(places.sizes)
    written = Onnx("ScatterElements", blocks, places, values, axis=2, reduction=reduction)
    return written.like(blocks).reshape(shape_of(x))


def _blocks(op: AtIndices, x: SDVariable, indices: SDVariable) -> tuple[SDVariable, SDVariable]:
    """`x` as [batch, outer, axis, inner], and the indices as [batch, outer, count, inner]."""
    axis, split = op.axis % x.ndim, op.batch_axes
    groups = x.sizes[:split], x.sizes[split:axis], indices.sizes[split:], x.sizes[axis + 1 :]
    batch, outer, count, inner = map(dim_product, groups)
    places = _index_type(indices).reshape([batch, 1, count, 1])
    blocks = x.reshape([batch, outer, x.dim(axis), inner])
    return blocks, places.broadcast_to([batch, outer, count, inner])


def _index_type(indices: SDVariable) -> SDVariable:
    return indices if indices.dtype == INT32 else indices.cast_to(INT64)


@exporter(NonZero)
def nonzero(op: DynamicCustomOp, x: SDVariable) -> Exported:
    if x.shape == ():
        return op(x.reshape(1))[:, :0]
    kind = TensorType.with_dynamic_dims(INT64, [None if x.shape is None else x.ndim, None])
    return Onnx("NonZero", x.cast_to(BOOL)).giving(x.graph, [kind])[0].permute(1, 0)


@exporter(Unfold)
def unfold(op: Unfold, x: SDVariable, before: SDVariable, counts: SDVariable) -> Exported:
    lengths = as_dims(counts)
    low, high = _margins(op, x, as_dims(before), lengths, [x.dim(axis) for axis in op.axes])
    x = PadConstant(op.fill or 0)(x, low, high)
    for i, axis in enumerate(op.axes):
        x = move_axis(Gather(axis)(x, _taps(op, i, x, lengths[i])), axis + 1, -1)
    return x


@exporter(Fold)
def fold(op: Fold, windows: SDVariable, before: SDVariable, sizes: SDVariable) -> Exported:
    x, counts = windows, [windows.dim(axis) for axis in op.axes]
    for i, axis in reversed(list(enumerate(op.axes))):
        shape = list(x.sizes[:-1])
        shape[axis] = _span(op, i, counts[i])
        zeros = x.graph.literal(0, x.dtype).broadcast_to(shape)
        taps = _taps(op, i, x, counts[i])
        x = Scatter(axis, mode="add")(zeros, taps, move_axis(x, -1, axis + 1))
    low, high = _margins(op, x, as_dims(before), counts, as_dims(sizes))
    return PadConstant()(x, [-amount for amount in low], [-amount for amount in high])


def _taps(op: Sliding, i: int, x: SDVariable, count: Dim) -> SDVariable:
    """[count, taps]: where each tap lies on the padded axis."""
    windows = Iota()(x.graph.literal(count) if isinstance(count, int) else count)
    return (windows * op.strides[i]).expand_dims(1) + np.arange(op.kernel[i]) * op.dilations[i]


def _span(op: Sliding, i: int, count: Dim) -> Dim:
    return larger((count - 1) * op.strides[i] + (op.kernel[i] - 1) * op.dilations[i] + 1, 0)


def _margins(
    op: Sliding, x: SDVariable, before: list[Dim], counts: list[Dim], sizes: list[Dim]
) -> tuple[list[Dim], list[Dim]]:
    """The padding at each end of every axis that makes the windows cover it exactly."""
    low: list[Dim] = [0] * x.ndim
    high = list(low)
    for i, axis in enumerate(op.axes):
        low[axis], high[axis] = before[i], _span(op, i, counts[i]) - before[i] - sizes[i]
    return low, high
