"""What both the tables and the page say of a graph's nodes and weights."""

from __future__ import annotations

import math

from samediff.graph.graph import Graph
from samediff.graph.variable import Node, SDVariable
from samediff.transforms.copying import copy_into
from samediff.transforms.weights import find_weights


def op_label(node: Node) -> str:
    """An op goes by the name that it has in its file, if that is known."""
    source, name = node.source, node.op.properties_for_function().get("name")
    if hasattr(source, "proto") and getattr(source, "op", None) == node.op:
        return str(source.proto.op_type)
    return name if hasattr(node.op, "attributes") and isinstance(name, str) else node.op.op_name


def is_copy(node: Node) -> bool:
    """Whether it only hands on its input, as the identities around each TensorFlow call do."""
    return op_label(node).lower() == "identity" and len(node.inputs) == 1


def maker_of(x: SDVariable) -> Node | None:
    """The node that computes the values of `x`, through any copies."""
    while (node := x.producer) is not None and is_copy(node):
        x = node.inputs[0]
    return node


def trainable_weights(graph: Graph) -> list[SDVariable]:
    """What `make_trainable` would choose. It looks in a copy, since the search edits a graph."""
    copy = Graph.scratch()
    copies = copy_into(copy, graph.variables)
    copy.source = graph.source
    copy.gradient_nodes = {
        twin for node in graph.gradient_nodes if (twin := copies[node.outputs[0]].producer)
    }
    names = {w.name for w in find_weights(copy, with_codes=True)}
    return [x for x in graph.variables if x.name in names]


def element_count(x: SDVariable) -> int:
    return math.prod(x.tensor_type.static_shape or ())
