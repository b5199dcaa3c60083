"""From a graph to a model: the choice of opset, and of what stays as the source file had it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from onnx import GraphProto, ModelProto, NodeProto, helper

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, GraphError, UnsupportedError
from samediff.formats.dynamic_dimensions.reshapes import WithDynamicSizes
from samediff.formats.onnx.export.edits import outdated_values
from samediff.formats.onnx.export.lowering import ExportGraph, is_literal
from samediff.formats.onnx.export.native import NEWEST_OPSET, NotExportableError, with_control_flow
from samediff.formats.onnx.export.ranks import PossibleRanks, by_cases
from samediff.formats.onnx.export.signature import write_signature
from samediff.formats.onnx.export.verbatim import Verbatim, runs_correctly, takes, verbatim
from samediff.formats.onnx.export.writing import Writer
from samediff.formats.onnx.protos import (
    domain_of,
    drop_uncalled_functions,
    keep_only,
    opsets_meant,
    subgraphs_of,
)
from samediff.formats.onnx.source import ModelSource, NodeSource, constant_tensor, stored_number
from samediff.formats.onnx.table import MICROSOFT
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.reverse import Gradient
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.widening import ImplicitCast
from samediff.transforms.widening import copy_widened, widened_between

DEFAULT_OPSET = 17
OLDEST_OPSET = 7  # the first in which ops broadcast as NumPy does


def to_model(
    graph: Graph, opset: int | None = None, keep_signature: bool = True
) -> tuple[ModelProto, list[Array]]:
    """The model that computes the graph's outputs, and the arrays of its hollow tensors."""
    if not graph.outputs:
        raise GraphError("the graph has no outputs, so there is nothing to write. Set `outputs`.")
    if opset is not None and opset not in range(OLDEST_OPSET, NEWEST_OPSET + 1):
        raise ArgumentError(f"opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset!r}.")
    source = ModelSource(ModelProto())
    if isinstance(graph.source, ModelSource):
        source = graph.source.left_in(graph)
    first = int(opset or _opset_of(source.model) or DEFAULT_OPSET)
    failures = []
    for candidate in range(first, NEWEST_OPSET + 1):
        try:
            result = _attempt(graph, source, candidate, keep_signature)
        except NotExportableError as failure:
            failures.append(failure)
            if not failure.later:
                break
        else:
            if opset is None or candidate == opset:
                return result
            raise UnsupportedError(
                f"opset {opset} cannot hold the graph. Opset {candidate} can.{failures[0].reason}"
            )
    raise UnsupportedError(
        "some ops have no ONNX form. Set `outputs` to values that do not need them, or save the "
        f"graph as .samediff.{failures[-1].reason}"
    )


def _attempt(
    graph: Graph, source: ModelSource, opset: int, keep_signature: bool
) -> tuple[ModelProto, list[Array]]:
    """Under the source's signature, its own nodes serve in place of those adapted to `shapes=`."""
    if keep_signature and any(isinstance(node.op, WithDynamicSizes) for node in graph.nodes):
        export = _Export(graph, source, opset, has_source_sizes=True)
        result = export.model(keep_signature)
        if export.is_unedited:
            return result
    return _Export(graph, source, opset, has_source_sizes=False).model(keep_signature)


def _opset_of(model: ModelProto) -> int | None:
    return opsets_meant(model).get("")


def _needs_widening(graph: Graph, outputs: Sequence[SDVariable]) -> bool:
    """A 16-bit model stays one. Its gradients, and numbers beyond its range, need float32."""
    if not any(
        node in graph.gradient_nodes or isinstance(node.op, Gradient | ImplicitCast)
        for node in nodes_needed_for(outputs)
    ):
        return False
    sources = sources_of(outputs)
    return widened_between(sources, outputs) != Subgraph.between(sources, outputs)


class _Export:
    """One attempt at writing a graph, in one opset."""

    def __init__(
        self, graph: Graph, source: ModelSource, opset: int, has_source_sizes: bool
    ) -> None:
        self.graph, self.source, self.opset = graph, source, opset
        self.has_source_sizes = has_source_sizes
        self.outputs = list(dict.fromkeys(graph.outputs))
        self.lowering = ExportGraph(opset)
        self.lowered: dict[SDVariable, SDVariable] = {}
        nodes = nodes_needed_for(self.outputs)
        self.outdated = outdated_values(source, nodes)
        self.is_unedited = self.outdated.isdisjoint(self.outputs)
        self._ranks = PossibleRanks()
        self._own_nodes = {tuple(node.output): node for node in source.model.graph.node}
        for x in sources_of(self.outputs):
            if x.weight is None:
                self.lowered[x] = self.lowering.add_input(x.type)
            else:
                self.lowered[x] = self.lowering.add_stored(x.weight, x.variable_type, None)
        if _needs_widening(graph, self.outputs):
            self.lowered = copy_widened(self.lowering, self.outputs, self.lowered)
            self.is_unedited = False
        else:
            for node in nodes:
                self._lower(node)
        self.writer = self._named_writer()

    def _lower(self, node: Node) -> None:
        inputs = [self.lowered[x] for x in node.inputs]
        kept, cases = self._verbatim(node), self._ranks.cases_of(node)
        if not (kept and runs_correctly(kept.source.proto, [x.type for x in inputs], self.opset)):
            outputs = self.lowering.add_node(node.op, inputs).outputs
            if cases and self.lowering.can_never_write(outputs, inputs):
                branched = functools.partial(by_cases, node.op, cases)
                outputs = tuple(with_control_flow(branched, *inputs))
            # What cannot be spelled out stays as it came: another runtime may take it.
            if not (kept and self.lowering.can_never_write(outputs, inputs)):
                self.lowered.update(zip(node.outputs, outputs))
                self.is_unedited &= not node.inputs
                return
        reads = zip(kept.source.reads, node.inputs)
        self.is_unedited &= all(x.name == key for key, x in reads if key and isinstance(key, str))
        self.lowered.update(zip(node.outputs, self.lowering.add_node(kept, inputs).outputs))

    def _verbatim(self, node: Node) -> Verbatim | None:
        if not isinstance(node.source, NodeSource):
            return None
        proto = node.source.proto
        if self._own_nodes.get(tuple(proto.output)) != proto:
            return None  # it was copied from another file, which has its own opset and functions
        if not self.outdated.isdisjoint(node.outputs) and not takes(
            proto, [x.type for x in node.inputs], self.opset
        ):
            return None
        source_opset = _opset_of(self.source.model) or self.opset
        return verbatim(node, source_opset, self.opset, self.has_source_sizes)

    def _named_writer(self) -> Writer:
        """Values keep their names. Where a subgraph has one too, only the signature comes first."""
        kept = [n.op.source.proto for n in self.lowering.nodes if isinstance(n.op, Verbatim)]
        inner = {name for node in kept for name in _inner_names(node)}
        writer = Writer(self.opset, [*inner, *(x.name for x in self.graph.variables)])
        writer.domains = [o.domain for o in self.source.model.opset_import if o.domain == MICROSOFT]
        signature = dict.fromkeys([*self.graph.inputs, *self.outputs])
        clashes = [x.name for x in signature if x.name in inner]
        writer.inner_names.update({name: writer.fresh_name(name) for name in clashes})
        sources = [x for x in self.lowered if x.producer is None]
        for x in (*sources, *signature, *self.lowered):
            value = self.lowered.get(x)
            if value is not None and not is_literal(value) and value not in writer.names:
                is_free = x in signature or x.name not in inner
                writer.names[value] = x.name if is_free else writer.fresh_name(x.name)
        return writer

    def model(self, keep_signature: bool) -> tuple[ModelProto, list[Array]]:
        results = [self.lowered[y] for y in self.outputs]
        nodes = self.writer.nodes(self.lowering, results, [y.name for y in self.outputs])
        self.writer.require_success()
        model = self._shell()
        self._write_body(model.graph, nodes)
        needed = [x for x in self.graph.inputs if x in self.lowered]
        original = self.source.model.graph if keep_signature else GraphProto()
        write_signature(model, self.graph, needed, original, self.is_unedited, self.outdated)
        self._drop_unwritten(model)
        if len(model.graph.input) < len(needed) + len(model.graph.initializer):
            model.ir_version = max(model.ir_version, 4)  # before it, every weight was an input
        return model, self.writer.arrays

    def _drop_unwritten(self, model: ModelProto) -> None:
        """What the source says of parts that the outputs do not need."""
        proto = model.graph
        names = {x.name for x in (*proto.input, *proto.initializer)}
        names.update(name for node in proto.node for name in node.output)
        keep_only(proto.quantization_annotation, lambda note: note.tensor_name in names)
        if not (self.is_unedited and names >= {y.name for y in self.source.model.graph.output}):
            model.ClearField("training_info")
        drop_uncalled_functions(model)

    def _shell(self) -> ModelProto:
        """The source's metadata and opsets, around an empty graph."""
        model = ModelProto(producer_name="samediff")
        if self.source.model.HasField("graph"):
            model.CopyFrom(self.source.model)
        else:
            model.graph.name = "samediff"
        for name in ("node", "initializer", "sparse_initializer", "input", "output", "value_info"):
            model.graph.ClearField(name)
        entries = self.graph.metadata
        if not all(isinstance(text, str) for entry in entries.items() for text in entry):
            raise ArgumentError(f"metadata must map strings to strings, not {entries!r:.200}.")
        helper.set_model_props(model, entries)
        if self.opset != _opset_of(model):
            del model.functions[:]
        if {o.version for o in model.opset_import if not domain_of(o)} != {self.opset}:
            own = [helper.make_opsetid("", self.opset)]
            others = [o for o in self.source.model.opset_import if domain_of(o)]
            del model.opset_import[:]
            model.opset_import.extend([*own, *others])
            least = helper.find_min_ir_version_for(own, ignore_unknown=True)
            model.ir_version = max(model.ir_version, least)
        return model

    def _write_body(self, proto: GraphProto, nodes: Sequence[NodeProto]) -> None:
        """Each stored value goes where the source file had it: an initializer, or a `Constant`."""
        original, writer = self.source.model.graph, self.writer
        unplaced = dict.fromkeys(writer.stored)

        def claim(number: int | None) -> tuple[str, Array] | None:
            x = None if number is None else self.source.stored[number]
            if x is None or x.weight is None or (value := self.lowered.get(x)) not in unplaced:
                return None
            del unplaced[value]
            return writer.names[value], x.weight.array

        for tensor in original.initializer:
            if found := claim(stored_number(tensor)):
                proto.initializer.append(tensor)
                proto.initializer[-1].name = found[0]
                writer.fill(proto.initializer[-1], found[1])
        constants = []
        for node in original.node:
            if (held := constant_tensor(node)) is not None and (
                found := claim(stored_number(held))
            ):
                constants.append(constant := NodeProto())
                constant.CopyFrom(node)
                constant.output[0] = found[0]
                writer.fill(constant.attribute[0].t, found[1])
        proto.initializer.extend(
            writer.tensor(writer.names[x], x.weight.array) for x in unplaced if x.weight is not None
        )
        proto.initializer.extend(writer.literals.values())
        ordered = [*constants, *nodes]
        places = {tuple(node.output): place for place, node in enumerate(original.node)}
        if self.is_unedited and all(tuple(node.output) in places for node in ordered):
            ordered.sort(key=lambda node: places[tuple(node.output)])
        proto.node.extend(ordered)


def _inner_names(node: NodeProto) -> Iterator[str]:
    for graph in subgraphs_of(node):
        yield from (x.name for x in (*graph.input, *graph.initializer))
        for inner in graph.node:
            yield from inner.output
            yield from _inner_names(inner)
