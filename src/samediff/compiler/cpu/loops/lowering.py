"""Rewrites of long reductions that give threads more to share."""

from __future__ import annotations

from samediff.compiler.ir.buffers import estimate_count
from samediff.compiler.ir.ops import Stored
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.reductions import Reduce
from samediff.transforms.rewriting import Replacement, rewrite

_LEAST_ELEMENTS = 2**15
_LEAST_PARTS = 8
# A block has about this many rows: few enough to stay in cache while each vector of it is summed.
_BLOCK_ROWS = range(32, 257)
# More results than this are work for all threads, and their blocks would take too much memory.
_MOST_COLUMNS = 2**13


@rewrite(Reduce)
def share_out_reduction(op: Reduce, x: SDVariable) -> Replacement:
    """Threads share results, so a long reduction to a single one first reduces each row."""
    axes = op.require_axes(op.axes, x.dims)
    sizes = [estimate_count([size]) for size in x.dims]
    is_total = all(size == 1 for axis, size in enumerate(x.dims) if axis not in axes)
    # Dynamic dimensions multiply beyond any guess, and Ctrl-C gets through only between results.
    open_sizes = sum(not isinstance(size, int) for size in x.dims)
    is_long = open_sizes > 1 or estimate_count(x.dims) >= _LEAST_ELEMENTS
    if not is_total or not is_long or x.dtype.itemsize < 4:
        return None
    kept = next((axis for axis, size in enumerate(sizes) if size >= _LEAST_PARTS), None)
    if kept is None or estimate_count(x.dims) < _LEAST_PARTS * sizes[kept]:
        return None
    others = tuple(axis for axis in axes if axis != kept)
    return op(Stored()(op.replace(axes=others, keepdims=True)(x)))


@rewrite(Reduce)
def reduce_in_blocks(op: Reduce, x: SDVariable) -> Replacement:
    """A long reduction down columns, such as a bias's gradient, first reduces blocks of rows.

    Otherwise few threads would have work, and each would go through all the memory.
    """
    axes = [axis for axis in sorted(op.require_axes(op.axes, x.dims)) if x.dims[axis] != 1]
    if (
        axes in ([], [x.ndim - 1])
        or x.dtype.itemsize < 4
        or (x.producer is not None and isinstance(x.producer.op, Stored))
        or estimate_count(x.dims) < _LEAST_ELEMENTS
        or (terms := estimate_count([x.dims[axis] for axis in axes])) < 4 * _BLOCK_ROWS[-1]
        or estimate_count(x.dims) > terms * _MOST_COLUMNS
    ):
        return None
    block: list[int] = []
    while estimate_count([x.dims[axis] for axis in block]) < _BLOCK_ROWS[0]:
        block.append(axes.pop())
    if axes:
        return op(Stored()(op.replace(axes=block, keepdims=True)(x)))
    # The outermost axis is needed too, so it is cut in two.
    axis, inner = block[-1], estimate_count([x.dims[axis] for axis in block[:-1]])
    rows = (n for n in range(2, _BLOCK_ROWS.stop) if n * inner in _BLOCK_ROWS)
    if (length := next((n for n in rows if x.dims[axis] % n == 0), None)) is None:
        return None
    sizes = list(x.sizes)
    sizes[axis : axis + 1] = x.dim(axis) // length, length
    parts = op.replace(axes=[a + 1 for a in block], keepdims=True)(x.reshape(sizes))
    return op(Stored()(parts.squeeze([axis + 1])))
