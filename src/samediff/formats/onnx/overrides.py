"""Op classes that override an ONNX op type through `onnx_name`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from samediff.core.dtypes import Array
from samediff.core.types import ABSENT
from samediff.formats.onnx.op import OnnxOp
from samediff.formats.onnx.source import Key
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.foreign import Attributes
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.contract.registry import override_for
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable, VariableType, Weight
from samediff.ops.primitives.sources import Literal, StringLiteral


def overriding_class(domain: str, op_type: str) -> type[DynamicCustomOp] | None:
    """A name may carry its domain. Without one, a user's override holds in every domain."""
    found = override_for("onnx", f"{domain}.{op_type}") or override_for("onnx", op_type)
    return None if found and domain and is_built_in(found) else found


def overriding_op(
    op_class: type[DynamicCustomOp],
    node: OnnxOp,
    reads: Sequence[Key],
    constants: Mapping[Key, Array | None],
) -> tuple[DynamicCustomOp, list[Key]]:
    """The op for a node, and the `reads` that it takes."""
    graph, keys = Graph.scratch(), {}
    inputs: list[SDVariable | None] = []
    for key in reads:
        name = graph.unused_name(str(key) or "absent")
        if (array := constants.get(key)) is not None:
            x = graph.add_stored(Weight(array), VariableType.CONSTANT, name)
        else:
            x = graph.placeholder(name)
        keys[x] = key
        inputs.append(None if key == "" else x)
    values = {
        name: value.reference()[0] if isinstance(value, Literal | StringLiteral) else value
        for name, value in node.attributes
    }
    attrs = Attributes(node.name, values, _defaults(node), inputs)
    op = op_class.init_from_onnx(attrs)
    attrs.require_all_read()
    return _for_one_node(op, attrs.operands), ["" if x is None else keys[x] for x in attrs.operands]


def _for_one_node(op: DynamicCustomOp, operands: Sequence[SDVariable | None]) -> DynamicCustomOp:
    """Types are not known yet, so only noise that shows with guessed ones is the node's own."""
    kinds = [ABSENT if x is None else x.type for x in operands]
    if is_built_in(type(op)) or not isinstance(op, CompositeOp):
        return op
    found = op.likely_definition(kinds)
    return op if found is None else op.for_one_use(found[1])


def _defaults(node: OnnxOp) -> dict[str, Any]:
    if not onnx.defs.has(node.name, node.opset, node.domain):
        return {}
    declared = node.schema().attributes.values()
    values = {
        a.name: helper.get_attribute_value(a.default_value)
        for a in declared
        if a.default_value.type
    }
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}
