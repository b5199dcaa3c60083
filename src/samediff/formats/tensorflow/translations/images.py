"""Resizing and colours."""

from __future__ import annotations

from samediff.core.dtypes import FLOAT32
from samediff.core.errors import UnsupportedError
from samediff.formats.operands import chosen, require_among
from samediff.formats.tensorflow.table import enter_binary, enter_unary, translation
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_number
from samediff.ops.image import colors
from samediff.ops.image.resizing import Coordinates, Resize, ResizeMethod
from samediff.ops.image.sampling import CropAndResize
from samediff.ops.primitives.logic import from_front, where
from samediff.ops.tensors.creation import iota

_RESIZE = Resize(axes=(1, 2), tensorflow_precision=True)


def _coordinates(align_corners: bool, half_pixel_centers: bool) -> Coordinates:
    if align_corners:
        require_among("with align_corners, half_pixel_centers", half_pixel_centers, [False])
        return "align_corners"
    return "half_pixel" if half_pixel_centers else "asymmetric"


@translation("ResizeBilinear")
def bilinear(
    x: SDVariable,
    size: SDVariable,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> SDVariable:
    op = _RESIZE.replace(coordinates=_coordinates(align_corners, half_pixel_centers))
    return op(x.cast_to(FLOAT32), size)


@translation("ResizeBicubic")
def bicubic(
    x: SDVariable,
    size: SDVariable,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> SDVariable:
    """With `half_pixel_centers` comes another kernel, and another treatment of edges."""
    op = _RESIZE.replace(
        method="cubic",
        coordinates=_coordinates(align_corners, half_pixel_centers),
        cubic_a=-0.5 if half_pixel_centers else -0.75,
        exclude_outside=half_pixel_centers,
    )
    return op(x.cast_to(FLOAT32), size)


@translation("ResizeNearestNeighbor")
def nearest(
    x: SDVariable,
    size: SDVariable,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> SDVariable:
    coordinates = _coordinates(align_corners, half_pixel_centers)
    op = _RESIZE.replace(
        method="nearest",
        coordinates="tf_half_pixel_for_nn" if half_pixel_centers else coordinates,
        rounding="round_prefer_ceil" if align_corners else "floor",
    )
    return op(x, size)


@translation("ResizeArea")
def area(x: SDVariable, size: SDVariable, *, align_corners: bool = False) -> SDVariable:
    op = _RESIZE.replace(method="area", coordinates=_coordinates(align_corners, False))
    return op(x.cast_to(FLOAT32), size)


_KERNELS: dict[str, ResizeMethod] = {
    "box": "box",
    "triangle": "linear",
    "keyscubic": "cubic",
    "mitchellcubic": "mitchell",
    "gaussian": "gaussian",
    "lanczos1": "lanczos1",
    "lanczos3": "lanczos3",
    "lanczos5": "lanczos5",
}


@translation("ScaleAndTranslate", outputs="resized_images:float32")
def scale(
    x: SDVariable,
    size: SDVariable,
    factors: SDVariable,
    shift: SDVariable,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> SDVariable:
    """A pixel whose centre lies beyond the scaled image is zero."""
    method = chosen("kernel_type", kernel_type, _KERNELS)
    if shift.fixed_value.any():
        raise UnsupportedError("its translation must be zero, as that of tf.image.resize is.")
    op = _RESIZE.replace(method=method, cubic_a=-0.5, antialias=antialias, exclude_outside=True)
    y = op(x.cast_to(FLOAT32), size, factors)
    rows, columns = (
        iota(y.dim(i), y).cast_to(FLOAT32) + 0.5 <= factors[i - 1] * as_number(x.dim(i), y)
        for i in (1, 2)
    )
    return where((rows.expand_dims(1) & columns).expand_dims(2), y, 0)


@translation("CropAndResize")
def crop_and_resize(
    x: SDVariable,
    boxes: SDVariable,
    owners: SDVariable,
    size: SDVariable,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> SDVariable:
    require_among("method", method, ["bilinear", "nearest"])
    op = CropAndResize("linear" if method == "bilinear" else "nearest", extrapolation_value)
    return op(x.cast_to(FLOAT32), boxes, from_front(owners), size)


enter_unary({"RGBToHSV": colors.RgbToHsv(), "HSVToRGB": colors.HsvToRgb()})
enter_binary(
    {
        "AdjustHue": colors.AdjustHue(),
        "AdjustSaturation": colors.AdjustSaturation(),
        "AdjustContrastv2": colors.AdjustContrast(),
    }
)
