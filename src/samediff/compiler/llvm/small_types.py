"""Floats of 8 and 4 bits, and integers of 4 and 2. Each lies in the low bits of a byte."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from samediff.compiler.llvm.values import Value
from samediff.core.dtypes import FLOAT32, INT32, UINT8, DataType

_FRACTION_BITS, _BIAS = 23, 127  # of a float32


class SmallInteger(NamedTuple):
    bits: int
    register: DataType

    def decoded(self, byte: Value) -> Value:
        unused = 8 - self.bits
        return (byte.convert(self.register) << unused) >> unused

    def encoded(self, value: Value) -> Value:
        """Wraps around."""
        return value.convert(UINT8) & ((1 << self.bits) - 1)


class SmallFloat(NamedTuple):
    """The codes of NaN and of what an overflow gives are where the formats differ most."""

    sign: int
    fraction_bits: int
    least_normal: float
    largest: int
    overflow: int
    nan: int
    has_infinity: bool
    register: DataType = FLOAT32

    @classmethod
    def of(cls, scalar: Any) -> SmallFloat:
        info = ml_dtypes.finfo(scalar)  # type: ignore[no-untyped-call]
        values = np.array([info.max, np.inf, np.nan], FLOAT32).astype(scalar)
        largest, overflow, nan = values.view(UINT8).tolist()
        sign, has_infinity = 1 << (info.bits - 1), bool(np.isinf(values[1]))
        return cls(sign, info.nmant, float(info.tiny), largest, overflow, nan, has_infinity)

    @property
    def _rebias(self) -> int:
        """What lies between the exponents of this type and of float32, in its place there."""
        return (_BIAS - 1 + int(np.log2(self.least_normal))) << _FRACTION_BITS

    @property
    def _has_negative_zero(self) -> bool:
        """In the other types, that code is their one NaN."""
        return self.nan != self.sign or self.overflow == self.largest

    def decoded(self, byte: Value) -> Value:
        code = byte.convert(INT32)
        size = code & (self.sign - 1)
        normal = ((size << (_FRACTION_BITS - self.fraction_bits)) + self._rebias).bits_as(FLOAT32)
        value = normal.min(normal.multiply_add(2.0, -self.least_normal))  # less, if subnormal
        value = (size > self.largest).select(np.nan, value)
        if self.has_infinity:
            value = size.eq(self.overflow).select(np.inf, value)
        value = (code & self.sign).ne(0).select(-value, value)
        return value if self._has_negative_zero else code.eq(self.nan).select(np.nan, value)

    def encoded(self, value: Value) -> Value:
        """Rounds to the nearest, and halves to even."""
        size, dropped = value.intrinsic("fabs"), _FRACTION_BITS - self.fraction_bits
        bits = size.bits_as(INT32)
        normal = (
            bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1 - self._rebias)
        ) >> dropped
        # Beside this number, a float32's last place is worth what a subnormal code's is.
        anchor = size.like(self.least_normal * 2.0**dropped)
        subnormal = (size + anchor).bits_as(INT32) - anchor.bits_as(INT32)
        code = (size < self.least_normal).select(subnormal, normal)
        code = value.ne(value).select(self.nan, (code > self.largest).select(self.overflow, code))
        is_negative = value.bits_as(INT32) < 0
        if not self._has_negative_zero:
            is_negative &= (code & (self.sign - 1)).ne(0)
        return is_negative.select(code ^ self.sign, code).convert(UINT8)


SMALL_TYPES: dict[DataType, SmallInteger | SmallFloat] = {
    **{
        np.dtype(f"{kind}{bits}"): SmallInteger(bits, np.dtype(f"{kind}8"))
        for kind in ("int", "uint")
        for bits in (2, 4)
    },
    **{
        np.dtype(name): SmallFloat.of(np.dtype(name))
        for name in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
    },
    np.dtype("float4_e2m1fn"): SmallFloat.of(ml_dtypes.float4_e2m1fn),
}
