"""A list that points into its tensor stays right while other values come and go in memory."""

import numpy as np
import pytest

import samediff
from samediff.ops.control.lists import Pop, Push, StackList, UnstackList, empty_list_for

X = np.random.default_rng(0).standard_normal((3, 128, 128), np.float32)


def later(graph, x):
    """Zeros, by way of values that would take the memory of one that had ended."""
    for _ in range(3):
        x = graph.math.tanh(x @ x)
    return x[0] * 0


def popped(graph, items, zeros):
    return Pop().outputs(items)[1] + zeros


def stacked(graph, items, zeros):
    return StackList()(Push()(items, zeros))[2]


def nested(graph, items, zeros):
    outer = Push()(empty_list_for(graph, items.type), items)
    return popped(graph, Pop().outputs(outer)[1], zeros)


def carried(graph, items, zeros):
    state = [graph.constant(None, np.int64(1)), items, zeros]
    return graph.while_loop(
        state, lambda n, *_: n > 0, lambda n, rest, _: (n - 1, *Pop().outputs(rest))
    )[2]


def unstacked_again(graph, items, zeros):
    rows = UnstackList()(Pop().outputs(items)[1])
    zeros = later(graph, zeros.broadcast_to(X.shape) + 1)
    return StackList()(Push()(rows, zeros[0]))[:128]


@pytest.mark.parametrize("read", [popped, stacked, nested, carried, unstacked_again])
def test_a_slice_is_read_long_after_its_tensor(read):
    graph = samediff.SameDiff()
    x = graph.placeholder("x", X.shape)
    items = UnstackList()(x * 2)
    y = read(graph, items, later(graph, x))
    np.testing.assert_array_equal(y.eval({"x": X}), 2 * X[-1])


def test_a_list_that_is_an_output_has_its_own_copy():
    graph = samediff.SameDiff()
    x = graph.placeholder("x", X.shape)
    items = UnstackList()(x * 2)
    found = graph.output({"x": X}, [items, later(graph, x)])[items.name]
    np.testing.assert_array_equal(list(found), 2 * X)
