"""Lists, as ONNX's sequences.

Those do not nest, so a list of lists (a tape, where a loop's gradient reads deep into a list) is
written flat: each inner list's elements, last first, then an empty tensor whose first size says how
many they are.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from samediff.core.dtypes import STRING
from samediff.core.types import ListType, ValueType
from samediff.formats.onnx.datatypes import dtype_to_onnx
from samediff.formats.onnx.export.native import (
    Exported,
    NotExportableError,
    Onnx,
    exporter,
    with_control_flow,
)
from samediff.formats.onnx.translations.sequences import moved
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.control.conditional import build_if
from samediff.ops.control.lists import (
    AddLists,
    EmptyList,
    ListLength,
    Pop,
    Push,
    StackList,
    UnstackList,
)
from samediff.ops.control.loop import build_while
from samediff.ops.primitives.shapes import SizeAt, zeros_like

_NOT_NESTED = "ONNX has no sequences of sequences"


@exporter(EmptyList)
def empty_list(op: EmptyList) -> Exported:
    if op.depth > 2:
        raise NotExportableError(_NOT_NESTED)
    return Onnx("SequenceEmpty", dtype=dtype_to_onnx(op.dtype))


@exporter(Push)
def push(op: DynamicCustomOp, items: SDVariable, element: SDVariable) -> Exported:
    if not _is_nested(items):
        return Onnx("SequenceInsert", items, element)

    def appended(flat: SDVariable, inner: SDVariable) -> list[SDVariable]:
        count = ListLength()(inner)
        return [Push()(moved(inner, flat, count)[1], _filled(flat, [count, 0]))]

    return Onnx("Identity", *with_control_flow(appended, _flat(items), element))


@exporter(ListLength)
def list_length(op: DynamicCustomOp, items: SDVariable) -> Exported:
    if _is_nested(items):
        raise NotExportableError(_NOT_NESTED)
    return Onnx("SequenceLength", items)


@exporter(Pop)
def pop(op: Pop, items: SDVariable, like: SDVariable | None = None) -> Exported:
    kinds = op.infer(items.type, None if like is None else like.type)
    if _is_nested(items):
        if like is not None:
            raise NotExportableError(_NOT_NESTED)
        return list(map(_retyped, with_control_flow(_popped_list, _flat(items)), kinds))
    if like is not None:
        rest, last = with_control_flow(_popped_or_zeros, items, like)
        return [rest, _retyped(last, kinds[1])]
    erased, at_end = Onnx("SequenceErase", items), Onnx("SequenceAt", items, np.int64(-1))
    return [*erased.giving(items.graph, kinds[:1]), *at_end.giving(items.graph, kinds[1:])]


@exporter(StackList)
def stack_list(op: StackList, items: SDVariable, shape: SDVariable | None = None) -> Exported:
    if shape is None:
        return Onnx("ConcatFromSequence", items, axis=0, new_axis=1)
    # An empty sequence cannot be joined, so one more element goes in and is cut off again.
    joined = op(Push()(items, _filled(items, shape)))
    return Onnx("Slice", joined, starts=[0], ends=[-1], axes=[0])


@exporter(UnstackList)
def unstack_list(op: DynamicCustomOp, x: SDVariable) -> Exported:
    if x.dtype.name in ("bool", "float16", "float32", "float64", "int32", "int64", "object"):
        return Onnx("SplitToSequence", x, axis=0, keepdims=0)

    def pushed(x: SDVariable) -> list[SDVariable]:
        count = x.graph.literal(0) + x.dim(0)
        empty = x.graph.add_node(EmptyList(x.dtype), []).outputs[0]
        start = [x.graph.literal(0), empty]
        return build_while(count > 0, start, lambda i, xs: [i + 1 < count, i + 1, Push()(xs, x[i])])

    return with_control_flow(pushed, x)[1]


@exporter(AddLists)
def add_lists(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    for one, other in ((a, b), (b, a)):
        if isinstance(one.type, ListType) and one.type.is_empty:
            return other

    if _is_nested(a):
        raise NotExportableError(_NOT_NESTED)

    def both_hold_any(a: SDVariable, b: SDVariable) -> SDVariable:
        return ListLength()(a) * ListLength()(b) > 0

    def add_last(a: SDVariable, b: SDVariable, sums: SDVariable) -> list[SDVariable]:
        (a, x), (b, y) = Pop().outputs(a), Pop().outputs(b)
        return [both_hold_any(a, b), a, b, Push()(sums, x + y)]

    def added(a: SDVariable, b: SDVariable) -> list[SDVariable]:
        a, b, sums = build_while(both_hold_any(a, b), [a, b, zeros_like(a)], add_last)
        (front,) = build_if(ListLength()(a) > 0, lambda: [a], lambda: [b])
        return moved(sums, front, ListLength()(sums))

    return with_control_flow(added, a, b)[1]


def _popped_or_zeros(items: SDVariable, like: SDVariable) -> list[SDVariable]:
    """Neither branch hands `items` on as it is, for ONNX Runtime would copy every element."""
    return build_if(
        ListLength()(items) > 0,
        lambda: Pop().outputs(items),
        lambda: [zeros_like(items), zeros_like(like)],
    )


def _popped_list(flat: SDVariable) -> list[SDVariable]:
    flat, marker = Pop().outputs(flat)
    return moved(flat, zeros_like(flat), SizeAt(0)(marker))


def _is_nested(items: SDVariable) -> bool:
    return isinstance(items.type, ListType) and items.type.depth > 1


def _flat(items: SDVariable) -> SDVariable:
    return _retyped(items, ListType(items.dtype))


def _retyped(items: SDVariable, kind: ValueType) -> SDVariable:
    return Onnx("Identity", items).giving(items.graph, [kind])[0]


def _filled(items: SDVariable, shape: Any) -> SDVariable:
    """A tensor that the list can hold, whose elements do not matter."""
    return items.graph.literal("" if items.dtype == STRING else 0, items.dtype).broadcast_to(shape)
