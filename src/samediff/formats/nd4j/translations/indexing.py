"""Gathers, scatters, segments and sorting."""

from __future__ import annotations

from typing import Any

from samediff.core.dtypes import INT64
from samediff.formats.nd4j.table import CUSTOM, OpContext, Translation, plain, translates
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.math import sorting
from samediff.ops.math.segments import SegmentReduce
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.tensors import selection


@translates("gather")
def gather(
    context: OpContext,
    x: SDVariable,
    indices: SDVariable | None = None,
    axis: SDVariable | None = None,
) -> SDVariable:
    context.b(0, False)  # whether to check the indices, which we always do
    listed = context.ints(1)
    op = Gather(context.axis(axis))
    if indices is not None:
        return op(x, indices.cast_to(INT64))
    return op(x, listed[0] if len(listed) == 1 else listed)


@translates("gather_nd")
def gather_nd(context: OpContext, x: SDVariable, indices: SDVariable) -> SDVariable:
    context.b(0, False)
    return selection.GatherNd()(x, indices)


def _scatter(op: DynamicCustomOp) -> Translation:
    def translation(
        context: OpContext, x: SDVariable, indices: SDVariable, updates: SDVariable
    ) -> Any:
        context.all_of("b_args")  # whether to lock, and to check the indices
        return op(x, indices, updates.cast_to(x.dtype))

    return translation


def _segments(mode: Any) -> Translation:
    def translation(
        context: OpContext, x: SDVariable, ids: SDVariable, count: SDVariable | None = None
    ) -> SDVariable:
        stated = context.i(0, None)
        return SegmentReduce(mode)(x, ids, stated if count is None else count)

    return translation


_SCATTERS: dict[str, DynamicCustomOp] = {
    "scatter_add": Scatter(mode="add"),
    "scatter_div": selection.ScatterDivide(),
    "scatter_max": Scatter(mode="maximum"),
    "scatter_min": Scatter(mode="minimum"),
    "scatter_mul": Scatter(mode="multiply"),
    "scatter_nd_add": selection.ScatterNd("add"),
    "scatter_nd_update": selection.ScatterNd(),
    "scatter_sub": selection.ScatterSubtract(),
    "scatter_upd": Scatter(),
}
CUSTOM.update({name: _scatter(op) for name, op in _SCATTERS.items()})
for mode in ("max", "mean", "min", "prod", "sum"):
    translates(f"segment_{mode}", f"unsorted_segment_{mode}")(_segments(mode))
CUSTOM.update(
    dynamic_partition=lambda context, x, ids: selection.DynamicPartition(context.i(0)).outputs(
        x, ids
    ),
    dynamic_stitch=plain(selection.DynamicStitch()),
    invert_permutation=plain(sorting.InvertPermutation()),
    listdiff=plain(sorting.ListDiff()),
)


@translates("reverse_sequence")
def reverse_sequence(context: OpContext, x: SDVariable, lengths: SDVariable) -> SDVariable:
    return selection.ReverseSequence(context.i(0), context.i(1, 0))(x, lengths)
