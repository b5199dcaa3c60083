"""A small model with its answer, and a way to run a function in an interpreter of its own."""

import functools
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import samediff

rng = np.random.default_rng(0)
W = rng.standard_normal((40, 90), dtype=np.float32)
# Seconds after which something counts as hanging, however busy the machine is.
PATIENCE = 240

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def dense_layer(backend="compiled", threads=2):
    graph = samediff.SameDiff(backend=backend, threads=threads)
    graph.math.tanh(graph.placeholder("x", ("batch", 40)) @ graph.var("w", W), name="y")
    return graph


def batch(rows):
    """From some hundred rows on, threads share the work."""
    return np.random.default_rng(rows).random((rows, 40), dtype=np.float32)


def check(graph, x, w=W):
    expected = np.tanh(np.asarray(x, np.float64) @ w)
    np.testing.assert_allclose(graph.output({"x": x})["y"], expected, atol=2e-5)


def countdown(backend="compiled"):
    """Each training step takes 1 from every weight, so after n of them all of `y` is -n.

    `y` is NaN wherever it reads weights of different steps.
    """
    graph = samediff.SameDiff(backend=backend, threads=2)
    a, b = (graph.var(name, np.zeros((256, 256), "f4")) for name in "ab")
    product = Meanwhile()(graph.placeholder("x", (256, 256)) @ a)
    graph.outputs = [graph.where(product.eq(b), b, np.nan, name="y")]
    loss = (a * graph["x"].max()).sum() + b.sum()
    graph.training_config = samediff.TrainingConfig(loss, updater=samediff.Sgd(1.0))
    return graph, {"x": np.eye(256, dtype="f4")}


@dataclass(frozen=True)
class Meanwhile(samediff.DynamicCustomOp):
    """Passes its input on, and in the middle of that run calls the `actions`, once."""

    op_name = "meanwhile"
    actions: ClassVar[list] = []

    def infer(self, x):
        return [x]

    def reference(self, x):
        while self.actions:
            self.actions.pop()()
        return [x]


@contextmanager
def repeating(action):
    """Another thread calls `action` over and over during the block, which gets its errors."""
    has_begun, is_over, errors = threading.Event(), threading.Event(), []

    def repeat():
        has_begun.set()
        try:
            while not is_over.is_set():
                action()
        except BaseException as error:
            errors.append(error)

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    has_begun.wait()
    try:
        yield
    finally:
        is_over.set()
        thread.join(PATIENCE)
    assert not thread.is_alive()
    if errors:
        raise errors[0]


def after_cpu_seconds(seconds):
    start = time.process_time()
    while time.process_time() < start + seconds:
        time.sleep(0.01)


def start(function, *arguments, **environment):
    """A new interpreter that calls a function of a test module. Paths reach it as strings."""
    plain = tuple(str(x) if isinstance(x, Path) else x for x in arguments)
    call = f"from {function.__module__.removeprefix('tests.')} import {function.__name__} as f"
    return subprocess.Popen(
        [sys.executable, "-c", f"{call}; getattr(f, '__wrapped__', f)(*{plain!r})"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """What the process printed. It must end with this status, and with nothing on stderr."""
    try:
        out, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (status, ""), errors
    return out


def in_own_process(test):
    """For a test that changes its process, or whose failure would be a crash or a hang."""

    @functools.wraps(test)
    def run(**arguments):
        names = test.__code__.co_varnames[: test.__code__.co_argcount]
        finish(start(test, *map(arguments.get, names)))

    return run
