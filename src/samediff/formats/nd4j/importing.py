"""From a SameDiff .fb file to a graph, under the file's names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from samediff.core.dtypes import FLOAT32, DataType, is_float, is_integer
from samediff.core.errors import FileError, UnknownNameError, UnsupportedError, quoted
from samediff.core.types import TensorType
from samediff.formats.dataflow import CONTROL_OPS, Dataflow, FlowNode, Port
from samediff.formats.declared import Declared
from samediff.formats.dynamic_dimensions.building import Adapt, build_with_shapes
from samediff.formats.dynamic_dimensions.change import Types
from samediff.formats.frames import Value, build_frames
from samediff.formats.importers import require_supported
from samediff.formats.nd4j.schema import FlatGraph, FlatNode, FlatVariable, OpType, read_graph
from samediff.formats.nd4j.table import OpContext, translation_of
from samediff.formats.nd4j.translations.layers import LOSS_NAMES
from samediff.formats.nd4j.wiring import Wiring
from samediff.formats.recognition import is_flatbuffer, read_start
from samediff.formats.zips import ZIP_MAGIC, open_zip
from samediff.graph.graph import Graph, ShapeLike
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable, VariableType, Weight


def import_nd4j(
    graph: Graph,
    path: Path,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeLike] | None = None,
    trust_shapes: bool = False,
) -> FlatGraph:
    """Fill an empty `graph`, and return the file's records, which say how it was being trained."""
    flat = _read(path)
    wiring = Wiring(flat)
    arrays, element_types = wiring.tensor_arrays()
    if outputs is None:
        flow = Dataflow(wiring.nodes, wiring.nodes)
        ports = [p for p in wiring.names if p.node not in arrays and not flow.context_of(p)]
    else:
        ports = [_port(wiring, name) for name in outputs]
        flow = Dataflow(wiring.nodes, (port.node for port in ports))
    _require_supported(flow.nodes.values())

    def build(graph: Graph, inputs: Types, adapt: Adapt) -> None:
        graph.reserve_names(flat.variables)
        sources = _add_sources(graph, wiring, flow, inputs)

        def translate(node: FlowNode, inputs: list[Value]) -> Sequence[Value]:
            if node.name in sources:
                return [sources[node.name]]
            declared = [flat.variables[name].dtype for name in node.payload.outputs]
            dtypes = [element_types.get(node.name), *declared]
            return _translate(graph, node.payload, inputs, dtypes, adapt)

        built = build_frames(graph, flow, ports, translate, wiring.names.get)
        graph.outputs = _results(wiring, dict(zip(ports, built))) if outputs is None else built
        graph.loss_variables = [name for name in flat.losses if name in graph]
        if any(x.variable_type is VariableType.VARIABLE for x in sources.values()):
            graph.source = Declared()  # its author chose, so its constants are meant to stay

    build_with_shapes(graph, build, *_input_types(graph, wiring, flow, shapes or {}), trust_shapes)
    return flat


def _read(path: Path) -> FlatGraph:
    if read_start(path).startswith(ZIP_MAGIC):
        with open_zip(path) as archive:
            names = [name for name in archive.names if is_flatbuffer(archive.read(name, 4))]
            if len(names) != 1:
                found = quoted(names[:5]) or "none"
                raise FileError(f"a zip must hold one graph, and this has {found}. Unzip it.")
            data = archive.read(names[0])
    else:
        data = path.read_bytes()
    try:
        return read_graph(data)
    except FileError as error:
        raise FileError(f"it is no ND4J graph, or is cut short or damaged: {error}") from None


def _port(wiring: Wiring, name: str) -> Port:
    if (port := wiring.ports.get(name) or wiring.ports.get(name.removesuffix(":0"))) is None:
        raise UnknownNameError.among("tensor", name, wiring.ports)
    return port


def _require_supported(nodes: Iterable[FlowNode]) -> None:
    missing = Counter(
        _label(node.payload)
        for node in nodes
        if isinstance(node.payload, FlatNode)
        and node.op not in {*CONTROL_OPS, "Identity"}
        and translation_of(node.payload) is None
    )
    require_supported("ND4J", missing, "op_name")


def _label(node: FlatNode) -> str:
    family = "" if node.op_type is OpType.CUSTOM else f" ({node.op_type.name} {node.op_number})"
    return repr(node.op_name) + family


def _variables(wiring: Wiring) -> list[FlatVariable]:
    return [n.payload for n in wiring.nodes.values() if isinstance(n.payload, FlatVariable)]


def _input_types(
    graph: Graph, wiring: Wiring, flow: Dataflow, shapes: Mapping[str, ShapeLike]
) -> tuple[Types, Types]:
    """The inputs that `flow` needs, as `shapes` finds them and as it wants them."""
    inputs = {x.name: x for x in _variables(wiring) if x.kind is VariableType.PLACEHOLDER}
    for name in shapes.keys() - inputs:
        raise UnknownNameError.among("input", name, inputs)
    graph.pruned_inputs.update(inputs.keys() - flow.nodes.keys())
    declared, wanted, declares_shapes = {}, {}, any(x.shape for x in inputs.values())
    for name, x in ((name, x) for name, x in inputs.items() if name in flow.nodes):
        with located(f"placeholder {name!r}"):
            shape = graph.declared_shape(shapes.get(name, _dynamic_shape(x, declares_shapes)))
        declared[name] = wanted[name] = TensorType(x.dtype or FLOAT32, shape)
        if name in shapes and x.shape and shape is not None and len(shape) == len(x.shape):
            # Behind the batch, a None asks for no more than the file gives without `shapes`.
            is_asked = [
                i == 0 or size not in (None, -1) for i, size in enumerate(shapes[name] or ())
            ]
            sizes = (a if a > 0 and asked else b for a, b, asked in zip(x.shape, shape, is_asked))
            declared[name] = TensorType(x.dtype or FLOAT32, tuple(sizes))
    return declared, wanted


def _add_sources(
    graph: Graph, wiring: Wiring, flow: Dataflow, inputs: Types
) -> dict[str, SDVariable]:
    """The placeholders and stored values that `flow` needs, in the file's order."""
    sources = {}
    for x in (x for x in _variables(wiring) if x.name in flow.nodes):
        if x.kind is VariableType.PLACEHOLDER:
            sources[x.name] = graph.add_input(inputs[x.name], x.name)
        elif x.array is None:
            raise FileError(f"it is damaged: {x.name!r} is neither stored nor computed.")
        else:
            is_trained = x.kind is VariableType.VARIABLE and is_float(x.array.dtype)
            origin = VariableType.VARIABLE if is_trained else VariableType.CONSTANT
            with located(f"variable {x.name!r}"):
                sources[x.name] = graph.add_stored(Weight(x.array), origin, x.name)
    return sources


def _dynamic_shape(x: FlatVariable, declares_shapes: bool) -> ShapeLike:
    """ND4J never checks a declared size, so only the rank is kept.

    It writes a scalar's shape as it does one that was left out, so the other inputs must tell.
    """
    if x.shape or (x.shape == [] and declares_shapes):
        return [None] * len(x.shape)
    return None if x.array is None else [None] * x.array.ndim


def _translate(
    graph: Graph,
    node: FlatNode,
    inputs: Sequence[Value],
    dtypes: Sequence[DataType | None],
    adapt: Adapt,
) -> list[Value]:
    """`dtypes` are an overriding one or None, and then those that the file gives the outputs."""
    translation = translation_of(node)
    assert translation is not None
    dtype = next((dtype for dtype in dtypes[:2] if dtype is not None), FLOAT32)
    results = OpContext(node, graph, dtype, adapt).run(translation, inputs)
    if len(results) < len(node.outputs):
        raise UnsupportedError(f"it gives {len(results)} outputs here, not {len(node.outputs)}.")
    return list(map(_in_declared_width, results, dtypes[1:]))


def _in_declared_width(value: Value, dtype: DataType | None) -> Value:
    """The file decides between int32 and int64, or float32 and float64."""
    if not isinstance(value, SDVariable) or dtype is None:
        return value
    is_alike = any(is_kind(dtype) and is_kind(value.dtype) for is_kind in (is_float, is_integer))
    return value.cast_to(dtype) if is_alike else value


def _results(wiring: Wiring, built: Mapping[Port, SDVariable]) -> list[SDVariable]:
    """What the model is for: the values that nothing reads, or only its losses."""
    nodes = [node for node in wiring.nodes.values() if node.inputs]
    scoring = _downstream(nodes, (node.name for node in nodes if node.op in LOSS_NAMES))
    fed = (x.name for x in wiring.flat.variables.values() if x.kind is VariableType.PLACEHOLDER)
    varying = _downstream(nodes, fed)
    read = {port.node for node in nodes if node.name not in scoring for port in node.inputs}
    scored = {port.node for node in nodes if node.name in scoring for port in node.inputs}
    ends = {node.name for node in nodes} - read - scoring - (scored - varying)
    computed = [x for port, x in built.items() if wiring.nodes[port.node].inputs]
    return [x for port, x in built.items() if port.node in ends] or computed or [*built.values()]


def _downstream(nodes: Sequence[FlowNode], starts: Iterable[str]) -> set[str]:
    readers: dict[str, list[str]] = {}
    for node in nodes:
        for port in node.inputs:
            readers.setdefault(port.node, []).append(node.name)
    pending = list(starts)
    found = set(pending)
    while pending:
        fresh = set(readers.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found
