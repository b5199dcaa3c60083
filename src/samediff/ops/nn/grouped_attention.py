"""A decoder's attention: several heads of queries share each head of keys and values."""

from __future__ import annotations

import math

from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import t_arg
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_number
from samediff.ops.nn.activations import Softmax
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.shapes import StopGradient
from samediff.ops.primitives.transcendental import exp, sqrt, tanh
from samediff.ops.widening import FloatLayer


@op_dataclass
class GroupedAttention(FloatLayer):
    """Attention on [N, heads, length, features], in which each query sees one run of the keys.

    The run is from `starts` up to `ends`, which are [N or 1, queries]. The scores are scaled, by
    1 / sqrt(features) unless given, are kept within `softcap` by a tanh if that is not 0, and get
    the `bias`. `sinks` has a score for each head that takes its share and gives no value.
    """

    op_name = "grouped_attention"
    same_type_inputs = (0, 1, 2, 5, 6)

    scale: float | None = t_arg(0, default=None)
    softcap: float = t_arg(1, default=0.0)

    def decompose(
        self,
        queries: SDVariable,
        keys: SDVariable,
        values: SDVariable,
        starts: SDVariable,
        ends: SDVariable,
        bias: SDVariable | None = None,
        sinks: SDVariable | None = None,
    ) -> SDVariable:
        for x in queries, keys, values:
            self.require_rank(x.dims, "N, heads, length, features")
        for x in starts, ends:
            self.require_rank(x.dims, "N, queries")
        keys, values = (shared_by(x, queries.dim(1)) for x in (keys, values))
        scale = 1 / sqrt(as_number(keys.dim(-1), keys)) if self.scale is None else self.scale
        scores = MatMul(transpose_b=True)(queries, keys) * scale
        if self.softcap:
            scores = self.softcap * tanh(scores / self.softcap)
        if bias is not None:
            scores += bias
        at = positions_along(scores, -1)
        is_seen = (at >= starts.expand_dims((1, 3))) & (at < ends.expand_dims((1, 3)))
        scores = where(is_seen, scores, -math.inf)
        if sinks is None:
            return Softmax()(scores) @ values
        sinks = sinks.reshape(queries.dim(1), 1, 1)
        top = StopGradient()(maximum(scores.max(-1, keepdims=True), sinks))
        powers = exp(scores - top)
        return powers / (powers.sum(-1, keepdims=True) + exp(sinks - top)) @ values


def per_head(count: Dim, heads: Dim) -> Dim:
    if isinstance(heads, int) and heads < 1:
        raise ShapeError(f"it needs at least one head, not {heads}.")
    return count // heads


def shared_by(x: SDVariable, heads: Dim) -> SDVariable:
    """Keys or values, with each head repeated for the queries that share it."""
    n, own, *rest = x.sizes
    repeated = x.expand_dims(2).broadcast_to([n, own, per_head(heads, own), *rest])
    return repeated.reshape([n, heads, *rest])
