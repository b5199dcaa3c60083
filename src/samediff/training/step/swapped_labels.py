"""Notices a loss that was given the model's output as its labels, even if that is in range."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.errors import ArgumentError
from samediff.graph.graph import nodes_needed_for, sources_of
from samediff.graph.reverse import varying_with
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.ops.nn.losses import WeightedCrossEntropy, WeightedLoss


def require_labels_first(losses: Sequence[SDVariable]) -> None:
    nodes = nodes_needed_for(losses)
    weights = [x for x in sources_of(losses) if x.variable_type is VariableType.VARIABLE]
    trained = varying_with(weights, nodes)
    for labels, predictions in filter(None, map(_labels_and_predictions, nodes)):
        # Labels that are learned for themselves read no input, and a teacher has weights.
        is_output = labels in trained and any(x.weight is None for x in sources_of([labels]))
        if is_output and predictions not in trained and _is_plain_data(predictions):
            raise ArgumentError(
                f"a loss has {labels.name!r}, which the model computes, as its labels, and the "
                f"data {predictions.name!r} as its predictions. Pass the labels first."
            )


def _labels_and_predictions(node: Node) -> tuple[SDVariable, SDVariable] | None:
    """Of a loss for which their order matters."""
    if isinstance(node.op, WeightedLoss) and node.op.highest_label is not None:
        return node.inputs[2], node.inputs[0]
    return (node.inputs[0], node.inputs[1]) if isinstance(node.op, WeightedCrossEntropy) else None


def _is_plain_data(x: SDVariable) -> bool:
    return x.producer is None or not any(y.weight and y.ndim > 1 for y in sources_of([x]))
