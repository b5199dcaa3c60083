"""Finds the conditionals and loops in a flat graph of the kind that TensorFlow 1 and ND4J write.

There a `Switch` passes its input to one of two outputs, whatever reads the other does not run, and
a `Merge` passes on the input that did arrive. A loop is a frame: each of its variables goes through
`Enter`, `Merge` and a `Switch` on `LoopCond`, then to `Exit` or round again by `NextIteration`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from samediff.core.errors import FileError, UnsupportedError
from samediff.core.limits import require_shallow

CONTROL_OPS = frozenset({"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"})
_INPUT_COUNTS = {"Switch": 2, "Enter": 1, "Exit": 1, "NextIteration": 1, "LoopCond": 1}


class Port(NamedTuple):
    """One output of a node."""

    node: str
    slot: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.slot}" if self.slot else self.node


@dataclass(frozen=True)
class FlowNode:
    """A node of a flat graph. `op` matters here only if it is "Identity" or in `CONTROL_OPS`."""

    name: str
    op: str
    inputs: tuple[Port, ...] = ()
    # The nodes that must have run first.
    controls: tuple[str, ...] = ()
    # The loop that an `Enter` leads into.
    frame: str = ""
    # Whatever else the format knows about the node.
    payload: Any = None

    @property
    def sources(self) -> list[str]:
        return [*self.controls, *(port.node for port in self.inputs)]


class Taken(NamedTuple):
    """That a predicate has this outcome."""

    predicate: Port
    outcome: bool


# What must hold for a node to run: outcomes of predicates, and names of frames that were entered.
Context: TypeAlias = frozenset[Taken | str]


@dataclass
class Conditional:
    predicate: Port
    # For each Merge, which of its inputs arrives when the predicate is false, and when it is true.
    merges: dict[str, tuple[int, int]]


@dataclass
class Loop:
    frame: str
    condition: Port | None = None
    enters: list[str] = field(default_factory=list)
    # For the Merge of each variable, its Enter and its NextIteration.
    variables: dict[str, tuple[Port, Port]] = field(default_factory=dict)
    # For each Exit, the Merge of its variable.
    exits: dict[str, str] = field(default_factory=dict)


def reachable(nodes: Mapping[str, FlowNode], targets: Iterable[str]) -> dict[str, FlowNode]:
    """The `targets` and all that they need, in the order of `nodes`."""
    pending = list(targets)
    found = set(pending)
    while pending:
        reader = pending.pop()
        for name in nodes[reader].sources:
            if name not in nodes:
                raise FileError(f"node {reader!r} reads {name!r}, which the graph does not have.")
            if name not in found:
                found.add(name)
                pending.append(name)
    return {name: node for name, node in nodes.items() if name in found}


def origin(nodes: Mapping[str, FlowNode], port: Port) -> Port:
    """The output that `port` is a copy of."""
    for _ in nodes:
        node = nodes.get(port.node)
        if node is None or node.op != "Identity" or not node.inputs:
            break
        port = node.inputs[0]
    return port


def in_order(
    targets: Iterable[str], sources: Callable[[str], Iterable[str]], done: Container[str] = ()
) -> list[str]:
    """The `targets` and their `sources`, sources first, as far back as those that are `done`."""
    order: dict[str, None] = {}
    path = {"": iter(targets)}
    while path:
        name = next(path[next(reversed(path))], None)
        if name is None:
            order[path.popitem()[0]] = None
        elif name in path:
            raise FileError(f"node {name!r} depends on itself, and not by way of a loop.")
        elif name not in order and name not in done:
            path[name] = iter(sources(name))
    return list(order)[:-1]


class Dataflow:
    """The structure of the part of a flat graph that `targets` need."""

    def __init__(self, nodes: Mapping[str, FlowNode], targets: Iterable[str]) -> None:
        self.nodes = reachable(nodes, targets)
        self.ports_read = {port for node in self.nodes.values() for port in node.inputs}
        self.contexts: dict[str, Context] = {}
        # By the name of each of their Merge nodes, and of each of their Exit nodes.
        self.conditionals: dict[str, Conditional] = {}
        self.loops: dict[str, Loop] = {}
        self._loop_entries: dict[str, tuple[Loop, Port]] = {}
        self._find_loops()
        for name in in_order(self.nodes, self.sources):
            context = self.contexts[name] = self._context(self.nodes[name])
            require_shallow(len(context), sum(isinstance(fact, str) for fact in context))
        self._join_conditionals()

    def sources(self, name: str) -> list[str]:
        """The nodes to build before this one. A conditional or a loop is built all at once."""
        if name in self.loops:
            return self.loops[name].enters
        if name in self._loop_entries:
            return [self._loop_entries[name][1].node]
        merges = self.conditionals[name].merges if name in self.conditionals else [name]
        return [source for merge in merges for source in self.nodes[merge].sources]

    def context_of(self, port: Port) -> Context:
        node, context = self.nodes[port.node], self.contexts[port.node]
        if node.op != "Switch":
            return context
        return context | {Taken(self.origin(node.inputs[1]), bool(port.slot))}

    def origin(self, port: Port) -> Port:
        return origin(self.nodes, port)

    def is_invariant(self, loop: Loop, merge: str) -> bool:
        """Whether each step passes this variable on as it came."""
        passed = self.origin(self.nodes[loop.variables[merge][1].node].inputs[0])
        switch = self.nodes[passed.node]
        return switch.op == "Switch" and self.origin(switch.inputs[0]).node == merge

    def _find_loops(self) -> None:
        by_op: dict[str, list[FlowNode]] = defaultdict(list)
        for node in self.nodes.values():
            if len(node.inputs) != _INPUT_COUNTS.get(node.op, len(node.inputs)):
                raise FileError(f"{node.op} {node.name!r} has {len(node.inputs)} inputs.")
            by_op[node.op].append(node)
        frames: dict[str, Loop] = {}
        for enter in by_op["Enter"]:
            frames.setdefault(enter.frame, Loop(enter.frame)).enters.append(enter.name)
        for merge in by_op["Merge"]:
            ports = {self.nodes[port.node].op: port for port in merge.inputs}
            if ports.keys() == {"Enter", "NextIteration"} and len(merge.inputs) == 2:
                loop = frames[self.nodes[ports["Enter"].node].frame]
                loop.variables[merge.name] = ports["Enter"], ports["NextIteration"]
                self._loop_entries[merge.name] = loop, ports["Enter"]
        for node in by_op["Exit"]:
            switch = self.nodes[self.origin(node.inputs[0]).node]
            variable = self.origin(switch.inputs[0]).node if switch.op == "Switch" else ""
            if variable not in self._loop_entries:
                raise UnsupportedError(f"Exit {node.name!r} reads no Switch of a loop variable.")
            loop = self.loops[node.name] = self._loop_entries[variable][0]
            loop.exits[node.name], loop.condition = variable, self.origin(switch.inputs[1])

    def _context(self, node: FlowNode) -> Context:
        if node.name in self.loops:
            loop = self.loops[node.name]
            return _union(self.contexts[enter] for enter in loop.enters) - {loop.frame}
        if node.name in self._loop_entries:
            return self.contexts[self._loop_entries[node.name][1].node]
        arriving = [self.context_of(port) for port in node.inputs]
        context = _union([*arriving, *(self.contexts[name] for name in node.controls)])
        if node.op == "Enter":
            return context | {node.frame}
        if node.op != "Merge" or len(arriving) == 1:
            return context
        for when_false, when_true in [(0, 1), (1, 0)] if len(arriving) == 2 else []:
            for taken in arriving[when_true] - arriving[when_false]:
                if isinstance(taken, Taken) and taken.outcome:
                    other = Taken(taken.predicate, False)
                    if other in arriving[when_false]:
                        merges = {node.name: (when_false, when_true)}
                        self.conditionals[node.name] = Conditional(taken.predicate, merges)
                        return context - {taken, other}
        raise UnsupportedError(
            f"Merge {node.name!r} joins neither the two branches of one predicate, nor an Enter "
            "and a NextIteration. Only the structures that cond and while_loop build are read."
        )

    def _join_conditionals(self) -> None:
        """Merges whose branches share a node become one conditional, so that it runs once."""
        owners: dict[tuple[Port, Context, str], str] = {}
        shared: list[tuple[str, str]] = []
        for merge, conditional in self.conditionals.items():
            predicate = conditional.predicate
            branches = {Taken(predicate, False), Taken(predicate, True)}
            pending = list(self.sources(merge))
            while pending:
                name = pending.pop()
                if (key := (predicate, self.contexts[merge], name)) in owners:
                    shared.append((owners[key], merge))
                elif branches & self.contexts[name]:
                    owners[key] = merge
                    pending += self.sources(name)
        for first, second in shared:
            kept, joined = self.conditionals[first], self.conditionals[second]
            if kept is not joined:
                kept.merges |= joined.merges
                self.conditionals.update(dict.fromkeys(joined.merges, kept))


def _union(contexts: Iterable[Context]) -> Context:
    return frozenset().union(*contexts)
