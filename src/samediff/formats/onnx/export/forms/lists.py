"""Lists, as ONNX's sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from samediff.core.types import ListType
from samediff.formats.onnx.datatypes import dtype_to_onnx
from samediff.formats.onnx.export.native import Form, NoFormError, Onnx, form
from samediff.graph.graph import Graph
from samediff.graph.op import DynamicCustomOp
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import SDVariable
from samediff.ops.branching import build_if
from samediff.ops.lists import AddLists, EmptyList, ListLength, Pop, Push, StackList, UnstackList
from samediff.ops.looping import build_while
from samediff.ops.shapes import zeros_like


@form(EmptyList)
def empty_list(op: EmptyList) -> Form:
    if op.depth > 1:
        raise NoFormError("ONNX has no sequences of sequences")
    return Onnx("SequenceEmpty", dtype=dtype_to_onnx(op.dtype))


@form(Push)
def push(op: DynamicCustomOp, items: SDVariable, element: SDVariable) -> Form:
    return Onnx("SequenceInsert", items, element)


@form(ListLength)
def list_length(op: DynamicCustomOp, items: SDVariable) -> Form:
    return Onnx("SequenceLength", items)


@form(Pop)
def pop(op: Pop, items: SDVariable, like: SDVariable | None = None) -> Form:
    def refilled(items: SDVariable, like: SDVariable) -> list[SDVariable]:
        return build_if(
            ListLength()(items) > 0, lambda: [items], lambda: [Push()(items, zeros_like(like))]
        )

    rest, last = op.infer(items.type, None if like is None else like.type)
    if like is not None:
        (items,) = _with_control_flow(refilled, items, like)
    return [
        *Onnx("SequenceErase", items).giving(items.graph, [rest]),
        *Onnx("SequenceAt", items, np.int64(-1)).giving(items.graph, [last]),
    ]


@form(StackList)
def stack_list(op: StackList, items: SDVariable, shape: SDVariable | None = None) -> Form:
    if shape is None:
        return Onnx("ConcatFromSequence", items, axis=0, new_axis=1)
    # An empty sequence cannot be joined, so one more element goes in and is cut off again.
    filler = items.graph.literal("" if items.dtype == object else 0, items.dtype)
    joined = op(Push()(items, filler.broadcast_to(shape)))
    return Onnx("Slice", joined, starts=[0], ends=[-1], axes=[0])


@form(UnstackList)
def unstack_list(op: DynamicCustomOp, x: SDVariable) -> Form:
    if x.dtype.name in ("bool", "float16", "float32", "float64", "int32", "int64", "object"):
        return Onnx("SplitToSequence", x, axis=0, keepdims=0)

    def pushed(x: SDVariable) -> list[SDVariable]:
        count = x.graph.literal(0) + x.dim(0)
        empty = x.graph.add_node(EmptyList(x.dtype), []).outputs[0]
        start = [x.graph.literal(0), empty]
        return build_while(count > 0, start, lambda i, xs: [i + 1 < count, i + 1, Push()(xs, x[i])])

    return _with_control_flow(pushed, x)[1]


@form(AddLists)
def add_lists(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Form:
    for one, other in ((a, b), (b, a)):
        if isinstance(one.type, ListType) and one.type.is_empty:
            return other

    def any_in(*lists: SDVariable) -> SDVariable:
        return ListLength()(lists[0]) * ListLength()(lists[-1]) > 0

    def add_last(a: SDVariable, b: SDVariable, sums: SDVariable) -> list[SDVariable]:
        (a, x), (b, y) = Pop().outputs(a), Pop().outputs(b)
        return [any_in(a, b), a, b, Push()(sums, x + y)]

    def move_last(sums: SDVariable, total: SDVariable) -> list[SDVariable]:
        sums, x = Pop().outputs(sums)
        return [any_in(sums), sums, Push()(total, x)]

    def added(a: SDVariable, b: SDVariable) -> list[SDVariable]:
        a, b, sums = build_while(any_in(a, b), [a, b, zeros_like(a)], add_last)
        (front,) = build_if(any_in(a), lambda: [a], lambda: [b])
        return build_while(any_in(sums), [sums, front], move_last)

    return _with_control_flow(added, a, b)[1]


def _with_control_flow(
    function: Callable[..., Sequence[SDVariable]], *inputs: SDVariable
) -> list[SDVariable]:
    """Call `function` in a plain graph, where it can trace branches and loops, and copy it over."""
    graph = Graph.scratch()
    parameters = [graph.add_input(x.type) for x in inputs]
    return Subgraph.between(parameters, function(*parameters)).inline(inputs[0].graph, inputs)
