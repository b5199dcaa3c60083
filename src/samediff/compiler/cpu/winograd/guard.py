"""Keeps a Winograd transform's rounding errors away from results that never read their cause.

Every result of a patch is a sum of the products at all its points, in which the inputs outside the
result's own window cancel. So its error is relative to the largest of those products, and a NaN or
an infinity spoils the whole patch. A result that is too small to be told from that error is
computed again directly. That leaves a window of zeros exactly zero, and on ordinary data happens to
about one result in a hundred thousand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from samediff.compiler.cpu.winograd.toom_cook import Filtering, Stage
from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import FLOAT32, INT32, INT64

# Results this much smaller than their neighbours have lost as many bits, and may lose no more.
_LEAST_SHARE = 2.0**-6
# What rounding leaves of a true zero, with room to spare, before the transforms amplify it.
_NOISE = 2.0**-21
# Chance seldom makes the products of one column this much smaller than those of another.
_ORDINARY_SPREAD = 2.0**-10
# A patch whose largest input has an exponent so far above that of the others holds an outlier.
_ORDINARY_OCTAVES = 8
# Products within this factor of overflow may overflow on the way back.
_HEADROOM = 2.0**12


def magnitude(x: Value) -> Value:
    """As an integer, so that a NaN is the largest of all."""
    return x.bits_as(INT32) & 0x7FFFFFFF


class Guard:
    """For one patch and a vector of columns, given the products at its telling points."""

    def __init__(
        self, filterings: Sequence[Filtering], stage: Stage, products: Iterable[Value]
    ) -> None:
        largest = functools.reduce(Value.max, map(magnitude, products))
        gain = math.prod(filtering.gain(stage) for filtering in filterings)
        growth = math.prod(filtering.error_growth(stage) for filtering in filterings)
        self._largest, beyond = largest, largest.bits_as(FLOAT32) * _HEADROOM
        self._noise = largest.bits_as(FLOAT32) * (_NOISE * growth / gain) + (beyond - beyond)
        self._least = largest.reduced(Value.max).bits_as(FLOAT32) * (_LEAST_SHARE / gain)

    @property
    def outliers(self) -> Value:
        """The columns whose products are far larger than those of some other that has any."""
        smallest = (
            (self._largest - 1).bits_as(np.dtype(np.uint32)).reduced(Value.min).bits_as(FLOAT32)
        )
        return self._largest.bits_as(FLOAT32) * _ORDINARY_SPREAD > smallest

    @property
    def is_finite(self) -> Value:
        return ~self._noise.ne(self._noise).any()

    def may_be_noise(self, result: Value) -> Value:
        """For each column, whether it could be what rounding has left of a zero."""
        return ~(result.intrinsic("fabs") >= self._noise)

    def is_small(self, result: Value) -> Value:
        """For each column, whether it is small beside its patch."""
        return ~(result.intrinsic("fabs") >= self._least)

    def is_dwarfed(self, result: Value) -> Value:
        """Whether all columns are small beside their patch. A single one often is, by chance."""
        return ~(result.intrinsic("fabs") >= self._least).any()


def has_outlier(k: KernelBuilder, peaks: Pointer, stride: int, patches: Value, lanes: int) -> Value:
    """For some channels, 1 if a patch stands out, by the `magnitude` of each one's largest input.

    Patches of zeros do not count, and so few that nothing is ordinary among them all stand out.
    """
    top, total, count = (k.variable(k.constant(0, INT32).splat(lanes)) for _ in range(3))
    with k.loop(patches) as row:
        exponent = (peaks + row * stride).load(lanes) >> 23
        top.value = top.value.max(exponent)
        total.value += exponent
        count.value += exponent.min(1)
    stands_out = (top.value - _ORDINARY_OCTAVES) * count.value > total.value
    return (stands_out | (count.value < 3)).select(count.value.min(1), 0)


@functools.cache
def window_product(target: Target, columns: int, has_mask: bool = False) -> Function:
    """(result, pixels, weights, taps, channels, skips): one window times [channel, tap, column].

    `pixels` holds the address of each tap's channels. If it `skips`, the weights are finite, and
    pixels of zeros are passed over: beside a masked region most are. If it `has_mask`, a last
    argument says which of [channel, tap] count.
    """
    k = CheckedBuilder(target, *[POINTER] * 3, *[INT64] * 3, *[POINTER] * has_mask)
    result, weights = Pointer(k.parameters[0], FLOAT32), Pointer(k.parameters[2], FLOAT32)
    pixels, (taps, channels, skips) = Pointer(k.parameters[1], POINTER), k.parameters[3:6]
    lanes = target.lanes(FLOAT32)
    totals = [k.variable(k.constant(0, FLOAT32).splat(columns)) for _ in range(2)]
    with k.loop(taps) as tap:
        pixel, bits = Pointer(pixels[tap], FLOAT32), k.variable(k.constant(0, INT32).splat(lanes))
        with k.loop(0, channels, lanes) as channel:
            bits.value |= magnitude((pixel + channel.min(channels - lanes)).load(lanes))
        with k.when(bits.value.ne(0).any() | skips.eq(0)), k.loop(channels) as channel:
            row = (weights + (channel * taps + tap) * columns).load(columns)
            element = pixel[channel]
            if has_mask:
                is_real = Pointer(k.parameters[6], BYTE)[channel * taps + tap].ne(0)
                element = is_real.select(element, 0.0)
            # The totals take turns, so that neither waits for its last multiply-add.
            first, second = (total.value for total in totals)
            totals[0].value, totals[1].value = second, row.multiply_add(element, first)
    result.store(totals[0].value + totals[1].value)
    return k.finish()
