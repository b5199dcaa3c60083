"""Changes the data types of placeholders and stored values, so that all after them follows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from samediff.core.dtypes import DataType, as_array, is_float
from samediff.core.errors import GraphError
from samediff.core.types import ABSENT, TensorType
from samediff.graph import editing
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.inference import located
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.ops.primitives.sources import Literal


def convert_data_types(graph: Graph, dtypes: Mapping[SDVariable, DataType]) -> None:
    """Numbers in formulas follow too. Meeting a value that was left as it is, is an error."""
    before = {x: x.dtype for x in graph.variables}
    # The values that have their type from a placeholder or a stored value that keeps its own.
    kept = {x for x in graph.variables if x.producer is None and x not in dtypes}
    with editing.transaction(graph):
        for x, dtype in dtypes.items():
            _convert_source(x, dtype)
        order = []
        for node in graph.nodes:
            mark = graph.mark()
            if any(x.dtype != before[x] for x in node.inputs):
                _follow(node, before, kept)
                editing.infer_again(node)
            order += [*graph.nodes_since(mark), node]
            kept_types = {x.dtype for x in node.inputs if x in kept}
            kept.update(y for y in node.outputs if y.dtype in kept_types)
        graph.reorder(order)
        graph.loss_variables = graph.loss_variables  # they must still be floats


def float_sources(graph: Graph) -> list[SDVariable]:
    """What to convert for the whole graph to compute in another float type."""
    sources = (x for x in graph.variables if x.producer is None)
    return [x for x in sources if isinstance(x.type, TensorType) and is_float(x.dtype)]


def _convert_source(x: SDVariable, dtype: DataType) -> None:
    if x.producer is not None:
        raise GraphError(
            f"{x.name!r} is computed, and follows its inputs. Convert those, or use cast_to."
        )
    if x.weight is None:
        x.type = TensorType(dtype, x.tensor_type.shape)
        return
    if x.variable_type is VariableType.VARIABLE and not is_float(dtype):
        raise GraphError(f"{x.name!r} is trained, so it must be a float. Make it a constant first.")
    with located(f"converting {x.name!r}"):
        x.weight.array = as_array(x.weight.array, dtype)
    x.weight.version += 1
    x.type = editing.stored_type(x.weight.array, x.variable_type)


def _follow(node: Node, before: Mapping[SDVariable, DataType], kept: set[SDVariable]) -> None:
    """Casts the inputs that shared a type with a converted one, and converts subgraphs."""
    positions = node.op.same_type_inputs or range(len(node.inputs))
    peers = [x for position, x in enumerate(node.inputs) if position in positions]
    changes = {before[x]: x.dtype for x in peers if x.dtype != before[x]}
    if node.op.same_type_inputs == ():  # among such inputs, integers may be sizes or indices
        changes = {old: new for old, new in changes.items() if is_float(old)}
    changes = {old: new for old, new in changes.items() if not kept.intersection(_of(old, peers))}
    casts = {
        x: x.cast_to(new)
        for old, new in changes.items()
        for x in _of(old, peers)
        if before[x] == old
    }
    editing.rewire(
        node, tuple(casts.get(x, x) if i in positions else x for i, x in enumerate(node.inputs))
    )
    if (op := _with_converted(node.op, changes, inside=False)) != node.op:
        node.op, node.source = op, None


def _of(dtype: DataType, variables: list[SDVariable]) -> list[SDVariable]:
    return [x for x in dict.fromkeys(variables) if x.dtype == dtype and x.type != ABSENT]


def _with_converted(value: Any, changes: Mapping[DataType, DataType], inside: bool) -> Any:
    """`value`, with the data types changed that are named `inside` a subgraph."""
    match value:
        case Literal() if inside and value.dtype in changes:
            return Literal.of(value.array.astype(changes[value.dtype]))
        case np.dtype() if inside:
            return changes.get(value, value)
        case tuple():
            return tuple(_with_converted(item, changes, inside) for item in value)
        case DynamicCustomOp():
            properties = value.properties_for_function().items()
            return value.replace(**{k: _with_converted(v, changes, inside) for k, v in properties})
        case Subgraph():
            return replace(value, steps=_with_converted(value.steps, changes, inside=True))
        case SubgraphStep() if (op := _with_converted(value.op, changes, inside)) != value.op:
            return replace(value, op=op, source=None)
    return value
