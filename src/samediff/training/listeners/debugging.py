"""Listeners that show what a step computes, and where its time goes."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.backends.plan import Plan
from samediff.core.types import type_of
from samediff.graph.variable import Node
from samediff.training.listeners.base import Listener, Progress
from samediff.training.settings import checked_count


class ExecDebuggingListener(Listener):
    """Prints to stderr each op of the first `batches` forward passes, with its range of values."""

    first_rank_only = True

    def __init__(self, batches: int = 1) -> None:
        self.batches = checked_count("batches", batches)

    def watches_ops(self, at: Progress) -> bool:
        return not at.history.records and at.state.position < self.batches

    def op_execution(self, at: Progress, node: Node, outputs: Sequence[Any]) -> None:
        reads = ", ".join(x.name for x in node.inputs)
        for y, value in zip(node.outputs, outputs):
            is_numeric = isinstance(value, np.ndarray) and value.size and not value.dtype.hasobject
            span = f" from {value.min()!s} to {value.max()!s}" if is_numeric else ""
            line = f"{y.name} = {node.op.op_name}({reads}): {type_of(value, 0)}{span}"
            print(line, file=sys.stderr)


class _FirstIteration(Listener):
    """Times the kernels that compute the gradients, on the first batch."""

    first_rank_only = True

    def operation_start(self, at: Progress) -> None:
        self._is_done = False

    def iteration_done(self, at: Progress) -> None:
        if not self._is_done:
            self._is_done = True
            self._report(at.explain())

    def _report(self, plan: Plan) -> None:
        raise NotImplementedError


class ProfilingListener(_FirstIteration):
    """Writes a Chrome trace of the forward and backward pass: each kernel's median time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path

    def _report(self, plan: Plan) -> None:
        plan.save_trace(self.path)


class OpBenchmarkListener(_FirstIteration):
    """Prints to stderr the `most` fused groups of ops on which the two passes spend most time."""

    def __init__(self, most: int = 10) -> None:
        self.most = checked_count("most", most)

    def _report(self, plan: Plan) -> None:
        groups = collections.defaultdict(list)
        for step in plan.steps:
            groups[" ".join(dict.fromkeys(step.ops))].append(step.seconds)
        print(f"{'ms':>9} {'kernels':>8}  ops", file=sys.stderr)
        for ops, times in sorted(groups.items(), key=lambda item: -sum(item[1]))[: self.most]:
            print(f"{sum(times) * 1e3:9.3f} {len(times):8}  {ops}", file=sys.stderr)
