"""The programs of a graph share what they make of its weights."""

import itertools
import mmap
import tracemalloc

import numpy as np
import pytest

import samediff
from samediff.backends.allocation import adjacent_bytes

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


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
def test_a_dropped_part_frees_its_own_pages_alone():
    counts = [5000, 0, 2**24 + 1, 70, 9000]
    parts = adjacent_bytes(counts)
    assert [len(part) for part in parts] == counts
    for number, part in enumerate(parts):
        part[:] = number + 1
    memory, view = np.frombuffer(parts[0].base.obj, np.uint8), parts[4][1:]
    del part, parts[4], parts[2]
    for kept, number in ((parts[0], 1), (parts[2], 4), (view, 5)):
        np.testing.assert_array_equal(kept, number)
    assert np.count_nonzero(memory == 3) < 2 * mmap.PAGESIZE
