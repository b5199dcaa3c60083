"""A strided convolution as one of stride 1, so that Winograd's filtering can serve it.

The pixels within a stride become channels. An 11 by 11 kernel of stride 4 on three channels is
then 3 by 3 on 48, and the taps that round it up to 12 by 12 are zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from samediff.compiler.ir.ops import RowMajor, Stored
from samediff.core.dtypes import Array
from samediff.core.sizes import Shape
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.windows import Unfold

# The share of the taps that must be real. A 3 by 3 kernel of stride 2 has less, and gains nothing.
_LEAST_REAL = 0.6


def phase_kernel(windows: Unfold) -> tuple[int, ...]:
    return tuple(-(-taps // stride) for taps, stride in zip(windows.kernel, windows.strides))


def suits_phases(windows: Unfold, counts: Shape) -> bool:
    """Two taps make transformed weights so large that the images must be known to repay them."""
    kernel = phase_kernel(windows)
    least = 2 if all(isinstance(count, int) for count in counts) else 3
    is_full = math.prod(windows.kernel) >= _LEAST_REAL * math.prod((*kernel, *windows.strides))
    return set(windows.dilations) == {1} and min(kernel) >= least and is_full


def phase_images(
    windows: Unfold, x: SDVariable, before: Sequence[Dim], counts: Sequence[Dim]
) -> SDVariable:
    """[group, batch, *sizes, channel], of which the windows then cover all, with no padding."""
    sizes = [count + (taps - 1) for count, taps in zip(counts, phase_kernel(windows))]
    return RowMajor()(_in_phases(x, windows.axes, windows.strides, before, sizes))


def phase_weights(windows: Unfold, w: SDVariable) -> SDVariable:
    """[group, *kernel, channel, column]."""
    rank = len(windows.axes)
    return _in_phases(w, range(1, rank + 1), windows.strides, [0] * rank, phase_kernel(windows))


def real_taps(windows: Unfold, channels: int) -> Array:
    """[channel, tap]: false for the zeros, whose product with an infinity must not count."""
    kernel, rank = phase_kernel(windows), len(windows.axes)
    phases, taps = np.split(np.indices([*windows.strides, *kernel]).reshape(2 * rank, -1).T, 2, 1)
    is_real = (taps * windows.strides + phases < windows.kernel).all(1)
    return np.tile(is_real.reshape(-1, math.prod(kernel)), (channels, 1))


def _in_phases(
    x: SDVariable,
    axes: Sequence[int],
    strides: Sequence[int],
    before: Sequence[Dim],
    sizes: Sequence[Dim],
) -> SDVariable:
    """The channels come straight after the `axes`, and each becomes one for every phase."""
    first, end = axes[0], axes[-1] + 1
    outer, (channels, *inner) = x.sizes[:first], x.sizes[end:]
    after = [n * s - low - x.dim(axis) for axis, n, s, low in zip(axes, sizes, strides, before)]
    low, high = ([*[0] * first, *amounts, *[0] * (x.ndim - end)] for amounts in (before, after))
    split = [size for pair in zip(sizes, strides) for size in pair]
    x = Stored()(PadConstant(0)(x, low, high)).reshape([*outer, *split, channels, *inner])
    channel = first + len(split)
    blocks, phases = range(first, channel, 2), range(first + 1, channel, 2)
    x = x.permute([*range(first), *blocks, channel, *phases, *range(channel + 1, x.ndim)])
    return x.reshape([*outer, *sizes, channels * math.prod(strides), *inner])
