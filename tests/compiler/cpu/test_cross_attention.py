"""Attention from a decoder's new tokens to an encoder's keys and values, which are fed."""

import numpy as np
import pytest
import scipy.special

import samediff
from samediff.ops.nn.attention import Attention


def spelled_out(q, k, v, mask):
    return q.graph.nn.softmax(q @ k.permute(0, 1, 3, 2) / 4 + mask) @ v


def heads_in_the_batch(attend):
    """As older exports of Whisper and BART have it."""

    def merged(q, k, v, mask):
        mask = mask.broadcast_to([q.dim(0), 3, 1, k.dim(2)])
        y = attend(*(x.reshape([x.dim(0) * 3, *x.sizes[2:]]) for x in (q, k, v, mask)))
        return y.reshape(q.sizes)

    return merged


FORMS = {
    "spelled-out": spelled_out,
    "one-op": Attention(),
    "merged": heads_in_the_batch(
        lambda q, k, v, mask: q.graph.nn.softmax(q @ k.permute(0, 2, 1) / 4 + mask) @ v
    ),
    "merged-op": heads_in_the_batch(Attention()),
}


@pytest.mark.parametrize("attend", FORMS.values(), ids=FORMS)
def test_the_keys_are_read_where_they_lie(attend, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    graph, rng = samediff.SameDiff(threads=2), np.random.default_rng(0)

    def shapes(batch, queries, keys):
        cache = batch, 3, keys, 16
        return {"q": (batch, 3, queries, 16), "k": cache, "v": cache, "mask": (batch, 1, 1, keys)}

    declared = shapes("batch", "queries", "keys")
    y = attend(*map(graph.placeholder, declared, declared.values()))

    for sizes in [(1, 2, 0), (1, 9, 0), (2, 11, 70), (2, 1, 150)]:
        feeds = {name: rng.standard_normal(shape, "f4") for name, shape in shapes(*sizes).items()}
        q, k, v, mask = feeds.values()
        scores = q @ k.swapaxes(2, 3) / 4 + mask
        expected = (scipy.special.softmax(scores, -1) if scores.size else scores) @ v
        np.testing.assert_allclose(y.eval(feeds), expected, atol=1e-5, strict=True)
    kinds = {step.kind for step in graph.explain(feeds, [y]).kernels}
    assert kinds - {"loop", "reduction"} == {"attention"}
