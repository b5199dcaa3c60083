"""How each data type lies in memory, and in registers.

Booleans are bytes in memory. 16-bit floats are float32 in registers, and are converted with
F16C or else with integer operations, since LLVM would call functions that the process lacks.
"""

import numpy as np

from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.builder import builder_of
from samediff.compiler.llvm.small_types import SMALL_TYPES
from samediff.compiler.llvm.values import Value, type_text
from samediff.core.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    DataType,
    working_type,
)

_HALF_BITS = np.dtype(np.uint16)
_REBIAS = 127 - 15  # between the exponents of float32 and float16


def is_native(dtype: DataType) -> bool:
    """Whether generated code can hold this type."""
    return dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64, *SMALL_TYPES) or dtype.kind in "biu"


def register_type(dtype: DataType) -> DataType:
    return SMALL_TYPES[dtype].register if dtype in SMALL_TYPES else working_type(dtype)


def memory_type(dtype: DataType) -> DataType:
    if dtype in SMALL_TYPES:
        return BYTE
    return BYTE if dtype == BOOL else _HALF_BITS if dtype in (FLOAT16, BFLOAT16) else dtype


def _has_f16c(x: Value, dtype: DataType) -> bool:
    return dtype == FLOAT16 and "f16c" in builder_of(x).target.extensions


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def from_memory(stored: Value, dtype: DataType) -> Value:
    if dtype in SMALL_TYPES:
        return SMALL_TYPES[dtype].decoded(stored)
    if dtype not in (FLOAT16, BFLOAT16):
        return stored.convert(dtype)
    if _has_f16c(stored, dtype):
        kind = _half_type(stored.lanes)
        half = stored.k.pure(f"bitcast {stored} to {kind}", _HALF_BITS, stored.lanes, stored)
        text = f"fpext {kind} {half.name} to {type_text(FLOAT32, stored.lanes)}"
        return stored.k.pure(text, FLOAT32, stored.lanes, half)
    bits = stored.convert(INT32)
    if dtype == BFLOAT16:
        return (bits << 16).bits_as(FLOAT32)
    size = bits & 0x7FFF
    normal = ((size << 13) + (_REBIAS << 23)).bits_as(FLOAT32)
    # The second is less only for a subnormal float16. It is reached without a subnormal float32,
    # which reads as zero once another library has told the CPU to flush them.
    scaled = normal.min(normal.multiply_add(2.0, -(2.0**-14))).bits_as(INT32)
    finite = (size >= 0x7C00).select(scaled | 0x7F800000, scaled)
    return (finite | ((bits & 0x8000) << 16)).bits_as(FLOAT32)


def to_memory(value: Value, dtype: DataType) -> Value:
    """Rounds to the nearest, and halves to even."""
    if dtype in SMALL_TYPES:
        return SMALL_TYPES[dtype].encoded(value)
    if dtype not in (FLOAT16, BFLOAT16):
        return value.convert(memory_type(dtype))
    if _has_f16c(value, dtype):
        kind = _half_type(value.lanes)
        half = value.k.pure(f"fptrunc {value} to {kind}", _HALF_BITS, value.lanes, value)
        return value.k.pure(
            f"bitcast {kind} {half.name} to {half.type}", _HALF_BITS, half.lanes, half
        )
    bits = value.bits_as(INT32)
    if dtype == BFLOAT16:
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        return value.ne(value).select(0x7FC0, rounded).convert(_HALF_BITS)
    size = value.intrinsic("fabs")
    normal = (size.bits_as(INT32) + ((bits >> 13) & 1) + (0xFFF - (_REBIAS << 23))) >> 13
    # Beside 0.5, a float32's last place is worth what a subnormal float16's is.
    subnormal = (size + 0.5).bits_as(INT32) - size.like(0.5).bits_as(INT32)
    result = (size < 2.0**-14).select(subnormal, (size < 2.0**16).select(normal, 0x7C00))
    return (value.ne(value).select(0x7E00, result) | ((bits >> 16) & 0x8000)).convert(_HALF_BITS)


def rounded(value: Value, dtype: DataType) -> Value:
    """A result computed in its `register_type`, as the narrower `dtype` would hold it."""
    return value if register_type(dtype) == dtype else from_memory(to_memory(value, dtype), dtype)
