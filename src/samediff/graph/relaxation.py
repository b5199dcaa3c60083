"""How a gradient crosses the codes that a quantiser gives.

Codes have none of their own. So each gets a *shadow*: the same numbers as float32, computed by the
float form of whichever op made them. The reverse sweep differentiates the shadows, which no run
ever computes, and the graph stays as it was written.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Container, Sequence
from typing import NamedTuple, TypeVar

from samediff.core.checks import collecting_checks
from samediff.core.dtypes import FLOAT32, INT64, DataType, is_float, is_integer
from samediff.core.errors import DataTypeError
from samediff.core.types import ABSENT, TensorType, ValueType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp, with_guessed_ranks
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.contract.registry import op_named
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable

T = TypeVar("T")


class StraightThrough(CompositeOp):
    """Its first input, a rounded form of the second, to which the whole gradient goes."""

    op_name = "onnx_straight_through"  # as archives spell it
    same_type_inputs = ()

    def decompose(self, rounded: SDVariable, original: SDVariable) -> SDVariable:
        return rounded

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [None, grad.cast_to(node.inputs[1].dtype)]


class Shadowed(NamedTuple):
    """A value and, if it holds codes that a gradient is to cross, their shadow."""

    value: SDVariable
    shadow: SDVariable | None = None

    @classmethod
    def following(cls, value: SDVariable, smooth: SDVariable) -> Shadowed:
        """`value`, with the gradient of the float `smooth` in the place of its own."""
        if not may_hold_codes(value.type):
            return cls(StraightThrough()(value, smooth))
        value = op_named("stop_gradient")(value)
        return cls(value, StraightThrough()(value.cast_to(FLOAT32), smooth))

    @property
    def as_float(self) -> SDVariable:
        return self.value.cast_to(FLOAT32) if self.shadow is None else self.shadow


class MakesShadows:
    """An op that gives codes their shadows in a way of its own: a quantiser, a branch or a loop."""

    def with_shadows(self, *inputs: Shadowed) -> list[Shadowed]:
        raise NotImplementedError


def may_hold_codes(kind: ValueType) -> bool:
    is_tensor, dtype = isinstance(kind, TensorType) and kind != ABSENT, kind.dtype
    return is_tensor and (is_integer(dtype) or (is_float(dtype) and dtype.itemsize == 1))


def with_shadows(graph: Graph, op: DynamicCustomOp, inputs: Sequence[Shadowed]) -> list[Shadowed]:
    """Apply `op`, and carry the shadows of its inputs through it."""
    outputs = graph.add_node(op, [x.value for x in inputs]).outputs
    has_shadows = any(x.shadow is not None for x in inputs)
    if has_shadows or any(_may_come_from_quantizer(y.type) for y in outputs):
        if isinstance(op, MakesShadows):
            return op.with_shadows(*inputs)
        if isinstance(op, CompositeOp) and type(op).do_diff is CompositeOp.do_diff:
            return inline_with_shadows(graph, op.definition([x.value.type for x in inputs]), inputs)
    if has_shadows and op.op_name != "stop_gradient":
        with contextlib.suppress(DataTypeError):  # it works on bits, and has no float form
            return [
                Shadowed.following(y, smooth) if smooth.is_differentiable else Shadowed(y)
                for y, smooth in zip(outputs, _float_form(op, inputs))
            ]
    return list(map(Shadowed, outputs))


def inline_with_shadows(graph: Graph, body: Subgraph, inputs: Sequence[Shadowed]) -> list[Shadowed]:
    return body.replay(inputs, lambda step, xs: with_shadows(graph, step.op, xs))


def _may_come_from_quantizer(kind: ValueType) -> bool:
    return may_hold_codes(kind) and kind.dtype != INT64


def _float_form(op: DynamicCustomOp, inputs: Sequence[Shadowed]) -> Sequence[SDVariable]:
    if op.op_name == "cast":
        (dtype,) = op.d_args
        if not (is_float(dtype) or is_integer(dtype)):
            raise DataTypeError("a truth value has no gradient.")
        return [inputs[0].as_float]
    # The others are indices and sizes.
    numbers = range(len(inputs)) if op.same_type_inputs is None else op.same_type_inputs
    if all(x.shadow is None for i, x in enumerate(inputs) if i in numbers):
        raise DataTypeError("an index has no gradient.")
    floats = [
        x.as_float if i in numbers and may_hold_codes(x.value.type) else x.value
        for i, x in enumerate(inputs)
    ]
    return floats[0].graph.add_node(op, floats).outputs


def paired(values: Sequence[SDVariable], coded: Sequence[bool]) -> list[Shadowed]:
    """From as many values as `coded` has flags, followed by the shadows of those that it marks."""
    shadows = iter(values[len(coded) :])
    return [Shadowed(x, next(shadows) if is_coded else None) for x, is_coded in zip(values, coded)]


def flattened(pairs: Sequence[Shadowed], coded: Sequence[bool]) -> list[SDVariable]:
    """The inverse of `paired`."""
    return [x.value for x in pairs] + [x.as_float for x, is_coded in zip(pairs, coded) if is_coded]


@op_dataclass
class Relaxed(CompositeOp):
    """`op`, which also takes shadows for its `coded` inputs, and gives shadows for its codes."""

    op_name = "relaxed"
    same_type_inputs = ()

    op: DynamicCustomOp = i_arg(0)
    coded: tuple[bool, ...] = i_arg(1)

    @classmethod
    def of(cls, node: Node, codes: Container[SDVariable]) -> Relaxed:
        return cls(node.op, tuple(x in codes for x in node.inputs))

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return self.op.is_pure

    def input_types(self, kinds: Sequence[ValueType]) -> tuple[ValueType, ...]:
        """Its own, from those of `op`."""
        coded = (kind for kind, is_coded in zip(kinds, self.coded) if is_coded)
        return (*kinds, *map(shadow_type, coded))

    def for_inputs_of_op(self, found: Sequence[T]) -> list[T]:
        """From something about each of its own inputs. That of a shadow counts for its codes."""
        shadows = iter(found[len(self.coded) :])
        return [next(shadows) if is_coded else x for x, is_coded in zip(found, self.coded)]

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        results = with_shadows(inputs[0].graph, self.op, paired(inputs, self.coded))
        return [y.value if y.shadow is None else y.shadow for y in results]


def shadow_type(kind: ValueType) -> TensorType:
    return TensorType(FLOAT32, getattr(kind, "shape", None))


def codes_from(node: Node, codes: Container[SDVariable]) -> list[SDVariable]:
    """The outputs that get shadows, if the inputs that are among `codes` have them."""
    is_candidate = (
        may_hold_codes if any(x in codes for x in node.inputs) else _may_come_from_quantizer
    )
    if not any(is_candidate(y.type) for y in node.outputs):
        return []
    dtypes = _relaxed_types(Relaxed.of(node, codes), tuple(x.type for x in node.inputs))
    return [y for y, dtype in zip(node.outputs, dtypes) if dtype != y.dtype]


@functools.lru_cache(maxsize=4096)
def _relaxed_types(op: Relaxed, kinds: tuple[ValueType, ...]) -> list[DataType]:
    for guess in with_guessed_ranks(kinds):
        # A wrong guess may upset a user's code in any way, and must ask nothing of the sizes.
        with contextlib.suppress(Exception), collecting_checks([]):
            graph = Graph.scratch()
            return [y.dtype for y in op.expand(list(map(graph.add_input, op.input_types(guess))))]
    return []
