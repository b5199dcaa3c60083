"""Edits that change types: each infers downstream, then commits or rolls back."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from samediff.core.errors import GraphError
from samediff.core.types import ValueType
from samediff.graph.variable import Node, SDVariable

if TYPE_CHECKING:
    from samediff.graph.graph import Graph


def retype(graph: Graph, kinds: Mapping[SDVariable, ValueType], stale: Iterable[Node] = ()) -> None:
    """Change these types and infer the `stale` nodes again, along with all that follows."""
    before: dict[SDVariable, ValueType] = {}
    queue = {node.position: node for node in stale}
    positions = sorted(queue)

    def change(variable: SDVariable, kind: ValueType) -> None:
        before.setdefault(variable, variable.type)
        variable.type = kind
        for consumer in variable.consumers:
            if consumer.position not in queue:
                queue[consumer.position] = consumer
                heapq.heappush(positions, consumer.position)

    try:
        for variable, kind in kinds.items():
            change(variable, kind)
        while positions:
            node = queue[heapq.heappop(positions)]
            inferred = graph.infer_node(node.op, node.inputs, node.name)
            if len(inferred) != len(node.outputs):
                raise GraphError(
                    f"{node.op.op_name} {node.name!r} would have {len(inferred)} outputs in place "
                    f"of {len(node.outputs)}. Add a new node instead."
                )
            for variable, kind in zip(node.outputs, inferred):
                if kind != variable.type:
                    change(variable, kind)
    except BaseException:
        for variable, kind in before.items():
            variable.type = kind
        raise


def replace_input(graph: Graph, node: Node, position: int, variable: SDVariable) -> None:
    if not -len(node.inputs) <= position < len(node.inputs):
        raise GraphError(f"{node.name!r} has {len(node.inputs)} inputs, so no input {position}.")
    before, after, order = node.inputs, list(node.inputs), graph.nodes
    after[position] = variable
    _rewire(node, tuple(after))
    try:
        if variable.producer is not None and variable.producer.position >= node.position:
            graph.reorder(_sorted(order, node, variable))
        retype(graph, {}, [node])
    except BaseException:
        _rewire(node, before)
        graph.reorder(order)
        raise


def _rewire(node: Node, inputs: tuple[SDVariable, ...]) -> None:
    for x in node.inputs:
        x.consumers.pop(node, None)
    node.inputs = inputs
    for x in inputs:
        x.consumers[node] = None


def _sorted(nodes: list[Node], edited: Node, variable: SDVariable) -> list[Node]:
    """Producers first, and otherwise as near to the present order as can be."""
    sorter = graphlib.TopologicalSorter(
        {node: [x.producer for x in node.inputs if x.producer is not None] for node in nodes}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError:
        raise GraphError(
            f"{edited.name!r} cannot read {variable.name!r}, which is computed from its own "
            "output. To feed a value back, use while_loop."
        ) from None
    ready: list[tuple[int, Node]] = []
    result = []
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (node.position, node))
        result.append(heapq.heappop(ready)[1])
        sorter.done(result[-1])
    return result
