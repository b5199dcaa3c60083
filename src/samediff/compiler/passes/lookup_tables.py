"""A costly function of one tensor of 8-bit codes, such as a quantised GELU, as a table of 256."""

from __future__ import annotations

import numpy as np

from samediff.compiler.ir.expressions import cost_of
from samediff.compiler.ir.ops import Stored
from samediff.compiler.passes.primitives import primitive_of
from samediff.core.dtypes import INT32
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import Cast

# A lookup takes as long as this many simple ops.
_LOOKUP_COST = 24
_MOST_OPS = 96


def tabulated(y: SDVariable) -> SDVariable:
    """`y`, looked up in a table if it is such a function. The table has the very same values."""
    steps: dict[SDVariable, Node] = {}
    sources, pending = set[SDVariable](), [y]
    while pending and len(steps) < _MOST_OPS:
        x = pending.pop()
        if x in steps or x.shape in ((), (1,)):
            continue
        node = x.producer
        if node is not None and _is_lookup(node):
            steps[x] = node
            pending.append(node.inputs[-1])
        elif _is_byte(x) and x is not y:
            sources.add(x)
        elif (
            node is not None
            and isinstance(node.op, Elementwise)
            and not primitive_of(node.op).can_fail
        ):
            steps[x] = node
            pending += node.inputs
        else:
            return y
    if pending or len(sources) != 1 or sum(map(_cost, steps.values())) <= _LOOKUP_COST:
        return y
    (codes,) = sources
    # A negative code counts from the end, which is where its bits put it.
    values = {codes: y.graph.literal(np.arange(256, dtype=np.uint8).view(codes.dtype))}

    def on_every_code(x: SDVariable) -> SDVariable:
        if x in steps and x not in values:
            values[x] = steps[x].op(*map(on_every_code, steps[x].inputs))
        return values.get(x, x)

    # Whole lanes are looked up by one instruction.
    table = Stored()(on_every_code(y).cast_to(INT32))
    return Gather()(table, codes).cast_to(y.dtype) if y.shape == codes.shape else y


def _is_lookup(node: Node) -> bool:
    """Whether it is the cast that ends a lookup, or that lookup. No wider index is safe."""
    if isinstance(node.op, Cast) and (source := node.inputs[0].producer) is not None:
        node = source
    is_gather = isinstance(node.op, Gather)
    return is_gather and node.inputs[0].shape == (256,) and _is_byte(node.inputs[1])


def _is_byte(x: SDVariable) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize == 1


def _cost(node: Node) -> int:
    return cost_of(node.op) if isinstance(node.op, Elementwise) else _LOOKUP_COST
