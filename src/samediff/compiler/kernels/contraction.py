"""The contraction generator: matrix products, convolutions and their gradients.

The left operand is read where it lies, through tables of offsets, so an image's patches are an
index map and never a buffer. The right one has been packed in panels as wide as a tile. Whatever
is elementwise in the result (bias, activation, residual) is applied as each tile is finished.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from samediff.compiler.buffers import Buffer, estimate
from samediff.compiler.expressions import Accumulated, Expr, Load, extent, walk
from samediff.compiler.kernels.axes import Axis, coordinates, index_expressions, merged, vectors
from samediff.compiler.kernels.emission import Scope
from samediff.compiler.kernels.gathering import Gatherer
from samediff.compiler.kernels.kernel import Kernel, KernelWriter
from samediff.compiler.kernels.tile import CACHE_LINE, Rows, Terms, Tile, multiply_tile, tile_rows
from samediff.compiler.machine.values import Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.sizes import (
    Substitution,
    Symbol,
    ceildiv,
    coefficient_of,
    floordiv,
    maximum,
    minimum,
    product,
    symbols_in,
)

# The part of a panel that the tiles of a block go over in turn, and the rows of a block. With the
# block's share of the left operand, that stays well within the smallest second-level caches.
_PANEL_BYTES = 32 * 1024
_LEAST_CHUNK = 256
# Starting a segment costs more than looking up the offset of each term in a shorter one.
_SHORTEST_RUN = 12
_TILES_PER_BLOCK = 12


@dataclass(frozen=True)
class Contraction:
    """For each of `batch`, `rows` and `column`: sum a * b over `summed`, and run `statement`."""

    tile: Tile
    batch: Sequence[Symbol]
    rows: Sequence[Symbol]
    summed: Sequence[Symbol]
    column: Symbol
    a: Load
    # Row-major [batch, panel, summed, tile.columns].
    b: Buffer
    result: Accumulated
    statement: Expr


def can_read_in_place(a: Expr, summed: Sequence[Symbol]) -> bool:
    """Whether `a` is memory in which every row has its terms at the same, evenly spaced offsets."""
    if not isinstance(a, Load):
        return False
    strides = [coefficient_of(a.offset, symbol) for symbol in summed]
    return None not in strides and all(s.extent is None for s in symbols_in(*strides))


def contraction_kernel(c: Contraction) -> Kernel:
    return _Writer(c).write()


class _Writer:
    """An item is a block of rows by a few panels. Long sums go in chunks that fit the cache."""

    def __init__(self, c: Contraction) -> None:
        self.c, self.k, tile = c, KernelWriter(c.tile.target), c.tile
        self.row_count, self.depth = product(map(extent, c.rows)), product(map(extent, c.summed))

        # The summed axes are segments: runs of evenly spaced elements of the left operand.
        self.row_start = Substitution(dict.fromkeys(c.summed, 0))(c.a.offset)
        self.term_offset = c.a.offset - self.row_start
        *self.segment_axes, self.run = merged(c.summed, [self.term_offset]) or [Axis(Symbol(), 1)]
        if isinstance(self.run.extent, int) and self.run.extent < _SHORTEST_RUN:
            self.segment_axes, self.run = [*self.segment_axes, self.run], Axis(Symbol(), 1)
        self.segment_count = product(axis.extent for axis in self.segment_axes)
        self.stride = coefficient_of(self.term_offset, self.run.symbol) or 0
        self.chunk = max(_PANEL_BYTES // (tile.columns * tile.dtype.itemsize), _LEAST_CHUNK)
        self.pieces = maximum(ceildiv(self.run.extent, self.chunk), 1)
        self.piece_length = minimum(ceildiv(self.run.extent, 4 * self.pieces) * 4, self.run.extent)
        self.chunk_segments = maximum(floordiv(self.chunk, self.run.extent), 1)
        self.segment_chunks = maximum(ceildiv(self.segment_count, self.chunk_segments), 1)

        self.panel_count = ceildiv(extent(c.column), tile.columns)
        # Terms that lie far apart, as in a transposed operand, crowd into a few cache sets.
        is_spread = abs(estimate(self.stride)) * tile.dtype.itemsize > 2 * CACHE_LINE
        self.gathers = is_spread and estimate(self.panel_count) > 1 and estimate(self.depth) > 32
        self.block_rows = _TILES_PER_BLOCK * tile.rows
        self.row_blocks = ceildiv(self.row_count, self.block_rows)
        strips = estimate(self.row_blocks * self.panel_count * product(map(extent, c.batch)))
        # Wide blocks repay gathering, but there should be enough of them to share out evenly.
        least_items, most_columns = (8, 256) if self.gathers else (16, 64)
        widest = max(min(strips // least_items, most_columns // tile.columns), 1)
        panels = max(estimate(self.panel_count), 1)
        self.block_panels = -(-panels // -(-panels // widest))
        strip_bytes = estimate(self.depth) * tile.columns * tile.dtype.itemsize
        self.is_shallow = (
            strip_bytes * panels <= _PANEL_BYTES * 3 // 4 and estimate(self.row_blocks) >= 8
        )
        if self.is_shallow:
            self.block_panels = panels
        self.column_blocks = ceildiv(self.panel_count, self.block_panels)

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.row_offsets = k.array(INT64, self.block_rows)
        self.segment_offsets = k.array(INT64, self.chunk)
        self.sums = k.scratch(c.tile.dtype, self.block_panels * self.block_rows * c.tile.columns)
        batch = [Axis(symbol, extent(symbol)) for symbol in c.batch]
        blocks = self.row_blocks * self.column_blocks
        with k.loop(k.begin, k.end) as item:
            entry, block = divmod(item, size(blocks))
            # Threads start on separate ranges of items, so they divide up the larger operand.
            if estimate(extent(c.column)) > estimate(self.row_count):
                column_block, row_block = divmod(block, size(self.row_blocks))
            else:
                row_block, column_block = divmod(block, size(self.column_blocks))
            scope = Scope(k, self._coordinates(entry, batch))
            panels = k.pointer(c.b) + entry * size(self.panel_count * self.depth * c.tile.columns)
            self._block(scope, panels, row_block, column_block * self.block_panels)
        entries = product(map(extent, c.batch))
        # A tile's multiply-adds are quicker than a loop's operations, but its loads are not.
        per_result = floordiv(self.depth, 2) + 4
        work = entries * extent(c.column) * (self.row_count * per_result + self.depth)
        multiply_adds = entries * self.row_count * extent(c.column) * self.depth
        return k.kernel("contraction", entries * blocks, work, multiply_adds)

    def _coordinates(self, position: Value, axes: Sequence[Axis]) -> dict[Symbol, Value]:
        return coordinates(position, axes, [self.k.size(axis.extent) for axis in axes])

    def _block(self, scope: Scope, panels: Pointer, row_block: Value, first_panel: Value) -> None:
        c, k, size, width = self.c, self.k, self.k.size, self.c.tile.columns
        first_row = row_block * size(self.row_count) // size(self.row_blocks)
        rows = (row_block + 1) * size(self.row_count) // size(self.row_blocks) - first_row
        row_axes = merged(c.rows, [self.row_start])
        with k.loop(rows) as row:
            bindings = {**scope.bindings, **self._coordinates(first_row + row, row_axes)}
            self.row_offsets[row] = size(self.row_start, bindings)
        last_panel = (first_panel + self.block_panels).min(size(self.panel_count))
        depth, row_offsets = size(self.depth), self.row_offsets
        if self.gathers:
            gatherer = Gatherer(k, c.tile, row_offsets, rows, _TILES_PER_BLOCK, self.chunk)
            row_offsets = gatherer.row_offsets
        with self._chunks() as (terms, done, turn):
            count = terms.segments * terms.length
            terms = gatherer.gather(terms) if self.gathers else terms
            with self._tiles(first_panel, last_panel, rows) as (panel, part):
                b = panels + (panel * depth + done) * width
                after_last = (done + count < depth).select((first_panel - panel) * depth, 0) + count
                next_b = b + (panel + 1 < last_panel).select(depth, after_last) * width
                sums = self.sums
                if (self.pieces, self.segment_chunks) != (1, 1):
                    sums += ((panel - first_panel) * self.block_rows + part.top) * width
                is_last = turn.eq(size(self.segment_chunks + self.pieces - 2))
                with k.when(is_last):
                    self._prefetch_results(scope, first_row + part.top, part.height, panel)
                multiply_tile(c.tile, part, terms, row_offsets, b, next_b, sums, adds=turn)
                with k.when(is_last):
                    self._finish(scope, sums, first_row + part.top, part.height, panel)

    @contextmanager
    def _tiles(self, first: Value, last: Value, rows: Value) -> Iterator[tuple[Value, Rows]]:
        """Goes along the rows if all panels stay in cache, so that results are written in order."""
        if self.is_shallow:
            with tile_rows(self.c.tile, rows) as part, self.k.loop(first, last) as panel:
                yield panel, part
        else:
            with self.k.loop(first, last) as panel, tile_rows(self.c.tile, rows) as part:
                yield panel, part

    @contextmanager
    def _chunks(self) -> Iterator[tuple[Terms, Value, Value]]:
        """Loops over chunks of the sum: several short segments, or a piece of a long one.

        It gives the chunk, how many terms came before it, and its number.
        """
        k, size = self.k, self.k.size
        whole, stride = size(self.run.extent), size(self.stride)
        with k.loop(size(self.segment_chunks)) as group:
            first = group * size(self.chunk_segments)
            segments = (size(self.segment_count) - first).min(
                size(self.chunk_segments)
            ) * whole.min(1)
            with k.loop(segments) as segment:
                bindings = self._coordinates(first + segment, self.segment_axes) | self.run.at(
                    k.index(0)
                )
                self.segment_offsets[segment] = size(self.term_offset, bindings)
            with k.loop(size(self.pieces)) as piece:
                start = piece * size(self.piece_length)
                length = (whole - start).min(size(self.piece_length)).max(0)
                a = k.pointer(self.c.a.buffer) + start * stride
                terms = Terms(a, self.segment_offsets, segments, length, stride)
                yield terms, first * whole + start, group + piece

    def _prefetch_results(self, scope: Scope, top: Value, rows: Value, panel: Value) -> None:
        """Ask for the lines that the epilogue writes and reads, to arrive while the tile runs."""
        c, k = self.c, self.k
        own = {*c.batch, *c.rows, c.column}
        streams = [
            x
            for x in walk([c.statement])
            if isinstance(x, Load)
            and coefficient_of(x.offset, c.column) == 1
            and not symbols_in(x.offset).isdisjoint(c.rows)
            and all(s in own or s.extent is None for s in symbols_in(x.offset))
        ]
        row_axes = merged(c.rows, [x.offset for x in streams])
        with k.loop(rows) as row:
            bindings = {**scope.bindings, **self._coordinates(top + row, row_axes)}
            for x in streams:
                start = k.pointer(x.buffer) + k.size(
                    x.offset, bindings | {c.column: panel * c.tile.columns}
                )
                for line in range(0, c.tile.columns, CACHE_LINE // c.tile.dtype.itemsize):
                    (start + line).prefetch(level=1)

    def _finish(self, scope: Scope, sums: Pointer, top: Value, rows: Value, panel: Value) -> None:
        c = self.c
        row_axes = merged(c.rows, index_expressions([c.statement]))
        with self.k.loop(rows) as row:
            scope = scope.inside(self._coordinates(top + row, row_axes))
            finish_row(scope, c.tile, c.result, c.statement, sums + row * c.tile.columns, panel)


def finish_row(
    scope: Scope, tile: Tile, result: Accumulated, statement: Expr, sums: Pointer, panel: Value
) -> None:
    """The epilogue: run `statement` on one row of one panel of results, which lie in `sums`."""
    k, (column,) = scope.k, symbols_in(result.index[-1])
    total, left = extent(column), panel * tile.columns
    is_even = isinstance(total, int) and total % tile.columns == 0
    width = k.index(tile.columns) if is_even else (k.size(total) - left).min(tile.columns)
    widths = (
        [tile.columns]
        if is_even and tile.vectors in (1, 2, 4)
        else [tile.lanes, min(4, tile.lanes)]
    )
    scope.hoist([statement], [column])
    for position, lanes in vectors(k, k.index(0), width, total, widths):
        element = scope.along(Axis(column, total), left + position, lanes)
        element.known[result] = (sums + position).load(lanes)
        element.run([statement])
