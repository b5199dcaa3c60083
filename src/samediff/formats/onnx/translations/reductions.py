"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

from samediff.core.dtypes import FLOAT64, is_float, working_type
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.onnx.translations.operands import integers
from samediff.graph.op import DynamicCustomOp
from samediff.graph.variable import Axes, SDVariable
from samediff.ops.logic import where
from samediff.ops.reductions import ArgMax, ArgMin, CumSum
from samediff.ops.shapes import stop_gradient
from samediff.ops.transcendental import Sqrt, exp, log

Reduction = Callable[[SDVariable, Axes, bool], SDVariable]


def _in_floats(reduction: Reduction) -> Reduction:
    def widened(x: SDVariable, axes: Axes, keepdims: bool) -> SDVariable:
        wide = x.cast_to(working_type(x.dtype) if is_float(x.dtype) else FLOAT64)
        return reduction(wide, axes, keepdims).cast_to(x.dtype)

    return widened


def euclidean_norm(x: SDVariable, axes: Axes, keepdims: bool) -> SDVariable:
    """Its gradient at zero is zero."""
    squares = (x * x).sum(axes, keepdims)
    return where(squares.eq(0), 0, Sqrt()(where(squares.eq(0), 1, squares)))


def _log_sum_exp(x: SDVariable, axes: Axes, keepdims: bool) -> SDVariable:
    largest = stop_gradient(x.max(axes, True))
    shift = where(abs(largest) < math.inf, largest, 0)
    return log(exp(x - shift).sum(axes, keepdims)) + shift.sum(axes, keepdims)


REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": SDVariable.sum,
    "ReduceMean": SDVariable.mean,
    "ReduceProd": SDVariable.prod,
    "ReduceMax": SDVariable.max,
    "ReduceMin": SDVariable.min,
    "ReduceSumSquare": lambda x, axes, keepdims: (x * x).sum(axes, keepdims),
    "ReduceL1": lambda x, axes, keepdims: abs(x).sum(axes, keepdims),
    "ReduceL2": _in_floats(euclidean_norm),
    "ReduceLogSum": _in_floats(lambda x, axes, keepdims: log(x.sum(axes, keepdims))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


def _enter(op_type: str, reduction: Reduction) -> None:
    @translation(op_type)
    def reduce(
        x: SDVariable,
        axes: SDVariable | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> SDVariable:
        named = [] if axes is None or axes.shape == (0,) else integers(axes)
        return reduction(x, named if named or noop_with_empty_axes else None, bool(keepdims))


for _op_type, _reduction in REDUCTIONS.items():
    _enter(_op_type, _reduction)


@equivalent("ArgMax")
def argmax(*, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> DynamicCustomOp:
    return ArgMax(axis, bool(keepdims), bool(select_last_index))


@equivalent("ArgMin")
def argmin(*, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> DynamicCustomOp:
    return ArgMin(axis, bool(keepdims), bool(select_last_index))


@translation("CumSum")
def cumsum(x: SDVariable, axis: SDVariable, *, exclusive: int = 0, reverse: int = 0) -> SDVariable:
    return CumSum(bool(exclusive), bool(reverse), integers(axis)[0])(x)
