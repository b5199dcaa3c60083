"""Activation functions."""

from __future__ import annotations

import math

from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.calling import Operand
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.chain_rule import times
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import stop_gradient
from samediff.ops.primitives.slicing import concat
from samediff.ops.primitives.transcendental import Expm1, Log1p, erf, exp, tanh
from samediff.ops.widening import FloatLayer


def clamp(x: SDVariable, low: Operand, high: Operand) -> SDVariable:
    return minimum(maximum(x, low), high)


class Relu(CompositeOp):
    """max(x, 0), with a zero gradient at 0."""

    op_name = "relu"

    def decompose(self, x: SDVariable) -> SDVariable:
        return maximum(x, 0)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        # Reading the output lets the input be forgotten, or never be stored at all.
        return [where(node.outputs[0] <= 0, 0, grad)]


class Relu6(CompositeOp):
    """x clipped to [0, 6], with a zero gradient at both ends."""

    op_name = "relu6"

    def decompose(self, x: SDVariable) -> SDVariable:
        return clamp(x, 0, 6)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (y,) = node.outputs
        return [where((y <= 0) | (y >= 6), 0, grad)]


@op_dataclass
class CRelu(CompositeOp):
    """relu(x) and relu(-x), joined along `axis`."""

    op_name = "crelu"

    axis: int = i_arg(0, default=-1)

    def decompose(self, x: SDVariable) -> SDVariable:
        return Relu()(concat([x, -x], self.axis))


@op_dataclass
class ThresholdedRelu(FloatLayer):
    """x where it is above `theta`, and 0 elsewhere."""

    op_name = "thresholdedrelu"

    theta: float = t_arg(0, default=1.0)

    def decompose(self, x: SDVariable) -> SDVariable:
        return where(x <= self.theta, 0, x)


@op_dataclass
class LeakyRelu(FloatLayer):
    """x where it is positive, and alpha * x elsewhere."""

    op_name = "leakyrelu"

    alpha: float = t_arg(0, default=0.01)

    def decompose(self, x: SDVariable) -> SDVariable:
        return where(x > 0, x, self.alpha * x)


@op_dataclass
class PRelu(CompositeOp):
    """x where it is positive, and slope * x elsewhere. The slope broadcasts against x.

    With `shared_axes`, it is instead laid out over the axes after the first that are not shared.
    """

    op_name = "prelu"

    shared_axes: tuple[int, ...] = i_arg(0, default=())

    def decompose(self, x: SDVariable, slope: SDVariable) -> SDVariable:
        if self.shared_axes:
            shared = self.require_axes(self.shared_axes, x.dims)
            slope = slope.reshape([1 if i in shared else x.dim(i) for i in range(1, x.ndim)])
        return where(x > 0, x, slope * x)


@op_dataclass
class Elu(FloatLayer):
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""

    op_name = "elu"

    alpha: float = t_arg(0, default=1.0)

    def decompose(self, x: SDVariable) -> SDVariable:
        return where(x > 0, x, self.alpha * Expm1()(x))


@op_dataclass
class Celu(FloatLayer):
    """alpha * elu(x / alpha), whose slope is continuous for any alpha."""

    op_name = "celu"

    alpha: float = t_arg(0, default=1.0)

    def validate(self) -> None:
        if self.alpha == 0:
            self.refuse("alpha cannot be 0, since x is divided by it.")

    def decompose(self, x: SDVariable) -> SDVariable:
        return where(x > 0, x, self.alpha * Expm1()(x / self.alpha))


@op_dataclass
class Selu(FloatLayer):
    """scale * elu(x, alpha). The defaults keep a mean of 0 and a variance of 1."""

    op_name = "selu"

    alpha: float = t_arg(0, default=1.6732632423543772)
    scale: float = t_arg(1, default=1.0507009873554805)

    def decompose(self, x: SDVariable) -> SDVariable:
        return self.scale * Elu(self.alpha)(x)


class Sigmoid(FloatLayer):
    """1 / (1 + exp(-x))."""

    op_name = "sigmoid"

    def decompose(self, x: SDVariable) -> SDVariable:
        return 1 / (1 + exp(-x))

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (y,) = node.outputs
        return [times(grad, y * (1 - y))]


@op_dataclass
class HardSigmoid(FloatLayer):
    """alpha * x + beta, clipped to [0, 1], with a zero gradient at both ends."""

    op_name = "hard_sigmoid"

    alpha: float = t_arg(0, default=0.2)
    beta: float = t_arg(1, default=0.5)

    def decompose(self, x: SDVariable) -> SDVariable:
        return clamp(self.alpha * x + self.beta, 0, 1)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (y,) = node.outputs
        return [where((y <= 0) | (y >= 1), 0, self.alpha * grad)]


class HardTanh(FloatLayer):
    """x clipped to [-1, 1], with a zero gradient at both ends."""

    op_name = "hardtanh"

    def decompose(self, x: SDVariable) -> SDVariable:
        return clamp(x, -1, 1)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [where(abs(node.outputs[0]) >= 1, 0, grad)]


class Softplus(FloatLayer):
    """log(1 + exp(x)), without overflow."""

    op_name = "softplus"

    def decompose(self, x: SDVariable) -> SDVariable:
        return maximum(x, 0) + Log1p()(exp(-abs(x)))

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [times(grad, Sigmoid()(node.inputs[0]))]


class LogSigmoid(FloatLayer):
    """The logarithm of the sigmoid, accurate where that underflows."""

    op_name = "logsigmoid"

    def decompose(self, x: SDVariable) -> SDVariable:
        return -Softplus()(-x)


class Softsign(FloatLayer):
    """x / (1 + abs(x))."""

    op_name = "softsign"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x / (1 + abs(x))


@op_dataclass
class Swish(FloatLayer):
    """x * sigmoid(alpha * x), also called SiLU."""

    op_name = "swish"

    alpha: float = t_arg(0, default=1.0)

    def decompose(self, x: SDVariable) -> SDVariable:
        return x * Sigmoid()(x if self.alpha == 1 else self.alpha * x)


class HardSwish(FloatLayer):
    """x * relu6(x + 3) / 6."""

    op_name = "hard_swish"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x * HardSigmoid(1 / 6, 0.5)(x)


class Mish(FloatLayer):
    """x * tanh(softplus(x))."""

    op_name = "mish"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x * tanh(Softplus()(x))


@op_dataclass
class Gelu(FloatLayer):
    """x times the normal distribution function of x, or the usual tanh approximation of that."""

    op_name = "gelu"

    approximate: bool = b_arg(0, default=False)

    def decompose(self, x: SDVariable) -> SDVariable:
        if self.approximate:
            return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@op_dataclass
class Softmax(FloatLayer):
    """exp(x), scaled to sum to 1 along `axis`."""

    op_name = "softmax"

    axis: int = i_arg(0, default=-1)

    def decompose(self, x: SDVariable) -> SDVariable:
        powers = exp(_below_maximum(x, self.axis))
        return powers * (1 / powers.sum(self.axis, keepdims=True))

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (y,) = node.outputs
        return [times(grad - times(grad, y).sum(self.axis, keepdims=True), y)]


@op_dataclass
class LogSoftmax(FloatLayer):
    """The logarithm of the softmax, accurate where that underflows."""

    op_name = "log_softmax"

    axis: int = i_arg(0, default=-1)

    def decompose(self, x: SDVariable) -> SDVariable:
        shifted = _below_maximum(x, self.axis)
        # The largest power is exactly 1. Leaving it out of the sum keeps the digits of the others.
        is_top = shifted.eq(0)
        ties = is_top.cast_to(x.dtype).sum(self.axis, keepdims=True) - 1
        others = where(is_top, 0, exp(shifted)).sum(self.axis, keepdims=True)
        return shifted - Log1p()(others + ties)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad - times(grad.sum(self.axis, keepdims=True), exp(node.outputs[0]))]


def _below_maximum(x: SDVariable, axis: int) -> SDVariable:
    """Softmax ignores a shift, and this one keeps the exponentials from overflowing."""
    return x - stop_gradient(x.max(axis, keepdims=True))
