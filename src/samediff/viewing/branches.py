"""Which branches of a graph's conditionals a run takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samediff.graph.evaluation import evaluate_op
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.subgraph import SubgraphStep
from samediff.ops.control.conditional import If


def branches_run(
    graph: Graph, compute: Callable[[list[str]], Mapping[str, Any]]
) -> dict[int, bool]:
    """Whether each branch ran, by the `id` of its subgraph. Those within loops are left out.

    `compute` gives that run's values of the named variables.
    """
    ran: dict[int, bool] = {}

    def enter(op: If, inputs: Sequence[Any]) -> Sequence[Any]:
        taken = op.branch(op.holds(inputs[0]))
        for branch in op.subgraphs.values():
            ran[id(branch)] = branch is taken or ran.get(id(branch), False)
        return taken.replay(inputs[1:], apply)

    def apply(step: SubgraphStep, inputs: list[Any]) -> Sequence[Any]:
        if isinstance(step.op, If):
            return enter(step.op, inputs)
        return evaluate_op(step.op, inputs, step.name)

    nodes = [node for node in nodes_needed_for(graph.outputs) if isinstance(node.op, If)]
    if names := list({x.name: None for node in nodes for x in node.inputs}):
        values = compute(names)
        for node in nodes:
            assert isinstance(node.op, If)
            enter(node.op, [values[x.name] for x in node.inputs])
    return ran
