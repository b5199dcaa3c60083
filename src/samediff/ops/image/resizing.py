"""Resampling on a regular grid, one axis after another."""

from __future__ import annotations

import functools
import math
from typing import Literal, TypeAlias

from samediff.core.checks import shape_text
from samediff.core.dtypes import FLOAT32, FLOAT64, INT64, extremes, is_float, working_type
from samediff.core.errors import ShapeError
from samediff.core.sizes import Size
from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.relaxation import MakesShadows, Shadowed
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dim, as_dims, as_number
from samediff.ops.nn.activations import clamp
from samediff.ops.nn.upsampling import repeat_elements
from samediff.ops.primitives.arithmetic import Ceil, Floor, Round, maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import stop_gradient
from samediff.ops.primitives.transcendental import Sin, exp
from samediff.ops.shape_checks import require_shape
from samediff.ops.tensors.creation import iota

ResizeMethod: TypeAlias = Literal[
    "nearest", "linear", "cubic", "area", "box",
    "lanczos1", "lanczos3", "lanczos5", "gaussian", "mitchell",
]  # fmt: skip
Coordinates: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
    "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

# How far from its centre, in pixels, each method's kernel reaches.
_RADIUS = {
    "linear": 1, "cubic": 2, "area": 1, "box": 1,
    "lanczos1": 1, "lanczos3": 3, "lanczos5": 5, "gaussian": 2, "mitchell": 2,
}  # fmt: skip
# 9 / 1.2 is a tie, though in float32 it falls just short of one.
_TIE_MARGINS = {"round_prefer_ceil": 1e-6, "round_prefer_floor": -1e-6}
_CUBIC_TABLE_SIZE = 1024  # TensorFlow looks its cubic weights up


def cubic_kernel(d: SDVariable, a: float) -> SDVariable:
    """Keys's cubic at the distance `d`, with the slope `a` at distance 1."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    return where(d <= 1, near, where(d < 2, far, 0))


@op_dataclass
class Resize(CompositeOp, MakesShadows):
    """Resamples `axes` to `sizes`, or else to floor(size * scale). The type is kept.

    Where `scales` are given they map coordinates, in place of the ratio of the sizes. The names of
    `coordinates` and `rounding` are ONNX's; "tf_crop_and_resize" reads `roi`, every start and then
    every end, and gives `extrapolation` outside the input. `antialias` widens the kernel when an
    axis shrinks. Taps outside the input repeat its edge, or are dropped if `exclude_outside`.
    `tensorflow_precision` rounds coordinates as TensorFlow's kernels do.
    """

    op_name = "resize"
    setting_inputs = (1, 2, 3)
    same_type_inputs = (0,)

    axes: tuple[int, ...] = i_arg(0)
    method: ResizeMethod = i_arg(1, default="linear")
    coordinates: Coordinates = i_arg(2, default="half_pixel")
    rounding: Rounding = i_arg(3, default="round_prefer_floor")
    cubic_a: float = t_arg(0, default=-0.75)
    extrapolation: float = t_arg(1, default=0.0)
    antialias: bool = b_arg(0, default=False)
    exclude_outside: bool = b_arg(1, default=False)
    tensorflow_precision: bool = b_arg(2, default=False)

    def decompose(
        self,
        x: SDVariable,
        sizes: SDVariable | None = None,
        scales: SDVariable | None = None,
        roi: SDVariable | None = None,
    ) -> SDVariable:
        axes, crops = self.require_axes(self.axes, x.dims), self.coordinates == "tf_crop_and_resize"
        require_shape("the sizes", sizes, len(axes), layout="one for each resized axis")
        require_shape("the scales", scales, len(axes), layout="one for each resized axis")
        if crops:
            if roi is None:
                self.refuse("coordinates 'tf_crop_and_resize' need a roi.")
            require_shape("the roi", roi, 2 * len(axes), layout="starts, then ends")
        counts, factors = self._counts(x, axes, sizes, scales)
        plain = [axis for axis, factor in zip(axes, factors) if self._only_repeats(factor)]
        repeats = {a: k for a, k in zip(axes, factors) if a in plain and k is not None and k > 1}
        y = repeat_elements(x, repeats) if repeats else x
        if len(plain) == len(axes):
            return y
        if self.method != "nearest":
            self.require_numeric(x.dtype)
            exact = FLOAT64 if x.dtype.itemsize > 2 else FLOAT32
            y = y.cast_to(working_type(x.dtype) if is_float(x.dtype) else exact)
        outside = []
        for i, axis in enumerate(axes):
            if axis not in plain:
                scale = None if scales is None else scales[i]
                region = roi[i :: len(axes)] if roi is not None and crops else None
                position, step = self._positions(x, axis, counts[i], scale, region)
                if self.method == "nearest" and scale is not None:
                    position += _TIE_MARGINS.get(self.rounding, 0.0)
                position = stop_gradient(position).reshape([counts[i]] + [1] * (x.ndim - 1 - axis))
                y = self._resampled(y, axis, position, stop_gradient(step))
                outside.append((position < 0) | (position > as_number(x.dim(axis) - 1, position)))
        if crops:
            fill = x.graph.literal(self.extrapolation, FLOAT64).cast_to(y.dtype)
            y = where(functools.reduce(SDVariable.__or__, outside), fill, y)
        if y.dtype != x.dtype and not is_float(x.dtype):
            y = clamp(Round()(y), *map(float, extremes(x.dtype)))
        return y.cast_to(x.dtype)

    def with_shadows(self, *inputs: Shadowed) -> list[Shadowed]:
        """Interpolated codes are rounded to codes again, which the gradient overlooks."""
        (x, shadow), settings = inputs[0], [setting.value for setting in inputs[1:]]
        y = self(x, *settings)
        return [Shadowed(y) if shadow is None else Shadowed.following(y, self(shadow, *settings))]

    def _counts(
        self,
        x: SDVariable,
        axes: tuple[int, ...],
        sizes: SDVariable | None,
        scales: SDVariable | None,
    ) -> tuple[list[Dim], list[int | None]]:
        """Each axis's new size, and the whole factor that it grows by if it provably has one."""
        known = None if scales is None else scales.tensor_type.constant
        if known is not None and not (known > 0).all():
            self.refuse(f"the scales must be positive, not {known.tolist()}.")
        whole = [
            int(known[i]) if known is not None and known[i] % 1 == 0 else None
            for i in range(len(axes))
        ]
        if sizes is not None:
            self.require_integer(sizes.dtype)
            new = sizes.tensor_type.as_sizes()
            if any(isinstance(size, int) and size < 0 for size in new):
                raise ShapeError(f"the sizes {shape_text(new)} cannot be negative.")
            ratios = [_whole_ratio(size, x.dims[axis]) for size, axis in zip(new, axes)]
            return as_dims(sizes), [
                ratio if scales is None or ratio == k else None for ratio, k in zip(ratios, whole)
            ]
        if scales is None:
            self.refuse("it needs sizes or scales.")
        counts: list[Dim] = []
        for i, (size, factor) in enumerate(zip(map(x.dim, axes), whole)):
            if factor is not None:
                counts.append(size if factor == 1 else size * factor)
            elif known is not None and isinstance(size, int):
                counts.append(math.floor(known.dtype.type(size) * known[i]))
            else:
                counts.append(as_dim(Floor()(as_number(size, scales) * scales[i]).cast_to(INT64)))
        return counts, whole

    def _only_repeats(self, factor: int | None) -> bool:
        """Whether growing an axis by this factor gives copies of its elements."""
        if factor is None or self.coordinates == "tf_crop_and_resize":
            return False
        if self.coordinates == "tf_half_pixel_for_nn":
            return self.method == "nearest" and (self.rounding == "floor" or factor == 1)
        if factor == 1:
            return self.method not in ("gaussian", "mitchell")  # those blur
        if self.method != "nearest" or self.coordinates == "align_corners":
            return False
        if self.coordinates == "asymmetric":
            return self.rounding == "floor"
        return self.rounding.startswith("round")

    def _positions(
        self,
        x: SDVariable,
        axis: int,
        count: Dim,
        scale: SDVariable | None,
        region: SDVariable | None,
    ) -> tuple[SDVariable, SDVariable]:
        """Where in the input each result lies, and how many input pixels one of them covers."""
        index = iota(count, x).cast_to(FLOAT32 if self.tensorflow_precision else FLOAT64)
        old, new = as_number(x.dim(axis), index), as_number(count, index)
        span = new if scale is None else old * scale.cast_to(index.dtype)

        def stretch(place: SDVariable, source: SDVariable, target: SDVariable) -> SDVariable:
            # Multiplying first is exact, so a position that lies on a pixel is found there.
            if self.tensorflow_precision:
                return place * (source / target)
            exact = place * source / target
            if self.method == "nearest" and scale is not None and scale.dtype == FLOAT32:
                # 3 / 0.3 must find pixel 10, though the nearest float32 is a little more than 0.3.
                return exact.cast_to(FLOAT32).cast_to(FLOAT64)
            return exact

        gaps, step = maximum(new - 1, 1), old / span
        if region is not None:
            start, end = region.cast_to(index.dtype)
            along = stretch(index * (end - start), old - 1, gaps)
            return where(new > 1, along, (end - start) * (old - 1) / 2) + start * (old - 1), step
        if self.coordinates == "align_corners":
            if self.method == "area":
                step = where((new > 1) & (old > 1), (old - 1) / gaps, step)
            return stretch(index, old - 1, gaps), step
        if self.coordinates == "asymmetric":
            return stretch(index, old, span), step
        centre = stretch(index + 0.5, old, span)
        if self.coordinates == "tf_half_pixel_for_nn":
            return centre, step
        if self.coordinates == "half_pixel_symmetric":
            centre += old / 2 * (1 - new / span)
        if self.coordinates == "pytorch_half_pixel":
            centre = where(new > 1, centre, 0.5)
        return centre - 0.5, step

    def _resampled(
        self, x: SDVariable, axis: int, position: SDVariable, step: SDVariable
    ) -> SDVariable:
        if x.dims[axis] == 0 and position.dims[0] != 0:
            raise ShapeError(f"axis {axis} of {shape_text(x.dims)} is empty, so it cannot grow.")
        last = x.dim(axis) - 1

        def read(index: SDVariable) -> SDVariable:
            inside = clamp(index.cast_to(INT64), 0, last)
            return Gather(axis)(x, inside.reshape(index.sizes[: index.ndim - position.ndim + 1]))

        if self.method == "nearest":
            return read(_rounded(position, self.rounding))
        if self.method == "cubic" and self.tensorflow_precision and not self.antialias:
            position = Round()(position * _CUBIC_TABLE_SIZE) / _CUBIC_TABLE_SIZE
        if self.method == "area" and self.coordinates in ("asymmetric", "align_corners"):
            position = position + (step - 1) / 2  # these give a cell's edge, not its centre
        reach: Dim = _RADIUS[self.method]
        if widens := self.antialias or self.method == "area":
            reach = as_dim(Ceil()(_RADIUS[self.method] * maximum(step, 1)).cast_to(INT64))
        offsets = (iota(2 * reach, x) - (reach - 1)).cast_to(position.dtype)
        taps = Floor()(position) + offsets.reshape([2 * reach] + [1] * position.ndim)
        weights = self._weights(abs(taps - position), step)
        if self.exclude_outside:
            weights = where((taps < 0) | (taps > as_number(last, taps)), 0, weights)
        if widens or self.exclude_outside or self.method not in ("linear", "cubic"):
            total = weights.sum(0, keepdims=True)
            weights /= where(total.eq(0), 1, total)
        weights = weights.cast_to(x.dtype)
        if widens:
            return (read(taps) * weights).sum(axis)
        return functools.reduce(SDVariable.add, map(SDVariable.mul, map(read, taps), weights))

    def _weights(self, d: SDVariable, step: SDVariable) -> SDVariable:
        """The kernel, at distances counted in input pixels."""
        if self.method == "area":  # the overlap of a pixel and the result's cell
            return clamp((step + 1) / 2 - d, 0, minimum(step, 1))
        d = d / maximum(step, 1) if self.antialias else d
        if self.method == "linear":
            return maximum(1 - d, 0)
        if self.method == "cubic":
            return cubic_kernel(d, self.cubic_a)
        if self.method == "box":
            return (d < 0.5).cast_to(d.dtype) / 2 + (d <= 0.5).cast_to(d.dtype) / 2
        if self.method == "gaussian":  # a deviation of half a pixel, cut off at three of them
            return where(d < 1.5, exp(-2 * d * d), 0)
        if self.method == "mitchell":  # with B = C = 1/3
            near = (7 / 6 * d - 2) * d * d + 8 / 9
            far = ((2 - 7 / 18 * d) * d - 10 / 3) * d + 16 / 9
            return where(d < 1, near, where(d < 2, far, 0))
        lobes, angle = _RADIUS[self.method], math.pi * maximum(d, 1e-9)
        return where(d < lobes, lobes * Sin()(angle) * Sin()(angle / lobes) / (angle * angle), 0)


def _rounded(position: SDVariable, rounding: Rounding) -> SDVariable:
    if rounding.startswith("round"):
        return Ceil()(position - 0.5) if rounding.endswith("floor") else Floor()(position + 0.5)
    return Floor()(position) if rounding == "floor" else Ceil()(position)


def _whole_ratio(new: Size, old: Size) -> int | None:
    if isinstance(new, int) and isinstance(old, int):
        return new // old if new >= old > 0 and new % old == 0 else None
    return next((factor for factor in range(1, 17) if new == old * factor), None)
