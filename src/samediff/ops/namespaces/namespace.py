"""What the namespaces share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from samediff.core.dtypes import as_array
from samediff.core.types import type_of
from samediff.graph.contract.calling import Operand, as_variable, call, graph_of
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import SDVariable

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

    def _apply_after(
        self,
        prepare: Callable[..., SDVariable | Sequence[Operand]],
        op: DynamicCustomOp,
        *inputs: Operand,
        name: str | None,
    ) -> T:
        """Apply `op` to what `prepare` makes of the inputs, which it always gets as variables."""

        def result(variables: list[SDVariable]) -> Any:
            operands = prepare(*variables)
            return op(*([operands] if isinstance(operands, SDVariable) else operands), name=name)

        graph = graph_of(inputs) if self._graph is None else self._graph
        output: T
        if graph is not None:
            with graph.undoing_on_error():
                output = result([as_variable(graph, x) for x in inputs])
            return output
        graph, arrays = Graph.scratch(), [as_array(x) for x in inputs]
        parameters = [graph.add_input(type_of(array, -1)) for array in arrays]
        (output,) = Subgraph.between(parameters, [result(parameters)]).evaluate(arrays)
        return cast(T, np.array(output))
