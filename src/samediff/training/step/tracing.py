"""Runs a training pass op by op in NumPy, for those who want to watch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from samediff.backends.feeds import Feeds, checked_values, keys_for
from samediff.graph.evaluation import Run, running
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable
from samediff.transforms.widening import wide_form, wide_value


class Observer(Protocol):
    def __call__(self, node: Node, values: Sequence[Any], /) -> object: ...


def value_of(source: SDVariable, feeds: Mapping[str, Any]) -> Any:
    return feeds[source.name] if source.weight is None else source.weight.array


def checked_feeds(graph: Graph, outputs: Sequence[SDVariable], feeds: Feeds) -> dict[str, Any]:
    """What `outputs` need of a user's feeds for `graph`, as `trace` takes it."""
    inputs = [x for x in sources_of(outputs) if x.weight is None]
    values = [feeds[key] for key in keys_for(graph, inputs, list(feeds))]
    return {x.name: value for x, value in zip(inputs, checked_values(inputs, values))}


def trace(
    outputs: Sequence[SDVariable],
    feeds: Mapping[str, Any],
    run_number: int,
    after: Observer,
    before: Observer | None = None,
    *,
    training: bool = True,
) -> None:
    """Show `before` each node with its inputs, and `after` with its outputs, as a run has them."""
    sources = sources_of(outputs)
    nodes: Iterator[Node] = iter(nodes_needed_for(outputs))

    def apply(step: SubgraphStep, inputs: list[Any]) -> list[Any]:
        node = next(nodes)
        if before is not None:
            before(node, inputs)
        after(node, results := wide_form(node).evaluate(inputs))
        return results

    with running(Run(run_number, training=training)):
        values = [wide_value(value_of(x, feeds)) for x in sources]
        Subgraph.between(sources, outputs).replay(values, apply)
