"""Finds where a graph has left the types and sizes that its source file declares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import ValueInfoProto

from samediff.core.dtypes import is_float
from samediff.core.errors import SameDiffError
from samediff.core.types import TensorType, ValueType
from samediff.formats.onnx.datatypes import dtype_to_onnx, type_from_onnx
from samediff.formats.onnx.source import (
    ModelSource,
    NodeSource,
    all_tensors,
    has_other_elements,
    stored_number,
)
from samediff.graph.variable import Node, SDVariable

# The ops that take sizes from floats, and the first of their inputs that may hold some.
_SIZED_BY_FLOATS = {"Range": 0, "OneHot": 1, "Resize": 1, "Upsample": 1}


def outdated_values(source: ModelSource, nodes: Sequence[Node]) -> set[SDVariable]:
    """Those whose type or shape an edit may have changed, with all that `nodes` make of them."""
    outdated = {*_retyped_inputs(source), *_changed_constants(source, nodes)}
    for node in nodes:
        if not outdated.isdisjoint(node.inputs) or _reads_another_type(source, node):
            outdated.update(node.outputs)
    return outdated


def contradicts(kind: ValueType, declared: ValueInfoProto) -> bool:
    """What a declaration leaves open, nothing contradicts."""
    theirs = declared_type(declared)
    return theirs is not None and _differ(kind, theirs)


def declared_type(declared: ValueInfoProto) -> ValueType | None:
    try:
        return type_from_onnx(declared.type)
    except SameDiffError:  # tools that add an output often leave its type out
        return None


def _differ(ours: ValueType, theirs: ValueType) -> bool:
    if type(theirs) is not type(ours) or theirs.dtype != ours.dtype:
        return True
    if not (isinstance(ours, TensorType) and isinstance(theirs, TensorType)):
        return False
    if ours.shape is None or theirs.shape is None:
        return False
    pairs = zip(ours.shape, theirs.shape)
    return ours.rank != theirs.rank or any(
        a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    )


def _retyped_inputs(source: ModelSource) -> Iterator[SDVariable]:
    """Another shape does not count: it comes from `shapes=`, which the signature allows for."""
    for declared in source.model.graph.input:
        x, kind = source.variables.get(declared.name), declared_type(declared)
        if x is not None and kind is not None and x.dtype != kind.dtype:
            yield x


def _changed_constants(source: ModelSource, nodes: Sequence[Node]) -> Iterator[SDVariable]:
    sizing = _floats_that_decide_sizes(nodes)
    for _, tensor in all_tensors(source.model.graph):
        number = stored_number(tensor)
        if number is None or (x := source.stored[number]) is None or x.weight is None:
            continue
        array = x.weight.array
        may_be_size = x in sizing or (array.itemsize >= 4 and not is_float(array.dtype))
        if (tensor.data_type, tuple(tensor.dims)) != (dtype_to_onnx(array.dtype), array.shape) or (
            may_be_size and has_other_elements(tensor, array)
        ):
            yield x


def _floats_that_decide_sizes(nodes: Sequence[Node]) -> set[SDVariable]:
    """As a resize's scale does. A weight meets the model's inputs before it meets an integer."""
    data = {x for node in nodes for x in node.inputs if x.producer is None and x.weight is None}
    for node in nodes:
        if _op_type(node) not in ("Shape", "Size") and not data.isdisjoint(node.inputs):
            data.update(node.outputs)
    sizing: set[SDVariable] = set()
    for node in reversed(nodes):
        if (first := _SIZED_BY_FLOATS.get(_op_type(node))) is not None:
            sizing.update(node.inputs[first:])
        if _op_type(node) not in ("Shape", "Size") and any(
            y not in data and (y in sizing or (y.dtype.kind == "i" and y.dtype.itemsize >= 4))
            for y in node.outputs
        ):
            sizing.update(node.inputs)
    return sizing


def _op_type(node: Node) -> str:
    return node.source.proto.op_type if isinstance(node.source, NodeSource) else ""


def _reads_another_type(source: ModelSource, node: Node) -> bool:
    """Whether an input has given way to one that is unlike it, or to other sizes."""
    reads = node.source.reads if isinstance(node.source, NodeSource) else ()
    for key, x in zip(reads, node.inputs):
        old = source.variables.get(key) if isinstance(key, str) else None
        if old is not None and old is not x and old.type != x.type and not _both_hold_data(old, x):
            return True
    return False


def _both_hold_data(old: SDVariable, new: SDVariable) -> bool:
    """Floats of one shape, which can differ only in the elements that inference knows."""
    return is_float(old.dtype) and (old.dtype, old.shape) == (new.dtype, new.shape)
