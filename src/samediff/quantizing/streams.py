"""Takes all batches through a graph layer by layer: in floats, and as rounded so far."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from samediff.graph.graph import nodes_needed_for, sources_of
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import SDVariable
from samediff.quantizing.layers import Layer
from samediff.quantizing.programs import Programs
from samediff.quantizing.samples import Batch


class Values(NamedTuple):
    """A tensor in each batch."""

    exact: list[Any]
    rounded: list[Any]


class Streams:
    """Computes what lies between the layers, and keeps only the tensors that are still needed."""

    def __init__(
        self, layers: Sequence[Layer], batches: Sequence[Batch], programs: Programs
    ) -> None:
        self._programs, self._count = programs, len(batches)
        self._waiting = set(nodes_needed_for(layer.x for layer in layers))
        self._waiting.update(layer.node for layer in layers)
        columns = {x: [batch[x] for batch in batches] for x in batches[0]}
        self._live = {x: Values(column, column) for x, column in columns.items()}

    def has(self, x: SDVariable) -> bool:
        return x in self._live

    def is_needed(self, x: SDVariable) -> bool:
        return not self._waiting.isdisjoint(x.consumers)

    def __getitem__(self, x: SDVariable) -> Values:
        """All layers that `x` depends on must have been given their results."""
        if x not in self._live:
            self._compute(x)
        return self._live[x]

    def finish(self, layer: Layer, results: Values | None) -> None:
        self._waiting.difference_update(nodes_needed_for([layer.y], given=[layer.x]))
        if results is not None:
            self._live[layer.y] = results
        self._drop_dead()

    def _compute(self, x: SDVariable) -> None:
        nodes = nodes_needed_for([x], given=self._live)
        read = dict.fromkeys(v for node in nodes for v in node.inputs if v in self._live)
        stored = [w for w in sources_of([x], given=self._live) if w not in self._live]
        # What follows from stored values alone is made again wherever it is read.
        varying = set(read)
        for node in nodes:
            if not (varying.isdisjoint(node.inputs) and node.op.is_pure):
                varying.update(node.outputs)
        self._waiting.difference_update(nodes)
        made = (y for node in nodes for y in node.outputs)
        kept = [y for y in made if y is x or (y in varying and self.is_needed(y))]
        columns = [[*self._live[v].exact, *self._live[v].rounded] for v in read]
        columns += [[w.value] * 2 * self._count for w in stored]
        results = self._programs.run(
            Subgraph.between([*read, *stored], kept), columns, 2 * self._count
        )
        for y, column in zip(kept, zip(*results)):
            self._live[y] = Values(list(column[: self._count]), list(column[self._count :]))
        self._drop_dead(but=x)

    def _drop_dead(self, but: SDVariable | None = None) -> None:
        self._live = {x: v for x, v in self._live.items() if x is but or self.is_needed(x)}
