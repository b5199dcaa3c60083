"""exp, log, tanh and erf on vectors of float32, within a few units in the last place.

The polynomials are minimax fits, lowest power first; each comment gives the interval and the
error of the fit itself.
"""

import math
from collections.abc import Sequence

from samediff.compiler.machine.values import Value
from samediff.core.dtypes import FLOAT32, INT32

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2; 3e-9.
_EXP = (0.4999999345, 0.1666652069, 0.04166838736, 0.008368709832, 0.001381461309)
# (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.172; 2e-9.
_LOG = (0.666667771, 0.3997744347, 0.2987459604)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.6; 3e-9.
_TANH = (-0.3333329927, 0.1333195824, -0.05378668356, 0.02080538455, -0.00590586836)
# erf(x) / x - 1 in x^2, for |x| <= 1; 4e-8.
_ERF_NEAR = (0.1283791286, -0.3761235568, 0.1128041161, -0.02671770756, 4.9247897e-3, -5.660156e-4)
# erfc(x) ** (-1 / 8) in x - 1, for 1 <= x <= 4; 1e-8 in erfc.
_ERF_FAR = (
    *(1.260112093, 0.4156759124, 0.2013291905, 0.05811777841),
    *(0.01468701746, 5.1918146e-3, -2.169312077e-4, 5.478977922e-4),
)

# ln(2) in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves a float's nearest integer in its low bits.
_ROUNDER = 1.5 * 2**23


def exp(x: Value) -> Value:
    # Below -104 the result is zero, and computing it would go through slow subnormal numbers.
    vanishes = x < -104.0
    x = vanishes.select(0.0, x).min(89.0)
    shifted = x.multiply_add(1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, x))
    fraction = _polynomial(rest, _EXP).multiply_add(rest * rest, rest) + 1.0
    # The power of two comes in two halves, each of which is a normal number.
    exponent = shifted.bits_as(INT32) - shifted.like(_ROUNDER).bits_as(INT32)
    half = exponent >> 1
    return vanishes.select(0.0, fraction * _power_of_two(half) * _power_of_two(exponent - half))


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


def tanh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    near = (size * size * size).multiply_add(_polynomial(size * size, _TANH), size)
    far = 1.0 - 2.0 / (exp(size.min(10.0) * 2.0) + 1.0)
    return (size < 0.6).select(near, far).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    # From 4 on it is exactly 1, as it must be for x * (1 + erf(x)) to vanish on the left.
    size = x.intrinsic("fabs").min(4.5)
    near = size.multiply_add(_polynomial(size * size, _ERF_NEAR), size)
    root = _polynomial(size - 1.0, _ERF_FAR)
    for _ in range(3):
        root *= root
    return (size < 1.0).select(near, 1.0 - 1.0 / root).intrinsic("copysign", x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bits_as(FLOAT32)
