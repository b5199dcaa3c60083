"""Lowers a convolution to an implicit GEMM, whose A is a view of the image's windows."""

from __future__ import annotations

import functools
import math
import operator

from samediff.compiler.cpu.gemm.lowering import as_gemm
from samediff.compiler.ir.buffers import estimate
from samediff.compiler.ir.ops import RowMajor, Stored
from samediff.compiler.llvm.storage import is_native, register_type
from samediff.compiler.llvm.target import Target
from samediff.compiler.passes.contractions import as_reduction, is_vector_product
from samediff.core.dtypes import FLOAT32
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, smaller
from samediff.ops.nn.convolution import Convolve, ConvolveWeightGradient, OnWindows
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.slicing import narrow

# With a smaller K, adding up the taps afterwards costs as much as is saved.
_LEAST_K = 32
_MOST_TAPS = 16


def lower_to_implicit_gemm(
    target: Target, op: OnWindows, x: SDVariable, b: SDVariable, *geometry: SDVariable
) -> SDVariable | None:
    contract, a = op.as_product(x, *geometry)
    if not is_native(x.dtype) or register_type(x.dtype) != x.dtype:
        return None
    x.graph.infer_node(contract, [a, b], None)  # leaves its checks for the run
    if is_vector_product(contract, b):
        # A depthwise convolution: its vectors run along the channels, which are the batch here.
        return as_reduction(contract, a, move_axis(RowMajor()(move_axis(b, 0, -1)), -1, 0))
    a = padded_windows(op, x, *geometry)
    return as_gemm(target, contract, a, b, splits_k=isinstance(op, ConvolveWeightGradient))


def padded_windows(
    op: OnWindows,
    x: SDVariable,
    before: SDVariable,
    counts: SDVariable,
    fill: SDVariable | None = None,
) -> SDVariable:
    """A, on an image that is padded with zeros or `fill`: a micro-kernel never asks where it is."""
    if (windows := op.windows).fill is None:
        return op.as_product(x, before, counts)[1]
    low: list[Dim] = [0] * x.ndim
    high = list(low)
    for i, (axis, offset, count) in enumerate(zip(windows.axes, as_dims(before), as_dims(counts))):
        span = (count - 1) * windows.strides[i] + (windows.kernel[i] - 1) * windows.dilations[i] + 1
        low[axis], high[axis] = offset, span * smaller(count, 1) - offset - x.dim(axis)
    pad = PadConstant(0)
    image = pad(x, low, high) if fill is None else pad(x ^ fill, low, high) ^ fill
    # Channels-last makes long runs along K, unless there are hardly any channels to run along.
    # Codes are copied run by run, so even those few are interleaved, once they are padded.
    if estimate(x.dims[-1]) <= 4:
        image = Stored()(image)
    if estimate(x.dims[-1]) > 4 or fill is not None:
        image = RowMajor()(image)
    inside = op.replace(windows=windows.replace(fill=None))
    return inside.as_product(image, [0] * len(windows.axes), counts)[1]


def lower_narrow_convolution(
    target: Target, op: Convolve, x: SDVariable, b: SDVariable, *geometry: SDVariable
) -> SDVariable | None:
    """For a few output channels, such as a picture's three, which leave most of a vector idle.

    Each tap along the last axis gets columns of its own. Those are then shifted and added.
    """
    windows, (before, every_count) = op.windows, geometry
    (*outer, taps), step, columns = windows.kernel, windows.dilations[-1], b.fixed_dim(-1)
    lanes = target.lanes(FLOAT32)
    if not (
        x.dtype == FLOAT32
        and 1 < columns <= lanes // 2
        and 1 < taps <= _MOST_TAPS
        and windows.strides[-1] == 1
        and math.prod(outer) * x.fixed_dim(-1) >= _LEAST_K
    ):
        return None
    last = windows.axes[-1]
    *counts, count = as_dims(every_count)
    reach = count + (taps - 1) * step * smaller(count, 1)
    # Every tap is computed over the whole reach, which a wide dilation makes much longer.
    if isinstance(reach, int) and reach * math.ceil(taps * columns / lanes) >= count * taps:
        return None
    upright = Convolve(windows.replace(kernel=(*outer, 1)))
    weights = move_axis(b, -3, -2).reshape([*b.sizes[:-3], 1, b.dim(-2), taps * columns])
    by_tap = RowMajor()(upright(x, weights, before, [*counts, reach]))
    shares = (narrow(by_tap, -1, tap * columns, columns) for tap in range(taps))
    shifted = (narrow(share, last, tap * step, count) for tap, share in enumerate(shares))
    return functools.reduce(operator.add, shifted)
