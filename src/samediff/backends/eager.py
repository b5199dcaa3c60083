"""Eager calls. Those that NumPy is slow at go through the compiler, if their inputs are large."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.backends.executable import Executable, compiled
from samediff.backends.options import Options
from samediff.core.dtypes import FLOAT32, FLOAT64, Array, DataType
from samediff.core.errors import SameDiffError
from samediff.core.sizes import fresh_size
from samediff.core.types import TensorType
from samediff.graph.contract.calling import as_variable
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.registry import register_evaluator
from samediff.graph.evaluation import evaluate_op
from samediff.graph.graph import Graph
from samediff.graph.task import Task
from samediff.graph.variable import Node, SDVariable
from samediff.ops.image.crop_and_resize import ImageResize
from samediff.ops.image.resizing import Resize
from samediff.ops.nn.activations import Gelu
from samediff.ops.nn.recurrent import RecurrentLayer
from samediff.ops.nn.recurrent_cells import LstmBlock, LstmLayer, Sru
from samediff.ops.nn.upsampling import Upsampling2d, Upsampling3d
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.transcendental import Erf, Erfc
from samediff.ops.primitives.windows import Sliding
from samediff.transforms.rewriting import RewritingGraph
from samediff.transforms.widening import widened_call

# With fewer elements, NumPy is done in the time that a few calls would need to repay compiling.
_LEAST_ELEMENTS = 2**17
# A loop pays for many calls of NumPy at each step, and a resized image may be much larger.
_LEAST_FOR_LOOPS_AND_RESIZING = 2**14
_RECURRENT_OR_RESIZING = (RecurrentLayer, LstmBlock, LstmLayer, Sru, ImageResize, Resize)
# Each program keeps the memory of its last run.
_MOST_PROGRAMS = 8

_Outline = tuple[DataType, tuple[int | None, ...]]


@register_evaluator
def evaluate(op: DynamicCustomOp, inputs: Sequence[Any]) -> list[Any]:
    return compiled_call(op, inputs) or widened_call(op, inputs) or evaluate_op(op, inputs)


def compiled_call(op: DynamicCustomOp, inputs: Sequence[Any]) -> list[Any] | None:
    """The op's results, or None if NumPy should compute them or say what is wrong."""
    if not all(x is None or type(x) is np.ndarray for x in inputs):
        return None
    if (count := sum(x.size for x in inputs if x is not None)) < _LEAST_FOR_LOOPS_AND_RESIZING:
        return None
    # Photos and sequences come in all sizes, and so does a last batch. None should compile again.
    dynamic = -1 if isinstance(op, (*_RECURRENT_OR_RESIZING, Gelu, Erf, Erfc)) else 1
    outlines = [_outline(x, 0 if i else dynamic) for i, x in enumerate(inputs)]
    try:
        if count < _least_to_compile(op, *outlines):
            return None
        executable, positions = _program(op, *outlines)
        return executable([inputs[position] for position in positions], 0)
    except SameDiffError:
        return None


def _outline(x: Array | None, dynamic: int) -> _Outline | None:
    """The axes before `dynamic` are left without a size, as is the one axis of a first vector."""
    if x is None:
        return None
    fixed = x.shape[1 if dynamic and x.ndim == 1 else dynamic :]
    return x.dtype, (*[None] * (x.ndim - len(fixed)), *fixed)


@functools.lru_cache(maxsize=1024)
def _least_to_compile(op: DynamicCustomOp, *outlines: _Outline | None) -> float:
    """NumPy is slow at loops, resizing, windows, erf, and products in a type without BLAS."""

    def is_slow(node: Node) -> bool:
        is_product = isinstance(node.op, Contract)
        return isinstance(node.op, Sliding | Erf | Erfc) or (
            is_product and node.inputs[0].dtype not in (FLOAT32, FLOAT64)
        )

    if not op.is_pure:  # each call has another seed, and would be compiled anew
        return math.inf
    if isinstance(op, _RECURRENT_OR_RESIZING):
        return _LEAST_FOR_LOOPS_AND_RESIZING
    primitives = RewritingGraph([])
    primitives.add_node(op, _placeholders(primitives, outlines))
    if isinstance(op, Gelu | Upsampling2d | Upsampling3d) or any(map(is_slow, primitives.nodes)):
        return _LEAST_ELEMENTS
    return math.inf


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(op: DynamicCustomOp, *outlines: _Outline | None) -> tuple[Executable, list[int]]:
    """What computes the op, and which of the op's inputs it takes in turn."""
    inputs = _placeholders(graph := Graph(), outlines)
    task = Task(tuple(graph.add_node(op, inputs).outputs))
    return compiled(task, Options()), list(map(inputs.index, task.inputs))


def _placeholders(graph: Graph, outlines: Sequence[_Outline | None]) -> list[SDVariable]:
    def placeholder(dtype: DataType, shape: tuple[int | None, ...]) -> SDVariable:
        sizes = tuple(fresh_size() if n is None else n for n in shape)
        return graph.add_input(TensorType(dtype, sizes))

    return [as_variable(graph, None) if x is None else placeholder(*x) for x in outlines]
