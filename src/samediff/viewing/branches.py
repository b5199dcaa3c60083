"""Which branches of a graph's conditionals a run takes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from samediff.core.errors import SameDiffError
from samediff.core.types import ValueType
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.evaluation import evaluate_op, has_ops_inside
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import While
from samediff.transforms.walking import Body, TypedStep, bodies_of, is_container, steps_within

# The way to a body: a node's name, then in turn the number of a body and of a step in that.
BodyPath: TypeAlias = tuple[str | int, ...]


def branches_run(
    graph: Graph, compute: Callable[[list[str]], Mapping[str, Any]]
) -> dict[BodyPath, bool]:
    """Whether each branch that was come to ran, in a loop on any of its steps.

    `compute` gives that run's values of the named variables.
    """
    ran: dict[BodyPath, bool] = {}

    def run_op(
        op: DynamicCustomOp, kinds: Sequence[ValueType], inputs: Sequence[Any], path: BodyPath
    ) -> Sequence[Any]:
        bodies: list[Body] = []
        with contextlib.suppress(SameDiffError):  # the page shows no inside either
            bodies = bodies_of(op, kinds) if has_ops_inside(op) and is_container(op) else []
        if not bodies:
            return evaluate_op(op, inputs)
        if isinstance(op, If):
            taken = 0 if op.holds(inputs[0]) else 1
            ran[*path, taken] = True
            ran.setdefault((*path, 1 - taken), False)
            return run_body(bodies[taken], inputs[1:], (*path, taken))
        if isinstance(op, While):
            condition, *state = inputs[: 1 + op.state_count]
            while op.holds(condition):
                values = [*state, *inputs[1 + op.state_count :]]
                condition, *state = run_body(bodies[0], values, (*path, 0))
            return state
        return run_body(bodies[0], inputs, (*path, 0))

    def run_body(body: Body, inputs: Sequence[Any], path: BodyPath) -> list[Any]:
        numbers = itertools.count()

        def apply(step: TypedStep, values: list[Any]) -> Sequence[Any]:
            return run_op(step.op, step.inputs, values, (*path, next(numbers)))

        return body.propagate(inputs, apply)

    kinds = {node: [x.type for x in node.inputs] for node in nodes_needed_for(graph.outputs)}
    nodes = [node for node in kinds if _has_branches(node.op, kinds[node])]
    if names := list({x.name: None for node in nodes for x in node.inputs}):
        values = compute(names)
        for node in nodes:
            run_op(node.op, kinds[node], [values[x.name] for x in node.inputs], (node.name,))
    return ran


def _has_branches(op: DynamicCustomOp, kinds: Sequence[ValueType]) -> bool:
    inside = (step.op for step in steps_within(op, kinds))
    return is_container(op) and any(isinstance(x, If) for x in itertools.chain([op], inside))
