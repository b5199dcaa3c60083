"""Convolutions to a few channels, such as a picture's three, which leave most of a vector idle."""

from __future__ import annotations

import functools
import math
import operator
from typing import cast

from samediff.compiler.cpu.depthwise.lowering import convolution_in, windows_in
from samediff.compiler.cpu.target import Target
from samediff.compiler.ir.ops import RowMajor
from samediff.core.dtypes import FLOAT32
from samediff.graph.variable import Node, SDVariable
from samediff.ops.dims import smaller
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.slicing import narrow

# With fewer terms, adding up the taps afterwards costs as much as is saved.
_LEAST_TERMS = 32
_MOST_TAPS = 16


def lower_narrow_convolution(
    target: Target, op: Contract, a: SDVariable, b: SDVariable
) -> SDVariable | None:
    """Each tap along the last axis gets columns of its own. Those are then shifted and added."""
    if a.dtype != FLOAT32 or (found := convolution_in(op, a, b)) is None or not found.is_forward:
        return None
    x, windows = found.images, found.windows
    (*outer, taps), step, columns = windows.kernel, windows.dilations[-1], b.fixed_dim(-1)
    lanes = target.lanes(FLOAT32)
    if not (
        1 < columns <= lanes // 2
        and 1 < taps <= _MOST_TAPS
        and windows.strides[-1] == 1
        and math.prod(outer) * x.fixed_dim(-1) >= _LEAST_TERMS
    ):
        return None
    last = windows.axes[-1]
    *counts, count = a.sizes[2 : last + 1]
    reach = count + (taps - 1) * step * smaller(count, 1)
    # Every tap is computed over the whole reach, which a wide dilation makes much longer.
    if isinstance(reach, int) and reach * math.ceil(taps * columns / lanes) >= count * taps:
        return None
    before = cast(Node, windows_in(a)).inputs[1]
    patches = windows.replace(kernel=(*outer, 1))(x, before, [*counts, reach])
    weights = move_axis(b, -3, -2).reshape([*b.sizes[:-3], 1, b.dim(-2), taps * columns])
    by_tap = RowMajor()(op(move_axis(patches, last + 1, -1), weights))
    shares = (narrow(by_tap, -1, tap * columns, columns) for tap in range(taps))
    shifted = (narrow(share, last, tap * step, count) for tap, share in enumerate(shares))
    return functools.reduce(operator.add, shifted)
