"""Rewrites that give threads more to share."""

from __future__ import annotations

from samediff.compiler.buffers import estimate_count
from samediff.compiler.lowered_ops import Stored
from samediff.graph.variable import SDVariable
from samediff.ops.reductions import Reduce
from samediff.transforms.rewriting import Replacement, rewrite

_LEAST_ELEMENTS = 2**15
_LEAST_PARTS = 8


@rewrite(Reduce)
def share_out_reduction(op: Reduce, x: SDVariable) -> Replacement:
    """Threads share results, so a long reduction to a single one first reduces each row."""
    axes = op.require_axes(op.axes, x.dims)
    sizes = [estimate_count([size]) for size in x.dims]
    is_total = all(size == 1 for axis, size in enumerate(x.dims) if axis not in axes)
    if not is_total or x.dtype.itemsize < 4 or estimate_count(x.dims) < _LEAST_ELEMENTS:
        return None
    kept = next((axis for axis, size in enumerate(sizes) if size >= _LEAST_PARTS), None)
    if kept is None or estimate_count(x.dims) < _LEAST_PARTS * sizes[kept]:
        return None
    others = tuple(axis for axis in axes if axis != kept)
    return op(Stored()(op.replace(axes=others, keepdims=True)(x)))
