"""Colour spaces, and the adjustments that are made in them. Components run from 0 to 1."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import Array
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.calling import Operand
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.nn.activations import clamp
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.slicing import concat, split_sizes
from samediff.ops.widening import FloatLayer

# Each row gives one component from red, green and blue, as NTSC and PAL define them.
_LUMA = 0.299, 0.587, 0.114
_YIQ = np.array(
    [_LUMA, (0.59590059, -0.27455667, -0.32134392), (0.21153661, -0.52273617, 0.31119955)]
)
_YUV = np.array(
    [_LUMA, (-0.14714119, -0.28886916, 0.43601035), (0.61497538, -0.51496512, -0.10001026)]
)


@op_dataclass
class OnColors(FloatLayer):
    """An op on pixels whose three components lie along `axis`."""

    axis: int = i_arg(0, default=-1)

    def components(self, x: SDVariable) -> list[SDVariable]:
        if not may_be_equal(x.dims[self.require_axis(self.axis, x.dims)], 3):
            raise ShapeError(f"axis {self.axis} of {shape_text(x.dims)} must hold 3 components.")
        return split_sizes(x, self.axis, [1, 1, 1])

    def hexcone(self, x: SDVariable) -> tuple[SDVariable, SDVariable, SDVariable, SDVariable]:
        """Value, chroma, and hue in sixths of a turn: the nearest primary's, and an offset.

        The hue comes in two parts because their sum would round away the offset's last bits.
        """
        r, g, b = self.components(x)
        value = maximum(maximum(r, g), b)
        chroma = value - minimum(minimum(r, g), b)
        is_red, is_green = r.eq(value), g.eq(value)
        primary = where(is_red, 0, 4 - 2 * is_green.cast_to(x.dtype))
        offset = where(is_red, g - b, where(is_green, b - r, r - g)) / where(chroma > 0, chroma, 1)
        return value, chroma, primary, offset

    def shortfalls(self, sixths: SDVariable, offset: Operand = 0) -> SDVariable:
        """How far red, green and blue lie below 1 in the purest colour of this hue."""
        turns = _shorter_way(concat([sixths - primary for primary in (0, 2, 4)], self.axis))
        return clamp(abs(_shorter_way(turns + offset)) - 1, 0, 1)


def _shorter_way(sixths: SDVariable) -> SDVariable:
    """The same angle, from -3 to 3."""
    return sixths - 6 * ((sixths + 3) // 6)


class RgbToHsv(OnColors):
    """Hue, saturation and value. A grey has hue 0, and black has saturation 0."""

    op_name = "rgb_to_hsv"

    def decompose(self, x: SDVariable) -> SDVariable:
        value, chroma, primary, offset = self.hexcone(x)
        hue = (primary + offset) / 6
        saturation = where(value > 0, chroma / where(value > 0, value, 1), 0)
        return concat([where(hue < 0, hue + 1, hue), saturation, value], self.axis)


class HsvToRgb(OnColors):
    """The inverse of `RgbToHsv`. Hues wrap around."""

    op_name = "hsv_to_rgb"

    def decompose(self, x: SDVariable) -> SDVariable:
        hue, saturation, value = self.components(x)
        return value * (1 - saturation * self.shortfalls(6 * hue))


class AdjustHue(OnColors):
    """Turns the hue of RGB pixels by `delta`, of which 1 is a whole turn."""

    op_name = "adjust_hue"

    def decompose(self, x: SDVariable, delta: SDVariable) -> SDVariable:
        # The largest and the smallest component stay as they are, also if they are negative.
        value, chroma, primary, offset = self.hexcone(x)
        return value - chroma * self.shortfalls(primary + 6 * delta.reshape(()), offset)


class AdjustSaturation(OnColors):
    """Multiplies the saturation of RGB pixels by `factor`, up to full saturation."""

    op_name = "adjust_saturation"

    def decompose(self, x: SDVariable, factor: SDVariable) -> SDVariable:
        hue, saturation, value = self.components(RgbToHsv(self.axis)(x))
        saturation = clamp(saturation * factor.reshape(()), 0, 1)
        return HsvToRgb(self.axis)(concat([hue, saturation, value], self.axis))


class AdjustContrast(FloatLayer):
    """Scales by `factor` how far each pixel of [..., H, W, C] is from its channel's mean."""

    op_name = "adjust_contrast_v2"

    def decompose(self, x: SDVariable, factor: SDVariable) -> SDVariable:
        # Short sums, of each row and then of the rows, round less than one over all the pixels.
        mean = x.mean(-2, keepdims=True).mean(-3, keepdims=True)
        return (x - mean) * factor.reshape(()) + mean


class ColorMatrix(OnColors):
    """A linear change of components."""

    matrix: ClassVar[Array]

    def decompose(self, x: SDVariable) -> SDVariable:
        self.components(x)
        return move_axis(move_axis(x, self.axis, -1) @ self.matrix.T, -1, self.axis)


class RgbToYiq(ColorMatrix):
    """Luma and NTSC's two chroma components."""

    op_name = "rgb_to_yiq"
    matrix = _YIQ


class YiqToRgb(ColorMatrix):
    """The inverse of `RgbToYiq`."""

    op_name = "yiq_to_rgb"
    matrix = np.linalg.inv(_YIQ)


class RgbToYuv(ColorMatrix):
    """Luma and PAL's two chroma components."""

    op_name = "rgb_to_yuv"
    matrix = _YUV


class YuvToRgb(ColorMatrix):
    """The inverse of `RgbToYuv`."""

    op_name = "yuv_to_rgb"
    matrix = np.linalg.inv(_YUV)
