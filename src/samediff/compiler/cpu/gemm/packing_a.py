"""Copies a block of a contraction's left operand, so that each tile reads it in one stream."""

from __future__ import annotations

from samediff.compiler.cpu.gemm.inner_loop import Terms, Tile, tile_rows
from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import BOOL, INT64

# All tiles take this many terms before going on, while the lines that they share are in cache.
_TERMS_AT_ONCE = 8


class Gatherer:
    """The copy is [tile, term, row]. Rows that lie side by side move as one vector."""

    def __init__(
        self, k: KernelWriter, tile: Tile, offsets: Pointer, rows: Value, tiles: int, depth: int
    ) -> None:
        """`offsets` locate the `rows`. There is room for this many `tiles`, of this `depth`."""
        self._k, self._tile, self._offsets, self._rows = k, tile, offsets, rows
        self._copy = k.scratch(tile.dtype, tiles * (depth + _TERMS_AT_ONCE) * tile.rows)
        self._is_adjacent, self._no_offset = k.array(INT64, tiles), k.array(INT64, 1)
        self._no_offset[0] = 0
        self.row_offsets = k.array(INT64, tiles * tile.rows)
        with tile_rows(tile, rows) as part:
            is_adjacent, first = k.constant(1, BOOL), offsets[part.top]
            for step in range(tile.rows):
                is_adjacent &= offsets[(part.top + step).min(rows - 1)].eq(first + step)
            self._is_adjacent[part.number] = is_adjacent.convert(INT64)
            with k.loop(part.height) as row:
                self.row_offsets[part.top + row] = (
                    part.number * ((depth + _TERMS_AT_ONCE) * tile.rows) + row
                )

    def gather(self, terms: Terms) -> Terms:
        k, height, stride = self._k, self._tile.rows, terms.stride
        with (
            k.loop(terms.segments) as segment,
            k.loop(0, terms.length, _TERMS_AT_ONCE) as start,
            tile_rows(self._tile, self._rows) as part,
        ):
            stop = (start + _TERMS_AT_ONCE).min(terms.length)
            source = terms.a + terms.segment_offsets[segment]
            target = self._copy + (self.row_offsets[part.top] + segment * terms.length * height)
            is_adjacent, first = (
                self._is_adjacent[part.number].ne(0),
                source + self._offsets[part.top],
            )
            with k.when(is_adjacent), k.loop(start, stop) as i:
                (target + i * height).store((first + i * stride).load(height))
            with k.when(~is_adjacent), k.loop(part.height) as row:
                scattered = source + self._offsets[part.top + row]
                with k.loop(start, stop) as i:
                    (target + row)[i * height] = scattered[i * stride]
        return Terms(
            self._copy, self._no_offset, k.index(1), terms.segments * terms.length, k.index(height)
        )
