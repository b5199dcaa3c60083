"""Connects evaluations to a graph's outputs and a data set's labels."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from samediff.backends.feeds import Feeds
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, FeedError, UnknownNameError, quoted, some_quoted
from samediff.graph.graph import Graph, Reference, sources_of
from samediff.graph.variable import SDVariable
from samediff.training.data import leading_size
from samediff.training.evaluation.base import Evaluator, Tally
from samediff.training.listeners.forward_passes import Compute


class Judge:
    """Shows each batch to some evaluations. `output` and `labels` serve those that name none."""

    def __init__(
        self,
        graph: Graph,
        evaluations: Iterable[Evaluator],
        output: Reference | None = None,
        labels: Reference | None = None,
    ) -> None:
        self._graph, self.evaluations = graph, list(evaluations)
        for each in self.evaluations:
            if not isinstance(each, Evaluator):
                raise ArgumentError(
                    f"{each!r:.60} is no evaluation. Use an instance such as Evaluation(), "
                    "and name the predictions with output=."
                )
        self.outputs = [self._output(_first(e.output, output)) for e in self.evaluations]
        self._labels = [_first(e.labels, labels) for e in self.evaluations]

    def fresh(self) -> Judge:
        judge = copy.copy(self)
        judge.evaluations = [each.fresh() for each in self.evaluations]
        return judge

    @property
    def tallies(self) -> dict[str, list[Tally]]:
        """What each evaluation is counting, under a key that tells what it measures."""
        return {
            f"{i} {y.name} {each._kind}": each._tallies
            for i, (each, y) in enumerate(zip(self.evaluations, self.outputs))
        }

    def adopt(self, tallies: Mapping[str, list[Tally]]) -> bool:
        """Go on from the `tallies` of the same evaluations. Returns whether they are that."""
        if not self.tallies.keys() <= tallies.keys():
            return False
        for key, own in self.tallies.items():
            own[:] = tallies[key]
        return True

    def feeds_in(self, batch: Feeds) -> Feeds:
        """The batch without the labels that the graph has no placeholder for."""
        if not self.evaluations:
            return batch
        labels = self._label_keys(batch)
        return {key: x for key, x in batch.items() if key in self._graph or key not in labels}

    def see(self, batch: Feeds, values: Mapping[str, Array]) -> None:
        if self.evaluations:
            for each, y, key in zip(self.evaluations, self.outputs, self._label_keys(batch)):
                each.eval(batch[key], values[y.name])

    def metrics(self) -> dict[str, float]:
        """All the metrics. With several outputs, each name ends in that of its output."""
        several = len(set(self.outputs)) > 1
        return {
            f"{name}/{y.name}" if several else name: value
            for each, y in zip(self.evaluations, self.outputs)
            for name, value in each.metrics().items()
        }

    def run(
        self, compute: Compute, batches: Iterable[Feeds], also: Sequence[SDVariable] = ()
    ) -> None:
        """Judge the graph in inference mode."""
        examples = 0
        for batch in batches:
            self.see(batch, compute(self.feeds_in(batch), [*also, *self.outputs]))
            examples += leading_size(batch)
        if not examples:
            raise FeedError("the data gave no examples. An iterator serves only once: use a list.")

    def _output(self, named: Reference | None) -> SDVariable:
        if named is not None:
            return self._graph[named]
        outputs = [y for y in self._graph.outputs if y.shape != ()]
        if len(outputs) != 1:
            raise ArgumentError(
                f"the predictions could be any of {some_quoted(y.name for y in outputs)}."
                if outputs
                else "no output of the graph looks like predictions.",
                "an evaluation needs output=",
            )
        return outputs[0]

    def _label_keys(self, batch: Feeds) -> list[Any]:
        keys = {self._name_of(key): key for key in batch}
        for i, (y, labels) in enumerate(zip(self.outputs, self._labels)):
            if labels is None:
                others = sorted(keys.keys() - {x.name for x in sources_of([y])})
                if len(others) != 1:
                    raise FeedError(
                        f"besides what {y.name!r} is computed from, the data holds "
                        f"{quoted(others) or 'nothing'}. Name the labels with labels=."
                    )
                self._labels[i] = others[0]
            elif self._name_of(labels) not in keys:
                raise UnknownNameError.among("array of labels", self._name_of(labels), keys)
        return [keys[self._name_of(labels)] for labels in self._labels]

    def _name_of(self, key: Any) -> str:
        return self._graph[key].name if key in self._graph else str(key)


def _first(own: Reference | None, default: Reference | None) -> Reference | None:
    return default if own is None else own
