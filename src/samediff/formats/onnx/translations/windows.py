"""Convolutions and poolings."""

from __future__ import annotations

from typing import Any

from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.onnx.translations.operands import chosen
from samediff.graph.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.convolution import Convolution
from samediff.ops.pooling import AveragePool, MaxPool, NormPool
from samediff.ops.windows import spatial_axes

Ints = tuple[int, ...]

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


@equivalent("MaxPool")
def max_pool(
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,  # only bears on the indices
    strides: Ints = (),
) -> MaxPool:
    placement = geometry(auto_pad, pads, strides, dilations)
    return MaxPool(kernel_shape, ceil_mode=bool(ceil_mode), **placement)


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
    return NormPool(kernel_shape, ceil_mode=bool(ceil_mode), p=p, **placement)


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
