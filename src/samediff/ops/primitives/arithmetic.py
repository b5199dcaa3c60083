"""Arithmetic on numbers of any type."""

from __future__ import annotations

import numpy as np

from samediff.core import sizes
from samediff.core.checks import assume_nonzero
from samediff.core.dtypes import BOOL, FLOAT64, Array, DataType, is_float, is_integer
from samediff.core.sizes import Size
from samediff.graph.contract.calling import Operand
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.registry import op_named
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.chain_rule import over, times
from samediff.ops.primitives.elementwise import Binary, Unary, sum_like
from samediff.ops.primitives.logic import where


class Add(Binary):
    """a + b."""

    op_name = "add"
    function = np.add

    def on_sizes(self, a: Size, b: Size) -> Size:
        return a + b

    def partials(self, grad: SDVariable, *_: SDVariable) -> Gradients:
        return [grad, grad]


class Subtract(Binary):
    """a - b."""

    op_name = "subtract"
    function = np.subtract

    def on_sizes(self, a: Size, b: Size) -> Size:
        return a - b

    def partials(self, grad: SDVariable, *_: SDVariable) -> Gradients:
        return [grad, -grad]


class Multiply(Binary):
    """a * b."""

    op_name = "multiply"
    function = np.multiply

    def on_sizes(self, a: Size, b: Size) -> Size:
        return a * b

    def partials(self, grad: SDVariable, y: SDVariable, a: SDVariable, b: SDVariable) -> Gradients:
        return [times(grad, b), times(grad, a)]


class Divide(Binary):
    """a / b, for floats."""

    op_name = "divide"
    setting_inputs = (1,)
    function = np.divide

    def calculate_output_data_types(self, a: DataType, b: DataType) -> list[DataType]:
        return [self.require_same_type(a, b) if a.kind == "c" else self.require_float(a, b)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (a, b), (y,) = node.inputs, node.outputs
        return [sum_like(over(grad, b), a), -over(sum_like(times(grad, y), b), b)]


class TrueDivide(CompositeOp):
    """NumPy's a / b, in which integers give float64."""

    op_name = "true_divide"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        if is_integer(self.require_same_type(a.dtype, b.dtype)) or a.dtype == BOOL:
            a, b = a.cast_to(FLOAT64), b.cast_to(FLOAT64)
        return Divide()(a, b)


class FloorDivide(Binary):
    """a // b, rounded down. An integer divided by zero gives 0."""

    op_name = "floordiv"
    function = np.floor_divide

    def on_sizes(self, a: Size, b: Size) -> Size:
        if sizes.cancels(a, b):
            assume_nonzero(b)
        return sizes.floordiv(a, b)

    def partials(self, *_: SDVariable) -> Gradients:
        return []


class FloorMod(Binary):
    """a % b, with the sign of b. An integer modulo zero gives 0."""

    op_name = "floormod"
    function = np.mod

    def on_sizes(self, a: Size, b: Size) -> Size:
        return (a - b * sizes.floordiv(a, b)) * (1 - sizes.is_equal(b, 0))

    def partials(self, grad: SDVariable, y: SDVariable, a: SDVariable, b: SDVariable) -> Gradients:
        return [grad, -times(grad, a // b)]


class TruncateDivide(CompositeOp):
    """a / b, rounded towards zero, as C divides integers."""

    op_name = "truncatediv"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        if is_float(a.dtype):
            quotient = a / b
            return where(quotient < 0, Ceil()(quotient), Floor()(quotient))
        rounded_away = ((a < 0) ^ (b < 0)) & (a % b).neq(0)
        return a // b + rounded_away.cast_to(a.dtype)


class TruncateMod(CompositeOp):
    """The remainder with the sign of a, as C's `%` and `fmod` give it."""

    op_name = "truncatemod"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        if is_float(a.dtype):  # on magnitudes, the two remainders agree exactly
            return where(a < 0, -(-a % abs(b)), a % abs(b))
        rest = a % b
        return where(((a < 0) ^ (b < 0)) & rest.neq(0), rest - b, rest)


class Extremum(Binary):
    """NaN wins over any number. Equal operands share the gradient."""

    def calculate_output_data_types(self, a: DataType, b: DataType) -> list[DataType]:
        return [self.require_bool(a, b) if a == BOOL else self.require_numeric(a, b)]

    def partials(self, grad: SDVariable, y: SDVariable, a: SDVariable, b: SDVariable) -> Gradients:
        share = where(a.eq(b), grad * 0.5, grad)
        return [where(a.eq(y) | a.neq(a), share, 0), where(b.eq(y) | b.neq(b), share, 0)]


class Maximum(Extremum):
    """The larger of a and b."""

    op_name = "maximum"
    function = np.maximum

    def on_sizes(self, a: Size, b: Size) -> Size:
        return sizes.maximum(a, b)


class Minimum(Extremum):
    """The smaller of a and b."""

    op_name = "minimum"
    function = np.minimum

    def on_sizes(self, a: Size, b: Size) -> Size:
        return sizes.minimum(a, b)


def maximum(a: Operand, b: Operand) -> SDVariable:
    return Maximum()(a, b)


def minimum(a: Operand, b: Operand) -> SDVariable:
    return Minimum()(a, b)


def _power(a: Array, b: Array) -> Array:
    if not is_integer(a.dtype):
        # NumPy may take a square root here, which unlike `pow` minds the sign of 0 and infinity.
        is_signless = (b == 0.5) & ((a == 0) | (a == -np.inf))
        return np.asarray(np.power(np.where(is_signless, abs(a), a), b))
    below_zero = np.where(abs(a) == 1, np.power(a, b & 1), 0)
    return np.where(b < 0, below_zero, np.power(a, np.maximum(b, 0)))


class Power(Binary):
    """a ** b. An integer to a negative power is truncated."""

    op_name = "pow"
    setting_inputs = (1,)
    c_function = "pow"
    function = _power

    def partials(self, grad: SDVariable, y: SDVariable, a: SDVariable, b: SDVariable) -> Gradients:
        # The guards keep 0 * inf out of the derivatives of x ** 0 and 0 ** x, which are zero.
        is_flat = b.eq(0) & a.eq(0) if b.tensor_type.known is None else b.eq(0)
        derivative = b * a ** where(is_flat, 1, b - 1)
        return [times(grad, derivative), times(grad, y * op_named("log")(where(a > 0, a, 1)))]


class Negate(Unary):
    """-x."""

    op_name = "neg"
    function = np.negative

    def on_sizes(self, x: Size) -> Size:
        return -x

    def partials(self, grad: SDVariable, *_: SDVariable) -> Gradients:
        return [-grad]


class Abs(Unary):
    """The magnitude of x."""

    op_name = "abs"
    function = np.abs

    def on_sizes(self, x: Size) -> Size:
        return sizes.maximum(x, -x)

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, Sign()(x))]


class Sign(CompositeOp):
    """-1, 0 or 1; NaN stays NaN."""

    op_name = "sign"

    def decompose(self, x: SDVariable) -> SDVariable:
        sign = (x > 0).cast_to(x.dtype) - (x < 0).cast_to(x.dtype)
        return where(x.eq(x), sign, Floor()(x)) if is_float(x.dtype) else sign


class Rounding(Unary):
    """Leaves integers as they are. Its gradient is zero."""

    def on_sizes(self, x: Size) -> Size:
        return x

    def partials(self, *_: SDVariable) -> Gradients:
        return []


class Floor(Rounding):
    """Rounds down."""

    op_name = "floor"
    function = np.floor


class Round(Rounding):
    """Rounds to the nearest integer, and halves to the even one."""

    op_name = "round"
    function = np.round


class Ceil(CompositeOp):
    """Rounds up."""

    op_name = "ceil"

    def decompose(self, x: SDVariable) -> SDVariable:
        return -Floor()(-x)
