"""Sparse and ragged tensors, as gathers and scatters on their parts."""

from __future__ import annotations

from samediff.core.dtypes import INT64, DataType, is_float
from samediff.core.errors import ArgumentError
from samediff.formats.operands import require_among
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import filled
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dim, as_dims, choose, larger
from samediff.ops.math.segments import SegmentReduce
from samediff.ops.primitives.arithmetic import Ceil, maximum
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import from_front, where
from samediff.ops.primitives.padding import PadConstant, pad_axis
from samediff.ops.primitives.reductions import CumSum
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.slicing import Stack
from samediff.ops.tensors import selection
from samediff.ops.tensors.creation import iota


@translation("SparseToDense", outputs="dense:values")
def to_dense(
    points: SDVariable,
    shape: SDVariable,
    values: SDVariable,
    default: SDVariable,
    *,
    validate_indices: bool = True,
) -> SDVariable:
    points = from_front(points if points.ndim == 2 else points.reshape(-1, 1))
    updates = values.broadcast_to([points.dim(0)])
    return selection.ScatterNd()(default.broadcast_to(shape), points, updates)


@translation("SparseTensorDenseAdd")
def add_sparse(
    points: SDVariable, values: SDVariable, shape: SDVariable, x: SDVariable
) -> SDVariable:
    return selection.ScatterNd("add")(x, from_front(points), values)


@translation("SparseTensorDenseMatMul", outputs="product:values")
def multiply_sparse(
    points: SDVariable,
    values: SDVariable,
    shape: SDVariable,
    b: SDVariable,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> SDVariable:
    points = from_front(points)
    row, column = (1, 0) if adjoint_a else (0, 1)
    terms = Gather()(b.T if adjoint_b else b, points[:, column]) * values.expand_dims(1)
    return SegmentReduce()(terms, points[:, row], shape[row])


@translation("RaggedRange", outputs="rt_nested_splits:Tsplits rt_dense_values")
def ragged_range(
    starts: SDVariable, limits: SDVariable, deltas: SDVariable, *, Tsplits: DataType = INT64
) -> list[SDVariable]:
    """The ranges end to end, and where each begins."""
    rows = shape_of((starts + limits + deltas).reshape(-1))
    starts, spans, deltas = (x.broadcast_to(rows) for x in (starts, limits - starts, deltas))
    counts = Ceil()(spans / deltas) if is_float(spans.dtype) else -(-spans // deltas)
    splits = pad_axis(CumSum()(maximum(counts.cast_to(INT64), 0)), 0, 1, 0)
    row, offset = _rows_of(splits)
    return [splits.cast_to(Tsplits), starts[row] + offset.cast_to(starts.dtype) * deltas[row]]


def _rows_of(splits: SDVariable) -> tuple[SDVariable, SDVariable]:
    """The row of each element, and its place in that row, given where the rows begin and end."""
    ends, total = splits[1:], splits[-1]
    marks = Scatter(mode="add")(filled(ends, 0, [total + 1]), ends, filled(ends, 1, ends.sizes))
    row = CumSum()(marks)[:-1]
    return row, iota(row.dim(0), row) - splits[row]


@translation("RaggedTensorToTensor", outputs="result:values")
def ragged_to_dense(
    shape: SDVariable,
    values: SDVariable,
    default: SDVariable,
    *partitions: SDVariable,
    row_partition_types: tuple[str, ...],
    num_row_partition_tensors: int,
) -> SDVariable:
    """Rows are padded or cut to `shape`, in which -1 (or a scalar -1 for all) fits the longest."""
    kinds, tensors = list(row_partition_types), [x.cast_to(INT64) for x in partitions]
    if len(kinds) != len(tensors) or not kinds:
        raise ArgumentError("it needs one tensor for each of row_partition_types.")
    if kinds[0] == "FIRST_DIM_SIZE":
        rows, kinds, tensors = as_dim(tensors[0]), kinds[1:], tensors[1:]
    else:
        rows = tensors[0].dim(0) - 1
    # For each level: how long it would have to be, and the place in it of each innermost row.
    needed, places = [rows], [iota(rows, values)]
    for kind, tensor in zip(kinds, tensors):
        require_among("a row partition", kind, ["ROW_SPLITS", "VALUE_ROWIDS"])
        splits = tensor
        if kind == "VALUE_ROWIDS":
            lengths = SegmentReduce()(filled(tensor, 1, tensor.sizes), tensor, rows)
            splits = pad_axis(CumSum()(lengths), 0, 1, 0)
        row, offset = _rows_of(splits)
        rows, places = row.dim(0), [*(place[row] for place in places), offset]
        needed.append(maximum(offset.max() + 1, 0))
    needed += values.sizes[1:]
    wanted = [-1] * len(needed) if shape.ndim == 0 else as_dims(shape)
    sizes = [choose(size < 0, least, size) for size, least in zip(wanted, needed)]
    room = [*map(larger, sizes, needed)]
    inner = room[len(places) :]
    if any(not isinstance(size, int) or size >= 0 for size in wanted[len(places) :]):
        extra = [0, *(size - own for size, own in zip(inner, values.sizes[1:]))]
        is_own = PadConstant()(
            values.graph.literal(True).broadcast_to(values.sizes), [0] * len(extra), extra
        )
        values = where(is_own, PadConstant()(values, [0] * len(extra), extra), default)
    dense = selection.ScatterNd()(default.broadcast_to(room), Stack(1)(*places), values)
    return dense[tuple(map(slice, sizes))]
