"""Inputs that ONNX forbids, but that ONNX Runtime runs and exporters count on."""

import numpy as np
import pytest
from formats.onnx.models import assert_matches, normal, parsed, single_node

import samediff

CONCAT = parsed(
    "(float[a, 2, b] past, float[c, 2, d] keys) => (float[?, ?, ?] y) {"
    "joined = Concat<axis = 2>(past, keys) y = Softmax(joined) }"
)


def test_concat_ignores_the_other_sizes_of_an_empty_operand(backend):
    for past, keys in [(3, 4), (3, 5)], [(1, 0), (3, 5)], [(3, 5), (0, 0)]:
        feeds = {"past": normal(past[0], 2, past[1]), "keys": normal(keys[0], 2, keys[1])}
        assert_matches(CONCAT, feeds, backend)


def test_concat_still_refuses_operands_that_hold_something(backend):
    graph = samediff.load(CONCAT, backend=backend)
    with pytest.raises(samediff.SameDiffError, match="may differ only on axis 2"):
        graph.output({"past": normal(1, 2, 1), "keys": normal(3, 2, 5)})


POOLS = [
    ("MaxPool", {"kernel_shape": [4, 2], "strides": [2, 2]}),
    ("MaxPool", {"kernel_shape": [4, 2], "strides": [1, 1]}),
    ("MaxPool", {"kernel_shape": [6, 2], "strides": [2, 2], "ceil_mode": 1}),
    ("AveragePool", {"kernel_shape": [7, 7], "strides": [7, 7]}),
    (
        "AveragePool",
        {"kernel_shape": [6, 1], "strides": [2, 1], "pads": [1, 0, 1, 0], "count_include_pad": 1},
    ),
    ("LpPool", {"kernel_shape": [5, 3], "strides": [3, 1]}),
]


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("op_type", "attributes"), POOLS)
def test_a_pool_may_be_wider_than_its_input(op_type, attributes, is_dynamic, backend):
    model, feeds = single_node(op_type, [normal(2, 3, 3, 5)], attributes)
    if is_dynamic:
        model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    assert_matches(model, feeds, backend)


def test_a_pool_that_is_far_too_wide_is_refused():
    model, _ = single_node("MaxPool", [normal(1, 1, 3)], {"kernel_shape": [7], "strides": [2]})
    with pytest.raises(samediff.SameDiffError, match="does not fit"):
        samediff.load(model)


def test_the_gradient_of_a_wide_pool_reaches_what_it_covers():
    model, feeds = single_node(
        "AveragePool", [normal(1, 1, 4)], {"kernel_shape": [5], "strides": [5]}
    )
    graph = samediff.load(model)

    np.testing.assert_array_equal(graph.grad("y0", ["x0"])[0].eval(feeds), np.full((1, 1, 4), 0.25))
