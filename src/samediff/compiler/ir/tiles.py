"""Tiles: the parts of large values that tiled fusion takes through several kernels at a time."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.ir.buffers import TILE_NUMBERS, Buffer
from samediff.compiler.ir.indexing import Index, loop_index
from samediff.core.frozen import frozen
from samediff.core.lazy import lazy
from samediff.core.sizes import (
    Shape,
    Size,
    Substitution,
    Symbol,
    as_symbol,
    ceildiv,
    floordiv,
    minimum,
    product,
)

# The rows of a tile: a multiple of every micro-kernel's MR, and of an even number of them.
_ROWS = 48


class OutsideTileError(Exception):
    """A kernel wants an element from another tile, so it cannot be a stage of tiled fusion."""


@frozen
class Tile:
    """One position along each of the leading `axes`, or `rows` positions along the last of them.

    Without axes, it is the whole value.
    """

    axes: Shape = ()
    rows: int = 1

    @classmethod
    def of_rows(cls, axes: Shape) -> Tile:
        """If their number is known, all tiles have as many rows where they can."""
        divisors = (n for n in range(2 * _ROWS, _ROWS // 2, -1) if axes[-1] % n == 0)
        return cls(axes, next(divisors, _ROWS))

    @property
    def lengths(self) -> tuple[int, ...]:
        return (*[1] * (len(self.axes) - 1), self.rows)[: len(self.axes)]

    @property
    def grid(self) -> dict[Symbol, Size]:
        """The symbols that number the tiles, and how far each goes."""
        counts = zip(TILE_NUMBERS, map(ceildiv, self.axes, self.lengths))
        return {number: count for number, count in counts if count != 1}

    @lazy
    def corner(self) -> Index:
        steps = zip(TILE_NUMBERS, self.lengths)
        return tuple(number.size * step if number in self.grid else 0 for number, step in steps)

    @lazy
    def extents(self) -> Shape:
        return tuple(
            length if size % length == 0 else minimum(size - start, length)
            for size, start, length in zip(self.axes, self.corner, self.lengths)
        )

    def total(self, each: Size) -> Size:
        """An amount for all tiles together, from that for the first."""
        first = Substitution(dict.fromkeys(self.grid, 0))
        return floordiv(first(each) * product(self.axes), first(self.extents[-1]))

    def index(self, shape: Shape) -> Index:
        """An index that ranges over this tile of a value."""
        if shape[: len(self.axes)] != self.axes:
            raise OutsideTileError
        steps = loop_index((*self.extents, *shape[len(self.axes) :]))
        return (
            *(start + step for start, step in zip(self.corner, steps)),
            *steps[len(self.axes) :],
        )

    def holding(self, whole: Buffer) -> Buffer:
        """A buffer for this tile alone."""
        if not self.axes:
            return whole
        if whole.shape[: len(self.axes)] != self.axes:
            raise OutsideTileError
        shape = (*self.lengths, *whole.shape[len(self.axes) :])
        return TileBuffer(whole.dtype, shape, whole.order, tile=self)


WHOLE = Tile()


@frozen(eq=False)
class TileBuffer(Buffer):
    """It is indexed as the whole value is. Each thread has its own."""

    tile: Tile = WHOLE

    def offset(self, index: Sequence[Size]) -> Size:
        steps = [i - start for i, start in zip(index, self.tile.corner)]
        for step, size in zip(steps, self.tile.extents):
            if step != 0 and ((symbol := as_symbol(step)) is None or symbol.extent != size):
                raise OutsideTileError
        return super().offset([*steps, *index[len(steps) :]])
