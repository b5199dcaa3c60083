"""A graph as flat lists, so that pickle and deepcopy need not follow its edges by recursion.

They work in two steps. `rebuilt` makes the variables and nodes from a `skeleton`. The graph's other
attributes come after that, and the handles among them are found again by name.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from samediff.graph.variable import Node

if TYPE_CHECKING:
    from samediff.graph.graph import Graph

Skeleton: TypeAlias = tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]


def skeleton(graph: Graph) -> Skeleton:
    variables = [(x.name, x.type, x.variable_type, x.weight) for x in graph.variables]
    nodes = [
        (node.op, [x.name for x in node.inputs], [y.name for y in node.outputs], node.name)
        for node in graph.nodes
    ]
    return variables, nodes


def rebuilt(graph_class: type[Graph], parts: Skeleton) -> Graph:
    graph = graph_class()
    for name, kind, origin, weight in parts[0]:
        graph._add_variable(name, kind, origin).weight = weight
    for op, inputs, outputs, name in parts[1]:
        xs, ys = (tuple(graph._variables[n] for n in names) for names in (inputs, outputs))
        graph._link(Node(op, xs, ys, name, graph, graph.mark()))
    return graph
