"""The gamma function's family and other special functions, which SciPy computes in float64."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from samediff.core.dtypes import FLOAT64, Array, DataType
from samediff.core.errors import GradientError
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.contract.registry import op_named
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.arithmetic import Sign
from samediff.ops.primitives.chain_rule import times
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.transcendental import Log1p, exp, log
from samediff.ops.scipy_extra import scipy_function


class Special(Elementwise):
    """An elementwise function from `scipy.special`. Outside its domain it gives NaN."""

    scipy_name: ClassVar[str]
    arity: ClassVar[int] = 1

    def check_input_count(self, count: int) -> None:
        if count != self.arity:
            self.refuse(f"it takes {self.arity} inputs, not {count}.")

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        return [self.require_float(*inputs)]

    def in_float64(self, *inputs: Array) -> Any:
        return scipy_function("special", self.scipy_name)(*inputs)

    def reference(self, *inputs: Array) -> list[Array]:
        result = self.in_float64(*(x.astype(FLOAT64) for x in inputs))
        return [np.asarray(result).astype(inputs[0].dtype)]


@op_dataclass
class ParameterDerivative(Special):
    """A derivative of a special function that has no closed form, in the inputs at `positions`.

    It is a central difference of the fourth order in float64, good to about nine digits.
    """

    op_name = "parameter_slope"

    positions: tuple[int, ...] = i_arg(0)
    function: str = i_arg(1)

    @property
    def _function(self) -> Special:
        op = op_named(self.function)
        if not isinstance(op, Special):
            self.refuse(f"{self.function!r} is no special function.")
        return op

    def check_input_count(self, count: int) -> None:
        self._function.check_input_count(count)

    def in_float64(self, *inputs: Array) -> Any:
        *earlier, at = self.positions
        function = self.replace(positions=earlier) if earlier else self._function
        # All change on a scale of sqrt(x), and each has a pole or an end at 0 or at 1.
        room = inputs[at] - ((self.function, at) == (Zeta.op_name, 0))
        if (self.function, at) == (IncompleteBeta.op_name, 2):
            room = np.minimum(room, 1 - room)
        step = 6e-3 * np.minimum(room, np.sqrt(room))

        def shifted(steps: int) -> Any:
            moved = inputs[at] + steps * step
            return function.in_float64(*inputs[:at], moved, *inputs[at + 1 :])

        return (8 * (shifted(1) - shifted(-1)) - shifted(2) + shifted(-2)) / (12 * step)

    def partials(self, grad: SDVariable, y: SDVariable, *inputs: SDVariable) -> Gradients:
        if len(self.positions) > 1:
            raise GradientError(f"{self.function} has no third derivative in its parameters.")
        further = (self.replace(positions=(*self.positions, i)) for i in range(len(inputs)))
        return [times(grad, derivative(*inputs)) for derivative in further]


class LogGamma(Special):
    """log(abs(gamma(x)))."""

    op_name = "lgamma"
    tensorflow_name = "Lgamma"
    scipy_name = "gammaln"

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, Digamma()(x))]


class Digamma(Special):
    """The derivative of `LogGamma`."""

    op_name = "digamma"
    tensorflow_name = "Digamma"
    scipy_name = "psi"

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, Polygamma()(1, x))]


class Polygamma(Special):
    """Derivative n of `Digamma` at x, for a whole n that is held in a float."""

    op_name = "polygamma"
    tensorflow_name = "Polygamma"
    scipy_name = "polygamma"
    arity = 2

    def in_float64(self, *inputs: Array) -> Any:
        n, x = inputs
        return np.where((n == np.floor(n)) & (n >= 0), super().in_float64(n, x), np.nan)

    def partials(self, grad: SDVariable, y: SDVariable, n: SDVariable, x: SDVariable) -> Gradients:
        return [None, times(grad, self(n + 1, x))]


class Zeta(Special):
    """Hurwitz's zeta function of (x, q): the sum of (q + k) ** -x over k from 0."""

    op_name = "zeta"
    tensorflow_name = "Zeta"
    scipy_name = "zeta"
    arity = 2

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable, q: SDVariable) -> Gradients:
        return [
            times(grad, ParameterDerivative((0,), self.op_name)(x, q)),
            -times(grad, x * self(x + 1, q)),
        ]


class LowerGamma(Special):
    """The regularised lower incomplete gamma function of (a, x)."""

    op_name = "igamma"
    tensorflow_name = "Igamma"
    scipy_name = "gammainc"
    arity = 2
    direction: ClassVar[int] = 1

    def partials(self, grad: SDVariable, y: SDVariable, a: SDVariable, x: SDVariable) -> Gradients:
        density = exp(times(a - 1, log(x)) - x - LogGamma()(a))
        return [
            times(grad, ParameterDerivative((0,), self.op_name)(a, x)),
            times(grad, density * self.direction),
        ]


class UpperGamma(LowerGamma):
    """1 - `LowerGamma`, accurate where that is near 1."""

    op_name = "igammac"
    tensorflow_name = "Igammac"
    scipy_name = "gammaincc"
    direction = -1


class IncompleteBeta(Special):
    """The regularised incomplete beta function of (a, b, x)."""

    op_name = "betainc"
    tensorflow_name = "Betainc"
    scipy_name = "betainc"
    arity = 3

    def partials(self, grad: SDVariable, y: SDVariable, *inputs: SDVariable) -> Gradients:
        a, b, x = inputs
        log_beta = LogGamma()(a) + LogGamma()(b) - LogGamma()(a + b)
        density = exp(times(a - 1, log(x)) + times(b - 1, Log1p()(-x)) - log_beta)
        return [
            *(times(grad, ParameterDerivative((i,), self.op_name)(*inputs)) for i in (0, 1)),
            times(grad, density),
        ]


class InverseErf(Special):
    """The inverse of the error function."""

    op_name = "erfinv"
    tensorflow_name = "Erfinv"
    scipy_name = "erfinv"

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, exp(y * y)) * (math.sqrt(math.pi) / 2)]


class NormalQuantile(Special):
    """The inverse of the standard normal distribution function."""

    op_name = "ndtri"
    tensorflow_name = "Ndtri"
    scipy_name = "ndtri"

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, exp(y * y / 2)) * math.sqrt(2 * math.pi)]


class BesselI0(Special):
    """The modified Bessel function of the first kind, of order 0."""

    op_name = "bessel_i0"
    tensorflow_name = "BesselI0"
    scipy_name = "i0"

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, BesselI1()(x))]


class BesselI1(Special):
    """The modified Bessel function of the first kind, of order 1."""

    op_name = "bessel_i1"
    tensorflow_name = "BesselI1"
    scipy_name = "i1"

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, BesselI0()(x) - _first_order_ratio(y, x))]


class ScaledBesselI0(Special):
    """`BesselI0` times exp(-abs(x))."""

    op_name = "bessel_i0e"
    tensorflow_name = "BesselI0e"
    scipy_name = "i0e"

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, ScaledBesselI1()(x) - Sign()(x) * y)]


class ScaledBesselI1(Special):
    """`BesselI1` times exp(-abs(x))."""

    op_name = "bessel_i1e"
    tensorflow_name = "BesselI1e"
    scipy_name = "i1e"

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, ScaledBesselI0()(x) - _first_order_ratio(y, x) - Sign()(x) * y)]


def _first_order_ratio(y: SDVariable, x: SDVariable) -> SDVariable:
    """y / x, which for both functions of order 1 tends to 1/2 at 0."""
    return where(x.eq(0), 0.5, y / where(x.eq(0), 1, x))
