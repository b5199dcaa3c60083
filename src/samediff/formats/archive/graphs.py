"""A graph as JSON: its placeholders, stored values and nodes, which refer to each other by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from samediff.core.dtypes import Array
from samediff.core.errors import FileError, UnknownNameError
from samediff.core.types import TensorType
from samediff.formats.archive.arrays import ArrayReader, ArrayWriter
from samediff.formats.archive.provenance import ProvenanceReader, ProvenanceWriter
from samediff.formats.archive.types import TypeReader, TypeWriter
from samediff.formats.dynamic_dimensions.building import Adapt, build_with_shapes
from samediff.formats.dynamic_dimensions.change import Types
from samediff.graph.graph import Graph, ShapeLike
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable, VariableType, Weight
from samediff.transforms.named_gradients import Derivative, NamedGradients

Record = dict[str, Any]


def graph_record(graph: Graph, arrays: ArrayWriter) -> Record:
    types, provenance = TypeWriter(graph), ProvenanceWriter(graph)

    def value(x: SDVariable) -> Record:
        record = {"name": x.name, "kind": x.variable_type.name.lower()}
        if x.weight is None:
            return record | {"type": types.record(x.type)}
        return record | {"array": arrays.record(f"weights/{x.name}", x.weight.array)}

    nodes = [
        {
            "name": node.name,
            "inputs": _names(node.inputs),
            "outputs": _names(node.outputs),
            "op": provenance.op(node.op, node.source),
        }
        for node in graph.nodes
    ]
    return {
        "values": [value(x) for x in graph.variables if x.producer is None],
        "nodes": nodes,
        "outputs": _names(graph.outputs) if graph.has_fixed_outputs else None,
        "losses": _names(graph.loss_variables),
        "gradient_nodes": sorted(node.name for node in graph.gradient_nodes),
        "pruned_inputs": sorted(graph.pruned_inputs),
        "function_weights": _function_weights(graph),
        "metadata": graph.metadata,
        "source": provenance.graph_source(),
        "formats": sorted(provenance.formats),
    }


def build_graph(
    graph: Graph,
    record: Record,
    arrays: ArrayReader,
    outputs: Sequence[str] | None,
    shapes: Mapping[str, ShapeLike],
    trust_shapes: bool,
) -> None:
    """Fill an empty `graph`. `samediff.load` explains the last three arguments."""
    names = [value["name"] for value in record["values"]]
    names += [name for node in record["nodes"] for name in node["outputs"]]
    needed = set(names) if outputs is None else _needed_for(outputs, names, record["nodes"])
    types = TypeReader(graph)
    inputs = {x["name"]: x["type"] for x in record["values"] if x["kind"] == "placeholder"}
    for name in shapes.keys() - inputs:
        raise UnknownNameError.among("input", name, inputs)
    graph.pruned_inputs.update(record["pruned_inputs"], inputs.keys() - needed)
    declared = {name: types.type(kind) for name, kind in inputs.items() if name in needed}
    wanted = declared | {
        name: TensorType(declared[name].dtype, graph.declared_shape(shapes[name]))
        for name in shapes.keys() & needed
    }

    values = [x for x in record["values"] if x["name"] in needed]
    stored = {x["name"]: arrays.array(x["array"]) for x in values if x["kind"] != "placeholder"}

    def build(graph: Graph, inputs: Types, adapt: Adapt) -> None:
        _add_values(graph, values, inputs, stored)
        _add_nodes(graph, record, outputs, needed, adapt)

    build_with_shapes(graph, build, declared, wanted, trust_shapes)


def _add_nodes(
    graph: Graph, record: Record, outputs: Sequence[str] | None, needed: set[str], adapt: Adapt
) -> None:
    """The nodes, and all that refers to them."""
    if "function_weights" not in record:
        graph.unclaimed_weights = {x.weight for x in graph.variables if x.weight}
    for name, held_by in dict(record.get("function_weights", {})).items():
        if held_by in graph and (weight := graph[held_by].weight) is not None:
            graph.function_weights[None, name] = weight

    provenance = ProvenanceReader(graph, record["formats"])
    gradient_nodes = set(record["gradient_nodes"])
    for entry in record["nodes"]:
        if outputs is not None and needed.isdisjoint(entry["outputs"]):
            continue
        with located(f"node {entry['name']!r}"):
            op, source = _read_op(provenance, entry["op"])
        inputs = graph.resolve(entry["inputs"])
        with located(f"node {entry['name']!r}"):
            op = adapt(next(iter(entry["outputs"]), ""), op, inputs)
        node = graph.add_node(
            op, inputs, entry["name"], output_names=entry["outputs"], source=source
        )
        if entry["name"] in gradient_nodes:
            graph.gradient_nodes.add(node)

    if (fixed := record["outputs"] if outputs is None else outputs) is not None:
        graph.outputs = fixed
    graph.loss_variables = [name for name in record["losses"] if name in graph]
    graph.metadata.update((key, str(text)) for key, text in record["metadata"].items())
    graph.source = provenance.source(record["source"])


def gradients_record(graph: Graph, call: NamedGradients) -> Record:
    kind, outputs, wrt, seeds, batched = call.derivative
    return {
        "kind": kind,
        "losses": _names(outputs),
        "wrt": _names(wrt),
        "seeds": _names(seeds),
        "batched": _names(batched),
        "named": [node.name for node in call.named],
        "working": [node.name for node in call.working if node in graph.gradient_nodes],
    }


def read_gradients(graph: Graph, record: Record) -> NamedGradients:
    nodes = {node.name: node for node in graph.gradient_nodes}
    named, working = ([nodes[name] for name in record[key]] for key in ("named", "working"))
    record = {"kind": "grad", "seeds": [], "batched": [], **record}
    groups = (graph.resolve(record[key]) for key in ("losses", "wrt", "seeds", "batched"))
    return NamedGradients(Derivative(record["kind"], *groups), named, working)


def _function_weights(graph: Graph) -> dict[str, str]:
    """For the name that a sub-function gives each of its stored values, the name that it has."""
    names = {x.weight: x.name for x in graph.variables}
    return {name: names[w] for (_, name), w in graph.function_weights.items() if w in names}


def _add_values(
    graph: Graph, values: Sequence[Record], inputs: Types, stored: Mapping[str, Array]
) -> None:
    for value in values:
        name = value["name"]
        if value["kind"] == "placeholder":
            graph.add_input(inputs[name], name)
        else:
            origin = {"variable": VariableType.VARIABLE, "constant": VariableType.CONSTANT}
            graph.add_stored(Weight(stored[name]), origin[value["kind"]], name)


def _read_op(provenance: ProvenanceReader, record: Record) -> tuple[Any, object]:
    try:
        return provenance.op(record)
    except UnknownNameError as error:
        raise FileError(
            f"{error.reason} If it is an op of your own, import its class before loading; "
            "otherwise, upgrade samediff."
        ) from None


def _needed_for(outputs: Sequence[str], names: Sequence[str], nodes: Sequence[Record]) -> set[str]:
    known, needed = set(names), set()
    for name in outputs:
        spellings = [s for s in (name, name.removesuffix(":0"), name + ":0") if s in known]
        if not spellings:
            raise UnknownNameError.among("tensor", name, names)
        needed.add(spellings[0])
    for node in reversed(nodes):
        if not needed.isdisjoint(node["outputs"]):
            needed.update(node["inputs"])
    return needed


def _names(variables: Sequence[SDVariable]) -> list[str]:
    return [x.name for x in variables]
