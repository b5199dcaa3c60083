"""Gives a decoder's attention the kernels that read keys and values where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from samediff.compiler.cpu.attention.few_queries import (
    MOST_QUERIES,
    FewQueriesSpec,
    JoinPartsSpec,
    parts_for,
)
from samediff.compiler.cpu.attention.many_queries import ManyQueriesSpec
from samediff.compiler.cpu.attention.recognition import Whole, recognised
from samediff.compiler.cpu.attention.spec import Formula, Rows, Segment
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.ops import RowMajor, Sizes, Standalone
from samediff.compiler.ir.specs import InTurn, KernelSpec, Operands, by_size
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import FLOAT32, INT32, INT64
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.dims import as_scalar
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.shapes import Reshape
from samediff.ops.primitives.slicing import Concat, Slice
from samediff.transforms.simplify import unwidened

_FEWEST_LANES = 4
# A key whose bias lies this far below its row's highest gets no weight from any sane score.
_HIDING_GAP = 1e30


@op_dataclass
class FusedAttention(Standalone):
    """Its inputs are as `AttentionSpec` has them: queries, starts, ends, the keys and the values of
    each segment, the bias as each kernel wants it if there is one, and the sinks if there are any.
    """

    formula: Formula
    lanes: int
    segments: int
    has_bias: bool

    def infer(self, queries: TensorType, *others: TensorType) -> Sequence[ValueType]:
        batch, heads, length, _ = queries.dims
        return [TensorType(FLOAT32, (batch, length, heads, others[3].dims[3]))]

    def spec(self, operands: Operands, result: Buffer, *inputs: SDVariable) -> KernelSpec:
        rows = (Rows.of(operands, x) for x in inputs)
        queries, starts, ends = next(rows), next(rows), next(rows)
        segments = tuple(Segment(next(rows), next(rows)) for _ in range(self.segments))
        by_query, by_strip = (next(rows) if self.has_bias else None for _ in range(2))
        common, sinks = (
            (self.formula, self.lanes, queries, segments, starts, ends),
            next(rows, None),
        )
        many = ManyQueriesSpec(*common, by_strip, sinks, result)
        few = *common, by_query, sinks, result, parts_for(result, many.key_count)
        stages = InTurn((FewQueriesSpec(*few), JoinPartsSpec(*few)))
        return by_size(queries.shape[2], MOST_QUERIES, stages, many)


def lower_attention(
    target: Target, training: bool, op: DynamicCustomOp, *inputs: SDVariable
) -> SDVariable | None:
    """Those that these kernels do not suit are left to tiled fusion, as an encoder's are."""
    whole = recognised(op, inputs, training)
    if whole is None or not (lanes := _lanes(target, whole)):
        return None
    graph, width = whole.queries.graph, whole.queries.dims[3]
    *entries, rows, _ = cast(TensorType, graph.infer_node(op, inputs, None)[0]).dims
    shape = (*entries, *[1] * (2 - len(entries)), rows, width)
    if shape[1] != whole.queries.dims[1]:
        return None
    queries = _in_memory(whole.queries).broadcast_to(
        graph.add_node(Sizes(INT64, (4,), shape), []).outputs[0]
    )
    (batch, heads, length, _), count = queries.sizes, whole.keys.dim(2)
    segments = _segments(whole.keys, whole.values)
    bias = None if whole.bias is None else _stretched(whole.bias, [batch, heads, length, count])
    limits = whole.limits or _unhidden(bias, whole.keys)
    operands = [
        queries,
        *(_stretched(x.cast_to(INT64).expand_dims(-1), [batch, length, 1]) for x in limits),
        *(_stretched(x, [batch, *x.sizes[1:]]) for segment in segments for x in segment),
    ]
    if bias is not None:
        bias = RowMajor()(bias.broadcast_to([*bias.sizes[:3], count]))
        operands += [bias, _in_strips(bias, length, lanes)]
    if whole.sinks is not None:
        operands.append(whole.sinks.reshape([heads, 1]))
    fused = FusedAttention(whole.formula, lanes, len(segments), bias is not None)
    y = fused(*operands).permute([0, 2, 1, 3])
    return y if len(entries) == 2 else y.squeeze(1)


def _lanes(target: Target, whole: Whole) -> int | None:
    """How many lanes the kernels' vectors get, if they suit these operands."""
    operands = whole.queries, whole.keys, whole.values
    if any(x.dtype != FLOAT32 or x.ndim != 4 for x in operands):
        return None
    if whole.bias is not None and whole.bias.ndim > 4:
        return None
    sizes = [x.dims[axis] for axis in (1, 3) for x in operands]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    heads, groups, value_groups, *widths = cast(list[int], sizes)
    lanes = math.gcd(target.lanes(FLOAT32), *widths)
    is_regular = heads % groups == 0 and groups == value_groups and widths[0] == widths[1]
    is_paired = whole.keys.dims[2] == whole.values.dims[2]
    return lanes if is_regular and is_paired and lanes >= _FEWEST_LANES else None


def _segments(keys: SDVariable, values: SDVariable) -> list[tuple[SDVariable, SDVariable]]:
    """The past and the new apart, if that spares a copy of the past."""
    of_keys, of_values = _past_and_new(keys), _past_and_new(values)
    if of_keys and of_values and of_keys[0].dims[2] == of_values[0].dims[2]:
        return [(of_keys[0], of_values[0]), (_in_memory(of_keys[1]), _in_memory(of_values[1]))]
    return [(keys, values)]


def _past_and_new(x: SDVariable) -> tuple[SDVariable, SDVariable] | None:
    """What `x` joins, if the first is an input or a part of one. That stays as narrow as it is."""
    match x.producer:
        case Node(op=Concat(axis=2 | -2), inputs=[past, new]):
            source = past = past if (narrow := unwidened(past)) is None else narrow
            while source.producer is not None and isinstance(source.producer.op, Slice):
                source = source.producer.inputs[0]
            if source.producer is None and past.dims[1::2] == new.dims[1::2]:
                return past, new
    return None


def _in_memory(x: SDVariable) -> SDVariable:
    """A reshape comes after the store, so that the kernel which stores divides no index."""
    match x.producer:
        case Node(op=Reshape(), inputs=[source, _]):
            return RowMajor()(source).reshape(x.sizes)
    return RowMajor()(x)


def _stretched(x: SDVariable, sizes: Sequence[Dim]) -> SDVariable:
    """`x` broadcast to these sizes, but for the axes where it is known to have size 1."""
    x = x.reshape([*[1] * (len(sizes) - x.ndim), *x.sizes])
    return x.broadcast_to([1 if own == 1 else size for own, size in zip(x.dims, sizes)])


def _unhidden(bias: SDVariable | None, keys: SDVariable) -> tuple[SDVariable, SDVariable]:
    """For each query, a run outside which the bias hides all keys. Layers share the search."""
    if bias is None or bias.dims[3] == 1:
        return keys.graph.literal(0), as_scalar(keys.dim(2), keys)
    is_hidden = bias < bias.max(3, keepdims=True) - _HIDING_GAP
    at = positions_along(bias, 3).cast_to(INT32)
    return where(is_hidden, 2**31 - 1, at).min((1, 3)), where(is_hidden, 0, at + 1).max((1, 3))


def _in_strips(bias: SDVariable, length: Dim, lanes: int) -> SDVariable:
    """[batch, head, query, key] as [batch, head, strip, key, lane]."""
    batch, heads, _, count = bias.sizes
    strips = (length + lanes - 1) // lanes
    padded = pad_axis(
        bias.broadcast_to([batch, heads, length, count]), 2, 0, strips * lanes - length
    )
    return RowMajor()(padded.reshape([batch, heads, strips, lanes, count]).permute([0, 1, 2, 4, 3]))
