"""The ops that TensorFlow's own gradients are made of, for models that hold one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samediff.formats.operands import Ints
from samediff.formats.tensorflow.table import enter_binary, translation
from samediff.formats.tensorflow.translations import shapes, windows
from samediff.formats.tensorflow.translations.elementwise import multiply_no_nan
from samediff.formats.tensorflow.translations.operands import filled, is_channels_last
from samediff.graph.reverse import backpropagate, or_zeros
from samediff.graph.variable import SDVariable
from samediff.ops.nn.activations import Selu, Sigmoid
from samediff.ops.primitives.gather_scatter import NonZero
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.shapes import Identity, stop_gradient

_SELU = Selu()

# Each takes its inputs in TensorFlow's order: y is the forward op's result, and x its input.
_FORMULAS: dict[str, Callable[[SDVariable, SDVariable], SDVariable]] = {
    "TanhGrad": lambda y, grad: grad * (1 - y * y),
    "SigmoidGrad": lambda y, grad: grad * y * (1 - y),
    "SqrtGrad": lambda y, grad: multiply_no_nan(0.5 / y, grad),
    "RsqrtGrad": lambda y, grad: multiply_no_nan(-0.5 * y * y * y, grad),
    "ReciprocalGrad": lambda y, grad: -grad * y * y,
    "ReluGrad": lambda grad, x: where(x > 0, grad, 0),
    "Relu6Grad": lambda grad, x: where((x > 0) & (x < 6), grad, 0),
    "EluGrad": lambda grad, y: where(y < 0, grad * (y + 1), grad),
    "SeluGrad": lambda grad, y: grad * where(y < 0, y + _SELU.scale * _SELU.alpha, _SELU.scale),
    "SoftplusGrad": lambda grad, x: grad * Sigmoid()(x),
    "SoftsignGrad": lambda grad, x: grad / (1 + abs(x)) ** 2,
}


enter_binary(_FORMULAS)


@translation("LeakyReluGrad")
def leaky_relu(grad: SDVariable, x: SDVariable, *, alpha: float = 0.2) -> SDVariable:
    return where(x > 0, grad, grad * alpha)


@translation("BiasAddGrad")
def bias(grad: SDVariable, *, data_format: str = "NHWC") -> SDVariable:
    channels = grad.ndim - 1 if is_channels_last(data_format) else 1
    return grad.sum([axis for axis in range(grad.ndim) if axis != channels])


@translation("BroadcastGradientArgs", outputs="r0 r1")
def broadcast_axes(a: SDVariable, b: SDVariable) -> list[SDVariable]:
    """For each of two shapes, the axes of the broadcast over which its gradient is summed."""
    rank = max(a.fixed_dim(0), b.fixed_dim(0))
    differ = a.neq(b).max() if a.dims == b.dims else True
    a, b = (pad_axis(shape, 0, rank - shape.fixed_dim(0), 0, 1) for shape in (a, b))
    return [NonZero()(shape.eq(1) & differ).reshape(-1).cast_to(a.dtype) for shape in (a, b)]


def _pulled_back(
    forward: Callable[..., SDVariable], x: SDVariable, grad: SDVariable, **attributes: Any
) -> SDVariable:
    """The gradient for `x` of an op in which it is linear, at least piecewise."""
    start = Identity()(stop_gradient(x))
    (found,) = backpropagate([(forward(start, **attributes), grad)], [start], given=[start])
    return or_zeros(found, start)


@translation("StridedSliceGrad", outputs="output:grad")
def strided_slice(
    shape: SDVariable,
    begin: SDVariable,
    end: SDVariable,
    strides: SDVariable,
    grad: SDVariable,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> SDVariable:
    return _pulled_back(
        lambda x, **masks: shapes.strided_slice(x, begin, end, strides, **masks),
        filled(grad, 0, shape),
        grad,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )


@translation("MaxPoolGrad", "MaxPool3DGrad")
def max_pool(
    x: SDVariable,
    y: SDVariable,
    grad: SDVariable,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
) -> SDVariable:
    window = {"ksize": ksize, "strides": strides, "padding": padding, "data_format": data_format}
    return _pulled_back(windows.max_pool, x, grad, **window, explicit_paddings=explicit_paddings)


@translation("AvgPoolGrad", "AvgPool3DGrad", outputs="output:grad")
def average_pool(
    shape: SDVariable,
    grad: SDVariable,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str = "NHWC",
) -> SDVariable:
    window = {"ksize": ksize, "strides": strides, "padding": padding, "data_format": data_format}
    return _pulled_back(windows.average_pool, filled(grad, 0, shape), grad, **window)


@translation("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
def convolution_filter(
    x: SDVariable,
    shape: SDVariable,
    grad: SDVariable,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (),
) -> SDVariable:
    return _pulled_back(
        lambda w, **geometry: windows.convolution(x, w, **geometry),
        filled(grad, 0, shape),
        grad,
        strides=strides,
        padding=padding,
        explicit_paddings=explicit_paddings,
        data_format=data_format,
        dilations=dilations,
    )
