"""How compiled programs behave in a process: sizes, errors, threads, signals and the cache."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samediff
from samediff.backends.executable import prepare
from samediff.backends.options import Options
from samediff.compiler.lowering import Settings, lower
from samediff.compiler.machine.linking import compiled_count
from samediff.compiler.machine.target import current_target
from samediff.compiler.program import build_program
from samediff.compiler.steps import Launch, Repeat
from samediff.graph.task import Task

rng = np.random.default_rng(0)
W = rng.standard_normal((40, 90), dtype=np.float32)


def dense_layer():
    graph = samediff.SameDiff(threads=2)
    graph.math.tanh(graph.placeholder("x", ("batch", 40)) @ graph.var("w", W), name="y")
    return graph


def check(graph, x, w=W):
    expected = np.tanh(np.asarray(x, np.float64) @ w)
    np.testing.assert_allclose(graph.output({"x": x})["y"], expected, atol=2e-5)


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


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        unaligned,
        np.ndarray.tolist,
        lambda x: x[::-1],
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
)
def test_feeds_may_lie_in_memory_in_any_way(disguise):
    graph, x = dense_layer(), rng.random((6, 40), dtype=np.float32)
    for fed in (x, disguise(x), disguise(x)):
        check(graph, fed)


def test_results_belong_to_the_caller():
    graph = samediff.SameDiff()
    x, w = graph.placeholder("x", (3,)), graph.var("w", np.float32([1, 2, 3]))
    fed = np.float32([4, 5, 6])
    for result in graph.output({"x": fed}, [x, w, x.reshape(3, name="same")]).values():
        result[:] = 0
    np.testing.assert_array_equal([fed, w.value], [[4, 5, 6], [1, 2, 3]])


def test_an_index_out_of_range_raises_and_the_graph_still_works():
    graph = samediff.SameDiff()
    y = graph.gather(graph.constant("table", W), graph.placeholder("i", (None,), "int64"), name="y")
    for bad in (40, -41, 2**62):
        with pytest.raises(samediff.SameDiffError, match=f"'y'.*index {bad} is outside.* 40"):
            y.eval({"i": [0, bad]})
    np.testing.assert_array_equal(y.eval({"i": [-1, 3]}), W[[-1, 3]])


def test_sizes_that_inference_left_open_are_checked():
    graph = samediff.SameDiff()
    y = graph.placeholder("a", (None,)).add(graph.placeholder("b", (None,)), name="y")
    np.testing.assert_array_equal(y.eval({"a": np.arange(20), "b": [1]}), np.arange(1, 21))
    with pytest.raises(samediff.SameDiffError, match=r"add 'y'.*\[3\] and \[2\] do not broadcast"):
        y.eval({"a": [1, 2, 3], "b": [1, 2]})


def test_a_size_from_data_that_no_memory_holds_is_an_error():
    graph = samediff.SameDiff()
    y = graph.placeholder("x", ()).broadcast_to(graph.placeholder("shape", (2,), "int64"))
    with pytest.raises(samediff.SameDiffError, match="no memory"):
        y.eval({"x": 1, "shape": [2**32, 2**32]})
    np.testing.assert_array_equal(y.eval({"x": 1, "shape": [2, 1]}), [[1], [1]])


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
    region = lower(task, {x: x.type}, Settings(current_target(), False, True))
    driver = build_program(region, list(x.type.symbols), [], current_target()).driver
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


def test_threads_share_one_graph():
    graph = dense_layer()
    batches = [rng.random((n, 40), dtype=np.float32) for n in rng.integers(1, 900, 200)]
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(lambda x: check(graph, x), batches))) == 200


def python(code, **environment):
    prelude = "import numpy as np, os, samediff\ngraph = samediff.SameDiff(threads=2)\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    )


PRODUCT = """
    x = graph.placeholder("x", (200, 200))
    y, feeds = (x @ x).max(), {"x": np.ones((200, 200))}
    print(y.eval(feeds), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_workers_of_its_own():
    child = PRODUCT + "    os.wait() if os.fork() else print(y.eval(feeds))"
    assert python(child).communicate(timeout=120)[0].split() == ["200.0", "200.0"]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_stops_an_endless_loop():
    process = python("""
        x = graph.placeholder("x", ())
        (y,) = graph.while_loop([x], lambda x: x > 0, lambda x: x * 1.5)
        print(y.eval({"x": 0}), flush=True)
        try:
            y.eval({"x": 1})
        except KeyboardInterrupt:
            print(y.eval({"x": -2}))
    """)
    try:
        assert process.stdout.readline() == "0.0\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "-2.0\n"
    finally:
        process.kill()


def test_a_damaged_or_unwritable_cache_changes_no_result(tmp_path):
    def result(folder):
        return python(PRODUCT, SAMEDIFF_CACHE_DIR=str(folder)).communicate(timeout=120)[0]

    assert result(tmp_path) == "200.0\n"
    first, *others = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    first.write_bytes(others[0].read_bytes())
    for path in others:
        path.write_bytes(path.read_bytes()[:-9])
    assert result(tmp_path) == result(first) == "200.0\n"
