"""The attention ops that have no function body to follow: Microsoft's, and FlexAttention."""

from __future__ import annotations

import math
from typing import Any

from samediff.core.dtypes import INT64, working_type
from samediff.core.errors import ArgumentError, ShapeError, UnsupportedError
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.operands import require_unused
from samediff.formats.operands import require_rank
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dim, as_number, choose, larger
from samediff.ops.nn.activations import Softmax
from samediff.ops.nn.attention import Attention
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.slicing import Stack, concat, narrow, split_sizes
from samediff.ops.primitives.transcendental import Sqrt, tanh
from samediff.ops.tensors.creation import iota


def _in_heads(x: SDVariable, heads: Dim) -> SDVariable:
    """[N, length, heads * features] as [N, heads, length, features]."""
    return x.reshape(x.dim(0), x.dim(1), heads, _per_head(x.dim(2), heads)).permute(0, 2, 1, 3)


def _per_head(count: Dim, heads: Dim) -> Dim:
    if isinstance(heads, int) and heads < 1:
        raise ShapeError(f"it needs at least one head, not {heads}.")
    return count // heads


def _joined(x: SDVariable) -> SDVariable:
    return x.permute(0, 2, 1, 3).reshape(x.dim(0), x.dim(2), x.dim(1) * x.dim(3))


def _shared_by(x: SDVariable, heads: Dim) -> SDVariable:
    """Keys or values, with each head repeated for the queries that share it."""
    require_rank("N, heads, length, width", x)
    n, own, *rest = x.sizes
    repeated = x.expand_dims(2).broadcast_to([n, own, _per_head(heads, own), *rest])
    return repeated.reshape([n, heads, *rest])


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
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[SDVariable]:
    if k is None:
        q, k, v = (_joined(q[:, :, :, i].permute(0, 2, 1, 3)) for i in range(3))
    elif v is None:
        k, v = (_joined(x.permute(0, 2, 1, 3)) for x in (k[:, :, :, 0], k[:, :, :, 1]))
    assert v is not None
    if bias is not None:
        q += bias[: q.dim(2)]
        if k.ndim == 3:  # at rank 4 they are in heads already, and have their biases
            k, v = k + narrow(bias, 0, q.dim(2), k.dim(2)), v + bias[q.dim(2) + k.dim(2) :]
    q, k, v = (x if x.ndim == 4 else _in_heads(x, num_heads) for x in (q, k, v))
    if past_k is not None and past_v is not None:
        k, v = concat([past_k, k], 2), concat([past_v, v], 2)
    if mask is not None:
        penalty = where(_visible(mask, k), q.graph.literal(0, q.dtype), mask_filter_value)
        score_bias = penalty if score_bias is None else score_bias + penalty
    if unidirectional:
        past = 0 if past_k is None else past_k.dim(2)
        rows = iota(q.dim(2), q).expand_dims(1)
        # ONNX Runtime hides nothing from the last query, also where there are more new keys.
        seen = (iota(k.dim(2), q) <= rows + past) | rows.eq(q.dim(2) - 1)
        score_bias = seen if score_bias is None else where(seen, score_bias, -math.inf)
    return [_joined(Attention(scale or None)(q, k, v, score_bias)), k, v]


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


def _rotated(
    x: SDVariable, positions: SDVariable, cos: SDVariable, sin: SDVariable, interleaved: int
) -> SDVariable:
    """Turns pairs of the leading features of [N, heads, length, features] by their positions."""
    half = cos.dim(1)
    cos, sin = (Gather()(table, positions).expand_dims(1) for table in (cos, sin))
    head, rest = split_sizes(x, 3, [2 * half, x.dim(3) - 2 * half])
    a, b = (head[..., ::2], head[..., 1::2]) if interleaved else split_sizes(head, 3, [half] * 2)
    turned = Stack(4 if interleaved else 3)(a * cos - b * sin, b * cos + a * sin)
    return concat([turned.reshape(head.sizes), rest], 3)


@translation("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: SDVariable,
    positions: SDVariable,
    cos: SDVariable,
    sin: SDVariable,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> SDVariable:
    require_unused(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rotary_embedding_dim:
        cos, sin = (narrow(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    heads = x if x.ndim == 4 else _in_heads(x, num_heads or x.dim(2) // (2 * cos.dim(1)))
    if positions.ndim < 2:  # only the first position
        positions = positions.reshape(1, 1) + iota(heads.dim(2), x)
    y = _rotated(heads, positions, cos, sin, interleaved)
    return _joined(y) if x.ndim == 3 else y


@translation("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: SDVariable,
    k: SDVariable | None,
    v: SDVariable | None,
    past_k: SDVariable | None,
    past_v: SDVariable | None,
    last_positions: SDVariable,
    total: SDVariable,
    cos: SDVariable | None = None,
    sin: SDVariable | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,  # only bears on inputs that are not supported
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[SDVariable]:
    """Each row's new keys follow its own old ones, in a cache that may have room to spare."""
    require_unused(
        bidirectional_mode=not causal,
        k_quant_type=k_quant_type != "NONE",
        qk_output=qk_output,
        sliding_window_cache=sliding_window_cache,
        smooth_softmax=smooth_softmax > 0,
        v_quant_type=v_quant_type != "NONE",
    )
    if do_rotary and (cos is None or sin is None):
        raise ArgumentError("do_rotary needs cos_cache and sin_cache.")
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split_sizes(_in_heads(q, sum(counts)), 1, counts)
    else:
        q, k, v = _in_heads(q, num_heads), _in_heads(k, kv_num_heads), _in_heads(v, kv_num_heads)
    length, room = q.dim(2), as_dim(total)
    old = last_positions.cast_to(INT64).reshape(-1, 1) + 1 - length
    old = where(total.cast_to(INT64).reshape(()).eq(length), 0, old)  # a prompt, perhaps padded
    positions = old + iota(length, q)
    if do_rotary and cos is not None and sin is not None:
        q, k = (_rotated(x, positions, cos, sin, rotary_interleaved) for x in (q, k))

    def cached(past: SDVariable | None, new: SDVariable) -> SDVariable:
        past = narrow(new, 2, 0, 0) if past is None else past
        cache = pad_axis(past, 2, 0, larger(room - past.dim(2), 0))
        is_old = iota(cache.dim(2), q).expand_dims(1) < old.reshape(-1, 1, 1, 1)
        return Scatter(2, batch_axes=1)(where(is_old, cache, 0), positions, new)

    k, v = cached(past_k, k), cached(past_v, v)
    wide_q, wide_k, wide_v = (x.cast_to(working_type(x.dtype)) for x in (q, k, v))
    scores = _scores(wide_q, wide_k, scale)
    scores = softcap * tanh(scores / softcap) if softcap > 0 else scores
    age = positions.expand_dims((1, 3)) - iota(k.dim(2), q)
    seen = (age >= 0) & (age < local_window_size) if local_window_size >= 0 else age >= 0
    y = Softmax()(where(seen, scores, -math.inf)) @ _shared_by(wide_v, num_heads)
    return [_joined(y).cast_to(q.dtype), k, v]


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
