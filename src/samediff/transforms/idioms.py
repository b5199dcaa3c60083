"""Runs a spelled-out function as the whole that it stands for."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.idioms import idiom_at
from samediff.graph.variable import SDVariable


def with_idioms_replaced(
    inputs: Sequence[SDVariable], outputs: Sequence[SDVariable]
) -> tuple[Sequence[SDVariable], Sequence[SDVariable]]:
    """The inputs and outputs of a private copy or, if no value needs mending, those given."""
    nodes, given = nodes_needed_for(outputs, given=inputs), {x for x in inputs if x.producer}
    found = ((node, idiom_at(node, kept=given)) for node in nodes)
    idioms = {node: idiom for node, idiom in found if idiom and idiom.mends_value}
    if not idioms:
        return inputs, outputs
    graph = Graph.scratch()
    graph.reserve_names(node.name for node in nodes)
    copies = {x: graph.add_input(x.type) for x in inputs}
    for node in nodes:
        if idiom := idioms.get(node):
            for y, copy in zip(node.outputs, idiom.results(copies[x] for x in idiom.operands)):
                copies[y] = copy if copy.dtype == y.dtype else copy.cast_to(y.dtype)
        else:
            same = graph.add_node(node.op, [copies[x] for x in node.inputs], node.name)
            copies.update(zip(node.outputs, same.outputs))
    return [copies[x] for x in inputs], [copies[y] for y in outputs]
