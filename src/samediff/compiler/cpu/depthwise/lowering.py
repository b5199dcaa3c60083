"""Recognises the contractions that `convolve` and `weight_gradient` build."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

from samediff.compiler.cpu.depthwise.strips import MOST_ROW_TAPS, MOST_TAPS, Strips
from samediff.compiler.cpu.target import Target
from samediff.compiler.ir.ops import Depthwise, DepthwiseSums, RowMajor
from samediff.core.dtypes import FLOAT32, FLOAT64
from samediff.core.sizes import Shape, ceildiv, maximum, minimum
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.shapes import Permute, move_axis
from samediff.ops.primitives.windows import Unfold

_STRIPS_PER_PART, _MOST_PARTS = 16, 32
# Beyond those parts, more come only so that no running total is long enough to lose digits.
_MOST_STRIPS_PER_PART = 512


class Convolved(NamedTuple):
    """Zero-padded windows on [group, batch, *sizes, channel] images."""

    images: SDVariable
    windows: Unfold
    before: Shape
    counts: Shape
    # Whether the taps are summed. In a weight gradient, the pixels are.
    is_forward: bool


def windows_in(a: SDVariable) -> Node | None:
    """The `Unfold` that `a` is, with its axes in any order."""
    node = a.producer
    if node is not None and isinstance(node.op, Permute):
        node = node.inputs[0].producer
    return node if node is not None and isinstance(node.op, Unfold) else None


def convolution_in(op: Contract, a: SDVariable, b: SDVariable) -> Convolved | None:
    node = windows_in(a)
    if node is None or a.producer is None:
        return None
    unfold, (x, before, counts) = cast(Unfold, node.op), node.inputs
    rank = len(unfold.axes)
    pixel, window = range(1, rank + 2), (*range(rank + 3, 2 * rank + 3), rank + 2)
    is_forward = a.producer.op == Permute((0, *pixel, *window))
    if not (
        (is_forward or a.producer.op == Permute((0, *window, *pixel)))
        and (op, b.ndim, b.dims[:-1])
        == (Contract(1, rank + 1), rank + 3, a.dims[:1] + a.dims[rank + 2 :])
        and unfold.axes == tuple(pixel[1:])
        and not unfold.fill
    ):
        return None
    sizes = before.tensor_type.as_sizes(), counts.tensor_type.as_sizes()
    return Convolved(x, unfold, *sizes, is_forward)


def lower_depthwise(
    target: Target, op: Contract, a: SDVariable, b: SDVariable
) -> SDVariable | None:
    if a.dtype not in (FLOAT32, FLOAT64) or (found := convolution_in(op, a, b)) is None:
        return None
    x, windows, before, counts, is_forward = found
    groups, members, columns = x.fixed_dim(0), x.fixed_dim(-1), b.fixed_dim(-1)
    lanes = target.lanes(x.dtype)
    if not (
        0 < columns < lanes <= groups * members
        and (members == 1 or (members == columns and lanes % members == 0))
        and windows.kernel[-1] * members <= MOST_ROW_TAPS
        and 1 < math.prod(windows.kernel) <= MOST_TAPS
    ):
        return None

    def by_channel(y: SDVariable) -> SDVariable:
        """[group, ..., column] as [..., channel]. An image's one channel is repeated."""
        y = move_axis(y.broadcast_to([*y.sizes[:-1], columns]), 0, -2)
        return y.reshape([*y.sizes[:-2], groups * columns])

    strips = Strips(windows, x.dims[1], before, counts, members)
    images = by_channel(x).expand_dims(0)
    if is_forward:
        y = Depthwise(strips)(images, RowMajor()(by_channel(b)))
    else:
        parts = minimum(ceildiv(strips.count, _STRIPS_PER_PART), _MOST_PARTS)
        parts = maximum(parts, ceildiv(strips.count, _MOST_STRIPS_PER_PART))
        sums = DepthwiseSums(parts, strips)(images, by_channel(b).expand_dims(0))
        y = sums.sum(0)
    return move_axis(y.reshape([*y.sizes[:-1], groups, columns]), -2, 0)
