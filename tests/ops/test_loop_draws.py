"""A random op inside a loop draws fresh values on each step."""

import numpy as np
import pytest

import samediff


def plainly(graph, draw):
    return draw()


def in_a_branch(graph, draw):
    return graph.if_cond(graph["yes"], draw, lambda: -draw())


def in_an_inner_loop(graph, draw):
    def body(i, drawn):
        return i + 1, graph.concat([drawn, draw()])

    return graph.while_loop([0, np.zeros(0)], lambda i, _: i < 2, body)[1]


@pytest.mark.parametrize("place", [plainly, in_a_branch, in_an_inner_loop])
def test_no_value_comes_twice(place, backend):
    graph = samediff.SameDiff(backend=backend)
    graph.placeholder("yes", (), "bool")

    def body(i, drawn):
        fresh = place(graph, lambda: graph.random.uniform(0, 1, 2, "float64", seed=0))
        return i + 1, graph.concat([drawn, fresh])

    _, drawn = graph.while_loop([0, np.zeros(0)], lambda i, _: i < 3, body)
    values = np.concatenate([drawn.eval({"yes": True}) for _ in range(3)])

    assert len(set(values)) == len(values) >= 18


def test_the_gradient_sees_the_draw_of_each_step(backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.var("x", np.ones(5))

    def body(i, y):
        return i + 1, y * graph.random.normal(shape=5, dtype="float64")

    _, y = graph.while_loop([0, x], lambda i, _: i < 4, body)
    product, gradient = graph.output({}, [y, *graph.grad(y, [x])]).values()

    np.testing.assert_allclose(gradient, product, rtol=1e-12)
