"""Fusion: which values get memory, and so a kernel, and which are computed where they are read.

A value is computed in its reader's kernel if that kernel is its only reader and asks for each
element once. Views are always computed there, since they are only arithmetic on indices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from samediff.compiler.ir.ops import Anchor, Commit, PartialSums, Sizes, Stored
from samediff.core.sizes import product
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives import sources
from samediff.ops.primitives.arithmetic import Multiply, Subtract
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.reductions import Cumulative, Reduce
from samediff.ops.primitives.shapes import BroadcastTo, Permute, Reshape
from samediff.ops.primitives.slicing import Concat, Slice
from samediff.ops.primitives.windows import Fold, Unfold

VIEWS = (
    Reshape,
    Permute,
    BroadcastTo,
    Slice,
    PadConstant,
    Unfold,
    sources.Iota,
    Sizes,
    sources.Literal,
)
# The ops whose kernels come from the loop generator, and so can compute their inputs on the way.
LOOPED = (*VIEWS, Elementwise, Reduce, Cumulative, Fold, Gather, Scatter, Concat, Stored, Commit)

# Bounds on one kernel, which keep its code small and Python's recursion shallow.
_MOST_OPS = 96
_MOST_ROW_REDUCTIONS = 4
# How many readers may each compute a value anew, and from how many ops.
_MOST_REPEATS = 2
_LONGEST_REPEATED = 4
# A reduction writes its body several times over, so nesting multiplies the code.
_MOST_NESTED_REDUCTIONS = 2
# Each may divide the indices again, and LLVM takes exponential time over nested divisions.
_MOST_RESHAPES = 8


class Use(NamedTuple):
    """One way in which a kernel reads a value. Equal uses read the same elements."""

    root: Node
    # The nodes between the kernel's loop indices and those of the value, with the input taken.
    path: tuple[tuple[Node, int], ...] = ()
    # "once", or "repeatedly", or once "per row": for each index but the kernel's innermost.
    frequency: Literal["once", "repeatedly", "per row"] = "once"


# A reader that needs memory: an anchor can read it through views, and anything else cannot.
Need: TypeAlias = Literal["strided", "dense"]


@dataclass
class Group:
    """The ops of one kernel."""

    size: int = 1
    anchor: Node | None = None
    # The views from the kernel's result down to the anchor's.
    views: tuple[Node, ...] = ()
    has_reductions: bool = False
    row_reductions: int = 0
    members: list[Node] = field(default_factory=list)

    def in_order(self, root: Node) -> list[Node]:
        return [*reversed(self.members), root]


def fuse(
    nodes: Sequence[Node], on_host: Container[Node], pace: Callable[[Node], int]
) -> dict[Node, Group]:
    """The nodes that become steps of the program. Every other is computed inside those.

    `pace` ranks how often a node's result changes. One that changes less often than its reader is
    stored, so that it is computed less often too.
    """
    groups: dict[Node, Group] = {}
    uses: dict[SDVariable, set[Use | Need]] = defaultdict(set)
    for node in reversed(nodes):
        found = set[Use | Need]().union(*(uses.pop(y, ()) for y in node.outputs))
        if node not in on_host and found and _can_join(node, found, groups, pace):
            for use in found:
                if isinstance(use, Use):
                    _join(node, use, groups[use.root])
        else:
            groups[node] = Group(anchor=node if isinstance(node.op, Anchor) else None)
            groups[node].has_reductions = isinstance(node.op, Reduce | Fold)
            found = {Use(node)}
        for position, x in enumerate(node.inputs):
            if node in on_host or not isinstance(node.op, LOOPED):
                uses[x].add("strided" if isinstance(node.op, Anchor | PartialSums) else "dense")
            elif position not in node.op.size_inputs:
                uses[x].update(_passed(node, position, use) for use in found)
    return groups


def _can_join(
    node: Node, uses: set[Use | Need], groups: dict[Node, Group], pace: Callable[[Node], int]
) -> bool:
    op = node.op
    if "dense" in uses:
        return False
    if isinstance(op, VIEWS):
        return all(_has_room_for(node, use) for use in uses if isinstance(use, Use))
    if len(uses) > 1 and (
        _is_standardising(node) or (len(uses) <= _MOST_REPEATS and _is_cheaper_to_repeat(node))
    ):
        return all(_can_join(node, {use}, groups, pace) for use in uses)
    (use, *others), y = uses, node.outputs[0]
    if others or not isinstance(use, Use) or use.frequency == "repeatedly":
        return False
    group = groups[use.root]
    if group.size >= _MOST_OPS or pace(node) < pace(use.root):
        return False
    if isinstance(op, Elementwise | Gather):
        return use.frequency == "once" or isinstance(op, Elementwise)
    if group.anchor is not None or isinstance(use.root.op, Commit):
        return False
    if use.frequency == "per row":
        is_row_reduction = (
            isinstance(op, Reduce)
            and op.require_axes(op.axes, node.inputs[0].dims) == (y.ndim - 1,)
            and node.inputs[0].shape == use.root.outputs[0].shape
        )
        return (
            is_row_reduction
            and not group.has_reductions
            and group.row_reductions < _MOST_ROW_REDUCTIONS
        )
    if isinstance(op, Reduce | Fold):
        around = sum(isinstance(outer.op, Reduce | Fold) for outer, _ in use.path)
        return not group.row_reductions and around < _MOST_NESTED_REDUCTIONS
    is_one_to_one = all(isinstance(view.op, Reshape | Permute) for view, _ in use.path)
    return (
        isinstance(op, Anchor)
        and is_one_to_one
        and not (group.has_reductions or group.row_reductions)
    )


def _is_standardising(node: Node | None, steps: int = 2) -> bool:
    """Whether it shifts, and perhaps then scales, a tensor that is in memory for its statistics."""
    if node is None or not steps or not isinstance(node.op, Subtract | Multiply):
        return False
    x, statistic = node.inputs
    if x.shape != node.outputs[0].shape or statistic.shape == x.shape:
        return False
    if isinstance(node.op, Multiply):
        return _is_standardising(x.producer, steps - 1)
    return any(isinstance(reader.op, Reduce) for reader in x.consumers)


def _is_cheaper_to_repeat(node: Node | None) -> bool:
    """Whether it is a short function of one tensor that has other readers, and so has memory.

    That is how an activation's gradient finds what the forward pass computed on the way.
    """
    for _ in range(_LONGEST_REPEATED):
        if node is None or not isinstance(node.op, Elementwise):
            return False
        tensors = {x for x in node.inputs if x.tensor_type.constant is None}
        if len(tensors) != 1 or (x := tensors.pop()).shape != node.outputs[0].shape:
            return False
        if len(x.consumers) > 2:
            return True
        node = x.producer
    return False


def _has_room_for(view: Node, use: Use) -> bool:
    views = [view, *(node for node, _ in use.path)]
    reshapes = sum(isinstance(node.op, Reshape) for node in views)
    return len(views) <= _MOST_OPS and reshapes <= _MOST_RESHAPES


def _join(node: Node, use: Use, group: Group) -> None:
    group.members.append(node)
    group.size += not isinstance(node.op, VIEWS)
    if isinstance(node.op, Anchor):
        group.anchor, group.views = node, tuple(view for view, _ in use.path)
    elif isinstance(node.op, Reduce) and use.frequency == "per row":
        group.row_reductions += 1
    elif isinstance(node.op, Reduce | Fold):
        group.has_reductions = True


def _passed(node: Node, position: int, use: Use | Need) -> Use | Need:
    """How a use of `node` reads one of its inputs."""
    if not isinstance(use, Use):
        return use
    op, x = node.op, node.inputs[position]
    if isinstance(op, Stored | Commit):
        return use
    y = node.outputs[0]
    if isinstance(op, Elementwise | BroadcastTo):
        if x.shape == y.shape:
            return use
        is_row = use == Use(use.root) and x.shape == (*y.dims[:-1], 1)
        if is_row and isinstance(use.root.op, Elementwise | Stored):
            return Use(use.root, (), "per row")
        repeats = product(x.dims) != product(y.dims)
    elif isinstance(op, Reduce) and use.frequency == "per row":
        return Use(use.root)
    else:
        repeats = isinstance(op, Gather) or (isinstance(op, Scatter) and position == 1)
        if isinstance(op, Unfold):
            repeats = any(
                taps > stride or step > 1
                for taps, stride, step in zip(op.kernel, op.strides, op.dilations)
            )
    frequency: Literal["once", "repeatedly"] = (
        "repeatedly" if repeats or use.frequency != "once" else "once"
    )
    return Use(use.root, (*use.path, (node, position)), frequency)
