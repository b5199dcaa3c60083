"""The trigonometric and hyperbolic functions that are made from sin, cos, atan2, exp and log."""

from __future__ import annotations

import math

from samediff.graph.variable import SDVariable
from samediff.ops.math.functions import FloatFunction, with_sign_of
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.transcendental import Atan2, Cos, Expm1, Log1p, Sin, exp, log, sqrt

# Above this, x * x + 1 rounds to x * x even in float64; and its square still fits float32.
_LARGE = 2.0**28


def _other_side(x: SDVariable) -> SDVariable:
    """sqrt(1 - x * x), accurate near 1 and -1."""
    return sqrt((1 - x) * (1 + x))


class Tan(FloatFunction):
    """The tangent."""

    op_name = "tan"

    def decompose(self, x: SDVariable) -> SDVariable:
        return Sin()(x) / Cos()(x)

    def derivative(self, x: SDVariable) -> SDVariable:
        return 1 / (Cos()(x) * Cos()(x))


class Asin(FloatFunction):
    """The inverse sine."""

    op_name = "asin"

    def decompose(self, x: SDVariable) -> SDVariable:
        return Atan2()(x, _other_side(x))

    def derivative(self, x: SDVariable) -> SDVariable:
        return 1 / _other_side(x)


class Acos(FloatFunction):
    """The inverse cosine."""

    op_name = "acos"

    def decompose(self, x: SDVariable) -> SDVariable:
        return Atan2()(_other_side(x), x)

    def derivative(self, x: SDVariable) -> SDVariable:
        return -1 / _other_side(x)


class Atan(FloatFunction):
    """The inverse tangent."""

    op_name = "atan"

    def decompose(self, x: SDVariable) -> SDVariable:
        return Atan2()(x, 1)

    def derivative(self, x: SDVariable) -> SDVariable:
        return 1 / (1 + x * x)


class Sinh(FloatFunction):
    """The hyperbolic sine."""

    op_name = "sinh"

    def decompose(self, x: SDVariable) -> SDVariable:
        # From 20 on, exp(-x) is lost in rounding, and Cosh does not overflow before it must.
        grown = Expm1()(abs(x))
        return with_sign_of(x, where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), Cosh()(x)))

    def derivative(self, x: SDVariable) -> SDVariable:
        return Cosh()(x)


class Cosh(FloatFunction):
    """The hyperbolic cosine."""

    op_name = "cosh"

    def decompose(self, x: SDVariable) -> SDVariable:
        root = exp(0.5 * abs(x))  # exp(x) overflows a little before cosh(x) does
        return 0.5 * root * root + 0.5 / (root * root)

    def derivative(self, x: SDVariable) -> SDVariable:
        return Sinh()(x)


class Asinh(FloatFunction):
    """The inverse hyperbolic sine."""

    op_name = "asinh"

    def decompose(self, x: SDVariable) -> SDVariable:
        size = abs(x)
        moderate = Log1p()(size + x * x / (1 + sqrt(1 + x * x)))
        return with_sign_of(x, where(size < _LARGE, moderate, log(size) + math.log(2)))

    def derivative(self, x: SDVariable) -> SDVariable:
        return 1 / where(abs(x) < _LARGE, sqrt(1 + x * x), abs(x))


class Acosh(FloatFunction):
    """The inverse hyperbolic cosine."""

    op_name = "acosh"

    def decompose(self, x: SDVariable) -> SDVariable:
        moderate = Log1p()(x - 1 + sqrt(x - 1) * sqrt(x + 1))
        return where(x < _LARGE, moderate, log(x) + math.log(2))

    def derivative(self, x: SDVariable) -> SDVariable:
        return 1 / (sqrt(x - 1) * sqrt(x + 1))


class Atanh(FloatFunction):
    """The inverse hyperbolic tangent."""

    op_name = "atanh"

    def decompose(self, x: SDVariable) -> SDVariable:
        return 0.5 * (Log1p()(x) - Log1p()(-x))

    def derivative(self, x: SDVariable) -> SDVariable:
        return 1 / ((1 - x) * (1 + x))
