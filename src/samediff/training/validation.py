"""The loss on held-out data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samediff.backends.executable import Executable
from samediff.backends.feeds import Feeds, keys_for
from samediff.core.dtypes import Array
from samediff.graph.graph import Graph
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.training.step.loss_formula import LossFormulas
from samediff.transforms.copying import copy_into, inputs_with_ranks


class ValidationPass:
    """Computes the `wanted` values of a graph, and with them the terms of its `losses`."""

    def __init__(
        self,
        losses: Sequence[SDVariable],
        wanted: Sequence[SDVariable],
        is_sum: bool | None,
        fed_ranks: Mapping[SDVariable, int],
        prepare: Callable[[Task], Executable],
    ) -> None:
        self._graph, self._names = losses[0].graph, [x.name for x in wanted]
        private = Graph.scratch()
        copies = copy_into(private, [*losses, *wanted], inputs_with_ranks(private, fed_ranks))
        self.formulas = LossFormulas([copies[x] for x in losses], is_sum)
        self._run = prepare(Task((self.formulas.terms, *(copies[x] for x in wanted))))

    def __call__(self, feeds: Feeds, run_number: int) -> tuple[Array, dict[str, Any]]:
        keys = keys_for(self._graph, self._run.task.inputs, list(feeds))
        terms, *values = self._run([feeds[key] for key in keys], run_number)
        return terms, dict(zip(self._names, values))
