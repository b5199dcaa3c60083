"""Eager calls. Those that NumPy is slow at go through the compiler, if their inputs are large."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.backends.executable import Executable, compiled
from samediff.backends.options import Options
from samediff.core.dtypes import FLOAT32, FLOAT64, DataType
from samediff.core.errors import SameDiffError
from samediff.core.sizes import fresh_size
from samediff.core.types import TensorType
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.registry import register_evaluator
from samediff.graph.evaluation import evaluate_op
from samediff.graph.graph import Graph
from samediff.graph.task import Task
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.upsampling import Upsampling2d, Upsampling3d
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.windows import Sliding
from samediff.transforms.rewriting import RewritingGraph
from samediff.transforms.widening import widened_call

# With fewer elements, NumPy is done in the time that a few calls would need to repay compiling.
_LEAST_ELEMENTS = 2**17
# Each program keeps the memory of its last run.
_MOST_PROGRAMS = 8

_Outline = tuple[DataType, tuple[int | None, ...]]


@register_evaluator
def evaluate(op: DynamicCustomOp, inputs: Sequence[Any]) -> list[Any]:
    return compiled_call(op, inputs) or widened_call(op, inputs) or evaluate_op(op, inputs)


def compiled_call(op: DynamicCustomOp, inputs: Sequence[Any]) -> list[Any] | None:
    """The op's results, or None if NumPy should compute them or say what is wrong."""
    if (
        not all(type(x) is np.ndarray for x in inputs)
        or sum(x.size for x in inputs) < _LEAST_ELEMENTS
    ):
        return None
    outlines: list[_Outline] = [(x.dtype, x.shape) for x in inputs]
    # The batch size stays dynamic, so that a last, smaller batch compiles nothing.
    outlines[0] = inputs[0].dtype, (None, *inputs[0].shape[1:])[: inputs[0].ndim]
    try:
        if not _is_slow(op, *outlines):
            return None
        executable, positions = _program(op, *outlines)
        return executable([inputs[position] for position in positions], 0)
    except SameDiffError:
        return None


@functools.lru_cache(maxsize=1024)
def _is_slow(op: DynamicCustomOp, *outlines: _Outline) -> bool:
    """Whether the op has windows, or products in a type that NumPy has no BLAS for."""

    def is_slow(node: Node) -> bool:
        is_product = isinstance(node.op, Contract)
        return isinstance(node.op, Sliding) or (
            is_product and node.inputs[0].dtype not in (FLOAT32, FLOAT64)
        )

    primitives = RewritingGraph([])
    primitives.add_node(op, _placeholders(primitives, outlines))
    return isinstance(op, Upsampling2d | Upsampling3d) or any(map(is_slow, primitives.nodes))


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(op: DynamicCustomOp, *outlines: _Outline) -> tuple[Executable, list[int]]:
    """What computes the op, and which of the op's inputs it takes in turn."""
    inputs = _placeholders(graph := Graph(), outlines)
    task = Task(tuple(graph.add_node(op, inputs).outputs))
    return compiled(task, Options()), list(map(inputs.index, task.inputs))


def _placeholders(graph: Graph, outlines: Sequence[_Outline]) -> list[SDVariable]:
    return [
        graph.add_input(TensorType(dtype, tuple(fresh_size() if n is None else n for n in shape)))
        for dtype, shape in outlines
    ]
