"""What the namespaces share."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from samediff.graph.calling import Operand, call
from samediff.graph.graph import Graph
from samediff.graph.op import DynamicCustomOp

# What the functions return: variables in a graph's namespace, and arrays in the package's own.
T = TypeVar("T")


class Namespace(Generic[T]):
    """A group of functions, each of which applies one op.

    Bound to a graph, they add nodes to it. Unbound, they compute at once on arrays; given
    variables, they add nodes to the graph of those.
    """

    _graph: Graph | None

    def __init__(self, graph: Graph | None = None) -> None:
        self._graph = graph

    def _apply(self, op: DynamicCustomOp, *inputs: Operand, name: str | None) -> T:
        (output,) = self._apply_all(op, *inputs, name=name)
        return output

    def _apply_all(self, op: DynamicCustomOp, *inputs: Operand, name: str | None) -> tuple[T, ...]:
        outputs: list[Any] = call(op, inputs, graph=self._graph, name=name)
        return tuple(outputs)
