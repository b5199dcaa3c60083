"""The functions that exporters spell out, and how each is recognised."""

from __future__ import annotations

import functools
import math
from typing import Any

from samediff.core.dtypes import is_float
from samediff.graph.idioms import Idiom, idiom_ending_in, seen_as
from samediff.graph.variable import Node, SDVariable
from samediff.ops.math.functions import ClipByValue, IsInf, Square, SquaredDifference
from samediff.ops.math.statistics import LogSumExp, Moments, Norm1, SquaredNorm, Variance
from samediff.ops.math.trigonometry import Atan, Cosh
from samediff.ops.nn.activations import LogSigmoid, LogSoftmax, Relu, Sigmoid, Softmax, Softplus
from samediff.ops.primitives.arithmetic import Abs, Add, Divide, Maximum, Multiply, Power, Subtract
from samediff.ops.primitives.logic import Cast, where
from samediff.ops.primitives.reductions import ReduceMean, ReduceSum
from samediff.ops.primitives.shapes import (
    ExpandDims,
    Identity,
    Permute,
    Reshape,
    Squeeze,
    StopGradient,
)
from samediff.ops.primitives.transcendental import Atan2, Exp, Log, Log1p, Sqrt

# How many ops may lie between a root and the squares under it.
_DEEPEST_SQUARES = 10


def _maker(x: SDVariable, op_classes: Any) -> Node | None:
    """The node that gives `x`, if it is of these classes."""
    while (source := _converted_from(x)) is not None and source.dtype == x.dtype:
        x = source
    found = seen_as(x.producer, op_classes)
    return found if found and found.inputs[0].dtype == x.dtype else None


def _converted_from(x: SDVariable) -> SDVariable | None:
    node = seen_as(x.producer, Identity | Cast)
    return node.inputs[0] if node and not isinstance(node.op, StopGradient) else None


def _number(x: SDVariable) -> float:
    """The one number that `x` is known to hold, or else NaN."""
    known = getattr(x.type, "constant", None)
    if known is None or not known.size or (known != known.flat[0]).any():
        return math.nan
    return float(known.flat[0])


def _is_one_beside(one: SDVariable, other: SDVariable) -> bool:
    """Whether it is 1, and adds no axes or sizes to `other` by broadcasting."""
    if _number(one) != 1:
        return False
    return one.shape in ((), other.shape) or (one.shape == (1,) and bool(other.shape))


@idiom_ending_in(Log)
def _logarithm(node: Node) -> Idiom | None:
    """That of a function whose exponentials leave the range of floats long before it does."""
    classes = Sigmoid | Softmax | Cosh | Subtract | Add | ReduceSum
    match _maker(node.inputs[0], classes):
        case Node(op=Sigmoid(), inputs=[x]):
            return Idiom(LogSigmoid(), [x])
        case Node(op=Softmax(axis=axis), inputs=[x]):
            return Idiom(LogSoftmax(axis), [x])
        case Node(op=Cosh(), inputs=[x]):
            return Idiom(lambda x: _log_add_exp(x, -x) - math.log(2), [x])
        case Node(op=Subtract(), inputs=[one, p]) if _is_one_beside(one, p):
            if sigmoid := _maker(p, Sigmoid):
                return Idiom(lambda x: LogSigmoid()(-x), sigmoid.inputs)
        case Node(op=ReduceSum(axes=axes, keepdims=keepdims), inputs=[terms]):
            if power := _maker(terms, Exp):
                return Idiom(LogSumExp(axes, keepdims), power.inputs)
        case Node(op=Add(), inputs=[a, b]):
            return _logarithm_of_sum(a, b) or _logarithm_of_sum(b, a)
    return None


def _logarithm_of_sum(a: SDVariable, b: SDVariable) -> Idiom | None:
    if (first := _exponential(a)) is None:
        return None
    x, rate = first
    if _is_one_beside(b, a):
        return Idiom(lambda x: Softplus()(rate * x), [x])
    if (second := _exponential(b)) is None:
        return None
    y, other_rate = second
    return Idiom(lambda x, y: _log_add_exp(rate * x, other_rate * y), [x, y])


def _exponential(y: SDVariable) -> tuple[SDVariable, float] | None:
    """The x and the rate for which y = exp(rate * x)."""
    match _maker(y, Exp | Power):
        case Node(op=Exp(), inputs=[x]):
            return x, 1
        case Node(op=Power(), inputs=[base, x]) if 1 < _number(base) < math.inf:
            if base.shape == () and x.dtype == y.dtype:
                return x, math.log(_number(base))
    return None


def _log_add_exp(a: SDVariable, b: SDVariable) -> SDVariable:
    high, low = where(a > b, a, b), where(a > b, b, a)
    return high + Softplus()(where(a.eq(b) & IsInf()(a), 0, low - high))


@idiom_ending_in(Log1p)
def _softplus(node: Node) -> Idiom | None:
    power = _maker(node.inputs[0], Exp)
    return None if power is None else Idiom(Softplus(), power.inputs)


@idiom_ending_in(Atan)
def _angle(node: Node) -> Idiom | None:
    """An atan2, up to the half turns added afterwards. It has a gradient on the axes too."""
    match _maker(node.inputs[0], Divide):
        case Node(inputs=[a, b]):
            return Idiom(Atan2(), [a, b], mends_value=False)
    return None


@idiom_ending_in(Sqrt, Power)
def _norm(node: Node) -> Idiom | None:
    """A norm, a distance or a standard deviation, whose gradient at 0 is 0 and not 0 * infinity."""
    total, *exponent = node.inputs
    is_root = isinstance(node.op, Sqrt) or any(0 < _number(p) < 1 for p in exponent)
    if not is_root or not is_float(total.dtype) or not _is_flat_at_zero(total, _DEEPEST_SQUARES):
        return None

    def norm(total: SDVariable, *exponent: SDVariable) -> SDVariable:
        powers = (p.cast_to(total.dtype) for p in exponent)
        return where(total.eq(0), 0, node.op(where(total.eq(0), 1, total), *powers))

    return Idiom(norm, node.inputs, mends_value=False)


_FLAT = Square | SquaredDifference | SquaredNorm | Variance | Abs | Norm1 | Relu
_PASSING = ReduceSum | ReduceMean | Divide | Reshape | Permute | ExpandDims | Squeeze


def _is_flat_at_zero(x: SDVariable, depth: int) -> bool:
    """Whether `x` is made of squares or magnitudes, so that 0 is the bottom of a valley."""
    is_flat = functools.partial(_is_flat_at_zero, depth=depth - 1)
    if x.producer is None or not depth:
        return False
    if isinstance(x.producer.op, Moments):
        return x is x.producer.outputs[1]
    if (source := _converted_from(x)) is not None:
        return is_flat(source)
    match _maker(x, _FLAT | _PASSING | Add | Multiply | Power | Maximum | ClipByValue):
        case Node(op=op) if isinstance(op, _FLAT):
            return True
        case Node(op=op, inputs=[source, *_]) if isinstance(op, _PASSING):
            return is_flat(source)
        case Node(op=Add(), inputs=[a, b]):
            return all(_number(term) == 0 or is_flat(term) for term in (b, a))
        case Node(op=Multiply(), inputs=[a, b]):
            return a is b or is_flat(a) or is_flat(b)
        case Node(op=Power(), inputs=[base, exponent]) if _number(exponent) > 0:
            return _number(exponent) % 2 == 0 or is_flat(base)
        case Node(op=Maximum() | ClipByValue(), inputs=[a, b, *_]):
            # The floor under squares that were multiplied out, as in a large `cdist`.
            return 0 in (_number(a), _number(b))
    return False
