"""Functions of the C library on vectors of float32, within a few units in the last place.

The polynomials are minimax fits, lowest power first; each comment gives the interval and the
error of the fit itself.
"""

import math
from collections.abc import Sequence

from samediff.compiler.llvm.builder import builder_of
from samediff.compiler.llvm.values import Value, type_text
from samediff.core.dtypes import FLOAT32, FLOAT64, INT32, INT64

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2; 3e-9.
_EXP = (0.4999999345, 0.1666652069, 0.04166838736, 0.008368709832, 0.001381461309)
# (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.172; 2e-9.
_LOG = (0.666667771, 0.3997744347, 0.2987459604)
# erf(x) / x - 1 in x^2, for |x| <= 1; 4e-8.
_ERF_NEAR = (0.1283791286, -0.3761235568, 0.1128041161, -0.02671770756, 4.9247897e-3, -5.660156e-4)
# erfc(x) ** (1 / 8) in x - 1, for 1 <= x <= 4; 2e-8 in erfc.
_ERF_FAR = (
    *(0.7935801973, -0.2617800685, -0.04044141988, 0.01862957737),
    *(2.824932557e-3, -1.570625451e-3, 1.498469147e-4),
)
# Taylor's series, for float64: 2 atanh(s) / s and sin(x) / x, each in the square.
_ATANH = tuple(2 / n for n in range(1, 13, 2))
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))

# ln(2) in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Likewise pi, for float64 and angles up to the limit.
_PI_HIGH = math.floor(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_LARGEST_ANGLE = 2.0**20
# Adding this leaves a float's nearest integer in its low bits.
_ROUNDER = 1.5 * 2**23
_BIAS = 127


def exp(x: Value) -> Value:
    # Below -104 the result is zero, and computing it would go through slow subnormal numbers.
    vanishes = x < -104.0
    exponent, rest = _split(vanishes.select(0.0, x).min(89.0), 2 * _BIAS)
    # The power of two comes in two halves, each of which is a normal number.
    half = exponent >> 1 << 23
    first, second = half.bits_as(FLOAT32), ((exponent << 23) - half).bits_as(FLOAT32)
    return vanishes.select(0.0, _polynomial(rest, (1.0, 1.0, *_EXP)) * first * second)


def exp_below_one(x: Value) -> Value:
    """For x up to 0, as in a softmax. What would be subnormal is zero."""
    exponent, rest = _split(x.max(-88.0), _BIAS)
    return _polynomial(rest, (1.0, 1.0, *_EXP)) * (exponent << 23).bits_as(FLOAT32)


def expm1(x: Value) -> Value:
    # From 20 on, the one is lost in rounding, so the top of the range can be reached by doubling.
    is_large = x > 20.0
    exponent, rest = _split(x.max(-20.0).min(89.0), _BIAS)
    result = _less_one(is_large.select(exponent - 1, exponent), rest)
    return is_large.select(result + result, result).intrinsic("copysign", x)


def tanh(x: Value) -> Value:
    grown = _less_one(*_split(x.intrinsic("fabs").min(10.0) * 2.0, _BIAS))
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def _split(x: Value, bias: int) -> tuple[Value, Value]:
    """n + bias, in the low nine bits, and r, where x = n ln(2) + r."""
    shifted = x.multiply_add(1 / math.log(2), _ROUNDER + bias)
    whole = shifted - (_ROUNDER + bias)
    return shifted.bits_as(INT32), whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, x))


def _less_one(exponent: Value, rest: Value) -> Value:
    """2^n exp(r) - 1, without cancellation near zero."""
    power = (exponent << 23).bits_as(FLOAT32)
    return _polynomial(rest, _EXP).multiply_add(rest * rest, rest).multiply_add(power, power - 1.0)


def log(x: Value) -> Value:
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**23, x).bits_as(INT32)
    exponent = (bits - x.like(math.sqrt(0.5)).bits_as(INT32)) >> 23
    fraction = (bits - (exponent << 23)).bits_as(FLOAT32)
    whole = exponent.convert(FLOAT32) - is_subnormal.select(x.like(23.0), 0.0)
    s = (fraction - 1.0) / (fraction + 1.0)
    small = (s * s * s).multiply_add(_polynomial(s * s, _LOG), whole * _LN2_LOW)
    result = whole.multiply_add(_LN2_HIGH, s.multiply_add(2.0, small))
    edge = x.eq(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, edge)


def log1p(x: Value) -> Value:
    total = x + 1.0
    lost = (x - (total - 1.0)) / total  # what rounding took from the sum, to first order
    return (log(total) + lost.eq(lost).select(lost, 0.0)).intrinsic("copysign", x)


def pow(x: Value, y: Value) -> Value:
    """exp(y log(x)), whose exponent needs more digits than float32 has."""
    bits = x.convert(FLOAT64).bits_as(INT64)
    exponent = (bits - x.k.constant(math.sqrt(0.5), FLOAT64).bits_as(INT64)) >> 52
    fraction = (bits - (exponent << 52)).bits_as(FLOAT64)
    s, whole = (fraction - 1.0) / (fraction + 1.0), exponent.convert(INT32).convert(FLOAT64)
    logarithm = x.eq(0.0).select(-math.inf, s * _polynomial(s * s, _ATANH) + whole * math.log(2))
    product = (logarithm * y.convert(FLOAT64)).max(-200.0).min(200.0)
    high = product.convert(FLOAT32)
    result = exp(high) * ((product - high.convert(FLOAT64)).convert(FLOAT32) + 1.0)
    is_usual = (x.bits_as(INT32) >= 0) & (x < math.inf) & (y.intrinsic("fabs") < math.inf)
    return _or_from_library(is_usual & y.ne(0.0), result, "pow", x, y)


def sin(x: Value) -> Value:
    return _or_from_library(x.intrinsic("fabs") < _LARGEST_ANGLE, _sine(x, 0.0), "sin", x)


def cos(x: Value) -> Value:
    return _or_from_library(x.intrinsic("fabs") < _LARGEST_ANGLE, _sine(x, 0.5), "cos", x)


def _sine(x: Value, phase: float) -> Value:
    """sin(x + phase * pi). Near a multiple of pi, the rest needs more digits than float32 has."""
    wide, rounder = x.convert(FLOAT64), _ROUNDER * 2**29
    shifted = wide.multiply_add(1 / math.pi, phase) + rounder
    turns = shifted - rounder - phase
    rest = turns.multiply_add(-_PI_LOW, turns.multiply_add(-_PI_HIGH, wide))
    result = (rest * _polynomial(rest * rest, _SIN)).bits_as(INT64)
    return (result ^ (shifted.bits_as(INT64) << 63)).bits_as(FLOAT64).convert(FLOAT32)


def erf(x: Value) -> Value:
    # From 4 on it is exactly 1, as it must be for x * (1 + erf(x)) to vanish on the left.
    size = x.intrinsic("fabs").min(4.0)
    near = size.multiply_add(_polynomial(size * size, _ERF_NEAR), size)
    root = _polynomial(size - 1.0, _ERF_FAR)
    for _ in range(2):
        root *= root
    return (size < 1.0).select(near, root.multiply_add(-root, 1.0)).intrinsic("copysign", x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _or_from_library(is_usual: Value, result: Value, name: str, *operands: Value) -> Value:
    chosen = builder_of(result).variable(result)
    with builder_of(result).when((~is_usual).any()):
        chosen.value = is_usual.select(result, from_library(name, *operands))
    return chosen.value


def from_library(name: str, *given: Value) -> Value:
    """The C library's function, called for each lane."""
    operands = given[0].matched(*given[1:])
    k, dtype, lanes = operands[0].k, operands[0].dtype, operands[0].lanes
    function = f"{name}f" if dtype == FLOAT32 else name
    if lanes == 1:
        return k.call(function, operands, dtype)
    vector = "poison"
    for lane in range(lanes):
        element = k.call(function, [x.shuffle([lane]) for x in operands], dtype)
        text = f"insertelement {type_text(dtype, lanes)} {vector}, {element}, i32 {lane}"
        result = k.effect(text, dtype, lanes)
        vector = result.name
    return result
