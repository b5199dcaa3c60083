"""Makes dynamic a batch size that an exporter fixed, and runs models that keep theirs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from samediff.core.dtypes import is_integer
from samediff.core.errors import SameDiffError
from samediff.core.types import TensorType
from samediff.graph.editing import stored_type
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.shapes import Reshape
from samediff.training.classifiers.datasets import Examples
from samediff.training.data import Batches
from samediff.training.evaluation.classification import Evaluation
from samediff.training.layers import op_within, store_target_shapes

G = TypeVar("G", bound=Graph)


def inputs_of(scores: SDVariable) -> list[SDVariable]:
    return [x for x in sources_of([scores]) if x.weight is None]


def baked_batch_size(inputs: Sequence[SDVariable]) -> int | None:
    return next((x.shape[0] for x in inputs if x.shape and isinstance(x.shape[0], int)), None)


def with_dynamic_batch(graph: G, scores: str, examples: Examples) -> G | None:
    """A copy that takes any batch size, if one can be made that gives the same answers."""
    size = baked_batch_size(inputs_of(graph[scores])) or 1
    sample = examples.subset(np.linspace(0, len(examples) - 1, 2 * size).astype(int)).inputs
    halves = (slice(size), slice(size, None))
    parts = [graph[scores].eval({name: x[rows] for name, x in sample.items()}) for rows in halves]
    expected = np.concatenate(parts).astype(np.float64)
    try:
        dynamic = graph.dup()
        _make_dynamic(dynamic, dynamic[scores], size)
        found = dynamic[scores].eval({name: x[:] for name, x in sample.items()})
    except SameDiffError:
        return None
    # Examples that leak into each other move the scores by about as much as those differ.
    tolerance = np.abs(expected).max() * (1e-4 if found.itemsize >= 4 else 1e-2)
    is_same = found.shape == expected.shape and np.abs(found - expected).max() <= tolerance
    return dynamic if is_same else None


def judged(scores: SDVariable, examples: Examples, classes: Sequence[str], size: int) -> Evaluation:
    """How the model does on the examples, whose labels are positions in `classes`."""
    baked = baked_batch_size(inputs_of(scores))
    evaluation, size = Evaluation(class_names=classes), baked or size
    batches = Batches(scores.graph, examples.padded(baked or 1).inputs, size)
    for start, feeds in zip(range(0, len(examples), size), batches.of_epoch()):
        labels = examples.labels[start : start + size]
        evaluation.eval(labels, scores.eval(feeds).reshape(-1, len(classes))[: len(labels)])
    return evaluation


def _make_dynamic(graph: Graph, scores: SDVariable, size: int) -> None:
    (batch,) = graph.declared_shape(["batch"]) or ()
    kinds = {x: TensorType(x.dtype, (batch, *x.dims[1:])) for x in inputs_of(scores) if x.shape}
    shapes = {}
    store_target_shapes(nodes_needed_for([scores]))
    for node in nodes_needed_for([scores]):
        if len(node.inputs) != 2 or not op_within(node, Reshape):
            continue
        x, target = node.inputs
        found = node.outputs[0].tensor_type.static_shape
        is_shape = (
            target.weight and is_integer(target.dtype) and target.shape == (len(found or ()),)
        )
        if is_shape and found and found[0] == size and inputs_of(x):
            shapes[target] = np.array([-1, *found[1:]], target.dtype)
    graph.retype(kinds | {x: stored_type(a, x.variable_type) for x, a in shapes.items()})
    for x, array in shapes.items():
        x.value = array
