"""Runs a training pass op by op in NumPy, for those who want to watch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from samediff.graph.evaluation import Run, evaluate_op, running
from samediff.graph.graph import nodes_needed_for, sources_of
from samediff.graph.subgraph import Step, Subgraph
from samediff.graph.variable import Node, SDVariable


class Observer(Protocol):
    def __call__(self, node: Node, values: Sequence[Any], /) -> object: ...


def value_of(source: SDVariable, feeds: Mapping[str, Any]) -> Any:
    return feeds[source.name] if source.weight is None else source.weight.array


def trace(
    outputs: Sequence[SDVariable],
    feeds: Mapping[str, Any],
    run_number: int,
    after: Observer,
    before: Observer | None = None,
) -> None:
    """Show `before` each node with its inputs, and `after` with its outputs."""
    sources = sources_of(outputs)
    nodes: Iterator[Node] = iter(nodes_needed_for(outputs))

    def apply(step: Step, inputs: list[Any]) -> list[Any]:
        node = next(nodes)
        if before is not None:
            before(node, inputs)
        after(node, results := evaluate_op(step.op, inputs, step.name))
        return results

    with running(Run(run_number, training=True)):
        Subgraph.between(sources, outputs).replay([value_of(x, feeds) for x in sources], apply)
