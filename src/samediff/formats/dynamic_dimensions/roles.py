"""What a node does with sizes, whichever format it came from."""

from __future__ import annotations

from typing import Any

from samediff.core.dtypes import Array
from samediff.core.types import TensorType
from samediff.formats.importers import ForeignOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable

# Which input holds the sizes of the result. ONNX's ops have capitals, and ours have none.
SIZES_INPUT = {"Reshape": 1, "Resize": 3, "reshape": 1}
RESHAPES = ("Reshape", "reshape")


def op_type(op: DynamicCustomOp) -> str:
    """The file's name for an op that was kept whole, and otherwise ours."""
    return op.name if isinstance(op, ForeignOp) else op.op_name


def is_among(node: Node, *words: str) -> bool:
    """Whether the op's type, as we or the file spell it, contains one of these words."""
    spellings = f"{op_type(node.op)} {_type_in_file(node)}".lower().replace("_", "")
    return any(word in spellings for word in words)


def describe(node: Node) -> str:
    return f"{_type_in_file(node)} {node.outputs[0].name if node.outputs else node.name!r}"


def settings(op: DynamicCustomOp) -> dict[str, Any]:
    own = op.properties_for_function()
    return own | dict(op.attributes) if isinstance(op, ForeignOp) else own


def bodies(op: DynamicCustomOp) -> list[Subgraph]:
    return [value for value in settings(op).values() if isinstance(value, Subgraph)]


def constant_of(x: SDVariable) -> Array | None:
    """The value of a numeric tensor, if it is the same in every run and is no trained weight."""
    if not isinstance(x.type, TensorType) or x.dtype.kind not in "fiuV":
        return None
    if x.type.constant is None and x.weight is not None and x.dtype.kind in "iu":
        return x.weight.array
    return x.type.constant


def _type_in_file(node: Node) -> str:
    proto = getattr(node.source, "proto", None)
    return op_type(node.op) if proto is None else str(proto.op_type)
