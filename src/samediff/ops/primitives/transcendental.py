"""Roots, exponentials and their kin: the primitives that other float functions are made of."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from samediff.core.dtypes import Array, DataType
from samediff.graph.contract.op import Gradients
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.chain_rule import over, times
from samediff.ops.primitives.elementwise import Binary, FloatUnary
from samediff.ops.primitives.logic import where


def _on_each(function: Callable[[float], float]) -> Callable[[Array], Any]:
    """For a function of the C library's that NumPy lacks."""

    def applied(x: Array) -> Any:
        values = map(function, x.astype(np.float64).ravel().data)
        return np.fromiter(values, np.float64, x.size).reshape(x.shape)

    return applied


def _erf_derivative(x: SDVariable) -> SDVariable:
    return 2 / math.sqrt(math.pi) * Exp()(-(x * x))


class Sqrt(FloatUnary):
    """The square root."""

    op_name = "sqrt"
    setting_inputs = (0,)
    function = np.sqrt

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [over(grad * 0.5, y)]


class Exp(FloatUnary):
    """e to the power x."""

    op_name = "exp"
    c_function = "exp"
    function = np.exp

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, y)]


class Expm1(FloatUnary):
    """exp(x) - 1, accurate near zero."""

    op_name = "expm1"
    c_function = "expm1"
    function = np.expm1

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, Exp()(x))]


class Log(FloatUnary):
    """The natural logarithm."""

    op_name = "log"
    c_function = "log"
    function = np.log

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [over(grad, x)]


class Log1p(FloatUnary):
    """log(1 + x), accurate near zero."""

    op_name = "log1p"
    c_function = "log1p"
    function = np.log1p

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [over(grad, 1 + x)]


class Tanh(FloatUnary):
    """The hyperbolic tangent."""

    op_name = "tanh"
    c_function = "tanh"
    function = np.tanh

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, 1 - y * y)]


class Erf(FloatUnary):
    """The error function."""

    op_name = "erf"
    c_function = "erf"
    function = _on_each(math.erf)

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, _erf_derivative(x))]


class Erfc(FloatUnary):
    """1 - erf(x), accurate for large x."""

    op_name = "erfc"
    c_function = "erfc"
    function = _on_each(math.erfc)

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [-times(grad, _erf_derivative(x))]


class Sin(FloatUnary):
    """The sine."""

    op_name = "sin"
    c_function = "sin"
    function = np.sin

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, Cos()(x))]


class Cos(FloatUnary):
    """The cosine."""

    op_name = "cos"
    c_function = "cos"
    function = np.cos

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [-times(grad, Sin()(x))]


class Atan2(Binary):
    """The angle of the point (b, a), from -pi to pi. At the origin its gradient is zero."""

    op_name = "atan2"
    c_function = "atan2"
    function = np.arctan2

    def calculate_output_data_types(self, a: DataType, b: DataType) -> list[DataType]:
        return [self.require_float(a, b)]

    def partials(self, grad: SDVariable, y: SDVariable, a: SDVariable, b: SDVariable) -> Gradients:
        # In units of the larger coordinate, the squares stay in range.
        larger = where(abs(a) > abs(b), abs(a), abs(b))
        unit = where((larger > 0) & (larger < math.inf), larger, 1)
        a, b = a / unit, b / unit
        share = over(where(larger.eq(0), 0, grad), (a * a + b * b) * unit)
        return [times(share, b), -times(share, a)]


sqrt, exp, log, tanh, erf = Sqrt(), Exp(), Log(), Tanh(), Erf()
