"""Arithmetic, comparison and logic."""

from __future__ import annotations

import functools
import math

import numpy as np

from samediff.core.dtypes import FLOAT64, is_float, working_type
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.operands import chosen, quotient
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.registry import op_named
from samediff.graph.variable import SDVariable
from samediff.ops.math.functions import ClipByValue, IsNan
from samediff.ops.primitives.arithmetic import FloorMod, Power, TruncateMod, maximum, minimum
from samediff.ops.primitives.logic import ShiftLeft, ShiftRight

# The ops that have no attributes, and one of ours with the same meaning.
SAME = {
    "Abs": "abs",
    "Acos": "acos",
    "Acosh": "acosh",
    "Add": "add",
    "And": "and",
    "Asin": "asin",
    "Asinh": "asinh",
    "Atan": "atan",
    "Atanh": "atanh",
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Equal": "equals",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Identity": "identity",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "MatMul": "matmul",
    "Mul": "multiply",
    "Neg": "neg",
    "Not": "not",
    "Or": "or",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tan": "tan",
    "Tanh": "tanh",
    "Where": "where",
    "Xor": "xor",
}


def _enter(op_type: str, name: str) -> None:
    equivalent(op_type)(lambda: op_named(name))


for _op_type, _name in SAME.items():
    _enter(_op_type, _name)


translation("Div")(quotient)


@equivalent("Mod")
def modulo(*, fmod: int = 0) -> DynamicCustomOp:
    return TruncateMod() if fmod else FloorMod()


@translation("Pow")
def power(x: SDVariable, exponent: SDVariable) -> SDVariable:
    """The exponent has a type of its own, and must not be rounded to that of `x`."""
    for operand in (x, exponent):
        Power().require_numeric(operand.dtype)
    known = exponent.tensor_type.constant
    with np.errstate(all="ignore"):
        fits = known is not None and (known.astype(x.dtype).astype(known.dtype) == known).all()
    if is_float(x.dtype):
        is_exact = fits or exponent.dtype == x.dtype
    else:
        is_exact = not is_float(exponent.dtype)
    wide = x.dtype if is_exact else FLOAT64
    return (x.cast_to(wide) ** exponent.cast_to(wide)).cast_to(x.dtype)


@translation("Sum")
def total(first: SDVariable, *others: SDVariable) -> SDVariable:
    return functools.reduce(SDVariable.add, others, first)


@translation("Mean")
def mean(first: SDVariable, *others: SDVariable) -> SDVariable:
    wide = [x.cast_to(working_type(x.dtype)) for x in (first, *others)]
    return (total(*wide) / len(wide)).cast_to(first.dtype)


@translation("Max")
def largest(first: SDVariable, *others: SDVariable) -> SDVariable:
    return functools.reduce(maximum, others, first)


@translation("Min")
def smallest(first: SDVariable, *others: SDVariable) -> SDVariable:
    return functools.reduce(minimum, others, first)


@translation("Clip")
def clip(x: SDVariable, min: SDVariable | None = None, max: SDVariable | None = None) -> SDVariable:
    low, high = (None if v is None else v.cast_to(x.dtype).reshape(()) for v in (min, max))
    return ClipByValue()(x, low, high)


@translation("Greater")
def greater(a: SDVariable, b: SDVariable) -> SDVariable:
    return a > b


@translation("GreaterOrEqual")
def greater_or_equal(a: SDVariable, b: SDVariable) -> SDVariable:
    return a >= b


equivalent("IsNaN")(lambda: IsNan())


@translation("IsInf")
def is_infinite(x: SDVariable, *, detect_negative: int = 1, detect_positive: int = 1) -> SDVariable:
    wide = x.cast_to(working_type(x.dtype))
    return (wide.eq(-math.inf) & bool(detect_negative)) | (
        wide.eq(math.inf) & bool(detect_positive)
    )


@equivalent("BitShift")
def bit_shift(*, direction: str) -> DynamicCustomOp:
    return chosen("direction", direction, {"LEFT": ShiftLeft(), "RIGHT": ShiftRight()})
