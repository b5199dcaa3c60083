"""Elementwise functions of one tensor."""

from __future__ import annotations

from samediff.graph.contract.calling import Operand
from samediff.ops.math import functions, special, trigonometry
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.primitives import arithmetic, transcendental


class Functions(Namespace[T]):
    """Elementwise functions of one tensor."""

    def abs(self, x: Operand, *, name: str | None = None) -> T:
        """The magnitude."""
        return self._apply(arithmetic.Abs(), x, name=name)

    def neg(self, x: Operand, *, name: str | None = None) -> T:
        """-x."""
        return self._apply(arithmetic.Negate(), x, name=name)

    def sign(self, x: Operand, *, name: str | None = None) -> T:
        """-1, 0 or 1; NaN stays NaN."""
        return self._apply(arithmetic.Sign(), x, name=name)

    def floor(self, x: Operand, *, name: str | None = None) -> T:
        """x rounded down."""
        return self._apply(arithmetic.Floor(), x, name=name)

    def ceil(self, x: Operand, *, name: str | None = None) -> T:
        """x rounded up."""
        return self._apply(arithmetic.Ceil(), x, name=name)

    def round(self, x: Operand, *, name: str | None = None) -> T:
        """x rounded to the nearest integer, and halves to the even one."""
        return self._apply(arithmetic.Round(), x, name=name)

    def square(self, x: Operand, *, name: str | None = None) -> T:
        """x * x."""
        return self._apply(functions.Square(), x, name=name)

    def cube(self, x: Operand, *, name: str | None = None) -> T:
        """x * x * x."""
        return self._apply(functions.Cube(), x, name=name)

    def reciprocal(self, x: Operand, *, name: str | None = None) -> T:
        """1 / x."""
        return self._apply(functions.Reciprocal(), x, name=name)

    def sqrt(self, x: Operand, *, name: str | None = None) -> T:
        """The square root."""
        return self._apply(transcendental.Sqrt(), x, name=name)

    def rsqrt(self, x: Operand, *, name: str | None = None) -> T:
        """1 / sqrt(x)."""
        return self._apply(functions.Rsqrt(), x, name=name)

    def exp(self, x: Operand, *, name: str | None = None) -> T:
        """e to the power x."""
        return self._apply(transcendental.Exp(), x, name=name)

    def expm1(self, x: Operand, *, name: str | None = None) -> T:
        """exp(x) - 1, accurate near zero."""
        return self._apply(transcendental.Expm1(), x, name=name)

    def log1p(self, x: Operand, *, name: str | None = None) -> T:
        """log(1 + x), accurate near zero."""
        return self._apply(transcendental.Log1p(), x, name=name)

    def log(self, x: Operand, base: float | None = None, *, name: str | None = None) -> T:
        """The logarithm: the natural one, unless a `base` is given."""
        if base is None:
            return self._apply(transcendental.Log(), x, name=name)
        return self._apply(functions.LogBase(base), x, name=name)

    def erf(self, x: Operand, *, name: str | None = None) -> T:
        """The error function."""
        return self._apply(transcendental.Erf(), x, name=name)

    def erfc(self, x: Operand, *, name: str | None = None) -> T:
        """1 - erf(x), accurate for large x."""
        return self._apply(transcendental.Erfc(), x, name=name)

    def sin(self, x: Operand, *, name: str | None = None) -> T:
        """The sine."""
        return self._apply(transcendental.Sin(), x, name=name)

    def cos(self, x: Operand, *, name: str | None = None) -> T:
        """The cosine."""
        return self._apply(transcendental.Cos(), x, name=name)

    def tan(self, x: Operand, *, name: str | None = None) -> T:
        """The tangent."""
        return self._apply(trigonometry.Tan(), x, name=name)

    def asin(self, x: Operand, *, name: str | None = None) -> T:
        """The inverse sine."""
        return self._apply(trigonometry.Asin(), x, name=name)

    def acos(self, x: Operand, *, name: str | None = None) -> T:
        """The inverse cosine."""
        return self._apply(trigonometry.Acos(), x, name=name)

    def atan(self, x: Operand, *, name: str | None = None) -> T:
        """The inverse tangent."""
        return self._apply(trigonometry.Atan(), x, name=name)

    def sinh(self, x: Operand, *, name: str | None = None) -> T:
        """The hyperbolic sine."""
        return self._apply(trigonometry.Sinh(), x, name=name)

    def cosh(self, x: Operand, *, name: str | None = None) -> T:
        """The hyperbolic cosine."""
        return self._apply(trigonometry.Cosh(), x, name=name)

    def tanh(self, x: Operand, *, name: str | None = None) -> T:
        """The hyperbolic tangent."""
        return self._apply(transcendental.Tanh(), x, name=name)

    def asinh(self, x: Operand, *, name: str | None = None) -> T:
        """The inverse hyperbolic sine."""
        return self._apply(trigonometry.Asinh(), x, name=name)

    def acosh(self, x: Operand, *, name: str | None = None) -> T:
        """The inverse hyperbolic cosine."""
        return self._apply(trigonometry.Acosh(), x, name=name)

    def atanh(self, x: Operand, *, name: str | None = None) -> T:
        """The inverse hyperbolic tangent."""
        return self._apply(trigonometry.Atanh(), x, name=name)

    def rational_tanh(self, x: Operand, *, name: str | None = None) -> T:
        """1.7159 tanh(2x / 3), with a rational approximation of tanh."""
        return self._apply(functions.RationalTanh(), x, name=name)

    def rectified_tanh(self, x: Operand, *, name: str | None = None) -> T:
        """max(tanh(x), 0)."""
        return self._apply(functions.RectifiedTanh(), x, name=name)

    def step(self, x: Operand, cutoff: float = 0.0, *, name: str | None = None) -> T:
        """1 where x is above `cutoff`, else 0, in the type of x."""
        return self._apply(functions.Heaviside(cutoff), x, name=name)

    def is_nan(self, x: Operand, *, name: str | None = None) -> T:
        """Whether each element is NaN."""
        return self._apply(functions.IsNan(), x, name=name)

    def is_infinite(self, x: Operand, *, name: str | None = None) -> T:
        """Whether each element is infinite."""
        return self._apply(functions.IsInf(), x, name=name)

    def is_finite(self, x: Operand, *, name: str | None = None) -> T:
        """Whether each element is neither infinite nor NaN."""
        return self._apply(functions.IsFinite(), x, name=name)

    def lgamma(self, x: Operand, *, name: str | None = None) -> T:
        """log(abs(gamma(x)))."""
        return self._apply(special.LogGamma(), x, name=name)

    def digamma(self, x: Operand, *, name: str | None = None) -> T:
        """The derivative of `lgamma`."""
        return self._apply(special.Digamma(), x, name=name)
