"""Finds the op that made a loss or a gradient NaN or infinite, by running the step in NumPy."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samediff.core.dtypes import is_float
from samediff.core.errors import SameDiffError
from samediff.core.lists import TensorList
from samediff.graph.graph import Graph, describe, nodes_needed_for, sources_of
from samediff.graph.reverse import backpropagate, varying_with
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.ops.primitives.shapes import Identity, full_like
from samediff.training.step.tracing import trace, value_of
from samediff.transforms.copying import copy_into


class NotFiniteError(SameDiffError, ArithmeticError):
    """A training step met NaN or infinity, and so changed nothing."""


class Health(enum.IntEnum):
    FINITE = 0
    INFINITE = 1
    NAN = 2

    def __str__(self) -> str:
        return ("finite values", "infinity", "NaN")[self]


def first_fault(losses: Sequence[SDVariable], feeds: Mapping[str, Any], run_number: int) -> str:
    """A sentence that names the op at fault. `feeds` are checked values, by name."""
    graph = Graph.scratch()
    copies = copy_into(graph, losses)
    losses = [copies[loss] for loss in losses]
    health = _survey(losses, feeds, run_number)
    for loss in losses:
        if health[loss]:
            return f"the loss is not finite: {_forward_fault(loss, health)}."
    return _backward_fault(losses, feeds, run_number)


def _forward_fault(bad: SDVariable, health: Mapping[SDVariable, Health]) -> str:
    # An infinite constant, such as an attention mask's, is meant: the op that mishandles it is not.
    suspects: set[SDVariable] = set()
    for x in health:
        inputs = x.producer.inputs if x.producer else ()
        if health[x] is Health.INFINITE and not any(y in suspects for y in inputs):
            is_fixed = x.variable_type is VariableType.CONSTANT or (x.producer and not inputs)
            if is_fixed or any(health[y] for y in inputs):
                continue
        if health[x]:
            suspects.add(x)
    while bad.producer is not None:
        inputs = bad.producer.inputs
        causes = [x for x in inputs if x in suspects or (bad not in suspects and health[x])]
        if not causes:
            return f"{_named(bad.producer)} is the first op that gave {health[bad]!s}"
        bad = max(causes, key=health.__getitem__)
    kind = "feed" if bad.weight is None else "stored value"
    return f"the {kind} {bad.name!r} holds {health[bad]!s}"


def _backward_fault(losses: Sequence[SDVariable], feeds: Mapping[str, Any], number: int) -> str:
    weights = [x for x in sources_of(losses) if x.variable_type is VariableType.VARIABLE]
    nodes = nodes_needed_for(losses)
    active = varying_with(weights, nodes)
    # Each use of a value gets a variable of its own, and so a gradient of its own.
    graph = Graph.scratch()
    copies = copy_into(graph, sources_of(losses))
    uses: dict[SDVariable, Node] = {}
    for node in nodes:
        inputs = [Identity()(copies[x]) if x in active else copies[x] for x in node.inputs]
        uses |= {use: node for use, x in zip(inputs, node.inputs) if x in active}
        copies.update(zip(node.outputs, graph.add_node(node.op, inputs).outputs))
    seeds = [(copies[loss], full_like(copies[loss], 1)) for loss in losses]
    found = zip(uses.values(), backpropagate(seeds, list(uses)))
    gradients = [(node, gradient) for node, gradient in found if gradient is not None]
    health = _survey([gradient for _, gradient in gradients], feeds, number)
    # A fault that a later `where` or `relu` discards is harmless, so work up from the weights.
    faults = {node: health[gradient] for node, gradient in gradients if health[gradient]}
    pending = [node for w in weights for node in w.consumers if node in faults]
    culprit = None
    while pending:
        culprit = max(pending, key=lambda node: node.position)
        pending = [node for y in culprit.outputs for node in y.consumers if node in faults]
    if culprit is None:
        return "the loss or a gradient overflowed in a sum, although each op's part is finite."
    return (
        f"a gradient is not finite: {_named(culprit)} is the first op whose gradient gave "
        f"{faults[culprit]!s}."
    )


def _survey(
    outputs: Sequence[SDVariable], feeds: Mapping[str, Any], run_number: int
) -> dict[SDVariable, Health]:
    """The health of all that `outputs` need, producers first."""
    health = {x: _health(value_of(x, feeds)) for x in sources_of(outputs)}
    trace(outputs, feeds, run_number, lambda n, ys: health.update(zip(n.outputs, map(_health, ys))))
    return health


def _health(value: Any) -> Health:
    if isinstance(value, TensorList):
        return max(map(_health, value), default=Health.FINITE)
    if value is None or not is_float(value.dtype) or np.isfinite(value).all():
        return Health.FINITE
    return Health.NAN if np.isnan(value).any() else Health.INFINITE


def _named(node: Node) -> str:
    return describe(node.op, node.name, node.inputs)
