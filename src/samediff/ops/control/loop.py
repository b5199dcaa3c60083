"""The loop, and its gradient: a second loop that runs back along a tape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from samediff.core.dtypes import Array
from samediff.core.errors import GraphError
from samediff.core.sizes import as_symbol, next_serial
from samediff.core.types import (
    OptionalType,
    TensorType,
    ValueType,
    either,
    forget_symbols_after,
)
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.graph import Graph
from samediff.graph.relaxation import Shadowed, flattened, inline_with_shadows, paired, shadow_type
from samediff.graph.reverse import add_gradients, backpropagate, or_zeros, varying_with
from samediff.graph.subgraph import Subgraph, SubgraphStep, Trace, trace
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import ControlFlow
from samediff.ops.control.lists import Pop, Push, empty_list_for
from samediff.ops.control.loop_draws import draws, first_number, inline_with_number
from samediff.ops.control.tape import (
    Recall,
    products_in,
    row_of,
    scattered_rows,
    shaped_like,
    spared_state,
    with_recalls_settled,
)
from samediff.ops.primitives.shapes import zeros_like


class _StepBack(NamedTuple):
    """One step of a loop's gradient, and for which of the loop's inputs it gives what.

    `trace` takes the step's inputs, its products, and the `whole` gradients after it: for an
    invariant, the sum so far. It gives those before it, then each `Row`'s index and gradient.
    """

    trace: Trace
    whole: list[int]
    row_axes: dict[int, int]


@op_dataclass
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

    def with_shadows(self, *inputs: Shadowed) -> list[Shadowed]:
        (condition, _), count = inputs[0], self.state_count
        start, invariants = inputs[1 : 1 + count], inputs[1 + count :]
        graph, coded = condition.graph, [x.shadow is not None for x in start]

        def step(*state: SDVariable) -> list[SDVariable]:
            xs = [*paired(state, coded), *invariants]
            (again, _), *results = inline_with_shadows(graph, self.body, xs)
            coded[:] = [has or y.shadow is not None for has, y in zip(coded, results)]
            return [again, *flattened(results, coded)]

        ends = self.infer(*(x.value.type for x in inputs))
        before = None
        while coded != before:  # a shadow may take several steps to reach a part of the state
            before = list(coded)
            trace(graph, [*ends, *map(shadow_type, itertools.compress(ends, coded))], step)
        return paired(build_while(condition, flattened(start, coded), step), coded)

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        """Each step back computes its forward step again, from what `TapedWhile` kept of it."""
        (condition, *inputs), count = node.inputs, self.state_count
        kinds = [x.type for x in (*node.outputs, *inputs[count:])]
        active = self._active_inputs(kinds, wanted[1:])
        step_back, whole, rows = self._step_back(node.graph, kinds, active)
        taped = TapedWhile(self, *spared_state(step_back, inputs[:count], node.outputs))
        results = taped.outputs(condition, *inputs)
        ends, (steps, *tapes) = results[:count], results[count:]
        body, first_list = with_recalls_settled(step_back.subgraph()), len(tapes) + len(whole)

        def backward(steps: SDVariable, *values: SDVariable) -> list[SDVariable]:
            popped = [Pop().outputs(tape) for tape in values[: len(tapes)]]
            kept = (last for _, last in popped)
            xs = [*taped.restored(kept, inputs[:count], ends), *inputs[count:], *kept]
            xs += [*values[len(tapes) : first_list], *step_back.captured]
            ys = body.inline(node.graph, xs)
            lists = map(Push(), values[first_list:], ys[len(whole) :])
            return [steps > 1, steps - 1, *(rest for rest, _ in popped), *ys[: len(whole)], *lists]

        start = [or_zeros(grads[i], ends[i]) if i < count else zeros_like(inputs[i]) for i in whole]
        start += [empty_list_for(node.graph, y.type) for y in step_back.results[len(whole) :]]
        totals = iter(build_while(steps > 0, [steps, *tapes, *start], backward)[1 + len(tapes) :])
        found = {i: shaped_like(next(totals), inputs[i]) for i in whole}
        for i, axis in rows.items():
            found[i] = scattered_rows(inputs[i], axis, next(totals), next(totals))
        return [None, *map(found.get, range(len(inputs)))]

    def _step_back(self, graph: Graph, kinds: Sequence[ValueType], active: list[int]) -> _StepBack:
        count = self.state_count
        whole: dict[int, SDVariable] = {}
        rows: dict[int, int] = {}

        def step_back(*values: SDVariable) -> list[SDVariable]:
            xs, kept = values[: len(kinds)], iter(values[len(kinds) :])
            ys = self.inline_step(xs, lambda product: Recall()(product, next(kept)))[1:]
            after = dict(zip(active, kept))
            seeds = [(ys[i], shaped_like(after[i], ys[i])) for i in active if i < count]
            before, parts = [], []
            for i, grad in zip(active, backpropagate(seeds, [xs[i] for i in active], values)):
                if i < count:
                    whole[i] = after[i]
                    before.append(or_zeros(grad, xs[i]))
                elif row := row_of(grad, xs[:count]):
                    rows[i] = row.axis
                    parts += [row.at, row.grad]
                elif grad is not None:
                    whole[i] = after[i]
                    before.append(add_gradients(after[i], grad))
            return before + parts

        products = trace(graph, kinds, lambda *xs: self.step_and_products(xs)[1]).results
        # A cotangent has the shape of a step's result, which need not be that of its input.
        grads = [(_without_shape if i < count else _without_elements)(kinds[i]) for i in active]
        given = [*kinds, *(x.type for x in products)]
        traced = trace(graph, given + grads, step_back)
        parameters = [*traced.parameters[: len(given)], *whole.values()]
        return _StepBack(traced._replace(parameters=parameters), list(whole), rows)

    def step_and_products(
        self, inputs: Sequence[SDVariable]
    ) -> tuple[list[SDVariable], list[SDVariable]]:
        """Add one step to the graph. Gives what the body does, and the matrix products in it."""
        products = []

        def keep(product: SDVariable) -> SDVariable:
            products.append(product)
            return product

        return self.inline_step(inputs, keep), products

    def inline_step(
        self, inputs: Sequence[SDVariable], on_product: Callable[[SDVariable], SDVariable]
    ) -> list[SDVariable]:
        """Add one step to the graph. Each matrix product in it passes through `on_product`."""
        are_products = iter(products_in(self.body))

        def apply(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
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


@op_dataclass
class TapedWhile(CompositeOp):
    """A `loop` that also gives its number of steps, and then the tapes that its gradient needs.

    They hold each step's state, and its matrix products, which are dear to compute again. The state
    at the positions `untaped` is left out, and a list at `last_only` leaves just its last element.
    """

    op_name = "taped_while"
    same_type_inputs = ()

    loop: DynamicCustomOp
    untaped: tuple[int, ...] = ()
    last_only: tuple[int, ...] = ()

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, condition: SDVariable, *inputs: SDVariable) -> list[SDVariable]:
        graph, loop = condition.graph, cast(While, self.loop)
        count = loop.state_count

        def step(*state: SDVariable) -> list[SDVariable]:
            """What the body gives, and then what is to be taped."""
            results, products = loop.step_and_products([*state, *inputs[count:]])
            kept = [
                Pop().outputs(x)[1] if i in self.last_only else x
                for i, x in enumerate(state)
                if i not in self.untaped
            ]
            return [*results, *kept, *products]

        def body(*values: SDVariable) -> list[SDVariable]:
            steps, *tapes = values[count:]
            results = step(*values[:count])
            return [*results[: count + 1], steps + 1, *map(Push(), tapes, results[count + 1 :])]

        kinds = loop.infer(*(x.type for x in (condition, *inputs)))
        taped = trace(graph, kinds, step).results[count + 1 :]
        empty = [empty_list_for(graph, x.type) for x in taped]
        return build_while(condition, [*inputs[:count], graph.literal(0), *empty], body)

    def restored(
        self, kept: Iterator[SDVariable], starts: Sequence[SDVariable], ends: Sequence[SDVariable]
    ) -> list[SDVariable]:
        """A step's state, as far as the step back can tell, from the first values `kept` of it."""
        state = []
        for i, (start, end) in enumerate(zip(starts, ends)):
            if i in self.untaped:
                # A list that the loop pops may have run out by its end.
                state.append(start if start.type == end.type else end)
            elif i in self.last_only:
                state.append(Push()(zeros_like(end), next(kept)))
            else:
                state.append(next(kept))
        return state


def _without_shape(kind: ValueType) -> ValueType:
    return TensorType(kind.dtype, None) if isinstance(kind, TensorType) else kind


def _without_elements(kind: ValueType) -> ValueType:
    return kind.without_elements() if isinstance(kind, TensorType) else kind


def settled_types(
    initial: Sequence[ValueType], step: Callable[[Sequence[ValueType]], Sequence[ValueType]]
) -> list[ValueType]:
    """The narrowest types that hold for a loop's state before, and after any number of steps."""
    start = next_serial()
    state = list(map(_without_elements, initial))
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
    """`kind` without the identity of its dynamic dimensions, which inference makes anew."""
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
