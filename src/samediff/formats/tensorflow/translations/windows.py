"""Convolutions, poolings and other ops on sliding windows, in both layouts."""

from __future__ import annotations

from typing import Any

from samediff.core.dtypes import INT64, DataType
from samediff.core.errors import ArgumentError, ShapeError
from samediff.formats.operands import Ints, integers, require_among, require_rank
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import is_channels_last
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dims
from samediff.ops.image.patches import Dilation2D, ExtractImagePatches
from samediff.ops.nn.convolution import Convolution, ConvolutionTranspose
from samediff.ops.nn.pooling import AveragePool, MaxPool, MaxPoolWithIndices
from samediff.ops.primitives.windows import Padding, place_windows


def _spatial(name: str, values: Ints, channels_last: bool = True, neutral: int = 1) -> Ints:
    """The entries for the spatial axes, of an attribute that has one for every axis."""
    inner = values[1:-1] if channels_last else values[2:]
    others = values[:1] + (values[-1:] if channels_last else values[1:2])
    if values and (not inner or others != (neutral, neutral)):
        raise ArgumentError(f"{name} {list(values)} must be {neutral} for batch and channels.")
    return inner


def _padding(padding: str) -> Padding:
    require_among("padding", padding, ["SAME", "VALID", "EXPLICIT"])
    return "same" if padding == "SAME" else "explicit"


def _geometry(
    strides: Ints, dilations: Ints, padding: str, explicit_paddings: Ints, data_format: str
) -> dict[str, Any]:
    """The properties that convolutions and poolings share."""
    last = is_channels_last(data_format)
    ends = (_spatial("explicit_paddings", explicit_paddings[end::2], last, 0) for end in (0, 1))
    return {
        "strides": _spatial("strides", strides, last),
        "dilations": _spatial("dilations", dilations, last),
        "pads": sum(ends, ()) if padding == "EXPLICIT" else (),
        "padding": _padding(padding),
        "channels_last": last,
    }


def _groups(channels: object, w: SDVariable) -> int:
    """Channels that are not fixed count as one group. If they are not, the run says so."""
    if w.ndim < 3:
        raise ShapeError(f"the filter must be [*kernel, in, out], but has rank {w.ndim}.")
    inner = w.dims[-2]
    if isinstance(channels, int) and isinstance(inner, int) and inner > 0:
        return max(channels // inner, 1)
    return 1


def _grouped(w: SDVariable) -> SDVariable:
    """A depthwise filter [H, W, C, multiplier] as that of a convolution in C groups."""
    require_rank("H, W, C, multiplier", w)
    return w.reshape(w.dim(0), w.dim(1), 1, w.dim(2) * w.dim(3))


@translation("Conv2D", "Conv3D")
def convolution(
    x: SDVariable,
    w: SDVariable,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (),
) -> SDVariable:
    geometry = _geometry(strides, dilations, padding, explicit_paddings, data_format)
    channels = x.dim(-1 if geometry["channels_last"] else 1)
    return Convolution(**geometry, groups=_groups(channels, w), kernel_first=True)(x, w)


@translation("DepthwiseConv2dNative")
def depthwise_convolution(
    x: SDVariable,
    w: SDVariable,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (),
) -> SDVariable:
    geometry = _geometry(strides, dilations, padding, explicit_paddings, data_format)
    return Convolution(**geometry, groups=w.fixed_dim(2), kernel_first=True)(x, _grouped(w))


@translation("Conv2DBackpropInput", "Conv3DBackpropInputV2", outputs="output:x")
def transposed_convolution(
    shape: SDVariable,
    w: SDVariable,
    x: SDVariable,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (),
) -> SDVariable:
    """`shape` is the result's, or only its spatial sizes."""
    geometry = _geometry(strides, dilations, padding, explicit_paddings, data_format)
    sizes, groups = as_dims(shape), 1
    if len(sizes) == w.ndim > 1:
        groups = _groups(sizes.pop(-1 if geometry["channels_last"] else 1), w)
        del sizes[0]
    return ConvolutionTranspose(**geometry, groups=groups, kernel_first=True)(x, w, None, sizes)


@translation("DepthwiseConv2dNativeBackpropInput", outputs="output:x")
def transposed_depthwise_convolution(
    shape: SDVariable,
    w: SDVariable,
    x: SDVariable,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (),
) -> SDVariable:
    geometry = _geometry(strides, dilations, padding, explicit_paddings, data_format)
    op = ConvolutionTranspose(**geometry, groups=w.fixed_dim(2), kernel_first=True)
    return op(x, _grouped(w), None, shape[1:3] if op.channels_last else shape[2:])


@translation("MaxPool", "MaxPool3D")
def max_pool(
    x: SDVariable,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
) -> SDVariable:
    last = is_channels_last(data_format)
    if last and ksize[-1:] != (1,) and not explicit_paddings:  # it pools across channels
        op = MaxPool(ksize[1:], strides[1:], padding=_padding(padding), channels_last=True)
        return op(x.expand_dims(-1)).squeeze(-1)
    geometry = _geometry(strides, (), padding, explicit_paddings, data_format)
    return MaxPool(_spatial("ksize", ksize, last), **geometry)(x)


@translation("MaxPoolV2")
def max_pool_v2(
    x: SDVariable,
    ksize: SDVariable,
    strides: SDVariable,
    *,
    padding: str,
    data_format: str = "NHWC",
) -> SDVariable:
    kernel, steps = tuple(integers(ksize)), tuple(integers(strides))
    return max_pool(x, ksize=kernel, strides=steps, padding=padding, data_format=data_format)


@translation("MaxPoolWithArgmax", outputs="output argmax:Targmax")
def max_pool_with_indices(
    x: SDVariable,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    Targmax: DataType = INT64,
    include_batch_in_index: bool = False,
) -> list[SDVariable]:
    geometry = _geometry(strides, (), padding, (), "NHWC")
    op = MaxPoolWithIndices(
        _spatial("ksize", ksize), **geometry, include_batch=include_batch_in_index
    )
    y, indices = op.outputs(x)
    return [y, indices.cast_to(Targmax)]


@translation("AvgPool", "AvgPool3D")
def average_pool(
    x: SDVariable, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NHWC"
) -> SDVariable:
    geometry = _geometry(strides, (), padding, (), data_format)
    return AveragePool(_spatial("ksize", ksize, geometry["channels_last"]), **geometry)(x)


@translation("Dilation2D")
def dilation(
    x: SDVariable, w: SDVariable, *, strides: Ints, rates: Ints, padding: str
) -> SDVariable:
    op = Dilation2D(_spatial("strides", strides), _spatial("rates", rates), _padding(padding))
    return op(x, w)


@translation("ExtractImagePatches")
def image_patches(
    x: SDVariable, *, ksizes: Ints, strides: Ints, rates: Ints, padding: str
) -> SDVariable:
    if not len(ksizes) == len(strides) == len(rates) == 4:
        raise ArgumentError("ksizes, strides and rates need 4 entries each.")
    kh, kw = _spatial("ksizes", ksizes)
    sh, sw = _spatial("strides", strides)
    dh, dw = _spatial("rates", rates)
    return ExtractImagePatches(kh, kw, sh, sw, dh, dw, _padding(padding) == "same")(x)


@translation("ExtractVolumePatches")
def volume_patches(x: SDVariable, *, ksizes: Ints, strides: Ints, padding: str) -> SDVariable:
    require_rank("N, D, H, W, C", x)
    kernel, steps = _spatial("ksizes", ksizes), _spatial("strides", strides)
    taps = place_windows(x, (1, 2, 3), kernel, steps, padding=_padding(padding)).unfold(x)
    depth = x.dim(4) * kernel[0] * kernel[1] * kernel[2]
    return taps.permute(0, 1, 2, 3, 5, 6, 7, 4).reshape([*taps.sizes[:4], depth])
