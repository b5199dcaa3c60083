"""Decides which convolutions go to the Winograd generator, and transforms their weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from samediff.compiler.buffers import estimate
from samediff.compiler.kernels.tile import Tile
from samediff.compiler.kernels.toom_cook import Filtering
from samediff.compiler.lowered_ops import RowMajor, Winograd
from samediff.compiler.machine.target import Target
from samediff.compiler.packing import in_panels, windows_in
from samediff.core.dtypes import FLOAT32
from samediff.core.sizes import Size
from samediff.graph.variable import SDVariable
from samediff.ops.contraction import Contract
from samediff.ops.shapes import Permute, move_axis
from samediff.ops.windows import Unfold

# Costs, in the time of one multiply-add of a tile: to transform one channel at one point, to
# bring one weight from main memory, and to make one transformed weight.
_TRANSFORM_COST = 9
_FETCH_COST = 12
_WEIGHT_COST = 40
# Rounding errors grow with the points of a patch. This many are 6 by 6 by 6.
_MOST_POINTS = 216


def lower_to_winograd(
    target: Target, training: bool, op: Contract, a: SDVariable, b: SDVariable
) -> SDVariable | None:
    node = windows_in(a)
    if node is None or a.dtype != FLOAT32 or b.tensor_type.static_shape is None:
        return None
    unfold, (x, before, counts) = cast(Unfold, node.op), node.inputs
    rank = len(unfold.axes)
    patches = Permute((*range(rank + 2), *range(rank + 3, 2 * rank + 3), rank + 2))
    is_plain_convolution = (
        (a.producer and a.producer.op, op, b.ndim) == (patches, Contract(1, rank + 1), rank + 3)
        and unfold.axes == tuple(range(2, rank + 2))
        and set(unfold.strides + unfold.dilations) == {1}
        and not unfold.fill
        and (x.dims[0], x.dims[-1]) == (b.dims[0], b.dims[-2])
    )
    channels, columns = b.fixed_dim(-2), b.fixed_dim(-1)
    if not is_plain_convolution or min(channels, columns) < target.lanes(FLOAT32):
        return None
    sizes = counts.tensor_type.as_sizes()
    filterings = _cheapest(unfold.kernel, [x.dims[1], *sizes], channels, columns, training)
    if filterings is None:
        return None
    tile = Tile.for_columns(target, FLOAT32, columns)
    winograd = Winograd(tile, filterings, before.tensor_type.as_sizes(), sizes, columns)
    return winograd(x, _transformed(b, filterings, tile))


def _cheapest(
    kernel: Sequence[int], shape: Sequence[Size], channels: int, columns: int, training: bool
) -> tuple[Filtering, ...] | None:
    """The filterings that beat the direct convolution by most, if any does."""
    # Open sizes are taken to be a few images of moderate size.
    batch, *counts = (
        size if isinstance(size, int) else max(estimate(size), 28) if axis else 4
        for axis, size in enumerate(shape)
    )
    weights = channels * columns
    best, least = (
        None,
        0.9 * math.prod(kernel) * weights * max(batch * math.prod(counts), _FETCH_COST),
    )
    for most_products in (4, 6):
        filterings = [f for taps in kernel if (f := Filtering.longest(taps, most_products))]
        points = math.prod(filtering.products for filtering in filterings)
        if len(filterings) == len(kernel) and 1 < points <= _MOST_POINTS:
            patches = batch * math.prod(-(-n // f.outputs) for n, f in zip(counts, filterings))
            per_weight = math.hypot(patches, _FETCH_COST) + _WEIGHT_COST * training
            transforms = patches * (channels + columns) * len(kernel) * _TRANSFORM_COST
            if (cost := points * (weights * per_weight + transforms)) < least:
                best, least = tuple(filterings), cost
    return best


def _transformed(b: SDVariable, filterings: Sequence[Filtering], tile: Tile) -> SDVariable:
    """[group, *kernel, channel, column] as [group, point, panel, channel, tile.columns]."""
    matrix = functools.reduce(np.kron, (filtering.filter_matrix() for filtering in filterings))
    panels = move_axis(in_panels(b, b.ndim - 1, tile.columns), -2, -3)
    by_tap = move_axis(panels, 0, len(filterings))
    matrix = matrix.reshape(-1, *(filtering.taps for filtering in filterings))
    by_point = Contract(0, len(filterings))(b.graph.literal(matrix, b.dtype), by_tap)
    return RowMajor()(move_axis(by_point, 0, 1))
