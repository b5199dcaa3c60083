"""The gradients that `grad` adds to a user's graph, and how they keep up with its edits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from samediff.graph import editing
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.shapes import Identity
from samediff.transforms.gradients import gradients


class NamedGradients(NamedTuple):
    """One call of `grad`. The user holds the outputs of `named`; `working` leads up to them."""

    losses: Sequence[SDVariable]
    wrt: Sequence[SDVariable]
    named: Sequence[Node]
    working: Sequence[Node]


def add_named_gradients(
    graph: Graph, losses: Sequence[SDVariable], wrt: Sequence[SDVariable]
) -> NamedGradients:
    results, working = _derived(graph, losses, wrt)
    named = [
        graph.add_node(Identity(), [result], output_names=[graph.unused_name(f"{x.name}-grad")])
        for x, result in zip(wrt, results)
    ]
    graph.gradient_nodes.update(named)
    return NamedGradients(losses, wrt, named, working)


@contextmanager
def derived_anew(graph: Graph, calls: list[NamedGradients]) -> Iterator[None]:
    """Takes the gradients out for the length of an edit, then derives them from what it left."""
    with editing.transaction(graph):
        held = {*graph.outputs, *graph.loss_variables}
        for call in reversed(calls):
            for node, x in zip(call.named, call.wrt):
                editing.rewire(node, (x,))  # which has the type of its gradient
            for node in reversed(call.working):
                if all(y in graph and not y.consumers and y not in held for y in node.outputs):
                    graph.remove([node])
        yield
        renewed = []
        for call in calls:
            results, working = _derived(graph, call.losses, call.wrt)
            editing.replace_inputs(graph, {n: (result,) for n, result in zip(call.named, results)})
            renewed.append(call._replace(working=working))
    calls[:] = renewed


def _derived(
    graph: Graph, losses: Sequence[SDVariable], wrt: Sequence[SDVariable]
) -> tuple[list[SDVariable], list[Node]]:
    mark = graph.mark()
    with graph.undoing_on_error():
        results = gradients(losses, wrt)
    needed = set(nodes_needed_for(results))
    graph.remove([node for node in graph.nodes_since(mark) if node not in needed])
    working = graph.nodes_since(mark)
    graph.gradient_nodes.update(working)
    return results, working
