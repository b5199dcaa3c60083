"""The contraction generator: matrix products, convolutions and their gradients.

The left operand is read where it lies, through tables of offsets, so an image's patches are an
index map and never a buffer. The right one has been packed in panels as wide as a tile. Whatever
is elementwise in the result (bias, activation, residual) is applied as each tile is finished.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from samediff.compiler.buffers import THREADS, Buffer, estimate
from samediff.compiler.expressions import Accumulated, Expr, Load, extent
from samediff.compiler.kernels.axes import Axis, coordinates, index_expressions, merged, vectors
from samediff.compiler.kernels.emission import Scope
from samediff.compiler.kernels.kernel import Kernel, KernelWriter
from samediff.compiler.kernels.tile import Terms, Tile, multiply_tile, tile_rows
from samediff.compiler.machine.values import Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.sizes import (
    Substitution,
    Symbol,
    ceildiv,
    coefficient_of,
    floordiv,
    maximum,
    product,
    symbols_in,
)

# The part of a panel that the tiles of a block go over in turn, and the rows of a block. With the
# block's share of the left operand, that stays well within the smallest second-level caches.
_PANEL_BYTES = 32 * 1024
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
        self.panel_count = ceildiv(extent(c.column), tile.columns)
        self.block_rows = _TILES_PER_BLOCK * tile.rows
        self.row_blocks = ceildiv(self.row_count, self.block_rows)
        tiles = estimate(self.row_blocks * self.panel_count * product(map(extent, c.batch)))
        self.block_panels = max(1, min(tiles // 16, 64 // tile.columns))
        self.column_blocks = ceildiv(self.panel_count, self.block_panels)

        # The summed axes are segments: runs of evenly spaced elements of the left operand.
        self.row_start = Substitution(dict.fromkeys(c.summed, 0))(c.a.offset)
        self.term_offset = c.a.offset - self.row_start
        *self.segment_axes, run = merged(c.summed, [self.term_offset]) or [Axis(Symbol(), 1)]
        self.segment_count, self.length = product(a.extent for a in self.segment_axes), run.extent
        self.run, self.stride = run, coefficient_of(self.term_offset, run.symbol) or 0
        self.chunk = _PANEL_BYTES // (tile.columns * tile.dtype.itemsize)
        self.pieces = maximum(ceildiv(self.length, self.chunk), 1)
        self.piece_length = ceildiv(self.length, 4 * self.pieces) * 4
        self.chunk_segments = maximum(floordiv(self.chunk, self.length), 1)
        self.segment_chunks = maximum(ceildiv(self.segment_count, self.chunk_segments), 1)
        self.is_one_chunk = self.pieces == self.segment_chunks == 1
        block = self.block_panels * self.block_rows * tile.columns
        self.scratch = Buffer.row_major(tile.dtype, (THREADS.size, block))

    def write(self) -> Kernel:
        c, k = self.c, self.k
        self.row_offsets, self.segment_offsets = (
            k.array(INT64, self.block_rows),
            k.array(INT64, self.chunk),
        )
        batch = [Axis(symbol, extent(symbol)) for symbol in c.batch]
        blocks = self.row_blocks * self.column_blocks
        with k.loop(k.begin, k.end) as item:
            entry, block = item // k.size(blocks), item % k.size(blocks)
            # Threads start on separate ranges of items, so they divide up the larger operand.
            if estimate(extent(c.column)) > estimate(self.row_count):
                row_block, column_block = (
                    block % k.size(self.row_blocks),
                    block // k.size(self.row_blocks),
                )
            else:
                row_block, column_block = (
                    block // k.size(self.column_blocks),
                    block % k.size(self.column_blocks),
                )
            scope = Scope(k, self._coordinates(entry, batch))
            panels = k.pointer(c.b) + entry * k.size(self.panel_count * self.depth * c.tile.columns)
            self._block(scope, panels, row_block, column_block * self.block_panels)
        items = product(map(extent, c.batch)) * blocks
        products = product(map(extent, c.batch)) * self.row_count * extent(c.column)
        # A tile's multiply-adds run several times as fast as a loop's operations.
        return k.kernel(
            "contraction",
            items,
            products * (floordiv(self.depth, 2) + 4) + floordiv(self.c.b.bytes, 4),
        )

    def _coordinates(self, position: Value, axes: Sequence[Axis]) -> dict[Symbol, Value]:
        return coordinates(position, axes, [self.k.size(axis.extent) for axis in axes])

    def _block(self, scope: Scope, panels: Pointer, row_block: Value, first_panel: Value) -> None:
        c, k, size = self.c, self.k, self.k.size
        first_row = row_block * size(self.row_count) // size(self.row_blocks)
        rows = (row_block + 1) * size(self.row_count) // size(self.row_blocks) - first_row
        row_axes = merged(c.rows, [self.row_start])
        with k.loop(rows) as row:
            bindings = {**scope.bindings, **self._coordinates(first_row + row, row_axes)}
            self.row_offsets[row] = size(self.row_start, bindings)
        last_panel = (first_panel + self.block_panels).min(size(self.panel_count))
        with k.loop(size(self.segment_chunks)) as group:
            first_segment = group * size(self.chunk_segments)
            segments = (size(self.segment_count) - first_segment).min(size(self.chunk_segments))
            with k.loop(segments * size(self.length).min(1)) as segment:
                bindings = self._coordinates(first_segment + segment, self.segment_axes)
                self.segment_offsets[segment] = size(
                    self.term_offset, bindings | self.run.at(k.index(0))
                )
            with k.loop(size(self.pieces)) as piece, k.loop(first_panel, last_panel) as panel:
                start = piece * size(self.piece_length)
                length = (size(self.length) - start).min(size(self.piece_length)).max(0)
                done = first_segment * size(self.length) + start
                b = panels + (panel * size(self.depth) + done) * c.tile.columns
                following = (panel + 1 < last_panel).select(
                    size(self.depth),
                    (done + segments * length < size(self.depth)).select(
                        (first_panel - panel) * size(self.depth) + segments * length,
                        segments * length,
                    ),
                )
                stride = size(self.stride)
                a = k.pointer(c.a.buffer) + start * stride
                terms = Terms(
                    a, self.segment_offsets, segments, length, None if self.stride == 1 else stride
                )
                turn, next_b = group + piece, b + following * c.tile.columns
                with tile_rows(c.tile, rows) as part:
                    sums = k.pointer(self.scratch) + k.thread * size(self.scratch.shape[1])
                    if not self.is_one_chunk:
                        sums += (
                            (panel - first_panel) * self.block_rows + part.top
                        ) * c.tile.columns
                    multiply_tile(c.tile, part, terms, self.row_offsets, b, next_b, sums, turn)
                    with k.when(turn.eq(size(self.segment_chunks + self.pieces - 2))):
                        self._finish(scope, sums, first_row + part.top, part.count, panel)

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
    widths = [tile.columns] if is_even and tile.vectors in (1, 2, 4) else [tile.lanes]
    scope.hoist([statement], [column])
    for position, lanes in vectors(k, k.index(0), width, total, widths):
        element = scope.along(Axis(column, total), left + position, lanes)
        element.known[result] = (sums + position).load(lanes)
        element.run([statement])
