"""From an ONNX model to a graph: one node for each of the file's, under the file's names."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import onnx
from onnx import ModelProto

from samediff.core.dtypes import Array
from samediff.core.errors import FileError, SameDiffError, UnknownNameError, UnsupportedError
from samediff.core.types import TensorType
from samediff.formats.onnx.datatypes import type_from_onnx
from samediff.formats.onnx.nodes import Translator, describe, listed, opsets_of
from samediff.formats.onnx.reading import dense_array, read_model
from samediff.formats.onnx.source import (
    Key,
    ModelSource,
    NodeSource,
    all_tensors,
    own_tensors,
    subgraphs_of,
)
from samediff.graph.graph import Graph, ShapeLike
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable, VariableType, Weight
from samediff.ops.sources import Absent


def import_onnx(
    graph: Graph,
    model: str | os.PathLike[str] | ModelProto,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeLike] | None = None,
) -> None:
    """Fill an empty `graph`. `samediff.load` explains `outputs` and `shapes`."""
    source, arrays = read_model(model)
    proto = source.model.graph
    names = [x.name for x in (*proto.input, *proto.initializer)]
    names += [sparse.values.name for sparse in proto.sparse_initializer]
    names += [name for node in proto.node for name in node.output if name]
    graph.reserve_names(names)
    outputs = [outputs] if isinstance(outputs, str) else outputs
    for name in set(outputs or ()).difference(names):
        raise UnknownNameError.among("tensor", name, names)

    needed = set(names) if outputs is None else _names_needed_for(outputs, proto)
    translator = _translator_for(source.model, arrays)
    nodes = translator.translate(n for n in proto.node if not needed.isdisjoint(n.output))
    translator.require_complete()

    values: dict[Key, SDVariable] = {}
    _add_inputs(graph, proto, needed, shapes or {}, values)
    _add_stored(graph, source, arrays, {*needed, *(k for n in nodes for k in n.reads)}, values)
    for node in nodes:
        _add_node(graph, node, values)
    wanted = [y.name for y in proto.output] if outputs is None else outputs
    graph.outputs = [_defined(values, name, "the model's outputs") for name in wanted]
    source.variables = {key: x for key, x in values.items() if isinstance(key, str) and key}
    graph.source = source


def _translator_for(model: ModelProto, arrays: Sequence[Array]) -> Translator:
    opsets = opsets_of(model.opset_import)
    if opsets.get("", 1) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, but the newest that the installed onnx package "
            f"describes is {newest}. Upgrade onnx, or export the model with an older opset."
        )
    constants: dict[Key, Array] = dict(enumerate(arrays))
    constants.update(zip((name for name, _ in own_tensors(model.graph)), arrays))
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    return Translator(opsets, functions, constants)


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


def _add_inputs(
    graph: Graph,
    proto: onnx.GraphProto,
    needed: set[str],
    shapes: Mapping[str, ShapeLike],
    values: dict[Key, SDVariable],
) -> None:
    # Older files list their weights among the inputs too.
    weights = {tensor.name for tensor in proto.initializer}
    inputs = {x.name: x.type for x in proto.input if x.name not in weights}
    for name in shapes.keys() - inputs.keys():
        raise UnknownNameError.among("input", name, inputs)
    graph.pruned_inputs.update(inputs.keys() - needed)
    for name in filter(needed.__contains__, inputs):
        with located(f"input {name!r}"):
            kind = type_from_onnx(inputs[name])
            if name in shapes:
                kind = TensorType(kind.dtype, graph.declared_shape(shapes[name]))
            values[name] = graph.add_input(kind, name)


def _add_stored(
    graph: Graph,
    source: ModelSource,
    arrays: Sequence[Array],
    needed: set[Key],
    values: dict[Key, SDVariable],
) -> None:
    proto = source.model.graph
    own_count = sum(1 for _ in own_tensors(proto))
    for number, (name, _) in enumerate(all_tensors(proto)):
        key = name if number < own_count else number
        if key in needed:
            # Sibling subgraphs may each use one name for a value of their own.
            name = name if number < own_count else graph.unused_name(name)
            values[key] = graph.add_stored(Weight(arrays[number]), VariableType.CONSTANT, name)
        source.stored.append(values.get(key))
    for sparse in proto.sparse_initializer:
        if (name := sparse.values.name) in needed:
            values[name] = graph.constant(name, dense_array(sparse))


def _add_node(graph: Graph, source: NodeSource, values: dict[Key, SDVariable]) -> None:
    proto = source.proto
    if "" in source.reads and "" not in values:
        values[""] = graph.add_node(Absent(), []).outputs[0]
    inputs = [_defined(values, key, describe(proto)) for key in source.reads]
    given = listed(proto.output)
    names = [name or graph.unused_name(f"{given[-1]}.unused_{i}") for i, name in enumerate(given)]
    try:
        node = graph.add_node(
            source.op, inputs, proto.name or names[0], output_names=names, source=source
        )
    except SameDiffError as error:
        found = ", ".join(f"{x.name!r} {x.type}" for x in inputs[: len(proto.input)])
        error.where = describe(proto) + (f" of {found}" if found else "")
        raise
    if len(node.outputs) != len(names):
        raise FileError(f"it gives {len(node.outputs)} outputs, not {len(names)}.", describe(proto))
    values.update(zip(names, node.outputs))


def _defined(values: Mapping[Key, SDVariable], key: Key, where: str) -> SDVariable:
    if key not in values:
        raise FileError(f"nothing in the file defines {key!r}. It is damaged.", where)
    return values[key]
