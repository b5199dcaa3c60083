"""The loop, and its gradient: a second loop that runs back along a tape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from samediff.core.dtypes import Array
from samediff.core.errors import GraphError
from samediff.core.sizes import as_symbol, next_serial
from samediff.core.types import OptionalType, TensorType, ValueType, either, forget_symbols_after
from samediff.graph.composite import CompositeOp
from samediff.graph.graph import Graph
from samediff.graph.op import DynamicCustomOp, Gradients
from samediff.graph.reverse import add_gradients, backpropagate, or_zeros, varying_with
from samediff.graph.subgraph import Step, Subgraph, Trace, trace
from samediff.graph.variable import Node, SDVariable
from samediff.ops.arithmetic import Add
from samediff.ops.branching import ControlFlow
from samediff.ops.contraction import MatMul
from samediff.ops.lists import Pop, Push, empty_list_for
from samediff.ops.loop_draws import draws, first_number, inline_with_number
from samediff.ops.shapes import Identity, Reshape, shape_of, zeros_like


@dataclass(frozen=True)
class While(ControlFlow):
    """Takes (condition, *state, *invariants), and gives the state once the condition is false.

    `body` maps (*state, *invariants) to (condition, *state).
    """

    op_name = "while"

    body: Subgraph

    @property
    def state_count(self) -> int:
        return len(self.body.outputs) - 1

    def infer(self, condition: ValueType, *inputs: ValueType) -> Sequence[ValueType]:
        self.require_condition(condition)
        invariants = inputs[self.state_count :]

        def step(state: Sequence[ValueType]) -> Sequence[ValueType]:
            again, *results = self.body.infer([*state, *invariants])
            self.require_condition(again)
            return results

        return settled_types(inputs[: self.state_count], step)

    def reference(self, condition: Array, *inputs: Any) -> Sequence[Any]:
        state, invariants = list(inputs[: self.state_count]), inputs[self.state_count :]
        while self.holds(condition):
            condition, *state = self.body.evaluate([*state, *invariants])
        return state

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        """Each step back computes its forward step again, from what `TapedWhile` kept of it."""
        (condition, *inputs), count = node.inputs, self.state_count
        invariants = inputs[count:]
        active = self._active_inputs([x.type for x in (*node.outputs, *invariants)], wanted[1:])
        carried = [i for i in active if i < count]
        results = TapedWhile(self).outputs(condition, *inputs)
        ends, (steps, *tapes) = results[:count], results[count:]

        def backward(steps: SDVariable, *values: SDVariable) -> list[SDVariable]:
            rests, kept = zip(*(Pop().outputs(tape) for tape in values[: len(tapes)]))
            cotangents, sums = (
                values[len(tapes) :][: len(carried)],
                values[len(tapes) + len(carried) :],
            )
            xs, products = [*kept[:count], *map(Identity(), invariants)], iter(kept[count:])
            results = self.inline_step(xs, lambda product: Recall()(product, next(products)))[1:]
            seeds = [(results[i], _shaped_like(g, results[i])) for i, g in zip(carried, cotangents)]
            wrt = [xs[i] for i in active]
            found = backpropagate(seeds, wrt, given=[*xs, *kept])
            passed = map(or_zeros, found[: len(carried)], wrt)
            added = map(add_gradients, sums, found[len(carried) :])
            return [steps > 1, steps - 1, *rests, *passed, *added]

        start = [
            or_zeros(grads[i], ends[i]) if i < count else zeros_like(inputs[i]) for i in active
        ]
        totals = build_while(steps > 0, [steps, *tapes, *start], backward)[1 + len(tapes) :]
        found = {i: _shaped_like(total, inputs[i]) for i, total in zip(active, totals)}
        return [None, *map(found.get, range(len(inputs)))]

    def inline_step(
        self, inputs: Sequence[SDVariable], on_product: Callable[[SDVariable], SDVariable]
    ) -> list[SDVariable]:
        """Add one step to the graph. Each matrix product in it passes through `on_product`."""
        are_products = iter(_products_in(self.body))

        def apply(step: Step, xs: list[SDVariable]) -> Sequence[SDVariable]:
            ys = inputs[0].graph.add_node(step.op, xs, source=step.source).outputs
            return [on_product(ys[0])] if next(are_products) else ys

        return self.body.replay(inputs, apply)

    def _active_inputs(self, kinds: Sequence[ValueType], wanted: Sequence[bool]) -> list[int]:
        """The inputs of the body that vary, in some step, with a wanted input of the loop."""
        graph = Graph.scratch()
        xs = [graph.add_input(kind) for kind in kinds]
        results = self.body.inline(graph, xs)[1:]
        active = {x for x, is_wanted in zip(xs, wanted) if is_wanted}
        while True:
            varying = varying_with(active, graph.nodes)
            reached = {x for x, y in zip(xs, results) if y in varying}
            if reached <= active:
                return [i for i, x in enumerate(xs) if x in active]
            active |= reached


@dataclass(frozen=True)
class TapedWhile(CompositeOp):
    """A `loop` that also gives its number of steps, and then the tapes that its gradient needs.

    They hold each step's state, and its matrix products, which are dear to compute again.
    """

    op_name = "taped_while"
    same_type_inputs = ()

    loop: DynamicCustomOp

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, condition: SDVariable, *inputs: SDVariable) -> list[SDVariable]:
        graph, loop = condition.graph, cast(While, self.loop)
        count = loop.state_count

        def step(*state: SDVariable) -> list[SDVariable]:
            """What the body gives, and then what is to be taped."""
            kept = list(state)

            def keep(product: SDVariable) -> SDVariable:
                kept.append(product)
                return product

            return [*loop.inline_step([*state, *inputs[count:]], keep), *kept]

        def body(*values: SDVariable) -> list[SDVariable]:
            steps, *tapes = values[count:]
            results = step(*values[:count])
            return [*results[: count + 1], steps + 1, *map(Push(), tapes, results[count + 1 :])]

        taped = trace(graph, loop.infer(*(x.type for x in (condition, *inputs))), step).results[
            count + 1 :
        ]
        empty = [empty_list_for(graph, x.type) for x in taped]
        return build_while(condition, [*inputs[:count], graph.literal(0), *empty], body)


class Recall(CompositeOp):
    """A value that was kept earlier, with the gradient of the equal one that is `computed` now."""

    op_name = "recall"

    def decompose(self, computed: SDVariable, kept: SDVariable) -> SDVariable:
        return _shaped_like(kept, computed)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad]


def _products_in(body: Subgraph) -> list[bool]:
    """Which steps give a matrix product.

    Where one is only added to the sequence's next item, the sum stands for it, and then the
    backward pass needs no sequence. Any other addend might broadcast it to a far larger sum.
    """
    makers = [at for at, step in enumerate(body.steps) for _ in range(step.output_count)]
    readers = Counter([*body.outputs, *(number for step in body.steps for number in step.inputs)])

    def made_by(kind: type, number: int) -> Step | None:
        step = body.steps[makers[number - body.input_count]] if number >= body.input_count else None
        return step if step and isinstance(step.op, kind) else None

    found = [isinstance(step.op, MatMul) for step in body.steps]
    for at, step in enumerate(body.steps):
        if isinstance(step.op, Add) and (view := made_by(Reshape, step.inputs[0])):
            term = step.inputs[1]
            if made_by(Pop, view.inputs[0]) and made_by(MatMul, term) and readers[term] == 1:
                found[makers[term - body.input_count]], found[at] = False, True
    return found


def _shaped_like(grad: SDVariable, x: SDVariable) -> SDVariable:
    """Tells inference that a gradient has its variable's shape, which a loop may have hidden."""
    if not isinstance(x.type, TensorType) or grad.shape == x.shape:
        return grad
    return grad.reshape(shape_of(x))


def settled_types(
    initial: Sequence[ValueType], step: Callable[[Sequence[ValueType]], Sequence[ValueType]]
) -> list[ValueType]:
    """The narrowest types that hold for a loop's state before, and after any number of steps."""
    start = next_serial()
    state = [kind.without_elements() if isinstance(kind, TensorType) else kind for kind in initial]
    while True:
        results = step(state)
        if len(results) != len(state):
            raise GraphError(
                f"the loop carries {len(state)} values, but its body gives {len(results)}."
            )
        joined = [either(a, forget_symbols_after(start, b)) for a, b in zip(state, results)]
        if all(_outline(a, start) == _outline(b, start) for a, b in zip(state, joined)):
            return state
        state = joined


def _outline(kind: ValueType, start: int) -> object:
    """`kind` without the identity of its open sizes, which are new at every step of inference."""
    if isinstance(kind, OptionalType) and kind.element is not None:
        return OptionalType, _outline(kind.element, start)
    if not isinstance(kind, TensorType):
        return kind
    return kind.shape and tuple(
        None if (symbol := as_symbol(size)) and symbol.serial > start else size
        for size in kind.shape
    )


def build_while(
    condition: SDVariable,
    state: Sequence[SDVariable],
    body: Callable[..., Sequence[SDVariable]],
    name: str | None = None,
) -> list[SDVariable]:
    """Add a `While`. `body(*state)` builds (condition, *state), and may read outer variables.

    If shapes change from step to step, `body` is called again with those sizes left open.
    """
    traces = []

    def step(kinds: Sequence[ValueType]) -> list[ValueType]:
        traces.append(trace(condition.graph, kinds, body))
        return [y.type for y in traces[-1].results[1:]]

    kinds = settled_types([x.type for x in state], step)
    return _add_while(traces[-1].subgraph(), kinds, condition, state, traces[-1].captured, name)


def _add_while(
    body: Subgraph,
    kinds: Sequence[ValueType],
    condition: SDVariable,
    state: Sequence[SDVariable],
    captured: Sequence[SDVariable],
    name: str | None,
) -> list[SDVariable]:
    if not draws(body, [*kinds, *(x.type for x in captured)]):
        return While(body).outputs(condition, *state, *captured, name=name)

    def numbered(*values: SDVariable) -> list[SDVariable]:
        *own, number = values
        return [*inline_with_number(body, [*own, *captured], number), number + 1]

    return build_while(condition, [*state, first_number(condition.graph)], numbered, name)[:-1]


def build_tested_while(
    state: Sequence[SDVariable],
    test: Callable[..., Sequence[SDVariable]],
    step: Callable[..., Sequence[SDVariable]],
    name: str | None = None,
) -> list[SDVariable]:
    """`build_while` as users write it: `test` gives the condition, and `step` the next state."""
    graph, count = state[0].graph, len(state)
    traces: list[Trace] = []
    made: list[tuple[SDVariable, str]] = []

    def traced(kinds: Sequence[ValueType]) -> list[ValueType]:
        for x, _ in made:  # `step` may be about to make them again, under the same names
            x.rename(graph.unused_name("replaced"))
        before = graph.variable_count
        traces.append(trace(graph, kinds, step))
        made.extend((x, x.name) for x in graph.variables_after(before))
        return [y.type for y in traces[-1].results]

    kinds = settled_types([x.type for x in state], traced)
    body, condition = traces[-1], trace(graph, kinds, test)
    captured = list(dict.fromkeys([*body.captured, *condition.captured]))
    for x, own_name in reversed(made):
        if x.name != own_name and x not in captured:
            graph.remove(variables=[x])
        elif own_name not in graph:
            x.rename(own_name)
    goes_on = condition.subgraph(captured)

    def joined(apply: Callable[..., list[int]], *inputs: int) -> list[int]:
        results = apply(body.subgraph(captured), inputs)
        return [*apply(goes_on, [*results, *inputs[count:]]), *results]

    (first,) = goes_on.inline(graph, [*state, *captured])
    whole = Subgraph.build(count + len(captured), joined)
    return _add_while(whole, kinds, first, state, captured, name)
