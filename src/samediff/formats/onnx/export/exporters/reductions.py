"""Reductions, running totals and matrix products."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import BOOL, INT32, INT64, UINT64, extremes, is_float
from samediff.formats.onnx.export.native import (
    Exported,
    Onnx,
    exporter,
    native_producer,
    opset_of,
    with_control_flow,
)
from samediff.graph.variable import SDVariable
from samediff.ops.control.loop import build_while
from samediff.ops.dims import dim_product
from samediff.ops.nn.activations import clamp
from samediff.ops.primitives import reductions
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.contraction import Contract, MatMul
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.shapes import move_axis

_HALF_RANGE = np.uint64(2**63)
# The types whose maximum and minimum are taken in a wider one.
_NARROW = ("bool", "int16", "uint16", "uint32")


def in_signed_order(x: SDVariable) -> SDVariable:
    """int64 values that compare as uint64 ones do, which few kernels take. Other types pass."""
    return (x + _HALF_RANGE).cast_to(INT64) if x.dtype == UINT64 else x


@exporter(reductions.ReduceSum)
def total(op: reductions.ReduceSum, x: SDVariable) -> Exported:
    """ONNX Runtime adds integers in float64, which rounds large ones, and saturates."""
    if is_float(x.dtype) or x.tensor_type.known is not None:
        return reduce(op, x)
    if x.shape is None:
        if op.axes is None and not op.keepdims:
            return op(x.reshape(-1))
        return reduce(op, x) if x.dtype.itemsize == 8 else op(x.cast_to(INT64)).cast_to(x.dtype)
    axes = op.require_axes(op.axes, x.shape)
    if not axes:
        return x
    if x.dtype.itemsize < 8:
        (kind,) = op.infer(x.cast_to(INT64).type)
        wide = Onnx("ReduceSum", x.cast_to(INT64), axes=axes, keepdims=op.keepdims)
        return wide.giving(x.graph, [kind])[0].cast_to(x.dtype)
    ones = x.graph.literal(1, x.dtype).broadcast_to([x.dim(axis) for axis in axes])
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    sums = Contract(0, len(axes))(x.permute([*kept, *axes]), ones)
    return sums.expand_dims(axes) if op.keepdims else sums


@exporter(reductions.ReduceProd)
def product(op: reductions.ReduceProd, x: SDVariable) -> Exported:
    """ONNX Runtime multiplies integers in float64 too, which is exact for sizes."""
    if is_float(x.dtype) or x.tensor_type.known is not None or native_producer(x, "Shape"):
        return reduce(op, x)
    if x.shape is None and op.axes is None and not op.keepdims:
        return op(x.reshape(-1))
    axes = op.require_axes(op.axes, x.dims)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    sizes = [x.dim(axis) for axis in kept]
    count = dim_product(x.dim(axis) for axis in axes)
    rows = x.permute([*axes, *kept]).reshape([count, dim_product(sizes)])
    products = with_control_flow(_halved_to_one_row, rows)[0].reshape(sizes)
    return products.expand_dims(axes) if op.keepdims else products


def _halved_to_one_row(x: SDVariable) -> list[SDVariable]:
    def step(rows: SDVariable) -> list[SDVariable]:
        count = x.graph.literal(0) + rows.dim(0)
        half = maximum((count + 1) // 2, 1)
        pairs = pad_axis(rows, 0, 0, 2 * half - count, 1).reshape([2, half, x.dim(1)])
        return [half > 1, pairs[0] * pairs[1]]

    return build_while(x.graph.literal(True), [x], step)


@exporter(reductions.ReduceMax, reductions.ReduceMin)
def extremum(op: reductions.ReduceExtremum, x: SDVariable) -> Exported:
    plain = reduce(op, x)
    if not is_float(x.dtype) or not isinstance(plain, Onnx):
        return plain
    # ONNX does not say that NaN wins. Whichever sum holds one is NaN, and the others are 0.
    nans = reductions.ReduceSum(op.axes, op.keepdims)(where(is_nan(x), x, 0))
    return plain.giving(x.graph, op.infer(x.type))[0] - nans


def is_nan(x: SDVariable) -> SDVariable:
    return Onnx("IsNaN", x).like(x, BOOL)


def reduce(op: reductions.AlongAxes, x: SDVariable) -> Exported:
    if x.dtype == UINT64 and isinstance(op, reductions.ReduceExtremum):
        return op(in_signed_order(x)).cast_to(UINT64) + _HALF_RANGE
    if x.dtype.name in _NARROW and isinstance(op, reductions.ReduceExtremum):
        # Over no elements, the wider type's own extreme comes out.
        low, high = map(int, extremes(x.dtype))
        return clamp(op(x.cast_to(INT64)), low, high).cast_to(x.dtype)
    # ONNX Runtime ignores a negative axis of an empty tensor.
    axes = op.axes if x.shape is None else op.require_axes(op.axes, x.shape)
    return x if axes == () else Onnx(type(op).__name__, x, axes=axes, keepdims=op.keepdims)


@exporter(reductions.ReduceMean)
def mean(op: reductions.ReduceMean, x: SDVariable) -> Exported:
    return reduce(op, x) if is_float(x.dtype) and 0 not in (x.shape or ()) else None


@exporter(reductions.ArgMax, reductions.ArgMin)
def arg_extremum(op: reductions.ArgExtremum, x: SDVariable) -> Exported:
    if op.axis is None:
        return None
    axis = op.axis if x.shape is None else op.axis % x.ndim
    x, last = in_signed_order(x), op.last or None
    if is_float(x.dtype):  # NaN wins, so where there is one, only NaN may be the extreme
        flags = is_nan(x).cast_to(INT32)
        sign = 1 if isinstance(op, reductions.ArgMax) else -1
        x = where(flags.max(axis, keepdims=True) > 0, (flags * sign).cast_to(x.dtype), x)
    return Onnx(type(op).__name__, x, axis=axis, keepdims=op.keepdims, select_last_index=last)


@exporter(reductions.CumSum)
def cumsum(op: reductions.CumSum, x: SDVariable) -> Exported:
    return Onnx("CumSum", x, np.int64(op.axis), exclusive=op.exclusive, reverse=op.reverse)


@exporter(reductions.CumProd)
def cumprod(op: reductions.CumProd, x: SDVariable) -> Exported:
    size = x.dims[op.axis]
    if opset_of(x.graph) >= 26 or not isinstance(size, int):
        return Onnx("CumProd", x, np.int64(op.axis), exclusive=op.exclusive, reverse=op.reverse)

    def shifted(x: SDVariable, distance: int) -> SDVariable:
        before = -distance if op.reverse else distance
        return pad_axis(x, op.axis, before, -before, 1)

    total = shifted(x, 1) if op.exclusive and size else x
    for doubling in range(max(size - 1, 0).bit_length()):
        total *= shifted(total, 2**doubling)
    return total


@exporter(MatMul)
def matmul(op: MatMul, a: SDVariable, b: SDVariable) -> Exported:
    if op.transpose_result or 0 in (a.shape or ()) + (b.shape or ()):
        return None
    a = move_axis(a, -1, -2) if op.transpose_a and a.ndim > 1 else a
    b = move_axis(b, -1, -2) if op.transpose_b and b.ndim > 1 else b
    return Onnx("MatMul", a, b)


@exporter(Contract)
def contract(op: Contract, a: SDVariable, b: SDVariable) -> Exported:
    split, end = op.batch_axes, a.ndim - op.summed_axes
    batch, rows, summed = a.sizes[:split], a.sizes[split:end], a.sizes[end:]
    columns = b.sizes[split + op.summed_axes :]
    if 0 in a.dims + b.dims:
        return a.graph.literal(0, a.dtype).broadcast_to([*batch, *rows, *columns])
    left = a.reshape([*batch, dim_product(rows), dim_product(summed)])
    right = b.reshape([*batch, dim_product(summed), dim_product(columns)])
    # `MatMul` would come back here where the opset has no product for the type.
    product = Onnx("MatMul", left, right).giving(a.graph, MatMul().infer(left.type, right.type))
    return product[0].reshape([*batch, *rows, *columns])
