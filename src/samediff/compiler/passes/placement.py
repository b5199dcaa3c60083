"""Which nodes a program needs, and whether machine code or Python holds each value."""

from __future__ import annotations

from collections import Counter

from samediff.compiler.cpu.loops.operations import has_machine_code
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.ops import Commit, Lowered, Region, Regional, Result
from samediff.compiler.ir.steps import Boxed, Linked, Place
from samediff.compiler.llvm.storage import is_native
from samediff.compiler.passes.fusion import LOOPED
from samediff.core.dtypes import working_type
from samediff.core.sizes import Symbol
from samediff.core.types import ListType, TensorType, ValueType
from samediff.graph.variable import Node
from samediff.ops.control.lists import EmptyList, ListLength, Pop, Push, StackList, UnstackList
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.reductions import Cumulative


def place_for(kind: ValueType) -> Place:
    if _is_boxed(kind):
        return Boxed()
    if isinstance(kind, ListType):
        return Linked(Symbol("list", signed=True), kind.dtype, kind.depth)
    assert isinstance(kind, TensorType)
    return Buffer.row_major(kind.dtype, kind.dims)


def _is_boxed(kind: ValueType) -> bool:
    has_layout = isinstance(kind, ListType) or (
        isinstance(kind, TensorType) and kind.shape is not None
    )
    return not (has_layout and is_native(kind.dtype))


def is_list_step(node: Node) -> bool:
    return type(node.op) in (EmptyList, ListLength, Pop, Push, StackList, UnstackList)


def needs_host(node: Node) -> bool:
    if isinstance(node.op, Regional):
        return False
    if any(_is_boxed(x.type) for x in (*node.inputs, *node.outputs)):
        return True
    if isinstance(node.op, Elementwise):
        return not has_machine_code(node.op, node.inputs[0].dtype)
    if isinstance(node.op, Cumulative) and working_type(dtype := node.inputs[0].dtype) != dtype:
        return True  # its kernel would round each total before adding to it
    # A user's subclass of a primitive may mean something else.
    is_ours = type(node.op).__module__.startswith("samediff.")
    return not (is_list_step(node) or (is_ours and isinstance(node.op, (*LOOPED, Lowered))))


def updates_in_place(body: Region, bound: set[Symbol]) -> set[Node]:
    """The scatters that a loop's state goes through, read by nothing else, back to its own place.

    With them come the `Result` nodes that end those chains, and which then have nothing to copy.
    """
    nodes = needed_nodes(body, bound)
    readers = Counter(x for node in nodes for x in node.inputs)
    found: set[Node] = set()
    for parameter, x in zip(body.parameters, body.results[1:]):
        chain = []
        while (
            (node := x.producer) and isinstance(node.op, Result | Scatter) and not needs_host(node)
        ):
            chain.append(node)
            if readers[x := node.inputs[0]] > 1:
                break
        if x is parameter and readers[x] == 1:
            found.update(chain)
    return found


def needed_nodes(region: Region, bound: set[Symbol]) -> list[Node]:
    """The nodes that the results are computed from, or that some size on the way is read from."""
    nodes = region.graph.nodes
    binders: dict[Symbol, Node] = {}
    for node in nodes:
        for symbol in frozenset[Symbol]().union(*(y.type.symbols for y in node.outputs)) - bound:
            binders.setdefault(symbol, node)
    needed = {y.producer for y in region.results} | {n for n in nodes if isinstance(n.op, Commit)}
    for node in reversed(nodes):
        if node in needed:
            needed.update(x.producer for x in node.inputs)
            for x in (*node.inputs, *node.outputs):
                needed.update(map(binders.get, x.type.symbols))
    return [node for node in nodes if node in needed]
