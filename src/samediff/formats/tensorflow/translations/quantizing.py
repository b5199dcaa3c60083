"""Simulated quantisation: floats that are rounded to a grid, and stay floats."""

from __future__ import annotations

import numpy as np

from samediff.core.errors import ArgumentError
from samediff.formats.operands import axis_of, require_among
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import with_gradient_of
from samediff.graph.relaxation import StraightThrough
from samediff.graph.variable import SDVariable
from samediff.ops.math.functions import ClipByValue
from samediff.ops.nn.dense import along_axes
from samediff.ops.nn.quantization import Dequantize, Quantize
from samediff.ops.primitives.arithmetic import Floor, Round, maximum, minimum
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import stop_gradient


def _dequantized(codes: SDVariable, first: float, last: float, *grid: SDVariable) -> SDVariable:
    """From floats that are whole numbers between `first` and `last`, their scale and zero point."""
    dtype = np.min_scalar_type(int(first if first < 0 else last))
    zero = (x.cast_to(dtype) for x in grid[1:])
    return Dequantize(-1)(Quantize(dtype)(codes, codes.graph.literal(1.0)), grid[0], *zero)


@translation("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    x: SDVariable,
    low: SDVariable,
    high: SDVariable,
    *,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> SDVariable:
    """Rounds to a grid that is shifted to hold zero. The gradient is that of clipping alone."""
    require_among("num_bits", num_bits, range(2, 17))
    first, last = float(narrow_range), 2.0**num_bits - 1
    is_void = low.eq(0) & high.eq(0)
    span = stop_gradient(where(is_void, 1, high - low))
    step, steps_per_unit = span / (last - first), (last - first) / span
    zero = Floor()(minimum(maximum(first - stop_gradient(low) / step, first), last) + 0.5)
    lowest, highest = (first - zero) * step, (last - zero) * step
    ends = with_gradient_of(lowest, low), with_gradient_of(highest, high)
    clipped = where(x < lowest, ends[0], where(x > highest, ends[1], x))
    steps = Floor()((clipped - lowest) * steps_per_unit - (zero - first) + 0.5)
    rounded = _dequantized(where(is_void, 0, steps) + zero, first, last, step, zero)
    return StraightThrough()(rounded, where(is_void, x, clipped))


@translation("FakeQuantWithMinMaxArgs")
def fake_quantize_fixed(
    x: SDVariable,
    *,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> SDVariable:
    low, high = (x.graph.literal(end, x.dtype) for end in (min, max))
    return fake_quantize(x, low, high, num_bits=num_bits, narrow_range=narrow_range)


def _enter_symmetric(op_type: str, clips_gradient: bool) -> None:
    @translation(op_type)
    def quantize_and_dequantize(
        x: SDVariable,
        low: SDVariable,
        high: SDVariable,
        *,
        signed_input: bool = True,
        num_bits: int = 8,
        range_given: bool = False,
        round_mode: str = "HALF_TO_EVEN",
        narrow_range: bool = False,
        axis: int = -1,
    ) -> SDVariable:
        """Rounds to the finest grid around zero that holds the range. Axis -1 means no axis."""
        require_among("round_mode", round_mode, ["HALF_TO_EVEN", "HALF_UP"])
        if not signed_input < num_bits < 62 + signed_input:
            raise ArgumentError(
                f"num_bits must be {1 + signed_input} to {61 + signed_input}, not {num_bits}."
            )
        kept = [] if axis == -1 else [axis_of(x, axis)]
        passing = x
        if kept and (range_given or clips_gradient) and low.ndim:
            low, high = (along_axes("the range", end, x, kept) for end in (low, high))
        if clips_gradient:
            # TensorFlow's gradient heeds these inputs even where its result does not.
            passing = where((x >= low) & (x <= high), x, 0)
        if not range_given:
            others = [i for i in range(x.ndim) if i not in kept]
            low, high = x.min(others, True), x.max(others, True)
        first = -(2.0 ** (num_bits - 1)) + narrow_range if signed_input else 0.0
        last = 2.0 ** (num_bits - signed_input) - 1
        step = maximum(maximum(low / first, 0) if first else 0, maximum(high / last, 0))
        clipped = ClipByValue()(x, first * step, last * step) if range_given else x
        steps = clipped / where(step > 0, step, 1)
        steps = Round()(steps) if round_mode == "HALF_TO_EVEN" else Floor()(steps + 0.5)
        # A range that is found for unsigned inputs leaves the negative ones outside it.
        has_codes = num_bits <= 16 and (signed_input or range_given)
        rounded = _dequantized(steps, first, last, step) if has_codes else steps * step
        return StraightThrough()(rounded, passing)


_enter_symmetric("QuantizeAndDequantizeV2", clips_gradient=False)
_enter_symmetric("QuantizeAndDequantizeV4", clips_gradient=True)
