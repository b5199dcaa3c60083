"""Forks, other processes, Ctrl-C, and the interpreter's exit."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings

import numpy as np
import pytest
from backends.support import (
    PATIENCE,
    W,
    after_cpu_seconds,
    batch,
    check,
    countdown,
    dense_layer,
    finish,
    in_own_process,
    posix_only,
    repeating,
    start,
)

import samediff
from samediff.compiler.llvm.linking import llvm

pytestmark = posix_only


def in_a_fork(function):
    warnings.filterwarnings("ignore", ".*multi-threaded")
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(PATIENCE / 2)
    assert child.exitcode == 0


def forever(graph, x):
    """`x`, after a loop that has no end if that is positive."""
    return graph.while_loop([x], lambda x: x.max() > 0, lambda x: x * 1.5)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@in_own_process
def test_a_forked_child_gets_workers_of_its_own():
    graph = dense_layer(threads=3)
    check(graph, batch(900))

    def child():
        check(graph, batch(900))
        assert len(os.listdir("/proc/self/task")) >= 3

    in_a_fork(child)
    check(graph, batch(900))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@in_own_process
def test_a_forked_child_counts_its_own_cores():
    graph = dense_layer(threads=None)
    check(graph, batch(900))

    def child():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = len(os.listdir("/proc/self/task"))
        for each in (graph, dense_layer(threads=None)):
            each.output({"x": batch(900)})
        assert len(os.listdir("/proc/self/task")) <= before

    in_a_fork(child)


@pytest.mark.slow
@pytest.mark.parametrize("activity", ["running", "compiling", "training"])
@in_own_process
def test_a_fork_beside_a_busy_thread_gives_a_working_child(activity):
    if activity == "compiling":
        os.environ["SAMEDIFF_CACHE_DIR"] = os.devnull
    graph, feeds = countdown()
    widths = itertools.count(1)

    def compile_another():
        other = samediff.SameDiff()
        other.placeholder("x", (width := next(widths),)).sum().eval({"x": np.ones(width)})

    def child():
        graph.fit_batch(feeds)
        assert (graph.output_single(feeds) == graph["b"].value[0, 0]).all()
        compile_another()

    actions = {
        "running": lambda: graph.output(feeds),
        "compiling": compile_another,
        "training": lambda: graph.fit_batch(feeds),
    }
    with repeating(actions[activity]):
        for _ in range(3):  # the first comes while the compiler is being imported
            in_a_fork(child)


@in_own_process
def test_a_graph_that_has_run_is_pickled_into_multiprocessing():
    graph = dense_layer()
    check(graph, batch(900))
    graph["w"].value = -W
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        results = pool.map(graph.output_single, [{"x": batch(rows)} for rows in (1, 900, 7)])
    for result, rows in zip(results, (1, 900, 7), strict=True):
        np.testing.assert_allclose(result, np.tanh(batch(rows) @ -W), atol=2e-5)


def assert_ctrl_c_stops(call, presses=1):
    """Within a second of this thread's CPU time, which other processes do not stretch."""
    pressed, clock = [], time.pthread_getcpuclockid(threading.get_ident())

    def press():
        for _ in range(presses):
            after_cpu_seconds(0.3)
            pressed.append(time.clock_gettime(clock))
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    assert time.clock_gettime(clock) - pressed[presses - 1] < 1


needs_thread_clocks = pytest.mark.skipif(
    not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread"
)


@needs_thread_clocks
@pytest.mark.parametrize("backend", ["reference", "compiled"])
@in_own_process
def test_ctrl_c_stops_an_endless_loop(backend):
    graph = samediff.SameDiff(backend=backend, threads=2)
    y = forever(graph, graph.placeholder("x", (None,)))
    for size in (1, 1_000_000):
        assert y.eval({"x": [-2]}) == -2
        assert_ctrl_c_stops(lambda size=size: y.eval({"x": np.ones(size)}))


@needs_thread_clocks
@in_own_process
def test_ctrl_c_stops_one_long_kernel():
    graph = samediff.SameDiff(threads=2)
    x = graph.placeholder("x", (None,))
    y = graph.math.tanh(x[:, None] * x).sum(1)
    y.eval({x: [1]})
    assert_ctrl_c_stops(lambda: y.eval({x: np.ones(2_000_000)}))
    total = graph.math.tanh(x[:, None] * x).sum()
    total.eval({x: [1]})
    assert_ctrl_c_stops(lambda: total.eval({x: np.ones(2_000_000)}))
    fed = np.linspace(0, 1, 30_001, dtype="f4")  # enough for several slices
    expected = np.tanh(fed[::100, None] * fed).sum(1)
    found = y.eval({x: fed})
    np.testing.assert_allclose(found[::100], expected, rtol=1e-5)
    assert (np.diff(found) > 0).all()


@pytest.mark.slow
@needs_thread_clocks
@in_own_process
def test_ctrl_c_during_training_leaves_the_weights_of_one_step():
    graph, feeds = countdown()
    graph.fit_batch(feeds)
    graph.output(feeds)
    assert_ctrl_c_stops(lambda: graph.fit(itertools.repeat(feeds)))
    np.testing.assert_array_equal(graph.output_single(feeds), -graph.training_state.iteration)
    for _ in range(3):
        assert_ctrl_c_stops(lambda: [graph.fit_batch(feeds) for _ in itertools.count()])
        np.testing.assert_array_equal(graph.output_single(feeds), graph["a"].value[0, 0])


@needs_thread_clocks
@in_own_process
def test_a_second_ctrl_c_stops_an_endless_training_step():
    graph = samediff.SameDiff()
    w = graph.var("w", np.float32([3]))
    loss = (w * forever(graph, graph.placeholder("x", (1,)))).sum()
    graph.training_config = samediff.TrainingConfig(loss, updater=samediff.Sgd(1.0))
    graph.fit([{"x": [-1]}])
    assert_ctrl_c_stops(lambda: graph.fit([{"x": [1]}]), presses=2)
    assert (w.value, graph.training_state.iteration) == (4, 1)


@in_own_process
def test_ctrl_c_inside_llvmlite_leaves_the_compiler_working(tmp_path):
    os.environ["SAMEDIFF_CACHE_DIR"] = str(tmp_path)
    calls, presses, callers = itertools.count(1), set(), set()

    def on_lock_taken():
        callers.add(threading.current_thread())
        if next(calls) in presses:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    llvm.ffi.register_lock_callback(on_lock_taken, lambda: None)
    x = samediff.SameDiff(threads=2).placeholder("x", ())
    for later in (1, 3, 9, 20):
        y = x * later + 0.5  # a new kernel
        presses.add(next(calls) + later)
        with pytest.raises(KeyboardInterrupt):
            y.eval({"x": 2})
        assert y.eval({"x": 2}) == 2 * later + 0.5
    assert threading.main_thread() not in callers


@in_own_process
def test_an_idle_graph_uses_no_cpu():
    graph = dense_layer(threads=4)
    x = batch(5000)
    graph.output({"x": x})
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.1
    check(graph, x)


def cpu_seconds_on_one_core(threads):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    graph, feeds = dense_layer(threads=threads), {"x": batch(1000)}
    graph.output(feeds)
    before = time.process_time()
    for _ in range(1000):
        graph.output(feeds)
    print(time.process_time() - before)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_two_busy_processes_on_the_same_core_do_not_collapse():
    """Threads that spin while they wait for each other would take tens of times as long."""
    alone = float(finish(start(cpu_seconds_on_one_core, 1)))
    for process in [start(cpu_seconds_on_one_core, 2) for _ in range(2)]:
        assert float(finish(process)) < 4 * alone


def leave_threads_behind():
    graph = samediff.SameDiff(threads=2)
    y = forever(graph, graph.placeholder("x", (None,)))
    y.eval({"x": [0]})
    trained, feeds = countdown()
    trained.fit_batch(feeds)
    os.environ["SAMEDIFF_CACHE_DIR"] = os.devnull

    def keep_compiling():
        for width in itertools.count(1):
            samediff.SameDiff().placeholder("x", (width,)).sum().eval({"x": np.ones(width)})

    for target in (
        lambda: y.eval({"x": np.ones(1_000_000)}),
        lambda: trained.fit(itertools.repeat(feeds)),
        keep_compiling,
    ):
        threading.Thread(target=target, daemon=True).start()
    after_cpu_seconds(0.5)
    # From here on the system ends the process if it takes long, by the clock or on the CPU.
    signal.setitimer(signal.ITIMER_REAL, 20)
    signal.setitimer(signal.ITIMER_PROF, 5)
    sys.exit(3)


@posix_only
def test_the_interpreter_exits_promptly_with_daemon_threads_in_the_middle_of_runs():
    finish(start(leave_threads_behind), status=3)
