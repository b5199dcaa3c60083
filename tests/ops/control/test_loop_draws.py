"""A random op inside a loop draws fresh values on each step."""

from dataclasses import dataclass

import numpy as np
import pytest
from onnx import parser

import samediff
from samediff.ops.control.loop_draws import Numbered
from samediff.ops.math.randomness import RandomUniform


@dataclass(frozen=True)
class Noise(samediff.CompositeOp):
    """A user's op, which needs its input's rank and does not say that it draws."""

    op_name = "test_noise"

    def decompose(self, x):
        return x + samediff.random.uniform(0, 1, x.shape_of()[: x.ndim], "float64", seed=0)


@dataclass(frozen=True)
class TwiceNoise(samediff.CompositeOp):
    op_name = "test_twice_noise"

    def decompose(self, x):
        return 2 * Noise()(x)


@dataclass(frozen=True)
class StraightThrough(TwiceNoise):
    op_name = "test_straight_through"

    def do_diff(self, node, grad):
        return [grad]


def ops_checked():
    """For test_coverage.py: the op that the loops of this file hold."""
    graph = samediff.SameDiff()
    Numbered(RandomUniform())(graph.literal([2]), graph.literal(0))
    return graph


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


@pytest.mark.parametrize("shape", [(2,), None], ids=["ranked", "unranked"])
@pytest.mark.parametrize("op", [Noise(), TwiceNoise()], ids=repr)
def test_a_users_composite_draws_anew(op, shape, backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", shape, "float64")

    def body(i, drawn):
        return i + 1, graph.concat([drawn, op(x).reshape(-1)])

    _, drawn = graph.while_loop([0, np.zeros(0)], lambda i, _: i < 3, body)

    assert len(set(drawn.eval({x: np.zeros(2)}))) == 6


def test_a_drawing_composite_keeps_its_own_gradient(backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.var("x", np.ones(2))
    _, y = graph.while_loop([0, x], lambda i, _: i < 3, lambda i, y: (i + 1, StraightThrough()(y)))

    np.testing.assert_array_equal(graph.grad(y, [x])[0].eval(), [1, 1])


@pytest.mark.parametrize("suffix", [None, ".samediff"])
def test_an_imported_loop_draws_anew(suffix, tmp_path, backend):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        loop (int64 count, bool go) => (float[N, 2] drawn) {
            drawn = Loop (count, go) <body = step (int64 i, bool on) => (bool again, float[2] y) {
                again = Identity (on)
                y = RandomUniform <shape = [2], seed = 1.0> ()
            }>
        }""")
    if suffix:
        samediff.load(model).save(model := tmp_path / f"loop{suffix}")
    drawn = samediff.load(model, backend=backend).output({"count": 3, "go": True})["drawn"]

    assert len(set(drawn.flat)) == 6
