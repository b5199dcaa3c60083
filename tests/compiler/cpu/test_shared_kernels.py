"""Layers that repeat share a kernel, and layers that merely look alike do not."""

import numpy as np
import pytest

import samediff
from samediff.compiler.cpu import backend
from samediff.compiler.cpu.gemm.spec import SmallKGemmSpec

X = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
Y = np.random.default_rng(1).normal(size=(8, 8)).astype(np.float32)


def test_a_repeated_layer_is_written_once(monkeypatch, no_cached_programs):
    written, emit = [], backend.EMITTERS[SmallKGemmSpec]
    monkeypatch.setitem(backend.EMITTERS, SmallKGemmSpec, lambda *a: written.append(a) or emit(*a))
    weights = np.random.default_rng(2).normal(size=(4, 8, 8)).astype(np.float32)
    graph = samediff.SameDiff()
    y, expected = graph.placeholder("x", ("rows", 8)), X
    for number, w in enumerate(weights):
        y, expected = y @ graph.constant(f"w{number}", w), expected @ w
    np.testing.assert_allclose(graph.output({"x": X}, [y])[y.name], expected, atol=1e-4)
    assert len(written) == 1


def test_small_weights_of_different_sizes_are_packed_by_one_function(
    monkeypatch, no_cached_programs
):
    copies, emit = [], backend.emit_plain_copy
    monkeypatch.setattr(
        backend, "emit_plain_copy", lambda *a: copies.append(emit(*a)) or copies[-1]
    )
    graph, rng = samediff.SameDiff(), np.random.default_rng(3)
    y, expected = graph.placeholder("x", ("rows", 8)), X
    for number, shape in enumerate([(8, 192), (192, 384), (384, 192)]):
        w = rng.normal(0, 0.1, shape).astype(np.float32)
        y, expected = y @ graph.constant(f"w{number}", w), expected @ w
    np.testing.assert_allclose(graph.output({"x": X}, [y])[y.name], expected, atol=1e-4)
    assert len(copies) == 3
    assert len({copy.function for copy in copies}) == 1


@pytest.mark.parametrize(
    "pair",
    [
        lambda x, y: (x - y, y - x),
        lambda x, y: (x * x, x * y),
        lambda x, y: (x * y + x, x * y + y),
        lambda x, y: (x + 1, y + 2),
        lambda x, y: (x * 0.0, x * -0.0),
        lambda x, y: (x[:4] + 1, y[4:] + 1),
        lambda x, y: (x.sum(0), y.sum(1)),
    ],
)
@pytest.mark.parametrize("shape", [(8, 8), ("rows", "columns")])
def test_lookalikes_keep_their_own_results(pair, shape):
    graph = samediff.SameDiff()
    outputs = pair(graph.placeholder("x", shape), graph.placeholder("y", shape))
    results = graph.output({"x": X, "y": Y}, outputs)
    for y, expected in zip(outputs, pair(X, Y)):
        np.testing.assert_allclose(results[y.name], expected, atol=1e-5)
        np.testing.assert_array_equal(np.signbit(results[y.name]), np.signbit(expected))
