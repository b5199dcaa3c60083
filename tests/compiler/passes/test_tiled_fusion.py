import numpy as np
import pytest

import samediff
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import positions_along

rng = np.random.default_rng(0)


def attention(graph, batch, length, extra):
    q, k, v = (graph.placeholder(name, (batch, 4, length, 10)) for name in "qkv")
    scores = q @ k.permute(0, 1, 3, 2) / 3
    scores += graph.placeholder("mask", (batch, 1, 1, length))
    weights = graph.nn.softmax(extra(scores), name="weights")
    return (weights @ v).permute(0, 2, 1, 3).reshape([q.dim(0), q.dim(2), 40])


def feeds_for(batch, length):
    shapes = dict.fromkeys("qkv", (batch, 4, length, 10)) | {"mask": (batch, 1, 1, length)}
    return {name: rng.standard_normal(shape, dtype=np.float32) for name, shape in shapes.items()}


def kinds(graph, feeds, outputs):
    return [step.kind for step in graph.explain(feeds, outputs).kernels]


# What else happens to the scores, and whether a slab of them is enough for that.
EXTRAS = [
    pytest.param(lambda s: s, True, id="plain"),
    pytest.param(lambda s: s.graph.math.tanh(s) * s.mean(-1, keepdims=True), True, id="rows"),
    pytest.param(lambda s: s - s.mean(-2, keepdims=True), True, id="columns"),
    pytest.param(lambda s: s * s.permute(0, 1, 3, 2), True, id="transposed"),
    pytest.param(lambda s: s * s[:, ::-1], False, id="other-head"),
    pytest.param(lambda s: s - s.max(1, keepdims=True), False, id="all-heads"),
]


@pytest.mark.parametrize(("extra", "is_cut"), EXTRAS)
@pytest.mark.parametrize(("batch", "length"), [(3, 101), ("batch", "length")])
def test_attention_and_its_gradients(extra, is_cut, batch, length, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    graphs = [samediff.SameDiff(backend=name, threads=3) for name in ("compiled", "reference")]
    outputs = []
    for graph in graphs:
        y = attention(graph, batch, length, extra)
        outputs.append([y, *graph.grad((y * y).sum(), [graph[name] for name in "qkv"])])

    for sizes in [(3, 101)] if batch == 3 else [(1, 1), (0, 5), (2, 0), (1, 49), (2, 7), (3, 200)]:
        feeds = feeds_for(*sizes)
        found, expected = (graph.output(feeds, ys).values() for graph, ys in zip(graphs, outputs))
        for a, b in zip(found, expected):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)
    if is_cut:
        assert "tiled" in kinds(graphs[0], feeds, outputs[0])


def test_neither_pass_stores_the_scores(cpu_level):
    graph, feeds = samediff.SameDiff(), feeds_for(2, 200)
    y = attention(graph, 2, 200, lambda scores: scores)
    outputs = [y, *graph.grad((y * y).sum(), [graph[name] for name in "qkv"])]

    plan = graph.explain(feeds, outputs)

    assert max(step.bytes for step in plan.kernels) < 2 * 4 * 200 * 200 * 4


@pytest.mark.parametrize(("batch", "length"), [(1, 1000), ("batch", "length")])
def test_the_gradients_of_a_long_text_are_summed_over_tiles(batch, length):
    feeds, found = feeds_for(1, 1000), []
    for options in {"backend": "reference"}, {"threads": 1}, {"threads": 3}:
        graph = samediff.SameDiff(**options)
        y = attention(graph, batch, length, lambda scores: scores)
        outputs = graph.grad((y * y).sum(), [graph[name] for name in "qkv"])
        found.append(list(graph.output(feeds, outputs).values()))

    np.testing.assert_allclose(found[1], found[0], atol=1e-5)
    np.testing.assert_array_equal(found[1], found[2])


@pytest.mark.parametrize(("batch", "length"), [(1, 300), ("batch", "length")])
def test_both_passes_make_the_same_causal_and_dropout_masks(batch, length, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    feeds, found = feeds_for(1, 300), []
    for backend in "reference", "compiled":
        graph = samediff.SameDiff(backend=backend)
        q, k, v = (graph.placeholder(name, (batch, 4, length, 10)) for name in "qkv")
        scores = q @ k.permute(0, 1, 3, 2)
        is_past = positions_along(scores, -1) <= positions_along(scores, -2)
        is_seen = is_past & (graph.placeholder("mask", (batch, 1, 1, length)) > -1)
        weights = graph.nn.softmax(scores + where(is_seen, np.float32(0), np.float32(-50)))
        y = graph.nn.dropout(weights, 0.3, training=True, seed=1) @ v
        outputs = [y, *graph.grad((y * y).sum(), [q, k, v])]
        found.append(list(graph.output(feeds, outputs).values()))

    np.testing.assert_allclose(found[1], found[0], rtol=1e-3, atol=1e-3)
    assert max(step.bytes for step in graph.explain(feeds, outputs).kernels) < 4 * 300 * 300 * 4


def test_weights_that_are_asked_for_are_stored():
    graph, feeds = samediff.SameDiff(), feeds_for(2, 60)
    y = attention(graph, 2, 60, lambda scores: scores)
    powers = np.exp(feeds["q"] @ feeds["k"].swapaxes(2, 3) / 3 + feeds["mask"])

    found = graph.output(feeds, ["weights", y])

    np.testing.assert_allclose(found["weights"], powers / powers.sum(-1, keepdims=True), rtol=1e-4)


def test_products_with_unequal_batch_axes_may_meet(monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    shapes = {"q": (2, 8, 144, 4), "k": (2, 8, 4, 144), "v": (2, 8, 144, 4)}
    shapes |= {"a": (2, 8, 2), "b": (2, 2, 144)}
    feeds = {name: rng.standard_normal(shape, dtype=np.float32) for name, shape in shapes.items()}

    def gated(math, q, k, v, a, b):
        return (math.exp(a @ b)[..., None] * math.tanh(q @ k)) @ v

    graph = samediff.SameDiff()
    y = gated(graph.math, *map(graph.placeholder, shapes, shapes.values()))

    expected = gated(np, *feeds.values())
    np.testing.assert_allclose(y.eval(feeds), expected, atol=1e-5 * np.abs(expected).max())
