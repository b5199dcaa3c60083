"""Attention on a cache, against ONNX Runtime. The sizes miss the kernels' vectors and blocks."""

import numpy as np
import pytest
from compiler.levels import LEVELS, use_level
from formats.onnx.models import assert_same, normal, run_onnxruntime, single_node

import samediff

GROUPED_INPUTS = [
    *("query", "key", "value", "past_key", "past_value", "last", "total", "cos", "sin"),
    *("positions", "bias", "sinks", "k_scale", "v_scale", "q_gain", "k_gain", "counts"),
]


def grouped(
    length, past, heads=6, groups=2, width=16, batch=1, room=None, given=None, **attributes
):
    room, total = past if room is None else room, past + length
    angles = normal(total + 9, width // 2)
    inputs = {
        "query": normal(batch, length, heads * width),
        "key": normal(batch, length, groups * width, seed=1),
        "value": normal(batch, length, groups * width, seed=2),
        "past_key": normal(batch, groups, room, width, seed=3),
        "past_value": normal(batch, groups, room, width, seed=4),
        "last": np.full(batch, total - 1, np.int32),
        "total": np.int32(total),
        **({"cos": np.cos(angles), "sin": np.sin(angles)} if "do_rotary" in attributes else {}),
        **(given or {}),
    }
    operands = [inputs.get(name) for name in GROUPED_INPUTS]
    while operands[-1] is None:
        operands.pop()
    attributes |= {"num_heads": heads, "kv_num_heads": groups}
    return single_node("com.microsoft.GroupQueryAttention", operands, attributes, outputs=3, fed=6)


SLIDING = {"sliding_window_cache": 1, "local_window_size": 6}
GROUPED = {
    "prompt": grouped(75, 0, batch=2, do_rotary=1),
    "more of a prompt": grouped(11, 70, do_rotary=1, rotary_interleaved=1),
    "token": grouped(1, 530, heads=7, groups=1, width=24),
    "few tokens": grouped(3, 67, heads=2, groups=2, width=40),
    "ragged": grouped(1, 9, batch=2, given={"last": np.int32([9, 4])}),
    "window over a prompt": grouped(150, 0, local_window_size=70, softcap=3.0),
    "window over a token": grouped(1, 90, local_window_size=5, softcap=3.0),
    "bias of a prompt": grouped(13, 0, batch=2, given={"bias": normal(1, 6, 13, 13)}),
    "bias of a token": grouped(1, 20, batch=2, given={"bias": normal(2, 1, 1, 21)}),
    "sinks of a prompt": grouped(13, 0, given={"sinks": 3 * normal(6)}),
    "sinks of a token": grouped(1, 3, given={"sinks": 3 * normal(6)}),
    "smooth": grouped(5, 0, smooth_softmax=1),
    "positions": grouped(1, 5, batch=2, do_rotary=1, given={"positions": np.int64([[2], [11]])}),
    "both ways": grouped(9, 0, causal=0),
    "sliding prompt": grouped(21, 0, room=6, do_rotary=1, **SLIDING),
    "sliding token": grouped(1, 30, room=6, given={"bias": normal(1, 1, 1, 31)}, **SLIDING),
}


@pytest.mark.parametrize("name", GROUPED)
def test_group_query_attention_matches_onnxruntime(name, backend):
    model, feeds = GROUPED[name]
    actual = samediff.load(model, backend=backend).output(feeds)
    assert_same(list(actual.values()), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", ["token", "bias of a prompt"])
def test_the_kernels_stay_in_bounds_on_each_cpu(name, level, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    use_level(level, monkeypatch)
    model, feeds = GROUPED[name]
    assert_same(list(samediff.load(model).output(feeds).values()), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("model", "feeds", "queries", "rows"),
    [
        (*grouped(1, 4, room=9, given={"bias": normal(1, 1, 1, 5)}), 1, 5),
        (*grouped(5, 12, room=9, **SLIDING), 5, 9),
        (*grouped(3, 7, room=9, **SLIDING), 3, 6),
        (*grouped(6, 4, given={"last": np.int32([7]), "counts": np.int32([4])}), 4, 8),
    ],
    ids=["spare room", "sliding and full", "sliding with room", "padded queries"],
)
def test_what_is_specified_of_a_roomy_cache_matches(model, feeds, queries, rows, backend):
    def specified(y, keys, values):
        return [y[:, :queries], keys[:, :, :rows], values[:, :, :rows]]

    actual = samediff.load(model, backend=backend).output(feeds).values()
    assert_same(specified(*actual), specified(*run_onnxruntime(model, feeds)))


def test_gains_normalise_each_head_of_queries_and_keys(backend):
    gains = {"q_gain": normal(16, seed=5), "k_gain": normal(16, seed=6)}
    model, feeds = grouped(5, 3, do_rotary=1, given=gains)
    plain, normalised = grouped(5, 3, do_rotary=1)
    for name, gain in zip(("x0", "x1"), gains.values()):
        heads = feeds[name].reshape(-1, 16)
        heads = heads / np.sqrt((heads**2).mean(1, keepdims=True) + 1e-6) * gain
        normalised[name] = heads.reshape(feeds[name].shape)
    actual = samediff.load(model, backend=backend).output(feeds)
    assert_same(list(actual.values()), run_onnxruntime(plain, normalised))


def test_the_gradient_passes_through_sinks_and_windows():
    model, feeds = grouped(6, 2, given={"sinks": normal(6)}, local_window_size=3, do_rotary=1)
    nudge = 0.01 * normal(*feeds["x1"].shape, seed=9)
    up, down = (run_onnxruntime(model, feeds | {"x1": feeds["x1"] + d})[0] for d in (nudge, -nudge))
    slopes = samediff.load(model).calculate_gradients(feeds, ["x1"], loss="y0")["x1"]
    assert (slopes * nudge).sum() == pytest.approx((up - down).sum() / 2, rel=0.01)


@pytest.mark.parametrize("beams", [None, np.int32([[[0, 1, 1, 0, 0, 0], [1, 1, 0, 1, 1, 1]]])])
def test_multi_head_attention_writes_into_a_shared_cache(beams, backend):
    new = [normal(2, 1, 32, seed=seed) for seed in range(3)]
    caches = [normal(2, 2, 6, 16, seed=seed) for seed in (3, 4)]
    sources = np.arange(2)[:, None].repeat(3, 1) if beams is None else beams[0, :, :3]
    pasts = [x[sources, :, np.arange(3)].transpose(0, 2, 1, 3) for x in caches]

    def node(*rest):
        inputs = [*new, None, None, None, *rest]
        return single_node(
            "com.microsoft.MultiHeadAttention", inputs, {"num_heads": 2}, outputs=3, fed=5
        )

    expected, *presents = run_onnxruntime(*node(*pasts))
    model, feeds = node(*caches, np.int32([3]), *([] if beams is None else [beams]))
    actual = samediff.load(model, backend=backend).output(feeds)
    written = [x.copy() for x in caches]
    for cache, present in zip(written, presents):
        cache[:, :, 3] = present[:, :, 3]
    assert_same(list(actual.values()), [expected, *written])
