"""Fusion: which values get memory, and so a kernel, and which are computed where they are read.

A value is computed in its reader's kernel if that kernel is its only reader and asks for each
element once. Views are always computed there, since they are only arithmetic on indices. So are
counters and causal masks, which are about as quick to compute as to load.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from samediff.compiler.ir.ops import Sizes
from samediff.compiler.passes.primitives import Pattern, pattern_of, primitive_of
from samediff.core.dtypes import BOOL
from samediff.core.sizes import Size, product
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import Multiply, Subtract
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.logic import Cast, Where
from samediff.ops.primitives.reductions import Reduce
from samediff.ops.primitives.shapes import BroadcastTo, Reshape
from samediff.ops.primitives.sources import Iota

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
_MOST_IN_CACHE = 2**16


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
    nodes: Sequence[Node], on_host: Container[Node], level: Callable[[Node], int]
) -> dict[Node, Group]:
    """The nodes that become steps of the program, in order. Every other is computed inside those.

    `level` ranks how often a node's result changes. One that changes less often than its reader is
    stored, so that it is computed less often too.
    """
    groups: dict[Node, Group] = {}
    uses: dict[SDVariable, set[Use | Need]] = defaultdict(set)
    for node in reversed(nodes):
        row = primitive_of(node.op)
        found = set[Use | Need]().union(*(uses.pop(y, ()) for y in node.outputs))
        if not found and isinstance(node.op, Sizes):
            continue  # only inference has read it
        if node not in on_host and found and _can_join(node, found, groups, level):
            for use in found:
                if isinstance(use, Use):
                    _join(node, use, groups[use.root])
        else:
            groups[node] = Group(anchor=node if row.pattern is Pattern.ANCHOR else None)
            groups[node].has_reductions = row.pattern is Pattern.REDUCTION
            found = {Use(node)}
        for position, x in enumerate(node.inputs):
            if node in on_host or not row.fuses_inputs:
                uses[x].add("strided" if row.reads_views and node not in on_host else "dense")
            elif position not in node.op.size_inputs:
                uses[x].update(_passed(node, position, use) for use in found)
    return dict(reversed(groups.items()))


def _can_join(
    node: Node, uses: set[Use | Need], groups: dict[Node, Group], level: Callable[[Node], int]
) -> bool:
    op, pattern = node.op, pattern_of(node)
    if "dense" in uses:
        return False
    if pattern is Pattern.VIEW:
        return all(_has_room_for(node, use) for use in uses if isinstance(use, Use))
    if _is_counter(node) or _is_outer_mask(node):
        return all(_computes_freely(use, groups) for use in uses)
    if len(uses) > 1 and (
        _is_standardising(node) or (len(uses) <= _MOST_REPEATS and _is_cheaper_to_repeat(node))
    ):
        return all(_can_join(node, {use}, groups, level) for use in uses)
    (use, *others), y = uses, node.outputs[0]
    if others or not isinstance(use, Use) or use.frequency == "repeatedly":
        return False
    group = groups[use.root]
    if group.size >= _MOST_OPS or level(node) < level(use.root):
        return False
    is_one_to_one = all(primitive_of(view.op).is_bijective for view, _ in use.path)
    takes_anchor = is_one_to_one and not (
        group.anchor or group.has_reductions or group.row_reductions
    )
    if not takes_anchor and _requantises(node):
        return False  # better the codes in memory than the sums that they are made from
    if pattern in (Pattern.ELEMENTWISE, Pattern.GATHER):
        return use.frequency == "once" or pattern is Pattern.ELEMENTWISE
    if group.anchor is not None or pattern_of(use.root) is Pattern.COMMIT:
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
    if pattern is Pattern.REDUCTION:
        around = sum(pattern_of(outer) is Pattern.REDUCTION for outer, _ in use.path)
        return not group.row_reductions and around < _MOST_NESTED_REDUCTIONS
    return pattern is Pattern.ANCHOR and takes_anchor


def _computes_freely(use: Use | Need, groups: dict[Node, Group]) -> bool:
    return isinstance(use, Use) and groups[use.root].size < _MOST_OPS


def _is_counter(node: Node | None, steps: int = _LONGEST_REPEATED) -> bool:
    """Whether it is a multiple of the elements' positions, such as random numbers are made from."""
    if node is None or not steps or not isinstance(node.op, Iota | Reshape | Cast | Multiply):
        return False
    if node.outputs[0].dtype.kind not in "iu":
        return False
    x, *others = node.inputs
    if isinstance(node.op, Multiply) and (
        others[0].shape or others[0].tensor_type.constant is None
    ):
        return False
    return isinstance(node.op, Iota) or _is_counter(x.producer, steps - 1)


def _is_outer_mask(node: Node | None, steps: int = _LONGEST_REPEATED) -> bool:
    """Whether it is a long mask that a few ops make of smaller tensors, as a causal one is."""
    if node is None or not steps or not isinstance(node.op, Elementwise | BroadcastTo | Reshape):
        return False
    y = node.outputs[0]
    if y.shape is None or not is_long(count := product(y.dims)):
        return False
    if not (y.dtype == BOOL or isinstance(node.op, Where | BroadcastTo | Reshape)):
        return False
    as_large = (x for x in node.inputs if x.shape is None or product(x.dims) == count)
    return all(_is_outer_mask(x.producer, steps - 1) for x in as_large)


def is_long(count: Size) -> bool:
    """Whether so many elements may be too many for the cache."""
    return not isinstance(count, int) or count > _MOST_IN_CACHE


def _requantises(node: Node) -> bool:
    """Whether it makes 8-bit codes of what an anchor gives."""
    dtype = node.outputs[0].dtype
    if not (isinstance(node.op, Cast) and dtype.kind in "iu" and dtype.itemsize == 1):
        return False
    pending, seen = [node], {node}
    while pending and len(seen) < _MOST_OPS:
        for source in {x.producer for x in pending.pop().inputs if x.producer} - seen:
            if (row := primitive_of(source.op)).pattern is Pattern.ANCHOR:
                return True
            seen.add(source)
            pending += [source] * (row.pattern is Pattern.ELEMENTWISE or row.is_bijective)
    return False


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
        if node is None or pattern_of(node) is not Pattern.ELEMENTWISE:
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
    reshapes = sum(primitive_of(node.op).divides for node in views)
    return len(views) <= _MOST_OPS and reshapes <= _MOST_RESHAPES


def _join(node: Node, use: Use, group: Group) -> None:
    group.members.append(node)
    pattern = pattern_of(node)
    group.size += pattern is not Pattern.VIEW
    if pattern is Pattern.ANCHOR:
        group.anchor, group.views = node, tuple(view for view, _ in use.path)
    elif pattern is Pattern.REDUCTION and use.frequency == "per row":
        group.row_reductions += 1
    elif pattern is Pattern.REDUCTION:
        group.has_reductions = True


def _passed(node: Node, position: int, use: Use | Need) -> Use | Need:
    """How a use of `node` reads one of its inputs."""
    if not isinstance(use, Use):
        return use
    row, x = primitive_of(node.op), node.inputs[position]
    if row.pattern in (Pattern.COPY, Pattern.COMMIT):
        return use
    y = node.outputs[0]
    if row.pattern is Pattern.ELEMENTWISE or isinstance(node.op, BroadcastTo):
        if x.shape == y.shape:
            return use
        is_row = use == Use(use.root) and x.shape == (*y.dims[:-1], 1)
        if is_row and pattern_of(use.root) in (Pattern.ELEMENTWISE, Pattern.COPY):
            return Use(use.root, (), "per row")
        repeats = product(x.dims) != product(y.dims)
    elif row.pattern is Pattern.REDUCTION and use.frequency == "per row":
        return Use(use.root)
    else:
        repeats = row.rereads(node.op, position)
    frequency: Literal["once", "repeatedly"] = (
        "repeatedly" if repeats or use.frequency != "once" else "once"
    )
    return Use(use.root, (*use.path, (node, position)), frequency)
