"""Quantising, dequantising, and products of quantised tensors."""

from __future__ import annotations

from typing import Any

from samediff.core.dtypes import FLOAT32, UINT8, is_float
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.nn.windows import CONVOLUTION_ATTRIBUTES, convolution
from samediff.formats.onnx.translations.operands import along
from samediff.graph.variable import SDVariable
from samediff.ops.nn.quantization import (
    Dequantize,
    IntegerConvolution,
    IntegerMatMul,
    Quantize,
    centred,
    quantize_dynamically,
    spread,
)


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
    scale = scale.cast_to(dtype_from_onnx(precision)) if precision else scale
    return Quantize(dtype, axis, block_size, saturate=bool(saturate))(x, scale, zero)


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
    """Archives of version 1 also pass the `original` of `x`, which nothing needs."""
    dtype = dtype_from_onnx(output_dtype) if output_dtype else scale.dtype
    scale = scale if scale.dtype == dtype else scale.cast_to(FLOAT32)
    return Dequantize(axis, block_size)(x, scale, zero).cast_to(dtype)


translation("DynamicQuantizeLinear")(quantize_dynamically)


@translation("MatMulInteger")
def integer_matmul(
    a: SDVariable, b: SDVariable, a_zero: SDVariable | None = None, b_zero: SDVariable | None = None
) -> SDVariable:
    if is_float(a.dtype) or is_float(b.dtype):  # 8-bit floats, which QLinearMatMul may have
        return centred(a, a_zero, -2).cast_to(FLOAT32) @ centred(b, b_zero, -1).cast_to(FLOAT32)
    return IntegerMatMul()(a, b, a_zero, b_zero)


@translation("MatMulIntegerToFloat", domain=MICROSOFT)
def integer_matmul_to_float(
    a: SDVariable,
    b: SDVariable,
    a_scale: SDVariable,
    b_scale: SDVariable,
    a_zero: SDVariable | None = None,
    b_zero: SDVariable | None = None,
    bias: SDVariable | None = None,
) -> SDVariable:
    product = integer_matmul(a, b, a_zero, b_zero).cast_to(FLOAT32)
    scale = a_scale.cast_to(FLOAT32) * b_scale.cast_to(FLOAT32)
    y = (product * scale).cast_to(a_scale.dtype)
    return y if bias is None else y + bias


@translation("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: SDVariable,
    b: SDVariable,
    b_scale: SDVariable,
    b_zero: SDVariable | None = None,
    bias: SDVariable | None = None,
) -> SDVariable:
    steps, scale, zero = quantize_dynamically(a)
    return integer_matmul_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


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
    steps = y * (spread(a_scale, y, -2) * spread(b_scale, y, -1) / spread(scale, y, -2))
    return quantize(steps, steps.graph.literal(1.0), zero, axis=-2)


@translation("ConvInteger", attributes=CONVOLUTION_ATTRIBUTES)
def integer_convolution(
    x: SDVariable,
    w: SDVariable,
    x_zero: SDVariable | None = None,
    w_zero: SDVariable | None = None,
    **placement: Any,
) -> SDVariable:
    channels_last = bool(placement.pop("channels_last", 0))
    op = convolution(**placement).replace(channels_last=channels_last)
    return IntegerConvolution(**op.properties_for_function())(x, w, x_zero, w_zero)


@translation("QLinearConv", attributes=CONVOLUTION_ATTRIBUTES)
@translation("QLinearConv", domain=MICROSOFT, attributes=[*CONVOLUTION_ATTRIBUTES, "channels_last"])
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
    channels = -1 if placement.get("channels_last") else 1
    y = integer_convolution(x, w, x_zero, w_zero, **placement)
    y = y if bias is None else y + along(bias, channels, y)
    steps = y.cast_to(FLOAT32) * spread(x_scale * w_scale / scale, y, channels)
    return quantize(steps, steps.graph.literal(1.0), zero)
