"""One graph, used from several threads at once or from inside its own run."""

import gc
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from backends.support import (
    PATIENCE,
    Meanwhile,
    W,
    batch,
    check,
    countdown,
    dense_layer,
    in_own_process,
    posix_only,
    repeating,
    rng,
)

import samediff
from samediff.backends import cpu


def in_eight_threads(function, items):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


def steps_in(y):
    assert y.min() == y.max()
    return -y.min()


def test_eight_threads_run_different_sizes_and_compile_once(monkeypatch, no_cached_programs):
    built, build = [], cpu.build_program
    monkeypatch.setattr(cpu, "build_program", lambda *a: built.append(a) or build(*a))
    graph = dense_layer()
    in_eight_threads(lambda rows: check(graph, batch(rows)), rng.integers(0, 900, 400))
    assert len(built) == 1


def test_eight_threads_differentiate():
    graph = dense_layer()

    def differentiate(x):
        found = graph.calculate_gradients({"x": x}, "w", "y")["w"]
        np.testing.assert_allclose(found, x.T @ (1 - np.tanh(x @ W) ** 2), 1e-3, 1e-4)

    in_eight_threads(differentiate, map(batch, rng.integers(1, 900, 64)))


def test_a_run_beside_training_has_the_weights_of_one_step(backend):
    graph, feeds = countdown(backend)
    graph.fit_batch(feeds)
    with repeating(lambda: graph.fit_batch(feeds)):
        steps = in_eight_threads(lambda _: steps_in(graph.output_single(feeds)), range(80))
    assert len(set(steps)) > 1
    assert steps_in(graph.output_single(feeds)) == graph.training_state.iteration


def test_a_run_that_a_step_overtakes_has_the_weights_of_one_step(backend):
    graph, feeds = countdown(backend)
    with ThreadPoolExecutor(1) as other:
        Meanwhile.actions.append(lambda: other.submit(graph.fit_batch, feeds).result(PATIENCE))
        assert steps_in(graph.output_single(feeds)) in (0, 1)
    assert steps_in(graph.output_single(feeds)) == 1


def test_no_step_of_several_threads_is_lost(backend):
    graph, feeds = countdown(backend)
    losses = in_eight_threads(lambda _: graph.fit_batch(feeds), range(40))
    assert sorted(losses, reverse=True) == [-2 * 256**2 * step for step in range(40)]
    assert steps_in(graph.output_single(feeds)) == graph.training_state.iteration == 40


def test_a_save_or_a_copy_beside_training_is_of_one_step(tmp_path):
    graph, feeds = countdown()
    graph.fit_batch(feeds)
    with repeating(lambda: graph.fit_batch(feeds)):
        for _ in range(5):
            graph.save(tmp_path / "run.samediff")
            for copy in (samediff.load(tmp_path / "run.samediff"), graph.dup()):
                weights = np.array([copy["a"].value, copy["b"].value])
                assert steps_in(weights) == copy.training_state.iteration


CHANGES = {
    "values": lambda graph, w: graph.assign_array("w", -W if w else W),
    "shape": lambda graph, w: graph.assign_array("w", -W[:, :3] if w else W),
    "edge": lambda graph, w: graph.replace_input(graph["xw"].producer, 1, "v" if w else "w"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_run_beside_a_change_gives_the_result_from_before_or_after(change, backend):
    graph = samediff.SameDiff(backend=backend, threads=2)
    graph.placeholder("x", ("batch", 40)).mmul(graph.var("w", W), name="xw")
    graph.var("v", -W)
    turns, runs = itertools.cycle([True, False]), threading.Semaphore(0)

    def run(x):
        runs.release()
        found = graph.output({"x": x}, "xw")["xw"]
        expected = (x @ W)[:, : found.shape[1]]
        assert any(np.allclose(found, sign * expected, atol=1e-4) for sign in (1, -1))

    def change_now_and_then():
        if all(runs.acquire(timeout=0.05) for _ in range(10)):
            change(graph, next(turns))

    with repeating(change_now_and_then):
        in_eight_threads(run, map(batch, rng.integers(1, 900, 200)))


def test_an_op_may_run_the_graph_that_it_is_in(backend):
    graph = dense_layer(backend)
    y = graph["y"] + Meanwhile()(graph["y"] * 2)
    inner = []
    Meanwhile.actions.append(lambda: inner.append(y.eval({"x": batch(700)})))
    for found, rows in ((y.eval({"x": batch(5)}), 5), (inner.pop(), 700)):
        np.testing.assert_allclose(found, 3 * np.tanh(batch(rows) @ W), atol=1e-4)


def test_an_op_may_run_the_graph_in_the_middle_of_a_step(backend):
    graph = dense_layer(backend)
    graph.outputs = ["y"]
    loss = (graph["w"] * Meanwhile()(graph["x"].max())).sum()
    graph.training_config = samediff.TrainingConfig(loss, updater=samediff.Sgd(1.0))
    Meanwhile.actions.append(lambda: check(graph, batch(5)))
    graph.fit_batch({"x": np.ones((1, 40))})
    assert not Meanwhile.actions
    check(graph, batch(5), W - 1)


def test_a_listener_may_run_the_graph_that_it_watches(backend):
    graph, feeds = countdown(backend)
    seen = []

    class Asking(samediff.Listener):
        def iteration_done(self, *_):
            seen.append(steps_in(graph.output_single(feeds)))

    graph.fit([feeds] * 3, listeners=Asking())
    assert seen == [1, 2, 3]


def test_an_error_in_an_op_leaves_the_graph_working(backend):
    graph = dense_layer(backend)
    graph.outputs = [Meanwhile()(graph["y"].rename("before"), name="y")]
    Meanwhile.actions.append(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        check(graph, batch(5))
    check(graph, batch(5))


@in_own_process
def test_a_run_outlives_all_that_its_graph_lets_go_of():
    graph = samediff.SameDiff()
    w = graph.var("w", np.ones((600, 600), "f4"))
    y = Meanwhile()(graph.placeholder("x", (1, 600))) @ w + w

    def let_go():
        w.value = np.zeros((1, 600, 600))[0]
        graph.drop_programs()
        gc.collect()

    Meanwhile.actions.append(let_go)
    np.testing.assert_array_equal(y.eval({"x": np.ones((1, 600))}), np.full((600, 600), 601))


@posix_only
@in_own_process
def test_a_signal_handler_may_run_the_graph_that_it_interrupts():
    graph = samediff.SameDiff(threads=2)
    x, steps = graph.placeholder("x", (None,), "float64"), graph.placeholder("steps", (), "int64")
    _, y = graph.while_loop([0, x], lambda i, _: i < steps, lambda i, y: (i + 1, y + x))
    short, inner = {x: np.full(90_000, 2), steps: 1}, []
    y.eval(short)
    signal.signal(signal.SIGALRM, lambda *_: inner.append(y.eval(short).min()))
    for count in (4**power for power in itertools.count(3)):
        inner.clear()
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        found = y.eval({x: np.ones(100_000), steps: count})
        signal.setitimer(signal.ITIMER_REAL, 0)
        np.testing.assert_array_equal(found, count + 1)
        if len(inner) > 3:
            break
    assert set(inner) == {4}


@in_own_process
def test_a_thread_with_a_small_stack_compiles_and_runs(tmp_path):
    def convolve():
        graph = samediff.SameDiff(threads=2)
        w = graph.var("w", np.ones((3, 3, 3, 32, 32), "f4"))
        y = graph.cnn.conv3d(graph.placeholder("x", (1, 32, 14, 14, 14)), w)
        return y.eval({"x": np.ones((1, 32, 14, 14, 14))})

    os.environ["SAMEDIFF_CACHE_DIR"] = str(tmp_path)
    size = 2**16 if sys.version_info < (3, 14) else 2**17  # its own parser needs more
    threading.stack_size(size)
    np.testing.assert_allclose(ThreadPoolExecutor(1).submit(convolve).result(), 27 * 32, 1e-4)
    assert threading.stack_size() == size


@in_own_process
def test_a_graph_compiles_where_no_thread_can_start(tmp_path):
    os.environ["SAMEDIFF_CACHE_DIR"] = str(tmp_path)
    graph = samediff.SameDiff(threads=2)
    y = graph.placeholder("x", ("batch", 3)).sum()
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
        assert y.eval({"x": np.ones((5, 3))}) == 15
