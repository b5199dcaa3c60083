"""From lowered graphs to ONNX's messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from samediff.core.dtypes import BOOL, INT64, Array
from samediff.core.types import ABSENT, ListType, TensorType, ValueType
from samediff.formats.onnx.datatypes import dtype_to_onnx, type_to_onnx
from samediff.formats.onnx.export.lowering import ExportGraph, is_literal
from samediff.formats.onnx.export.native import Native, NotExportableError, Written
from samediff.formats.onnx.export.verbatim import Verbatim
from samediff.formats.onnx.protos import listed, subgraphs_of
from samediff.formats.onnx.source import Key, constant_tensor, make_hollow, stored_number
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import nodes_needed_for
from samediff.graph.names import Names
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import While


class Writer:
    """Writes nodes, names their values, and collects the arrays that they read.

    Its tensors are hollow: each holds a position in `arrays`, until the model is stored.
    """

    def __init__(self, opset: int, taken: Iterable[str]) -> None:
        self.opset = opset
        self.names: dict[SDVariable, str] = {}
        # Those of other ops than ONNX's that a branch or a loop may keep when it is written anew.
        self.domains: list[str] = []
        # New names for those values, within the source file's subgraphs, that need one.
        self.inner_names: dict[str, str] = {}
        self.arrays: list[Array] = []
        # The stored values and literals that nodes read by name, which the main graph must hold.
        self.stored: dict[SDVariable, None] = {}
        self.literals: dict[DynamicCustomOp, TensorProto] = {}
        self._failures: list[tuple[str, NotExportableError]] = []
        self._values: Names[None] = Names("value")
        self._values.reserved.update(taken)
        self._nodes: Names[None] = Names("node")

    def fresh_name(self, base: str) -> str:
        self._values[name := self._values.unused(base)] = None
        return name

    def name_of(self, x: SDVariable) -> str:
        """The name under which a node reads `x`."""
        if x.type == ABSENT:
            return ""
        if x.weight is not None:
            self.stored[x] = None
        elif x.producer is not None and is_literal(x):
            op = x.producer.op
            if op not in self.literals:
                self.literals[op] = self.tensor(self.fresh_name("literal"), op.reference()[0])
            return self.literals[op].name
        if x not in self.names:
            self.names[x] = self.fresh_name(x.producer.op.op_name if x.producer else x.name)
        return self.names[x]

    def tensor(self, name: str, array: Array) -> TensorProto:
        tensor = TensorProto(name=name)
        self.fill(tensor, array)
        return tensor

    def fill(self, tensor: TensorProto, array: Array) -> None:
        tensor.data_type = dtype_to_onnx(array.dtype)
        tensor.dims[:] = array.shape
        make_hollow(tensor, len(self.arrays))
        self.arrays.append(array)

    def nodes(
        self, graph: ExportGraph, outputs: Sequence[SDVariable], names: Sequence[str]
    ) -> list[NodeProto]:
        """The nodes that compute `outputs`, and give them these names."""
        written = []
        for node in nodes_needed_for(outputs):
            if (failure := graph.failures.get(node)) is not None:
                self._fail(node.op.op_name, failure)
            elif isinstance(node.op, Written | If | While):
                written.append(self._node(node))
        for y, name in zip(outputs, names):
            if self.name_of(y) != name:
                written.append(self._copy(y, name))
        return written

    def _copy(self, x: SDVariable, name: str) -> NodeProto:
        if x.type == ABSENT:
            self._fail(
                "identity", NotExportableError("ONNX needs a type for a value that is left out")
            )
        elif self.opset < 16 and not isinstance(x.type, TensorType):
            self._fail("identity", NotExportableError(f"it cannot pass on a {x.type}", later=True))
        return helper.make_node("Identity", [self.name_of(x)], [name], self._node_name(name))

    def _fail(self, op_name: str, failure: NotExportableError) -> None:
        self._failures.append((op_name, failure))

    def _node_name(self, base: str) -> str:
        self._nodes[name := self._nodes.unused(base)] = None
        return name

    def _node(self, node: Node) -> NodeProto:
        op = node.op
        if isinstance(op, Verbatim):
            return self._as_it_came(op, node)
        inputs, outputs = (list(map(self.name_of, xs)) for xs in (node.inputs, node.outputs))
        if isinstance(op, Native):
            op_type, attributes = op.op_name, dict(op.attributes)
        elif isinstance(op, If):
            op_type, inputs = "If", inputs[:1]
            attributes = {key: self._branch(body, node) for key, body in op.subgraphs.items()}
        else:
            assert isinstance(op, While)
            op_type, inputs = "Loop", ["", *inputs[: 1 + op.state_count]]
            attributes = {"body": self._loop_body(op, node)}
        proto = helper.make_node(op_type, inputs, outputs, self._node_name(outputs[0]))
        declared = onnx.defs.get_schema(op_type, self.opset).attributes
        for name, value in attributes.items():
            kind: Any = declared[name].type
            proto.attribute.append(helper.make_attribute(name, value, attr_type=int(kind)))
        return proto

    # Conditionals and loops

    def _branch(self, body: Subgraph, node: Node) -> GraphProto:
        graph = ExportGraph(self.opset, self.domains)
        outputs = body.inline(graph, [self._captured(graph, x) for x in node.inputs[1:]])
        return self._subgraph(graph, [], outputs)

    def _loop_body(self, op: While, node: Node) -> GraphProto:
        graph = ExportGraph(self.opset, self.domains)
        counters = [graph.add_input(TensorType(dtype, ())) for dtype in (INT64, BOOL)]
        # The outputs' types may know more than holds at every step, such as the final values.
        state = list(map(graph.add_input, op.infer(*(x.type for x in node.inputs))))
        invariants = [self._captured(graph, x) for x in node.inputs[1 + op.state_count :]]
        again, *results = op.body.inline(graph, [*state, *invariants])
        return self._subgraph(graph, [*counters, *state], [again.reshape(()), *results])

    def _captured(self, graph: ExportGraph, x: SDVariable) -> SDVariable:
        if x.producer is not None and is_literal(x):
            return graph.add_node(x.producer.op, []).outputs[0]
        inner = graph.add_input(x.type)
        self.names[inner] = self.name_of(x)
        return inner

    def _subgraph(
        self, graph: ExportGraph, inputs: Sequence[SDVariable], outputs: Sequence[SDVariable]
    ) -> GraphProto:
        names = [self.fresh_name("result") for _ in outputs]
        for y, name in zip(outputs, names):
            if y.producer is not None and not is_literal(y):
                self.names.setdefault(y, name)
        return helper.make_graph(
            self.nodes(graph, outputs, names),
            self.fresh_name("body"),
            [self._inner_value(self.name_of(x), x.type) for x in inputs],
            [self._inner_value(name, y.type) for name, y in zip(names, outputs)],
        )

    def _inner_value(self, name: str, kind: ValueType) -> ValueInfoProto:
        if isinstance(kind, ListType):
            if self.opset < 14:
                self._fail("list", NotExportableError("a subgraph cannot pass one on", later=True))
            kind = ListType(kind.dtype)
        return helper.make_value_info(name, type_to_onnx(kind))

    # Nodes of the source file

    def _as_it_came(self, op: Verbatim, node: Node) -> NodeProto:
        proto = NodeProto()
        proto.CopyFrom(op.source.proto)
        reads = list(zip(op.source.reads, node.inputs))
        count = len(listed(proto.input))
        proto.input[:count] = [self.name_of(x) for _, x in reads[:count]]
        for position, y in enumerate(node.outputs):
            if proto.output[position]:
                proto.output[position] = self.name_of(y)
        if proto.name:
            proto.name = self._node_name(proto.name)
        for graph in subgraphs_of(proto):
            self._rebind(graph, dict(reads[count:]))
        return proto

    def _rebind(self, graph: GraphProto, captured: Mapping[Key, SDVariable]) -> None:
        """Give a subgraph the present names of what it captures, and the present weights."""

        def is_refilled(tensor: TensorProto | None) -> bool:
            if tensor is None or (number := stored_number(tensor)) is None:
                return True
            if (x := captured.get(number)) is not None and x.weight is not None:
                self.fill(tensor, x.weight.array)
            return x is not None

        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for node in graph.node for name in node.output)
        captured = {key: x for key, x in captured.items() if key not in own}
        _rename(graph, {old: new for old, new in self.inner_names.items() if old in own})
        for unread in [tensor for tensor in graph.initializer if not is_refilled(tensor)]:
            graph.initializer.remove(unread)
        for unused in [node for node in graph.node if not is_refilled(constant_tensor(node))]:
            graph.node.remove(unused)
        for node in graph.node:
            node.input[:] = [self.name_of(captured[n]) if n in captured else n for n in node.input]
            for inner in subgraphs_of(node):
                self._rebind(inner, captured)
        for y in graph.output:
            y.name = self.name_of(captured[y.name]) if y.name in captured else y.name

    def require_success(self) -> None:
        """Raise one error that lists the ops which no opset holds, or else this one does not."""
        lasting = [(name, failure) for name, failure in self._failures if not failure.later]
        if counts := Counter((name, f.reason) for name, f in lasting or self._failures):
            lines = [f"{name} ({count}): {reason}." for (name, reason), count in counts.items()]
            raise NotExportableError("\n  ".join(["", *lines]), later=not lasting)


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for values in (graph.input, graph.output, graph.initializer, graph.value_info):
        for value in values:
            if value.name in names:
                value.name = names[value.name]
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs_of(node):
            _rename(inner, names)
