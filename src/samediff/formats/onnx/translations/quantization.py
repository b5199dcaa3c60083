"""Quantising, dequantising, and products of quantised tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from samediff.core.dtypes import FLOAT32, INT32, DataType, extremes, is_float, working_type
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.casts import converted
from samediff.formats.onnx.translations.operands import along
from samediff.formats.onnx.translations.windows import CONVOLUTION_ATTRIBUTES, convolution
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import Round, maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import stop_gradient
from samediff.ops.tensors.creation import iota

UINT8: DataType = np.dtype(np.uint8)


@dataclass(frozen=True)
class StraightThrough(CompositeOp):
    """Its first input, a rounded form of the second, to which the whole gradient goes."""

    op_name = "onnx_straight_through"

    def decompose(self, rounded: SDVariable, original: SDVariable) -> SDVariable:
        return rounded

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [None, grad.cast_to(node.inputs[1].dtype)]


def _spread(parameter: SDVariable, x: SDVariable, axis: int, block_size: int = 0) -> SDVariable:
    """A scale or a zero point for the whole tensor, each slice or each block, to broadcast."""
    if parameter.shape in ((), (1,)):
        return parameter.reshape(())
    if block_size:
        return Gather(axis)(parameter, iota(x.dim(axis), x) // block_size)
    return along(parameter, axis, x) if parameter.ndim == 1 else parameter


def _rounded(x: SDVariable, zero: SDVariable | None, dtype: DataType) -> SDVariable:
    """`x`, counted in steps, as integers around a zero point that broadcasts."""
    steps = Round()(x.cast_to(working_type(x.dtype)))
    steps = steps if zero is None else steps + zero.cast_to(steps.dtype)
    lowest, highest = extremes(dtype)
    return minimum(maximum(steps, lowest), highest).cast_to(dtype)


@translation("QuantizeLinear")
@translation("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: SDVariable,
    scale: SDVariable,
    zero: SDVariable | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> SDVariable:
    dtype = dtype_from_onnx(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    work = dtype_from_onnx(precision) if precision else scale.dtype
    work = work if is_float(work) and work.itemsize > 1 else FLOAT32
    steps = x.cast_to(work) / _spread(scale.cast_to(work), x, axis, block_size)
    zero = None if zero is None else _spread(zero.cast_to(FLOAT32), x, axis, block_size)
    if not is_float(dtype):
        return _rounded(steps, zero, dtype)
    steps = steps if zero is None else steps.cast_to(FLOAT32) + zero
    return stop_gradient(converted(steps, dtype, saturate))


@translation("DequantizeLinear")
@translation("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: SDVariable,
    scale: SDVariable,
    zero: SDVariable | None = None,
    original: SDVariable | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> SDVariable:
    """`original` is what was quantised to give `x`, if that happened in the same graph."""
    steps = x.cast_to(FLOAT32 if is_float(x.dtype) else INT32)
    if zero is not None:
        steps -= _spread(zero.cast_to(steps.dtype), x, axis, block_size)
    y = steps.cast_to(FLOAT32) * _spread(scale.cast_to(FLOAT32), x, axis, block_size)
    y = y.cast_to(dtype_from_onnx(output_dtype) if output_dtype else scale.dtype)
    return y if original is None else StraightThrough()(y, original)


@translation("DynamicQuantizeLinear")
def dynamic_quantize(x: SDVariable) -> list[SDVariable]:
    x = stop_gradient(x)
    low, high = minimum(x.min(), 0), maximum(x.max(), 0)
    scale = where(high.eq(low), 1, (high - low) / 255)
    zero = _rounded(-low / scale, None, UINT8)
    return [_rounded(x / scale, zero, UINT8), scale, zero]


def _centred(x: SDVariable, zero: SDVariable | None, axis: int) -> SDVariable:
    dtype = FLOAT32 if is_float(x.dtype) else INT32
    return (
        x.cast_to(dtype)
        if zero is None
        else x.cast_to(dtype) - _spread(zero.cast_to(dtype), x, axis)
    )


@translation("MatMulInteger")
def integer_matmul(
    a: SDVariable, b: SDVariable, a_zero: SDVariable | None = None, b_zero: SDVariable | None = None
) -> SDVariable:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@translation("QLinearMatMul")
def quantized_matmul(
    a: SDVariable,
    a_scale: SDVariable,
    a_zero: SDVariable,
    b: SDVariable,
    b_scale: SDVariable,
    b_zero: SDVariable,
    scale: SDVariable,
    zero: SDVariable,
) -> SDVariable:
    y = integer_matmul(a, b, a_zero, b_zero).cast_to(FLOAT32)
    a_scale, b_scale, scale = (s.cast_to(FLOAT32) for s in (a_scale, b_scale, scale))
    steps = y * (_spread(a_scale, y, -2) * _spread(b_scale, y, -1) / _spread(scale, y, -2))
    return quantize(steps, steps.graph.literal(1.0), zero, axis=-2)


@translation("ConvInteger", attributes=CONVOLUTION_ATTRIBUTES)
def integer_convolution(
    x: SDVariable,
    w: SDVariable,
    x_zero: SDVariable | None = None,
    w_zero: SDVariable | None = None,
    **placement: Any,
) -> SDVariable:
    return convolution(**placement)(_centred(x, x_zero, 1), _centred(w, w_zero, 0))


@translation("QLinearConv", attributes=CONVOLUTION_ATTRIBUTES)
def quantized_convolution(
    x: SDVariable,
    x_scale: SDVariable,
    x_zero: SDVariable,
    w: SDVariable,
    w_scale: SDVariable,
    w_zero: SDVariable,
    scale: SDVariable,
    zero: SDVariable,
    bias: SDVariable | None = None,
    **placement: Any,
) -> SDVariable:
    y = integer_convolution(x, w, x_zero, w_zero, **placement)
    y = y if bias is None else y + along(bias, 1, y)
    steps = y.cast_to(FLOAT32) * _spread(x_scale * w_scale / scale, y, 1)
    return _rounded(steps, zero.reshape(()), zero.dtype)
