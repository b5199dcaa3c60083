"""Convolutions, poolings and upsampling."""

from __future__ import annotations

from typing import Any

from samediff.core.errors import UnsupportedError
from samediff.formats.nd4j.table import CUSTOM, OpContext, Translation, alike, translates
from samediff.graph.variable import SDVariable
from samediff.ops.nn import pooling2d
from samediff.ops.nn.convolution import Convolution, ConvolutionTranspose, Convolving
from samediff.ops.nn.im2col import Col2im, Im2col
from samediff.ops.nn.pooling import AveragePool, MaxPool
from samediff.ops.nn.upsampling import Upsampling2d, Upsampling3d
from samediff.ops.primitives.shapes import move_axis

_ALIKE = (
    Col2im,
    Im2col,
    Upsampling2d,
    pooling2d.AvgPooling2D,
    pooling2d.MaxPooling2D,
    pooling2d.PNormPooling2D,
)
CUSTOM.update({op_class.op_name: alike(op_class) for op_class in _ALIKE})


def as_vector(bias: SDVariable | None) -> SDVariable | None:
    """ND4J also takes a bias as a row."""
    return bias if bias is None or bias.ndim == 1 else bias.reshape(-1)


def _geometry(context: OpContext, rank: int) -> dict[str, Any]:
    """The arguments that all windows begin with: kernel, strides, pads, dilations and a mode."""
    kernel, strides, pads, dilations = (context.ints(k * rank, (k + 1) * rank) for k in range(4))
    geometry = {"strides": strides, "dilations": dilations}
    match context.i(4 * rank):
        case 0:
            return geometry | {"pads": pads * 2}
        case 1:
            return geometry | {"padding": "same"}
        case 2 if rank == 1:  # causal
            return geometry | {"pads": ((kernel[0] - 1) * dilations[0], 0)}
    raise UnsupportedError(f"its padding mode, {context.i(4 * rank)}, is not known.")


def _weights_format(context: OpContext, rank: int) -> int:
    """0 is [*kernel, in, out], 1 is [out, in, *kernel] and 2 is [out, *kernel, in]."""
    return int(context.choice(4 * rank + 2, range(3), default=0))


def _convolving(op_class: type[Convolving], rank: int) -> Translation:
    def translation(
        context: OpContext, x: SDVariable, w: SDVariable, bias: SDVariable | None = None
    ) -> SDVariable:
        layout, channels_last = _weights_format(context, rank), context.i(4 * rank + 1, 0)
        op = op_class(
            **_geometry(context, rank), channels_last=channels_last, kernel_first=not layout
        )
        return op(x, move_axis(w, -1, 1) if layout == 2 else w, as_vector(bias))

    return translation


CUSTOM.update(
    conv1d=_convolving(Convolution, 1),
    conv2d=_convolving(Convolution, 2),
    conv3dnew=_convolving(Convolution, 3),
    deconv2d=_convolving(ConvolutionTranspose, 2),
    deconv3d=_convolving(ConvolutionTranspose, 3),
)


def _kernel_first(context: OpContext, w: SDVariable) -> SDVariable:
    layout = _weights_format(context, 2)
    return w.permute((2, 3, 1, 0) if layout == 1 else (1, 2, 3, 0)) if layout else w


@translates("depthwise_conv2d")
def depthwise(
    context: OpContext, x: SDVariable, w: SDVariable, bias: SDVariable | None = None
) -> SDVariable:
    w = _kernel_first(context, w)
    op = Convolution(
        **_geometry(context, 2),
        groups=w.fixed_dim(2),
        channels_last=context.i(9, 0),
        kernel_first=True,
    )
    return op(x, w.reshape(w.dim(0), w.dim(1), 1, -1), as_vector(bias))


@translates("sconv2d")
def separable(
    context: OpContext,
    x: SDVariable,
    w: SDVariable,
    mixing: SDVariable | None = None,
    bias: SDVariable | None = None,
) -> SDVariable:
    if mixing is None or mixing.ndim != 4:  # then it is the bias
        return depthwise(context, x, w, mixing)
    if _kernel_first(context, w).fixed_dim(2) == 1:
        raise UnsupportedError(
            "with one input channel ND4J skips the pointwise weights, which is unlikely to be "
            "meant. Use depthwise_conv2d and then conv2d."
        )
    pointwise = Convolution(channels_last=context.i(9, 0), kernel_first=True)
    return pointwise(depthwise(context, x, w), _kernel_first(context, mixing), as_vector(bias))


@translates("maxpool3dnew")
def max_pool3d(context: OpContext, x: SDVariable) -> SDVariable:
    context.i(13, 0)  # what averages do with padding
    return MaxPool(context.ints(0, 3), **_geometry(context, 3), channels_last=context.i(14, 0))(x)


@translates("avgpool3dnew")
def average_pool3d(context: OpContext, x: SDVariable) -> SDVariable:
    layout = {"count_padding": context.i(13, 0), "channels_last": context.i(14, 0)}
    return AveragePool(context.ints(0, 3), **_geometry(context, 3), **layout)(x)


@translates("upsampling3d")
def upsampling3d(context: OpContext, x: SDVariable) -> SDVariable:
    """Java writes [D, H, W, D, layout], where the kernel expects [D, H, W, layout]."""
    rest = context.ints(3)
    return Upsampling3d(context.i(0), context.i(1), context.i(2), ncdhw=bool(rest and rest[-1]))(x)
