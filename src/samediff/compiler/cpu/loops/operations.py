"""The machine code of each elementwise primitive."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from samediff.compiler.ir.expressions import VECTOR_FUNCTIONS
from samediff.compiler.ir.ops import MultiplyAdd, WholeToInt
from samediff.compiler.llvm import vector_math
from samediff.compiler.llvm.sizes import floor_divide
from samediff.compiler.llvm.small_types import SMALL_TYPES, SmallInteger
from samediff.compiler.llvm.storage import (
    from_memory,
    memory_type,
    register_type,
    rounded,
    to_memory,
)
from samediff.compiler.llvm.values import Value
from samediff.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DataType, is_float
from samediff.ops.primitives import arithmetic, chain_rule, logic, spread, transcendental
from samediff.ops.primitives.elementwise import Elementwise


def larger(a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a | b
    a, b = (b, a) if a.number is not None else (a, b)
    return a.max(b) if _cannot_be_nan(b) else b.ne(b).select(b, a.max(b))


def smaller(a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a & b
    a, b = (b, a) if a.number is not None else (a, b)
    return a.min(b) if _cannot_be_nan(b) else b.ne(b).select(b, a.min(b))


def _cannot_be_nan(x: Value) -> bool:
    return x.dtype.kind != "f" or (x.number is not None and x.number == x.number)


def _float_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient is derived from the exact remainder, so that the two agree."""
    a, b = a.matched(b)
    rest = vector_math.from_library("fmod", a, b)
    crosses = rest.ne(0) & ((rest < 0) ^ (b < 0))
    quotient = ((a - rest) / b).intrinsic("rint") - crosses.convert(a.dtype)
    rest = crosses.select(rest + b, rest).intrinsic("copysign", b)
    return b.eq(0).select(a / b, quotient), rest


def _floor_divide(a: Value, b: Value) -> Value:
    return _float_divmod(a, b)[0] if a.dtype.kind == "f" else floor_divide(a, b)


def _floor_mod(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return _float_divmod(a, b)[1]
    return b.eq(0).select(0, a - floor_divide(a, b) * b)


def _absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x)


def _rounding(intrinsic: str) -> Callable[[Value], Value]:
    return lambda x: x.intrinsic(intrinsic) if x.dtype.kind == "f" else x


def _rounded_to_odd(x: Value) -> Value:
    """A float64 cut to a float32's digits, in such a way that it rounds to the same float16."""
    bits, dropped = x.bits_as(INT64), 2**29 - 1
    return ((bits | ((bits & dropped) + dropped)) & ~dropped).bits_as(FLOAT64)


def _converted(x: Value, dtype: DataType) -> Value:
    if x.dtype == FLOAT64 and dtype == FLOAT16:
        x = _rounded_to_odd(x)
    elif is_float(x.dtype) and isinstance(SMALL_TYPES.get(dtype), SmallInteger):
        x = (x.intrinsic("fabs") < 2.0**31).select(x, 0).convert(INT32)  # it wraps, as in ml_dtypes
    return x.convert(register_type(dtype))


def _fits_shift(count: Value) -> Value:
    """In LLVM, a shift by the type's width or more is poison."""
    return (count >= 0) & (count < count.dtype.itemsize * 8)


def _shift_right(a: Value, count: Value) -> Value:
    gone = a >> (a.dtype.itemsize * 8 - 1) if a.dtype.kind == "i" else 0
    return _fits_shift(count).select(a >> count, gone)


_OPERATIONS: dict[type[Elementwise], Callable[..., Value]] = {
    arithmetic.Abs: _absolute,
    arithmetic.Add: operator.add,
    arithmetic.Divide: operator.truediv,
    arithmetic.Floor: _rounding("floor"),
    arithmetic.FloorDivide: _floor_divide,
    arithmetic.FloorMod: _floor_mod,
    arithmetic.Maximum: larger,
    arithmetic.Minimum: smaller,
    arithmetic.Multiply: operator.mul,
    arithmetic.Negate: operator.neg,
    arithmetic.Round: _rounding("rint"),
    arithmetic.Subtract: operator.sub,
    chain_rule.ChainDivide: lambda grad, divisor: grad.eq(0).select(0, grad / divisor),
    chain_rule.ChainMultiply: lambda grad, slope: grad.eq(0).select(0, grad * slope),
    logic.And: operator.and_,
    logic.Equal: Value.eq,
    logic.Less: operator.lt,
    logic.LessEqual: operator.le,
    logic.Or: operator.or_,
    logic.ShiftLeft: lambda a, count: _fits_shift(count).select(a << count, 0),
    logic.ShiftRight: _shift_right,
    logic.Where: Value.select,
    logic.Xor: operator.xor,
    spread.WideSquare: lambda x: x.convert(FLOAT64) * x.convert(FLOAT64),
    WholeToInt: lambda x: x.cast("fptosi", INT32),
    MultiplyAdd: Value.multiply_add,
    transcendental.Sqrt: lambda x: x.intrinsic("sqrt"),
}

_VECTOR_MATH = {name: getattr(vector_math, name) for name in VECTOR_FUNCTIONS}


def has_machine_code(op: Elementwise, dtype: DataType) -> bool:
    if type(op) in _OPERATIONS or isinstance(op, logic.Cast | logic.Bitcast | logic.WrapIndex):
        return True
    return op.c_function is not None and is_float(dtype)


def apply(op: Elementwise, operands: Sequence[Value], source: DataType, result: DataType) -> Value:
    """`source` is the data type of the first operand."""
    x = operands[0]
    if isinstance(op, logic.Bitcast):
        return from_memory(to_memory(x, source).bits_as(memory_type(result)), result)
    if isinstance(op, logic.Cast):
        value = _converted(x, result)
    elif type(op) in _OPERATIONS:
        value = _OPERATIONS[type(op)](*operands)
    elif op.c_function in _VECTOR_MATH and x.dtype == FLOAT32:
        value = _VECTOR_MATH[op.c_function](*operands)
    else:
        value = vector_math.from_library(str(op.c_function), *operands)
    return rounded(value, result)
