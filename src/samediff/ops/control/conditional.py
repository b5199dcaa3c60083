"""The conditional."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import Array
from samediff.core.errors import DataTypeError, GraphError, IndexRangeError, ShapeError
from samediff.core.sizes import next_serial, product
from samediff.core.types import TensorType, ValueType, either, forget_symbols_after
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.relaxation import MakesShadows, Shadowed, flattened, inline_with_shadows, paired
from samediff.graph.reverse import backpropagate, or_zeros
from samediff.graph.subgraph import Subgraph, trace
from samediff.graph.variable import Node, SDVariable


class ControlFlow(DynamicCustomOp, MakesShadows):
    """An op that owns subgraphs. Its first input is a condition: one boolean."""

    same_type_inputs = ()

    @property
    def subgraphs(self) -> dict[str, Subgraph]:
        properties = self.properties_for_function()
        return {name: value for name, value in properties.items() if isinstance(value, Subgraph)}

    def map_subgraphs(self, function: Callable[[Subgraph], Subgraph]) -> Self:
        return self.replace(**{name: function(body) for name, body in self.subgraphs.items()})

    def require_condition(self, kind: ValueType) -> TensorType:
        if not isinstance(kind, TensorType):
            raise DataTypeError(f"the condition must be a boolean, not {kind}.")
        self.require_bool(kind.dtype)
        if kind.shape is not None and not may_be_equal(product(kind.shape), 1):
            raise ShapeError(
                f"the condition must be one boolean, not {shape_text(kind.shape)}. "
                "Reduce it with any or all, or choose by element with where."
            )
        return kind

    def holds(self, condition: Array) -> bool:
        self.require_condition(TensorType.of(condition))
        return bool(condition.item())

    def do_diff(self, node: Node, *grads: Any, **_: Any) -> Gradients:
        return self.pull_back(node, grads, [x.is_differentiable for x in node.inputs])


@op_dataclass
class If(ControlFlow):
    """Runs one of two subgraphs on the inputs after the condition."""

    op_name = "if"

    then_branch: Subgraph
    else_branch: Subgraph

    def validate(self) -> None:
        counts = len(self.then_branch.outputs), len(self.else_branch.outputs)
        if counts[0] != counts[1]:
            raise GraphError("the branches give {} and {} values. They must agree.".format(*counts))

    def branch(self, condition: bool) -> Subgraph:
        return self.then_branch if condition else self.else_branch

    def infer(self, condition: ValueType, *inputs: ValueType) -> Sequence[ValueType]:
        if (fixed := self.require_condition(condition).constant) is not None:
            return self.branch(bool(fixed.item())).infer(inputs)
        serial, possible, errors = next_serial(), [], []
        for branch in self.subgraphs.values():
            try:
                kinds = branch.infer(inputs)
                possible.append([forget_symbols_after(serial, kind) for kind in kinds])
            except (ShapeError, IndexRangeError) as error:
                errors.append(error)  # the condition may well be what keeps these sizes from it
        if not possible:
            raise errors[0]
        return list(map(either, possible[0], possible[-1]))

    def reference(self, condition: Array, *inputs: Any) -> Sequence[Any]:
        return self.branch(self.holds(condition)).evaluate(inputs)

    def with_shadows(self, *inputs: Shadowed) -> list[Shadowed]:
        (condition, _), *operands = inputs
        graph = condition.graph
        coded = [False] * len(self.then_branch.outputs)

        def branch(body: Subgraph) -> list[SDVariable]:
            results = inline_with_shadows(graph, body, operands)
            coded[:] = [has or y.shadow is not None for has, y in zip(coded, results)]
            return flattened(results, coded)

        bodies = [functools.partial(branch, body) for body in self.subgraphs.values()]
        for body in bodies:  # either may be the one that gives a result its shadow
            trace(graph, [], body)
        return paired(build_if(condition, bodies[0], bodies[1]), coded)

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        condition, *inputs = node.inputs
        cotangents = [grad for grad in grads if grad is not None]
        # A gradient may have come by sizes that suit only the branch that will be taken.
        kinds = [either(g.type, y.type) for y, g in zip(node.outputs, grads) if g is not None]

        def backward(branch: Subgraph) -> Subgraph:
            def body(*parameters: SDVariable) -> list[SDVariable]:
                xs = parameters[: len(inputs)]
                ys = branch.inline(node.graph, xs)
                seeded = [y for y, grad in zip(ys, grads) if grad is not None]
                wrt = [x for x, is_wanted in zip(xs, wanted[1:]) if is_wanted]
                found = backpropagate(zip(seeded, parameters[len(inputs) :]), wrt)
                return list(map(or_zeros, found, wrt))

            return trace(node.graph, [*(x.type for x in inputs), *kinds], body).subgraph()

        if (fixed := condition.tensor_type.constant) is not None:
            taken = self.branch(bool(fixed.item()))
            found = backward(taken).inline(node.graph, inputs + cotangents)
        else:
            found = self.map_subgraphs(backward).outputs(condition, *inputs, *cotangents)
        results = iter(found)
        return [next(results) if is_wanted else None for is_wanted in wanted]


def build_if(
    condition: SDVariable,
    then_body: Callable[[], Sequence[SDVariable]],
    else_body: Callable[[], Sequence[SDVariable]],
    name: str | None = None,
) -> list[SDVariable]:
    """Add an `If` whose branches are what two functions build. They may read outer variables."""
    branches = [trace(condition.graph, [], body) for body in (then_body, else_body)]
    captured = list(dict.fromkeys(x for branch in branches for x in branch.captured))
    op = If(*(branch.subgraph(captured) for branch in branches))
    return op.outputs(condition, *captured, name=name)
