"""Shapes, views, slices and padding."""

from __future__ import annotations

import numpy as np

from samediff.core.checks import collecting_checks
from samediff.core.dtypes import INT64
from samediff.core.sizes import LONGEST_AXIS, Size, is_nonnegative
from samediff.core.types import TensorType
from samediff.formats.onnx.export.native import Exported, Onnx, exporter, native_producer, opset_of
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, choose
from samediff.ops.primitives import shapes
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.padding import PadConstant, fill_value
from samediff.ops.primitives.slicing import Concat, Slice
from samediff.ops.primitives.sources import Iota

_BEFORE_THE_FIRST, _AFTER_THE_LAST = np.iinfo(INT64).min, LONGEST_AXIS


@exporter(shapes.Identity, shapes.StopGradient)
def identity(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return x


@exporter(shapes.ShapeOf)
def shape_of(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return Onnx("Shape", x)


@exporter(shapes.Reshape)
def reshape(op: DynamicCustomOp, x: SDVariable, shape: SDVariable) -> Exported:
    (kind,) = op.infer(x.type, shape.type)
    assert isinstance(kind, TensorType)
    if kind.shape is not None and kind.shape == x.shape:
        return x
    if (earlier := native_producer(x, "Reshape")) and not native_producer(earlier[1], "Slice"):
        x = earlier[1]
    if kind.shape is not None and 0 not in kind.shape:
        sizes = [size if isinstance(size, int) else -1 for size in kind.shape]
        if sizes.count(-1) <= 1:
            return Onnx("Reshape", x, shape=sizes)
    # Before opset 14 a zero copies the input's size, which can matter only to an empty tensor.
    is_exact = opset_of(x.graph) >= 14 or 0 in (kind.shape or ())
    return Onnx("Reshape", x, _vector(shape), allowzero=1 if is_exact else None)


def _vector(sizes: SDVariable) -> SDVariable:
    return (sizes.reshape(1) if sizes.shape == () else sizes).cast_to(INT64)


@exporter(shapes.ExpandDims)
def expand_dims(op: shapes.ExpandDims, x: SDVariable) -> Exported:
    return Onnx("Unsqueeze", x, axes=op.axes) if op.axes else x


@exporter(shapes.Squeeze)
def squeeze(op: shapes.Squeeze, x: SDVariable) -> Exported:
    return x if op.axes == () else Onnx("Squeeze", x, axes=op.axes)


@exporter(shapes.Permute)
def permute(op: shapes.Permute, x: SDVariable) -> Exported:
    axes = [axis % len(op.axes) for axis in op.axes]
    if (earlier := native_producer(x, "Transpose")) and "perm" in earlier[0]:
        axes, x = [earlier[0]["perm"][axis] for axis in axes], earlier[1]
    return x if axes == sorted(axes) else Onnx("Transpose", x, perm=axes)


@exporter(shapes.Transpose)
def transpose(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return Onnx("Transpose", x) if x.shape is None else None


@exporter(shapes.BroadcastTo)
def broadcast_to(op: DynamicCustomOp, x: SDVariable, shape: SDVariable) -> Exported:
    if shape.tensor_type.is_small and shape.tensor_type.as_sizes() == x.shape:
        return x
    return Onnx("Expand", x, _vector(shape))


@exporter(Concat)
def concat(op: Concat, *inputs: SDVariable) -> Exported:
    return Onnx("Concat", *inputs, axis=op.axis) if len(inputs) > 1 else inputs[0]


@exporter(Slice)
def take_slice(op: Slice, x: SDVariable, starts: SDVariable, counts: SDVariable) -> Exported:
    """ONNX clamps the bounds. Where one may be out of range, a reshape insists on the counts."""
    unproved: list[Size] = []
    with collecting_checks(unproved):
        kinds = op.infer(x.type, starts.type, counts.type)
    bounds: list[tuple[Dim, Dim, int, int]] = []
    columns = zip(as_dims(starts), as_dims(counts), op.steps, counts.tensor_type.as_sizes())
    for axis, (start, count, step, size) in enumerate(columns):
        if x.shape is not None and (start, size, step) == (0, x.shape[axis], 1):
            continue
        end = start + (count if step == 1 else (count - 1) * step + (1 if step > 0 else -1))
        if step != 1:  # ONNX would read a bound of -1 from the far end
            end = choose(count < 1, start, choose(end < 0, _BEFORE_THE_FIRST, end))
        elif unproved and not is_nonnegative(starts.tensor_type.as_sizes()[axis]):
            start = choose(start < 0, _AFTER_THE_LAST, start)
        bounds.append((start, end, axis, step))
    if not bounds:
        return x
    first, ends, axes, steps = zip(*bounds)
    strided = steps if set(steps) != {1} else None
    taken = Onnx("Slice", x, starts=first, ends=ends, axes=axes, steps=strided)
    if unproved or x.shape is None:
        return Onnx("Reshape", taken.giving(x.graph, kinds)[0], _vector(counts))
    return taken


@exporter(PadConstant)
def pad(op: PadConstant, x: SDVariable, before: SDVariable, after: SDVariable) -> Exported:
    before, after = _vector(before), _vector(after)
    if all(map(is_nonnegative, before.tensor_type.as_sizes() + after.tensor_type.as_sizes())):
        return _padded(op, x, before, after)
    # ONNX Runtime crops first, and so refuses to crop into the padding of the other end.
    padded = _padded(op, x, maximum(before, 0), maximum(after, 0))
    counts = shapes.shape_of(x) + before + after
    return Slice((1,) * x.ndim)(padded, maximum(-before, 0), counts)


def _padded(op: PadConstant, x: SDVariable, before: SDVariable, after: SDVariable) -> SDVariable:
    pads = Concat()(before, after)
    if (fixed := pads.tensor_type.constant) is not None and not fixed.any():
        return x
    fill = fill_value(op.fill, x.dtype) if op.fill else None
    kinds = op.infer(x.type, before.type, after.type)
    return Onnx("Pad", x, pads=pads, constant_value=fill).giving(x.graph, kinds)[0]


@exporter(Iota)
def iota(op: DynamicCustomOp, count: SDVariable) -> Exported:
    return Onnx("Range", np.int64(0), count.reshape(()).cast_to(INT64), np.int64(1))
