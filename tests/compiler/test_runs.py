"""How compiled programs behave from run to run: sizes, weights, loops and updates."""

import numpy as np
import pytest
from backends.support import W, check, dense_layer, rng

import samediff
from samediff.backends.executable import prepare
from samediff.backends.options import Options
from samediff.compiler.cpu.backend import CpuBackend
from samediff.compiler.cpu.kernel import Launch
from samediff.compiler.cpu.target import current_target
from samediff.compiler.ir.steps import Repeat
from samediff.compiler.llvm.linking import compiled_count
from samediff.compiler.passes.lowering import lower
from samediff.compiler.program import build_program
from samediff.graph.task import Task


def test_a_new_size_compiles_nothing():
    graph = dense_layer()
    check(graph, rng.random((1, 40)))
    before = compiled_count()
    for batch in (64, 0, 7, 1000):
        check(graph, rng.random((batch, 40)))
    assert compiled_count() == before


def test_packed_weights_follow_an_assignment():
    graph, x = dense_layer(), rng.random((5, 40), dtype=np.float32)
    check(graph, x)
    graph["w"].value = -W
    check(graph, x, -W)


def test_sizes_that_inference_left_open_are_checked():
    graph = samediff.SameDiff()
    y = graph.placeholder("a", (None,)).add(graph.placeholder("b", (None,)), name="y")
    np.testing.assert_array_equal(y.eval({"a": np.arange(20), "b": [1]}), np.arange(1, 21))
    with pytest.raises(samediff.SameDiffError, match=r"add 'y'.*\[3\] and \[2\] do not broadcast"):
        y.eval({"a": [1, 2, 3], "b": [1, 2]})


def test_loops_and_their_gradients_need_no_host_step():
    graph = samediff.SameDiff()
    x, steps = graph.placeholder("x", (None,), "float64"), graph.placeholder("steps", (), "int64")
    _, power = graph.while_loop([0, x], lambda i, y: i < steps, lambda i, y: (i + 1, y * x))
    (slope,) = graph.grad(power, [x])
    feeds = {"x": [1.0, 1.0001], "steps": 5000}

    np.testing.assert_allclose(slope.eval(feeds), 5001 * np.array(feeds["x"]) ** 5000)
    assert not graph.explain(feeds | {"steps": 2}, [slope]).host_steps


def test_the_gradient_of_reading_a_row_in_each_step_moves_only_that_row():
    graph = samediff.SameDiff()
    x = graph.placeholder("x", (None, 40))
    start = graph.zeros_like(x[0])
    _, total = graph.while_loop(
        [0, start], lambda i, _: i < x.dim(0), lambda i, total: (i + 1, total + x[i] * x[-1 - i])
    )
    (slope,) = graph.grad(total, [x])
    fed = rng.random((300, 40), dtype=np.float32)
    np.testing.assert_allclose(slope.eval({"x": fed}), 2 * fed[::-1], rtol=1e-6)

    task = Task((slope,))
    region = lower(task, {x: x.type}, backend := CpuBackend(current_target()))
    driver = build_program(region, list(x.type.symbols), [], backend).driver
    bodies = [step.body for step in driver.steps if isinstance(step, Repeat)]
    works = [step.kernel.work for body in bodies for step in body if isinstance(step, Launch)]
    assert works and all(isinstance(work, int) for work in works)


@pytest.mark.parametrize("commits", [True, False])
def test_updates_read_the_values_from_before_the_run(commits, backend):
    graph = samediff.SameDiff()
    a, b = graph.var("a", W[:9, :9]), graph.var("b", W[9:18, :9])
    flag = graph.placeholder("flag", (), "bool")
    run = prepare(Task((a + b,), ({a: a.T + b}, {b: a * 2}), flag), Options(backend))

    np.testing.assert_array_equal(run([np.array(commits)], 0), [W[:9, :9] + W[9:18, :9]])
    np.testing.assert_array_equal(a.value, W[:9, :9].T + W[9:18, :9] if commits else W[:9, :9])
    np.testing.assert_array_equal(b.value, W[:9, :9] * 2 if commits else W[9:18, :9])
