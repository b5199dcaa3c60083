"""The gradient of an embedding table, kept as the few rows that a batch has looked up."""

from __future__ import annotations

from typing import NamedTuple

from samediff.core.dtypes import INT64
from samediff.core.errors import NotKnownYetError
from samediff.graph.reverse import Gradient
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import Add
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.shapes import ZerosLike
from samediff.ops.primitives.slicing import concat
from samediff.ops.tensors.creation import iota

# A batch is likely to look up most rows of a smaller table.
_LEAST_ROWS = 1024


class WeightGradient(NamedTuple):
    """`values` holds each element of a gradient once, but may lack zeros or have more.

    If there are `rows`, they say for each row of the weight which one of `values` is its gradient.
    """

    values: SDVariable
    rows: SDVariable | None = None

    @property
    def whole(self) -> SDVariable:
        """In the weight's shape. The update reads through it, so it never takes memory."""
        return self.values if self.rows is None else Gather()(self.values, self.rows)


def weight_gradient(w: SDVariable, g: SDVariable) -> WeightGradient:
    if w.ndim != 2 or w.fixed_dim(0) < _LEAST_ROWS or not (scatters := _scatters_in(g)):
        return WeightGradient(g)
    graph, width = w.graph, w.fixed_dim(1)
    ids = concat([node.inputs[1].cast_to(INT64).reshape(-1) for node in scatters])
    terms = concat([node.inputs[2].reshape([-1, width]) for node in scatters])
    count = ids.dim(0)
    # Row 0 stays zero. Each other collects the terms of an id whose last lookup has that number.
    rows = Scatter()(graph.literal(0).broadcast_to([w.dim(0)]), ids, iota(count, ids) + 1)
    zeros = graph.literal(0, g.dtype).broadcast_to([count + 1, width])
    return WeightGradient(Scatter(mode="add")(zeros, Gather()(rows, ids), terms), rows)


def _scatters_in(g: SDVariable) -> list[Node] | None:
    """If `g` is a sum of rows that are scattered over zeros, the nodes that scatter them."""
    scatters, pending = [], [g]
    while pending:
        match (x := pending.pop()).producer:
            case Node(op=ZerosLike()):
                pass
            case Node(op=Add(), inputs=[a, b]) if a.shape == b.shape:
                pending += b, a
            case Node(op=Scatter(axis=0 | -2, batch_axes=0, mode="add")) as node:
                scatters.append(node)
                pending.append(node.inputs[0])
            case Node(op=Gradient() as op) as node if _takes_indices(node):
                try:
                    pending.append(op.expand(node.inputs)[node.outputs.index(x)])
                except NotKnownYetError:
                    return None
            case _:
                return None
    return scatters


def _takes_indices(node: Node) -> bool:
    return any(x.dtype.kind in "iu" for x in node.inputs)
