"""Rounds a matrix so that its layer's results change least.

Weights are rounded one input at a time, and those still to come make up for the error so far
(GPTQ, in the form that needs only a Cholesky factor). All arrays have a leading axis of groups.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import FLOAT32, Array, DataType

# Without VNNI, x86 adds the products of two neighbouring weights and their activations in 16 bits.
# That cannot saturate while the two weights sum to no more than this, of either sign.
PAIR_LIMIT = 128
# Ten times what GPTQ takes. It costs nothing on data like that seen, and helps on other data.
_LEAST_DAMPING = 0.1
_PANEL = 64
# So many weights stay in the cache while their ranges are searched.
_PIECE = 2**16
# The ranges that are tried, as shares of that which cuts nothing off.
_CHANNEL_RANGES = (1, 0.98, 0.95, 0.9, 0.83, 0.75)
_BLOCK_RANGES = {4: (1.04, 1, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8), 8: (1.004,)}
_TINY = 1e-30


class Format(NamedTuple):
    """With a `block`, so many weights along K share a float16 scale and a zero point.

    Otherwise each output has a float32 scale, and the codes are signed.
    """

    bits: int
    block: int = 0
    is_paired: bool = False

    @property
    def ends(self) -> tuple[int, int]:
        return (0, 2**self.bits - 1) if self.block else (-127, 127)

    @property
    def dtype(self) -> DataType:
        return np.dtype(np.uint8 if self.block else np.int8)

    def bits_per_weight(self, depth: int) -> float:
        if self == FLOAT:
            return self.bits
        return self.bits + ((16 + self.bits) / self.block if self.block else 32 / depth)

    def steps(self, weights: Array) -> Array:
        """The least that cut nothing off, as [groups, blocks, N]."""
        if self.block:
            low, high = _ranges(_in_blocks(weights, self.block))
            return np.asarray((high - low)[:, :, 0] / self.ends[1])
        steps = np.abs(weights).max(1, keepdims=True) / self.ends[1]
        if self.is_paired and weights.shape[1] > 1:
            sums = weights[:, :-1:2] + weights[:, 1::2]
            steps = np.maximum(steps, np.abs(sums).max(1, keepdims=True) / PAIR_LIMIT)
        return np.asarray(steps)

    def __str__(self) -> str:
        if self == FLOAT:
            return "float"
        return f"{self.bits} bits" + (f" in blocks of {self.block}" if self.block else "")


FLOAT, BYTES, PAIRED_BYTES = Format(32), Format(8), Format(8, is_paired=True)


class Codes(NamedTuple):
    """A weight is (code - zero) * scale. Scales and zero points are [groups, blocks, N]."""

    format: Format
    codes: Array
    scales: Array
    zeros: Array

    @property
    def values(self) -> Array:
        blocks = _in_blocks(self.codes, self.format.block or self.codes.shape[1])
        values = (blocks - self.zeros[:, :, None]) * self.scales[:, :, None]
        return np.asarray(values.reshape(self.codes.shape))


class Curvature:
    """A layer's inputs as rounding sees them: their Gram matrix, from so many rows."""

    def __init__(self, gram: Array, rows: float = math.inf) -> None:
        depth = gram.shape[1]
        diagonal = np.maximum(np.einsum("gkk->gk", gram), 0).astype(np.float64)
        typical = np.sqrt(diagonal).mean(1, keepdims=True) ** 2  # which outliers hardly move
        typical[typical < _TINY] = 1
        # The fewer the rows, the less it can be believed that some directions do not matter.
        damping = _LEAST_DAMPING + depth / rows
        extra = damping * (diagonal + typical) / 2
        self.diagonal = ((diagonal + extra) / typical).astype(FLOAT32)
        # The last are rounded first, when most others are left to make up for them.
        self._order = order = np.argsort(self.diagonal.mean(0), kind="stable")
        ordered = gram.take(order, 1).take(order, 2).astype(np.float64)
        ordered[:, np.arange(depth), np.arange(depth)] += extra[:, order]
        self._factor = np.linalg.cholesky(ordered).astype(FLOAT32)

    @property
    def uncompensated(self) -> float:
        """What is left of the error that rounding to the nearest code would make."""
        return float(np.sum(np.einsum("gkk->gk", self._factor) ** 2) / np.sum(self._factor**2))

    def correction(self, one: Array, other: Array) -> Array:
        """The change of weights that best explains an error, by least squares.

        Each argument is the product of the inputs and the error in one half of the data. A
        direction counts as far as the halves agree on it. The rest would not hold for new data.
        """
        inverse = _inverse_of_triangle(self._factor)
        a, b = (inverse @ half.take(self._order, 1) for half in (one, other))
        total = a + b
        agreed, power = (np.einsum("gkn,gkn->k", *pair) for pair in ((a, b), (total, total)))
        total *= np.clip(4 * agreed / (power + _TINY), 0, 1)[:, None]
        return np.asarray((inverse.mT @ total).take(np.argsort(self._order), 1))

    def rounded(self, weights: Array, format: Format, least_scale: Array | float = 0) -> Codes:
        if format == FLOAT:
            return nearest(weights, format)
        scales, zeros = _searched(weights, format, self.diagonal)
        scales = np.maximum(scales, least_scale, dtype=FLOAT32)
        depth, (low, high) = weights.shape[1], format.ends
        shares = (self._factor / np.einsum("gkk->gk", self._factor)[:, None]).mT.copy()
        # Each row turns from the weights into their errors.
        errors, codes = weights.take(self._order, 1), np.zeros(weights.shape, np.int16)
        for stop in range(depth, 0, -_PANEL):
            start = max(stop - _PANEL, 0)
            wanted = errors[:, start:stop] + shares[:, start:stop, stop:] @ errors[:, stop:]
            for i in reversed(range(start, stop)):
                k, carried = (
                    self._order[i],
                    shares[:, i : i + 1, i + 1 : stop] @ errors[:, i + 1 : stop],
                )
                block = k // (format.block or depth)
                scale, zero = scales[:, block], zeros[:, block]
                code = np.rint((wanted[:, i - start] + carried[:, 0]) / scale) + zero
                if format.is_paired and (k ^ 1) < depth:
                    partner = codes[:, k ^ 1]
                    code = np.minimum(np.maximum(code, -PAIR_LIMIT - partner), PAIR_LIMIT - partner)
                codes[:, k] = code = np.minimum(np.maximum(code, low), high)
                errors[:, i] -= (code - zero) * scale
        return Codes(format, codes.astype(format.dtype), scales, zeros)


def nearest(weights: Array, format: Format, least_scale: Array | float = 0) -> Codes:
    """For weights whose inputs are unknown, so that none can make up for another."""
    if format == FLOAT:
        ones = np.ones_like(weights[:, :1])
        return Codes(format, weights, ones, np.zeros_like(ones))
    scales, zeros = _searched(weights, format, np.ones(weights.shape[:2], FLOAT32))
    scales = np.maximum(scales, least_scale, dtype=FLOAT32)
    steps = _in_blocks(weights, format.block or weights.shape[1]) / scales[:, :, None]
    codes = (np.rint(steps) + zeros[:, :, None]).clip(*format.ends).reshape(weights.shape)
    if format.is_paired:
        partners = codes[:, :-1:2]
        codes[:, 1::2] = codes[:, 1::2].clip(-PAIR_LIMIT - partners, PAIR_LIMIT - partners)
    return Codes(format, codes.astype(format.dtype), scales, zeros)


def _inverse_of_triangle(lower: Array) -> Array:
    """By halves, in an eighth of the arithmetic of a general inverse."""
    if (size := lower.shape[1]) <= _PANEL:
        return np.linalg.inv(lower)
    half, inverse = size // 2, np.zeros_like(lower)
    top = inverse[:, :half, :half] = _inverse_of_triangle(lower[:, :half, :half])
    bottom = inverse[:, half:, half:] = _inverse_of_triangle(lower[:, half:, half:])
    inverse[:, half:, :half] = -bottom @ lower[:, half:, :half] @ top
    return inverse


def _in_blocks(weights: Array, block: int) -> Array:
    return weights.reshape(len(weights), -1, block, weights.shape[2])


def _ranges(blocks: Array) -> tuple[Array, Array]:
    return blocks.min(2, keepdims=True, initial=0), blocks.max(2, keepdims=True, initial=0)


def _searched(weights: Array, format: Format, importance: Array) -> tuple[Array, Array]:
    """The scales and zero points with which rounding to the nearest code would lose least."""
    groups, depth, count = weights.shape
    if count > (width := max(_PIECE // (groups * depth), 64)):
        pieces = (weights[:, :, at : at + width] for at in range(0, count, width))
        scales, zeros = zip(*(_searched(piece, format, importance) for piece in pieces))
        return np.concatenate(scales, 2), np.concatenate(zeros, 2)
    blocks = _in_blocks(np.ascontiguousarray(weights), format.block or depth)
    importance = importance.reshape(groups, -1, 1, blocks.shape[2])
    (low, high), tried = format.ends, []
    for scale, zero in _grids(blocks, format):
        steps = blocks / scale
        kept = np.minimum(np.maximum(np.rint(steps), low - zero), high - zero)
        if format.is_paired and depth > 1:
            sums = kept[:, :, :-1:2] + kept[:, :, 1::2]
            excess = (sums - np.clip(sums, -PAIR_LIMIT, PAIR_LIMIT)) / 2
            kept[:, :, : depth // 2 * 2] -= excess.repeat(2, 2)
        steps -= kept
        tried.append((importance @ np.square(steps, out=steps) * scale**2, scale, zero))
    errors, scales_tried, zeros_tried = map(np.array, zip(*tried))
    best = errors.argmin(0)[None]
    scale, zero = (np.take_along_axis(x, best, 0)[0, :, :, 0] for x in (scales_tried, zeros_tried))
    return scale, zero


def _grids(blocks: Array, format: Format) -> Iterator[tuple[Array, Array]]:
    """Scales and zero points to try. A narrower range has finer steps, and cuts more off."""
    if not format.block:
        steps = format.steps(blocks[:, 0])[:, None]
        steps[steps < _TINY] = steps.max() + _TINY
        for share in _CHANNEL_RANGES:
            yield steps * share, np.zeros_like(steps)
        return
    (low, high), top, half = _ranges(blocks), format.ends[1], np.finfo(np.float16)
    for share in _BLOCK_RANGES[format.bits]:
        scale = np.clip((high - low) * (share / top), half.smallest_subnormal, half.max)
        scale = scale.astype(np.float16).astype(FLOAT32)
        yield scale, np.clip(np.rint((top - (low + high) / scale) / 2), 0, top)
