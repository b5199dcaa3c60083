"""Nodes whose gradient the file replaces, by `tf.custom_gradient` or an overridden gradient type.

A SavedModel holds the replacement as a function, which is used. A GraphDef holds only its name, so
such a node refuses to be differentiated, unless it is one of TensorFlow's own.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from samediff.core.errors import SameDiffError, UnsupportedError
from samediff.formats.dataflow import Dataflow, FlowNode, Port, origin, reachable
from samediff.formats.frames import Value, build_frames
from samediff.formats.tensorflow import nodes, protos
from samediff.formats.tensorflow.flattening import FlatGraph, gradient_type
from samediff.formats.tensorflow.saved_model import GradientFunction, SavedModel
from samediff.formats.tensorflow.translations.control import CustomGradient
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph, trace
from samediff.graph.variable import SDVariable

# The version of GraphDef with which swish gained its `beta`.
_SWISH_WITH_BETA_SINCE = 987


class CustomGradients:
    """Makes each such node of `flat` read what its gradient function captures, after its inputs."""

    def __init__(self, flat: FlatGraph, graph_def: Any, model: SavedModel | None) -> None:
        self._flat, self._graph_def = flat, graph_def
        self._replaced: dict[str, tuple[int, GradientFunction | None]] = {}
        for name, node in list(flat.nodes.items()):
            kind = gradient_type(node.op, node.payload)
            if kind and nodes.is_supported(node.op) and not self._is_true(node):
                function = model.gradient_function(kind) if model and name in flat.scopes else None
                captured = self._captured(node, function) if function else None
                self._replaced[name] = len(node.inputs), None if captured is None else function
                flat.nodes[name] = replace(node, inputs=(*node.inputs, *(captured or ())))

    def translate(self, graph: Graph, node: FlowNode, inputs: list[Value]) -> Sequence[Value]:
        """`nodes.translate`, with the gradient that the file asks for."""
        if node.name not in self._replaced:
            return nodes.translate(graph, node, inputs)
        count, function = self._replaced[node.name]
        results = nodes.translate(graph, replace(node, inputs=node.inputs[:count]), inputs[:count])
        ys, xs = ([x for x in side if isinstance(x, SDVariable)] for side in (results, inputs))
        if not ys:
            return results
        kind = gradient_type(node.op, node.payload)
        op = CustomGradient(
            len(ys),
            f"the file replaces the gradient of {node.name!r} with {kind!r}, but has no function "
            "for that which can be read. Load a SavedModel that holds its custom gradients.",
        )
        if kind == "Identity" and len(ys) == 1 and xs:
            op = op.replace(backward=Subgraph(1 + len(xs), (), (0,)), targets=(0,))
        elif function is not None and len(ys) + len(xs) == len(results) + len(inputs):
            with contextlib.suppress(SameDiffError):  # the model may only need to run
                backward = self._backward(function, ys, xs, count)
                op = op.replace(backward=backward, targets=function.targets)
        wrapped = iter(op.outputs(*ys, *xs))
        return [next(wrapped) if isinstance(y, SDVariable) else y for y in results]

    def _is_true(self, node: FlowNode) -> bool:
        """Whether it is TensorFlow's own swish or tanh, which only compute the gradient better."""
        if node.op != "IdentityN" or len(node.inputs) not in (2, 3):
            return False
        y, x, *beta = (origin(self._flat.nodes, port) for port in node.inputs)
        if self._operands(y, "Tanh") == [x]:
            is_double = [*node.payload.get("T", protos.AttrValue()).list.type][:1] == [
                protos.DOUBLE
            ]
            return is_double and not beta
        if not beta and self._graph_def.versions.producer >= _SWISH_WITH_BETA_SINCE:
            return False
        match self._operands(y, "Mul"):
            case [first, gate] if first == x and (logits := self._operands(gate, "Sigmoid")):
                return self._operands(logits[0], "Mul") == [*beta, x] if beta else logits == [x]
        return False

    def _operands(self, port: Port, op: str) -> list[Port]:
        node = self._flat.nodes.get(port.node)
        return [origin(self._flat.nodes, x) for x in node.inputs] if node and node.op == op else []

    def _captured(self, node: FlowNode, function: GradientFunction) -> list[Port] | None:
        """None if the forward pass does not compute all that the function reads."""
        flat = self._flat
        prefix, arguments = flat.scopes[node.name]
        ports = []
        for name in function.captured:
            if not isinstance(name, str):
                ports.append(name)
                continue
            argument = re.sub(r"\W", "_", name.removesuffix(":0")).lower()
            port = flat.port(prefix + name)
            ports.append(port if port.node in flat.nodes else arguments.get(argument))
        if not ports:
            return []
        computed = reachable(flat.nodes, (port.node for port in node.inputs))
        at_hand = [
            port
            for port in ports
            if port and (port.node in computed or flat.nodes[port.node].op == "Const")
        ]
        return at_hand if len(at_hand) == len(ports) else None

    def _backward(
        self,
        function: GradientFunction,
        results: Sequence[SDVariable],
        inputs: Sequence[SDVariable],
        count: int,
    ) -> Subgraph:
        """From the results' cotangents and all `inputs`, of which the first `count` go unread."""
        names = [f"@{number}" for number in range(len(results) + len(inputs))]
        read = [*names[: len(results)], *names[len(results) + count :]]
        flat = self._flat.calling(function.name, read)
        ports = flat.ports_of(function.name)
        if len(ports) != len(function.targets) or max(function.targets, default=0) >= count:
            raise UnsupportedError("the gradient function does not fit its node.")
        flow, graph = Dataflow(flat.nodes, (port.node for port in ports)), Graph.scratch()

        def build(*parameters: SDVariable) -> list[SDVariable]:
            given = dict(zip(names, parameters))
            return build_frames(
                graph, flow, ports, lambda n, xs: _translate(graph, given, n, xs), lambda _: None
            )

        kinds = [x.tensor_type.without_elements() for x in results] + [x.type for x in inputs]
        return trace(graph, kinds, build).subgraph()


def _translate(
    graph: Graph, given: Mapping[str, SDVariable], node: FlowNode, inputs: list[Value]
) -> Sequence[Value]:
    if node.name in given:
        return [given[node.name]]
    if node.op == "Const" and "value" in node.payload:
        return [graph.literal(protos.array_of(node.payload["value"].tensor))]
    if node.op == "NoOp":
        return []
    if not nodes.is_supported(node.op):
        raise UnsupportedError(f"{node.op} is not supported.")
    return nodes.translate(graph, node, inputs)
