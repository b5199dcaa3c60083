"""Elementwise ops: custom ones by name, and the legacy families by number."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from samediff.core.dtypes import BOOL, is_float
from samediff.core.errors import FileError, UnsupportedError
from samediff.formats.nd4j.arrays import data_type
from samediff.formats.nd4j.schema import OpType
from samediff.formats.nd4j.table import CUSTOM, LEGACY, OpContext, Translation, plain, translates
from samediff.formats.operands import by_rows, quotient
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import Assert
from samediff.ops.math import functions, trigonometry
from samediff.ops.nn import activations
from samediff.ops.primitives import arithmetic, logic, transcendental
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import StopGradient, shape_of
from samediff.ops.tensors.creation import OnesLike

Binary: TypeAlias = Callable[[SDVariable, SDVariable], SDVariable]


def promoted(*inputs: SDVariable) -> list[SDVariable]:
    """ND4J lets types mix: a float beats an integer, and a wider type a narrower one."""
    dtype = max((x.dtype for x in inputs), key=lambda d: (is_float(d), d != BOOL, d.itemsize))
    return [x.cast_to(dtype) for x in inputs]


def _unary(function: Callable[[SDVariable], SDVariable]) -> Translation:
    return lambda context, x: function(x)


def _pairwise(function: Binary) -> Translation:
    return lambda context, a, b: function(*promoted(a, b))


def _scalar(context: OpContext) -> Any:
    if context.node.scalar is None or context.node.scalar.size != 1:
        raise FileError("it lacks its scalar operand.")
    context.all_of("t_args")  # some ops repeat the scalar there
    return context.node.scalar.reshape(())


def _with_scalar(function: Binary) -> Translation:
    return lambda context, x: function(x, context.graph.literal(_scalar(context).astype(x.dtype)))


def _reversed(function: Binary) -> Binary:
    return lambda a, b: function(b, a)


def _logical(function: Binary) -> Binary:
    return lambda a, b: function(a.cast_to(BOOL), b.cast_to(BOOL))


def _divide_or_zero(a: SDVariable, b: SDVariable) -> SDVariable:
    return where(b.eq(0), 0, quotient(a, where(b.eq(0), 1, b)))


def _mod(a: SDVariable, b: SDVariable) -> SDVariable:
    return a % b if is_float(a.dtype) else arithmetic.TruncateMod()(a, b)


def _round(x: SDVariable) -> SDVariable:
    """Halves go away from zero, as in C."""
    nearest = arithmetic.Round()(x)
    if not is_float(x.dtype):
        return nearest
    return where(abs(x - nearest).eq(0.5), x + arithmetic.Sign()(x) / 2, nearest)


def _precise_gelu(x: SDVariable) -> SDVariable:
    # ND4J cubes the coefficient along with x. Its weights were trained that way, so we do too.
    inner = math.sqrt(2 / math.pi) * (x + 0.044715**3 * x * x * x)
    return x / 2 * (1 + transcendental.tanh(inner))


def _floored(
    context: OpContext, x: SDVariable, at_zero: Callable[[SDVariable], SDVariable]
) -> SDVariable:
    if (cutoff := float(_scalar(context))) != 0:
        raise UnsupportedError(f"its cutoff is {cutoff}. ND4J's releases differ unless it is 0.")
    return at_zero(x)


# For each function: its names as a custom op, then its numbers as a scalar and as a pairwise op.
_ARITHMETIC: list[tuple[Binary, str, int | None, int | None]] = [
    (arithmetic.Add(), "add", 0, 0),
    (arithmetic.Subtract(), "subtract", 1, 6),
    (arithmetic.Multiply(), "multiply", 2, 3),
    (quotient, "divide realdiv", 3, 2),
    (_reversed(quotient), "reversedivide", 4, 11),
    (_reversed(arithmetic.Subtract()), "reversesubtract", 5, 5),
    (maximum, "maximum", 6, 7),
    (minimum, "minimum", 13, 8),
    (lambda a, b: b.broadcast_to(shape_of(a)), "assign", 14, 1),
    (_mod, "mod", 15, 23),
    (_reversed(_mod), "reversemod", 16, 21),
    (arithmetic.TruncateMod(), "", 18, 15),
    (arithmetic.TruncateDivide(), "truncatediv", 19, 17),
    (arithmetic.FloorDivide(), "floordiv", 20, 18),
    (arithmetic.FloorMod(), "floormod", 21, 19),
    (functions.SquaredDifference(), "squaredsubtract", 22, 20),
    (arithmetic.Power(), "Pow pow", 31, 4),
    (_divide_or_zero, "divide_no_nan", 46, 38),
    (transcendental.Atan2(), "tf_atan2", None, None),
    (logic.And(), "bitwise_and", None, None),
    (logic.Or(), "bitwise_or", None, None),
    (logic.Xor(), "bitwise_xor", None, None),
    (logic.ShiftLeft(), "shift_bits", None, None),
    (logic.ShiftRight(), "rshift_bits", None, None),
]
# Likewise, with one number for both families.
_PREDICATES: list[tuple[Binary, str, int]] = [
    (logic.Equal(), "equals", 0),
    (_reversed(logic.Less()), "greater", 1),
    (logic.Less(), "less", 2),
    (_reversed(logic.LessEqual()), "greater_equal", 4),
    (logic.NotEqual(), "not_equals", 6),
    (_logical(logic.And()), "boolean_and", 7),
    (_logical(logic.Or()), "boolean_or", 8),
    (_logical(logic.Xor()), "boolean_xor", 9),
    (logic.LessEqual(), "less_equal", 11),
]
_TRANSFORMS: dict[OpType, dict[int, Callable[[SDVariable], SDVariable]]] = {
    OpType.TRANSFORM_FLOAT: {1: transcendental.Sqrt(), 3: functions.Rsqrt()},
    OpType.TRANSFORM_SAME: {
        0: arithmetic.Abs(),
        1: arithmetic.Sign(),
        2: OnesLike(),
        3: arithmetic.Negate(),
        4: _round,
        5: lambda x: x * (1 - x),
        6: functions.Cube(),
        7: lambda x: 1 - x,
        11: functions.Reciprocal(),
        12: functions.Square(),
        15: lambda x: x,
        17: arithmetic.Ceil(),
        18: arithmetic.Floor(),
    },
    OpType.TRANSFORM_BOOL: {
        1: functions.IsInf(),
        2: functions.IsNan(),
        3: functions.IsFinite(),
        4: lambda x: ~functions.IsFinite()(x),
        7: lambda x: ~x.cast_to(BOOL),
    },
    OpType.TRANSFORM_STRICT: {
        22: transcendental.Cos(),
        23: transcendental.Exp(),
        24: transcendental.Log(),
        26: activations.Sigmoid(),
        27: transcendental.Sin(),
        28: activations.Softplus(),
        29: transcendental.Tanh(),
        30: trigonometry.Acos(),
        31: trigonometry.Asin(),
        32: trigonometry.Atan(),
        33: activations.HardTanh(),
        34: activations.Softsign(),
        36: activations.HardSigmoid(),
        37: functions.RationalTanh(),
        38: functions.RectifiedTanh(),
        39: trigonometry.Sinh(),
        40: trigonometry.Cosh(),
        41: trigonometry.Tan(),
        42: activations.Selu(),
        43: activations.Swish(),
        44: transcendental.Log1p(),
        45: transcendental.Erf(),
        46: trigonometry.Acosh(),
        47: trigonometry.Asinh(),
        48: arithmetic.Round(),
        49: activations.LogSigmoid(),
        50: transcendental.Erfc(),
        51: transcendental.Expm1(),
        52: trigonometry.Atanh(),
        53: activations.Swish(1.702),  # what ND4J calls GELU
        55: _precise_gelu,
        57: activations.Mish(),
    },
}
_SCALAR_PARAMETERS: dict[int, Translation] = {
    7: lambda context, x: activations.Elu(float(_scalar(context)))(x),
    35: lambda context, x: activations.LeakyRelu(float(_scalar(context)))(x),
    38: lambda context, x: transcendental.Log()(x) / float(np.log(_scalar(context))),
    39: lambda context, x: _floored(context, x, activations.Relu()),
    40: lambda context, x: _floored(context, x, activations.Relu6()),
    41: lambda context, x: functions.Heaviside(float(_scalar(context)))(x),
}

for function, names, scalar_number, pairwise_number in _ARITHMETIC:
    translates(*names.split())(_pairwise(function))
    if scalar_number is not None and pairwise_number is not None:
        LEGACY[OpType.SCALAR, scalar_number] = _with_scalar(function)
        LEGACY[OpType.PAIRWISE, pairwise_number] = _pairwise(function)
for function, name, number in _PREDICATES:
    CUSTOM[name] = LEGACY[OpType.PAIRWISE_BOOL, number] = _pairwise(function)
    LEGACY[OpType.SCALAR_BOOL, number] = _with_scalar(function)
for family, transforms in _TRANSFORMS.items():
    LEGACY.update({(family, number): _unary(unary) for number, unary in transforms.items()})
LEGACY.update({(OpType.SCALAR, number): found for number, found in _SCALAR_PARAMETERS.items()})

CUSTOM.update(
    boolean_not=LEGACY[OpType.TRANSFORM_BOOL, 7],
    clipbyvalue=lambda context, x: functions.ClipByValue()(x, context.t(0), context.t(1)),
    crelu=plain(activations.CRelu()),
    elu=lambda context, x: activations.Elu(context.t(0, 1.0))(x),
    identity_n=lambda context, *inputs: inputs,
    lrelu=lambda context, x: activations.LeakyRelu(context.t(0, 0.01))(x),
    mergeadd=lambda context, first, *rest: sum(rest, first),
    mergeavg=lambda context, first, *rest: sum(rest, first) / (1 + len(rest)),
    mergemax=lambda context, first, *rest: functools.reduce(maximum, rest, first),
    noop=lambda context, *inputs: context.graph.literal(True),
    prelu=lambda context, x, slope: activations.PRelu(context.ints())(x, slope),
    stop_gradient=plain(StopGradient()),
    thresholdedrelu=lambda context, x: activations.ThresholdedRelu(context.t(0, 0.0))(x),
    toggle_bits=plain(logic.Not()),
)


@translates("cast")
def cast(context: OpContext, x: SDVariable) -> SDVariable:
    return x.cast_to(data_type(context.i(0)) if context.node.i_args else context.dtype)


@translates("select", "Where", "where_np")
def select(context: OpContext, condition: SDVariable, a: SDVariable, b: SDVariable) -> SDVariable:
    return where(by_rows(condition, a).cast_to(BOOL), *promoted(a, b))


@translates("Assert")
def assertion(context: OpContext, condition: SDVariable, *shown: SDVariable) -> SDVariable:
    return Assert()(condition.cast_to(BOOL), *shown)
