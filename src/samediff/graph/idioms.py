"""Functions that a graph spells out in several ops, which together lose what the whole would keep.

ONNX has no log-sigmoid, so exporters write log(sigmoid(x)), whose middle underflows. The graph
stays as it was written; only those who run or differentiate it take the whole for its parts.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

from samediff.core.checks import collecting_checks
from samediff.core.dtypes import is_float
from samediff.core.errors import SameDiffError
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.registry import op_named
from samediff.graph.graph import nodes_needed_for
from samediff.graph.subgraph import SubgraphStep
from samediff.graph.variable import Node, SDVariable


class Idiom(NamedTuple):
    """A node's result, or the list of its results, is `function(*operands)`."""

    function: Callable[..., SDVariable | Sequence[SDVariable]]
    operands: Sequence[SDVariable]
    # False where the parts give the same value, and only their gradient falls short.
    mends_value: bool = True

    def results(self, operands: Iterable[SDVariable]) -> Sequence[SDVariable]:
        found = self.function(*operands)
        return [found] if isinstance(found, SDVariable) else found


Recogniser: TypeAlias = Callable[[Node], Idiom | None]

_recognisers: dict[type, Recogniser] = {}
_for_any_op: list[Recogniser] = []


def idiom_ending_in(*op_classes: type) -> Callable[[Recogniser], Recogniser]:
    def register(recogniser: Recogniser) -> Recogniser:
        _recognisers.update(dict.fromkeys(op_classes, recogniser))
        return recogniser

    return register


def idiom_by_operands(recogniser: Recogniser) -> Recogniser:
    """For an idiom that any op may end. Each node is shown to it, so it must be quick."""
    _for_any_op.append(recogniser)
    return recogniser


def idiom_at(node: Node, kept: Container[SDVariable] = ()) -> Idiom | None:
    """The idiom that `node` ends, unless it would pass over one of the `kept` variables."""
    idiom = _recognised(node)
    return None if idiom is None or any(x in kept for x in _between(node, idiom)) else idiom


def passed_over(nodes: Iterable[Node]) -> set[SDVariable]:
    """The values in the middle of the idioms that these nodes end."""
    return {x for node in nodes if (idiom := _recognised(node)) for x in _between(node, idiom)}


def _between(node: Node, idiom: Idiom) -> set[SDVariable]:
    parts = nodes_needed_for(node.outputs, given=idiom.operands)
    return {x for part in parts for x in part.inputs}.difference(idiom.operands)


def _recognised(node: Node) -> Idiom | None:
    for each in _for_any_op:
        if idiom := each(node):
            return idiom
    last = seen_as(node, tuple(_recognisers))
    recogniser = None if last is None else _recognisers.get(type(last.op))
    return None if last is None or recogniser is None else recogniser(last)


def seen_as(node: Node | None, op_classes: Any) -> Node | None:
    """`node` as one op of these classes, if it is that or a mere wrapper, as a file's op may be.

    Its inputs end before the first that the wrapper makes itself.
    """
    while node is not None and not isinstance(node.op, op_classes):
        node, is_whole = _unwrapped(node)
        if node is not None and not is_whole:
            return node if isinstance(node.op, op_classes) else None
    return node


def _unwrapped(node: Node) -> tuple[Node | None, bool]:
    """The one step that a composite makes, and whether all its inputs are the composite's."""
    op, kind = node.op, type(node.op)
    if not isinstance(op, CompositeOp) or len(node.outputs) != 1:
        return None, False
    if any(getattr(kind, name) is not getattr(CompositeOp, name) for name in ("do_diff", "infer")):
        return None, False  # it is more than its parts
    try:
        with collecting_checks([]):  # only looking must ask nothing of the sizes
            body = op.definition([x.type for x in node.inputs])
    except SameDiffError:  # it must wait, or refuses an input whose cast was passed over
        return None, False

    def apply(step: SubgraphStep, inputs: list[Any]) -> list[Any]:
        if _only_converts(step, inputs):
            return inputs[:1]
        given = tuple(itertools.takewhile(lambda x: isinstance(x, SDVariable), inputs))
        inner = replace(node, op=step.op, inputs=given) if given else None
        return [(inner, len(given) == len(inputs))] * step.output_count

    (result,) = body.replay(node.inputs, apply)
    if isinstance(result, SDVariable):
        return replace(node, op=op_named("identity"), inputs=(result,)), True
    return cast(tuple[Node | None, bool], result)


def _only_converts(step: SubgraphStep, inputs: Sequence[Any]) -> bool:
    """Whether it is a cast to a float, or gives a known number another rank."""
    if step.op.op_name == "reshape" and isinstance(inputs[0], SDVariable):
        known = inputs[0].tensor_type.constant
        return known is not None and known.size == 1
    return step.op.op_name == "cast" and all(map(is_float, step.op.d_args))
