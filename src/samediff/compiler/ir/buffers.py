"""Memory, as the compiler sees it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samediff.core.dtypes import DataType
from samediff.core.sizes import (
    Shape,
    Size,
    Substitution,
    Symbol,
    floordiv,
    maximum,
    minimum,
    product,
    symbols_in,
)

BYTE: DataType = np.dtype(np.uint8)
# The number of threads of a run, for memory of which each thread needs its own.
THREADS = Symbol("threads")
RUN_NUMBER = Symbol("run", signed=True)
# Which tile a fused kernel is at, along each axis. All use the same, so as to share code.
TILE_NUMBERS = tuple(Symbol("tile") for _ in range(6))
# A size that is known only at run time is guessed to be this, in choices that affect only speed.
_TYPICAL_SIZE = 64
_GUESSES = {THREADS: 2} | dict.fromkeys(TILE_NUMBERS, 0)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Dense memory for a tensor. `order` lists its axes from the outermost to the innermost."""

    dtype: DataType
    shape: Shape
    order: tuple[int, ...]
    # The buffer whose memory this one looks at in another shape.
    base: Buffer | None = None

    @property
    def owner(self) -> Buffer:
        return self.base or self

    @classmethod
    def row_major(cls, dtype: DataType, shape: Shape, base: Buffer | None = None) -> Buffer:
        return cls(dtype, shape, tuple(range(len(shape))), base)

    @property
    def is_row_major(self) -> bool:
        axes = [axis for axis in self.order if self.shape[axis] != 1]
        return axes == sorted(axes)

    @property
    def bytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize

    def offset(self, index: Sequence[Size]) -> Size:
        return flat_index([index[a] for a in self.order], [self.shape[a] for a in self.order])


def flat_index(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of an element."""
    position: Size = 0
    stride: Size = 1
    for coordinate, size in zip(index[::-1], shape[::-1]):
        position, stride = position + coordinate * stride, stride * size
    return position


def evenly_shared(blocks: Size) -> Size:
    """So many or a few more, that each thread gets as many. Fewer than the threads stay so."""
    return blocks + minimum(floordiv(blocks, THREADS.size), 1) * (-blocks % THREADS.size)


def spare_threads(blocks: Size, most: int) -> Size:
    """How many threads can share each block, where there are fewer blocks than threads."""
    return minimum(maximum(floordiv(THREADS.size, blocks), 1), most)


def estimate(size: Size) -> int:
    """A guess at a size, for choices that affect only speed."""
    if isinstance(size, int):
        return size
    guess = Substitution({s: _GUESSES.get(s, _TYPICAL_SIZE) for s in symbols_in(size)})(size)
    assert isinstance(guess, int)
    return guess


def estimate_count(shape: Sequence[Size]) -> int:
    """Deep in a network a guessed size may have shrunk to nothing, which a real one will not."""
    return math.prod(size if isinstance(size, int) else max(estimate(size), 4) for size in shape)
