"""Convolution, pooling and the rearranging of images."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from samediff.core.errors import ArgumentError
from samediff.graph.contract.calling import Operand
from samediff.graph.variable import SDVariable
from samediff.ops.image import patches
from samediff.ops.namespaces.geometry import Margins, PerAxis, choice, geometry, per_axis
from samediff.ops.namespaces.namespace import T
from samediff.ops.namespaces.rearrangements import Format2D, Format3D, Rearrangements
from samediff.ops.nn import convolution, pooling
from samediff.ops.nn.lrn import LocalResponseNormalization

WeightsFormat: TypeAlias = Literal["YXIO", "OIYX", "OYXI"]


class Convolutional(Rearrangements[T]):
    """Convolution, pooling and the rearranging of images.

    `kernel`, `stride`, `dilation` and `scale` are one number, or one for each spatial axis. So is
    `padding`, in which an axis may also have a (before, after) pair; "valid" is 0, and "same" gives
    ceil(size / stride) windows.

    Weights are [*kernel, in, out] ("YXIO"), [out, in, *kernel] ("OIYX", as in PyTorch and ONNX) or
    [out, *kernel, in] ("OYXI"). With `groups`, `in` is the channels of one group.
    """

    def _convolve(
        self,
        op: convolution.Convolving,
        x: Operand,
        w: Any,
        bias: Operand,
        weights_format: WeightsFormat,
        name: str | None,
    ) -> T:
        layout = choice("weights_format", weights_format, ["YXIO", "OIYX", "OYXI"])
        if layout == 2:
            rank = w.ndim if isinstance(w, SDVariable) else np.ndim(w)
            order = [*range(1, rank), 0]
            w = w.permute(order) if isinstance(w, SDVariable) else np.transpose(w, order)
        return self._apply(op.replace(kernel_first=layout != 1), x, w, bias, name=name)

    def conv1d(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand = None,
        *,
        stride: PerAxis = 1,
        padding: Margins | Literal["causal"] = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        weights_format: WeightsFormat = "YXIO",
        data_format: Literal["NCW", "NWC"] = "NCW",
        name: str | None = None,
    ) -> T:
        """Cross-correlate signals with filters. "causal" pads so that no result sees the future."""
        if isinstance(padding, str) and padding == "causal":
            padding = [(_reach(weights, weights_format, *per_axis("dilation", dilation, 1)), 0)]
        op = convolution.Convolution(
            **geometry(1, stride, padding, dilation, data_format), groups=groups
        )
        return self._convolve(op, x, weights, bias, weights_format, name)

    def conv2d(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand = None,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        weights_format: WeightsFormat = "YXIO",
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """Cross-correlate images with filters, and add a bias to each channel."""
        op = convolution.Convolution(
            **geometry(2, stride, padding, dilation, data_format), groups=groups
        )
        return self._convolve(op, x, weights, bias, weights_format, name)

    def conv3d(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand = None,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        weights_format: WeightsFormat = "YXIO",
        data_format: Format3D = "NCDHW",
        name: str | None = None,
    ) -> T:
        """Cross-correlate volumes with filters, and add a bias to each channel."""
        op = convolution.Convolution(
            **geometry(3, stride, padding, dilation, data_format), groups=groups
        )
        return self._convolve(op, x, weights, bias, weights_format, name)

    def deconv2d(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand = None,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        groups: int = 1,
        weights_format: WeightsFormat = "YXIO",
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """The transpose of the `conv2d` with the same weights, whose `out` is the input's channels.

        A size becomes (size - 1) * stride + reach - padding + output_padding, where reach is the
        dilated kernel's; under "same", size * stride.
        """
        op = convolution.ConvolutionTranspose(
            **geometry(2, stride, padding, dilation, data_format),
            groups=groups,
            output_padding=per_axis("output_padding", output_padding, 2),
        )
        return self._convolve(op, x, weights, bias, weights_format, name)

    def deconv3d(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand = None,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        groups: int = 1,
        weights_format: WeightsFormat = "YXIO",
        data_format: Format3D = "NCDHW",
        name: str | None = None,
    ) -> T:
        """`deconv2d` for volumes."""
        op = convolution.ConvolutionTranspose(
            **geometry(3, stride, padding, dilation, data_format),
            groups=groups,
            output_padding=per_axis("output_padding", output_padding, 3),
        )
        return self._convolve(op, x, weights, bias, weights_format, name)

    def depthwise_conv2d(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand = None,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """Convolve each channel alone, with weights [kH, kW, C, multiplier]."""
        op = convolution.SeparableConvolution(**geometry(2, stride, padding, dilation, data_format))
        return self._apply(op, x, weights, None, bias, name=name)

    def separable_conv2d(
        self,
        x: Operand,
        depth_weights: Operand,
        point_weights: Operand,
        bias: Operand = None,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """`depthwise_conv2d`, then convolve with `point_weights` [1, 1, C * multiplier, out]."""
        op = convolution.SeparableConvolution(**geometry(2, stride, padding, dilation, data_format))
        return self._apply(op, x, depth_weights, point_weights, bias, name=name)

    def dilation2d(
        self,
        x: Operand,
        weights: Operand,
        *,
        stride: PerAxis = 1,
        padding: Literal["same", "valid"] = "valid",
        dilation: PerAxis = 1,
        name: str | None = None,
    ) -> T:
        """The largest of pixel + weight in each window of [N, H, W, C], for weights [kH, kW, C]."""
        choice("padding", padding, ["valid", "same"])
        window = geometry(2, stride, padding, dilation, "NHWC")
        op = patches.Dilation2D(window["strides"], window["dilations"], window["padding"])
        return self._apply(op, x, weights, name=name)

    # Pooling

    def max_pooling1d(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        data_format: Literal["NCW", "NWC"] = "NCW",
        name: str | None = None,
    ) -> T:
        """The largest value in each window. The gradient goes to the first one that has it."""
        op = pooling.MaxPool(
            per_axis("kernel", kernel, 1), **geometry(1, stride, padding, dilation, data_format)
        )
        return self._apply(op, x, name=name)

    def avg_pooling1d(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        count_padding: bool = False,
        data_format: Literal["NCW", "NWC"] = "NCW",
        name: str | None = None,
    ) -> T:
        """The mean of each window, which leaves padding out unless `count_padding`."""
        op = pooling.AveragePool(
            per_axis("kernel", kernel, 1), **geometry(1, stride, padding, dilation, data_format)
        )
        return self._apply(op.replace(count_padding=count_padding), x, name=name)

    def max_pooling2d(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """The largest value in each window. The gradient goes to the first one that has it."""
        op = pooling.MaxPool(
            per_axis("kernel", kernel, 2), **geometry(2, stride, padding, dilation, data_format)
        )
        return self._apply(op, x, name=name)

    def avg_pooling2d(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        count_padding: bool = False,
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """The mean of each window, which leaves padding out unless `count_padding`."""
        op = pooling.AveragePool(
            per_axis("kernel", kernel, 2), **geometry(2, stride, padding, dilation, data_format)
        )
        return self._apply(op.replace(count_padding=count_padding), x, name=name)

    def max_pooling3d(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        data_format: Format3D = "NCDHW",
        name: str | None = None,
    ) -> T:
        """The largest value in each window. The gradient goes to the first one that has it."""
        op = pooling.MaxPool(
            per_axis("kernel", kernel, 3), **geometry(3, stride, padding, dilation, data_format)
        )
        return self._apply(op, x, name=name)

    def avg_pooling3d(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        count_padding: bool = False,
        data_format: Format3D = "NCDHW",
        name: str | None = None,
    ) -> T:
        """The mean of each window, which leaves padding out unless `count_padding`."""
        op = pooling.AveragePool(
            per_axis("kernel", kernel, 3), **geometry(3, stride, padding, dilation, data_format)
        )
        return self._apply(op.replace(count_padding=count_padding), x, name=name)

    def max_pool_with_argmax(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        dilation: PerAxis = 1,
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> tuple[T, ...]:
        """`max_pooling2d`, and the int64 position of each maximum in its flattened example."""
        op = pooling.MaxPoolWithIndices(
            per_axis("kernel", kernel, 2), **geometry(2, stride, padding, dilation, data_format)
        )
        return self._apply_all(op.replace(include_batch=False), x, name=name)

    def local_response_normalization(
        self,
        x: Operand,
        depth: int,
        *,
        alpha: float = 1.0,
        beta: float = 0.5,
        bias: float = 1.0,
        axis: int = -1,
        name: str | None = None,
    ) -> T:
        """x / (bias + alpha * s) ** beta, where s sums the squared channels within `depth`."""
        op = LocalResponseNormalization(depth=depth, alpha=alpha, beta=beta, bias=bias, axis=axis)
        return self._apply(op, x, name=name)


def _reach(weights: Any, weights_format: str, dilation: int) -> int:
    """How far before its last tap a 1-D kernel begins."""
    shape = weights.shape if isinstance(weights, SDVariable) else np.shape(weights)
    axis = choice("weights_format", weights_format, ["YXIO", "OYXI", "OIYX"])
    if shape is None or len(shape) != 3 or not isinstance(taps := shape[axis], int):
        raise ArgumentError(f"causal padding needs weights of rank 3 and fixed width, not {shape}.")
    return (taps - 1) * dilation
