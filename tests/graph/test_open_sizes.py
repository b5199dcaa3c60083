"""Sizes that have no value yet, where a number or a shape is expected."""

import math

import pytest

import samediff


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.reshape(x.shape[0], -1),
        lambda x: x.reshape(2, x.shape[0], 3),
        lambda x: x.graph.fill(x.shape, 1.0),
        lambda x: x[: x.shape[0] - 1],
        lambda x: x / x.shape[0],
        lambda x: x.shape[0] * x,
        lambda x: x.shape[0] * 0.5,
        lambda x: x.shape[0] / 2,
        lambda x: x.shape[0] > 2,
        lambda x: range(x.shape[0]),
        lambda x: math.sqrt(x.shape[0]),
    ],
)
def test_a_named_size_used_as_a_number_points_to_dim(mistake):
    x = samediff.SameDiff().placeholder("x", ("batch", 2, 3))
    with pytest.raises(samediff.SameDiffError, match=r"x\.dim\(axis\)"):
        mistake(x)
