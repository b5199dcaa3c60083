"""The derivatives that a user adds to a graph, and how they keep up with its edits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from samediff.core.errors import ShapeError
from samediff.core.types import TensorType
from samediff.graph import editing
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.tape import shaped_like
from samediff.ops.primitives.shapes import Identity
from samediff.transforms import derivatives
from samediff.transforms.gradients import gradients

Kind = Literal["grad", "jvp", "jacobian", "hessian"]


class Derivative(NamedTuple):
    """What was asked for. It has a result for each of `wrt`, but a "jvp" for each of `outputs`."""

    kind: Kind
    outputs: Sequence[SDVariable]
    wrt: Sequence[SDVariable]
    # The tangents of `wrt`, or the cotangents of the last so many `outputs`.
    seeds: Sequence[SDVariable] = ()
    # What has examples along its first axis, if the derivative is one for each example.
    batched: Sequence[SDVariable] = ()

    @property
    def subjects(self) -> Sequence[SDVariable]:
        return self.outputs if self.kind == "jvp" else self.wrt

    def results(self) -> list[SDVariable]:
        kind, outputs, wrt, seeds, batched = self
        if kind == "jvp":
            return derivatives.pushed_forward(outputs, wrt, list(map(_fitted, seeds, wrt)))
        if kind == "jacobian":
            return [derivatives.jacobian(outputs[0], wrt[0], bool(batched))]
        if kind == "hessian":
            return [derivatives.jacobian(gradients(outputs, wrt)[0], wrt[0], bool(batched))]
        if batched:
            return derivatives.example_gradients(outputs, wrt, batched)
        count = len(outputs) - len(seeds)
        seeded = outputs[count:]
        return gradients(outputs[:count], wrt, zip(seeded, map(_fitted, seeds, seeded)))

    def stand_ins(self) -> list[SDVariable]:
        """Values with the types of the results, which keep those through any edit."""

        def stand_in(x: SDVariable) -> SDVariable:
            if self.kind in ("jacobian", "hessian"):
                y = self.outputs[0] if self.kind == "jacobian" else x
                shape = derivatives.jacobian_shape(y, x, bool(self.batched))
            elif self.batched:
                shape = derivatives.example_gradient_shape(x, self.batched)
            else:
                return x
            return x.sum().broadcast_to(shape)

        return list(map(stand_in, self.subjects))


def _fitted(seed: SDVariable, x: SDVariable) -> SDVariable:
    """A tangent or a cotangent with the type of `x`. Of another shape, it would be broadcast."""
    if not isinstance(x.type, TensorType):
        return seed
    if seed.shape is not None and x.shape is not None:
        pairs = ((a, b) for a, b in zip(seed.shape, x.shape) if type(a) is type(b) is int)
        if seed.ndim != x.ndim or any(a != b for a, b in pairs):
            raise ShapeError(f"{x.name!r} is {x.type}, and needs the like, but found {seed.type}.")
    return shaped_like(seed if seed.dtype == x.dtype else seed.cast_to(x.dtype), x)


class NamedGradients(NamedTuple):
    """One such call. The user holds the outputs of `named`; `working` leads up to them."""

    derivative: Derivative
    named: Sequence[Node]
    working: Sequence[Node]


def add_named_gradients(graph: Graph, derivative: Derivative) -> NamedGradients:
    results, working = _derived(graph, derivative.results)
    names = (f"{x.name}-{derivative.kind}" for x in derivative.subjects)
    if derivative.kind == "jacobian":
        names = (f"{derivative.outputs[0].name}-{name}" for name in names)
    named = [
        graph.add_node(Identity(), [result], output_names=[graph.unused_name(name)])
        for name, result in zip(names, results)
    ]
    graph.gradient_nodes.update(named)
    return NamedGradients(derivative, named, working)


@contextmanager
def derived_anew(graph: Graph, calls: list[NamedGradients]) -> Iterator[None]:
    """Takes the gradients out for the length of an edit, then derives them from what it left."""

    def replaced(call: NamedGradients, build: Callable[[], list[SDVariable]]) -> NamedGradients:
        results, working = _derived(graph, build)
        editing.replace_inputs(graph, {n: (y,) for n, y in zip(call.named, results)})
        _remove_unread(graph, call.working)
        return call._replace(working=working)

    def taken_out(call: NamedGradients) -> NamedGradients:
        if call.derivative.kind != "grad" or call.derivative.batched:
            return replaced(call, call.derivative.stand_ins)
        for node, x in zip(call.named, call.derivative.wrt):
            editing.rewire(node, (x,))  # which has the type of its gradient
        _remove_unread(graph, call.working)
        return call._replace(working=())

    with editing.transaction(graph):
        waiting = list(map(taken_out, reversed(calls)))
        yield
        renewed = [replaced(call, call.derivative.results) for call in reversed(waiting)]
    calls[:] = renewed


def _remove_unread(graph: Graph, nodes: Sequence[Node]) -> None:
    held = {*graph.outputs, *graph.loss_variables}
    for node in reversed(nodes):
        if all(y in graph and not y.consumers and y not in held for y in node.outputs):
            graph.remove([node])


def _derived(
    graph: Graph, build: Callable[[], list[SDVariable]]
) -> tuple[list[SDVariable], list[Node]]:
    mark = graph.mark()
    with graph.undoing_on_error():
        results = build()
    needed = set(nodes_needed_for(results))
    graph.remove([node for node in graph.nodes_since(mark) if node not in needed])
    working = graph.nodes_since(mark)
    graph.gradient_nodes.update(working)
    return results, working
