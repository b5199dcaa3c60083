"""Conversions between data types."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from samediff.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    STRING,
    DataType,
    is_float,
    is_half,
)
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import translation
from samediff.formats.operands import chosen
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.arithmetic import minimum
from samediff.ops.primitives.logic import Bitcast, Cast, where
from samediff.ops.text.strings import FormatNumbers, ParseNumbers

POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


@translation("Cast")
def cast(x: SDVariable, *, to: int, saturate: int = 1, round_mode: str = "up") -> SDVariable:
    return converted(x, dtype_from_onnx(to), saturate, round_mode)


@translation("CastLike")
def cast_like(
    x: SDVariable, like: SDVariable, *, saturate: int = 1, round_mode: str = "up"
) -> SDVariable:
    return converted(x, like.dtype, saturate, round_mode)


def converted(
    x: SDVariable, dtype: DataType, saturate: int = 1, round_mode: str = "up"
) -> SDVariable:
    if x.dtype == dtype:
        return Cast(dtype)(x) if is_half(dtype) else x  # which a run holds as float32 until then
    if STRING in (x.dtype, dtype):
        return FormatNumbers()(x) if dtype == STRING else ParseNumbers(dtype)(x)
    if dtype == POWER_OF_TWO:
        return _power_of_two(x.cast_to(FLOAT32), saturate, round_mode)
    if is_float(dtype) and dtype.itemsize == 1 and saturate:
        wide = x if x.dtype == FLOAT64 else x.cast_to(FLOAT32)
        limit = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = where(wide > limit, limit, where(wide < -limit, -limit, wide))
    return x.cast_to(dtype)


def _power_of_two(x: SDVariable, saturate: int, round_mode: str) -> SDVariable:
    """This type is a float32's exponent alone, so a carry out of the fraction rounds it."""
    carry = chosen("round_mode", round_mode, {"up": 2**23 - 1, "nearest": 2**22, "down": 0})
    magnitude = Bitcast(INT32)(x) & (2**31 - 1)
    # 255 is NaN.
    exponent = (minimum(magnitude, 255 << 23) + carry) >> 23
    exponent = where(magnitude <= 2**22, 0, exponent)
    if saturate:
        exponent = minimum(exponent, 254)
    else:
        exponent = where((magnitude < 2**22) | (magnitude > 254 << 23), 255, exponent)
    return Bitcast(POWER_OF_TWO)(where(x.neq(x), 255, exponent).cast_to(np.uint8))


@translation("BitCast")
def bit_cast(x: SDVariable, *, to: int) -> SDVariable:
    dtype = dtype_from_onnx(to)
    source = x.cast_to(np.uint8) if x.dtype == BOOL else x
    if dtype == BOOL:
        return Bitcast(np.dtype(np.uint8))(source).cast_to(dtype)
    return Bitcast(dtype)(source)
