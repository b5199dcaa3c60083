"""Which nodes a program needs, and whether machine code or Python holds each value."""

from __future__ import annotations

from collections import Counter

from samediff.compiler.backend import Backend
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.ops import Commit, Region, Regional, Result
from samediff.compiler.ir.steps import Boxed, Linked, Place
from samediff.compiler.passes.primitives import Pattern, pattern_of
from samediff.core.dtypes import working_type
from samediff.core.sizes import Symbol
from samediff.core.types import ListType, TensorType, ValueType
from samediff.graph.variable import Node
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import Scatter


def place_for(kind: ValueType, backend: Backend) -> Place:
    if _is_boxed(kind, backend):
        return Boxed()
    if isinstance(kind, ListType):
        return Linked(Symbol("list", signed=True), kind.dtype, kind.depth)
    assert isinstance(kind, TensorType)
    return Buffer.row_major(kind.dtype, kind.dims)


def _is_boxed(kind: ValueType, backend: Backend) -> bool:
    has_layout = isinstance(kind, ListType) or (
        isinstance(kind, TensorType) and kind.shape is not None
    )
    return not (has_layout and backend.holds(kind.dtype))


def needs_host(node: Node, backend: Backend) -> bool:
    if isinstance(node.op, Regional):
        return False
    if any(_is_boxed(x.type, backend) for x in (*node.inputs, *node.outputs)):
        return True
    if isinstance(node.op, Elementwise):
        return not backend.computes(node.op, node.inputs[0].dtype)
    if pattern_of(node) is Pattern.SCAN:  # its kernel would round each total before adding to it
        return working_type(node.inputs[0].dtype) != node.inputs[0].dtype
    return pattern_of(node) is Pattern.HOST


def updates_in_place(body: Region, bound: set[Symbol], backend: Backend) -> set[Node]:
    """The scatters that a loop's state goes through, read by nothing else, back to its own place.

    With them come the `Result` nodes that end those chains, and which then have nothing to copy.
    """
    nodes = needed_nodes(body, bound)
    readers = Counter(x for node in nodes for x in node.inputs)
    found: set[Node] = set()
    for parameter, x in zip(body.parameters, body.results[1:]):
        chain = []
        while (
            (node := x.producer)
            and isinstance(node.op, Result | Scatter)
            and not needs_host(node, backend)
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
