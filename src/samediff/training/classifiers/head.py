"""Finds a classifier's logits and its last layer, and resizes that for other classes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.dtypes import Array, is_integer
from samediff.core.errors import FileError, GraphError, SameDiffError, quoted
from samediff.core.types import TensorType
from samediff.graph.editing import stored_type
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.activations import LogSoftmax, Sigmoid, Softmax
from samediff.ops.primitives.arithmetic import Add, Multiply
from samediff.training.classifiers.quantized_head import real_input, resized_grid, widen_ranges
from samediff.training.layers import contraction_in, op_within, operands_of, store_target_shapes
from samediff.transforms.float_copies import make_float_copies
from samediff.transforms.quantized_weights import quantized_inputs
from samediff.transforms.weights import find_weights

METADATA_KEY = "samediff.classes"
SQUASHING = Softmax | LogSoftmax | Sigmoid

_NEW_WEIGHT_SPREAD = 0.01


def recorded_classes(graph: Graph) -> list[str] | None:
    if METADATA_KEY not in graph.metadata:
        return None
    try:
        return [str(name) for name in json.loads(graph.metadata[METADATA_KEY])]
    except (TypeError, ValueError) as error:
        raise FileError(f"the model's metadata {METADATA_KEY!r} is damaged: {error}.") from None


def record_classes(graph: Graph, classes: Sequence[str]) -> None:
    graph.metadata[METADATA_KEY] = json.dumps(list(classes))


def class_scores(graph: Graph, name: str | None) -> SDVariable:
    """The named tensor, or else the output that holds a score for each class."""
    outputs = [graph[name]] if name else [y for y in graph.outputs if y.is_differentiable]
    fitting = [y for y in outputs if class_count(y)]
    if len(set(map(logits_behind, fitting))) != 1:
        found = ", ".join(f"{y.name!r} {y.type}" for y in (outputs or graph.outputs)[:8])
        raise GraphError(
            f"class scores are one tensor of shape [batch, classes], but found {found}. "
            "Name it with --scores; `samediff inspect --nodes` lists the tensors."
        )
    return fitting[0]


def class_count(scores: SDVariable) -> int:
    """The size of the only axis after the first that is not 1. If there is none such, 0."""
    sizes = [size for size in (scores.shape or ())[1:] if size != 1]
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], int) else 0


def logits_behind(scores: SDVariable, final: Any = Softmax | LogSoftmax) -> SDVariable:
    """The input of a final softmax (or other `final` op), or `scores` itself if there is none."""
    x = scores
    while (node := x.producer) is not None and not contraction_in(node):
        if len(operands := operands_of(node)) != 1:
            break
        if op_within(node, final):
            return real_input(node, operands[0])
        if op_within(node, Add | Multiply) and not quantized_inputs(node.op):
            break
        x = operands[0]
    return scores


def probabilities(scores: SDVariable, rows: Array) -> Array:
    """From values of `scores`, a row for each example. They may be probabilities already."""
    rows = rows.astype(np.float64)
    is_squashed = logits_behind(scores, SQUASHING) is not scores
    if rows.min(initial=0) >= 0 and (is_squashed or np.allclose(rows.sum(axis=1), 1, atol=1e-3)):
        return rows
    with np.errstate(all="ignore"):
        rest = np.zeros_like(rows) if rows.shape[1] == 1 else rows[:, :0]  # one score: yes or no
        total = np.logaddexp.reduce(np.hstack([rows, rest]), axis=1, keepdims=True)
        return np.asarray(np.exp(rows - total))


class Head:
    """The last matmul or convolution before the logits, with the biases that follow it."""

    def __init__(self, logits: SDVariable, weight_name: str | None = None) -> None:
        self._graph, self._logits, self._count = logits.graph, logits, class_count(logits)
        weights = set(find_weights(self._graph, with_codes=True))
        named = self._graph[weight_name] if weight_name else None
        layers = (
            (node, w)
            for node in reversed(nodes_needed_for([logits]))
            for w in self._stored_behind(node)
            if (w is named if named is not None else w in weights and w.ndim > 1)
            if contraction_in(node)
        )
        layer, weight = next(layers, (None, None))
        if layer is not None:  # the other layers may be frozen, and then stay as they are
            later = (node for node in self._graph.nodes if node.position >= layer.position)
            stored = {x for node in later for x in self._stored_behind(node)}
            make_float_copies(self._graph, weights & stored)
        if layer is None or weight is None or self._count not in weight.dims:
            found = "none" if weight is None else f"{weight.name!r} {weight.type}"
            raise GraphError(
                f"the head must be a matmul or convolution with {self._count} outputs before "
                f"{logits.name!r}, but found {found}. Name its weight with --head; "
                "`samediff inspect --weights` lists them."
            )
        self.weight, self._nodes, after = weight, [layer], set(layer.outputs)
        for node in self._graph.nodes:
            if after.intersection(node.inputs):
                self._nodes.append(node)
                after.update(node.outputs)
        self.weights = [x for x in self._stored if x in weights or x is weight]

    @property
    def _stored(self) -> list[SDVariable]:
        return list(dict.fromkeys(x for n in self._nodes for x in self._stored_behind(n)))

    def reset(self, count: int, seed: int) -> None:
        """Give the head `count` outputs, and new weights."""
        rng = np.random.default_rng(seed)
        store_target_shapes(self._nodes)
        others = {x: new for x in self._stored if (new := self._resized(x, count)) is not None}
        for axis in (i for i, size in enumerate(self.weight.dims) if size == self._count):
            shape = [count if i == axis else n for i, n in enumerate(self.weight.value.shape)]
            weights = rng.normal(0, _NEW_WEIGHT_SPREAD, shape).astype(self.weight.dtype)
            if self._adopt(others | {self.weight: weights}, count):
                self._count = count
                needed = nodes_needed_for([self._logits])
                # The readers of the logits' codes are among those that need their scale.
                readers = {node for n in needed[-1:] for x in n.inputs[:1] for node in x.consumers}
                widen_ranges([node for node in self._nodes if node in readers or node in needed])
                return
        raise GraphError(
            f"resizing {quoted(x.name for x in self.weights)} does not give {self._logits.name!r} "
            f"{count} classes. Name the head's weight with --head, or earlier scores with --scores."
        )

    def _resized(self, x: SDVariable, count: int) -> Array | None:
        """A bias or a scale made neutral, or a shape with the new count in it."""
        array = x.value
        if (grid := resized_grid(x, self._count, count)) is not None:
            return grid
        if is_integer(x.dtype) and array.ndim == 1 and self._count in array[1:]:
            if set(x.consumers) <= set(self._nodes):
                array[1:][array[1:] == self._count] = count
                return array
        elif x.is_differentiable and array.size == self._count and x is not self.weight:
            shape = [count if size == self._count else size for size in array.shape]
            readers = (node for node in self._nodes if x in self._stored_behind(node))
            is_bias = all(op_within(node, Add) for node in readers)
            return np.full(shape, 0 if is_bias else 1, x.dtype)
        return None

    def _adopt(self, arrays: dict[SDVariable, Array], count: int) -> bool:
        before: dict[SDVariable, TensorType] = {x: x.tensor_type for x in arrays}
        try:
            self._graph.retype({x: stored_type(a, x.variable_type) for x, a in arrays.items()})
        except SameDiffError:
            return False
        if class_count(self._logits) != count:
            self._graph.retype(before)
            return False
        for x, array in arrays.items():
            x.value = array
        return True

    @staticmethod
    def _stored_behind(node: Node) -> list[SDVariable]:
        """The stored values that a node reads, directly or through ops that meet no feed."""
        groups = (sources_of([x]) for x in node.inputs)
        return list(itertools.chain(*(g for g in groups if all(x.weight for x in g))))
