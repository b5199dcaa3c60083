"""Sequences and optionals.

Our lists are stacks, so reaching into one takes a loop that pops what lies above.
"""

from __future__ import annotations

import functools

from samediff.core.dtypes import INT64, as_dtype
from samediff.core.errors import ArgumentError
from samediff.core.types import ListType
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.onnx.translations.control_flow import MoveAxis, collect
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.lists import (
    EmptyList,
    ListLength,
    Pop,
    Push,
    StackList,
    UnstackList,
)
from samediff.ops.control.loop import build_while
from samediff.ops.control.optionals import GetElement, HasElement, MakeOptional
from samediff.ops.primitives.arithmetic import minimum
from samediff.ops.primitives.logic import WrapIndex, where
from samediff.ops.primitives.slicing import concat, narrow
from samediff.ops.tensors.creation import iota

length_of = ListLength()


@equivalent("SequenceEmpty")
def empty(*, dtype: int = 1) -> DynamicCustomOp:
    return EmptyList(dtype_from_onnx(dtype))


equivalent("SequenceLength")(lambda: length_of)


@translation("SequenceConstruct")
def construct(first: SDVariable, *others: SDVariable) -> SDVariable:
    return functools.reduce(Push(), (first, *others), _none_like(first))


def _none_like(x: SDVariable) -> SDVariable:
    return x.graph.add_node(EmptyList(x.dtype), []).outputs[0]


def moved(source: SDVariable, target: SDVariable, count: SDVariable) -> list[SDVariable]:
    """Both lists, after `count` elements were popped from one and pushed on the other."""

    def step(left: SDVariable, source: SDVariable, target: SDVariable) -> list[SDVariable]:
        source, element = Pop().outputs(source)
        return [left > 1, left - 1, source, Push()(target, element)]

    return build_while(count > 0, [count, source, target], step)[1:]


def _reversed(items: SDVariable) -> SDVariable:
    return moved(items, _none_like(items), length_of(items))[1]


def _count_after(items: SDVariable, position: SDVariable) -> SDVariable:
    length = length_of(items)
    return length - 1 - WrapIndex()(position.reshape(()).cast_to(INT64), length)


@translation("SequenceAt")
def at(items: SDVariable, position: SDVariable) -> SDVariable:
    rest, _ = moved(items, _none_like(items), _count_after(items, position))
    return Pop().outputs(rest)[1]


@translation("SequenceErase")
def erase(items: SDVariable, position: SDVariable | None = None) -> SDVariable:
    if position is None:
        return Pop().outputs(items)[0]
    count = _count_after(items, position)
    rest, above = moved(items, _none_like(items), count)
    return moved(above, Pop().outputs(rest)[0], count)[1]


@translation("SequenceInsert")
def insert(items: SDVariable, x: SDVariable, position: SDVariable | None = None) -> SDVariable:
    if position is None:
        return Push()(items, x)
    length, place = length_of(items), position.reshape(()).cast_to(INT64)
    count = where(place < 0, -place, length - place)
    fits = Assert("the position lies outside the sequence:")(
        (count >= 0) & (count <= length), place
    )
    rest, above = moved(items, _none_like(items), count := After()(count, fits))
    return moved(above, Push()(rest, x), count)[1]


@translation("SplitToSequence")
def split_to_sequence(
    x: SDVariable, split: SDVariable | None = None, *, axis: int = 0, keepdims: int = 1
) -> SDVariable:
    if split is None:
        slices = MoveAxis(axis, 0)(x)
        return UnstackList()(slices.expand_dims(axis % x.ndim + 1) if keepdims else slices)
    sizes, length = split.cast_to(INT64), x.dim(axis)
    if sizes.ndim == 0:
        starts = iota((length + sizes - 1) // sizes, x) * sizes
        sizes = minimum(sizes, length - starts)
    count = x.graph.literal(0) + sizes.dim(0)
    adds_up = Assert("the sizes do not add up to the axis:")(sizes.sum().eq(length), sizes)

    def step(i: SDVariable, start: SDVariable) -> list[SDVariable]:
        return [i + 1 < count, i + 1, start + sizes[i], narrow(x, axis, start, sizes[i])]

    zero = x.graph.literal(0)
    return collect(After()(count > 0, adds_up), [zero, zero], step)[1][0]


@translation("ConcatFromSequence")
def concat_from_sequence(items: SDVariable, *, axis: int, new_axis: int = 0) -> SDVariable:
    if new_axis:
        return MoveAxis(0, axis)(StackList()(items))

    def step(rest: SDVariable, joined: SDVariable) -> list[SDVariable]:
        rest, element = Pop().outputs(rest)
        return [length_of(rest) > 0, rest, concat([element, joined], axis)]

    rest, last = Pop().outputs(items)
    return build_while(length_of(rest) > 0, [rest, last], step)[1]


@translation("SequenceMap")
def sequence_map(
    first: SDVariable, *others: SDVariable, body: Subgraph, captured_count: int
) -> list[SDVariable]:
    inputs = [first, *others]
    own = inputs[: len(inputs) - captured_count]
    if not (places := [i for i, x in enumerate(own) if isinstance(x.type, ListType)]):
        raise ArgumentError("it needs a sequence to map.")

    def step(*pending: SDVariable) -> list[SDVariable]:
        rests, elements = zip(*(Pop().outputs(items) for items in pending))
        taken = dict(zip(places, elements))
        results = body.inline(first.graph, [taken.get(i, x) for i, x in enumerate(inputs)])
        return [length_of(rests[0]) > 0, *rests, *results]

    return collect(length_of(first) > 0, [_reversed(inputs[i]) for i in places], step)[1]


@equivalent("Optional")
def optional(*, type: tuple[str, bool] | None = None) -> DynamicCustomOp:
    return MakeOptional() if type is None else MakeOptional(as_dtype(type[0]), type[1])


equivalent("OptionalHasElement")(lambda: HasElement())
equivalent("OptionalGetElement")(lambda: GetElement())
