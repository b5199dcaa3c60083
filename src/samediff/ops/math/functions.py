"""Small elementwise formulas: powers, tests for NaN and infinity, and clipping."""

from __future__ import annotations

import math

from samediff.core.dtypes import BOOL, is_float
from samediff.graph.contract.arguments import t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.chain_rule import times
from samediff.ops.primitives.elementwise import sum_like
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import attains
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.transcendental import log, sqrt, tanh
from samediff.ops.widening import FloatLayer, widened


def with_sign_of(x: SDVariable, magnitude: SDVariable) -> SDVariable:
    return where(x < 0, -magnitude, magnitude)


class FloatFunction(FloatLayer):
    """A function of one float, whose `derivative` is simpler or safer than that of its parts."""

    def derivative(self, x: SDVariable) -> SDVariable:
        raise NotImplementedError

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [times(widened(grad), self.derivative(widened(node.inputs[0]))).cast_to(grad.dtype)]


class Rsqrt(FloatFunction):
    """1 / sqrt(x)."""

    op_name = "rsqrt"

    def decompose(self, x: SDVariable) -> SDVariable:
        return 1 / sqrt(x)

    def derivative(self, x: SDVariable) -> SDVariable:
        return -0.5 / sqrt(x) / x


@op_dataclass
class LogBase(FloatFunction):
    """The logarithm to a given base."""

    op_name = "log_x"

    base: float = t_arg(0)

    def validate(self) -> None:
        if not self.base > 0 or self.base == 1:
            self.refuse(f"the base must be above 0 and other than 1, not {self.base}.")

    def decompose(self, x: SDVariable) -> SDVariable:
        return log(x) / math.log(self.base)

    def derivative(self, x: SDVariable) -> SDVariable:
        return 1 / math.log(self.base) / x


class RationalTanh(FloatFunction):
    """LeCun's 1.7159 tanh(2x / 3), with Anguita's rational approximation of tanh."""

    op_name = "rationaltanh"

    def decompose(self, x: SDVariable) -> SDVariable:
        _, excess = self._terms(x)
        return with_sign_of(x, 1.7159 * excess / (1 + excess))

    def derivative(self, x: SDVariable) -> SDVariable:
        a, excess = self._terms(x)
        return 1.7159 * 2 / 3 * (1 + 2 * a + 4 * 1.41645 * a * a * a) / (1 + excess) / (1 + excess)

    def _terms(self, x: SDVariable) -> tuple[SDVariable, SDVariable]:
        a = minimum(abs(x) * (2 / 3), 1e8)  # long saturated, and its fourth power fits float32
        return a, a + a * a * (1 + 1.41645 * a * a)


class RectifiedTanh(CompositeOp):
    """max(tanh(x), 0), with a zero gradient at 0."""

    op_name = "rectifiedtanh"

    def decompose(self, x: SDVariable) -> SDVariable:
        return where(x <= 0, 0, tanh(x))


class Reciprocal(CompositeOp):
    """1 / x."""

    op_name = "reciprocal"

    def decompose(self, x: SDVariable) -> SDVariable:
        self.require_float(x.dtype)
        return 1 / x


class Square(CompositeOp):
    """x * x."""

    op_name = "square"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x * x


class Cube(CompositeOp):
    """x * x * x."""

    op_name = "cube"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x * x * x


class SquaredDifference(CompositeOp):
    """(a - b) ** 2."""

    op_name = "squaredsubtract"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        return Square()(a - b)


@op_dataclass
class Heaviside(CompositeOp):
    """1 where x is above `cutoff`, else 0, in the type of x."""

    op_name = "step"

    cutoff: float = t_arg(0, default=0.0)

    def decompose(self, x: SDVariable) -> SDVariable:
        return (x > self.cutoff).cast_to(self.require_numeric(x.dtype))


class IsNan(CompositeOp):
    """Whether x is NaN."""

    op_name = "isnan"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x.neq(x)


class IsInf(CompositeOp):
    """Whether x is infinite, of either sign."""

    op_name = "isinf"

    def decompose(self, x: SDVariable) -> SDVariable:
        if not is_float(x.dtype):
            return x.graph.literal(False, BOOL).broadcast_to(shape_of(x))
        return abs(widened(x)).eq(math.inf)


class IsFinite(CompositeOp):
    """Whether x is neither infinite nor NaN."""

    op_name = "isfinite"

    def decompose(self, x: SDVariable) -> SDVariable:
        return abs(widened(x)) < math.inf if is_float(x.dtype) else x.eq(x)


class ClipByValue(CompositeOp):
    """min(max(x, low), high), of which either bound may be left out.

    An element that lies exactly on a bound keeps its whole gradient.
    """

    op_name = "clip_by_value"
    setting_inputs = (1, 2)

    def decompose(
        self, x: SDVariable, low: SDVariable | None = None, high: SDVariable | None = None
    ) -> SDVariable:
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        # The first input that the result equals takes the gradient.
        gradients: list[SDVariable | None] = []
        for x in node.inputs:
            if x.is_differentiable:
                chosen = attains(x, node.outputs[0])
                gradients.append(sum_like(where(chosen, grad, 0), x))
                grad = where(chosen, 0, grad)
            else:
                gradients.append(None)
        return gradients
