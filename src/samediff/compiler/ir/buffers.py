"""Memory, as the compiler sees it."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import cast

import numpy as np

from samediff.core.dtypes import DataType
from samediff.core.frozen import frozen
from samediff.core.sizes import (
    Atom,
    Shape,
    Size,
    Symbol,
    calls_within,
    floordiv,
    maximum,
    minimum,
    product,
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
_guessed_calls: weakref.WeakKeyDictionary[Atom, int] = weakref.WeakKeyDictionary()


@frozen(eq=False)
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
    for coordinate, stride in zip(index[::-1], _strides(tuple(shape))):
        position = position + coordinate * stride
    return position


@functools.lru_cache(maxsize=1024)
def _strides(shape: Shape) -> list[Size]:
    """From the innermost axis outwards."""
    return list(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))


def evenly_shared(blocks: Size) -> Size:
    """So many or a few more, that each thread gets as many. Fewer than the threads stay so."""
    return blocks + minimum(floordiv(blocks, THREADS.size), 1) * (-blocks % THREADS.size)


def spare_threads(blocks: Size, most: int) -> Size:
    """How many threads can share each block, where there are fewer blocks than threads."""
    return minimum(maximum(floordiv(THREADS.size, blocks), 1), most)


@functools.lru_cache(maxsize=4096)
def estimate(size: Size) -> int:
    """A guess at a size, for choices that affect only speed."""
    if isinstance(size, int):
        return size
    for call in calls_within(size, _guessed_calls.__contains__):
        _guessed_calls[call] = cast(int, call.applied_to(map(estimate, call.arguments)))
    return sum(math.prod(map(_guessed, atoms), start=c) for atoms, c in size.terms.items())


def _guessed(atom: Atom) -> int:
    return _GUESSES.get(atom, _TYPICAL_SIZE) if isinstance(atom, Symbol) else _guessed_calls[atom]


def estimate_count(shape: Sequence[Size]) -> int:
    """Deep in a network a guessed size may have shrunk to nothing, which a real one will not."""
    return math.prod(size if isinstance(size, int) else max(estimate(size), 4) for size in shape)
