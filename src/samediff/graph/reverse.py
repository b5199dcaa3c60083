"""Reverse-mode differentiation. Gradients are ordinary ops, so they can be differentiated again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from samediff.core.dtypes import FLOAT32, is_half, is_integer
from samediff.core.errors import GradientError, NotKnownYetError, SameDiffError
from samediff.core.types import ListType, TensorType, ValueType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp, deferred_gradients
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.registry import op_named
from samediff.graph.graph import describe, nodes_needed_for
from samediff.graph.idioms import Idiom, idiom_at, passed_over
from samediff.graph.relaxation import Relaxed, codes_from
from samediff.graph.variable import Node, SDVariable

# Variables, each with a part of its gradient.
_Shares: TypeAlias = Iterable[tuple[SDVariable, SDVariable | None]]


def backpropagate(
    seeds: Iterable[tuple[SDVariable, SDVariable]],
    wrt: Sequence[SDVariable],
    given: Iterable[SDVariable] = (),
) -> list[SDVariable | None]:
    """The gradient for each of `wrt` (None where it is zero), from (output, cotangent) pairs.

    The sweep goes no further back than the `given` variables.
    """
    totals: dict[SDVariable, SDVariable] = {}

    def accumulate(variable: SDVariable, grad: SDVariable) -> None:
        totals[variable] = add_gradients(totals[variable], grad) if variable in totals else grad

    seeds, given = list(seeds), set(given)
    nodes = nodes_needed_for((output for output, _ in seeds), given)
    if any(x.producer and x not in given for x in wrt):
        # A value in the middle of an idiom needs its parts, which the others must be spared.
        middle = passed_over(nodes)
        groups = [x for x in wrt if x in middle], [x for x in wrt if x not in middle]
        if all(groups):
            found = {x: g for xs in groups for x, g in zip(xs, backpropagate(seeds, xs, given))}
            return [found[x] for x in wrt]
    (active, codes), ends = activity(wrt, nodes), given.union(wrt)
    for output, cotangent in seeds:
        accumulate(output, cotangent.cast_to(FLOAT32) if output in codes else cotangent)
    for node in reversed(nodes):
        grads = [totals.get(y) for y in node.outputs]
        wanted = [x in active for x in node.inputs]
        if any(wanted) and any(grad is not None for grad in grads):
            if not codes.isdisjoint((*node.inputs, *node.outputs)):
                shares: _Shares = zip(node.inputs, _pull_back_codes(node, grads, wanted, codes))
            elif idiom := idiom_at(node, kept=ends):
                shares = _pull_back_whole(idiom, grads, active)
            else:
                shares = zip(node.inputs, _pull_back(node, grads, wanted))
            for x, grad in shares:
                if grad is not None and x in active:
                    accumulate(x, grad)
    for x in codes.intersection(wrt, totals):
        totals[x] = totals[x].cast_to(x.dtype) if x.is_differentiable else totals[x]
    return [totals.get(x) for x in wrt]


class Activity(NamedTuple):
    """The values that vary with some others, and those among them that are a quantiser's codes."""

    values: set[SDVariable]
    codes: set[SDVariable]


def activity(wrt: Iterable[SDVariable], nodes: Iterable[Node]) -> Activity:
    """`wrt`, and the outputs of `nodes` that depend on it through floats and codes alone."""
    active = set(wrt)
    codes = {x for x in active if is_integer(x.dtype)}
    for node in nodes:
        if any(x in active for x in node.inputs):
            codes.update(codes_from(node, codes))
            active.update(y for y in node.outputs if y.is_differentiable or y in codes)
    return Activity(active, codes)


def varying_with(wrt: Iterable[SDVariable], nodes: Iterable[Node]) -> set[SDVariable]:
    return activity(wrt, nodes).values


def add_gradients(total: SDVariable, grad: SDVariable | None) -> SDVariable:
    if grad is None:
        return total
    return op_named("add_lists" if isinstance(total.type, ListType) else "add")(total, grad)


def or_zeros(grad: SDVariable | None, like: SDVariable) -> SDVariable:
    return op_named("zeros_like")(like) if grad is None else grad


def _pull_back_codes(
    node: Node, grads: Gradients, wanted: Sequence[bool], codes: set[SDVariable]
) -> Gradients:
    op, stop = Relaxed.of(node, codes), op_named("stop_gradient")
    values = [stop(x) if x in codes else x for x in node.inputs]
    shadows = [x.cast_to(FLOAT32) for x in node.inputs if x in codes]
    floats = [is_wanted and not is_coded for is_wanted, is_coded in zip(wanted, op.coded)]
    relaxed = replace(node, op=op, inputs=(*values, *shadows))
    return op.for_inputs_of_op(deferred_gradients(relaxed, grads, floats + [True] * len(shadows)))


def _pull_back_whole(idiom: Idiom, grads: Gradients, active: set[SDVariable]) -> _Shares:
    operands = [op_named("identity")(x) if x in active else x for x in idiom.operands]
    wanted = {copy: x for copy, x in zip(operands, idiom.operands) if x in active}
    pairs = ((y, grad) for y, grad in zip(idiom.results(operands), grads) if grad is not None)
    seeds = [(y if y.dtype == grad.dtype else y.cast_to(grad.dtype), grad) for y, grad in pairs]
    return zip(wanted.values(), backpropagate(seeds, list(wanted), given=operands))


def _pull_back(node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
    try:
        with node.graph.undoing_on_error():
            mark = node.graph.mark()
            found = _verified(node, node.op.pull_back(node, grads, wanted), wanted)
            return [_unrounded(grad, mark) for grad in found]
    except NotKnownYetError:
        return deferred_gradients(node, grads, wanted)
    except SameDiffError as error:
        error.where = f"the gradient of {describe(node.op, node.name, node.inputs)}"
        raise


def _unrounded(grad: SDVariable | None, mark: int) -> SDVariable | None:
    """A rule that ends in a cast to a 16-bit float only gives the gradient its variable's type."""
    node = grad.producer if isinstance(grad, SDVariable) and is_half(grad.dtype) else None
    if node is None or node.position < mark or node.op.op_name != "cast":
        return grad
    return op_named("implicit_cast", dtype=node.outputs[0].dtype).outputs(*node.inputs)[0]


def _verified(node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
    """A gradient of another shape than its input's would broadcast, and be wrong in silence."""
    grads = [grads] if isinstance(grads, SDVariable) else grads
    if not isinstance(grads, list | tuple) or len(grads) > len(node.inputs):
        raise GradientError("`do_diff` must return a list, with a variable or None for each input.")
    for x, grad, is_wanted in zip(node.inputs, grads, wanted):
        if is_wanted and grad is not None and not _may_be_gradient(grad, x):
            found = grad.type if isinstance(grad, SDVariable) else type(grad).__name__
            raise GradientError(
                f"`do_diff` gives {found} for {x.name!r}, which needs a variable of {x.type}."
            )
    return grads


def _may_be_gradient(grad: object, x: SDVariable) -> bool:
    if not isinstance(grad, SDVariable) or grad.dtype != x.dtype:
        return False
    if grad.shape is None or x.shape is None:
        return True
    return len(grad.shape) == len(x.shape) and not any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(grad.shape, x.shape)
    )


@dataclass(frozen=True)
class Gradient(CompositeOp):
    """The backward pass of `op`, put off until ranks are known and composites are taken apart.

    It takes the op's inputs, then a cotangent for each `seeded` output, and gives a gradient for
    each `wanted` input. It repeats the forward pass, which lowering merges with the original.
    """

    op_name = "gradient"
    same_type_inputs = ()

    op: DynamicCustomOp = i_arg(0)
    seeded: tuple[bool, ...] = i_arg(1)
    wanted: tuple[bool, ...] = i_arg(2)

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return self.op.is_pure

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return [
            kind.without_elements() if isinstance(kind, TensorType) else kind
            for kind, is_wanted in zip(inputs, self.wanted)
            if is_wanted
        ]

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, *inputs: Any) -> list[SDVariable]:
        count = len(self.wanted)
        # An input may stand in two places, or be computed from another: each gets a copy to end at.
        identity = op_named("identity")
        xs = [identity(x) if is_wanted else x for x, is_wanted in zip(inputs, self.wanted)]
        wrt = [x for x, is_wanted in zip(xs, self.wanted) if is_wanted]
        cotangents = iter(inputs[count:])
        grads = [next(cotangents) if is_seeded else None for is_seeded in self.seeded]
        op = self.op
        if isinstance(op, CompositeOp) and type(op).do_diff is CompositeOp.do_diff:
            seeds = [(y, grad) for y, grad in zip(op.expand(xs), grads) if grad is not None]
            results = backpropagate(seeds, wrt, given=xs)
        else:
            node = xs[0].graph.add_node(op, xs)
            found = dict(
                zip(xs, _verified(node, op.pull_back(node, grads, self.wanted), self.wanted))
            )
            results = [_unrounded(found.get(x), node.position) for x in wrt]
        return list(map(or_zeros, results, wrt))
