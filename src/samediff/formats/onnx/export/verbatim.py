"""Imported nodes that go back into the file as they came."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import onnx
from onnx import NodeProto, helper

from samediff.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT64, STRING
from samediff.core.types import ABSENT, TensorType, ValueType
from samediff.formats.dynamic_dimensions.reshapes import WithDynamicSizes
from samediff.formats.onnx.export.kernels import has_kernel, is_allowed
from samediff.formats.onnx.export.native import Exported, OpsetGraph, Written, exporter, opset_of
from samediff.formats.onnx.op import OnnxOp
from samediff.formats.onnx.protos import domain_of, listed, subgraphs_of
from samediff.formats.onnx.source import NodeSource
from samediff.formats.onnx.table import MICROSOFT, ML
from samediff.graph.contract.calling import as_variable
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable


@dataclass(frozen=True)
class Verbatim(Written):
    """A node of the source file."""

    source: NodeSource


def verbatim(node: Node, source_opset: int, opset: int, has_source_sizes: bool) -> Verbatim | None:
    """The op that writes `node` back, unless it was edited or means something else by now."""
    source = node.source
    op = node.op.op if has_source_sizes and isinstance(node.op, WithDynamicSizes) else node.op
    if not isinstance(source, NodeSource) or source.op != op:
        return None
    if source.reads[: len(names := listed(source.proto.input))] != tuple(names):
        return None  # the op took some of the inputs in as properties
    if len(node.outputs) > len(source.proto.output):
        return None  # a damaged archive gave it another node's source
    if any(isinstance(key, int) and x.weight is None for key, x in zip(source.reads, node.inputs)):
        return None  # a weight inside a subgraph has given way to a computed value
    if not _keeps_its_meaning(source.proto, source_opset, opset):
        return None
    return Verbatim(source.proto.op_type, tuple(y.type for y in node.outputs), source)


@exporter(OnnxOp)
def onnx_op(op: OnnxOp, *inputs: SDVariable | None) -> Exported:
    """An op that was edited, or lost its source, is still one of ONNX's."""
    graph = cast(OpsetGraph, next((x.graph for x in inputs if x is not None), None))
    if graph is None or op.domain not in graph.domains:
        return None
    if any(isinstance(v, Subgraph) for _, v in op.attributes):
        return None
    variables = [as_variable(graph, x) for x in inputs]
    kinds, opset = [x.type for x in variables], opset_of(graph)
    proto = op.proto(kinds)
    if not _keeps_its_meaning(proto, op.opset, opset):
        return None
    if not (takes(proto, kinds, opset) and runs_correctly(proto, kinds, opset)):
        return None
    written = Verbatim(op.name, tuple(op.infer(*kinds)), NodeSource(proto, op, tuple(proto.input)))
    return graph.add_node(written, variables).outputs


def _keeps_its_meaning(node: NodeProto, source_opset: int, opset: int) -> bool:
    if opset == source_opset:
        return True
    if domain_of(node):
        return node.domain in (MICROSOFT, ML)  # any other is a function, written for that opset
    versions = {
        onnx.defs.has(node.op_type, at) and onnx.defs.get_schema(node.op_type, at).since_version
        for at in (source_opset, opset)
    }
    inner = (n for graph in subgraphs_of(node) for n in graph.node)
    return len(versions) == 1 and all(_keeps_its_meaning(n, source_opset, opset) for n in inner)


def takes(node: NodeProto, inputs: Sequence[ValueType], opset: int) -> bool:
    """Whether the node is sure to be valid for inputs that it was not written for."""
    if subgraphs_of(node):
        return False  # they declare types and shapes of their own
    if node.domain == ML:
        return all(kind.dtype in (FLOAT32, INT64, STRING) for kind in inputs)
    if node.domain == MICROSOFT:
        return not any(kind.dtype in (FLOAT64, BFLOAT16) for kind in inputs)
    if domain_of(node) or not onnx.defs.has(node.op_type, opset):
        return False
    return all(
        is_allowed(node.op_type, opset, position, kind.dtype)
        for position, kind in enumerate(inputs[: len(node.input)])
        if isinstance(kind, TensorType) and kind != ABSENT
    )


def runs_correctly(node: NodeProto, inputs: Sequence[ValueType], opset: int) -> bool:
    """False for what ONNX Runtime refuses, or computes otherwise than ONNX defines it."""
    if domain_of(node) or not onnx.defs.has(node.op_type, opset):
        return True
    for graph in subgraphs_of(node):
        if not all(runs_correctly(inner, (), opset) for inner in graph.node):
            return False
    position = int(node.op_type == "Where")
    x = inputs[position] if inputs else None
    is_usual = isinstance(x, TensorType) and (x.dtype.kind in "fiub" or x.dtype == BFLOAT16)
    if x is not None and is_usual and not has_kernel(node.op_type, x.dtype):
        return False
    settings: dict[str, Any] = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    is_same = settings.get("auto_pad", b"").startswith(b"SAME")
    match node.op_type:
        case "Conv" | "MaxPool" | "AveragePool" | "LpPool":
            return not (is_same and max(settings.get("dilations", [1])) > 1)
        case "LRN":
            rank = len(x.shape) if isinstance(x, TensorType) and x.shape is not None else 4
            return settings["size"] % 2 == 1 and rank == 4
        case "GlobalLpPool" | "RoiAlign":
            return opset < 22
        case "Pow":
            return all(has_kernel("Pow", kind.dtype) for kind in inputs)
        case "OneHot" | "MelWeightMatrix":
            return all(kind.dtype != FLOAT64 for kind in inputs)
        case "LSTM" | "GRU" | "RNN":
            return not settings.get("layout")
    return True
