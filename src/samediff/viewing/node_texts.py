"""The names and the properties that the page shows for a node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from samediff.core.dtypes import dtype_name
from samediff.core.text import printable
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import ControlFlow

_LONGEST_PROPERTY = 300
# The attributes in which ONNX gives the type of a result as a number.
_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype"


def given_name(node: Node) -> str:
    """ONNX names a node. Other formats, and `rename`, name its result."""
    given = (
        [node.source.proto.name, *node.source.proto.output] if hasattr(node.source, "proto") else []
    )
    return next(filter(None, [*given, *(y.name for y in node.outputs)]), node.name)


def inner_name(x: SDVariable) -> str:
    """A subgraph keeps no names of tensors, but its nodes know the ONNX nodes they came from."""
    if (node := x.producer) is None or not hasattr(node.source, "proto"):
        return x.name
    return dict(zip(node.outputs, node.source.proto.output)).get(x) or x.name


def has_bodies(node: Node) -> bool:
    values = [*_settings(node).values(), getattr(node.op, "body", None)]
    return any(isinstance(value, Subgraph | ControlFlow) for value in values)


def properties(node: Node) -> dict[str, str]:
    return {printable(key): shortened(text) for key, text in _properties(node)}


def shortened(text: str) -> str:
    return printable(text[:_LONGEST_PROPERTY]) + ("…" if len(text) > _LONGEST_PROPERTY else "")


def _settings(node: Node) -> dict[str, Any]:
    attributes = getattr(node.op, "attributes", None)
    return node.op.properties_for_function() if attributes is None else dict(attributes)


def _properties(node: Node) -> Iterator[tuple[str, str]]:
    settings = _settings(node)
    if "kernel_first" in settings and (filters := node.inputs[1].shape):
        yield "kernel", str(list(filters[:-2] if settings["kernel_first"] else filters[2:]))
    for key, value in settings.items():
        if isinstance(value, np.dtype):
            yield key, dtype_name(value)
        elif key in _TYPE_ATTRIBUTES and isinstance(value, int):
            yield key, str(node.outputs[0].type).partition("[")[0]
        elif isinstance(value, tuple) and value:
            yield key, str(list(value[:_LONGEST_PROPERTY]))
        elif not isinstance(value, Subgraph | bytes | tuple | None):
            yield key, str(value)
