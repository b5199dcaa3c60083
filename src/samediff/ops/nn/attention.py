"""Dot-product attention."""

from __future__ import annotations

import math

from samediff.core.checks import may_be_equal
from samediff.core.dtypes import BOOL, dtype_name, is_float
from samediff.core.errors import DataTypeError, ShapeError
from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_number
from samediff.ops.nn.activations import Softmax
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.transcendental import sqrt
from samediff.ops.shape_checks import require_shape
from samediff.ops.widening import FloatLayer


@op_dataclass
class Attention(FloatLayer):
    """softmax(scale * queries @ keys.T + mask) @ values, each input being [..., length, features].

    The scale is 1 / sqrt(features) unless given. A boolean mask is true where a query may look.
    `causal` hides from query i the keys after i. A query that may look nowhere gives zeros.
    """

    op_name = "scaled_dot_product_attention"
    same_type_inputs = (0, 1, 2)

    scale: float | None = t_arg(0, default=None)
    causal: bool = b_arg(0, default=False)

    def decompose(
        self,
        queries: SDVariable,
        keys: SDVariable,
        values: SDVariable,
        mask: SDVariable | None = None,
    ) -> SDVariable:
        for x in queries, keys, values:
            self.require_axis(-2, x.dims)
        if not may_be_equal(queries.dims[-1], keys.dims[-1]):
            raise ShapeError(
                f"the queries have {queries.dims[-1]} features and the keys {keys.dims[-1]}. "
                "They must be equal."
            )
        if not may_be_equal(keys.dims[-2], values.dims[-2]):
            raise ShapeError(f"{keys.dims[-2]} keys need as many values, not {values.dims[-2]}.")
        scale = 1 / sqrt(as_number(keys.dim(-1), keys)) if self.scale is None else self.scale
        scores = MatMul(transpose_b=True)(queries, keys) * scale
        if self.causal:
            is_past = positions_along(scores, -1) <= positions_along(scores, -2)
            scores = where(is_past, scores, -math.inf)
        if mask is None:
            return Softmax()(scores) @ values
        if mask.dtype == BOOL:
            scores = where(mask, scores, -math.inf)
        elif is_float(mask.dtype):
            scores += mask.cast_to(scores.dtype)
        else:
            raise DataTypeError(
                f"the mask is {dtype_name(mask.dtype)}. If it is 1 where a query may look and 0 "
                "elsewhere, pass mask.astype(bool). A mask of floats is added to the scores."
            )
        blind = scores.max(-1, keepdims=True).eq(-math.inf)
        return where(blind, 0, Softmax()(where(blind, 0, scores)) @ values)


@op_dataclass
class DotProductAttention(FloatLayer):
    """`Attention` in ND4J's layout: [N, features, length], or [N, heads, features, length].

    The mask is [N, keys], and not zero for the keys that count.
    """

    op_name = "dot_product_attention"
    same_type_inputs = (0, 1, 2)

    scaled: bool = i_arg(0, default=True)

    def decompose(
        self,
        queries: SDVariable,
        keys: SDVariable,
        values: SDVariable,
        mask: SDVariable | None = None,
    ) -> SDVariable:
        layout = "N, heads, features, T" if keys.ndim > 3 else "N, features, T"
        for x in queries, keys, values:
            self.require_rank(x.dims, layout)
        require_shape("the mask", mask, keys.dims[0], keys.dims[-1], layout="N, keys")
        if mask is not None:
            mask = mask.cast_to(BOOL).expand_dims(range(1, keys.ndim - 1))
        rows = (move_axis(x, -1, -2) for x in (queries, keys, values))
        return move_axis(Attention(None if self.scaled else 1)(*rows, mask), -1, -2)


@op_dataclass
class MultiHeadAttention(FloatLayer):
    """`DotProductAttention` on projections [heads, projected, features], joined again by `wo`."""

    op_name = "multi_head_dot_product_attention"
    same_type_inputs = (0, 1, 2, 3, 4, 5, 6)

    scaled: bool = i_arg(0, default=True)

    def decompose(
        self,
        queries: SDVariable,
        keys: SDVariable,
        values: SDVariable,
        wq: SDVariable,
        wk: SDVariable,
        wv: SDVariable,
        wo: SDVariable,
        mask: SDVariable | None = None,
    ) -> SDVariable:
        def projected(role: str, x: SDVariable, w: SDVariable) -> SDVariable:
            self.require_rank(x.dims, "N, features, T")
            self.require_rank(w.dims, layout := "heads, projected, features")
            require_shape(role, w, wq.dims[0], w.dims[1], x.dims[1], layout=layout)
            return w @ x.expand_dims(1)

        heads = map(projected, ("wq", "wk", "wv"), (queries, keys, values), (wq, wk, wv))
        y = DotProductAttention(self.scaled)(*heads, mask)
        self.require_rank(wo.dims, layout := "heads * projected, out")
        require_shape("wo", wo, y.dims[1] * y.dims[2], wo.dims[1], layout=layout)
        return wo.T @ y.reshape([y.dim(0), wo.dim(0), y.dim(3)])
