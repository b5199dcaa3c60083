"""What `explain` counts, and how it shows that. No test here depends on a time."""

import dataclasses
import json

import numpy as np
import pytest

import samediff
from samediff.backends.plan import PlanStep


def product_plan(rows):
    graph = samediff.SameDiff(threads=1)
    x = graph.placeholder("x", ("rows", 40))
    y = x.mmul(graph.constant("w", np.ones((40, 64), np.float32)), name="y")
    return graph.explain({"x": np.ones((rows, 40), np.float32)}, [y])


@pytest.mark.parametrize("rows", [5, 37])
def test_counts_follow_the_sizes_of_the_run(rows):
    (step,) = product_plan(rows).kernels
    assert step.multiply_adds == rows * 40 * 64
    assert step.bytes == 4 * (rows * 40 + 40 * 64 + rows * 64)


def test_a_kernel_in_a_loop_counts_every_turn():
    graph = samediff.SameDiff()
    x, turns = graph.placeholder("x", (9, 32)), graph.placeholder("turns", (), "int64")
    w = graph.constant("w", np.eye(32, dtype=np.float32))
    _, y = graph.while_loop([turns, x], lambda n, _: n > 0, lambda n, y: (n - 1, y @ w))
    plan = graph.explain({"x": np.ones((9, 32), np.float32), "turns": 3}, [y])
    assert sum(step.multiply_adds for step in plan.kernels) == 3 * 9 * 32 * 32


def test_the_table_has_shares_of_the_limits():
    plan = product_plan(5)
    counts = (round(plan.limits.multiply_adds), round(plan.limits.bytes / 2))
    steps = PlanStep("contraction", "y", ("dot",), 2.0, *counts), PlanStep("loop", "z", (), 1.0)
    _, known, unknown, _ = repr(dataclasses.replace(plan, kernels=steps)).splitlines()
    assert known.split() == ["2000.000", "50%", "25%", "contraction", "y", "dot"]
    assert unknown.split() == ["1000.000", "loop", "z"]


def test_a_trace_lays_steps_end_to_end_in_microseconds(tmp_path):
    steps = PlanStep("loop", "a", (), 0.5), PlanStep("loop", "b", (), 0.25)
    dataclasses.replace(product_plan(5), kernels=steps).save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["ts"], e["dur"]) for e in events] == [("a", 0, 5e5), ("b", 5e5, 2.5e5)]
