"""The two forms of an adapter, and how each is computed without a value of its weight's size.

A float weight is adapted where it is stored, so that all its readers agree and merging is exact.
Those who run or differentiate a reader take it for `x @ w + (x @ a) @ b`, as an idiom. A quantised
weight cannot take a sum, so there the layer's result is updated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from samediff.core.dtypes import DataType, is_float, is_half
from samediff.core.types import ValueType
from samediff.graph.contract.arguments import t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.graph import Graph
from samediff.graph.idioms import Idiom, idiom_by_operands
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import If, build_if
from samediff.ops.control.loop import While, build_while
from samediff.ops.nn.convolution import Convolution
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import Cast
from samediff.ops.primitives.shapes import Identity, Permute
from samediff.ops.widening import ImplicitCast

Apply: TypeAlias = Callable[[SubgraphStep, list[Any]], Sequence[Any]]


@op_dataclass
class LowRankAdapter(CompositeOp):
    """weight + scale * (a @ b), with the product read in the weight's shape."""

    op_name = "low_rank_adapter"
    same_type_inputs = (1, 2)

    scale: float = t_arg(0, default=1.0)

    def decompose(self, weight: SDVariable, a: SDVariable, b: SDVariable) -> SDVariable:
        return _Sum(weight, a * self.scale, b).whole()


@op_dataclass
class LowRankUpdate(CompositeOp):
    """y + scale * (x @ a) @ b, where `y` is what a layer made of `x`.

    For a `convolution`, a @ b has the filters as rows, and each has the sizes of `kernel`.
    """

    op_name = "low_rank_update"
    same_type_inputs = (2, 3)

    scale: float = 1.0
    convolution: DynamicCustomOp | None = None
    kernel: tuple[int, ...] = ()

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return inputs[:1]

    def decompose(self, y: SDVariable, x: SDVariable, a: SDVariable, b: SDVariable) -> SDVariable:
        x, a = x.cast_to(a.dtype), a if self.scale == 1 else a * self.scale
        if isinstance(self.convolution, Convolution):
            return _added(y, _convolved(self.convolution, x, a, b, self.kernel))
        return _added(y, (x @ a) @ b)


@op_dataclass
class Distributed(CompositeOp):
    """What `body` gives, with each product distributed over the sum that an adapter stands for."""

    op_name = "distributed_adapters"
    same_type_inputs = ()

    body: Subgraph

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return self.body.infer(inputs)

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        graph = inputs[0].graph

        def apply(step: SubgraphStep, xs: list[SDVariable | _Sum]) -> Sequence[SDVariable | _Sum]:
            op, values = step.op, [x.weight if isinstance(x, _Sum) else x for x in xs]
            if isinstance(op, LowRankAdapter):
                weight, a, b = map(_whole, xs)
                return [_Sum(weight, a * op.scale, b)]
            if any(isinstance(x, _Sum) for x in xs):
                if (result := _over_sum(op, *xs)) is not None:
                    return [result]
                if (results := opened(graph, op, xs, values, apply, _whole)) is not None:
                    return results
            return graph.add_node(op, list(map(_whole, xs))).outputs

        return list(map(_whole, self.body.replay(inputs, apply)))


@idiom_by_operands
def reader_of_adapter(node: Node) -> Idiom | None:
    adapters = list(map(_adapter_behind, node.inputs)) if len(node.inputs) > 1 else []
    if not any(adapters):
        return None
    read = (adapter.inputs if adapter else [x] for x, adapter in zip(node.inputs, adapters))
    operands = list(dict.fromkeys(x for inputs in read for x in inputs))
    return Idiom(Distributed(Subgraph.between(operands, node.outputs)).outputs, operands)


def opened(
    graph: Graph,
    op: DynamicCustomOp,
    inputs: Sequence[Any],
    values: Sequence[SDVariable],
    apply: Apply,
    as_variable: Callable[[Any], SDVariable] = lambda x: x,
) -> Sequence[Any] | None:
    """The results of a branch, a loop or a composite, with each of its steps made by `apply`.

    `apply` may pass other things than variables. `values` have the types of such `inputs`.
    """

    def results(body: Subgraph, given: Sequence[Any]) -> list[SDVariable]:
        return list(map(as_variable, body.replay(given, apply)))

    if isinstance(op, If):
        return build_if(
            values[0],
            lambda: results(op.then_branch, inputs[1:]),
            lambda: results(op.else_branch, inputs[1:]),
        )
    if isinstance(op, While):
        state, invariants = inputs[1 : 1 + op.state_count], inputs[1 + op.state_count :]
        start = list(map(as_variable, state))
        return build_while(values[0], start, lambda *xs: results(op.body, [*xs, *invariants]))
    if isinstance(op, CompositeOp) and type(op).do_diff is CompositeOp.do_diff:
        return op.definition([x.type for x in values]).replay(inputs, apply)
    return None


class _Sum(NamedTuple):
    """weight + left @ right, which has not been computed."""

    weight: SDVariable
    left: SDVariable
    right: SDVariable

    def whole(self) -> SDVariable:
        change = (self.left @ self.right).reshape(self.weight.sizes)
        return (self.weight.cast_to(change.dtype) + change).cast_to(self.weight.dtype)


def _whole(x: SDVariable | _Sum) -> SDVariable:
    return x.whole() if isinstance(x, _Sum) else x


def _over_sum(op: DynamicCustomOp, *inputs: SDVariable | _Sum) -> SDVariable | _Sum | None:
    """The result of an op that is linear in an adapted weight, from the sum's thin parts."""
    match op, inputs:
        case Identity() | Cast(), [_Sum(w, left, right)] if _keeps_gradient(op):
            return _Sum(op(w), left, right)
        case Permute(axes=(1, 0)), [_Sum(w, left, right)]:
            return _Sum(op(w), right.T, left.T)
        case Contract(0, 1), [SDVariable() as x, _Sum(w, left, right)] if w.ndim == 2:
            return _added(op(x, w), op(op(x.cast_to(left.dtype), left), right))
        case Contract(0, 1), [_Sum(w, left, right), SDVariable() as x] if w.ndim == 2:
            return _added(op(w, x), op(left, op(right, x.cast_to(left.dtype))))
        case Gather(axis=0, batch_axes=0), [_Sum(w, left, right), SDVariable() as at]:
            return _added(op(w, at), Contract()(op(left, at), right)) if w.ndim == 2 else None
        case Convolution(groups=1) as conv, [SDVariable() as x, _Sum(w, left, right), *bias]:
            side, kernel = (-1, w.dims[:-2]) if conv.kernel_first else (0, w.dims[2:])
            if (left, right)[side].dims[side] == w.dims[side]:  # one factor has the filters
                change = _convolved(conv, x.cast_to(left.dtype), left, right, kernel)
                return _added(op(x, w, *map(_whole, bias)), change)
    return None


def _keeps_gradient(op: DynamicCustomOp) -> bool:
    return type(op) is Identity or (isinstance(op, Cast) and is_float(op.dtype))


def _convolved(
    op: Convolution, x: SDVariable, left: SDVariable, right: SDVariable, kernel: Sequence[Any]
) -> SDVariable:
    """With the filters left @ right: a convolution to a few channels, and a pointwise one."""
    rank, ones = left.dim(1), [1] * len(kernel)
    if op.kernel_first:
        down, up = left.reshape([*kernel, -1, rank]), right.reshape([*ones, rank, -1])
    else:
        down, up = right.reshape([rank, -1, *kernel]), left.reshape([-1, rank, *ones])
    pointwise = Convolution(channels_last=op.channels_last, kernel_first=op.kernel_first)
    return pointwise(op(x, down), up)


def _added(y: SDVariable, change: SDVariable) -> SDVariable:
    return _as_type(y.cast_to(change.dtype) + change, y.dtype)


def _as_type(x: SDVariable, dtype: DataType) -> SDVariable:
    return ImplicitCast(dtype)(x) if is_half(dtype) else x.cast_to(dtype)


def _adapter_behind(x: SDVariable) -> Node | None:
    """The adapter that gives `x`, perhaps through a transpose or a cast."""
    while (node := x.producer) is not None and len(node.inputs) == 1:
        x = node.inputs[0]
    return node if node is not None and isinstance(node.op, LowRankAdapter) else None
