"""A run that fails gives the reference's message, without the reference's memory."""

import tracemalloc

import numpy as np
import pytest

import samediff

LENGTH = 1024
SCORES_BYTES = 4 * LENGTH**2
Q = np.random.default_rng(0).standard_normal((LENGTH, 8), np.float32)


def attended(g, q):
    return g.nn.softmax(q @ q.T) @ q


def looped(g, q, i):
    def step(n, y):
        return n + 1, attended(g, y) + y[n * i]

    return g.while_loop([0, q], lambda n, _: n < 2, step)[1]


def computed_index(g, q, i):
    """Of three indices that come from the scores, the second is the bad one."""
    for offset in (0, i, 0):
        q = attended(g, q)
        q = q + q[q[:, 0].argmax() + offset]
    return q


def computed_size(g, q, i):
    y = attended(g, q)
    return y[: (y[:, 0] > -1e9).cast_to("int64").sum()][i]


CASES = {
    "index": lambda g, q, i: attended(g, q)[i],
    "index-into-scores": lambda g, q, i: g.nn.softmax(q @ q.T)[i],
    "size": lambda g, q, i: attended(g, q) + q[: LENGTH - i // 2],
    "reshape": lambda g, q, i: attended(g, q).reshape([8 + i, -1]),
    "branch": lambda g, q, i: g.if_cond(i >= 0, lambda: attended(g, q)[i], lambda: q[0]),
    "loop": looped,
    "computed-index": computed_index,
    "computed-size": computed_size,
}


def failure(build, backend):
    """The error of a run with a bad `i`, and the most memory that the run took."""
    graph = samediff.SameDiff(backend=backend, threads=1)
    y = build(graph, graph.placeholder("q", ("n", 8)), graph.placeholder("i", (), "int64"))
    y.eval({"q": Q, "i": 0})
    bad = {"q": Q, "i": LENGTH}
    with pytest.raises(samediff.SameDiffError):
        y.eval(bad)
    tracemalloc.start()
    try:
        with pytest.raises(samediff.SameDiffError) as error:
            y.eval(bad)
        return error.value, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("build", CASES.values(), ids=CASES)
def test_the_cause_is_found_without_the_large_values(build):
    (found, peak), (expected, _) = failure(build, "compiled"), failure(build, "reference")
    assert (type(found), str(found)) == (type(expected), str(expected))
    assert peak < SCORES_BYTES / 4
