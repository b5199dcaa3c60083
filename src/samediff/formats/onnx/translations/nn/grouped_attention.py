"""Microsoft's GroupQueryAttention, which keeps a cache, and the rotary embedding that it has."""

from __future__ import annotations

from samediff.core.checks import may_be_equal
from samediff.core.dtypes import INT64
from samediff.core.errors import ArgumentError, ShapeError
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.nn.attention import in_heads, joined
from samediff.formats.onnx.translations.operands import require_unused
from samediff.formats.operands import require_rank
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dim, larger
from samediff.ops.nn.grouped_attention import GroupedAttention
from samediff.ops.nn.normalization import RmsNorm
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.slicing import Reverse, Slice, concat, narrow, split_sizes
from samediff.ops.tensors.creation import iota


def _rotated(
    x: SDVariable, positions: SDVariable, cos: SDVariable, sin: SDVariable, interleaved: int
) -> SDVariable:
    """Turns pairs of the leading features of [N, heads, length, features] by their positions."""
    half, axis = cos.dim(1), 4 if interleaved else 3
    cos, sin = (Gather()(table, positions).expand_dims((1, axis)) for table in (cos, sin))
    head, rest = split_sizes(x, 3, [2 * half, x.dim(3) - 2 * half])
    pairs = head.reshape([*x.sizes[:3], *((half, 2) if interleaved else (2, half))])
    signs = x.graph.literal([-1, 1] if interleaved else [[-1], [1]], sin.dtype)
    turned = (pairs * cos + Reverse((axis,))(pairs) * (sin * signs)).reshape(head.sizes)
    return turned if rest.dims[3] == 0 else concat([turned, rest], 3)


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
    heads = x if x.ndim == 4 else in_heads(x, num_heads or x.dim(2) // (2 * cos.dim(1)))
    if positions.ndim < 2:  # only the first position
        positions = positions.reshape(1, 1) + iota(heads.dim(2), x)
    y = _rotated(heads, positions, cos, sin, interleaved)
    return joined(y) if x.ndim == 3 else y


def _only_appends(
    past: SDVariable | None, new: SDVariable, last_positions: SDVariable, total: SDVariable
) -> bool:
    """Whether the sizes alone show that every row's cache is full, with no room to spare."""
    lasts, totals = last_positions.tensor_type.known, total.tensor_type.known
    if past is None or lasts is None or totals is None:
        return False
    count = past.dims[2] + new.dims[2]
    return all(n == count - 1 for n in lasts.flat) and all(n == count for n in totals.flat)


def _like(past: SDVariable | None, new: SDVariable) -> SDVariable:
    """The past, with the sizes of the new where its file leaves them open."""
    if past is None:
        return narrow(new, 2, 0, 0)
    require_rank("N, heads, length, width", past)
    for axis in (0, 1, 3):
        if not may_be_equal(past.dims[axis], new.dims[axis]):
            raise ShapeError(
                f"axis {axis} of its cache has size {past.dims[axis]}, and must have "
                f"{new.dims[axis]}."
            )
    return Slice((1,) * 4)(past, [0] * 4, [new.dim(0), new.dim(1), past.dim(2), new.dim(3)])


def _written(cache: SDVariable, new: SDVariable, first: SDVariable) -> SDVariable:
    """`cache` with the new rows from each of `first` [N, 1] on, and zeros after them."""
    is_old = iota(cache.dim(2), new).expand_dims(1) < first.expand_dims((2, 3))
    return Scatter(2, batch_axes=1)(where(is_old, cache, 0), first + iota(new.dim(2), new), new)


def _evicted(count: SDVariable, capacity: Dim, window: int) -> SDVariable:
    """How many of `count` positions a sliding cache has dropped. It drops all it can when full."""
    batch = capacity - window + 1
    return (maximum(count - capacity, 0) + batch - 1) // batch * batch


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
    position_ids: SDVariable | None = None,
    bias: SDVariable | None = None,
    sinks: SDVariable | None = None,
    k_scale: SDVariable | None = None,
    v_scale: SDVariable | None = None,
    q_gain: SDVariable | None = None,
    k_gain: SDVariable | None = None,
    query_counts: SDVariable | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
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
        k_quant_type=k_quant_type != "NONE",
        k_scale=k_scale,
        qk_output=qk_output,
        v_quant_type=v_quant_type != "NONE",
        v_scale=v_scale,
    )
    if do_rotary and (cos is None or sin is None):
        raise ArgumentError("do_rotary needs cos_cache and sin_cache.")
    if sliding_window_cache and local_window_size < 1:
        raise ArgumentError("sliding_window_cache needs a local_window_size.")
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split_sizes(in_heads(q, sum(counts)), 1, counts)
    else:
        q, k, v = in_heads(q, num_heads), in_heads(k, kv_num_heads), in_heads(v, kv_num_heads)
    if q_gain is not None:
        q = RmsNorm(epsilon=q_norm_epsilon or qk_norm_epsilon)(q, q_gain)
    if k_gain is not None:
        k = RmsNorm(epsilon=k_norm_epsilon or qk_norm_epsilon)(k, k_gain)

    batch, length, window = q.dim(0), q.dim(2), local_window_size
    lengths = last_positions.cast_to(INT64).reshape([batch, 1]) + 1
    pasts = _like(past_k, k), _like(past_v, v)
    appends = _only_appends(past_k, k, last_positions, total)
    if query_counts is not None:
        appends, old = False, lengths - query_counts.cast_to(INT64).reshape([batch, 1])
    elif appends:
        old = lengths - length
    else:  # a prompt may be padded
        old = where(total.cast_to(INT64).reshape(()).eq(length), 0, lengths - length)
    positions = old + iota(length, q)
    if do_rotary and cos is not None and sin is not None:
        angles = positions if position_ids is None else position_ids.cast_to(INT64)
        q, k = (_rotated(x, angles, cos, sin, rotary_interleaved) for x in (q, k))
    ends = positions + 1 if causal else lengths

    def with_room(past: SDVariable, room: Dim) -> SDVariable:
        return pad_axis(past, 2, 0, larger(room - past.dim(2), 0))

    if sliding_window_cache:
        capacity = larger(pasts[0].dim(2), window)
        before, after = (_evicted(count, capacity, window) for count in (old, lengths))
        staged = (with_room(past, capacity + length) for past in pasts)
        k, v = (_written(cache, new, old - before) for cache, new in zip(staged, (k, v)))
        kept = minimum(after - before + iota(capacity, q), k.dim(2) - 1)
        presents, ends = [Gather(2, batch_axes=1)(x, kept) for x in (k, v)], ends - before
        if bias is not None:
            columns = minimum(before + iota(k.dim(2), q), bias.dim(3) - 1)
            bias = Gather(3, batch_axes=1)(bias.broadcast_to([batch, *bias.sizes[1:]]), columns)
    else:
        k, v = presents = [
            concat([past, new], 2)
            if appends
            else _written(with_room(past, as_dim(total)), new, old)
            for past, new in zip(pasts, (k, v))
        ]
        if bias is not None:  # it has nothing for the spare room
            bias = pad_axis(bias, 3, 0, k.dim(2) - bias.dim(3))
    starts = ends - window if window >= 0 else q.graph.literal([[0]])
    if sinks is None and smooth_softmax > 0:
        sinks = q.graph.literal(0, q.dtype).broadcast_to([num_heads])
    y = GroupedAttention(scale or None, max(softcap, 0.0))(q, k, v, starts, ends, bias, sinks)
    return [y.permute(0, 2, 1, 3).reshape([batch, length, num_heads * v.dim(3)]), *presents]
