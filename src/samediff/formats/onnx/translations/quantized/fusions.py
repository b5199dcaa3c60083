"""ONNX Runtime's ops from quantised tensors to a quantised one. Each is the float op between."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samediff.core.dtypes import FLOAT32
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.nn.layers import flat_softmax
from samediff.formats.onnx.translations.nn.windows import average_pool
from samediff.formats.onnx.translations.quantized.quantization import (
    dequantize,
    integer_matmul,
    quantize,
)
from samediff.graph.variable import SDVariable
from samediff.ops.nn.activations import LeakyRelu, Sigmoid, Softmax
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.slicing import concat
from samediff.ops.primitives.windows import spatial_axes

POOL_ATTRIBUTES = ["auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides"]


def _enter_unary(op_type: str, function: Callable[..., SDVariable], *attributes: str) -> None:
    @translation(op_type, domain=MICROSOFT, attributes=attributes)
    def unary(
        x: SDVariable,
        x_scale: SDVariable,
        x_zero: SDVariable | None,
        scale: SDVariable,
        zero: SDVariable | None = None,
        **settings: Any,
    ) -> SDVariable:
        return _like(x, function(dequantize(x, x_scale, x_zero), **settings), scale, zero)


def _enter_binary(op_type: str, function: Callable[..., SDVariable]) -> None:
    @translation(op_type, domain=MICROSOFT)
    def binary(
        a: SDVariable,
        a_scale: SDVariable,
        a_zero: SDVariable | None,
        b: SDVariable,
        b_scale: SDVariable,
        b_zero: SDVariable | None,
        scale: SDVariable,
        zero: SDVariable | None = None,
    ) -> SDVariable:
        y = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _like(a, y, scale, zero)


def _like(x: SDVariable, y: SDVariable, scale: SDVariable, zero: SDVariable | None) -> SDVariable:
    return quantize(y, scale, x.graph.literal(0, x.dtype) if zero is None else zero)


def _global_average(x: SDVariable, channels_last: int = 0) -> SDVariable:
    return x.mean(spatial_axes(x, bool(channels_last)), keepdims=True)


def _average(x: SDVariable, channels_last: int = 0, **placement: Any) -> SDVariable:
    return average_pool(**placement).replace(channels_last=channels_last)(x)


def _softmax(x: SDVariable, opset: int, axis: int = -1) -> SDVariable:
    """It means what the `Softmax` of `opset` does."""
    return Softmax(axis)(x) if opset >= 13 else flat_softmax(x, axis=axis)


_enter_unary("QLinearSoftmax", _softmax, "axis", "opset")
_enter_unary("QLinearSigmoid", Sigmoid())
_enter_unary("QLinearLeakyRelu", lambda x, alpha=0.01: LeakyRelu(alpha)(x), "alpha")
_enter_unary("QLinearGlobalAveragePool", _global_average, "channels_last")
_enter_unary("QLinearAveragePool", _average, "channels_last", *POOL_ATTRIBUTES)
_enter_binary("QLinearAdd", SDVariable.add)
_enter_binary("QLinearMul", SDVariable.mul)


@translation("QLinearConcat", domain=MICROSOFT)
def join(scale: SDVariable, zero: SDVariable, *triples: SDVariable, axis: int) -> SDVariable:
    pieces = [dequantize(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return quantize(concat(pieces, axis), scale, zero)


@translation("QLinearWhere", domain=MICROSOFT)
def choose(
    condition: SDVariable,
    a: SDVariable,
    a_scale: SDVariable,
    a_zero: SDVariable,
    b: SDVariable,
    b_scale: SDVariable,
    b_zero: SDVariable,
    scale: SDVariable,
    zero: SDVariable,
) -> SDVariable:
    y = where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(y, scale, zero)


@translation("QGemm", domain=MICROSOFT)
def gemm(
    a: SDVariable,
    a_scale: SDVariable,
    a_zero: SDVariable,
    b: SDVariable,
    b_scale: SDVariable,
    b_zero: SDVariable,
    bias: SDVariable | None = None,
    scale: SDVariable | None = None,
    zero: SDVariable | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> SDVariable:
    """Without a `scale` for the result, that is a float."""
    total = integer_matmul(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y = (total if bias is None else total + bias).cast_to(FLOAT32) * (alpha * a_scale * b_scale)
    return y if scale is None else quantize(y, scale, zero)
