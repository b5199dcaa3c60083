"""From one computing node to ops: through a class that overrides its type, or else the table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from samediff.core.errors import DataTypeError, NotKnownYetError, UnsupportedError
from samediff.core.limits import require_output_count
from samediff.formats.dataflow import FlowNode
from samediff.formats.frames import Value
from samediff.formats.importers import require_read
from samediff.formats.tensorflow.op import TensorFlowOp
from samediff.formats.tensorflow.protos import attribute_value
from samediff.formats.tensorflow.table import IMPORTERS
from samediff.graph.contract.calling import call
from samediff.graph.contract.foreign import Attributes
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.contract.registry import override_for
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable

# Attributes that only guide TensorFlow's own kernels, or repeat what the inputs show.
_HINTS = {"N", "T", "SrcT", "Index", "grad_a", "grad_b", "grad_x", "grad_y", "use_cudnn_on_gpu"}


def is_supported(op_type: str) -> bool:
    return op_type in IMPORTERS or override_for("tensorflow", op_type) is not None


def output_names(op_type: str) -> list[str] | None:
    """None for an op that the table does not describe."""
    return IMPORTERS[op_type].output_names if op_type in IMPORTERS else None


def gives_list(op_type: str) -> bool:
    return op_type in IMPORTERS and any("*" in output for output in IMPORTERS[op_type].outputs)


def output_count(node: FlowNode) -> int:
    """One for an op that the table does not describe."""
    outputs = IMPORTERS[node.op].outputs if node.op in IMPORTERS else [""]
    counts = [output.partition("*")[2] for output in outputs]
    return require_output_count(
        sum(
            node.payload[n].i if n in node.payload else len(node.inputs) if n else 1 for n in counts
        )
    )


def translate(graph: Graph, node: FlowNode, inputs: list[Value]) -> Sequence[Value]:
    override = override_for("tensorflow", node.op)
    if override is not None and (node.op not in IMPORTERS or not is_built_in(override)):
        return _overridden(graph, override, node, inputs)
    importer = IMPORTERS[node.op]
    names = [n for n in node.payload if n in importer.attribute_names or not _is_hint(node, n)]
    require_read(names, importer.attribute_names)
    attributes = _values(node, sorted(names))
    output_count(node)
    try:
        with graph.undoing_on_error():
            return importer.apply(inputs, attributes)
    except NotKnownYetError as error:
        if not all(isinstance(x, SDVariable) for x in inputs):
            raise UnsupportedError(
                f"{error.reason} Give the inputs' shapes with shapes=."
            ) from None
        return call(TensorFlowOp(node.op, tuple(attributes.items())), inputs)


def _overridden(
    graph: Graph, op_class: type[DynamicCustomOp], node: FlowNode, inputs: list[Value]
) -> list[SDVariable]:
    tensors = [x for x in inputs if isinstance(x, SDVariable)]
    if len(tensors) < len(inputs):
        raise DataTypeError("its inputs must be tensors, not tensor lists.")
    public = [name for name in node.payload if not name.startswith("_")]
    attrs = Attributes(node.op, _values(node, public), inputs=tensors)
    attrs.ignore(*(name for name in public if _is_hint(node, name)))
    op = op_class.init_from_tensorflow(attrs)
    attrs.require_all_read()
    return call(op, attrs.operands, graph=graph)


def _is_hint(node: FlowNode, name: str) -> bool:
    """Besides `_HINTS`: TensorFlow's private notes, and type variables such as T and Tidx."""
    attribute = node.payload[name]
    is_type = attribute.HasField("type") or attribute.list.type
    return name in _HINTS or name.startswith("_") or (name.startswith("T") and bool(is_type))


def _values(node: FlowNode, names: Sequence[str]) -> Mapping[str, Any]:
    return {name: attribute_value(node.payload[name]) for name in names}
