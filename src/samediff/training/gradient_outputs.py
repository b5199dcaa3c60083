"""Makes gradients part of a model's outputs, for engines that only run forward."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from samediff.core.errors import ArgumentError, GradientError, UnknownNameError, quoted
from samediff.core.types import TensorType
from samediff.graph.graph import Graph, sources_of
from samediff.graph.variable import SDVariable
from samediff.ops.nn.activations import LogSoftmax, Softmax
from samediff.ops.primitives.arithmetic import Divide
from samediff.ops.primitives.reductions import ReduceSum
from samediff.training.classifiers.head import class_count, logits_behind
from samediff.training.layers import op_within
from samediff.transforms.weights import find_weights


@dataclass(frozen=True)
class GradientOutputs:
    """`terms` say in words what is added up and differentiated."""

    terms: list[str]
    gradients: list[SDVariable]


def add_gradient_outputs(
    graph: Graph, losses: Sequence[str] = (), wrt: Sequence[str] = (), cotangents: bool = False
) -> GradientOutputs:
    """Append `<name>-grad` to the outputs, for each tensor that `wrt` names or weight it matches.

    `losses` default to the graph's own, or else to its float outputs. `wrt` defaults to the float
    inputs, or else to the weights. With `cotangents`, each loss is weighted by a new input.
    """
    outputs = graph.outputs
    own = [] if cotangents else graph.loss_variables
    targets = list(dict.fromkeys(graph.resolve(losses) or own or _floats(outputs)))
    _require_some(targets, outputs)
    variables = _named(graph, wrt) if wrt else _default_variables(graph, targets)
    terms = [_weighted(y) if cotangents else _term(y) for y in targets]
    gradients = graph.grad([term for term, _ in terms], variables)
    graph.outputs = [*dict.fromkeys([*outputs, *targets]), *gradients]
    return GradientOutputs([words for _, words in terms], gradients)


def add_jacobian_outputs(
    graph: Graph, of: Sequence[SDVariable], wrt: Sequence[str] = (), per_example: bool = False
) -> list[SDVariable]:
    """Append the Jacobian of each float among `of` for each tensor, chosen as for gradients."""
    outputs, targets = graph.outputs, _floats(of)
    _require_some(targets, of)
    variables = _named(graph, wrt) if wrt else _default_variables(graph, targets)
    added = [graph.jacobian(y, x, per_example=per_example) for y in targets for x in variables]
    graph.outputs = [*dict.fromkeys([*outputs, *targets]), *added]
    return added


def _require_some(targets: Sequence[SDVariable], outputs: Sequence[SDVariable]) -> None:
    if not targets:
        raise GradientError(
            f"the outputs ({quoted(y.name for y in outputs)}) are no float tensors, so they have "
            "no gradients. Name one with --loss; `samediff inspect --nodes` lists the tensors."
        )


def _floats(variables: Sequence[SDVariable]) -> list[SDVariable]:
    return [x for x in variables if x.is_differentiable and isinstance(x.type, TensorType)]


def _default_variables(graph: Graph, targets: Sequence[SDVariable]) -> list[SDVariable]:
    needed = set(sources_of(targets))
    found = [x for x in _floats(graph.inputs) if x in needed]
    if not (found := found or [w for w in find_weights(graph) if w in needed]):
        raise GradientError("the model has no float input and no weight. Name a tensor with --wrt.")
    return found


def _named(graph: Graph, patterns: Sequence[str]) -> list[SDVariable]:
    found: list[SDVariable] = []
    weights = [w.name for w in find_weights(graph)]
    for pattern in patterns:
        fitting = [name for name in weights if fnmatch.fnmatchcase(name, pattern)]
        if not (names := [pattern] if pattern in graph else fitting):
            raise UnknownNameError.among("tensor", pattern, (x.name for x in graph.variables))
        found += graph.resolve(names)
    return list(dict.fromkeys(found))


def _weighted(y: SDVariable) -> tuple[SDVariable, str]:
    if y.shape is None:
        raise ArgumentError(f"{y.name!r} has no known rank. Declare the inputs with --shape.")
    shape = [size if isinstance(size, int) else None for size in y.shape]
    weights = y.graph.placeholder(y.graph.unused_name(f"{y.name}-cotangent"), shape, y.dtype)
    return y * weights, f"the sum of {y.name!r} times the new input {weights.name!r}"


def _term(y: SDVariable) -> tuple[SDVariable, str]:
    """Probabilities always sum to 1, so the gradient of their sum would be all zeros."""
    if axes := _class_axes(y):
        return y.max(axes), f"the sum of the likeliest classes' {y.name!r}"
    return y, repr(y.name) if y.shape == () else f"the sum of {y.name!r}"


def _class_axes(y: SDVariable) -> Sequence[int]:
    """The axes along which a final softmax made `y`, if there is one."""
    if class_count(y) and any(map(_is_divided_by_its_sum, _chain_behind(y))):
        return range(1, y.ndim)
    logits = logits_behind(y)
    if logits is y or not y.shape or not logits.shape:
        return ()
    if class_count(y) and class_count(y) == class_count(logits):
        return range(1, y.ndim)
    found = (op_within(node, Softmax | LogSoftmax) for node in logits.consumers)
    softmax = next(op for op in found if isinstance(op, Softmax | LogSoftmax))
    return [softmax.axis] if y.shape == logits.shape else ()


def _is_divided_by_its_sum(y: SDVariable) -> bool:
    """As in a softmax that an exporter spelled out."""
    node = y.producer
    if node is None or len(node.inputs) != 2 or not op_within(node, Divide):
        return False
    parts, whole = node.inputs
    steps = [*_chain_behind(whole)]
    return parts in steps and any(
        x.producer and op_within(x.producer, ReduceSum) for x in steps[: steps.index(parts)]
    )


def _chain_behind(x: SDVariable) -> Iterator[SDVariable]:
    """`x`, and what it was made from, as far back as each step reads one float."""
    yield x
    while x.producer and len(floats := _floats(x.producer.inputs)) == 1:
        yield (x := floats[0])
