"""Ops as plain data that JSON can hold, and back. Reading a record runs no code from it."""

from __future__ import annotations

import base64
import enum
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from samediff.core.dtypes import as_dtype, dtype_name
from samediff.core.errors import ArgumentError, SameDiffError, UnsupportedError
from samediff.core.limits import require_output_count
from samediff.graph.contract import registry
from samediff.graph.subgraph import Subgraph, SubgraphStep

if TYPE_CHECKING:
    from samediff.graph.contract.op import DynamicCustomOp


def op_to_record(op: DynamicCustomOp) -> dict[str, Any]:
    """The name and the properties, which are all that `op_from_record` needs."""
    try:
        properties = {name: encoded(value) for name, value in op.properties_for_function().items()}
    except SameDiffError as error:
        error.where = error.where or op.op_name
        raise
    return {"op_name": type(op).op_name, "properties": properties}


def op_from_record(record: Mapping[str, Any]) -> DynamicCustomOp:
    try:
        properties = {name: _decoded(value) for name, value in record["properties"].items()}
        return registry.op_class(record["op_name"])(**properties)
    except SameDiffError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"this is no record of an op ({type(error).__name__}: {error}). "
            "It needs an 'op_name' and that op's 'properties', as to_dict() gives them."
        ) from None


def encoded(value: Any) -> Any:
    match value:
        case enum.Enum():
            return value.name
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | int() | float() | str():
            return value
        case tuple():
            return list(map(encoded, value))
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case np.dtype():
            return {"dtype": dtype_name(value)}
        case Subgraph(input_count, steps, outputs):
            rows = [[op_to_record(s.op), list(s.inputs), s.output_count, s.name] for s in steps]
            return {"input_count": input_count, "steps": rows, "outputs": list(outputs)}
    if hasattr(value, "op_name"):
        return op_to_record(value)
    raise UnsupportedError(
        f"a property that is a {type(value).__name__} cannot be written down. "
        "Use numbers, text, data types, enums, ops, or tuples of those."
    )


def _decoded(data: Any) -> Any:
    match data:
        case list():
            return tuple(map(_decoded, data))
        case {"op_name": _}:
            return op_from_record(data)
        case {"float": text}:
            return float(text)
        case {"bytes": text}:
            return base64.b64decode(text, validate=True)
        case {"dtype": name}:
            return as_dtype(name)
        case {"input_count": input_count, "steps": rows, "outputs": outputs}:
            steps = (
                SubgraphStep(op_from_record(op), tuple(xs), n, name) for op, xs, n, name in rows
            )
            return _well_formed(Subgraph(input_count, tuple(steps), tuple(outputs)))
        case dict():
            raise ValueError(f"the keys {list(data)} describe no property")
    return data


def _well_formed(subgraph: Subgraph) -> Subgraph:
    count = subgraph.input_count
    reads = [(step.inputs, step.output_count) for step in subgraph.steps]
    for numbers, added in [*reads, (subgraph.outputs, 0)]:
        if not all(isinstance(number, int) and 0 <= number < count for number in numbers):
            raise ValueError(f"a subgraph reads values {list(numbers)} where it has {count}")
        count += require_output_count(added)
    return subgraph
