"""From nodes to ops, and from the graphs and functions that hold them to subgraphs.

Nothing here looks at types, so a body is translated once, whatever it is later applied to.
"""

from __future__ import annotations

import graphlib
from collections import ChainMap, Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, FileError, SameDiffError, UnsupportedError, quoted
from samediff.core.types import TensorType
from samediff.formats.importers import require_read, require_supported
from samediff.formats.onnx import translations  # noqa: F401  (fills the tables)
from samediff.formats.onnx.attributes import attribute_values
from samediff.formats.onnx.datatypes import type_to_onnx
from samediff.formats.onnx.op import OnnxOp
from samediff.formats.onnx.overrides import overriding_class, overriding_op
from samediff.formats.onnx.protos import (
    FunctionKey,
    describe,
    domain_of,
    function_key,
    initializer_names,
    listed,
    opsets_of,
    subgraphs_of,
    with_scalar_counters,
)
from samediff.formats.onnx.source import (
    Key,
    NodeSource,
    constant_tensor,
    own_tensors,
    stored_number,
)
from samediff.formats.onnx.table import OnnxImporter, equivalent, translation
from samediff.formats.onnx.validation import require_assigned_once, require_distinct
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.seeds import seed_or_drawn
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.sources import Absent

_BULKY = (AttributeProto.GRAPH, AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)


@dataclass(frozen=True, repr=False)
class OnnxFunction(OnnxOp):
    """An ONNX op that is defined by a function: the model's own `body`, or else its schema's."""

    op_name = "onnx_function"

    body: Subgraph | None = None

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        body = self.body or self._standard_body(inputs)
        return body.inline(inputs[0].graph, inputs[: body.input_count])

    def _standard_body(self, inputs: Sequence[SDVariable]) -> Subgraph:
        schema, kinds = self.schema(), [x.type for x in inputs]
        node = self.proto(kinds)
        _require_arity(schema, node)
        if schema.has_context_dependent_function:  # type: ignore[attr-defined]
            for kind in kinds:
                if isinstance(kind, TensorType):
                    kind.dims  # noqa: B018  (the body may depend on ranks, so it waits for them)
            try:
                text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                    schema.context_dependent_function_opset_versions[-1],  # type: ignore[attr-defined]
                    node.SerializeToString(),
                    [type_to_onnx(kind).SerializeToString() for kind in kinds],
                )
            except onnx.shape_inference.InferenceError as error:
                raise ArgumentError(f"its inputs and attributes do not fit: {error}") from None
        else:
            text = schema.get_function_with_opset_version(schema.function_opset_versions[-1])  # type: ignore[attr-defined]
        function = FunctionProto.FromString(text)
        if not function.node:
            raise UnsupportedError("ONNX has no definition for these inputs and attributes.")
        defaults = (a.default_value for a in schema.attributes.values() if a.default_value.type)
        function.attribute_proto.extend(defaults)
        translator = Translator({"": onnx.defs.onnx_opset_version(), self.domain: self.opset})
        body = translator.function_body(function, node)
        translator.require_complete()
        return body


def _require_arity(schema: onnx.defs.OpSchema, node: NodeProto) -> None:
    """The native code that writes a body takes it for granted."""
    given = {attribute.name for attribute in node.attribute}
    if absent := [
        name for name, a in schema.attributes.items() if a.required and name not in given
    ]:
        raise FileError(f"it lacks the attributes {quoted(absent)}.")
    if (count := len(listed(node.input))) < schema.min_input:
        raise ArgumentError(f"it takes at least {schema.min_input} inputs, not {count}.")


@dataclass(frozen=True)
class Translator:
    """Translates nodes in one context: the model's graph, or one call of a function."""

    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, FunctionProto] = field(default_factory=dict)
    # The stored values in sight, from which an override may read its properties.
    constants: ChainMap[Key, Array | None] = field(default_factory=ChainMap)
    # The attributes of the call, which a function's nodes may refer to.
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    # The function's inputs that the call left out.
    omitted: Collection[str] = ()
    missing: Counter[str] = field(default_factory=Counter)
    # The ops that follow from a node's type and attributes alone. Most nodes repeat another's.
    plain: dict[Hashable, DynamicCustomOp] = field(default_factory=dict)

    def require_complete(self) -> None:
        require_supported("ONNX", self.missing, "onnx_name")

    def translate(self, nodes: Iterable[NodeProto]) -> list[NodeSource]:
        """Each node that is no stored value, producers first."""
        sources = []
        for node in nodes:
            tensor = constant_tensor(node)
            if tensor is None or stored_number(tensor) is None:
                try:
                    sources.append(self._source(node))
                except SameDiffError as error:
                    error.where = error.where if subgraphs_of(node) else describe(node)
                    raise
        return _sorted(sources)

    def _source(self, node: NodeProto) -> NodeSource:
        reads: list[Key] = [*listed("" if x in self.omitted else x for x in node.input[:])]
        domain, protos = domain_of(node), self._resolved(node.attribute[:])
        if not 0 < self.opsets.get(domain, 0) < 2**31:
            raise FileError(
                f"the model imports no opset for its domain {node.domain!r}. It may be cut short."
            )
        if (domain, node.op_type) == ("", "Split") and not all(node.output):
            raise FileError("one of its outputs has no name, but none of them is optional.")
        count = max(len(listed(node.output[:])), 1)
        spelling = None
        if reads and all(a.type not in _BULKY for a in protos):
            written = (a.SerializeToString() for a in protos)
            spelling = (domain, node.op_type, self.opsets[domain], count, *written)
            if spelling in self.plain:
                return NodeSource(node, self.plain[spelling], tuple(reads))
        attributes = attribute_values(protos, node.op_type, self.opsets[domain], domain)
        captured: list[Key] = []
        if graphs := {a.name: a.g for a in protos if a.type == AttributeProto.GRAPH}:
            is_loop = (domain, node.op_type) == ("", "Loop")
            bodies = {
                name: self._graph_body(with_scalar_counters(graph) if is_loop else graph)
                for name, graph in graphs.items()
            }
            captured = list(dict.fromkeys(key for body in bodies.values() for key in body.captured))
            attributes |= {name: body.subgraph(captured) for name, body in bodies.items()}
            reads += [""] * (max(len(node.input), 2 * is_loop) - len(reads)) + captured
        importer = translation.find(domain, node.op_type, self.opsets[domain])
        if importer and "seed" in importer.attribute_names:  # or two such nodes would draw alike
            attributes.setdefault("seed", seed_or_drawn(None))
            spelling = None
        generic = OnnxOp(
            node.op_type,
            tuple(attributes.items()),
            domain,
            self.opsets[domain],
            count,
            len(captured),
        )
        override = overriding_class(domain, node.op_type)
        op = None if override and not is_built_in(override) else _tabled(generic)
        if op is not None and spelling and op.is_pure:
            self.plain[spelling] = op
        if op is None and override:
            op, reads = overriding_op(override, generic, reads, self.constants)
        if op is None and (function := self.functions.get(function_key(node))):
            body = self.function_body(function, node)
            op = OnnxFunction(**generic.properties_for_function(), body=body)
        op = op or _standard_function(generic)
        if op is None:
            self.missing[f"{domain}.{node.op_type}".lstrip(".")] += 1
        if isinstance(op, OnnxOp) and not reads:
            reads = [""]
        return NodeSource(node, op or generic, tuple(reads))

    def _resolved(self, attributes: Iterable[AttributeProto]) -> list[AttributeProto]:
        resolved = []
        for attribute in attributes:
            if not attribute.ref_attr_name:
                resolved.append(attribute)
            elif attribute.ref_attr_name in self.arguments:
                resolved.append(AttributeProto())
                resolved[-1].CopyFrom(self.arguments[attribute.ref_attr_name])
                resolved[-1].name = attribute.name
        return resolved

    def _graph_body(self, graph: GraphProto) -> _Body:
        tensors = {name: (stored_number(tensor), tensor) for name, tensor in own_tensors(graph)}
        stored = {name: number for name, (number, _) in tensors.items() if number is not None}
        literals = [
            helper.make_node("Constant", [], [tensor.name], value=tensor)
            for tensor in graph.initializer
            if tensor.name not in stored
        ]
        literals += [
            helper.make_node("Constant", [], [sparse.values.name], sparse_value=sparse)
            for sparse in graph.sparse_initializer
        ]
        require_distinct("initializer", initializer_names(graph))
        initialized = set(initializer_names(graph))
        parameters = [x.name for x in graph.input if x.name not in initialized]
        require_assigned_once([*parameters, *initialized], graph.node)
        own: dict[Key, Array | None] = dict.fromkeys(parameters)  # they hide outer names
        own.update((name, self.constants.get(number)) for name, number in stored.items())
        omitted = set(self.omitted).difference(parameters, initialized)
        inner = replace(self, constants=self.constants.new_child(own), omitted=omitted)
        sources = inner.translate([*literals, *graph.node])
        return _Body(parameters, sources, [y.name for y in graph.output], stored)

    def function_body(self, function: FunctionProto, call: NodeProto) -> Subgraph:
        """What `call` computes, from the inputs that it lists."""
        inputs = listed("" if x in self.omitted else x for x in call.input)
        attributes = (*function.attribute_proto, *self._resolved(call.attribute))
        given = {name for name, actual in zip(function.input, inputs) if actual}
        inner = replace(
            self,
            opsets={**self.opsets, **opsets_of(function.opset_import)},
            constants=ChainMap(),
            arguments={attribute.name: attribute for attribute in attributes},
            omitted=set(function.input) - given,
        )
        require_assigned_once(function.input, function.node)
        sources, count = inner.translate(function.node), len(listed(call.output))
        if len(inputs) > len(function.input) or count > len(function.output):
            raise FileError(f"it has more inputs or outputs than the function {function.name!r}.")
        # An output that the call leaves out need not be computed, and then any value will do.
        computed = {name for source in sources for name in source.proto.output} | given
        outputs = [
            name if wanted or name in computed else function.input[0]
            for name, wanted in zip(function.output[:count], call.output)
        ]
        body = _Body(function.input[: len(inputs)], sources, outputs, {})
        if body.captured:
            raise FileError(f"nothing in {function.name!r} defines {body.captured[0]!r}.")
        return body.subgraph([])


@dataclass(frozen=True)
class _Body:
    """A translated graph or function, before its values are numbered."""

    parameters: Sequence[str]
    sources: Sequence[NodeSource]
    outputs: Sequence[str]
    stored: Mapping[Key, int] | Mapping[str, int]

    def _key(self, key: Key) -> Key:
        return self.stored.get(key, key)  # type: ignore[arg-type]

    @property
    def captured(self) -> list[Key]:
        own = {"", *self.parameters, *(y for source in self.sources for y in source.proto.output)}
        reads = [*(key for source in self.sources for key in source.reads), *self.outputs]
        return list(dict.fromkeys(self._key(key) for key in reads if key not in own))

    def subgraph(self, captured: Sequence[Key]) -> Subgraph:
        input_count = count = len(self.parameters) + len(captured)
        numbers = {key: number for number, key in enumerate(captured, len(self.parameters))}
        numbers |= {name: number for number, name in enumerate(self.parameters)}
        steps = []
        if any("" in source.reads for source in self.sources):
            steps.append(SubgraphStep(Absent(), (), 1))
            numbers[""], count = count, count + 1
        for source in self.sources:
            node, outputs = source.proto, listed(source.proto.output) or [""]
            reads = tuple(numbers[self._key(key)] for key in source.reads)
            steps.append(
                SubgraphStep(source.op, reads, len(outputs), node.name or outputs[-1], source)
            )
            numbers |= {name: number for number, name in enumerate(outputs, count) if name}
            count += len(outputs)
        results = tuple(numbers[self._key(name)] for name in self.outputs)
        return Subgraph(input_count, tuple(steps), results)


def _sorted(sources: list[NodeSource]) -> list[NodeSource]:
    """Files should list producers first, but those of some optimisers do not."""
    places: dict[Key, int] = {y: i for i, s in enumerate(sources) for y in s.proto.output if y}
    needs = {i: [places[key] for key in s.reads if key in places] for i, s in enumerate(sources)}
    if all(place < i for i, needed in needs.items() for place in needed):
        return sources
    try:
        return [sources[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        where = describe(sources[error.args[1][0]].proto)
        raise FileError("it depends on its own output. The file is damaged.", where) from None


def _tabled(node: OnnxOp) -> DynamicCustomOp | None:
    """The op that the tables give for a node."""
    attributes = dict(node.attributes)
    if direct := equivalent.find(node.domain, node.name, node.opset):
        require_read(attributes, direct.attribute_names)
        keywords = direct.keywords(attributes, output_count=node.output_count)
        _require_given(direct, keywords)
        op: DynamicCustomOp | None = direct.function(**keywords)
        if op is not None and (node.output_count == 1 or node.importer is None):
            return op
    if node.importer is None:
        return None
    require_read(attributes, node.importer.attribute_names)
    return node


def _standard_function(node: OnnxOp) -> OnnxFunction | None:
    if not onnx.defs.has(node.name, node.opset, node.domain):
        return None
    schema: Any = node.schema()
    has_body = schema.has_function or schema.has_context_dependent_function
    if not has_body or any(isinstance(value, Subgraph) for _, value in node.attributes):
        return None
    require_read(dict(node.attributes), schema.attributes.keys())
    return OnnxFunction(**node.properties_for_function())


def _require_given(importer: OnnxImporter, keywords: Mapping[str, Any]) -> None:
    parameters = [p for p in importer.signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    if absent := [p.name for p in parameters if p.default is p.empty and p.name not in keywords]:
        raise FileError(f"it lacks the attributes {quoted(absent)}.")
