"""Activation functions."""

from __future__ import annotations

import math
from dataclasses import dataclass

from samediff.core.dtypes import working_type
from samediff.graph.arguments import b_arg, i_arg
from samediff.graph.composite import CompositeOp
from samediff.graph.op import Gradients
from samediff.graph.variable import Node, SDVariable
from samediff.ops.arithmetic import maximum
from samediff.ops.logic import where
from samediff.ops.shapes import stop_gradient
from samediff.ops.transcendental import erf, exp, log, tanh


@dataclass(frozen=True)
class Relu(CompositeOp):
    """max(x, 0), with a zero gradient at 0."""

    op_name = "relu"

    def decompose(self, x: SDVariable) -> SDVariable:
        return maximum(x, 0)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        # Reading the output lets the input be forgotten, or never be stored at all.
        return [where(node.outputs[0] <= 0, 0, grad)]


@dataclass(frozen=True)
class Sigmoid(CompositeOp):
    """1 / (1 + exp(-x))."""

    op_name = "sigmoid"

    def decompose(self, x: SDVariable) -> SDVariable:
        wide = x.cast_to(working_type(self.require_float(x.dtype)))
        return (1 / (1 + exp(-wide))).cast_to(x.dtype)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (y,) = node.outputs
        return [grad * y * (1 - y)]


@dataclass(frozen=True)
class Gelu(CompositeOp):
    """x times the normal distribution function of x, or the usual tanh approximation of that."""

    op_name = "gelu"

    approximate: bool = b_arg(0, default=False)

    def decompose(self, x: SDVariable) -> SDVariable:
        if self.approximate:
            return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@dataclass(frozen=True)
class Softmax(CompositeOp):
    """exp(x), scaled to sum to 1 along `axis`."""

    op_name = "softmax"

    axis: int = i_arg(0, default=-1)

    def decompose(self, x: SDVariable) -> SDVariable:
        powers = exp(
            _below_maximum(x.cast_to(working_type(self.require_float(x.dtype))), self.axis)
        )
        return (powers * (1 / powers.sum(self.axis, keepdims=True))).cast_to(x.dtype)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (y,) = node.outputs
        return [y * (grad - (grad * y).sum(self.axis, keepdims=True))]


@dataclass(frozen=True)
class LogSoftmax(CompositeOp):
    """The logarithm of the softmax, accurate where that underflows."""

    op_name = "log_softmax"

    axis: int = i_arg(0, default=-1)

    def decompose(self, x: SDVariable) -> SDVariable:
        shifted = _below_maximum(x.cast_to(working_type(self.require_float(x.dtype))), self.axis)
        return (shifted - log(exp(shifted).sum(self.axis, keepdims=True))).cast_to(x.dtype)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad - exp(node.outputs[0]) * grad.sum(self.axis, keepdims=True)]


def _below_maximum(x: SDVariable, axis: int) -> SDVariable:
    """Softmax ignores a shift, and this one keeps the exponentials from overflowing."""
    return x - stop_gradient(x.max(axis, keepdims=True))
