"""Builds a flat graph of `Switch`, `Merge` and frames as one with `If` and `While`."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self, TypeAlias

from samediff.core.dtypes import INT32
from samediff.core.errors import FileError, SameDiffError, UnsupportedError
from samediff.formats.dataflow import (
    CONTROL_OPS,
    Conditional,
    Context,
    Dataflow,
    FlowNode,
    Loop,
    Port,
    Taken,
    in_order,
)
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.conditional import build_if
from samediff.ops.control.loop import build_while
from samediff.ops.primitives.shapes import Identity


class Bundle(Protocol):
    """One value of the file that takes several variables, as a tensor array does."""

    def parts(self) -> list[SDVariable]:
        """The variables to carry through a loop or out of a branch: always equally many."""

    def with_parts(self, parts: Iterator[SDVariable]) -> Self:
        """A like value, from as many of these as `parts` gives."""


Value: TypeAlias = SDVariable | Bundle
Translate: TypeAlias = Callable[[FlowNode, list[Value]], Sequence[Value]]

# More are joined into one, or each node of a long graph would list all the checks before it.
_MOST_CHECKS = 16


def build_frames(
    graph: Graph,
    flow: Dataflow,
    outputs: Sequence[Port],
    translate: Translate,
    name_of: Callable[[Port], str | None] = str,
) -> list[SDVariable]:
    """Add what `outputs` need to `graph`, and return them.

    `translate` builds every node but an "Identity" and those in `CONTROL_OPS`. It may be called
    more than once for a node inside a loop, so it must remember the stored values that it makes.
    Each tensor outside all loops and branches gets the name that `name_of` gives, if any.
    """
    graph.reserve_names(filter(None, map(name_of, [*map(Port, flow.nodes), *flow.ports_read])))
    builder = _Builder(graph, flow, translate, name_of, set(outputs))
    root = _Scope(frozenset(), ChainMap())
    builder.evaluate(root, outputs)
    for port in outputs:
        if flow.context_of(port):
            raise UnsupportedError(
                f"{str(port)!r} lies inside a branch or a loop, so it cannot be an output. "
                "Ask for the Merge or the Exit that it leads to."
            )
    return [_tensor(root.value(port), port) for port in outputs]


class _Built(NamedTuple):
    values: Sequence[Value]
    # Variables whose computing runs the assertions that the node depends on, as an ordered set.
    checks: Mapping[SDVariable, None]


@dataclass(frozen=True)
class _Scope:
    """The root graph, a branch or one part of a loop: what holds there, and what is built."""

    assumed: Context
    built: ChainMap[str, _Built]
    # The checks of all that is built.
    checked: ChainMap[SDVariable, None] = field(default_factory=ChainMap)

    def within(self, *facts: Taken | str) -> _Scope:
        return _Scope(self.assumed.union(facts), self.built.new_child(), self.checked.new_child())

    def value(self, port: Port) -> Value:
        if port.node not in self.built:
            raise UnsupportedError(f"{str(port)!r} is read outside its branch or loop.")
        values = self.built[port.node].values
        if not 0 <= port.slot < len(values):
            raise FileError(f"node {port.node!r} has {len(values)} outputs, so no {str(port)!r}.")
        return values[port.slot]

    def checks(self, names: Iterable[str]) -> dict[SDVariable, None]:
        return {c: None for name in names if name in self.built for c in self.built[name].checks}


@dataclass
class _Builder:
    graph: Graph
    flow: Dataflow
    translate: Translate
    name_of: Callable[[Port], str | None]
    outputs: set[Port]
    # How many results of branches and loop bodies have been made to wait for a check.
    waits: int = 0
    named: set[SDVariable] = field(default_factory=set)

    def evaluate(self, scope: _Scope, ports: Iterable[Port]) -> None:
        """Build all that `ports` need and that runs whenever `scope` does."""
        flow = self.flow
        for name in in_order((port.node for port in ports), flow.sources, scope.built):
            if name in scope.built or not flow.contexts[name] <= scope.assumed:
                continue
            mark, waits = self.graph.mark(), self.waits
            node = flow.nodes[name]
            # A conditional or a loop follows the checks of all that it reads from outside.
            inside = in_order([name], flow.sources, scope.built)
            earlier = scope.checks(source for inner in inside for source in flow.sources(inner))
            try:
                if name in flow.conditionals:
                    results = self._conditional(scope, flow.conditionals[name])
                elif name in flow.loops:
                    results = self._loop(scope, flow.loops[name])
                else:
                    results = {name: self._plain(scope, node)}
            except SameDiffError as error:
                is_located = error.where.startswith("node ")
                error.where = error.where if is_located else f"node {name!r} ({node.op})"
                raise
            for result, values in results.items():
                fresh = [y for y in values if isinstance(y, SDVariable)]
                checks = earlier | {
                    y: None for y in fresh if self.waits > waits or _is_assertion(y)
                }
                if len(checks) > _MOST_CHECKS:
                    checks = {After()(*checks): None}
                scope.checked.update(checks)
                if not scope.assumed and node.op != "Switch":
                    values = [
                        self._named(Port(result, slot), value, checks, mark)
                        for slot, value in enumerate(values)
                    ]
                scope.built[result] = _Built(values, checks)

    def _plain(self, scope: _Scope, node: FlowNode) -> Sequence[Value]:
        inputs = [scope.value(port) for port in node.inputs]
        if node.op == "Switch":
            return [inputs[0], inputs[0]]
        if node.op in CONTROL_OPS or node.op == "Identity":
            return inputs[:1]
        return self.translate(node, inputs)

    def _named(self, port: Port, value: Value, checks: Iterable[SDVariable], mark: int) -> Value:
        if not isinstance(value, SDVariable):
            return value
        if port in self.outputs and (others := [c for c in checks if c is not value]):
            value = After()(value, *others)
        name = self.name_of(port)
        if name is None or name == value.name:
            return value
        producer = value.producer
        if producer is None or producer.position < mark or value in self.named:
            value = self.graph.add_node(Identity(), [value], output_names=[name]).outputs[0]
        self.named.add(value)
        return value.rename(name)

    def _results(self, outer: _Scope, scope: _Scope, ports: Sequence[Port]) -> list[Value]:
        """The values with which `scope` ends, each after the checks made for it in there."""
        self.evaluate(scope, ports)
        results = []
        for port in ports:
            value = scope.value(port)
            checks = [check for check in scope.checks([port.node]) if check not in outer.checked]
            if checks and isinstance(value, SDVariable):
                value = After()(value, *checks)
                self.waits += 1
            results.append(value)
        return results

    def _conditional(self, scope: _Scope, conditional: Conditional) -> dict[str, Sequence[Value]]:
        predicate = _tensor(scope.value(conditional.predicate), conditional.predicate)
        merges = conditional.merges
        results: list[Value] = []

        def branch(outcome: bool) -> list[SDVariable]:
            ports = [self.flow.nodes[merge].inputs[at[outcome]] for merge, at in merges.items()]
            results[:] = self._results(
                scope, scope.within(Taken(conditional.predicate, outcome)), ports
            )
            return _parts(results)

        if (fixed := predicate.tensor_type.constant) is not None and fixed.size == 1:
            parts = branch(bool(fixed.item()))
        else:
            parts = build_if(predicate, lambda: branch(True), lambda: branch(False))
        built: dict[str, Sequence[Value]] = {}
        for (merge, (_, when_true)), value in zip(merges.items(), _with_parts(results, parts)):
            built[merge] = [value]
            if Port(merge, 1) in self.outputs or Port(merge, 1) in self.flow.ports_read:
                arrived = predicate.reshape(()) if when_true else ~predicate.reshape(())
                built[merge] = [value, arrived.cast_to(INT32)]
        return built

    def _loop(self, scope: _Scope, loop: Loop) -> dict[str, Sequence[Value]]:
        flow, condition = self.flow, loop.condition
        assert condition is not None
        if loop.frame in scope.assumed:
            raise FileError(f"the loop {loop.frame!r} reads its own result. The file is damaged.")
        entered = scope.within(loop.frame)
        self.evaluate(entered, map(Port, loop.enters))
        initial = {merge: entered.value(enter) for merge, (enter, _) in loop.variables.items()}
        carried = [merge for merge in initial if not flow.is_invariant(loop, merge)]
        start = [initial[merge] for merge in carried]

        def holding(state: Sequence[Value], *facts: Taken) -> _Scope:
            inner = entered.within(*facts)
            for merge, value in (initial | dict(zip(carried, state))).items():
                inner.built[merge] = _Built([value], {})
            return inner

        def goes_on(state: Sequence[Value]) -> SDVariable:
            return _tensor(self._results(scope, holding(state), [condition])[0], condition)

        def step(*parts: SDVariable) -> list[SDVariable]:
            body = holding(_with_parts(start, parts), Taken(condition, True))
            state = self._results(scope, body, [loop.variables[merge][1] for merge in carried])
            results = _parts(state)
            unchanged[:] = map(operator.is_, parts, results)
            return [goes_on(state), *results]

        unchanged: list[bool] = []
        first = _parts(start)
        last = build_while(goes_on(start), first, step)
        # Inference may know more of what went in, such as the size of a tensor array.
        parts = [x if is_same else y for x, y, is_same in zip(first, last, unchanged)]
        final = initial | dict(zip(carried, _with_parts(start, parts)))
        return {name: [final[merge]] for name, merge in loop.exits.items()}


def _is_assertion(variable: SDVariable) -> bool:
    return variable.producer is not None and isinstance(variable.producer.op, Assert | After)


def _tensor(value: Value, port: Port) -> SDVariable:
    if not isinstance(value, SDVariable):
        raise UnsupportedError(f"{str(port)!r} is no tensor. Use the node that stacks or reads it.")
    return value


def _parts(values: Iterable[Value]) -> list[SDVariable]:
    return [part for x in values for part in ([x] if isinstance(x, SDVariable) else x.parts())]


def _with_parts(like: Iterable[Value], parts: Iterable[SDVariable]) -> list[Value]:
    supply = iter(parts)
    return [next(supply) if isinstance(x, SDVariable) else x.with_parts(supply) for x in like]
