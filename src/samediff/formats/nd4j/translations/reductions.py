"""Reductions, of one tensor and of two."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from samediff.core.dtypes import FLOAT32, is_float
from samediff.core.errors import FileError, UnsupportedError
from samediff.formats.nd4j.schema import OpType
from samediff.formats.nd4j.table import CUSTOM, LEGACY, OpContext, Translation, plain, translates
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.math import statistics
from samediff.ops.primitives import reductions
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.reductions import ReduceMax, ReduceMean, ReduceMin, ReduceSum

Axes: TypeAlias = tuple[int, ...] | None
# Takes the axes and `keepdims`, as the classes of reductions do, and then the tensors.
Reducer: TypeAlias = Callable[[Axes, bool], Callable[..., SDVariable]]


def _floats(context: OpContext, x: SDVariable) -> SDVariable:
    return (
        x if is_float(x.dtype) else x.cast_to(context.dtype if is_float(context.dtype) else FLOAT32)
    )


def _keepdims(context: OpContext) -> bool:
    context.b(1, False)  # in a legacy op: that a scalar has rank 0, as it has in every file we read
    return bool(context.b(0, False) or context.node.properties.get("keepDims"))


def _legacy(reducer: Reducer, to_floats: bool = False) -> Translation:
    def translation(
        context: OpContext, x: SDVariable, axes: SDVariable | None = None
    ) -> SDVariable:
        return reducer(context.axes(axes), _keepdims(context))(
            _floats(context, x) if to_floats else x
        )

    return translation


def _custom(reducer: Reducer) -> Translation:
    def translation(
        context: OpContext, x: SDVariable, axes: SDVariable | None = None
    ) -> SDVariable:
        return reducer(context.axes(axes), bool(context.b(0, context.t(0, 0))))(x)

    return translation


def _paired(reducer: Reducer) -> Translation:
    def translation(
        context: OpContext, a: SDVariable, b: SDVariable, axes: SDVariable | None = None
    ) -> SDVariable:
        if context.node.properties.get("isComplex"):
            raise UnsupportedError("distances between all pairs are not supported.")
        context.all_of("t_args")  # room for the kernel's own sums
        return reducer(context.axes(axes), _keepdims(context))(
            _floats(context, a), _floats(context, b)
        )

    return translation


def _of(inner: Callable[..., SDVariable], reducer: Reducer) -> Reducer:
    """Reduces what `inner` makes of the tensors."""
    return lambda axes, keepdims: lambda *inputs: reducer(axes, keepdims)(inner(*inputs))


def _index(op_class: Callable[[int | None, bool], DynamicCustomOp]) -> Reducer:
    def reducer(axes: Axes, keepdims: bool) -> DynamicCustomOp:
        if axes is not None and len(axes) != 1:
            raise UnsupportedError(f"it searches along one axis or all, not along {list(axes)}.")
        return op_class(None if axes is None else axes[0], keepdims)

    return reducer


def _cosine_similarity(axes: Axes, keepdims: bool) -> Callable[..., SDVariable]:
    norm = statistics.Norm2(axes, keepdims)
    return lambda a, b: (a * b).sum(axes, keepdims) / (norm(a) * norm(b))


def _cosine_distance(axes: Axes, keepdims: bool) -> Callable[..., SDVariable]:
    return lambda a, b: 1 - _cosine_similarity(axes, keepdims)(a, b)


def _jaccard_distance(axes: Axes, keepdims: bool) -> Callable[..., SDVariable]:
    total = ReduceSum(axes, keepdims)
    return lambda a, b: 1 - total(minimum(a, b)) / total(maximum(a, b))


# For each family, the reducers in the order of their numbers.
_FAMILIES: dict[OpType, list[Reducer | None]] = {
    OpType.REDUCE_FLOAT: [
        ReduceMean,
        _of(abs, ReduceMean),
        statistics.Norm1,
        statistics.Norm2,
        statistics.NormMax,
        None,
        None,
        statistics.SquaredNorm,
        statistics.Entropy,
        statistics.LogEntropy,
    ],
    OpType.REDUCE_SAME: [
        ReduceSum,
        ReduceMax,
        ReduceMin,
        reductions.ReduceProd,
        _of(abs, ReduceSum),
        _of(abs, ReduceMax),
        _of(abs, ReduceMin),
    ],
    OpType.REDUCE_LONG: [statistics.CountNonZero, _of(lambda x: x.eq(0), statistics.CountNonZero)],
    OpType.REDUCE_BOOL: [statistics.ReduceAny, statistics.ReduceAll],
    OpType.INDEX_REDUCE: [
        _index(reductions.ArgMax),
        _index(reductions.ArgMin),
        _of(abs, _index(reductions.ArgMax)),
        _of(abs, _index(reductions.ArgMin)),
    ],
    OpType.REDUCE_3: [
        _of(SDVariable.sub, statistics.Norm1),
        _of(SDVariable.sub, statistics.Norm2),
        _cosine_similarity,
        _of(SDVariable.mul, ReduceSum),
        None,
        _cosine_distance,
        _jaccard_distance,
    ],
}
_CUSTOM: dict[str, Reducer] = {
    "argmax": _index(reductions.ArgMax),
    "argmin": _index(reductions.ArgMin),
    "moments": statistics.Moments,
    "reduce_logsumexp": statistics.LogSumExp,
    "reduce_max": ReduceMax,
    "reduce_mean": ReduceMean,
    "reduce_min": ReduceMin,
    "reduce_norm1": statistics.Norm1,
    "reduce_norm2": statistics.Norm2,
    "reduce_norm_max": statistics.NormMax,
    "reduce_prod": reductions.ReduceProd,
    "reduce_sqnorm": statistics.SquaredNorm,
    "reduce_sum": ReduceSum,
}


def _spread(op_class: Callable[[Axes, bool, int], DynamicCustomOp]) -> Translation:
    def translation(
        context: OpContext, x: SDVariable, axes: SDVariable | None = None
    ) -> SDVariable:
        if context.node.op_type is OpType.CUSTOM:
            keepdims, corrected = context.b(0, context.t(0, 0)), context.b(1, context.t(1, 0))
        elif (corrected := context.node.properties.get("biasCorrected")) is None:
            raise FileError("it does not say whether its bias is corrected.")
        else:
            keepdims = _keepdims(context)
        return op_class(context.axes(axes), bool(keepdims), int(bool(corrected)))(
            _floats(context, x)
        )

    return translation


def _cumulative(op_class: Callable[[bool, bool, int], DynamicCustomOp]) -> Translation:
    def translation(
        context: OpContext, x: SDVariable, axis: SDVariable | None = None
    ) -> SDVariable:
        axes = context.given(axis, 2)
        if len(axes) != 1:
            raise UnsupportedError(f"it runs along one axis, not along {list(axes) or 'all'}.")
        return op_class(context.i(0), context.i(1), axes[0])(x)

    return translation


for family, reducers in _FAMILIES.items():
    for number, found in enumerate(reducers):
        if found is not None and family is OpType.REDUCE_3:
            LEGACY[family, number] = _paired(found)
        elif found is not None:
            LEGACY[family, number] = _legacy(found, to_floats=family is OpType.REDUCE_FLOAT)
CUSTOM.update({name: _custom(found) for name, found in _CUSTOM.items()})
CUSTOM.update(
    clipbynorm=lambda context, x: statistics.ClipByNorm(context.t(0), context.axes(None))(x),
    cumprod=_cumulative(reductions.CumProd),
    cumsum=_cumulative(reductions.CumSum),
    reduce_stdev=_spread(statistics.StandardDeviation),
    reduce_variance=_spread(statistics.Variance),
    zero_fraction=plain(statistics.ZeroFraction()),
)
LEGACY[OpType.SUMMARY_STATS, 0] = CUSTOM["reduce_variance"]
LEGACY[OpType.SUMMARY_STATS, 1] = CUSTOM["reduce_stdev"]


@translates("standardize")
def standardize(context: OpContext, x: SDVariable, axes: SDVariable | None = None) -> SDVariable:
    return statistics.Standardize(context.axes(axes))(x)
