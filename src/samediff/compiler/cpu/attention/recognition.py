"""Finds a decoder's attention, whether a file has an op for it or spells it out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from samediff.compiler.cpu.attention.few_queries import MOST_QUERIES
from samediff.compiler.cpu.attention.spec import Formula, Zeroed
from samediff.core.dtypes import BOOL, FLOAT32
from samediff.core.sizes import Size
from samediff.core.types import ABSENT
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Node, SDVariable
from samediff.ops.math.functions import IsNan
from samediff.ops.nn.activations import Softmax
from samediff.ops.nn.attention import Attention
from samediff.ops.nn.grouped_attention import GroupedAttention
from samediff.ops.primitives.arithmetic import Add, Divide, Multiply
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.logic import Where, where
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.shapes import BroadcastTo, Permute, Reshape, move_axis
from samediff.ops.primitives.slicing import Concat
from samediff.ops.primitives.transcendental import Tanh
from samediff.transforms.rewriting import composite_behind
from samediff.transforms.simplify import uniform_value

ATTENTION_ENDS = (GroupedAttention, Attention, MatMul)

# A score that is replaced by a number below this might as well have had that number added.
_SWAMPING = -1e30
_MOST_STEPS = 8


class Whole(NamedTuple):
    """The operands as `GroupedAttention` has them. `limits` are its starts and ends."""

    formula: Formula
    queries: SDVariable
    keys: SDVariable
    values: SDVariable
    bias: SDVariable | None = None
    limits: tuple[SDVariable, SDVariable] | None = None
    sinks: SDVariable | None = None


def recognised(op: DynamicCustomOp, inputs: Sequence[SDVariable], training: bool) -> Whole | None:
    """The attention that `op` ends, if its values are a decoder's cache.

    Where heads are merged with the batch, each becomes a batch entry with one head.
    """
    given = [None if x.type == ABSENT else x for x in inputs]
    if isinstance(op, GroupedAttention):
        return _grouped(op, *given)  # type: ignore[arg-type]
    values = inputs[2 if isinstance(op, Attention) else 1]
    if training or (rank := inputs[0].ndim) not in (3, 4) or values.ndim != rank:
        return None
    values = _unrepeated(values)
    if not (_is_appended(values) or _is_fed_cache(values, inputs[0].dims[-2])):
        return None
    whole = _single(op, *given) if isinstance(op, Attention) else _spelled_out(op, *inputs)  # type: ignore[arg-type]
    whole = whole and whole._replace(keys=_unrepeated(whole.keys), values=values)
    return whole if whole is None or rank == 4 else _with_one_head(whole)


def _with_one_head(whole: Whole) -> Whole | None:
    def headed(x: SDVariable) -> SDVariable:
        return x.expand_dims(1) if x.ndim == 3 else x

    operands = whole.queries, whole.keys, whole.values
    if whole.keys.ndim != 3 or (whole.bias is not None and whole.bias.ndim > 3):
        return None
    bias = None if whole.bias is None else headed(whole.bias)
    queries, keys, values = map(headed, operands)
    return whole._replace(queries=queries, keys=keys, values=values, bias=bias)


def _is_fed_cache(values: SDVariable, queries: Size) -> bool:
    """An encoder's values, which each new token of a decoder reads. Packing would not pay."""
    source = values
    while source.producer is not None and isinstance(source.producer.op, Reshape):
        source = source.producer.inputs[0]
    is_few = queries <= MOST_QUERIES if isinstance(queries, int) else queries != values.dims[-2]
    return is_few and source.producer is None and source.weight is None


def _is_appended(x: SDVariable) -> bool:
    match x.producer:
        case Node(op=Concat(axis=2 | -2), inputs=[_, _]):
            return x.ndim == 4
    return False


def _scale(given: float | None, queries: SDVariable) -> float:
    return 1 / math.sqrt(max(queries.fixed_dim(-1), 1)) if given is None else given


def _grouped(
    op: GroupedAttention,
    queries: SDVariable,
    keys: SDVariable,
    values: SDVariable,
    starts: SDVariable,
    ends: SDVariable,
    bias: SDVariable | None = None,
    sinks: SDVariable | None = None,
) -> Whole:
    formula = Formula(_scale(op.scale, queries), op.softcap)
    return Whole(formula, queries, keys, values, bias, (starts, ends), sinks)


def _single(
    op: Attention,
    queries: SDVariable,
    keys: SDVariable,
    values: SDVariable,
    mask: SDVariable | None = None,
) -> Whole | None:
    if mask is not None and mask.dtype not in (BOOL, FLOAT32):
        return None
    bias = _hiding(mask, -math.inf) if mask is not None and mask.dtype == BOOL else mask
    formula = Formula(_scale(op.scale, queries), zeroed="none" if mask is None else "blind")
    ends = positions_along(queries, -2).reshape([1, queries.dim(-2)]) + 1
    limits = (queries.graph.literal(0), ends) if op.causal else None
    return Whole(formula, queries, keys, values, bias, limits)


def _hiding(is_seen: SDVariable, penalty: float) -> SDVariable:
    return where(is_seen, is_seen.graph.literal(0, FLOAT32), penalty)


def _spelled_out(op: DynamicCustomOp, weights: SDVariable, values: SDVariable) -> Whole | None:
    zeroed: Zeroed = "none"
    match weights.producer:
        case Node(op=Where(), inputs=[condition, zero, kept]) if uniform_value(zero) == 0:
            test = composite_behind(condition, IsNan)
            if test is not None and test.inputs[0] is kept and kept.dims == weights.dims:
                weights, zeroed = kept, "undefined"
    softmax = composite_behind(weights, Softmax)
    if (
        op != MatMul()
        or softmax is None
        or cast(Softmax, softmax.op).axis not in (-1, weights.ndim - 1)
    ):
        return None
    whole = _scores(softmax.inputs[0], values, _MOST_STEPS)
    return whole and whole._replace(formula=replace(whole.formula, zeroed=zeroed))


def _scores(x: SDVariable, values: SDVariable, steps: int) -> Whole | None:
    """The attention whose scores are `x`, if few `steps` lead there from the product."""
    if not steps or x.dtype != FLOAT32 or x.ndim != values.ndim:
        return None
    if (product := composite_behind(x, MatMul)) is not None:
        return _product(cast(MatMul, product.op), product.inputs[0], product.inputs[1], values)
    inner, factor = _unscaled(x)
    if inner is not x:
        return _scaled(_scores(inner, values, steps - 1), factor)
    match x.producer:
        case Node(op=Tanh(), inputs=[inner]):
            whole = _scores(inner, values, steps - 1)
            if whole and whole.bias is None and not whole.formula.softcap:
                return whole._replace(formula=replace(whole.formula, softcap=1.0))
        case Node(op=Add(), inputs=[a, b]):
            for inner, bias in ((a, b), (b, a)):
                if whole := _scores(inner, values, steps - 1):
                    return _biased(whole, bias)
        case Node(op=Where(), inputs=[condition, a, b]):
            for inner, other in ((a, b), (b, a)):
                penalty = uniform_value(other) or 0
                if penalty < _SWAMPING and (whole := _scores(inner, values, steps - 1)):
                    return _biased(whole, _hiding(condition if inner is a else ~condition, penalty))
    return None


def _biased(whole: Whole, bias: SDVariable) -> Whole:
    return whole._replace(bias=bias if whole.bias is None else whole.bias + bias)


def _scaled(whole: Whole | None, factor: float) -> Whole | None:
    """c * cap * tanh(s / cap) is the same with c * cap for cap, and c * s for s."""
    if whole is None:
        return None
    formula = Formula(whole.formula.scale * factor, whole.formula.softcap * factor)
    return whole._replace(formula=formula, bias=None if whole.bias is None else whole.bias * factor)


def _product(op: MatMul, a: SDVariable, b: SDVariable, values: SDVariable) -> Whole | None:
    if op.transpose_a or op.transpose_result or not a.ndim == b.ndim == values.ndim:
        return None
    (queries, of_queries), (b, outer) = _unscaled(a), _unscaled(b)
    keys, inner = _unscaled(b if op.transpose_b else _turned(b))
    return Whole(Formula(of_queries * outer * inner), queries, keys, values)


def _unscaled(x: SDVariable) -> tuple[SDVariable, float]:
    """A tensor, and the positive number by which it was multiplied to give `x`."""
    match x.producer:
        case Node(op=Multiply() | Divide() as op, inputs=[a, b]):
            for inner, other in [(a, b), (b, a)] if isinstance(op, Multiply) else [(a, b)]:
                if 0 < (number := uniform_value(other) or 0) < math.inf and inner.dims == x.dims:
                    return inner, number if isinstance(op, Multiply) else 1 / number
    return x, 1.0


def _turned(x: SDVariable) -> SDVariable:
    """`x` with its last two axes swapped. Some exporters do that with the others merged."""
    match x.producer:
        case Node(op=Reshape(), inputs=[SDVariable(producer=Node(op=Permute((0, 2, 1)))) as y, _]):
            if x.ndim == 4 and y.dims[1:] == x.dims[2:]:
                return y.permute([0, 2, 1]).reshape([*x.sizes[:2], x.dim(3), x.dim(2)])
    return move_axis(x, -1, -2)


def _unrepeated(x: SDVariable) -> SDVariable:
    """Keys or values from before each of their heads was repeated for a group of queries."""
    match x.producer:
        case Node(op=Reshape(), inputs=[SDVariable(producer=Node(op=BroadcastTo()) as node), _]):
            narrow, wide = node.inputs[0], node.outputs[0].dims
            is_repeat = len(wide) == 5 and narrow.dims == (*wide[:2], 1, *wide[3:])
            if is_repeat and x.ndim == 4 and (wide[0], *wide[3:]) == (*x.dims[:1], *x.dims[2:]):
                return narrow.reshape([*narrow.sizes[:2], *narrow.sizes[3:]])
    return x
