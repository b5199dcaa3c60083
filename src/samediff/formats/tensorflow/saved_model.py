"""Reads a SavedModel: its graph, one of its signatures, and which variables are stored where."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from samediff.core.dtypes import Array
from samediff.core.errors import FileError, UnknownNameError, UnsupportedError
from samediff.formats.dataflow import FlowNode, Port, origin, reachable
from samediff.formats.tensorflow import protos
from samediff.formats.tensorflow.checkpoint import Checkpoint
from samediff.formats.tensorflow.flattening import FlatGraph

_DEFAULT_SIGNATURE = "serving_default"
_INIT_SIGNATURE = "__saved_model_init_op"
_MAIN_OPS = ("saved_model_main_op", "legacy_init_op")
FEEDABLE_OPS = {"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"}
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


class GradientFunction(NamedTuple):
    """It takes a cotangent for each output of a node, and then the `captured` values."""

    name: str
    # The inputs of the node whose gradients it gives.
    targets: tuple[int, ...]
    # A tensor's name in the node's function, a variable, or None for what cannot be found.
    captured: list[str | Port | None]


class SavedModel:
    """Of several graphs in the file, the one with "serve" and the fewest other tags is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        graphs = protos.read_message(protos.SavedModel, path).meta_graphs
        if not graphs:
            raise FileError(f"{path.name} holds no graph. It is truncated or damaged.")
        self._meta = max(graphs, key=_fitness_to_serve)
        self.graph_def = self._meta.graph_def
        self.flat = FlatGraph(self.graph_def, self._meta.meta_info_def.stripped_op_list.op)

    def signature(self, name: str | None) -> tuple[dict[str, Port], dict[str, Port]]:
        """The inputs and the outputs by their keys. Both are empty if there are no signatures."""
        names = sorted(key for key in self._meta.signature_def if not key.startswith("__"))
        if name is None and not names:
            return {}, {}
        if name is None:
            name = names[0] if len(names) == 1 else _DEFAULT_SIGNATURE
        if name not in names:
            raise UnknownNameError.among("signature", name, names)
        signature = self._meta.signature_def[name]
        inputs, outputs = self._ports(signature.inputs), self._ports(signature.outputs)
        fed = {
            port: self._placeholder(key, signature.inputs[key])
            for key, port in inputs.items()
            if self.flat.nodes[port.node].op not in FEEDABLE_OPS
        }
        self.flat.redirect(fed)
        inputs, outputs = (
            {key: fed.get(port, port) for key, port in ports.items()} for ports in (inputs, outputs)
        )
        return inputs, outputs

    def _placeholder(self, key: str, tensor: Any) -> Port:
        """TensorFlow 1 can feed any tensor, such as one that an input pipeline would give."""
        attributes = {
            "dtype": protos.AttrValue(type=tensor.dtype),
            "shape": protos.AttrValue(shape=tensor.tensor_shape),
        }
        return self.flat.add(f"@input/{key}", "Placeholder", attributes=attributes)

    def _ports(self, tensors: Any) -> dict[str, Port]:
        ports = {key: self.flat.port(tensors[key].name) for key in sorted(tensors)}
        for key, port in ports.items():
            if tensors[key].WhichOneof("encoding") != "name":
                raise UnsupportedError(f"{key!r} is sparse or ragged. Export it as dense tensors.")
            if port.node not in self.flat.nodes:
                raise FileError(f"the signature's {key!r} is {str(port)!r}, which the graph lacks.")
        return ports

    def value(self, variable: str) -> Array:
        """What the checkpoint holds for a variable's node."""
        if variable in self._initialized:
            raise UnsupportedError("the model's main op assigns to it. Freeze the model first.")
        if variable not in self._keys:
            raise UnsupportedError("the checkpoint does not restore it. Freeze the model first.")
        return self._checkpoint.array(*self._keys[variable])

    def is_trainable(self, variable: str) -> bool:
        return variable in self._trainable

    def gradient_function(self, gradient_type: str) -> GradientFunction | None:
        objects = self._meta.object_graph_def
        name = self._gradient_functions.get(gradient_type, "")
        if name not in objects.concrete_functions:
            return None
        saved = objects.concrete_functions[name]
        kind = saved.output_signature.WhichOneof("kind")
        is_several = kind in ("list_value", "tuple_value")
        results = (
            getattr(saved.output_signature, kind).values if is_several else [saved.output_signature]
        )
        targets = tuple(i for i, result in enumerate(results) if not result.HasField("none_value"))
        variables = {number: Port(node) for node, number in self._objects.items()}
        captured = [
            objects.nodes[number].captured_tensor.name or variables.get(number)
            if 0 <= number < len(objects.nodes)
            else None
            for number in saved.bound_inputs
        ]
        return GradientFunction(name, targets, captured)

    @cached_property
    def _gradient_functions(self) -> dict[str, str]:
        registered = self.graph_def.library.registered_gradients
        return {entry.registered_op_type: entry.gradient_func for entry in registered}

    @cached_property
    def _objects(self) -> dict[str, int]:
        """The number of the saved object that a node stands for, where a call passes it on."""
        functions = self._meta.object_graph_def.concrete_functions
        objects: dict[str, int] = {}
        for node in self.graph_def.node:
            if "f" in node.attr and (name := node.attr["f"].func.name) in functions:
                passed = [text.partition(":")[0] for text in node.input if not text.startswith("^")]
                objects.update(zip(passed[::-1], functions[name].bound_inputs[::-1]))
        return objects

    @cached_property
    def _saved_objects(self) -> Sequence[Any]:
        """In TensorFlow 2, the model and its checkpoint number the same objects."""
        if not self._meta.object_graph_def.nodes or _OBJECT_GRAPH not in self._checkpoint:
            return []
        saved = protos.parsed(protos.TrackableObjectGraph, self._checkpoint.text(_OBJECT_GRAPH))
        return list(saved.nodes)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._path)

    def _needed_by(self, names: Iterable[str]) -> Iterable[FlowNode]:
        targets = (name.partition(":")[0] for name in names)
        return reachable(self.flat.nodes, filter(self.flat.nodes.__contains__, targets)).values()

    @cached_property
    def _initialized(self) -> set[str]:
        """The variables that TensorFlow changes on loading, after it has restored them."""
        lists, signatures = self._meta.collection_def, self._meta.signature_def
        names = [name for key in _MAIN_OPS if key in lists for name in lists[key].node_list.value]
        if _INIT_SIGNATURE in signatures:
            names = [tensor.name for tensor in signatures[_INIT_SIGNATURE].outputs.values()]
        return {
            origin(self.flat.nodes, node.inputs[0]).node
            for node in self._needed_by(names)
            if node.inputs and node.op.startswith(("Assign", "ResourceScatter", "Scatter"))
        }

    @cached_property
    def _keys(self) -> dict[str, tuple[str, str]]:
        """Each variable's key in the checkpoint and its part, as the restoring code pairs them."""
        nodes, keys, texts = self.flat.nodes, {}, cache(self._texts)
        for node in self._needed_by([self._meta.saver_def.restore_op_name]):
            if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
                variable, value = (origin(nodes, port) for port in node.inputs)
                reader = nodes[value.node]
                if reader.op == "RestoreV2" and len(reader.inputs) == 3:
                    names, parts = map(texts, reader.inputs[1:])
                    if value.slot < min(len(names), len(parts)):
                        keys[variable.node] = names[value.slot], parts[value.slot]
        # For Keras 3 that code restores copies, and only the saved objects tell of the originals.
        for name, number in self._objects.items():
            if name not in keys and 0 <= number < len(self._saved_objects):
                for attribute in self._saved_objects[number].attributes:
                    if attribute.name == "VARIABLE_VALUE":
                        keys[name] = attribute.checkpoint_key, ""
        return keys

    def _texts(self, port: Port) -> Sequence[str]:
        attributes = self.flat.nodes[origin(self.flat.nodes, port).node].payload
        if "value" not in attributes:
            return []
        return [*map(str, protos.array_of(attributes["value"].tensor).flat)]

    @cached_property
    def _trainable(self) -> set[str]:
        """TensorFlow 1 lists them. In 2, each saved object says so."""
        if not self._saved_objects:
            listed = self._meta.collection_def["trainable_variables"].bytes_list.value
            definitions = (protos.parsed(protos.VariableDef, data) for data in listed)
            return {definition.variable_name.partition(":")[0] for definition in definitions}
        keys = {
            attribute.checkpoint_key
            for model_object, saved_object in zip(
                self._meta.object_graph_def.nodes, self._saved_objects
            )
            if model_object.variable.trainable
            for attribute in saved_object.attributes
        }
        return {variable for variable, (key, _) in self._keys.items() if key in keys}


def _fitness_to_serve(graph: Any) -> tuple[bool, int]:
    tags = graph.meta_info_def.tags
    return "serve" in tags, -len(tags)
