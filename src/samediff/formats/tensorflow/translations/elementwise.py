"""Arithmetic, comparisons, logic, casts and activations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from samediff.core.checks import broadcast_shapes
from samediff.core.dtypes import STRING, DataType, is_float
from samediff.core.errors import ShapeError, UnsupportedError
from samediff.formats.operands import by_rows, quotient
from samediff.formats.tensorflow.table import enter_binary, enter_unary, translation
from samediff.formats.tensorflow.translations.operands import PartialShape, with_gradient_of
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.math import functions, trigonometry
from samediff.ops.nn import activations
from samediff.ops.nn.losses import L2Loss
from samediff.ops.primitives import arithmetic, logic, transcendental
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.logic import Bitcast, where
from samediff.ops.primitives.shapes import Identity, zeros_like
from samediff.ops.tensors.creation import OnesLike, iota

_UNARY: dict[str, Callable[[SDVariable], SDVariable]] = {
    "Abs": arithmetic.Abs(),
    "Acos": trigonometry.Acos(),
    "Acosh": trigonometry.Acosh(),
    "Asin": trigonometry.Asin(),
    "Asinh": trigonometry.Asinh(),
    "Atan": trigonometry.Atan(),
    "Atanh": trigonometry.Atanh(),
    "Ceil": arithmetic.Ceil(),
    "Conj": Identity(),
    "Cos": transcendental.Cos(),
    "Cosh": trigonometry.Cosh(),
    "Elu": activations.Elu(),
    "Erf": transcendental.Erf(),
    "Erfc": transcendental.Erfc(),
    "Exp": transcendental.Exp(),
    "Expm1": transcendental.Expm1(),
    "Floor": arithmetic.Floor(),
    "Invert": logic.Not(),
    "IsFinite": functions.IsFinite(),
    "IsInf": functions.IsInf(),
    "IsNan": functions.IsNan(),
    "L2Loss": L2Loss(),
    "Log": transcendental.Log(),
    "Log1p": transcendental.Log1p(),
    "LogSoftmax": activations.LogSoftmax(),
    "LogicalNot": logic.Not(),
    "Neg": arithmetic.Negate(),
    "OnesLike": OnesLike(),
    "Relu": activations.Relu(),
    "Relu6": activations.Relu6(),
    "Rint": arithmetic.Round(),
    "Round": arithmetic.Round(),
    "Rsqrt": functions.Rsqrt(),
    "Selu": activations.Selu(),
    "Sigmoid": activations.Sigmoid(),
    "Sign": arithmetic.Sign(),
    "Sin": transcendental.Sin(),
    "Sinh": trigonometry.Sinh(),
    "Softmax": activations.Softmax(),
    "Softplus": activations.Softplus(),
    "Softsign": activations.Softsign(),
    "Sqrt": transcendental.Sqrt(),
    "Square": functions.Square(),
    "Tan": trigonometry.Tan(),
    "Tanh": transcendental.Tanh(),
    "ZerosLike": zeros_like,
}

_BINARY: dict[str, Callable[[SDVariable, SDVariable], SDVariable]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Atan2": transcendental.Atan2(),
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "SquaredDifference": functions.SquaredDifference(),
    "Sub": operator.sub,
}

_DIVIDING: dict[str, Callable[[SDVariable, SDVariable], SDVariable]] = {
    "Div": quotient,
    "FloorMod": operator.mod,
    "Mod": arithmetic.TruncateMod(),
    "RealDiv": quotient,
    "TruncateDiv": arithmetic.TruncateDivide(),
    "TruncateMod": arithmetic.TruncateMod(),
}


def _divisor(y: SDVariable) -> SDVariable:
    """An integer 0 is an error, as in TensorFlow. Sizes go unchecked, so that shapes infer."""
    known = y.tensor_type.known
    if is_float(y.dtype) or (known is not None and all(n not in (0, None) for n in known.flat)):
        return y
    return After()(y, Assert("an integer is divided by zero.")(y.neq(0)))


def _dividing(function: Callable[..., SDVariable], x: SDVariable, y: SDVariable) -> SDVariable:
    return function(x, _divisor(y))


enter_unary(_UNARY)
enter_binary(_BINARY)
enter_binary({name: functools.partial(_dividing, f) for name, f in _DIVIDING.items()})


@translation("AddN", "AccumulateNV2")
def total(first: SDVariable, *others: SDVariable, shape: PartialShape = None) -> SDVariable:
    return functools.reduce(operator.add, others, first)


@translation("Reciprocal", "Inv")
def reciprocal(x: SDVariable) -> SDVariable:
    return quotient(x.graph.literal(1, x.dtype), x)


@translation("FloorDiv")
def floor_divide(x: SDVariable, y: SDVariable) -> SDVariable:
    """A float quotient is rounded before its floor is taken: 1 // 0.1 is 10, and in NumPy 9."""
    return arithmetic.Floor()(x / y) if is_float(x.dtype) else x // _divisor(y)


# Where operands tie, TensorFlow gives the first the whole gradient, as clipping does.


@translation("Maximum")
def larger(x: SDVariable, y: SDVariable) -> SDVariable:
    """A clip, since at a tie TensorFlow gives all of the gradient to the first operand."""
    return functions.ClipByValue()(x, y) if is_float(x.dtype) else maximum(x, y)


@translation("Minimum")
def smaller(x: SDVariable, y: SDVariable) -> SDVariable:
    return functions.ClipByValue()(x, None, y) if is_float(x.dtype) else minimum(x, y)


# In each of these, the operand that does not count is replaced first, to keep NaN from gradients.


@translation("DivNoNan")
def divide_no_nan(x: SDVariable, y: SDVariable) -> SDVariable:
    return where(y.eq(0), 0, x / where(y.eq(0), 1, y))


@translation("MulNoNan")
def multiply_no_nan(x: SDVariable, y: SDVariable) -> SDVariable:
    return where(y.eq(0) & ~functions.IsFinite()(x), 0, x) * y


@translation("Xdivy")
def x_over_y(x: SDVariable, y: SDVariable) -> SDVariable:
    return where(x.eq(0), 0, x / where(x.eq(0), 1, y))


@translation("Xlogy")
def x_log_y(x: SDVariable, y: SDVariable) -> SDVariable:
    return x * transcendental.log(where(x.eq(0) & ~((y > 0) & (y < np.inf)), 1, y))


@translation("Xlog1py")
def x_log1p_y(x: SDVariable, y: SDVariable) -> SDVariable:
    return x * transcendental.Log1p()(where(x.eq(0) & ~((y > -1) & (y < np.inf)), 0, y))


@translation("ClipByValue")
def clip(x: SDVariable, low: SDVariable, high: SDVariable) -> SDVariable:
    """Of bounds that cross, the lower wins."""
    return functions.ClipByValue()(x, low, larger(high, low))


@translation("LeakyRelu")
def leaky_relu(x: SDVariable, *, alpha: float = 0.2) -> SDVariable:
    return activations.LeakyRelu(alpha)(x)


@translation("Equal", outputs="z:bool")
def equal(x: SDVariable, y: SDVariable, *, incompatible_shape_error: bool = True) -> SDVariable:
    if not incompatible_shape_error and not _broadcast(x, y):
        return x.graph.literal(False)
    return x.eq(y)


@translation("NotEqual", outputs="z:bool")
def not_equal(x: SDVariable, y: SDVariable, *, incompatible_shape_error: bool = True) -> SDVariable:
    if not incompatible_shape_error and not _broadcast(x, y):
        return x.graph.literal(True)
    return x.neq(y)


def _broadcast(x: SDVariable, y: SDVariable) -> bool:
    """False if the shapes are known not to. A mismatch that only a run shows is still an error."""
    try:
        broadcast_shapes(x.shape or (), y.shape or ())
    except ShapeError:
        return False
    return True


@translation("ApproximateEqual")
def approximately_equal(x: SDVariable, y: SDVariable, *, tolerance: float = 1e-5) -> SDVariable:
    return abs(x - y) <= tolerance


@translation("Select", outputs="output:x")
def select(condition: SDVariable, x: SDVariable, y: SDVariable) -> SDVariable:
    return where(by_rows(condition, x), x, y)


@translation("SelectV2")
def select_broadcasting(condition: SDVariable, x: SDVariable, y: SDVariable) -> SDVariable:
    return where(condition, x, y)


@translation("LeftShift")
def shift_left(x: SDVariable, count: SDVariable) -> SDVariable:
    return x << _within_width(count)


@translation("RightShift")
def shift_right(x: SDVariable, count: SDVariable) -> SDVariable:
    return x >> _within_width(count)


def _within_width(count: SDVariable) -> SDVariable:
    return minimum(maximum(count, 0), 8 * count.dtype.itemsize - 1)


@translation("PopulationCount")
def count_bits(x: SDVariable) -> SDVariable:
    places = iota(8 * x.dtype.itemsize, x).cast_to(x.dtype)
    return ((x.expand_dims(-1) >> places) & 1).sum(-1).cast_to(np.uint8)


@translation("Cast")
def cast(x: SDVariable, *, DstT: DataType, Truncate: bool = False) -> SDVariable:
    if Truncate and is_float(x.dtype) and is_float(DstT) and DstT.itemsize < x.dtype.itemsize:
        dropped = _fraction_bits(x.dtype) - _fraction_bits(DstT)
        truncated = Bitcast(x.dtype)(_as_unsigned(x) >> dropped << dropped)
        x = where(functions.IsFinite()(x), with_gradient_of(truncated, x), x)
    return x.cast_to(DstT)


def _fraction_bits(dtype: DataType) -> int:
    return 7 if dtype.name == "bfloat16" else int(np.finfo(dtype).nmant)


def _as_unsigned(x: SDVariable) -> SDVariable:
    return x if x.dtype.kind == "u" else Bitcast(np.dtype(f"u{x.dtype.itemsize}"))(x)


@translation("Bitcast")
def bitcast(x: SDVariable, *, type: DataType) -> SDVariable:
    """A wide element is a last axis of narrow ones, the least significant first."""
    if STRING in (x.dtype, type):
        raise UnsupportedError("strings have no bits to reinterpret.")
    source, target = x.dtype.itemsize, type.itemsize
    if source != target:
        narrow, wide = sorted([source, target])
        shifts = np.arange(0, 8 * wide, 8 * narrow).astype(f"u{wide}")
        bits = _as_unsigned(x).cast_to(shifts.dtype)
        if source > target:
            x = (bits.expand_dims(-1) >> shifts).cast_to(f"u{target}")
        elif x.shape is not None and x.shape[-1:] in [(), (1,)]:
            raise ShapeError(f"the last axis must have size {len(shifts)} to make a {type}.")
        else:
            x = (bits << shifts).sum(-1)
    return x if x.dtype == type else Bitcast(type)(x)
