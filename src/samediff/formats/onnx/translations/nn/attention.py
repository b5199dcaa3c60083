"""The attention ops that have no function body to follow: Microsoft's, and FlexAttention."""

from __future__ import annotations

import math
from typing import Any

from samediff.core.dtypes import INT64, working_type
from samediff.core.errors import ArgumentError, UnsupportedError
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.operands import require_unused
from samediff.formats.operands import require_rank
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dim, as_number, choose
from samediff.ops.nn.activations import Softmax
from samediff.ops.nn.attention import Attention
from samediff.ops.nn.grouped_attention import per_head, shared_by
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.slicing import Stack, concat, narrow, split_sizes
from samediff.ops.primitives.transcendental import Sqrt
from samediff.ops.tensors.creation import iota


def in_heads(x: SDVariable, heads: Dim) -> SDVariable:
    """[N, length, heads * features] as [N, heads, length, features]."""
    return x.reshape(x.dim(0), x.dim(1), heads, per_head(x.dim(2), heads)).permute(0, 2, 1, 3)


def joined(x: SDVariable) -> SDVariable:
    return x.permute(0, 2, 1, 3).reshape(x.dim(0), x.dim(2), x.dim(1) * x.dim(3))


def _shared_by(x: SDVariable, heads: Dim) -> SDVariable:
    require_rank("N, heads, length, width", x)
    return shared_by(x, heads)


def _scores(q: SDVariable, k: SDVariable, scale: float | None) -> SDVariable:
    products = MatMul(transpose_b=True)(q, _shared_by(k, q.dim(1)))
    return products * (scale or 1 / Sqrt()(as_number(q.dim(-1), q)))


def _visible(mask: SDVariable, keys: SDVariable) -> SDVariable:
    """A padding mask in any of its forms, as booleans that broadcast to the scores."""
    n, total = keys.dim(0), keys.dim(2)
    if mask.ndim == 1:  # each row's end or, at twice the length, the ends and then the starts
        at, limits = iota(total, mask), mask.cast_to(INT64).reshape(-1, 1, 1, 1)
        # What follows the ends in a mask of 3 * n + 2 are offsets for a GPU's packed layout.
        kept = narrow(limits, 0, 0, choose(mask.dim(0) > 2 * n, n, mask.dim(0)))
        starts = pad_axis(kept, 0, 0, 2 * n - kept.dim(0))[n:]
        return (at < narrow(limits, 0, 0, n)) & (at >= narrow(starts, 0, 0, n))
    if mask.ndim > 3:
        raise UnsupportedError(f"a mask of rank {mask.ndim} is not supported. Use rank 1 to 3.")
    return mask.expand_dims(range(1, 5 - mask.ndim)) > 0


def _of_beams(past: SDVariable, beams: SDVariable | None) -> SDVariable:
    """`beams` [batch, beam, position] says in which beam's cache each position of each beam is."""
    if beams is None:
        return past
    (batch, width, _), (rows, heads, length, features) = beams.sizes, past.sizes
    firsts = iota(batch, past).reshape(-1, 1, 1) * width
    chosen = narrow(beams, 2, 0, length).cast_to(INT64) + firsts
    places = chosen.reshape([rows, length]) * length + iota(length, past)
    by_position = past.permute(0, 2, 1, 3).reshape([rows * length, heads, features])
    return Gather()(by_position, places).permute(0, 2, 1, 3)


@translation("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: SDVariable,
    k: SDVariable | None = None,
    v: SDVariable | None = None,
    bias: SDVariable | None = None,
    mask: SDVariable | None = None,
    score_bias: SDVariable | None = None,
    past_k: SDVariable | None = None,
    past_v: SDVariable | None = None,
    past_length: SDVariable | None = None,
    beams: SDVariable | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[SDVariable]:
    if k is None:
        q, k, v = (joined(q[:, :, :, i].permute(0, 2, 1, 3)) for i in range(3))
    elif v is None:
        k, v = (joined(x.permute(0, 2, 1, 3)) for x in (k[:, :, :, 0], k[:, :, :, 1]))
    assert v is not None
    if bias is not None:
        q += bias[: q.dim(2)]
        if k.ndim == 3:  # at rank 4 they are in heads already, and have their biases
            k, v = k + narrow(bias, 0, q.dim(2), k.dim(2)), v + bias[q.dim(2) + k.dim(2) :]
    q, k, v = (x if x.ndim == 4 else in_heads(x, num_heads) for x in (q, k, v))
    past: Dim = 0
    presents = [k, v]
    if past_k is not None and past_v is not None:
        past, caches = past_k.dim(2), [past_k, past_v]
        if past_length is not None:  # the caches have room to spare, and keep their size
            past = as_dim(past_length)
            rows = past + iota(k.dim(2), k)
            presents = [Scatter(2)(x, rows, new) for x, new in zip(caches, (k, v))]
            caches = [_of_beams(narrow(x, 2, 0, past), beams) for x in caches]
        k, v = (concat([x, new], 2) for x, new in zip(caches, (k, v)))
        presents = [k, v] if past_length is None else presents
    if mask is not None:
        penalty = where(_visible(mask, k), q.graph.literal(0, q.dtype), mask_filter_value)
        score_bias = penalty if score_bias is None else score_bias + penalty
    if unidirectional:
        rows = iota(q.dim(2), q).expand_dims(1)
        # ONNX Runtime hides nothing from the last query, also where there are more new keys.
        seen = (iota(k.dim(2), q) <= rows + past) | rows.eq(q.dim(2) - 1)
        score_bias = seen if score_bias is None else where(seen, score_bias, -math.inf)
    return [joined(Attention(scale or None)(q, k, v, score_bias)), *presents]


@translation("Attention", domain=MICROSOFT)
def projected_attention(
    x: SDVariable,
    w: SDVariable,
    bias: SDVariable | None = None,
    mask: SDVariable | None = None,
    past: SDVariable | None = None,
    score_bias: SDVariable | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    rotary_embedding_dim: int = 0,  # only bears on do_rotary
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[SDVariable]:
    require_unused(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = x @ w if bias is None else x @ w + bias
    return attend_to_projections(
        *(projected, qkv_hidden_sizes, mask, past, score_bias),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def attend_to_projections(
    projected: SDVariable,
    sizes: tuple[int, ...],
    mask: SDVariable | None,
    past: SDVariable | None,
    score_bias: SDVariable | None,
    **settings: Any,
) -> list[SDVariable]:
    """The queries, keys and values lie side by side, with these `sizes` or else equal ones."""
    q, k, v = split_sizes(projected, 2, sizes or [projected.dim(2) // 3] * 3)
    past_k, past_v = (None, None) if past is None else (past[0], past[1])
    y, k, v = multi_head_attention(q, k, v, None, mask, score_bias, past_k, past_v, **settings)
    return [y, Stack()(k, v)] if k.dims[-1] == v.dims[-1] else [y]


@translation("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: SDVariable,
    k: SDVariable,
    v: SDVariable,
    *captured: SDVariable,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> SDVariable:
    def modified(x: SDVariable, body: Subgraph | None) -> SDVariable:
        if body is not None and len(body.outputs) != 1:
            raise ArgumentError(f"a modifier must give one value, not {len(body.outputs)}.")
        return x if body is None else body.inline(x.graph, [x, *captured])[0]

    dtype, wide = q.dtype, working_type(q.dtype)
    q, k, v = (x.cast_to(wide) for x in (q, k, v))
    precision = wide if softmax_precision is None else dtype_from_onnx(softmax_precision)
    weights = Softmax()(modified(_scores(q, k, scale).cast_to(precision), score_mod))
    return (modified(weights, prob_mod).cast_to(wide) @ _shared_by(v, q.dim(1))).cast_to(dtype)
