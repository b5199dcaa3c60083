"""The rewrite driver: a graph that simplifies each op as it is added."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from samediff.core.checks import collecting_checks
from samediff.core.errors import NotKnownYetError
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.sources import Literal, StringLiteral

Replacement: TypeAlias = SDVariable | Sequence[SDVariable] | None


class Rule(NamedTuple):
    """`function(op, *inputs)` gives what to use in place of an op of these classes, or None."""

    op_classes: tuple[type[DynamicCustomOp], ...]
    function: Callable[..., Replacement]


def rewrite(*op_classes: type[DynamicCustomOp]) -> Callable[[Callable[..., Replacement]], Rule]:
    return lambda function: Rule(op_classes, function)


class RewritingGraph(Graph):
    """Copy a graph into one of these to rewrite it.

    Each op that is added meets the rules, and if none applies and it is a composite, is taken
    apart. What replaces it is treated in the same way. An op that the graph holds already is
    reused, and a result that inference knows becomes a literal. Names are not kept.
    """

    def __init__(self, rules: Iterable[Rule]) -> None:
        super().__init__()
        self.rules = tuple(rules)
        self._rules_by_class: dict[type, list[Rule]] = {}
        self._results: dict[tuple[DynamicCustomOp, tuple[SDVariable, ...]], Node] = {}
        self._composites: dict[SDVariable, list[Node]] = defaultdict(list)

    def add_node(
        self, op: DynamicCustomOp, inputs: Sequence[SDVariable], name: str | None = None, **_: Any
    ) -> Node:
        """The result stands for the op as it was asked for; its outputs have other producers."""
        key = (op, tuple(inputs))
        if (node := self._results.get(key)) is None:
            outputs = tuple(map(self.settled, self._rewritten(*key)))
            node = self._results[key] = Node(op, key[1], outputs, op.op_name, self, self.mark())
            if isinstance(op, CompositeOp) and len(outputs) == 1:
                self._composites[outputs[0]].append(node)
        return node

    def add_as_is(self, op: DynamicCustomOp, inputs: Sequence[SDVariable]) -> Sequence[SDVariable]:
        return super().add_node(op, inputs).outputs

    def settled(self, variable: SDVariable) -> SDVariable:
        """`variable`, or a way to the same value that needs no computing."""
        producer, constant = variable.producer, getattr(variable.type, "constant", None)
        if constant is None or (producer and isinstance(producer.op, Literal | StringLiteral)):
            return variable
        return self.literal(constant)

    def _rewritten(self, op: DynamicCustomOp, inputs: Sequence[SDVariable]) -> Sequence[SDVariable]:
        if (kind := type(op)) not in self._rules_by_class:
            self._rules_by_class[kind] = [r for r in self.rules if issubclass(kind, r.op_classes)]
        for rule in self._rules_by_class[kind]:
            try:
                result = rule.function(op, *inputs)
            except NotKnownYetError:
                continue
            if result is not None:
                return [result] if isinstance(result, SDVariable) else result
        if not isinstance(op, CompositeOp):
            return self.add_as_is(op, inputs)
        try:
            with collecting_checks(self.checks):
                definition = op.definition([x.type for x in inputs])
        except NotKnownYetError:
            return self.add_as_is(op, inputs)
        return definition.inline(self, inputs)


def composite_behind(x: SDVariable, kind: type[CompositeOp]) -> Node | None:
    """The node of that kind whose result `x` is. A rule sees it although it was taken apart."""
    nodes = x.graph._composites.get(x, ()) if isinstance(x.graph, RewritingGraph) else ()
    return next((node for node in nodes if isinstance(node.op, kind)), None)
