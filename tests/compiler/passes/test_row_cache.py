"""A row's costly terms wait in the result's memory, and must never take a finished one's place."""

import numpy as np
import pytest

import samediff

SIDE = 41
# The numerator, from the powers and from a vector that is repeated along each row.
NUMERATORS = [
    pytest.param(lambda powers, _: powers, id="softmax"),
    pytest.param(lambda powers, _: powers.T, id="transposed"),
    pytest.param(lambda powers, _: powers[:, ::-1], id="reversed"),
    pytest.param(lambda powers, pairs: powers * pairs.reshape([-1])[:SIDE], id="row-in-two-parts"),
]


@pytest.mark.parametrize("numerator", NUMERATORS)
def test_powers_divided_by_their_rows_total(numerator):
    rng, graph = np.random.default_rng(0), samediff.SameDiff()
    feeds = {"x": rng.random((SIDE, SIDE), "f4"), "scales": rng.random((SIDE, 1), "f4")}
    x, scales = (graph.placeholder(name, array.shape) for name, array in feeds.items())
    powers = graph.math.exp(x)
    y = numerator(powers, scales.broadcast_to([SIDE, 2])) / powers.sum(-1, keepdims=True)

    # With other readers of `x`, each use of the powers computes them anew.
    found, *_ = graph.output(feeds, [y, x * 2, x + 1]).values()

    powers = np.exp(feeds["x"])
    expected = numerator(powers, feeds["scales"].repeat(2, 1)) / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
