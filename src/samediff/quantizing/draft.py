"""An ONNX model that is being rewritten."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from samediff.core.dtypes import Array
from samediff.core.errors import UnsupportedError
from samediff.formats.onnx.datatypes import dtype_to_onnx
from samediff.formats.onnx.export.model import to_model
from samediff.formats.onnx.importing import import_onnx
from samediff.formats.onnx.protos import (
    domain_of,
    keep_only,
    nested_nodes,
    opsets_meant,
    subgraphs_of,
)
from samediff.formats.onnx.source import ModelSource, all_tensors, make_hollow, stored_number
from samediff.graph.graph import Graph
from samediff.graph.names import Names
from samediff.graph.seeds import seeds_from
from samediff.graph.variable import SDVariable

G = TypeVar("G", bound=Graph)

# The first that has `DynamicQuantizeLinear`.
_LEAST_OPSET = 11


class Draft:
    """Its tensors are hollow: each holds a position in `arrays`."""

    def __init__(self, graph: Graph) -> None:
        self.model, self.arrays = _exported(graph)
        self._has_data_file = isinstance(graph.source, ModelSource) and bool(graph.source.external)
        body = self.model.graph
        weights = {tensor.name for tensor in body.initializer}
        # A weight that is also an input could be fed, and runtimes would not fold it.
        keep_only(body.input, lambda x: x.name not in weights)
        self.model.ir_version = max(self.model.ir_version, 4)
        _skip_identities(body)
        self._names: Names[None] = Names("value")
        self._names.reserved.update(weights, (x.name for x in body.input))
        for node in nested_nodes(body.node):
            self._names.reserved.update([node.name, *node.input, *node.output])

    def into(self, graph: G, shares_arrays: bool = True) -> G:
        """Fill an empty graph. Its random ops draw as those of every other do."""

        def supply(name: str, tensor: TensorProto) -> Array | None:
            if (number := stored_number(tensor)) is None:
                return None
            return self.arrays[number] if shares_arrays else self.arrays[number].copy(order="C")

        with seeds_from(bytes):
            import_onnx(graph, self.model, supply=supply)
        assert isinstance(graph.source, ModelSource)
        if not self._has_data_file:
            graph.source.external = frozenset()
        return graph

    def numbers_of(self, weights: Iterable[SDVariable]) -> set[int]:
        """The positions in `arrays` of some stored values of a graph that it has just filled."""
        weights = set(weights)
        source = next((x.graph.source for x in weights), None)
        stored = source.stored if isinstance(source, ModelSource) else []
        numbers = (stored_number(tensor) for _, tensor in all_tensors(self.model.graph))
        return {n for n, x in zip(numbers, stored) if n is not None and x in weights}

    def fresh_name(self, base: str) -> str:
        self._names[name := self._names.unused(base)] = None
        return name

    def constant(self, base: str, array: Array) -> str:
        """Add an initializer, and return its name."""
        tensor = self.model.graph.initializer.add(
            name=self.fresh_name(base), data_type=dtype_to_onnx(array.dtype), dims=array.shape
        )
        make_hollow(tensor, len(self.arrays))
        self.arrays.append(array)
        return str(tensor.name)

    def node(
        self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **settings: Any
    ) -> NodeProto:
        """A node that is not yet in the model, whose domain the model imports from now on."""
        node = helper.make_node(op_type, inputs, outputs, **settings)
        if node.domain not in opsets_meant(self.model):
            self.model.opset_import.append(helper.make_opsetid(node.domain, 1))
        return node

    def set_nodes(self, nodes: Sequence[NodeProto]) -> None:
        """What the outputs do not need of them, or of the initializers, is left out."""
        body = self.model.graph
        needed, kept = {y.name for y in body.output}, []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.output):
                needed.update(filter(None, names_read_by([node])))
                kept.append(NodeProto.FromString(node.SerializeToString()))
        del body.node[:]
        body.node.extend(reversed(kept))
        for values in (body.initializer, body.value_info):
            keep_only(values, lambda value: value.name in needed)


def names_read_by(nodes: Iterable[NodeProto]) -> set[str]:
    """Those inside their subgraphs too."""
    names = set[str]()
    for node in nested_nodes(nodes):
        names.update(node.input, (y.name for graph in subgraphs_of(node) for y in graph.output))
    return names


def _exported(graph: Graph) -> tuple[ModelProto, list[Array]]:
    model, arrays = to_model(graph)
    declared = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input}
    keeps_signature = not any(
        theirs.dim_value > 0 and theirs.dim_value != ours
        for x in graph.inputs
        for ours, theirs in zip(x.shape or (), declared.get(x.name, ()))
    )
    if opsets_meant(model)[""] >= _LEAST_OPSET:
        return (model, arrays) if keeps_signature else to_model(graph, keep_signature=False)
    try:
        return to_model(graph, _LEAST_OPSET, keeps_signature)
    except UnsupportedError:
        return to_model(graph, _LEAST_OPSET + 2, keeps_signature)


def _skip_identities(body: GraphProto) -> None:
    """Some exporters put one after every layer, where it would hide what follows."""
    kept = names_read_by(node for node in body.node if subgraphs_of(node))
    kept.update(y.name for y in body.output)
    sources = {
        node.output[0]: node.input[0]
        for node in body.node
        if node.op_type == "Identity" and not domain_of(node) and node.output[0] not in kept
    }
    keep_only(body.node, lambda node: sources.keys().isdisjoint(node.output))
    for node in body.node:
        while not sources.keys().isdisjoint(node.input):
            node.input[:] = [sources.get(name, name) for name in node.input]
