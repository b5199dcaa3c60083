"""Reductions over the slices that share an id."""

from __future__ import annotations

from typing import Literal, TypeAlias

from samediff.core.checks import shape_text
from samediff.core.dtypes import INT64, DataType, extremes, is_float
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dim, dim_product
from samediff.ops.primitives.arithmetic import TruncateDivide, maximum
from samediff.ops.primitives.gather_scatter import Scatter, ScatterMode
from samediff.ops.primitives.logic import WrapIndex, where
from samediff.ops.primitives.shapes import full_like, shape_of
from samediff.ops.primitives.slicing import narrow
from samediff.ops.primitives.transcendental import sqrt
from samediff.ops.shape_checks import may_match, require_leading
from samediff.ops.tensors.creation import count_of_ids
from samediff.ops.tensors.indexing import flat_offsets
from samediff.ops.widening import float_limits, widened

SegmentMode: TypeAlias = Literal["sum", "mean", "sqrt_n", "prod", "max", "min"]


@op_dataclass
class SegmentReduce(CompositeOp):
    """Row i of the result reduces the slices whose id is i. Those with a negative id are dropped.

    Without a count of segments, the largest id is the last. A segment with no slices is 0, or 1
    for "prod"; but given a count, "max" and "min" give it the type's finite extreme.
    """

    op_name = "segment_reduce"
    same_type_inputs = (0,)

    mode: SegmentMode = i_arg(0, default="sum")

    @property
    def needs_declared_types(self) -> bool:  # type: ignore[override]
        return self.mode in ("max", "min")  # an empty segment gets the extreme of the type

    def decompose(
        self, x: SDVariable, ids: SDVariable, count: SDVariable | None = None
    ) -> SDVariable:
        dtype = self.require_numeric(x.dtype)
        for whole in (ids, *([] if count is None else [count])):
            self.require_integer(whole.dtype)
        require_leading("segment ids", ids.dims, x.dims)
        x, ids = widened(x), ids.cast_to(INT64)
        rows = count_of_ids(ids) if count is None else as_dim(count)
        # Dropped slices go to a spare row at the end.
        places = WrapIndex()(maximum(ids, -1), where(ids < 0, rows + 1, rows))

        def combined(mode: ScatterMode, start: float, values: SDVariable) -> SDVariable:
            table = x.graph.literal(start, values.dtype)
            table = table.broadcast_to([rows + 1, *values.sizes[ids.ndim :]])
            return narrow(Scatter(mode=mode)(table, places, values), 0, 0, rows)

        members = combined("add", 0, full_like(ids, 1)).reshape([rows] + [1] * (x.ndim - ids.ndim))
        if self.mode in ("max", "min"):
            end = int(self.mode == "min")
            result = combined("minimum" if end else "maximum", extremes(x.dtype)[end], x)
            empty = 0 if count is None else _finite_extremes(dtype)[end]
            return where(members.eq(0), empty, result).cast_to(dtype)
        result = combined("multiply", 1, x) if self.mode == "prod" else combined("add", 0, x)
        divisor = maximum(members, 1).cast_to(x.dtype)
        if self.mode == "mean":
            result = result / divisor if is_float(dtype) else TruncateDivide()(result, divisor)
        return (result / sqrt(divisor) if self.mode == "sqrt_n" else result).cast_to(dtype)


def _finite_extremes(dtype: DataType) -> tuple[float, float]:
    if not is_float(dtype):
        return extremes(dtype)
    limits = float_limits(dtype)
    return float(limits.min), float(limits.max)


class ConfusionMatrix(CompositeOp):
    """How often each label (row) met each prediction (column): int64 counts, or summed weights."""

    op_name = "confusion_matrix"
    setting_inputs = (3,)
    same_type_inputs = ()

    def decompose(
        self,
        labels: SDVariable,
        predictions: SDVariable,
        classes: SDVariable | None = None,
        weights: SDVariable | None = None,
    ) -> SDVariable:
        for x in (labels, predictions, *([] if classes is None else [classes])):
            self.require_integer(x.dtype)
        if not may_match(labels.dims, predictions.dims):
            raise ShapeError(
                f"labels {shape_text(labels.dims)} and predictions "
                f"{shape_text(predictions.dims)} must have one shape."
            )
        pair = [labels.cast_to(INT64), predictions.cast_to(INT64)]
        side = count_of_ids(maximum(*pair)) if classes is None else as_dim(classes)
        # A negative class is moved out of range, so that it is refused and not counted as the last.
        cells = flat_offsets([where(x < 0, x - side, x) for x in pair], [side, side])
        weights = labels.graph.literal(1) if weights is None else weights
        zeros = labels.graph.literal(0, weights.dtype).broadcast_to([dim_product([side, side])])
        totals = Scatter(mode="add")(zeros, cells, weights.broadcast_to(shape_of(cells)))
        return totals.reshape([side, side])
