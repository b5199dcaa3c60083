"""Makes one flat graph of a GraphDef and its functions.

Calls are inlined, and `If`, `Case` and `While` are spelled with `Switch` and `Merge`, as TensorFlow
itself does before it runs them. Pruning and control flow then have one form to deal with.
"""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from samediff.core.errors import FileError, UnsupportedError, quoted
from samediff.core.limits import require_modest_inlining, require_shallow
from samediff.formats.dataflow import CONTROL_OPS, FlowNode, Port
from samediff.formats.tensorflow.nodes import gives_list, output_count, output_names
from samediff.formats.tensorflow.protos import AttrValue, GraphDef, text_of

# A variable's handle stands for its value, since no op that assigns to one is supported.
_COPIES = {
    "DebugIdentityV2",
    "DeepCopy",
    "GuaranteeConst",
    "ReadVariableOp",
    "RefIdentity",
    "Snapshot",
}
_RENAMED = dict.fromkeys(_COPIES, "Identity") | {f"Ref{op}": op for op in CONTROL_OPS}

_GRADIENT = "_gradient_op_type"

# Adds nodes under a prefix, from arguments and the nodes that gate them. Gives the results.
Body = Callable[[str, Sequence[Port], Sequence[str]], list[Port]]


class FlatGraph:
    """Each node's payload is its map of AttrValues.

    Output i of a call or of functional control flow is a node of its own, `<name>:<i>`, so that
    each can be pruned. `<name>` is a `NoOp` that follows the function's side effects.
    """

    def __init__(self, graph_def: Any, op_defs: Iterable[Any] = ()) -> None:
        self.nodes: dict[str, FlowNode] = {}
        # Nodes of an op that no table describes, whose outputs a function reads by name.
        self.guessed: set[str] = set()
        # For each node with a custom gradient, the prefix and the arguments of its function.
        self.scopes: dict[str, tuple[str, Mapping[str, Port]]] = {}
        self._functions = {f.signature.name: f for f in graph_def.library.function}
        # TensorFlow 1 pairs a function with its gradient here. That of its own swish is true.
        self._gradients = {
            pair.function_name: AttrValue(s=pair.gradient_func.encode())
            for pair in graph_def.library.gradient
            if not pair.function_name.startswith("swish_f")
        }
        self._op_defs = {op.name: op for op in op_defs}
        self._op_defs.update({name: f.signature for name, f in self._functions.items()})
        self._inlining: list[str] = []
        self._written = len(graph_def.node) + sum(len(f.node_def) for f in self._functions.values())
        self._add_block(graph_def.node, "", {}, (), {})

    def calling(self, function: str, arguments: Sequence[str]) -> FlatGraph:
        """Another graph: a node named after one of this graph's functions, which calls it."""
        other = copy.copy(self)
        other.nodes, other.scopes, other._inlining = {}, {}, []
        calls = GraphDef()
        for name in arguments:
            calls.node.add(name=name, op="Placeholder")
        calls.node.add(name=function, op=function, input=arguments)
        other._add_block(calls.node, "", {}, (), {})
        return other

    def port(self, name: str) -> Port:
        """The port for a name such as "x" or "x:1", which may belong to no node."""
        node, colon, slot = name.rpartition(":")
        port = Port(node, int(slot)) if colon and _is_slot(slot) else Port(name)
        own = f"{port.node}:{port.slot}"
        return Port(own) if own in self.nodes else port

    def ports_of(self, name: str) -> list[Port]:
        """Every output of a node, as far as the file and the table tell."""
        node = self.nodes[name]
        if node.op == "NoOp":
            own = (f"{name}:{slot}" for slot in itertools.count())
            return list(map(Port, itertools.takewhile(self.nodes.__contains__, own)))
        return [Port(name, slot) for slot in range(output_count(node))]

    def add(
        self,
        name: str,
        op: str,
        inputs: Sequence[Port] = (),
        controls: Sequence[str] = (),
        attributes: Mapping[str, Any] | None = None,
        frame: str = "",
    ) -> Port:
        if not name or name in self.nodes:
            raise FileError(f"a node is named {name!r}, but each needs a name of its own.")
        require_modest_inlining(self._written, len(self.nodes))
        self.nodes[name] = FlowNode(name, op, (*inputs,), (*controls,), frame, attributes or {})
        return Port(name)

    def redirect(self, ports: Mapping[Port, Port]) -> None:
        """Make whatever reads one of `ports` read its value there instead."""
        for name, node in self.nodes.items():
            if not ports.keys().isdisjoint(node.inputs):
                self.nodes[name] = replace(node, inputs=tuple(ports.get(x, x) for x in node.inputs))

    def _add_block(
        self,
        node_defs: Sequence[Any],
        prefix: str,
        arguments: Mapping[str, Port],
        gate: Sequence[str],
        bindings: Mapping[str, Any],
    ) -> Callable[[str], Port]:
        """Add the nodes of the graph or of a function. Returns the reader of their references."""
        ops = {node.name: node.op for node in node_defs}

        def port(reference: str) -> Port:
            if (argument := reference.removesuffix(":0")) in arguments:
                return arguments[argument]
            name, *rest = reference.split(":")
            op, has_slot = ops.get(name, ""), bool(rest) and _is_slot(rest[-1])
            slot = int(rest.pop()) if has_slot else 0
            if len(rest) > bool(prefix):
                raise FileError(f"{reference!r:.60} is no name of a node's output. It is damaged.")
            if rest and not has_slot and (op in _NESTING or gives_list(op)):
                raise UnsupportedError(
                    f"a function reads the whole list {reference!r:.60}. "
                    "Freeze the graph with its functions inlined."
                )
            if rest:
                slot += self._offset(prefix + name, op, rest[0])
            is_nested = op in _NESTING or op in self._functions
            return Port(f"{prefix}{name}:{slot}") if is_nested else Port(prefix + name, slot)

        for node in node_defs:
            name, op = prefix + node.name, _RENAMED.get(node.op, node.op)
            inputs = [port(text) for text in node.input if not text.startswith("^")]
            controls = [
                arguments[text[1:]].node if text[1:] in arguments else prefix + text[1:]
                for text in node.input
                if text.startswith("^")
            ]
            controls += () if inputs else gate
            attributes = {k: bindings.get(v.placeholder, v) for k, v in node.attr.items()}
            if op in self._functions:
                attributes = {"f": AttrValue(func={"name": op, "attr": attributes})}
                op = "PartitionedCall"
            if op in _NESTING:
                *results, done = _NESTING[op](
                    self, name, inputs, controls, _Lookup(name, attributes)
                )
                if custom := self._gradient_of_call(op, attributes):
                    joint = f"{name}/@gradient"
                    self.add(joint, "IdentityN", [*results, *inputs], (), {_GRADIENT: custom})
                    results = [Port(joint, slot) for slot in range(len(results))]
                for slot, result in enumerate(results):
                    self.add(f"{name}:{slot}", "Identity", [result])
                self.add(name, "NoOp", controls=[done.node])
            else:
                if gradient_type(node.op, attributes):
                    self.scopes[name] = prefix, arguments
                    op = "IdentityN" if op == "Identity" else op  # or it would be seen through
                frame = prefix + text_of(attributes.get("frame_name", AttrValue()).s)
                self.add(name, op, inputs, controls, attributes, frame)
        return port

    def _gradient_of_call(self, op: str, attributes: Mapping[str, Any]) -> Any:
        """TensorFlow marks every call with a gradient type of its own, which is the true one."""
        if "f" in attributes and attributes["f"].func.name in self._gradients:
            return self._gradients[attributes["f"].func.name]
        kind = gradient_type(op, attributes)
        return attributes[_GRADIENT] if kind and not kind.startswith("PartitionedCall") else None

    def _offset(self, node: str, op: str, output: str) -> int:
        """Functions name an output by its argument in the op's definition."""
        names = output_names(op)
        if names is None and op in self._op_defs:
            names = [argument.name for argument in self._op_defs[op].output_arg]
        if names is None:
            self.guessed.add(node)
        if names is None or len(names) <= 1:
            return 0
        if output not in names:
            raise FileError(f"{op} {node!r} has no output {output!r}, only {quoted(names)}.")
        return names.index(output)

    # Each of these gives the results, then one more port that follows all side effects.

    def _body(self, reference: Any) -> Body:
        def inline(prefix: str, inputs: Sequence[Port], gate: Sequence[str]) -> list[Port]:
            function = self._functions.get(reference.name)
            if function is None:
                raise FileError(f"{prefix!r} calls {reference.name!r}, which the file lacks.")
            signature = function.signature
            if len(inputs) != len(signature.input_arg):
                raise FileError(
                    f"{prefix!r} passes {len(inputs)} inputs to {reference.name!r}, "
                    f"which takes {len(signature.input_arg)}."
                )
            if reference.name in self._inlining:
                stop = self.add(f"{prefix}/", f"recursive call of {reference.name}", inputs, gate)
                return [stop] * (len(signature.output_arg) + 1)
            arguments = {argument.name: x for argument, x in zip(signature.input_arg, inputs)}
            self._inlining.append(reference.name)
            require_shallow(len(self._inlining))
            port = self._add_block(function.node_def, f"{prefix}/", arguments, gate, reference.attr)
            self._inlining.pop()
            effects = [f"{prefix}/{name}" for name in sorted(function.control_ret.values())]
            done = self.add(f"{prefix}/@done", "NoOp", controls=[*gate, *effects])
            results = [port(function.ret.get(y.name, y.name)) for y in signature.output_arg]
            return [
                *(
                    self.add(f"{prefix}/@result{slot}", "Identity", [y], [done.node])
                    for slot, y in enumerate(results)
                ),
                done,
            ]

        return inline

    def _call(self, name: str, inputs: list[Port], gate: list[str], attrs: _Lookup) -> list[Port]:
        return self._body(attrs["f"].func)(name, inputs, gate)

    def _if(self, name: str, inputs: list[Port], gate: list[str], attrs: _Lookup) -> list[Port]:
        predicate = self.add(f"{name}/@predicate", "ToBool", inputs[:1], gate)
        bodies = [self._body(attrs[key].func) for key in ("else_branch", "then_branch")]
        return self._branches(name, predicate, inputs[1:], bodies)

    def _case(self, name: str, inputs: list[Port], gate: list[str], attrs: _Lookup) -> list[Port]:
        """The last branch also serves every index that has none."""
        bodies = [self._body(function) for function in attrs["branches"].list.func]
        if not bodies:
            raise FileError(f"Case {name!r} has no branches.")

        def among(start: int, stop: int) -> Body:
            """Halves the range, so that many branches do not nest deeply."""
            middle = (start + stop) // 2

            def build(prefix: str, xs: Sequence[Port], gate: Sequence[str]) -> list[Port]:
                span = {"start": AttrValue(i=start), "stop": AttrValue(i=middle)}
                is_low = self.add(f"{prefix}/@predicate", "@IsBranch", inputs[:1], gate, span)
                return self._branches(
                    prefix, is_low, xs, [among(middle, stop), among(start, middle)]
                )

            return build if middle > start else bodies[start]

        return among(0, len(bodies))(name, inputs[1:], gate)

    def _branches(
        self, name: str, predicate: Port, inputs: Sequence[Port], bodies: Sequence[Body]
    ) -> list[Port]:
        pivot, *switches = (
            self.add(f"{name}/@switch{i}", "Switch", [x, predicate]).node
            for i, x in enumerate([predicate, *inputs])
        )
        sides = []
        for slot, (side, body) in enumerate(zip([f"{name}/else", f"{name}/then"], bodies)):
            taken = self.add(f"{side}/@pivot", "Identity", [Port(pivot, slot)])
            *results, done = body(side, [Port(switch, slot) for switch in switches], [taken.node])
            sides.append([*results, self.add(f"{side}/@end", "Identity", [taken], [done.node])])
        if len(sides[0]) != len(sides[1]):
            raise FileError(f"the branches of {name!r} differ in their number of results.")
        return [self.add(f"{name}/@merge{i}", "Merge", xs) for i, xs in enumerate(zip(*sides))]

    def _while(self, name: str, inputs: list[Port], gate: list[str], attrs: _Lookup) -> list[Port]:
        merges = []
        for i, x in enumerate(inputs):
            enter = self.add(f"{name}/@enter{i}", "Enter", [x], gate, frame=f"{name}/@frame")
            merges.append(self.add(f"{name}/@merge{i}", "Merge", [enter, Port(f"{name}/@next{i}")]))
        if not merges:
            raise FileError(f"While {name!r} has no loop variables.")
        verdict = self._body(attrs["cond"].func)(f"{name}/cond", merges, [merges[0].node])[0]
        predicate = self.add(f"{name}/@predicate", "ToBool", [verdict])
        switches = [
            self.add(f"{name}/@switch{i}", "Switch", [merge, predicate]).node
            for i, merge in enumerate(merges)
        ]
        state = [Port(switch, 1) for switch in switches]
        pivot = self.add(f"{name}/@pivot", "Identity", state[:1])
        results = self._body(attrs["body"].func)(f"{name}/body", state, [pivot.node])
        for i, result in enumerate(results[:-1]):
            self.add(f"{name}/@next{i}", "NextIteration", [result])
        exits = [self.add(f"{name}/@exit{i}", "Exit", [Port(s)]) for i, s in enumerate(switches)]
        return [*exits, exits[0]]


def gradient_type(op: str, attributes: Mapping[str, Any]) -> str:
    """The name of the gradient that a node has in place of its own, if any."""
    name = text_of(attributes[_GRADIENT].s) if _GRADIENT in attributes else ""
    return "" if name == op else name


def _is_slot(text: str) -> bool:
    return re.fullmatch("[0-9]{1,9}", text) is not None


class _Lookup(dict[str, Any]):
    """A node's attributes, of which a missing one is the file's fault."""

    def __init__(self, node: str, attributes: Mapping[str, Any]) -> None:
        super().__init__(attributes)
        self.node = node

    def __missing__(self, name: str) -> Any:
        raise FileError(f"node {self.node!r} lacks the attribute {name!r}.")


_NESTING = {
    "PartitionedCall": FlatGraph._call,
    "StatefulPartitionedCall": FlatGraph._call,
    "If": FlatGraph._if,
    "StatelessIf": FlatGraph._if,
    "Case": FlatGraph._case,
    "StatelessCase": FlatGraph._case,
    "While": FlatGraph._while,
    "StatelessWhile": FlatGraph._while,
}


# The op types of which none is left in a flat graph.
FLATTENED_OPS = {*_NESTING, *_RENAMED}
