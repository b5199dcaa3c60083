"""Convolutions and poolings."""

from __future__ import annotations

import math
from typing import Any

from samediff.core.errors import ShapeError
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.onnx.translations.operands import along
from samediff.formats.operands import Ints, chosen, integers
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, dim_product, larger
from samediff.ops.nn.convolution import Convolution, ConvolutionTranspose
from samediff.ops.nn.pooling import AveragePool, MaxPool, MaxPoolWithIndices, NormPool
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.windows import place_windows, spatial_axes

PADDINGS = {
    "NOTSET": "explicit",
    "": "explicit",
    "VALID": "explicit",
    "SAME_UPPER": "same",
    "SAME_LOWER": "same_lower",
}


def geometry(auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    """The properties that place the windows."""
    return {
        "padding": chosen("auto_pad", auto_pad, PADDINGS),
        "pads": pads if auto_pad in ("NOTSET", "") else (),
        "strides": strides,
        "dilations": dilations,
    }


CONVOLUTION_ATTRIBUTES = ["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"]


@equivalent("Conv")
def convolution(
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),  # only repeats the shape of the weights
    pads: Ints = (),
    strides: Ints = (),
) -> Convolution:
    return Convolution(groups=group, **geometry(auto_pad, pads, strides, dilations))


@translation("ConvTranspose")
def convolution_transpose(
    x: SDVariable,
    w: SDVariable,
    bias: SDVariable | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),  # only repeats the shape of the weights
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> SDVariable:
    placement = geometry(auto_pad, pads, strides, dilations)
    op = ConvolutionTranspose(groups=group, output_padding=output_padding, **placement)
    if op.padding == "explicit" and not output_shape:
        return op(x, w, bias)
    # The pads are whatever leaves the wanted size. Where that is more than the whole result, the
    # rest is added at the end.
    whole = op.replace(padding="explicit", pads=())(x, w)
    axes = spatial_axes(x, channels_last=False)
    steps = strides or (1,) * len(axes)
    sizes = output_shape[-len(axes) :] or [x.dim(axis) * step for axis, step in zip(axes, steps)]
    before: list[Dim] = [0, 0]
    after: list[Dim] = [0, 0]
    for axis, size in zip(axes, sizes):
        excess = whole.dim(axis) - size
        before.append(-(larger(excess + (auto_pad != "SAME_UPPER"), 0) // 2))
        after.append(-excess - before[-1])
    y = PadConstant()(whole, before, after)
    return y if bias is None else y + along(bias, 1, y)


@translation("Col2Im")
def col2im(
    x: SDVariable,
    image_shape: SDVariable,
    block_shape: SDVariable,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> SDVariable:
    kernel, sizes = integers(block_shape), as_dims(image_shape)
    outer, rank = [x.dim(0), x.dim(1) // math.prod(kernel)], len(kernel)
    image = x.graph.literal(0).broadcast_to([*outer, *sizes])
    windows = place_windows(image, range(2, rank + 2), kernel, strides, dilations, pads)
    taps = x.reshape([*outer, *kernel, *windows.counts])
    return windows.fold(taps.permute([0, 1, *range(rank + 2, taps.ndim), *range(2, rank + 2)]))


@translation("MaxUnpool")
def max_unpool(
    x: SDVariable,
    indices: SDVariable,
    output_shape: SDVariable | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> SDVariable:
    rank = len(kernel_shape)
    strides, pads = strides or (1,) * rank, pads or (0,) * 2 * rank
    if not x.ndim - 2 == rank == len(strides) == len(pads) / 2:
        raise ShapeError("each spatial axis needs one kernel size, one stride and two pads.")
    sizes = list(x.sizes[:2])
    for i, taps in enumerate(kernel_shape):
        sizes.append((x.dim(i + 2) - 1) * strides[i] + taps - pads[i] - pads[rank + i])
    sizes = sizes if output_shape is None else as_dims(output_shape)
    zeros = x.graph.literal(0, x.dtype).broadcast_to([dim_product(sizes)])
    return Scatter()(zeros, indices, x).reshape(sizes)


@equivalent("MaxPool")
def max_pool(
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    output_count: int,
) -> DynamicCustomOp:
    placement = geometry(auto_pad, pads, strides, dilations)
    placement |= {"kernel": kernel_shape, "ceil_mode": ceil_mode, "may_exceed": True}
    if output_count == 1:
        return MaxPool(**placement)
    return MaxPoolWithIndices(**placement, column_major=bool(storage_order))


@equivalent("AveragePool")
def average_pool(
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> DynamicCustomOp:
    placement = geometry(auto_pad, pads, strides, dilations)
    placement["may_exceed"] = True
    return AveragePool(
        kernel_shape, ceil_mode=bool(ceil_mode), count_padding=bool(count_include_pad), **placement
    )


@equivalent("LpPool")
def norm_pool(
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> DynamicCustomOp:
    placement = geometry(auto_pad, pads, strides, dilations)
    return NormPool(kernel_shape, ceil_mode=bool(ceil_mode), p=p, may_exceed=True, **placement)


@translation("GlobalAveragePool")
def global_average_pool(x: SDVariable) -> SDVariable:
    return x.mean(spatial_axes(x, channels_last=False), keepdims=True)


@translation("GlobalMaxPool")
def global_max_pool(x: SDVariable) -> SDVariable:
    return x.max(spatial_axes(x, channels_last=False), keepdims=True)


@translation("GlobalLpPool")
def global_norm_pool(x: SDVariable, *, p: int = 2) -> SDVariable:
    kernel = tuple(map(x.fixed_dim, spatial_axes(x, channels_last=False)))
    return NormPool(kernel, p=p)(x)
