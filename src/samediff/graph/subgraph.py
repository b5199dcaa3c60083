"""A piece of graph as an immutable value: a branch, a loop's body or a decomposition."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from samediff.core.errors import GraphError
from samediff.core.types import ValueType
from samediff.graph.evaluation import evaluate_op
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.variable import SDVariable

if TYPE_CHECKING:
    from samediff.graph.contract.op import DynamicCustomOp


@dataclass(frozen=True)
class SubgraphStep:
    """One op of a subgraph. Values are numbered: first the inputs, then each step's outputs."""

    op: DynamicCustomOp
    inputs: tuple[int, ...]
    output_count: int
    name: str | None = field(default=None, compare=False)
    source: object = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, repr=False)
class Subgraph:
    """A function from values to values. It holds no types: those follow from where it is used."""

    input_count: int
    steps: tuple[SubgraphStep, ...]
    outputs: tuple[int, ...]

    @classmethod
    def between(cls, inputs: Sequence[SDVariable], outputs: Sequence[SDVariable]) -> Subgraph:
        """The part of a graph that computes `outputs` from `inputs` and nothing else."""
        numbers = {x: number for number, x in enumerate(inputs)}
        steps, count = [], len(inputs)
        for node in nodes_needed_for(outputs, given=inputs):
            reads = tuple(numbers[x] for x in node.inputs)
            steps.append(SubgraphStep(node.op, reads, len(node.outputs), node.name, node.source))
            for number, y in enumerate(node.outputs, count):
                numbers.setdefault(y, number)
            count += len(node.outputs)
        return cls(len(inputs), tuple(steps), tuple(numbers[y] for y in outputs))

    def replay(
        self, inputs: Sequence[Any], apply: Callable[[SubgraphStep, list[Any]], Any]
    ) -> list[Any]:
        """Walk the steps, letting `apply` turn each one's inputs into its outputs."""
        if len(inputs) != self.input_count:
            raise GraphError(f"its body takes {self.input_count} values, not {len(inputs)}.")
        values = dict(enumerate(inputs))
        count = self.input_count
        for step, dead in zip(self.steps, self._last_reads):
            values.update(enumerate(apply(step, [values[i] for i in step.inputs]), count))
            count += step.output_count
            if step.output_count and count - 1 not in values:
                raise GraphError(f"{step.name!r} gives fewer than {step.output_count} outputs.")
            for number in dead:
                del values[number]
        return [values[number] for number in self.outputs]

    def inline(self, graph: Graph, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        """Add the steps to `graph`, and return the outputs."""
        return self.replay(
            inputs, lambda step, xs: graph.add_node(step.op, xs, source=step.source).outputs
        )

    @classmethod
    def build(cls, input_count: int, function: Callable[..., Sequence[int]]) -> Subgraph:
        """Joins subgraphs: `function(apply, *inputs)` gives the outputs, where `apply(subgraph,
        inputs)` gives those of a part. All work on the numbers of values.
        """
        steps: list[SubgraphStep] = []
        numbers = itertools.count(input_count)

        def add(step: SubgraphStep, inputs: list[int]) -> list[int]:
            steps.append(replace(step, inputs=tuple(inputs)))
            return [next(numbers) for _ in range(step.output_count)]

        outputs = function(lambda part, inputs: part.replay(inputs, add), *range(input_count))
        return cls(input_count, tuple(steps), tuple(outputs))

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """Compute the outputs with NumPy."""
        return self.replay(inputs, lambda step, xs: evaluate_op(step.op, xs, step.name))

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        graph = Graph.scratch()
        return [y.type for y in self.inline(graph, [graph.add_input(kind) for kind in inputs])]

    @cached_property
    def _last_reads(self) -> list[list[int]]:
        last = {number: at for at, step in enumerate(self.steps) for number in step.inputs}
        dead: list[list[int]] = [[] for _ in self.steps]
        for number in last.keys() - set(self.outputs):
            dead[last[number]].append(number)
        return dead

    @cached_property
    def _hash(self) -> int:
        return hash((self.input_count, self.steps, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Subgraph, (self.input_count, self.steps, self.outputs)  # without the cached hash

    def __repr__(self) -> str:
        return f"<Subgraph of {len(self.steps)} ops>"


class Trace(NamedTuple):
    """What a Python function did with its parameters, and which outer variables it read."""

    parameters: list[SDVariable]
    results: list[SDVariable]
    captured: list[SDVariable]

    def subgraph(self, captured: Sequence[SDVariable] | None = None) -> Subgraph:
        """A subgraph that takes the parameters, then `captured` (by default, just its own)."""
        inputs = [*self.parameters, *(self.captured if captured is None else captured)]
        return Subgraph.between(inputs, self.results)


def trace(
    graph: Graph, kinds: Sequence[ValueType], function: Callable[..., Sequence[SDVariable]]
) -> Trace:
    """Call `function` on parameters of these types, and take the nodes it adds out of `graph`.

    Stored values and placeholders that it makes stay in the graph, and count as captured.
    """
    mark = graph.mark()
    parameters = [graph.add_input(kind) for kind in kinds]
    graph.open_traces += 1
    try:
        results = [graph[y] for y in function(*parameters)]
    finally:
        graph.open_traces -= 1
        nodes = graph.nodes_since(mark)
        graph.remove(nodes, parameters)
    inner = {y for node in nodes for y in node.outputs}.union(parameters)
    outer = [x for x in (*(x for node in nodes for x in node.inputs), *results) if x not in inner]
    read = [x for node in nodes_needed_for(results, given=outer) for x in node.inputs]
    return Trace(parameters, results, [x for x in dict.fromkeys(read + results) if x not in inner])
