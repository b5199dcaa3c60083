"""The reference back end: each op's NumPy definition, one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.backends.feeds import checked_values, handed_over
from samediff.core.locks import GraphLock
from samediff.graph.evaluation import Run, running
from samediff.graph.task import Task
from samediff.transforms.idioms import with_idioms_replaced
from samediff.transforms.widening import widened_between


class ReferenceExecutable:
    """Runs a task slowly and plainly. Its answers, and its errors, are the ones that count."""

    def __init__(self, task: Task, lock: GraphLock | None = None) -> None:
        self.task, self._lock = task, lock or GraphLock()
        self._subgraph = widened_between(*with_idioms_replaced(task.sources, task.results))

    def results(self, values: Sequence[Any], run_number: int) -> list[Any]:
        """The task's `results` from checked values, with nothing committed."""
        fed = iter(values)
        with self._lock.held():
            sources = [next(fed) if x.weight is None else x.weight.array for x in self.task.sources]
        with running(Run(run_number, self.task.training)):
            return self._subgraph.evaluate(sources)

    def __call__(self, values: Sequence[Any], run_number: int) -> list[Any]:
        if not self.task.updates:
            return self._run(values, run_number)
        with self._lock.held_after_others():
            return self._run(values, run_number)

    def _run(self, values: Sequence[Any], run_number: int) -> list[Any]:
        task = self.task
        results = list(
            map(handed_over, self.results(checked_values(task.inputs, values), run_number))
        )
        if task.commit_if is None or np.all(results[-1]):
            for stored, array in zip(task.new_values, results[len(task.outputs) :]):
                assert stored.weight is not None
                stored.weight.array = array
                stored.weight.version += 1
        return results[: len(task.outputs)]
