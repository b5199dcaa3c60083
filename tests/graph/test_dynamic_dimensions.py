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


@pytest.mark.parametrize("batch", [None, -1, "batch"])
def test_calculate_output_shape_takes_what_a_placeholder_does(batch):
    (shape,) = samediff.ops.Im2col(kh=2, kw=2).calculate_output_shape([batch, 1, 4, 5])
    assert shape[1:] == (1, 2, 2, 3, 4)
    assert str(shape[0]) == ("batch" if batch == "batch" else "?")


@pytest.mark.parametrize("name", ["add", "true_divide"])
def test_a_name_is_one_size_in_all_the_shapes(name):
    assert samediff.make_op(name).calculate_output_shape(("n", 3), ("n", 1)) == [("n", 3)]


@pytest.mark.parametrize("shape", [None, 3])
def test_calculate_output_shape_refuses_what_is_no_shape(shape):
    with pytest.raises(samediff.SameDiffError, match="a sequence of sizes"):
        samediff.make_op("add").calculate_output_shape(shape, (3,))
