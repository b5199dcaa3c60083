"""All that the passes know about each primitive. One that has no row runs in NumPy."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from samediff.compiler.ir.expressions import Expr
from samediff.compiler.ir.ops import (
    Anchor,
    Commit,
    ReadSizes,
    Regional,
    Result,
    Sizes,
    Standalone,
    Stored,
)
from samediff.compiler.passes import element_rules as rules
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Node
from samediff.ops.control.lists import EmptyList, ListLength, Pop, Push, StackList, UnstackList
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import WrapIndex
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.reductions import Cumulative, Reduce
from samediff.ops.primitives.shapes import BroadcastTo, Permute, Reshape
from samediff.ops.primitives.slicing import Concat, Slice
from samediff.ops.primitives.sources import Iota, Literal
from samediff.ops.primitives.windows import Fold, Unfold


class Pattern(enum.Enum):
    """How an op meets its neighbours in a kernel."""

    # Each of these can be computed inside the kernel that reads it.
    VIEW = enum.auto()  # only arithmetic on indices
    ELEMENTWISE = enum.auto()
    GATHER = enum.auto()
    REDUCTION = enum.auto()
    # These have a loop nest of their own, in which their inputs can be computed.
    COPY = enum.auto()
    CONCAT = enum.auto()
    SCATTER = enum.auto()
    SCAN = enum.auto()
    COMMIT = enum.auto()
    # The back end has a kernel for these, which reads its inputs through views.
    ANCHOR = enum.auto()
    STANDALONE = enum.auto()
    # These take whole, row-major inputs.
    LIST = enum.auto()
    CONTROL = enum.auto()
    HOST = enum.auto()


class Primitive(NamedTuple):
    pattern: Pattern
    # One element of its result. Without this rule it cannot be fused, nor cut into tiles.
    element: Callable[..., Expr] | None = None
    # Whether it only moves each element to another place.
    is_bijective: bool = False
    # Whether it divides indices, which LLVM is slow to compile.
    divides: bool = False
    # Whether it may read an element of the input at a position more than once.
    rereads: Callable[[Any, int], bool] = lambda op, position: False
    # Whether an index from data can make it fail.
    can_fail: bool = False
    # Whether it must run where it stands, however seldom its inputs change.
    is_pinned: bool = False

    @property
    def fuses_inputs(self) -> bool:
        return self.pattern.value <= Pattern.COMMIT.value

    @property
    def reads_views(self) -> bool:
        return self.pattern.value <= Pattern.STANDALONE.value


def _windows_overlap(op: Unfold, position: int) -> bool:
    geometry = zip(op.kernel, op.strides, op.dilations)
    return any(taps > stride or dilation > 1 for taps, stride, dilation in geometry)


_LIST = Primitive(Pattern.LIST, is_pinned=True)
_HOST = Primitive(Pattern.HOST, is_pinned=True)

PRIMITIVES: dict[type[DynamicCustomOp], Primitive] = {
    Literal: Primitive(Pattern.VIEW),
    Iota: Primitive(Pattern.VIEW, rules.iota),
    Sizes: Primitive(Pattern.VIEW, rules.sizes),
    Reshape: Primitive(Pattern.VIEW, rules.reshape, is_bijective=True, divides=True),
    Permute: Primitive(Pattern.VIEW, rules.permute, is_bijective=True),
    BroadcastTo: Primitive(Pattern.VIEW, rules.broadcast),
    Slice: Primitive(Pattern.VIEW, rules.strided_slice),
    PadConstant: Primitive(Pattern.VIEW, rules.pad),
    Unfold: Primitive(Pattern.VIEW, rules.unfold, rereads=_windows_overlap),
    Elementwise: Primitive(Pattern.ELEMENTWISE, rules.elementwise),
    WrapIndex: Primitive(Pattern.ELEMENTWISE, rules.wrap_index, can_fail=True),
    Gather: Primitive(Pattern.GATHER, rules.gather, rereads=lambda *_: True, can_fail=True),
    Reduce: Primitive(Pattern.REDUCTION, rules.reduce),
    Fold: Primitive(Pattern.REDUCTION, rules.fold),
    Stored: Primitive(Pattern.COPY, rules.broadcast),
    Result: Primitive(Pattern.COPY, rules.broadcast, is_pinned=True),
    Concat: Primitive(Pattern.CONCAT),
    Scatter: Primitive(Pattern.SCATTER, rereads=lambda _, position: position == 1, can_fail=True),
    Cumulative: Primitive(Pattern.SCAN),
    Commit: Primitive(Pattern.COMMIT, is_pinned=True),
    Anchor: Primitive(Pattern.ANCHOR),
    Standalone: Primitive(Pattern.STANDALONE),
    **dict.fromkeys((EmptyList, ListLength, Pop, Push, StackList, UnstackList), _LIST),
    ReadSizes: Primitive(Pattern.CONTROL, is_pinned=True),
    Regional: Primitive(Pattern.CONTROL, is_pinned=True),
}


def primitive_of(op: DynamicCustomOp) -> Primitive:
    kind: type = type(op)
    return _row(kind)


def pattern_of(node: Node | None) -> Pattern | None:
    return None if node is None else primitive_of(node.op).pattern


@functools.lru_cache(maxsize=1024)
def _row(kind: type) -> Primitive:
    """That of the nearest base class. A user's subclass may mean something else, and has none."""
    found = next((PRIMITIVES[base] for base in kind.__mro__ if base in PRIMITIVES), _HOST)
    is_ours = kind.__module__.startswith("samediff.")
    return found if is_ours or found.pattern is Pattern.ELEMENTWISE else _HOST
