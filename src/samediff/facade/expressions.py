"""Losses that are written in the call, as in `loss=logits.max(1)`, and so are new on each one."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from samediff.graph.editing import decides_shapes
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.sources import Literal

_MOST_IN_GRAPH = 8
_MOST_FORMULAS = 64


class Formula(NamedTuple):
    """`key` is equal for variables that are computed alike, but for the values of `fed`."""

    key: Hashable
    fed: dict[SDVariable, Literal]


class Expressions:
    """Tells which of a graph's expressions repeat earlier ones, and takes the old ones out."""

    def __init__(self) -> None:
        # For each formula, the literals that it has always had. None is one that has varied.
        self._literals: dict[Hashable, list[Literal | None]] = {}
        self._written: deque[tuple[list[Node], Callable[[], object]]] = deque()
        self._mark: int | None = None

    def formula(self, results: Sequence[SDVariable]) -> Formula:
        """A literal that differs from call to call, such as a label, is fed from then on."""
        nodes, sources = nodes_needed_for(results), sources_of(results)
        literals = {node.outputs[0]: node.op for node in nodes if isinstance(node.op, Literal)}
        outline = (
            Subgraph.between([*sources, *literals], results),
            (*sources, *((op.dtype, op.shape) for op in literals.values())),
            tuple(node.name for node in nodes if not _is_unnamed(node)),  # errors show them
        )
        if len(self._literals) >= _MOST_FORMULAS and outline not in self._literals:
            self._literals.clear()
        usual = self._literals.setdefault(outline, list(literals.values()))
        fed = {}
        for position, (x, op) in enumerate(literals.items()):
            if op != usual[position] and not decides_shapes(x):
                fed[x], usual[position] = op, None
        return Formula((outline, *(None if x in fed else op for x, op in literals.items())), fed)

    def note(
        self, graph: Graph, losses: Sequence[SDVariable], forget: Callable[[], object]
    ) -> None:
        """Remember the nodes that were added for `losses` since the call before."""
        if self._mark is not None and not graph.open_traces:
            added = graph.nodes_since(self._mark)
            if added and (own := set(nodes_needed_for(losses)).intersection(added)):
                self._written.append(([node for node in added if node in own], forget))
        self._mark = graph.latest_position

    def retire(self, graph: Graph, wanted: Callable[[], Collection[SDVariable]]) -> None:
        """Set aside the oldest expressions, but for what has a name, a reader, or is `wanted`."""
        while len(self._written) > _MOST_IN_GRAPH and not graph.open_traces:
            (nodes, forget), kept = self._written.popleft(), wanted()
            forget()
            for node in reversed(nodes):
                is_idle = all(
                    y in graph and not y.consumers and y not in kept for y in node.outputs
                )
                if is_idle and node.outputs and _is_unnamed(node):
                    graph.set_aside(node)


def _is_unnamed(node: Node) -> bool:
    generated = re.fullmatch(r"(?:.*/)?(.*?)(?:_\d+)?", node.name, re.S)
    is_generated = generated is not None and generated[1] == node.op.op_name
    return is_generated and all(y.name.partition(":")[0] == node.name for y in node.outputs)
