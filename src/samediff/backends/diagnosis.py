"""Says what is wrong with feeds that machine code has refused, without computing the model again.

It goes through the graph as the reference back end would, but computes only small values. Of the
others it infers the types, which is enough to find a size that does not fit. Where an index, a size
or a condition comes from those, machine code is asked for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from samediff.core.dtypes import FLOAT32, DataType, is_float, is_half
from samediff.core.errors import NotKnownYetError, SameDiffError, ShapeError
from samediff.core.lists import TensorList
from samediff.core.types import TensorType, ValueType, type_of
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.evaluation import evaluate_op, place_of
from samediff.graph.graph import nodes_needed_for
from samediff.graph.inference import infer_types
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import While
from samediff.ops.primitives.gather_scatter import AtIndices
from samediff.ops.primitives.logic import WrapIndex, wrapped_indices
from samediff.transforms.widening import wide_form, wide_value

# NumPy takes some tens of microseconds over so many elements, about as long as inference does.
_MOST_ELEMENTS = 2**16

# A value or, if that was not computed, its type.
Sketch: TypeAlias = Any


class _UndecidedError(Exception):
    """Whether an op fails, or what sizes it gives, depends on a value that was not computed."""


class Diagnosis:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._nodes = [(node, wide_form(node)) for node in nodes_needed_for(task.results)]
        self._subgraph = Subgraph.between(task.sources, task.results)

    def raise_cause(
        self, feeds: Sequence[Any], compute: Callable[[tuple[SDVariable, ...]], Sequence[Any]]
    ) -> None:
        """Raise the reference's error, if there is one. `compute` gives values, or raises it."""
        fed = iter(feeds)
        known = {
            x: _widened(next(fed) if x.weight is None else x.weight.array)
            for x in self._task.sources
        }
        while lacking := self._walk(known):
            # If they lie beyond the fault, `compute` diagnoses them in turn. Halving bounds that.
            wanted = tuple(lacking[: (len(lacking) + 1) // 2])
            for x, value in zip(wanted, compute(wanted)):
                known[x] = wide_value(_taken_back(value, x.dtype, getattr(x.type, "depth", 1)))

    def _walk(self, known: Mapping[SDVariable, Sketch]) -> list[SDVariable]:
        """Check each node that can be checked, and return the values that the others lack."""
        nodes = iter(self._nodes)
        lacking: dict[SDVariable, None] = {}

        def apply(_: SubgraphStep, inputs: list[Sketch]) -> list[Sketch]:
            node, form = next(nodes)
            try:
                outputs = form.replay(inputs, _sketch)
            except _UndecidedError:
                unknown = [x for x, value in zip(node.inputs, inputs) if _is_unknown(value)]
                if unknown:
                    indices = [x for x in unknown if not is_float(x.dtype)]
                    lacking.update(dict.fromkeys(indices or unknown))
                    outputs = form.replay(inputs, lambda step, xs: _inferred(step.op, xs))
                else:
                    outputs = form.evaluate(inputs)
            return [known.get(y, value) for y, value in zip(node.outputs, outputs)]

        self._subgraph.replay([known[x] for x in self._task.sources], apply)
        return list(lacking)


def _widened(value: Any) -> Sketch:
    """A source as the nodes get it. A large 16-bit one is not worth a copy until it is needed."""
    if _is_large(value) and is_half(value.dtype):
        return TensorType(FLOAT32, value.shape)
    return wide_value(value)


def _sketch(step: SubgraphStep, inputs: Sequence[Sketch]) -> list[Sketch]:
    try:
        match step.op:
            case If() as op:
                return op.branch(_holds(op, inputs[0])).replay(inputs[1:], _sketch)
            case While() as op:
                return _sketch_loop(op, *inputs)
            case CompositeOp() as op:
                return _sketch_composite(op, inputs)
        return _sketch_primitive(step.op, inputs)
    except NotKnownYetError:
        raise _UndecidedError from None
    except SameDiffError as error:
        error.where = place_of(step.op, step.name, list(map(_type, inputs)))
        raise


def _sketch_composite(op: CompositeOp, inputs: Sequence[Sketch]) -> list[Sketch]:
    definition = _definition(op, inputs)
    try:
        return definition.replay(inputs, _sketch)
    except SameDiffError:
        if type(op).reference is CompositeOp.reference:
            raise
    # A `reference` of its own may have better words for the fault.
    if any(map(_is_unknown, inputs)):
        raise _UndecidedError
    return evaluate_op(op, inputs)


def _definition(op: CompositeOp, inputs: Sequence[Sketch]) -> Subgraph:
    """Elements are left out if they can be, since each new one means decomposing again."""
    try:
        return op.definition([x if _is_unknown(x) else type_of(x, -1) for x in inputs])
    except NotKnownYetError:
        return op.definition([x if _is_unknown(x) else type_of(x) for x in inputs])


def _sketch_loop(op: While, condition: Sketch, *inputs: Sketch) -> list[Sketch]:
    state, invariants = list(inputs[: op.state_count]), inputs[op.state_count :]
    while _holds(op, condition):
        condition, *state = op.body.replay([*state, *invariants], _sketch)
    return state


def _holds(op: If | While, condition: Sketch) -> bool:
    if _is_unknown(condition):
        raise _UndecidedError
    return op.holds(condition)


def _sketch_primitive(op: DynamicCustomOp, inputs: Sequence[Sketch]) -> list[Sketch]:
    is_at_hand = not any(map(_is_unknown, inputs))
    try:
        outputs = _inferred(op, inputs)
    except ShapeError:
        if is_at_hand:
            evaluate_op(op, inputs)  # it refuses too, before any work and in its own words
        raise
    if is_at_hand and not any(map(_is_large, [*inputs, *outputs])):
        return evaluate_op(op, inputs)
    has_dynamic_dims = any(_is_unknown(y) and _shape(y) is None for y in outputs)
    if has_dynamic_dims or any(_is_unknown(inputs[i]) for i in op.size_inputs if i < len(inputs)):
        raise _UndecidedError
    if isinstance(op, AtIndices):
        shape = _shape(inputs[0])
        _check_indices(inputs[1], None if shape is None else shape[op.axis])
    elif isinstance(op, WrapIndex):
        if is_at_hand:
            return evaluate_op(op, inputs)
        raise _UndecidedError
    return outputs


def _check_indices(indices: Sketch, size: int | None) -> None:
    if size is None or _is_unknown(indices):
        raise _UndecidedError
    wrapped_indices(indices, size)


def _inferred(op: DynamicCustomOp, inputs: Sequence[Sketch]) -> list[Sketch]:
    kinds = infer_types(op, list(map(_type, inputs)))
    return [kind if (c := getattr(kind, "constant", None)) is None else c for kind in kinds]


def _is_unknown(value: Sketch) -> bool:
    return isinstance(value, ValueType)


def _shape(value: Sketch) -> tuple[int, ...] | None:
    if isinstance(value, TensorType):
        return value.static_shape
    return value.shape if isinstance(value, np.ndarray) else None


def _is_large(value: Sketch) -> bool:
    return math.prod(_shape(value) or ()) > _MOST_ELEMENTS


def _type(value: Sketch) -> ValueType:
    """With the elements of what may be sizes."""
    if isinstance(value, ValueType):
        return value
    return type_of(value) if value is None or not is_float(value.dtype) else type_of(value, -1)


def _taken_back(result: Any, dtype: DataType, depth: int) -> Any:
    """A result as ops take it."""
    if not isinstance(result, list):
        return result
    return TensorList.of(dtype, (_taken_back(x, dtype, depth - 1) for x in result), depth)
