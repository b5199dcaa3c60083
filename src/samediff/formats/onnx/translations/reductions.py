"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Callable

from samediff.core.dtypes import FLOAT64, is_float, working_type
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.operands import integer, integers
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Axes, SDVariable
from samediff.ops.math.statistics import LogSumExp, Norm1, Norm2, SquaredNorm
from samediff.ops.primitives.reductions import AlongAxes, ArgMax, ArgMin, CumProd, CumSum
from samediff.ops.primitives.transcendental import log

Reduction = Callable[[SDVariable, Axes, bool], SDVariable]


def _in_floats(reduction: Reduction) -> Reduction:
    def widened(x: SDVariable, axes: Axes, keepdims: bool) -> SDVariable:
        wide = x.cast_to(working_type(x.dtype) if is_float(x.dtype) else FLOAT64)
        return reduction(wide, axes, keepdims).cast_to(x.dtype)

    return widened


def _by(op_class: type[AlongAxes]) -> Reduction:
    return lambda x, axes, keepdims: op_class().replace(axes=axes, keepdims=keepdims)(x)


REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": SDVariable.sum,
    "ReduceMean": SDVariable.mean,
    "ReduceProd": SDVariable.prod,
    "ReduceMax": SDVariable.max,
    "ReduceMin": SDVariable.min,
    "ReduceSumSquare": _by(SquaredNorm),
    "ReduceL1": _by(Norm1),
    "ReduceL2": _in_floats(_by(Norm2)),
    "ReduceLogSum": _in_floats(lambda x, axes, keepdims: log(x.sum(axes, keepdims))),
    "ReduceLogSumExp": _in_floats(_by(LogSumExp)),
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


@translation("CumProd")
def cumprod(x: SDVariable, axis: SDVariable, *, exclusive: int = 0, reverse: int = 0) -> SDVariable:
    return CumProd(bool(exclusive), bool(reverse), integer(axis))(x)


@translation("CumSum")
def cumsum(x: SDVariable, axis: SDVariable, *, exclusive: int = 0, reverse: int = 0) -> SDVariable:
    return CumSum(bool(exclusive), bool(reverse), integer(axis))(x)
