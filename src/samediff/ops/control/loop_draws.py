"""Fresh random values on each step of a loop.

Random ops hash the run's number, which is the same on every step. So a loop that draws carries a
number of its own in that one's place. Being state, it is taped, and gradients see the same draws.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from samediff.core.dtypes import INT64, UINT64
from samediff.core.errors import SameDiffError
from samediff.core.types import ValueType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.graph import Graph
from samediff.graph.inference import infer_types
from samediff.graph.reverse import Gradient
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import If, build_if
from samediff.ops.math.randomness import hashed, run_number
from samediff.ops.primitives.sources import RunNumber


@op_dataclass
class Numbered(CompositeOp):
    """The composite `op`, which draws from a last, added input in the place of the run's number."""

    op_name = "numbered"
    same_type_inputs = ()

    op: DynamicCustomOp = i_arg(0)

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return self.op.infer(*inputs[:-1])

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        *xs, number = inputs
        if not isinstance(self.op, CompositeOp):
            self.refuse(f"it needs a composite, not {self.op!r}.")
        return inline_with_number(self.op.definition([x.type for x in xs]), xs, number)

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        # Taking `op` apart first would lose a `do_diff` of its own.
        *xs, number = node.inputs
        backward = Gradient(self.op, tuple(g is not None for g in grads), tuple(wanted[:-1]))
        cotangents = (grad for grad in grads if grad is not None)
        results = iter(Numbered(backward).outputs(*xs, *cotangents, number))
        return [next(results) if is_wanted else None for is_wanted in (*wanted[:-1], False)]


def draws(body: Subgraph, inputs: Sequence[ValueType]) -> bool:
    """Whether `body` may read the run's number. A loop inside it reads that before it starts."""
    found = []

    def apply(step: SubgraphStep, kinds: list[ValueType]) -> Sequence[ValueType]:
        found.append(may_draw(step.op, kinds))
        return infer_types(step.op, kinds)

    try:
        body.replay(inputs, apply)
    except SameDiffError:
        return False  # a branch that these inputs never take
    return any(found)


def may_draw(op: DynamicCustomOp, inputs: Sequence[ValueType]) -> bool:
    if isinstance(op, If):
        return any(draws(branch, inputs[1:]) for branch in op.subgraphs.values())
    if isinstance(op, Gradient):
        return may_draw(op.op, inputs[: len(op.wanted)])
    if isinstance(op, CompositeOp) and not isinstance(op, Numbered):
        return not op.is_pure or _definition_draws(op, tuple(inputs))
    return isinstance(op, RunNumber)


@functools.lru_cache(maxsize=8192)
def _definition_draws(op: CompositeOp, inputs: tuple[ValueType, ...]) -> bool:
    found = op.likely_definition(inputs)
    return found is not None and draws(*found)


def first_number(graph: Graph) -> SDVariable:
    """Where a loop starts counting: far from where it does in another run, or outer step."""
    return hashed(run_number(graph).cast_to(UINT64)).cast_to(INT64)


def inline_with_number(
    body: Subgraph, inputs: Sequence[SDVariable], number: SDVariable
) -> list[SDVariable]:
    """Add the steps of `body` to the graph, with `number` in the place of the run's."""

    def apply(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
        op = step.op
        if not may_draw(op, [x.type for x in xs]):
            return number.graph.add_node(op, xs, source=step.source).outputs
        if isinstance(op, If):
            then_body, else_body = (
                functools.partial(inline_with_number, branch, xs[1:], number)
                for branch in (op.then_branch, op.else_branch)
            )
            return build_if(xs[0], then_body, else_body)
        return [number] if isinstance(op, RunNumber) else Numbered(op).outputs(*xs, number)

    return body.replay(inputs, apply)
