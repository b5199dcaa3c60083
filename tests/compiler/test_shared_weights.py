"""The programs of a graph share what they make of its weights."""

import itertools
import tracemalloc

import numpy as np
import pytest

import samediff

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 320, 320), np.float32) / 16
X = RNG.standard_normal((5, 320), np.float32)
FEEDS = {"x": X}


@pytest.fixture
def graph():
    tracemalloc.start()
    graph = samediff.SameDiff(threads=1)
    h = graph.placeholder("x", ("n", 320)).mmul(graph.constant("a", A), name="h")
    y = h.mmul(graph.constant("b", B), name="y")
    y.neg(name="negated")
    yield graph
    tracemalloc.stop()


def copies():
    """How many arrays of a weight's size have been made, and are still there."""
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
    return sum(A.nbytes <= trace.size < 1.2 * A.nbytes for trace in traces)


def check(graph, names, a=A, b=B):
    expected = {"h": X @ a, "y": X @ a @ b, "negated": -X @ a @ b}
    for name, found in graph.output(FEEDS, names).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-4)


def test_each_weight_is_packed_once_for_all_lists_of_outputs(graph):
    check(graph, ["h"])
    assert copies() == 3
    for names in (["h", "y"], ["y", "h"], ["negated"]):
        check(graph, names)
    assert copies() == 4


def test_no_program_reads_or_keeps_an_old_weight(graph):
    for scale, names in zip(range(1, 7), itertools.cycle([["h", "y"], ["y", "h"], ["negated"]])):
        graph["b"].value = scale * B
        check(graph, names, b=scale * B)
        assert copies() == 4


@pytest.mark.parametrize(
    "functions",
    [
        pytest.param([lambda a, b: a, lambda a, b: b, lambda a, b: a.T], id="weights"),
        pytest.param([lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a - a.T], id="wiring"),
        pytest.param([lambda a, b: a * X[0], lambda a, b: a * X[1]], id="literals"),
    ],
)
def test_what_is_computed_otherwise_is_not_shared(functions):
    graph = samediff.SameDiff(threads=1)
    x, a, b = graph.placeholder("x", ("n", 320)), graph.var("a", A), graph.var("b", B)
    for f in functions:
        np.testing.assert_allclose((x @ f(a, b)).eval(FEEDS), X @ f(A, B), atol=1e-4)
