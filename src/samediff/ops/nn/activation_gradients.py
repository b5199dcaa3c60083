"""The derivatives of activations that ND4J offers as functions in their own right."""

from __future__ import annotations

from samediff.graph.contract.arguments import i_arg, t_arg
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.nn.activations import Sigmoid, Softmax
from samediff.ops.primitives.logic import where
from samediff.ops.widening import FloatLayer


class HardTanhDerivative(FloatLayer):
    """1 between -1 and 1, and 0 elsewhere."""

    op_name = "hardtanhderivative"

    def decompose(self, x: SDVariable) -> SDVariable:
        return (abs(x) < 1).cast_to(x.dtype)


@op_dataclass
class LeakyReluDerivative(FloatLayer):
    """1 where x is positive, and `alpha` elsewhere."""

    op_name = "leakyreluderivative"

    alpha: float = t_arg(0, default=0.01)

    def decompose(self, x: SDVariable) -> SDVariable:
        return where(x > 0, x.graph.literal(1, x.dtype), self.alpha)


class SoftsignDerivative(FloatLayer):
    """1 / (1 + abs(x)) ** 2."""

    op_name = "softsignderivative"

    def decompose(self, x: SDVariable) -> SDVariable:
        inverse = 1 / (1 + abs(x))
        return inverse * inverse


class SigmoidDerivative(FloatLayer):
    """The gradient of x, given that of sigmoid(x)."""

    op_name = "sigmoid_bp"

    def decompose(self, x: SDVariable, grad: SDVariable) -> SDVariable:
        return grad * Sigmoid()(x) * Sigmoid()(-x)


@op_dataclass
class SoftmaxDerivative(FloatLayer):
    """The gradient of x, given that of softmax(x) along `axis`."""

    op_name = "softmax_bp"

    axis: int = i_arg(0, default=-1)

    def decompose(self, x: SDVariable, grad: SDVariable) -> SDVariable:
        y = Softmax(self.axis)(x)
        return y * (grad - (grad * y).sum(self.axis, keepdims=True))
