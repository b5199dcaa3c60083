"""Reads a SavedModel: its graph, one of its signatures, and which variables are stored where."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

from samediff.core.dtypes import Array
from samediff.core.errors import FileError, UnknownNameError, UnsupportedError
from samediff.formats.dataflow import Port, origin, reachable
from samediff.formats.tensorflow import protos
from samediff.formats.tensorflow.checkpoint import Checkpoint
from samediff.formats.tensorflow.flattening import FlatGraph

_DEFAULT_SIGNATURE = "serving_default"
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


class SavedModel:
    """Of several graphs in the file, the one that is tagged "serve" is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        graphs = protos.read_message(protos.SavedModel, path).meta_graphs
        if not graphs:
            raise FileError(f"{path.name} holds no graph. It is truncated or damaged.")
        self._meta = max(graphs, key=lambda graph: list(graph.meta_info_def.tags) == ["serve"])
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
        return self._ports(signature.inputs), self._ports(signature.outputs)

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
        if variable not in self._keys:
            raise UnsupportedError("the checkpoint does not restore it. Freeze the model first.")
        return self._checkpoint.array(self._keys[variable])

    def is_trainable(self, variable: str) -> bool:
        return variable in self._trainable

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._path)

    @cached_property
    def _keys(self) -> dict[str, str]:
        """Each variable's key in the checkpoint, as the graph's own restoring code pairs them."""
        nodes, keys = self.flat.nodes, {}
        restore = self._meta.saver_def.restore_op_name.partition(":")[0]
        for node in reachable(nodes, [restore] if restore in nodes else []).values():
            if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
                variable, value = (origin(nodes, port) for port in node.inputs)
                reader = nodes[value.node]
                if reader.op == "RestoreV2" and len(reader.inputs) == 3:
                    listing = nodes[origin(nodes, reader.inputs[1]).node].payload
                    names = listing.get("value", protos.AttrValue()).tensor.string_val
                    if value.slot < len(names):
                        keys[variable.node] = protos.text_of(names[value.slot])
        return keys

    @cached_property
    def _trainable(self) -> set[str]:
        """TensorFlow 1 lists them. In 2, the model and its checkpoint number the same objects."""
        objects = self._meta.object_graph_def.nodes
        if not objects or _OBJECT_GRAPH not in self._checkpoint:
            listed = self._meta.collection_def["trainable_variables"].bytes_list.value
            definitions = (protos.parsed(protos.VariableDef, data) for data in listed)
            return {definition.variable_name.partition(":")[0] for definition in definitions}
        saved = protos.parsed(protos.TrackableObjectGraph, self._checkpoint.text(_OBJECT_GRAPH))
        keys = {
            attribute.checkpoint_key
            for model_object, saved_object in zip(objects, saved.nodes)
            if model_object.variable.trainable
            for attribute in saved_object.attributes
        }
        return {variable for variable, key in self._keys.items() if key in keys}
