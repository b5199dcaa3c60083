"""Activations, and the other functions of one float that ONNX has."""

from __future__ import annotations

import numpy as np

from samediff.formats.onnx.export.native import Exported, Onnx, exporter, opset_of
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.math import trigonometry
from samediff.ops.math.functions import ClipByValue
from samediff.ops.nn import activations

# These have ONNX's name, and their properties are its attributes.
_NAMESAKES = (
    activations.Relu,
    activations.Sigmoid,
    activations.LeakyRelu,
    activations.Elu,
    activations.HardSigmoid,
    activations.HardSwish,
    activations.Softplus,
    activations.Softsign,
    activations.Mish,
    trigonometry.Tan,
    trigonometry.Asin,
    trigonometry.Acos,
    trigonometry.Atan,
    trigonometry.Sinh,
    trigonometry.Cosh,
    trigonometry.Asinh,
    trigonometry.Acosh,
    trigonometry.Atanh,
)


@exporter(*_NAMESAKES)
def namesake(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return Onnx(type(op).__name__, x, **op.properties_for_function())


@exporter(activations.Selu)
def selu(op: activations.Selu, x: SDVariable) -> Exported:
    return Onnx("Selu", x, alpha=op.alpha, gamma=op.scale)


@exporter(activations.Relu6, activations.HardTanh)
def clipped(op: DynamicCustomOp, x: SDVariable) -> Exported:
    low, high = (0, 6) if isinstance(op, activations.Relu6) else (-1, 1)
    return Onnx("Clip", x, min=np.array(low, x.dtype), max=np.array(high, x.dtype))


@exporter(ClipByValue)
def clip(
    op: ClipByValue, x: SDVariable, low: SDVariable | None = None, high: SDVariable | None = None
) -> Exported:
    # In place of a missing bound ONNX takes the largest finite number, which clips an infinity.
    if low is None or high is None or (low.shape, high.shape) != ((), ()):
        return None
    return Onnx("Clip", x, min=low, max=high)


@exporter(activations.PRelu)
def prelu(op: activations.PRelu, x: SDVariable, slope: SDVariable) -> Exported:
    (result,) = op.infer(x.type, slope.type)
    fits = not op.shared_axes and result == x.tensor_type.without_elements()
    return Onnx("PRelu", x, slope) if fits else None


@exporter(activations.Gelu)
def gelu(op: activations.Gelu, x: SDVariable) -> Exported:
    return Onnx("Gelu", x, approximate="tanh" if op.approximate else None)


@exporter(activations.Softmax, activations.LogSoftmax)
def softmax(op: activations.Softmax | activations.LogSoftmax, x: SDVariable) -> Exported:
    if opset_of(x.graph) >= 13:
        return Onnx(type(op).__name__, x, axis=op.axis)
    last = x.ndim - 1  # before that, the op spans every axis from the given one on
    return Onnx(type(op).__name__, x, axis=last) if op.axis in (-1, last) else None
