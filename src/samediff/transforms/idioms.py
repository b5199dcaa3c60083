"""Runs a spelled-out function as the whole that it stands for, in branches, loops and calls too."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from samediff.core.checks import collecting_checks
from samediff.core.errors import SameDiffError
from samediff.core.types import ValueType
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.evaluation import has_ops_inside
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.idioms import idiom_at
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import TapedWhile, While
from samediff.transforms.walking import is_container


def with_idioms_replaced(
    inputs: Sequence[SDVariable], outputs: Sequence[SDVariable]
) -> tuple[Sequence[SDVariable], Sequence[SDVariable]]:
    """The inputs and outputs of a private copy or, if no value needs mending, those given."""
    nodes, given = nodes_needed_for(outputs, given=inputs), {x for x in inputs if x.producer}
    found = ((node, idiom_at(node, kept=given)) for node in nodes)
    idioms = {node: idiom for node, idiom in found if idiom and idiom.mends_value}
    mended = {node: op for node in nodes if node not in idioms and (op := _mended_op(node))}
    if not idioms and not mended:
        return inputs, outputs
    graph = Graph.scratch()
    graph.reserve_names(node.name for node in nodes)
    copies = {x: graph.add_input(x.type) for x in inputs}
    for node in nodes:
        if idiom := idioms.get(node):
            for y, copy in zip(node.outputs, idiom.results(copies[x] for x in idiom.operands)):
                copies[y] = copy if copy.dtype == y.dtype else copy.cast_to(y.dtype)
        else:
            op = mended.get(node, node.op)
            same = graph.add_node(op, [copies[x] for x in node.inputs], node.name)
            copies.update(zip(node.outputs, same.outputs))
    return [copies[x] for x in inputs], [copies[y] for y in outputs]


@op_dataclass
class Mended(CompositeOp):
    """The composite `op`, with the idioms in its definition replaced."""

    op_name = "mended"
    same_type_inputs = ()

    op: DynamicCustomOp

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return self.op.is_pure

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return self.op.infer(*inputs)

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        kinds = tuple(x.type for x in inputs)
        body = cast(CompositeOp, self.op).definition(kinds)
        return (_mended_body(body, kinds) or body).inline(inputs[0].graph, inputs)

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        return self.op.pull_back(replace(node, op=self.op), grads, wanted)


def _mended_op(node: Node) -> DynamicCustomOp | None:
    """What takes the place of the node's op, if that has idioms inside."""
    op = node.op
    if not (node.inputs and has_ops_inside(op) and is_container(op)):
        return None
    inputs = tuple(x.type for x in node.inputs)

    def mended_loop(loop: While) -> While | None:
        state = (y.type for y in node.outputs[: loop.state_count])
        body = _mended_body(loop.body, (*state, *inputs[1 + loop.state_count :]))
        return While(body) if body else None

    match op:
        case If():
            mended = op.map_subgraphs(lambda branch: _mended_body(branch, inputs[1:]) or branch)
            return None if mended == op else mended
        case While():
            return mended_loop(op)
        case TapedWhile(loop=While() as loop):
            return op.replace(loop=inner) if (inner := mended_loop(loop)) else None
        case CompositeOp() if (found := op.likely_definition(inputs)) is not None:
            return Mended(op) if _mended_body(found[0], tuple(found[1])) else None
    return None


@functools.lru_cache(maxsize=256)
def _mended_body(body: Subgraph, kinds: tuple[ValueType, ...]) -> Subgraph | None:
    """None if it needs no mending."""
    graph = Graph.scratch()
    inputs = [graph.add_input(kind) for kind in kinds]

    def add(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
        return graph.add_node(step.op, xs, step.name and graph.unused_name(step.name)).outputs

    with collecting_checks([]):  # only looking must ask nothing of the sizes
        try:
            outputs = body.replay(inputs, add)
        except SameDiffError:
            return None  # a branch that these sizes never take
        ends = with_idioms_replaced(inputs, outputs)
    return None if ends[1] is outputs else Subgraph.between(*ends)
