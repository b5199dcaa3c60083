"""Turns each contraction into the form that its generator wants."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from samediff.compiler.cpu.depthwise.lowering import convolution_in, windows_in
from samediff.compiler.cpu.gemm.inner_loop import Tile
from samediff.compiler.cpu.target import Target
from samediff.compiler.ir.buffers import estimate, estimate_count
from samediff.compiler.ir.ops import RowMajor, Stored, TiledContract
from samediff.compiler.llvm.storage import is_native
from samediff.core.dtypes import INT32, working_type
from samediff.core.sizes import product
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.dims import as_dims, dim_product, smaller
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.padding import PadConstant, pad_axis
from samediff.ops.primitives.shapes import Permute, Reshape, move_axis
from samediff.ops.primitives.slicing import narrow
from samediff.ops.primitives.windows import Unfold
from samediff.transforms.ranges import value_range

# A batch of this many products is work enough for the threads.
_LEAST_ENTRIES = 4
_SHORTEST_PART, _MOST_PARTS = 512, 16


def lower_contraction(
    target: Target, op: Contract, a: SDVariable, b: SDVariable
) -> SDVariable | None:
    a.graph.infer_node(op, [a, b], None)  # leaves its checks for the run
    if not is_native(a.dtype):
        return None
    if (wide := working_type(a.dtype)) != a.dtype:
        return op(a.cast_to(wide), b.cast_to(wide)).cast_to(a.dtype)
    shared = op.batch_axes + op.summed_axes
    shape = [*a.sizes[: a.ndim - op.summed_axes], *b.sizes[shared:]]
    columns = product(b.dims[shared:])
    if columns == 1 or product(b.dims[op.batch_axes : shared]) == 1:
        return _as_reduction(op, a, b)
    is_transposed = _is_transposed(op, a, b)
    a = _without_overhang(_with_even_terms(a))
    if is_transposed and (total := _in_parts(op, a, b)) is not None:
        return total
    tile = Tile.for_columns(
        target, a.dtype, columns, product(a.dims[op.batch_axes : a.ndim - op.summed_axes])
    )
    if target.is_x86 and op.summed_axes == 1 and all(map(_fits_int16, (a, b))):
        a, b, tile = _paired(a, a.ndim - 1), _paired(b, shared - 1), replace(tile, is_paired=True)
    tiled = TiledContract(tile, op.batch_axes, op.summed_axes, columns)
    packed = RowMajor()(move_axis(in_panels(b, shared, tile.columns), -2, op.batch_axes))
    return tiled(a, packed).reshape(shape)


def _is_transposed(op: Contract, a: SDVariable, b: SDVariable) -> bool:
    """Whether it looks like the gradient of some weights."""
    if (found := convolution_in(op, a, b)) is not None:
        return not found.is_forward
    return a.producer is not None and isinstance(a.producer.op, Permute)


def _in_parts(op: Contract, a: SDVariable, b: SDVariable) -> SDVariable | None:
    """A sum that is long beside its result is cut up, so that each thread reads its own samples."""
    batch, first = op.batch_axes, a.ndim - op.summed_axes
    axis = next((axis for axis in range(first, a.ndim) if a.dims[axis] != 1), first)
    rows, columns = estimate_count(a.dims[batch:first]), b.dims[batch + op.summed_axes :]
    most = estimate_count(a.dims[first:]) // max(rows, estimate_count(columns), _SHORTEST_PART)
    if estimate_count(a.dims[:batch]) >= _LEAST_ENTRIES:
        return None
    if isinstance(size := a.dims[axis], int):
        divisors = [n for n in range(2, min(most, _MOST_PARTS) + 1) if size % n == 0]
        sizes: list[Dim] = [divisors[-1], size // divisors[-1]] if divisors else []
    else:
        sizes = [a.dim(axis), 1] if estimate(size) <= most else []
    if not sizes:
        return None

    def cut(x: SDVariable, axis: int) -> SDVariable:
        x = x.reshape([*x.sizes[:axis], *sizes, *x.sizes[axis + 1 :]])
        return move_axis(x, axis, batch)

    each = op.replace(batch_axes=batch + 1)(cut(a, axis), cut(b, axis - first + batch))
    return each.sum(batch)


def in_panels(b: SDVariable, leading_axes: int, width: int) -> SDVariable:
    """[*leading, *columns] as [*leading, panel, width], the last panel filled up with zeros."""
    leading, columns = b.sizes[:leading_axes], dim_product(b.sizes[leading_axes:])
    panels = (columns + width - 1) // width
    b = pad_axis(b.reshape([*leading, columns]), -1, 0, panels * width - columns)
    return b.reshape([*leading, panels, width])


def _fits_int16(x: SDVariable) -> bool:
    return x.dtype == INT32 and all(abs(bound) < 2**15 for bound in value_range(x))


def _paired(x: SDVariable, axis: int) -> SDVariable:
    """Each element of the first half of `axis` in one int32 with its twin from the second."""
    half = (x.dim(axis) + 1) // 2
    x = pad_axis(x, axis, 0, 2 * half - x.dim(axis))
    return (narrow(x, axis, 0, half) & 0xFFFF) | (narrow(x, axis, half, half) << 16)


def _as_reduction(op: Contract, a: SDVariable, b: SDVariable) -> SDVariable:
    """With one column or one term no tile pays, and the loop generator does better."""
    batch, shared = op.batch_axes, op.batch_axes + op.summed_axes
    rows = a.ndim - shared
    if batch == 1 and windows_in(a) is not None:
        # A depthwise convolution: its vectors run along the channels, which are the batch here.
        b = move_axis(RowMajor()(move_axis(b, 0, -1)), -1, 0)
    left = a.reshape([*a.sizes, *[1] * (b.ndim - shared)])
    right = b.reshape([*b.sizes[:batch], *[1] * rows, *b.sizes[batch:]])
    return (left * right).sum(range(batch + rows, a.ndim))


def _with_even_terms(a: SDVariable) -> SDVariable:
    """Axes that were merged out of order need a copy. Asked for here, it joins their producer."""
    match a.producer:
        case Node(op=Permute() as permute, inputs=[x]):
            return permute(_with_even_terms(x))
        case Node(op=Reshape(), inputs=[SDVariable(producer=Node(op=Permute())) as x, _]):
            merges = a.ndim - a.dims.count(1) < x.ndim - x.dims.count(1)
            return RowMajor()(a) if merges else a
    return a


def _without_overhang(a: SDVariable) -> SDVariable:
    """A tile reads without asking where it is, so windows that overhang get a padded image."""
    node = windows_in(a)
    if node is None or (op := cast(Unfold, node.op)).fill is None:
        return a
    x, before, counts = node.inputs
    low: list[Dim] = [0] * x.ndim
    high = list(low)
    for i, (axis, offset, count) in enumerate(zip(op.axes, as_dims(before), as_dims(counts))):
        span = (count - 1) * op.strides[i] + (op.kernel[i] - 1) * op.dilations[i] + 1
        low[axis], high[axis] = offset, span * smaller(count, 1) - offset - x.dim(axis)
    # Channels-last makes long runs of terms, unless there are hardly any channels to run along.
    stored = Stored() if estimate(x.dims[-1]) <= 4 else RowMajor()
    image = stored(PadConstant(op.fill)(x, low, high))
    windows = op.replace(fill=None)(image, [0] * len(op.axes), counts)
    return windows if a.producer is node or a.producer is None else a.producer.op(windows)
