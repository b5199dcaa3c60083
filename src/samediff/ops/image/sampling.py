"""Reading images at positions that come from data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Literal

from samediff.core.dtypes import FLOAT32, INT64, DataType, is_float, working_type
from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, as_number, dim_product, larger
from samediff.ops.image.resizing import cubic_kernel
from samediff.ops.nn.activations import clamp
from samediff.ops.primitives.arithmetic import Floor, Round, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import full_like
from samediff.ops.primitives.windows import spatial_axes
from samediff.ops.shape_checks import require_shape
from samediff.ops.tensors.creation import iota
from samediff.ops.tensors.indexing import take_points
from samediff.ops.tensors.pad_modes import folded_inside


def _total(terms: Sequence[SDVariable]) -> SDVariable:
    return functools.reduce(SDVariable.add, terms)


def _sampled_type(dtype: DataType) -> DataType:
    return dtype if is_float(dtype) else FLOAT32


def _as_index(position: SDVariable) -> SDVariable:
    """Far outside any image, every position is as good as another; NaN counts as one of those."""
    far = 2**40
    return where(position < far, where(position > -far, position, -far), far).cast_to(INT64)


@op_dataclass
class GridSample(CompositeOp):
    """Samples [N, C, ...] images at a grid [N, ..., coordinates], the last axis's first.

    -1 and 1 are the image's outer edges or, if `align_corners`, the centres of its outer pixels.
    """

    op_name = "grid_sample"
    setting_inputs = (1,)
    same_type_inputs = ()

    method: Literal["nearest", "linear", "cubic"] = i_arg(0, default="linear")
    padding: Literal["zeros", "border", "reflection"] = i_arg(1, default="zeros")
    align_corners: bool = b_arg(0, default=False)

    def decompose(self, x: SDVariable, grid: SDVariable) -> SDVariable:
        axes = spatial_axes(x, channels_last=False)
        self.require_rank(grid.dims, f"N, {'size, ' * len(axes)}coordinates")
        require_shape("the grid", grid, x.dims[0], *grid.dims[1:-1], len(axes))
        grid = grid.cast_to(working_type(self.require_float(grid.dtype)))
        wide = working_type(x.dtype) if is_float(x.dtype) else grid.dtype
        pixels = x.reshape([*x.sizes[:2], dim_product(x.sizes[2:])])
        pixels = pixels if self.method == "nearest" else pixels.cast_to(wide)
        taps = [self._taps(grid[..., x.ndim - 1 - axis], x.dim(axis)) for axis in axes]
        terms = []
        for corner in itertools.product(*taps):
            indices, weights, insides = zip(*corner)
            offset = indices[0]
            for index, axis in zip(indices[1:], axes[1:]):
                offset = offset * x.dim(axis) + index
            value = Gather(2, batch_axes=1)(pixels, offset)
            if self.padding == "zeros":
                inside = functools.reduce(SDVariable.__and__, insides)
                value = where(inside.expand_dims(1), value, 0)
            if self.method != "nearest":
                value *= functools.reduce(SDVariable.mul, weights).cast_to(wide).expand_dims(1)
            terms.append(value)
        return _total(terms).cast_to(x.dtype)

    def _taps(self, unit: SDVariable, size: Dim) -> list[tuple[SDVariable, SDVariable, SDVariable]]:
        """Along one axis: each tap's index, its weight, and whether it lies inside the image."""
        span = as_number(size - self.align_corners, unit)
        margin = 0.0 if self.align_corners else 0.5
        position = (unit + 1) / 2 * span - margin
        if self.method != "cubic" and self.padding != "zeros":
            if self.padding == "reflection":
                phase = (position + margin) % where(span > 0, 2 * span, 1)
                position = minimum(phase, 2 * span - phase) - margin
            position = clamp(position, 0, as_number(size - 1, unit))
        base = Round()(position) if self.method == "nearest" else Floor()(position)
        fraction, taps = position - base, []
        for step in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[self.method]:
            distance = step - fraction if step > 0 else fraction - step
            weight = cubic_kernel(distance, -0.75) if self.method == "cubic" else 1 - distance
            index = _as_index(base) + step
            if self.padding == "reflection":
                read = folded_inside(index, size, "reflect" if self.align_corners else "symmetric")
            else:
                read = folded_inside(index, size, "edge")
            taps.append((read, weight, index.eq(read)))
        return taps


@op_dataclass
class CropAndResize(CompositeOp):
    """Samples [y1, x1, y2, x2] boxes of [N, H, W, C] images, giving [boxes, *crop_size, C].

    0 and 1 are the centres of the outer pixels, and beyond those lies `extrapolation`. Integer
    images give float32.
    """

    op_name = "crop_and_resize"
    setting_inputs = (1,)
    same_type_inputs = ()

    method: Literal["linear", "nearest"] = i_arg(0, default="linear")
    extrapolation: float = t_arg(0, default=0.0)

    def calculate_output_data_types(self, images: DataType, *_: DataType) -> list[DataType]:
        return [_sampled_type(images)]

    def decompose(
        self, images: SDVariable, boxes: SDVariable, box_indices: SDVariable, crop_size: SDVariable
    ) -> SDVariable:
        self.require_rank(images.dims, "N, H, W, C")
        self.require_rank(boxes.dims, "boxes, 4")
        require_shape("the boxes", boxes, boxes.dims[0], 4)
        require_shape("the box indices", box_indices, boxes.dims[0], layout="boxes")
        require_shape("the crop size", crop_size, 2, layout="height and width")
        self.require_integer(crop_size.dtype)
        self.require_integer(box_indices.dtype)
        boxes = boxes.cast_to(working_type(_sampled_type(boxes.dtype)))
        dtype = _sampled_type(images.dtype)
        height, width = as_dims(crop_size)
        rows, row_inside = self._taps(boxes[:, 0::2], height, images.dim(1), 2)
        columns, column_inside = self._taps(boxes[:, 1::2], width, images.dim(2), 1)
        wide, terms = working_type(dtype), []
        for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
            pixels = take_points(images, {0: box_indices.expand_dims((1, 2)), 1: row, 2: column})
            weight = (row_weight * column_weight).cast_to(wide).expand_dims(3)
            terms.append(pixels.cast_to(wide) * weight)
        inside = (row_inside & column_inside).expand_dims(3)
        return where(inside, _total(terms), self.extrapolation).cast_to(dtype)

    def _taps(
        self, ends: SDVariable, count: Dim, size: Dim, new_axis: int
    ) -> tuple[list[tuple[SDVariable, SDVariable]], SDVariable]:
        """Along one axis: each tap's index and weight, and which samples lie inside the image."""
        start, end, last = ends[:, :1], ends[:, 1:], as_number(size - 1, ends)
        step = (end - start) * last / as_number(larger(count - 1, 1), ends)
        spread = start * last + iota(count, ends).cast_to(ends.dtype) * step
        position = where(as_number(count, ends) > 1, spread, (start + end) / 2 * last)
        position = position.expand_dims(new_axis)
        base = Floor()(position + 0.5 if self.method == "nearest" else position)
        fraction = position - base
        weights = [1 - fraction, fraction] if self.method == "linear" else [full_like(base, 1)]
        taps = [(clamp(_as_index(base) + i, 0, size - 1), w) for i, w in enumerate(weights)]
        return taps, (position >= 0) & (position <= last)
