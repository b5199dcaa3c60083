"""Which weights a loss's gradient reaches, and what stops it on the way to the others."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from samediff.core.errors import GradientError, SameDiffError, some_quoted
from samediff.core.types import ValueType
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.relaxation import Relaxed
from samediff.graph.reverse import activity
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import While
from samediff.ops.control.loop_draws import Numbered
from samediff.ops.math.reseeding import Reseeded
from samediff.transforms.walking import Body, bodies_of

Flags = tuple[bool, ...]


def reached_weights(
    losses: Sequence[SDVariable], weights: Sequence[SDVariable]
) -> list[SDVariable]:
    """The weights that get a gradient."""
    nodes = nodes_needed_for(losses)
    reached = _reached(losses, nodes, weights)
    return [x for x in weights if x in reached]


def describe_unreached(losses: Sequence[SDVariable], weights: Sequence[SDVariable]) -> str:
    """Weights that are known to get no gradient, grouped by the reason."""
    nodes = nodes_needed_for(losses)
    groups: dict[str, dict[str, Node | None]] = {}
    for x in weights:
        node = _obstacle(x, nodes)
        groups.setdefault("" if node is None else _title(node.op), {})[x.name] = node

    def describe(title: str, group: dict[str, Node | None]) -> str:
        stops = list(dict.fromkeys(node.name for node in group.values() if node))
        reason = f"stopped by {title} {some_quoted(stops)}" if stops else "not used by the loss"
        return f"{some_quoted(group)} ({reason})"

    return "; ".join(describe(*entry) for entry in groups.items())


def _title(op: DynamicCustomOp) -> str:
    """An op of a file format goes by the name that it has there."""
    return str(getattr(op, "name", op.op_name))


def _reached(
    outputs: Iterable[SDVariable], nodes: Sequence[Node], wrt: Collection[SDVariable]
) -> set[SDVariable]:
    reached, (active, codes) = set(outputs), activity(wrt, nodes)
    for node in reversed(nodes):
        seeded = tuple(y in reached for y in node.outputs)
        if any(seeded) and any(x in active for x in node.inputs):
            passed = _passes_node(node, seeded, codes)
            reached.update(x for x, passes in zip(node.inputs, passed) if passes)
    return reached


def _obstacle(weight: SDVariable, nodes: Sequence[Node]) -> Node | None:
    """The last node that computes with the weight's values and gives them no gradient.

    An earlier one is on a side path, such as a comparison that makes a mask.
    """
    affected, obstacle, fork = {weight}, None, None
    codes = activity([weight], nodes).codes
    for node in nodes:
        reads_only_sizes = all(getattr(y.type, "known", None) is not None for y in node.outputs)
        if affected.isdisjoint(node.inputs) or (reads_only_sizes and not _gives_floats(node)):
            continue
        seeded = tuple(y.is_differentiable or y in codes for y in node.outputs)
        passed = _passes_node(node, seeded, codes)
        if any(passes for x, passes in zip(node.inputs, passed) if x in affected):
            affected.update(y for y, is_seeded in zip(node.outputs, seeded) if is_seeded)
            fork = node if len(node.outputs) > 1 else fork  # the loss may read only its indices
        else:
            obstacle = node
    return obstacle or fork


def _gives_floats(node: Node) -> bool:
    return any(y.is_differentiable for y in node.outputs)


def _passes_node(node: Node, seeded: Flags, codes: set[SDVariable]) -> Sequence[bool]:
    kinds = tuple(x.type for x in node.inputs)
    if codes.isdisjoint((*node.inputs, *node.outputs)):
        return _passes(node.op, kinds, seeded)
    op = Relaxed.of(node, codes)
    return op.for_inputs_of_op(_passes(op, op.input_types(kinds), seeded))


@functools.lru_cache(maxsize=1024)
def _passes(op: DynamicCustomOp, kinds: tuple[ValueType, ...], seeded: Flags) -> Flags:
    """For each input, whether it gets a gradient from the `seeded` outputs."""
    graph = Graph.scratch()
    inputs = [graph.add_input(kind) for kind in kinds]
    floats = tuple(x.is_differentiable for x in inputs)
    if not any(seeded) or not any(floats):
        return (False,) * len(kinds)
    try:
        if isinstance(op, Reseeded):
            return _passes(op.op, kinds, seeded)
        if isinstance(op, Numbered):
            return (*_passes(op.op, kinds[:-1], seeded), False)
        if isinstance(op, If):
            found = [_passes_inside(body, seeded) for body in bodies_of(op, kinds)]
            return (False, *map(any, zip(*found)))
        if isinstance(op, While):
            return (False, *_passes_around(bodies_of(op, kinds)[0], seeded))
        if isinstance(op, CompositeOp) and type(op).do_diff is CompositeOp.do_diff:
            return _passes_inside(bodies_of(op, kinds)[0], seeded)
        node = graph.add_node(op, inputs)
        grads = [graph.add_input(y.type) if s else None for y, s in zip(node.outputs, seeded)]
        given = dict(enumerate(op.pull_back(node, grads, floats)))
        return tuple(is_float and given.get(i) is not None for i, is_float in enumerate(floats))
    except GradientError:
        return (False,) * len(kinds)
    except SameDiffError:
        return floats  # it cannot be told before ranks are known


def _passes_inside(body: Body, seeded: Flags) -> Flags:
    graph = Graph.scratch()
    inputs = [graph.add_input(kind) for kind in body.inputs]
    results = body.subgraph.inline(graph, inputs)
    outputs = [y for y, is_seeded in zip(results, seeded) if is_seeded]
    nodes, floats = nodes_needed_for(outputs), [x for x in inputs if x.is_differentiable]
    reached = _reached(outputs, nodes, floats)
    return tuple(x in reached for x in inputs)


def _passes_around(body: Body, seeded: Flags) -> Flags:
    """The same for the inputs of a loop's body, over any number of steps."""
    while True:
        found = _passes_inside(body, (False, *seeded))
        before, seeded = seeded, tuple(map(any, zip(seeded, found)))
        if seeded == before:
            return (*seeded, *found[len(seeded) :])
