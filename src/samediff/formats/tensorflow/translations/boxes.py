"""Drawing boxes, and choosing among them."""

from __future__ import annotations

from samediff.core.dtypes import FLOAT32, INT32, INT64
from samediff.formats.operands import require_rank
from samediff.formats.tensorflow.table import translation
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dim, as_number
from samediff.ops.image.soft_suppression import SoftSuppression
from samediff.ops.image.suppression import NonMaxSuppression
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.shapes import SizeAt
from samediff.ops.tensors.creation import iota

# Yellow, blue, red, lime, purple, olive, maroon, navy, aqua and fuchsia, all opaque.
_BOX_COLORS = [
    (1, 1, 0, 1), (0, 0, 1, 1), (1, 0, 0, 1), (0, 1, 0, 1), (0.5, 0, 0.5, 1),
    (0.5, 0.5, 0, 1), (0.5, 0, 0, 1), (0, 0, 0.5, 1), (0, 1, 1, 1), (1, 0, 1, 1),
]  # fmt: skip


@translation("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def draw_boxes(x: SDVariable, boxes: SDVariable, palette: SDVariable | None = None) -> SDVariable:
    """Outlines one pixel wide, in colours that take turns. Later boxes cover earlier ones."""
    require_rank("N, H, W, C", x)
    if palette is None or 0 in palette.dims:
        palette = x.graph.literal(_BOX_COLORS, FLOAT32)
    within, on_edge = [], []
    for axis in (1, 2):
        ends = (boxes[..., axis - 1 :: 2] * as_number(x.dim(axis) - 1, boxes)).cast_to(INT64)
        low, high = ends[..., 0, None, None], ends[..., 1, None, None]
        places = iota(x.dim(axis), x).expand_dims(2 - axis)
        within.append((places >= low) & (places <= high))
        on_edge.append(places.eq(low) | places.eq(high))
    numbers = iota(boxes.dim(1), x).expand_dims([1, 2])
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
    require_rank("boxes, 4", boxes)
    require_rank("boxes", scores)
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
    if sigma.reshape(()).tensor_type.constant == 0:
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
    require_rank("boxes, 4", boxes)
    low, high = minimum(boxes[:, :2], boxes[:, 2:]), maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    sides = minimum(high.expand_dims(1), high) - maximum(low.expand_dims(1), low)
    shared = maximum(sides, 0).prod(2)
    return where(shared > 0, shared / (areas.expand_dims(1) + areas - shared), 0)
