"""Rotating and counting the bits of integers."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import INT64, UINT64
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.variable import SDVariable


def _unsigned(x: SDVariable) -> SDVariable:
    """The same bits, in a type whose right shift brings in zeros."""
    return x.cast_to(f"uint{8 * x.dtype.itemsize}")


class RotateLeft(CompositeOp):
    """A left shift in which the bits that leave come back on the right. Any count is allowed."""

    op_name = "cyclic_shift_bits"

    def decompose(self, x: SDVariable, count: SDVariable) -> SDVariable:
        width = 8 * self.require_integer(x.dtype, count.dtype).itemsize
        bits, count = _unsigned(x), _unsigned(count) & (width - 1)
        return ((bits << count) | (bits >> (width - count))).cast_to(x.dtype)


class RotateRight(CompositeOp):
    """A right shift in which the bits that leave come back on the left. Any count is allowed."""

    op_name = "cyclic_rshift_bits"

    def decompose(self, x: SDVariable, count: SDVariable) -> SDVariable:
        return RotateLeft()(x, -count)


class BitsHammingDistance(CompositeOp):
    """How many bits differ, over all elements, as a rank-0 int64."""

    op_name = "bits_hamming_distance"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        self.require_integer(a.dtype, b.dtype)
        # Each step adds neighbouring fields of bits into fields twice as wide.
        counts = _unsigned(a ^ b).cast_to(UINT64)
        for width in (1, 2, 4, 8, 16, 32):
            low_halves = np.uint64((2**64 - 1) // (2**width + 1))
            counts = (counts & low_halves) + ((counts >> width) & low_halves)
        return counts.cast_to(INT64).sum()
