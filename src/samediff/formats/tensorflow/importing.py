"""Imports a frozen GraphDef or a SavedModel: prunes it, then builds what is left."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samediff.core.dtypes import Array, is_float
from samediff.core.errors import (
    ArgumentError,
    FileError,
    UnknownNameError,
    UnsupportedError,
    quoted,
)
from samediff.core.limits import MOST_KNOWN_ELEMENTS
from samediff.core.types import TensorType
from samediff.formats.dataflow import CONTROL_OPS, Dataflow, FlowNode, Port
from samediff.formats.declared import Declared
from samediff.formats.dynamic_dimensions.building import Adapt, build_with_shapes
from samediff.formats.dynamic_dimensions.change import Types
from samediff.formats.frames import Value, build_frames
from samediff.formats.importers import require_supported
from samediff.formats.recognition import saved_model_file
from samediff.formats.tensorflow import nodes, protos
from samediff.formats.tensorflow.custom_gradients import CustomGradients
from samediff.formats.tensorflow.flattening import FlatGraph
from samediff.formats.tensorflow.saved_model import FEEDABLE_OPS, SavedModel
from samediff.graph.graph import Graph, ShapeLike
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable, VariableType, Weight
from samediff.ops.primitives.shapes import Reshape

_PLACEHOLDERS = FEEDABLE_OPS - {"PlaceholderWithDefault"}
_VARIABLES = {"VarHandleOp", "Variable", "VariableV2"}
_SOURCES = {"Const", "HostConst", *_PLACEHOLDERS, *_VARIABLES}
# The op types that need no translation.
STRUCTURAL_OPS = {"Identity", "NoOp", *CONTROL_OPS, *_SOURCES}
_WITHOUT_RESULTS = {"Assert", "NoOp", "PrintV2", "TensorArrayCloseV3"}
# Before this version of GraphDef, a placeholder's empty shape meant an unknown one.
_SCALAR_PLACEHOLDERS_SINCE = 22


def import_tensorflow(
    graph: Graph,
    path: Path,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeLike] | None = None,
    trust_shapes: bool = False,
    signature: str | None = None,
) -> None:
    """Add the model in a GraphDef file or a SavedModel folder to an empty `graph`."""
    model = SavedModel(file) if (file := saved_model_file(path)) else None
    if model is None and signature is not None:
        raise ArgumentError("only a SavedModel has signatures. Choose with outputs= instead.")
    graph_def = model.graph_def if model else protos.read_message(protos.GraphDef, path)
    if not graph_def.node:
        raise FileError("it holds no nodes. It is empty, or no TensorFlow graph.")
    try:
        _Importer(graph_def, model, signature).load(graph, outputs, shapes or {}, trust_shapes)
    except (FileError, UnknownNameError) as error:
        if model is None and (doubt := _doubt_of_the_end(graph_def)):
            error.reason += f" {doubt}"
        raise


class _Importer:
    def __init__(self, graph_def: Any, model: SavedModel | None, signature: str | None) -> None:
        self.graph_def, self.model = graph_def, model
        self.flat = model.flat if model else FlatGraph(graph_def)
        self.keys: dict[str, Port] = {}
        self.signature_outputs: list[Port] = []
        if self.model is not None:
            self._adopt(*self.model.signature(signature))
        self.gradients = CustomGradients(self.flat, graph_def, model)
        self.key_of = {port: key for key, port in self.keys.items()}
        # The values of constants and variables by node, read once however often the model is built.
        self.arrays: dict[str, Array] = {}

    def _adopt(self, inputs: dict[str, Port], outputs: dict[str, Port]) -> None:
        self.keys.update(inputs)
        for key, port in outputs.items():
            # A node of its own, since two keys may name one tensor.
            self.signature_outputs.append(self.flat.add(f"@output/{key}", "Identity", [port]))
            self.keys[f"{key}_output" if key in inputs else key] = self.signature_outputs[-1]

    def load(
        self,
        graph: Graph,
        outputs: Sequence[str] | None,
        shapes: Mapping[str, ShapeLike],
        trust_shapes: bool,
    ) -> None:
        flat = self.flat
        placeholders = [name for name, node in flat.nodes.items() if node.op in _PLACEHOLDERS]
        fed = [port.node for port in self.keys.values() if port not in self.signature_outputs]
        given = {self._input(name): shape for name, shape in shapes.items()}
        for name in {*fed, *given}:
            node = flat.nodes[name]
            flat.nodes[name] = FlowNode(name, "Placeholder", payload=node.payload)
        ports = self._default_outputs() if outputs is None else list(map(self._port, outputs))
        flow = Dataflow(flat.nodes, (port.node for port in ports))
        self._require_supported(flow)
        names = {
            x: self._name_of(Port(x)) or x for x in dict.fromkeys([*fed, *placeholders, *given])
        }
        graph.pruned_inputs.update(names.pop(x) for x in list(names) if x not in flow.nodes)
        declared, wanted = {}, {}
        for node_name, name in names.items():
            with located(f"input {name!r}"):
                declared[name] = wanted[name] = kind = self._type_of(graph, flat.nodes[node_name])
                if node_name in given:
                    wanted[name] = TensorType(kind.dtype, graph.declared_shape(given[node_name]))
        build = functools.partial(self._build, flow, ports, names)
        build_with_shapes(graph, build, declared, wanted, trust_shapes)

    def _build(
        self,
        flow: Dataflow,
        ports: Sequence[Port],
        input_names: Mapping[str, str],
        graph: Graph,
        inputs: Types,
        adapt: Adapt,
    ) -> None:
        flat = self.flat
        # Placeholders and stored values by node, each made once however often it is asked for.
        sources = {node: graph.add_input(inputs[name], name) for node, name in input_names.items()}
        translate = functools.partial(self._translate, graph, sources, adapt)
        graph.outputs = build_frames(graph, flow, ports, translate, self._name_of)
        if self.model is not None:
            stored = [(name, x.weight) for name, x in sources.items() if x.weight is not None]
            variables = [(name, w) for name, w in stored if flat.nodes[name].op in _VARIABLES]
            if variables:
                is_trainable = self.model.is_trainable
                graph.source = Declared(frozenset(w for name, w in variables if is_trainable(name)))

    # Names

    def _port(self, name: str) -> Port:
        text = str(name)
        port = self.keys.get(text) or self.keys.get(text.removesuffix(":0")) or self.flat.port(text)
        if port.node not in self.flat.nodes:
            known = [*self.keys, *(node for node in self.flat.nodes if "@" not in node)]
            raise UnknownNameError.among("tensor", name, known)
        return port

    def _input(self, name: str) -> str:
        node = self.flat.nodes[self._port(name).node]
        if node.op not in FEEDABLE_OPS:
            raise ArgumentError(f"shapes= names {name!r}, which is a {node.op}, not a placeholder.")
        return node.name

    def _name_of(self, port: Port) -> str | None:
        """A signature's key, or else TensorFlow's name. What flattening added has none."""
        if port in self.key_of:
            return self.key_of[port]
        name = str(port).removesuffix(":0")
        return None if "@" in name or name in self.keys else name

    def _default_outputs(self) -> list[Port]:
        """The signature's outputs or, without one, the computed tensors that nothing reads."""
        if self.signature_outputs:
            return self.signature_outputs
        flat, own = self.flat, self.graph_def.node
        read = {text.lstrip("^").partition(":")[0] for node in own for text in node.input}
        ends = [node for node in own if node.name not in read]
        ignored = _SOURCES | _WITHOUT_RESULTS | CONTROL_OPS - {"Merge"}
        names = [node.name for node in ends if node.op not in ignored]
        if _doubt_of_the_end(self.graph_def) and not _ends_as_a_classifier(own, ends):
            raise FileError(
                "its results may be missing. If it is whole, name them with outputs= (--output or "
                f"--scores in a command). Nothing reads {quoted(names[-5:] or [own[-1].name])}."
            )
        ports = [port for name in names for port in flat.ports_of(name)]
        flow = Dataflow(flat.nodes, (port.node for port in ports))
        ports = [port for port in ports if not flow.context_of(port)]
        ports = ports or [Port(node.name) for node in ends if node.op in ("Exit", "Const")]
        if not ports:
            raise FileError("no tensor stands out as its result. Name one with outputs=.")
        return ports

    # Nodes

    def _require_supported(self, flow: Dataflow) -> None:
        missing = Counter(
            node.op
            for node in flow.nodes.values()
            if node.op not in STRUCTURAL_OPS and not nodes.is_supported(node.op)
        )
        require_supported("TensorFlow", missing, "tensorflow_name")

    def _translate(
        self,
        graph: Graph,
        sources: dict[str, SDVariable],
        adapt: Adapt,
        node: FlowNode,
        inputs: list[Value],
    ) -> Sequence[Value]:
        if node.op == "NoOp":
            return []
        if node.name in sources:
            return [sources[node.name]]
        if node.op in _SOURCES:
            array = self._array(node)
            is_small = not is_float(array.dtype) and array.size <= MOST_KNOWN_ELEMENTS
            if is_small and node.op not in _VARIABLES:
                # Axes and sizes become properties of ops, so they must not look assignable.
                return [graph.literal(array)]
            name = self._name_of(Port(node.name))
            sources[node.name] = graph.add_stored(Weight(array), VariableType.CONSTANT, name)
            return [sources[node.name]]
        tensors, name = (
            [x for x in inputs if isinstance(x, SDVariable)],
            self._name_of(Port(node.name)),
        )
        if node.op == "Reshape" and name and (op := adapt(name, Reshape(), tensors)) != Reshape():
            return op.outputs(*tensors)
        results = self.gradients.translate(graph, node, inputs)
        if len(results) > 1 and node.name in self.flat.guessed:
            raise UnsupportedError(
                "a function reads its outputs by name, and the file does not give their order. "
                "Export a SavedModel, or freeze the graph with its functions inlined."
            )
        return results

    def _type_of(self, graph: Graph, node: FlowNode) -> TensorType:
        dtype = protos.dtype_of(_attribute(node, "dtype").type)
        shape = (
            protos.shape_of_proto(node.payload["shape"].shape) if "shape" in node.payload else None
        )
        if shape == () and self.graph_def.versions.producer < _SCALAR_PLACEHOLDERS_SINCE:
            shape = None
        return TensorType(dtype, graph.declared_shape(shape))

    def _array(self, node: FlowNode) -> Array:
        if node.name in self.arrays:
            return self.arrays[node.name]
        if node.op not in _VARIABLES:
            array = protos.array_of(_attribute(node, "value").tensor)
        elif self.model is not None:
            array = self.model.value(node.name)
        else:
            raise UnsupportedError(
                "it is a variable, and a GraphDef holds no values for those. "
                "Load the SavedModel, or freeze the graph first."
            )
        return self.arrays.setdefault(node.name, array)


def _doubt_of_the_end(graph_def: Any) -> str:
    """TensorFlow writes `library` and `versions` after the nodes, but some tools drop them.

    Without them, a file that is cut between two nodes is a whole GraphDef of less than the model.
    """
    if graph_def.HasField("versions") or graph_def.HasField("library"):
        return ""
    last = graph_def.node[-1].name
    return f"The GraphDef ends at {last!r} without its version, so it may be cut short."


def _ends_as_a_classifier(graph_nodes: Sequence[Any], ends: Sequence[Any]) -> bool:
    """Whether all its nodes lead to one softmax or choice of class, as a part's would not."""
    by_name = {node.name: node for node in graph_nodes}
    last = ends[0] if len(ends) == 1 else None
    while last is not None and last.op in ("Identity", "Reshape", "Squeeze") and last.input:
        last = by_name.pop(last.input[0].partition(":")[0], None)
    return last is not None and last.op in ("Softmax", "LogSoftmax", "ArgMax")


def _attribute(node: FlowNode, name: str) -> Any:
    if name not in node.payload:
        raise FileError(f"it lacks the attribute {name!r}.")
    return node.payload[name]
