"""Rewrites that keep a decoder's cache from being copied or converted as a whole."""

from __future__ import annotations

from samediff.core.dtypes import is_integer
from samediff.core.sizes import Size
from samediff.graph.variable import Node, SDVariable
from samediff.ops.dims import as_number, dim_product
from samediff.ops.primitives.logic import Cast
from samediff.ops.primitives.reductions import ReduceSum
from samediff.ops.primitives.slicing import Concat, Slice
from samediff.transforms.rewriting import Replacement, rewrite
from samediff.transforms.simplify import uniform_value, unwidened


@rewrite(Slice)
def _slice_before_widening(op: Slice, x: SDVariable, *bounds: SDVariable) -> Replacement:
    source = unwidened(x)
    return None if source is None else op(source, *bounds).cast_to(x.dtype)


@rewrite(Cast)
def _narrow_before_joining(op: Cast, x: SDVariable) -> Replacement:
    match x.producer:
        case Node(op=Concat() as concat, inputs=[first, *_] as pieces):
            if (source := unwidened(first)) is not None and source.dtype == op.dtype:
                return concat(*map(op, pieces))
    return None


@rewrite(Slice)
def _take_piece(op: Slice, x: SDVariable, starts: SDVariable, counts: SDVariable) -> Replacement:
    """A slice that undoes a concat, as that of a cache's new rows does."""
    node, first, shape = x.producer, starts.tensor_type.known, counts.tensor_type.known
    if node is None or not isinstance(node.op, Concat) or first is None or shape is None:
        return None
    corner: list[Size] = [0] * x.ndim
    for piece in node.inputs if set(op.steps) == {1} else ():
        if corner == list(first.flat) and piece.dims == tuple(shape.flat):
            return piece
        corner[node.op.axis] += piece.dims[node.op.axis]
    return None


@rewrite(ReduceSum)
def _count_ones(op: ReduceSum, x: SDVariable) -> Replacement:
    """So the length that a mask of ones stands for is a size, and not data."""
    if not is_integer(x.dtype) or uniform_value(x) != 1:
        return None
    axes = op.require_axes(op.axes, x.dims)
    kept = [1 if i in axes else n for i, n in enumerate(x.sizes) if op.keepdims or i not in axes]
    return as_number(dim_product(map(x.dim, axes)), x).broadcast_to(kept)


CACHE_RULES = (_slice_before_widening, _narrow_before_joining, _take_piece, _count_ones)
