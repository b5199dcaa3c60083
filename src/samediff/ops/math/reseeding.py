"""Noise of its own for each use of a composite that has unseeded random ops inside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samediff.core.types import ValueType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.reverse import Gradient
from samediff.graph.seeds import reseeded
from samediff.graph.subgraph import SubgraphStep
from samediff.graph.variable import Node, SDVariable


@op_dataclass
class Reseeded(CompositeOp):
    """The composite `op`, with `seed` mixed into those of the unseeded random ops inside it."""

    op_name = "reseeded"
    same_type_inputs = ()
    is_pure = False

    op: DynamicCustomOp = i_arg(0)
    seed: int = i_arg(1)

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return self.op.infer(*inputs)

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        if not isinstance(self.op, CompositeOp):
            self.refuse(f"it needs a composite, not {self.op!r}.")

        def apply(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
            # A gradient repeats the op itself, whole, for a `do_diff` that reads its results.
            is_own = _forward(step.op) == _forward(self.op)
            op = self.replace(op=step.op) if is_own else reseeded(step.op, self.seed)
            return inputs[0].graph.add_node(op, xs).outputs

        return self.op.definition([x.type for x in inputs]).replay(inputs, apply)

    def do_diff(self, node: Node, *grads: Any, **_: Any) -> Gradients:
        return self.pull_back(node, grads, [x.is_differentiable for x in node.inputs])

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        # Taking `op` apart first would lose a `do_diff` of its own.
        backward = Gradient(self.op, tuple(g is not None for g in grads), tuple(wanted))
        cotangents = (grad for grad in grads if grad is not None)
        results = iter(self.replace(op=backward).outputs(*node.inputs, *cotangents))
        return [next(results) if is_wanted else None for is_wanted in wanted]


def _forward(op: DynamicCustomOp) -> DynamicCustomOp:
    return _forward(op.op) if isinstance(op, Gradient) else op
