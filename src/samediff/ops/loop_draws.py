"""Fresh random values on each step of a loop.

Random ops hash the run's number, which is the same on every step. So a loop that draws carries a
number of its own in that one's place. Being state, it is taped, and gradients see the same draws.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from samediff.core.dtypes import INT64, UINT64
from samediff.graph.composite import CompositeOp
from samediff.graph.graph import Graph
from samediff.graph.op import DynamicCustomOp
from samediff.graph.subgraph import Step, Subgraph
from samediff.graph.variable import SDVariable
from samediff.ops.branching import If, build_if
from samediff.ops.randomness import hashed, run_number
from samediff.ops.sources import RunNumber


def draws(body: Subgraph) -> bool:
    """Whether `body` may read the run's number. A loop inside it reads that before it starts."""
    return any(_may_draw(step.op) for step in body.steps)


def _may_draw(op: DynamicCustomOp) -> bool:
    if isinstance(op, If):
        return any(map(draws, op.subgraphs.values()))
    return isinstance(op, RunNumber | CompositeOp) and not op.is_pure


def first_number(graph: Graph) -> SDVariable:
    """Where a loop starts counting: far from where it does in another run, or outer step."""
    return hashed(run_number(graph).cast_to(UINT64)).cast_to(INT64)


def inline_with_number(
    body: Subgraph, inputs: Sequence[SDVariable], number: SDVariable
) -> list[SDVariable]:
    """Add the steps of `body` to the graph, with `number` in the place of the run's."""

    def apply(step: Step, xs: list[SDVariable]) -> Sequence[SDVariable]:
        op = step.op
        if isinstance(op, RunNumber):
            return [number]
        if isinstance(op, If) and _may_draw(op):
            then_body, else_body = (
                functools.partial(inline_with_number, branch, xs[1:], number)
                for branch in (op.then_branch, op.else_branch)
            )
            return build_if(xs[0], then_body, else_body)
        if isinstance(op, CompositeOp) and _may_draw(op):
            return inline_with_number(op.definition([x.type for x in xs]), xs, number)
        return number.graph.add_node(op, xs, source=step.source).outputs

    return body.replay(inputs, apply)
