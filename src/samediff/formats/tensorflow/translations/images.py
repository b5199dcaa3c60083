"""Resizing, colours and boxes."""

from __future__ import annotations

from collections.abc import Callable

from samediff.core.dtypes import FLOAT32, INT32, INT64
from samediff.core.errors import UnsupportedError
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import (
    count_to,
    from_front,
    one_of,
    require_rank,
)
from samediff.graph.variable import SDVariable
from samediff.ops import colors
from samediff.ops.arithmetic import maximum, minimum
from samediff.ops.dims import as_dim, as_number
from samediff.ops.gathering import Gather
from samediff.ops.logic import where
from samediff.ops.padding import pad_axis
from samediff.ops.resizing import Coordinates, Resize, ResizeMethod
from samediff.ops.sampling import CropAndResize
from samediff.ops.shapes import SizeAt
from samediff.ops.soft_suppression import SoftSuppression
from samediff.ops.suppression import NonMaxSuppression

_RESIZE = Resize(axes=(1, 2), tensorflow_precision=True)


def _coordinates(align_corners: bool, half_pixel_centers: bool) -> Coordinates:
    if align_corners:
        one_of("with align_corners, half_pixel_centers", half_pixel_centers, [False])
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
    one_of("kernel_type", kernel_type, list(_KERNELS))
    if shift.fixed_value.any():
        raise UnsupportedError("its translation must be zero, as that of tf.image.resize is.")
    op = _RESIZE.replace(
        method=_KERNELS[kernel_type], cubic_a=-0.5, antialias=antialias, exclude_outside=True
    )
    y = op(x.cast_to(FLOAT32), size, factors)
    rows, columns = (
        count_to(y, y.dim(i)).cast_to(FLOAT32) + 0.5 <= factors[i - 1] * as_number(x.dim(i), y)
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
    one_of("method", method, ["bilinear", "nearest"])
    op = CropAndResize("linear" if method == "bilinear" else "nearest", extrapolation_value)
    return op(x.cast_to(FLOAT32), boxes, from_front(owners), size)


# Colours


@translation("RGBToHSV")
def to_hsv(x: SDVariable) -> SDVariable:
    return colors.RgbToHsv()(x)


@translation("HSVToRGB")
def to_rgb(x: SDVariable) -> SDVariable:
    return colors.HsvToRgb()(x)


def _enter_adjustment(op_type: str, op: Callable[..., SDVariable]) -> None:
    @translation(op_type)
    def adjust(x: SDVariable, amount: SDVariable) -> SDVariable:
        return op(x, amount)


_enter_adjustment("AdjustHue", colors.AdjustHue())
_enter_adjustment("AdjustSaturation", colors.AdjustSaturation())
_enter_adjustment("AdjustContrastv2", colors.AdjustContrast())


# Boxes

# Yellow, blue, red, lime, purple, olive, maroon, navy, aqua and fuchsia, all opaque.
_BOX_COLORS = [
    (1, 1, 0, 1), (0, 0, 1, 1), (1, 0, 0, 1), (0, 1, 0, 1), (0.5, 0, 0.5, 1),
    (0.5, 0.5, 0, 1), (0.5, 0, 0, 1), (0, 0, 0.5, 1), (0, 1, 1, 1), (1, 0, 1, 1),
]  # fmt: skip


@translation("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def draw_boxes(x: SDVariable, boxes: SDVariable, palette: SDVariable | None = None) -> SDVariable:
    """Outlines one pixel wide, in colours that take turns. Later boxes cover earlier ones."""
    require_rank(x, "N, H, W, C")
    if palette is None or 0 in palette.dims:
        palette = x.graph.literal(_BOX_COLORS, FLOAT32)
    within, on_edge = [], []
    for axis in (1, 2):
        ends = (boxes[..., axis - 1 :: 2] * as_number(x.dim(axis) - 1, boxes)).cast_to(INT64)
        low, high = ends[..., 0, None, None], ends[..., 1, None, None]
        places = count_to(x, x.dim(axis)).expand_dims(2 - axis)
        within.append((places >= low) & (places <= high))
        on_edge.append(places.eq(low) | places.eq(high))
    numbers = count_to(x, boxes.dim(1)).expand_dims([1, 2])
    latest = where(within[0] & within[1] & (on_edge[0] | on_edge[1]), numbers, -1).max(1)
    drawn = palette[:, : x.dim(3)][maximum(latest, 0) % palette.dim(0)].cast_to(x.dtype)
    return where((latest >= 0).expand_dims(3), drawn, x)


@translation("NonMaxSuppression", outputs="selected_indices:int32")
def suppress_fixed(
    boxes: SDVariable, scores: SDVariable, limit: SDVariable, *, iou_threshold: float = 0.5
) -> SDVariable:
    return suppress(boxes, scores, limit, boxes.graph.literal(iou_threshold))


@translation("NonMaxSuppressionV2", "NonMaxSuppressionV3", outputs="selected_indices:int32")
def suppress(
    boxes: SDVariable,
    scores: SDVariable,
    limit: SDVariable,
    overlap: SDVariable,
    least: SDVariable | None = None,
) -> SDVariable:
    require_rank(boxes, "boxes, 4")
    require_rank(scores, "boxes")
    bounds = [None if x is None else x.cast_to(scores.dtype) for x in (overlap, least)]
    return NonMaxSuppression()(boxes, scores, limit, *bounds)


def _counted(columns: list[SDVariable], limit: SDVariable, padded: bool) -> list[SDVariable]:
    count = SizeAt(0)(columns[0])
    if padded:
        columns = [pad_axis(column, 0, 0, as_dim(limit) - count) for column in columns]
    return [*columns, count.cast_to(INT32)]


@translation("NonMaxSuppressionV4", outputs="selected_indices:int32 valid_outputs:int32")
def suppress_and_count(
    boxes: SDVariable,
    scores: SDVariable,
    limit: SDVariable,
    overlap: SDVariable,
    least: SDVariable,
    *,
    pad_to_max_output_size: bool = False,
) -> list[SDVariable]:
    kept = suppress(boxes, scores, limit, overlap, least)
    return _counted([kept], limit, pad_to_max_output_size)


@translation(
    "NonMaxSuppressionV5", outputs="selected_indices:int32 selected_scores valid_outputs:int32"
)
def suppress_softly(
    boxes: SDVariable,
    scores: SDVariable,
    limit: SDVariable,
    overlap: SDVariable,
    least: SDVariable,
    sigma: SDVariable,
    *,
    pad_to_max_output_size: bool = False,
) -> list[SDVariable]:
    if sigma.tensor_type.constant == 0:
        kept = suppress(boxes, scores, limit, overlap, least)
        return _counted([kept, Gather()(scores, kept)], limit, pad_to_max_output_size)
    kept, factors = SoftSuppression().outputs(
        _overlaps(boxes), scores, limit, overlap, least, sigma
    )
    return _counted([kept, Gather()(scores, kept) * factors], limit, pad_to_max_output_size)


@translation("NonMaxSuppressionWithOverlaps", outputs="selected_indices:int32")
def suppress_by_overlaps(
    overlaps: SDVariable,
    scores: SDVariable,
    limit: SDVariable,
    overlap: SDVariable,
    least: SDVariable,
) -> SDVariable:
    return SoftSuppression().outputs(overlaps, scores, limit, overlap, least, 0)[0]


def _overlaps(boxes: SDVariable) -> SDVariable:
    """The intersection over union of every two boxes."""
    require_rank(boxes, "boxes, 4")
    low, high = minimum(boxes[:, :2], boxes[:, 2:]), maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    sides = minimum(high.expand_dims(1), high) - maximum(low.expand_dims(1), low)
    shared = maximum(sides, 0).prod(2)
    return where(shared > 0, shared / (areas.expand_dims(1) + areas - shared), 0)
