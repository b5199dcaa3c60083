"""Decides which convolutions and weight gradients use Winograd's filtering, and arranges that."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from samediff.compiler.cpu.depthwise.lowering import convolution_in
from samediff.compiler.cpu.gemm.inner_loop import Tile
from samediff.compiler.cpu.gemm.lowering import in_panels
from samediff.compiler.cpu.target import Target
from samediff.compiler.cpu.winograd.patches import Patches
from samediff.compiler.cpu.winograd.toom_cook import Filtering
from samediff.compiler.cpu.winograd.weight_gradient import part_count
from samediff.compiler.ir.buffers import estimate
from samediff.compiler.ir.ops import RowMajor, TiledContract, Winograd, WinogradSums
from samediff.core.dtypes import FLOAT32
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.slicing import narrow
from samediff.ops.primitives.windows import Unfold

# Costs, in the time of one multiply-add of a tile: to transform one channel at one point along
# one axis, to move one number to or from main memory, and to make one transformed weight.
_TRANSFORM_COST = 9
_MEMORY_COST = 12
_WEIGHT_COST = 40
# Rounding errors grow with the points of a patch. This many are 6 by 6 by 6.
_MOST_POINTS = 216


def lower_to_winograd(
    target: Target, training: bool, op: Contract, a: SDVariable, b: SDVariable
) -> SDVariable | None:
    if a.dtype != FLOAT32 or (found := convolution_in(op, a, b)) is None:
        return None
    x, unfold, offsets, sizes, is_forward = found
    if set(unfold.strides) != {1}:
        return None
    rank = len(unfold.axes)
    channels, columns = x.fixed_dim(-1), b.fixed_dim(-1)
    if min(channels, columns) < target.lanes(FLOAT32):
        return None

    def cost_per_point(patches: int) -> float:
        transforms = patches * (channels + columns) * rank * _TRANSFORM_COST / (channels * columns)
        if is_forward:
            return math.hypot(patches, _MEMORY_COST) + _WEIGHT_COST * training + transforms
        return patches + _TRANSFORM_COST + transforms

    # Open sizes are taken to be a few images of moderate size.
    batch = x.dims[1] if isinstance(x.dims[1], int) else 4
    guessed = [size if isinstance(size, int) else max(estimate(size), 28) for size in sizes]
    filterings = _cheapest(unfold, batch, guessed, cost_per_point)
    if filterings is None:
        return None
    tile = Tile.for_columns(target, FLOAT32, columns)
    patches = Patches(filterings, x.dims[1], sizes, offsets, unfold.dilations)
    return (_convolved if is_forward else _weight_gradient)(tile, patches, x, b)


def _cheapest(
    windows: Unfold, batch: int, counts: Sequence[int], cost_per_point: Callable[[int], float]
) -> tuple[Filtering, ...] | None:
    """The filterings that beat the direct way by most, if any does. Costs are for one weight."""
    kernel = windows.kernel
    best, least = None, 0.9 * math.prod(kernel) * max(batch * math.prod(counts), _MEMORY_COST)
    for most_products in (4, 6, 8):
        filterings = [f for taps in kernel if (f := Filtering.longest(taps, most_products))]
        points = math.prod(filtering.products for filtering in filterings)
        if len(filterings) == len(kernel) and 1 < points <= _MOST_POINTS:
            patches = Patches(tuple(filterings), batch, tuple(counts), (), windows.dilations)
            if (cost := points * cost_per_point(estimate(patches.count))) < least:
                best, least = tuple(filterings), cost
    return best


def _convolved(tile: Tile, patches: Patches, images: SDVariable, weights: SDVariable) -> SDVariable:
    """`weights` are [group, *kernel, channel, column]."""
    rank = len(patches.filterings)
    matrix = functools.reduce(np.kron, (f.filter_matrix() for f in patches.filterings))
    panels = in_panels(weights, weights.ndim - 1, tile.columns)
    # The taps are packed as the transform's own product wants them, so one copy serves both.
    taps = RowMajor()(panels.permute([0, rank + 2, rank + 1, *range(1, rank + 1), rank + 3]))
    outer = [taps.fixed_dim(axis) for axis in range(3)]
    transform = TiledContract(tile, 0, 1, math.prod(outer) * tile.columns)
    by_point = transform(matrix.astype(FLOAT32), taps).reshape([-1, *outer, tile.columns])
    winograd = Winograd(tile, patches, weights.fixed_dim(-1))
    return winograd(images, RowMajor()(move_axis(by_point, 0, 1)), taps)


def _weight_gradient(
    tile: Tile, patches: Patches, images: SDVariable, grad: SDVariable
) -> SDVariable:
    columns = grad.fixed_dim(-1)
    sums = WinogradSums(part_count(patches, images.fixed_dim(-1), columns), tile, patches)
    return narrow(sums(images, grad), -1, 0, columns).sum(1)
