"""Edits that change types: each infers downstream, then commits or rolls back."""

from __future__ import annotations

import copy
import graphlib
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from samediff.core.dtypes import Array, is_float, is_integer
from samediff.core.errors import DataTypeError, GraphError, SameDiffError
from samediff.core.limits import MOST_KNOWN_ELEMENTS
from samediff.core.types import TensorType, ValueType
from samediff.graph.inference import infer_types
from samediff.graph.variable import Node, SDVariable, VariableType, Weight

if TYPE_CHECKING:
    from samediff.graph.graph import Graph


def retype(kinds: Mapping[SDVariable, ValueType], stale: Iterable[Node] = ()) -> None:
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
            for variable, kind in zip(node.outputs, _output_types(node)):
                if kind != variable.type:
                    change(variable, kind)
    except BaseException:
        for variable, kind in before.items():
            variable.type = kind
        raise


def decides_shapes(variable: SDVariable) -> bool:
    """Whether some shape would be less well known without the elements of `variable`."""
    kinds: dict[SDVariable, ValueType] = {variable: variable.tensor_type.without_elements()}
    queue = {node.position: node for node in variable.consumers}
    while queue:
        node = queue.pop(min(queue))
        try:
            outputs = infer_types(node.op, [kinds.get(x, x.type) for x in node.inputs])
        except SameDiffError:
            return True
        for y, kind in zip(node.outputs, outputs):
            # An integer may be an axis, which counts once feeds have said what the rank is.
            if y.shape is None and is_integer(variable.dtype):
                return True
            if kind != y.type:
                if not isinstance(kind, TensorType) or kind.shape != y.shape:
                    return True
                kinds[y] = kind
                queue.update((reader.position, reader) for reader in y.consumers)
    return False


def infer_again(node: Node) -> None:
    """Bring the types of one node's outputs up to date, and no others."""
    for variable, kind in zip(node.outputs, _output_types(node)):
        variable.type = kind


def _output_types(node: Node) -> Sequence[ValueType]:
    kinds = node.graph.infer_node(node.op, node.inputs, node.name)
    if len(kinds) != len(node.outputs):
        raise GraphError(
            f"{node.op.op_name} {node.name!r} would have {len(kinds)} outputs in place "
            f"of {len(node.outputs)}. Add a new node instead."
        )
    return kinds


def replace_input(graph: Graph, node: Node, position: int, variable: SDVariable) -> None:
    if not isinstance(position, int) or not -len(node.inputs) <= position < len(node.inputs):
        raise GraphError(f"{node.name!r} has {len(node.inputs)} inputs, so no input {position!r}.")
    inputs = list(node.inputs)
    inputs[position] = variable
    replace_inputs(graph, {node: tuple(inputs)})


def replace_inputs(graph: Graph, inputs: Mapping[Node, tuple[SDVariable, ...]]) -> None:
    """Give each of these nodes new inputs."""
    before = {node: node.inputs for node in inputs}
    reads_later_node = any(
        x.producer is not None and x.producer.position >= node.position
        for node, xs in inputs.items()
        for x in xs
    )
    if reads_later_node and graph.open_traces:
        raise GraphError("this edit cannot be made while a branch or a loop's body is being built.")
    order = graph.nodes if reads_later_node else []
    try:
        for node, xs in inputs.items():
            rewire(node, xs)
        graph.reorder(_sorted(order))
        retype({}, inputs)
    except BaseException:
        for node, xs in before.items():
            rewire(node, xs)
        graph.reorder(order)
        raise


def redirect(readers: Iterable[Node], old: SDVariable, new: SDVariable) -> None:
    """Make the `readers` read `new` wherever they read `old`."""
    for node in list(readers):
        for position in [i for i, x in enumerate(node.inputs) if x is old]:
            node.graph.replace_input(node, position, new)


def rewire(node: Node, inputs: tuple[SDVariable, ...]) -> None:
    """Change a node's edges, and nothing else."""
    for x in node.inputs:
        x.consumers.pop(node, None)
    node.inputs = inputs
    for x in inputs:
        x.consumers[node] = None


def convert(variables: Sequence[SDVariable], origin: VariableType) -> None:
    """Make stored values trained ones, or constants."""
    kinds: dict[SDVariable, ValueType] = {}
    for variable in variables:
        array = stored_weight(variable).array
        if origin is VariableType.VARIABLE and not is_float(variable.dtype):
            raise DataTypeError(f"{variable.name!r} is {variable.type}: only floats are trained.")
        kinds[variable] = stored_type(array, origin)
    retype({x: kind for x, kind in kinds.items() if kind != x.type})
    for variable in variables:
        variable.variable_type = origin
        if origin is VariableType.VARIABLE:
            # Training writes in place, and an importer may have lent us the file's own bytes.
            weight = stored_weight(variable)
            weight.array = np.require(weight.array, requirements=["C", "A", "W", "O"])


def stored_weight(variable: SDVariable) -> Weight:
    if variable.weight is None:
        kind = "computed" if variable.producer else "a placeholder"
        raise GraphError(
            f"{variable.name!r} is {kind} and stores no value: only variables and constants do."
        )
    return variable.weight


def stored_type(array: Array, origin: VariableType) -> TensorType:
    """Inference may rely on the elements of a small constant, but never on a variable's."""
    return TensorType.of(array, MOST_KNOWN_ELEMENTS if origin is VariableType.CONSTANT else -1)


def weight_type(weight: Weight, origin: VariableType) -> TensorType:
    """As `stored_type`, but a constant that `varies` is as little known as a variable."""
    return stored_type(weight.array, VariableType.VARIABLE if weight.varies else origin)


@contextmanager
def transaction(graph: Graph) -> Iterator[None]:
    """For an edit of many steps: if one fails, all are undone. It costs a pass over the graph."""
    weights = [x.weight for x in graph.variables if x.weight is not None]
    states = [
        (thing, {name: _snapshot(value) for name, value in vars(thing).items()})
        for thing in (graph, *graph.variables, *graph.nodes, *weights)
    ]
    try:
        yield
    except BaseException:
        for thing, state in states:
            vars(thing).update(state)
        raise


def _snapshot(value: object) -> object:
    return copy.copy(value) if isinstance(value, dict | list | set) else value


def _sorted(nodes: list[Node]) -> list[Node]:
    """Producers first, and otherwise as near to the present order as can be."""
    sorter = graphlib.TopologicalSorter(
        {node: [x.producer for x in node.inputs if x.producer is not None] for node in nodes}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [repr(node.name) for node in error.args[1]]
        cycle = " -> ".join(names if len(names) < 8 else [*names[:3], "...", *names[-3:]])
        raise GraphError(
            f"the edit would make a cycle, {cycle}. To feed a value back, use while_loop."
        ) from None
    ready: list[tuple[int, Node]] = []
    result = []
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (node.position, node))
        result.append(heapq.heappop(ready)[1])
        sorter.done(result[-1])
    return result
