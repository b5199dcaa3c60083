"""What a graph remembers of the ONNX file that it came from, so that it can be written back.

The file is kept as a skeleton: every initializer and tensor-valued `Constant`, at any depth, is
*hollow*. In place of its data it holds the number of the stored value that now has them.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from samediff.core.dtypes import STRING, Array
from samediff.core.limits import MOST_KNOWN_ELEMENTS
from samediff.formats.onnx.protos import domain_of, drop_uncalled_functions, keep_only, subgraphs_of
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable

# A value as a node reads it: its name in the file ("" if left out), or a stored value's number.
Key: TypeAlias = str | int

_NUMBER = "samediff.stored"
_FINGERPRINT = "samediff.crc32"
_DATA_FIELDS = (
    "raw_data",
    "float_data",
    "double_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "string_data",
    "external_data",
)


@dataclass(frozen=True, eq=False)
class NodeSource:
    """A node's `source`. The node is unedited while its op equals `op`.

    `reads` lines up with the node's inputs: those that `proto` lists, less empty ones at the end,
    then whatever its subgraphs capture. The node's outputs line up with `proto.output` likewise.
    """

    proto: NodeProto
    op: DynamicCustomOp
    reads: tuple[Key, ...]

    def __post_init__(self) -> None:
        _require_kind(NodeProto, [self.proto])
        _require_kind(Key, self.reads)


@dataclass(eq=False)
class ModelSource:
    """A graph's `source`: the skeleton, and the stored values by number (None if pruned away)."""

    # PyTorch's exporter stores equal weights once, and makes the others `Identity`s of that one.
    merges_equal_weights: ClassVar[bool] = True

    model: ModelProto
    stored: list[SDVariable | None] = field(default_factory=list)
    # The numbers of the stored values whose data lay in files of their own.
    external: frozenset[int] = frozenset()
    # The variable that each name in the top-level graph became.
    variables: dict[str, SDVariable] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_kind(ModelProto, [self.model])
        _require_kind(SDVariable | None, [*self.stored, *self.variables.values()])
        _require_kind(int, self.external)
        numbers = [stored_number(tensor) for _, tensor in all_tensors(self.model.graph)]
        present = {*numbers, len(self.stored) - 1}  # `left_in` leaves gaps, but none at the end
        if numbers != [number for number in range(len(self.stored)) if number in present]:
            raise ValueError("the stored values do not line up with the model's tensors")

    def left_in(self, graph: Graph) -> ModelSource:
        """What may be written of the file: nothing that `outputs=` or an edit has taken out."""
        variables = {name: x for name, x in self.variables.items() if x in graph}
        sources = (node.source for node in graph.nodes if isinstance(node.source, NodeSource))
        names = {*variables, *(y for source in sources for y in source.proto.output if y)}
        model = ModelProto()
        model.CopyFrom(self.model)
        proto = model.graph
        model.ClearField("metadata_props")  # `graph.metadata` has taken its place
        if any(y.name not in names for y in proto.output):
            model.ClearField("training_info")
        keep_only(proto.node, lambda node: not names.isdisjoint(node.output))
        for values in (proto.input, proto.initializer, proto.value_info):
            keep_only(values, lambda value: value.name in names)
        keep_only(proto.quantization_annotation, lambda note: note.tensor_name in names)
        proto.ClearField("sparse_initializer")  # their values are stored ones now
        for y in proto.output:
            if y.name not in names:
                y.Clear()  # the gap tells that the graph no longer stands in for the file
        drop_uncalled_functions(model)
        count = max((stored_number(t) or 0 for _, t in all_tensors(proto)), default=-1) + 1
        stored = [x if x is not None and x in graph else None for x in self.stored[:count]]
        return ModelSource(model, stored, self.external, variables)


def _require_kind(kind: Any, values: Iterable[object]) -> None:
    """A source may come from a damaged archive, and would otherwise fail only on export."""
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(f"a source holds {value!r:.40} in the place of {kind}")


def make_hollow(tensor: TensorProto, number: int) -> None:
    for name in _DATA_FIELDS:
        tensor.ClearField(name)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key=_NUMBER, value=str(number))


def remember_elements(tensor: TensorProto, array: Array) -> None:
    """A small constant may hold sizes, on which the file's declarations then rest."""
    if array.size <= MOST_KNOWN_ELEMENTS and array.dtype != STRING:
        tensor.external_data.add(key=_FINGERPRINT, value=_fingerprint(array))


def has_other_elements(tensor: TensorProto, array: Array) -> bool:
    """Than those that the hollow tensor remembers, if it does."""
    return any(
        e.key == _FINGERPRINT and e.value != _fingerprint(array) for e in tensor.external_data
    )


def _fingerprint(array: Array) -> str:
    return str(zlib.crc32(array.tobytes()))


def stored_number(tensor: TensorProto) -> int | None:
    """The number that a hollow tensor holds. None for any other."""
    return next((int(entry.value) for entry in tensor.external_data if entry.key == _NUMBER), None)


def constant_tensor(node: NodeProto) -> TensorProto | None:
    """The value of a tensor-valued `Constant` node. None for any other node."""
    if node.op_type != "Constant" or domain_of(node) or len(node.output) != 1:
        return None
    if len(attributes := node.attribute) != 1:
        return None
    only = attributes[0]
    return only.t if only.name == "value" and not only.ref_attr_name else None


def own_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """The initializers and `Constant` tensors of one graph, by the names that nodes use."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if (tensor := constant_tensor(node)) is not None:
            yield node.output[0], tensor


def all_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """`own_tensors`, followed by those of the subgraphs."""
    yield from own_tensors(graph)
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from all_tensors(subgraph)
