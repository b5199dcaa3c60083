"""Arithmetic, logic and casts."""

from __future__ import annotations

import functools
import math

import numpy as np

from samediff.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DataType,
    is_float,
    working_type,
)
from samediff.core.sizes import bounds
from samediff.formats.onnx.datatypes import dtype_to_onnx
from samediff.formats.onnx.export.native import (
    Exported,
    NotExportableError,
    Onnx,
    exporter,
    opset_of,
    with_control_flow,
)
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.control.loop import build_while
from samediff.ops.primitives import arithmetic, chain_rule, logic, transcendental
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.transcendental import exp, log

_SAME_MEANING: dict[type[DynamicCustomOp], str] = {
    arithmetic.Add: "Add",
    arithmetic.Subtract: "Sub",
    arithmetic.Multiply: "Mul",
    arithmetic.Divide: "Div",
    arithmetic.Negate: "Neg",
    arithmetic.Abs: "Abs",
    logic.Equal: "Equal",
    logic.Less: "Less",
    logic.LessEqual: "LessOrEqual",
    transcendental.Sqrt: "Sqrt",
    transcendental.Exp: "Exp",
    transcendental.Log: "Log",
    transcendental.Tanh: "Tanh",
    transcendental.Sin: "Sin",
    transcendental.Cos: "Cos",
}


@exporter(*_SAME_MEANING)
def same_meaning(op: DynamicCustomOp, *inputs: SDVariable) -> Exported:
    return Onnx(_SAME_MEANING[type(op)], *inputs)


@exporter(arithmetic.Power)
def power(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    """ONNX Runtime raises integers in float64, where they round and do not wrap."""
    if is_float(a.dtype):
        return Onnx("Pow", a, b)
    known = b.tensor_type.constant
    if known is None or known.shape != () or known < 1:
        return with_control_flow(_by_squaring, a, b)
    result = a
    for bit in f"{known.item():b}"[1:]:
        result = result * result * a if bit == "1" else result * result
    return result


def _by_squaring(a: SDVariable, b: SDVariable) -> list[SDVariable]:
    def is_unfinished(exponent: SDVariable) -> SDVariable:
        return exponent.neq(0).cast_to(INT64).sum() > 0

    def step(result: SDVariable, base: SDVariable, exponent: SDVariable) -> list[SDVariable]:
        result, half = where((exponent % 2).eq(1), result * base, result), exponent // 2
        return [is_unfinished(half), result, base * base, half]

    ones, exponent = (a + b) * 0 + 1, where(b < 0, b % 2, b)
    result = build_while(is_unfinished(exponent), [ones, a, exponent], step)[0]
    return [where((b < 0) & abs(a).neq(1), 0, result)]


@exporter(chain_rule.ChainMultiply, chain_rule.ChainDivide)
def chain_step(op: DynamicCustomOp, grad: SDVariable, other: SDVariable) -> Exported:
    """Only a NaN is replaced, so that the file's own derivative is right at a zero cotangent."""
    plain = grad * other if isinstance(op, chain_rule.ChainMultiply) else grad / other
    known = other.tensor_type.constant if other.weight is None else None
    if known is not None and known.all() and np.isfinite(known).all():
        return plain
    return where(grad.eq(0) & plain.neq(plain), 0, plain)


@exporter(arithmetic.Floor, arithmetic.Ceil, arithmetic.Round)
def rounding(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return Onnx(type(op).__name__, x) if is_float(x.dtype) else x


@exporter(arithmetic.Maximum, arithmetic.Minimum)
def extremum(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    if opset_of(a.graph) < 8 and (a.shape is None or a.shape != b.shape):
        raise NotExportableError("Max and Min do not broadcast before opset 8", later=True)
    return Onnx("Max" if isinstance(op, arithmetic.Maximum) else "Min", a, b)


@exporter(arithmetic.FloorDivide)
def floor_divide(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    if is_float(a.dtype):
        # Floor(a / b) would be one too high where the quotient rounds up to a whole number.
        rest, is_below = _float_remainder(a, b)
        return where(b.eq(0), a / b, arithmetic.Round()((a - rest) / b) - is_below.cast_to(a.dtype))
    if _is_at_least(a, 0) and _is_at_least(b, 1):
        return Onnx("Div", a, b)
    divisor = _safe_divisor(b)
    rest = a % divisor
    quotient = Onnx("Div", a, divisor).like(rest)
    if a.dtype.kind != "u":
        quotient -= (((a < 0) ^ (divisor < 0)) & rest.neq(0)).cast_to(a.dtype)
    return quotient if divisor is b else where(b.eq(divisor), quotient, a * b)


@exporter(arithmetic.FloorMod)
def floor_mod(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    if not is_float(a.dtype):
        return Onnx("Mod", a, _safe_divisor(b))
    rest, is_below = _float_remainder(a, b)
    return where(is_below, rest + b, rest)


@exporter(arithmetic.TruncateMod)
def truncate_mod(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    return Onnx("Mod", a, b, fmod=1) if is_float(a.dtype) else None


def _float_remainder(a: SDVariable, b: SDVariable) -> tuple[SDVariable, SDVariable]:
    """That of the truncated quotient, and where the floor is one below that quotient."""
    rest = Onnx("Mod", a, b, fmod=1).like(a + b)
    return rest, ((rest < 0) ^ (b < 0)) & rest.neq(0)


def _safe_divisor(b: SDVariable) -> SDVariable:
    """1 in place of 0 and -1, by which an integer division may trap. Each quotient is a * b."""
    if _is_at_least(b, 1):
        return b
    return where(b.eq(0) if b.dtype.kind == "u" else b.eq(0) | b.eq(-1), 1, b)


def _is_at_least(x: SDVariable, least: int) -> bool:
    kind = x.tensor_type
    return kind.known is not None and all(
        element is not None and bounds(element)[0] >= least for element in kind.elements.flat
    )


@exporter(logic.Where)
def select(op: DynamicCustomOp, condition: SDVariable, a: SDVariable, b: SDVariable) -> Exported:
    if (fixed := condition.tensor_type.constant) is not None and fixed.shape == ():
        chosen, other = (a, b) if fixed else (b, a)
        if other.shape == () or (other.shape is not None and other.shape == chosen.shape):
            return chosen
    return Onnx("Where", condition, a, b)


@exporter(logic.And, logic.Or, logic.Xor)
def bitwise(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    return Onnx(("" if a.dtype == BOOL else "Bitwise") + type(op).__name__, a, b)


@exporter(logic.Not)
def invert(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return Onnx("Not", x) if x.dtype == BOOL else ~np.zeros((), x.dtype) - x


@exporter(logic.ShiftLeft, logic.ShiftRight)
def shift(op: DynamicCustomOp, a: SDVariable, count: SDVariable) -> Exported:
    """BitShift takes only unsigned integers, and leaves large counts undefined."""
    is_left = isinstance(op, logic.ShiftLeft)
    if not is_left and a.dtype.kind != "u":
        shifted = op(where(a < 0, ~a, a).cast_to(UINT64), count.cast_to(UINT64)).cast_to(a.dtype)
        return where(a < 0, ~shifted, shifted)
    bits, count = a.cast_to(UINT64), count.cast_to(UINT64)
    moved = Onnx("BitShift", bits, count, direction="LEFT" if is_left else "RIGHT")
    return (moved.like(bits + count) * (count < 64).cast_to(UINT64)).cast_to(a.dtype)


@exporter(logic.Cast)
def cast(op: logic.Cast, x: SDVariable) -> Exported:
    if x.dtype == op.dtype:
        return x
    if is_float(x.dtype) and op.dtype.kind in "iu":
        return _saturated(x.cast_to(working_type(x.dtype)), op.dtype)
    is_float8 = op.dtype.name.startswith("float8")
    return Onnx("Cast", x, to=dtype_to_onnx(op.dtype), saturate=0 if is_float8 else None)


def _saturated(x: SDVariable, dtype: DataType) -> SDVariable:
    """ONNX leaves it open what becomes of NaN, and of a float that the integers do not reach."""
    limits = np.iinfo(dtype)
    low, high = x.dtype.type(limits.min), x.dtype.type(limits.max)
    is_exact = int(high) == limits.max
    high = high if is_exact else np.nextafter(high, low)
    inside = where(abs(x) > 0, arithmetic.minimum(arithmetic.maximum(x, low), high), 0)
    y = Onnx("Cast", inside, to=dtype_to_onnx(dtype)).like(x, dtype)
    return y if is_exact else where(x > high, dtype.type(limits.max), y)


@exporter(logic.Bitcast)
def bitcast(op: logic.Bitcast, x: SDVariable) -> Exported:
    if x.dtype == op.dtype or {x.dtype.kind, op.dtype.kind} == {"i", "u"}:
        return x.cast_to(op.dtype)
    return Onnx("BitCast", x, to=dtype_to_onnx(op.dtype))


@exporter(transcendental.Expm1)
def expm1(op: DynamicCustomOp, x: SDVariable) -> Exported:
    """Kahan's way: the rounding error of the exponential cancels in the quotient."""
    wide = x.cast_to(working_type(x.dtype))
    power = exp(wide)
    near_zero = where(power.eq(1), wide, (power - 1) / log(power) * wide)
    return where(abs(wide) < 1, near_zero, power - 1).cast_to(x.dtype)


@exporter(transcendental.Log1p)
def log1p(op: DynamicCustomOp, x: SDVariable) -> Exported:
    """As `expm1`. The sum is taken in float64, where a runtime's logarithm is exact near 1."""
    wide = x.cast_to(FLOAT64)
    total = 1 + wide
    near_zero = where(total.eq(1), wide, log(total) / (total - 1) * wide)
    return where(abs(wide) < 1, near_zero, log(total)).cast_to(x.dtype)


@exporter(transcendental.Erf)
def erf(op: DynamicCustomOp, x: SDVariable) -> Exported:
    if x.dtype != FLOAT64:
        return Onnx("Erf", x)
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    series = 2 / math.sqrt(math.pi) * x * polynomial(terms, x * x)
    return where(abs(x) < 0.5, series, 1 - transcendental.Erfc()(x))


@exporter(transcendental.Erfc)
def erfc(op: DynamicCustomOp, x: SDVariable) -> Exported:
    """1 - Erf would lose the tail. exp(x * x) * erfc(x) / t is smooth in t = 2 / (2 + x)."""
    wide = x.cast_to(FLOAT64)
    t = 2 / (2 + abs(wide))
    terms = _scaled_erfc_terms(27 if x.dtype == FLOAT64 else 13)
    tail = t * exp(-(wide * wide)) * polynomial(terms, 2 * t - 1)
    return where(wide < 0, 2 - tail, tail).cast_to(x.dtype)


@functools.cache
def _scaled_erfc_terms(degree: int) -> list[float]:
    chebyshev, erfcx = np.polynomial.chebyshev, np.vectorize(_scaled_erfc)
    fit = chebyshev.chebinterpolate(lambda s: erfcx(4 / (s + 1) - 2) * 2 / (s + 1), degree)
    return list(map(float, chebyshev.cheb2poly(fit)))


def _scaled_erfc(x: float) -> float:
    """exp(x * x) * erfc(x). Further out it is a continued fraction, which cannot overflow."""
    if x < 2:
        return math.exp(x * x) * math.erfc(x)
    denominator = functools.reduce(lambda rest, k: x + k / 2 / rest, range(100, 0, -1), x)
    return 1 / (math.sqrt(math.pi) * denominator)


def polynomial(terms: list[float], x: SDVariable) -> SDVariable:
    total = terms[-1] * x + terms[-2]
    for term in terms[-3::-1]:
        total = total * x + term
    return total


@exporter(transcendental.Atan2)
def atan2(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    dtype = a.dtype
    a, b = (x.cast_to(working_type(dtype)) for x in (a, b))
    low, high = arithmetic.minimum(abs(a), abs(b)), arithmetic.maximum(abs(a), abs(b))
    ratio = where(high.eq(0), 0, where(low.eq(high), 1, low / high))
    angle = Onnx("Atan", ratio.cast_to(FLOAT32)).like(ratio, FLOAT32).cast_to(a.dtype)
    if dtype == FLOAT64:  # there is no such kernel, and one Newton step recovers the digits
        sin, cos = transcendental.Sin()(angle), transcendental.Cos()(angle)
        angle += (ratio * cos - sin) / (cos + ratio * sin)
    angle = where(abs(a) > abs(b), math.pi / 2 - angle, angle)
    angle = where((b < 0) | (1 / b < 0), math.pi - angle, angle)
    return where((a < 0) | (1 / a < 0), -angle, angle).cast_to(dtype)
