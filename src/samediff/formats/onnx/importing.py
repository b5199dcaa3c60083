"""From an ONNX model to a graph: one node for each of the file's, under the file's names."""

from __future__ import annotations

import itertools
import os
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import onnx
from onnx import ModelProto

from samediff.core.dtypes import Array
from samediff.core.errors import (
    DataTypeError,
    FileError,
    SameDiffError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
)
from samediff.core.types import TensorType, ValueType
from samediff.formats.dynamic_dimensions.building import Adapt, build_with_shapes
from samediff.formats.dynamic_dimensions.change import Types
from samediff.formats.onnx.datatypes import type_from_onnx
from samediff.formats.onnx.nodes import Translator
from samediff.formats.onnx.protos import (
    describe,
    function_key,
    initializer_names,
    listed,
    opsets_meant,
    subgraphs_of,
)
from samediff.formats.onnx.reading import Supply, dense_array, read_model
from samediff.formats.onnx.source import Key, NodeSource, all_tensors, own_tensors
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.contract.registry import overriding_classes
from samediff.graph.graph import Graph, ShapeLike
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable, VariableType, Weight
from samediff.ops.primitives.sources import Absent

Values: TypeAlias = dict[Key, SDVariable]
StoredKeys: TypeAlias = Sequence[tuple[Key, str]]
NodeTypes: TypeAlias = Sequence[Sequence[ValueType]]

_LEAST_CACHED_NODES = 64


class TypesEntry(Protocol):
    def read(self) -> NodeTypes | None: ...
    def write(self, kinds: NodeTypes) -> None: ...


# Gives the place where a model's types are kept, from its description and its inputs' types.
TypeCache: TypeAlias = Callable[[bytes, Sequence[ValueType]], TypesEntry]


def import_onnx(
    graph: Graph,
    model: str | os.PathLike[str] | ModelProto,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeLike] | None = None,
    trust_shapes: bool = False,
    supply: Supply | None = None,
    type_cache: TypeCache | None = None,
) -> None:
    """Fill an empty `graph`. `samediff.load` explains the other arguments."""
    source, arrays = read_model(model, supply)
    proto = source.model.graph
    names = [x.name for x in proto.input] + initializer_names(proto)
    names += [name for node in proto.node for name in node.output if name]
    for name in set(outputs or ()).difference(names):
        raise UnknownNameError.among("tensor", name, names)

    needed = set(names) if outputs is None else _names_needed_for(outputs, proto)
    keys = _stored_keys(proto)
    translator = _translator_for(source.model, keys, arrays)
    nodes = translator.translate(n for n in proto.node if not needed.isdisjoint(n.output))
    translator.require_complete()

    declared = _declared_inputs(proto, shapes or {})
    graph.pruned_inputs.update(declared.keys() - needed)
    inputs = {name: _type_of(name, kind) for name, kind in declared.items() if name in needed}
    wanted = {name: _reshaped(graph, name, kind, shapes or {}) for name, kind in inputs.items()}
    read = {*needed, *(key for n in nodes for key in n.reads)}
    stored = _stored_values(proto, keys, arrays, read)
    results = [y.name for y in proto.output] if outputs is None else outputs
    plan = _Plan(names, stored, nodes, results)
    is_ours = all(map(is_built_in, overriding_classes()))  # a user's op may change in any way
    if type_cache and is_ours and not shapes and len(nodes) >= _LEAST_CACHED_NODES:
        entry = type_cache(_description(source.model, arrays, outputs), list(inputs.values()))
        values = plan.build(graph, inputs, lambda _, op, __: op, known := entry.read())
        if known is None:
            sourced = (node for node in graph.nodes if node.source is not None)
            entry.write([[y.type for y in node.outputs] for node in sourced])
    else:
        values = build_with_shapes(graph, plan.build, inputs, wanted, trust_shapes)

    source.stored = [values.get(key) for key, _ in keys]
    source.variables = {key: x for key, x in values.items() if isinstance(key, str) and key}
    graph.metadata.update((entry.key, entry.value) for entry in source.model.metadata_props)
    graph.unclaimed_weights = {x.weight for x in graph.variables if x.weight}
    graph.source = source


def _description(
    model: ModelProto, arrays: Sequence[Array], outputs: Sequence[str] | None
) -> bytes:
    """All that inference can see: the skeleton, and the elements of the small arrays."""
    kinds = [TensorType.of(array).fingerprint() for array in arrays]
    skeleton: bytes = model.SerializeToString()
    return ascii((onnx.__version__, outputs, kinds)).encode() + skeleton


@dataclass(frozen=True)
class _Plan:
    """A translated model, which can be built for inputs of any types."""

    names: Sequence[str]
    stored: Mapping[Key, tuple[str, Array]]
    nodes: Sequence[NodeSource]
    outputs: Sequence[str]

    def build(
        self, graph: Graph, inputs: Types, adapt: Adapt, known: NodeTypes | None = None
    ) -> Values:
        graph.reserve_names(self.names)
        values: Values = {name: graph.add_input(kind, name) for name, kind in inputs.items()}
        for key, (name, array) in self.stored.items():
            # Sibling subgraphs may each use one name for a value of their own.
            name = name if key == name else graph.unused_name(name)
            values[key] = graph.add_stored(Weight(array), VariableType.CONSTANT, name)
        if any("" in node.reads for node in self.nodes):
            values[""] = graph.add_node(Absent(), []).outputs[0]
        for node, kinds in zip(self.nodes, known or itertools.repeat(None)):
            _add_node(graph, node, adapt, values, kinds)
        graph.outputs = [_defined(values, name, "the model's outputs") for name in self.outputs]
        return values


def _translator_for(model: ModelProto, keys: StoredKeys, arrays: Sequence[Array]) -> Translator:
    opsets = opsets_meant(model)
    if opsets.get("", 1) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, but the newest that the installed onnx package "
            f"describes is {newest}. Upgrade onnx, or export the model with an older opset."
        )
    constants: dict[Key, Array | None] = dict(enumerate(arrays))
    constants.update(zip((key for key, _ in keys), arrays))
    functions = {function_key(function): function for function in model.functions}
    return Translator(opsets, functions, ChainMap(constants))


def _names_needed_for(outputs: Sequence[str], graph: onnx.GraphProto) -> set[str]:
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set[str](), list(outputs)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += _names_read_by(producers[name]) if name in producers else []
    return needed


def _names_read_by(node: onnx.NodeProto) -> list[str]:
    names = list(node.input)
    for graph in subgraphs_of(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _names_read_by(inner)]
        names += [name for name in (*read, *(y.name for y in graph.output)) if name not in own]
    return names


def _declared_inputs(proto: onnx.GraphProto, named: Collection[str]) -> dict[str, onnx.TypeProto]:
    weights = set(initializer_names(proto))  # older files list them as inputs too
    inputs = {x.name: x.type for x in proto.input if x.name not in weights}
    for name in named:
        if name not in inputs:
            raise UnknownNameError.among("input", name, inputs)
    return inputs


def _type_of(name: str, proto: onnx.TypeProto) -> ValueType:
    with located(f"input {name!r}"):
        return type_from_onnx(proto)


def _reshaped(
    graph: Graph, name: str, kind: ValueType, shapes: Mapping[str, ShapeLike]
) -> ValueType:
    if name not in shapes:
        return kind
    with located(f"shapes[{name!r}]"):
        shape = graph.declared_shape(shapes[name])
        if not isinstance(kind, TensorType):
            raise DataTypeError(f"only a tensor has a shape, and this input is {kind}.")
        if shape is not None and kind.shape is not None and len(shape) != kind.rank:
            raise ShapeError(
                f"the input is {kind}, so it needs {kind.rank} sizes, not {len(shape)}."
            )
    return TensorType(kind.dtype, shape)


def _stored_keys(proto: onnx.GraphProto) -> StoredKeys:
    """Each stored value's key and name. Only those of the top-level graph go by their names."""
    own_count = sum(1 for _ in own_tensors(proto))
    names = enumerate(name for name, _ in all_tensors(proto))
    return [(name if number < own_count else number, name) for number, name in names]


def _stored_values(
    proto: onnx.GraphProto, keys: StoredKeys, arrays: Sequence[Array], needed: Collection[Key]
) -> dict[Key, tuple[str, Array]]:
    stored = {key: (name, array) for (key, name), array in zip(keys, arrays)}
    for sparse in proto.sparse_initializer:
        stored[sparse.values.name] = sparse.values.name, dense_array(sparse)
    return {key: entry for key, entry in stored.items() if key in needed}


def _add_node(
    graph: Graph,
    source: NodeSource,
    adapt: Adapt,
    values: Values,
    kinds: Sequence[ValueType] | None,
) -> None:
    proto = source.proto
    where, given = describe(proto), listed(proto.output[:])
    inputs = [_defined(values, key, where) for key in source.reads]
    names = [name or graph.unused_name(f"{given[-1]}.unused_{i}") for i, name in enumerate(given)]
    try:
        op = adapt(names[0], source.op, inputs)
        node = graph.add_node(
            op, inputs, proto.name or names[0], output_names=names, source=source, kinds=kinds
        )
    except SameDiffError as error:
        found = ", ".join(f"{x.name!r} {x.type}" for x in inputs[: len(proto.input)])
        error.where = where + (f" of {found}" if found else "")
        raise
    if len(node.outputs) != len(names):
        raise FileError(f"it gives {len(node.outputs)} outputs, not {len(names)}.", where)
    values.update(zip(names, node.outputs))


def _defined(values: Mapping[Key, SDVariable], key: Key, where: str) -> SDVariable:
    if key not in values:
        raise FileError(f"nothing in the file defines {key!r}. It is damaged.", where)
    return values[key]
