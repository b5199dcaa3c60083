"""Sampling images at computed places, and choosing among boxes."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from samediff.core.dtypes import FLOAT64, INT64
from samediff.core.errors import ShapeError
from samediff.formats.onnx.table import MICROSOFT, equivalent, translation
from samediff.formats.onnx.translations.operands import along
from samediff.formats.operands import Ints, chosen, require_rank
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dim, as_dims, as_number, dim_product, larger
from samediff.ops.image.sampling import GridSample
from samediff.ops.image.suppression import BatchedNonMaxSuppression
from samediff.ops.primitives.arithmetic import Ceil, Floor, maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import WrapIndex, where
from samediff.ops.primitives.shapes import full_like, move_axis, stop_gradient
from samediff.ops.primitives.slicing import Stack
from samediff.ops.primitives.windows import place_windows, spatial_axes
from samediff.ops.shape_checks import require_shape
from samediff.ops.tensors.creation import iota
from samediff.ops.widening import widened


@equivalent("GridSample")
@equivalent("GridSample", domain=MICROSOFT)
def grid_sample(
    *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> DynamicCustomOp:
    op = GridSample(align_corners=bool(align_corners))
    return op.replace(method=mode.removeprefix("bi"), padding=padding_mode)


@translation("AffineGrid")
def affine_grid(theta: SDVariable, size: SDVariable, *, align_corners: int = 0) -> SDVariable:
    """The schema's own function body loses a batch of one, and divides by 0 on one pixel."""
    sizes = as_dims(size)
    if len(sizes) not in (4, 5):
        raise ShapeError(f"size must be [N, C, H, W] or [N, C, D, H, W], not {len(sizes)} sizes.")
    require_rank(layout := "N, axes, axes + 1", theta)
    counts, rank, wide = sizes[2:], len(sizes) - 2, widened(theta)
    batch = sizes[0] if isinstance(sizes[0], int) else theta.dims[0]
    require_shape("theta", theta, batch, rank, rank + 1, layout=layout)
    columns = wide.reshape([theta.dim(0), *[1] * rank, rank, rank + 1])
    grid = columns[..., rank]
    for axis, count in enumerate(counts, 1):
        from_centre = (2 * iota(count, theta) - (count - 1)).cast_to(wide.dtype)
        places = from_centre / as_number(larger(count - 1, 1) if align_corners else count, wide)
        grid += along(places, axis, columns[..., 0]) * columns[..., rank - axis]
    return grid.cast_to(theta.dtype)


@translation("NonMaxSuppression")
def non_max_suppression(
    boxes: SDVariable,
    scores: SDVariable,
    limit: SDVariable | None = None,
    overlap: SDVariable | None = None,
    least_score: SDVariable | None = None,
    *,
    center_point_box: int = 0,
) -> SDVariable:
    limits = (0 if limit is None else limit, 0 if overlap is None else overlap, least_score)
    return BatchedNonMaxSuppression(bool(center_point_box))(boxes, scores, *limits)


@translation("DeformConv")
def deformable_convolution(
    x: SDVariable,
    w: SDVariable,
    offsets: SDVariable,
    bias: SDVariable | None = None,
    mask: SDVariable | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),  # only repeats the shape of the weights
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> SDVariable:
    axes = spatial_axes(x, channels_last=False)
    kernel, n, rank = [w.fixed_dim(axis) for axis in axes], x.dim(0), len(axes)
    windows, taps = place_windows(x, axes, kernel, strides, dilations, pads), math.prod(kernel)
    sets, places = n * offset_group, dim_product(windows.counts)
    offsets = offsets.reshape([sets, taps, rank, *windows.counts])
    coordinates = []
    for i, tap in enumerate(np.indices(kernel).reshape(rank, taps)):
        shift = offsets[:, :, i]
        start = iota(windows.counts[i], x) * windows.strides[i] - windows.before[i]
        reach = x.graph.literal(tap * windows.dilations[i])
        whole = along(start, 2 + i, shift) + along(reach, 1, shift)
        at = shift.cast_to(FLOAT64) + whole.cast_to(FLOAT64)  # so that a pixel's centre is hit
        coordinates.append((2 * at + 1) / as_number(windows.sizes[i], at) - 1)
    grid = Stack(-1)(*coordinates[::-1]).reshape([sets, taps * places, *[1] * (rank - 1), rank])
    width = x.dim(1) // offset_group
    samples = GridSample()(x.reshape([sets, width, *windows.sizes]), grid)
    samples = samples.reshape(sets, width, taps * places)
    samples = samples if mask is None else samples * mask.reshape(sets, 1, taps * places)
    depth = w.dim(1) * taps
    y = w.reshape(group, w.dim(0) // group, depth) @ samples.reshape(n, group, depth, places)
    y = y.reshape([n, w.dim(0), *windows.counts])
    return y if bias is None else y + along(bias, 1, y)


@translation("RoiAlign", since=16)
def roi_align(
    x: SDVariable,
    rois: SDVariable,
    images: SDVariable,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> SDVariable:
    """Works on [rois, rows, samples, columns, samples, C]. Boxes have no gradient."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = chosen("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    require_rank("N, C, H, W", x)
    boxes, (n, channels, height, width) = stop_gradient(rois) * spatial_scale - shift, x.sizes
    down, across = (
        _Samples.on(boxes[:, i], boxes[:, i + 2], size, bins, sampling_ratio, not shift)
        for i, size, bins in ((1, height, output_height), (0, width, output_width))
    )
    pixels = move_axis(x, 1, -1).reshape(n * height * width, channels)
    first_row = WrapIndex()(images.cast_to(INT64), n).reshape(-1, 1, 1) * height
    terms = []
    for (row, a), (column, b) in itertools.product(down.neighbours, across.neighbours):
        at = ((first_row + row) * width).expand_dims((3, 4)) + column.expand_dims((1, 2))
        weight = a.expand_dims((3, 4, 5)) * b.expand_dims((1, 2, 5))
        terms.append(Gather()(pixels, at) * weight)
    taken = down.taken.expand_dims((3, 4, 5)) & across.taken.expand_dims((1, 2, 5))
    count = taken.cast_to(x.dtype).sum((2, 4))
    if chosen("mode", mode, {"avg": True, "max": False}):
        y = where(taken, functools.reduce(SDVariable.add, terms), 0).sum((2, 4)) / maximum(count, 1)
    else:  # ONNX takes the largest weighted corner, and not the largest sample
        best = where(taken, functools.reduce(maximum, terms), -math.inf).max((2, 4))
        y = where(count > 0, best, 0)
    return move_axis(y, -1, 1)


@translation(
    "RoiAlign",
    attributes=["mode", "output_height", "output_width", "sampling_ratio", "spatial_scale"],
)
def unshifted_roi_align(
    x: SDVariable, rois: SDVariable, images: SDVariable, **attributes: Any
) -> SDVariable:
    return roi_align(
        x, rois, images, coordinate_transformation_mode="output_half_pixel", **attributes
    )


@translation("MaxRoiPool")
def max_roi_pool(
    x: SDVariable, rois: SDVariable, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> SDVariable:
    """The largest pixel in each bin, found one axis at a time. An empty bin gives 0."""
    scaled = rois[:, 1:] * spatial_scale
    corners = where(scaled < 0, Ceil()(scaled - 0.5), Floor()(scaled + 0.5)).cast_to(INT64)
    y = Gather()(x, rois[:, 0].cast_to(INT64))
    for i, bins in zip((1, 0), pooled_shape):
        start, end = (corners[:, j].reshape(-1, 1, 1, 1, 1) for j in (i, i + 2))
        extent, cell = maximum(end - start + 1, 1), iota(bins, x).expand_dims(1)
        at = iota(y.dim(2), x) - start
        inside = (at >= cell * extent // bins) & (at * bins < (cell + 1) * extent)
        y = where(inside, move_axis(y, 2, 3).expand_dims(3), -math.inf).max(-1)
    return where(y.eq(-math.inf), 0, y)


class _Samples(NamedTuple):
    """Along one axis, as [rois, bins, samples]: the two pixels around each, with their weights."""

    neighbours: list[tuple[SDVariable, SDVariable]]
    taken: SDVariable  # small boxes take fewer samples than the largest

    @classmethod
    def on(
        cls, low: SDVariable, high: SDVariable, size: Dim, bins: int, ratio: int, widen: bool
    ) -> _Samples:
        start, extent = low.reshape(-1, 1, 1), (high - low).reshape(-1, 1, 1)
        step = (maximum(extent, 1) if widen else extent) / bins
        count = full_like(step, ratio) if ratio > 0 else Ceil()(step)
        most = ratio if ratio > 0 else as_dim(maximum(count.max(), 1).cast_to(INT64))
        sample, cell = (iota(n, low).cast_to(low.dtype) for n in (most, bins))
        at = start + cell.expand_dims(1) * step + (sample + 0.5) * step / maximum(count, 1)
        last = as_number(size - 1, at)
        inside, at = (at >= -1) & (at <= last + 1), minimum(maximum(at, 0), last)
        before = Floor()(at)
        pairs = (before, 1 - (at - before)), (minimum(before + 1, last), at - before)
        return cls([(i.cast_to(INT64), where(inside, w, 0)) for i, w in pairs], sample < count)
