"""The contraction generator: matrix products, convolutions and their gradients.

The left operand is read where it lies, through tables of offsets, so an image's patches are an
index map and never a buffer. The right one has been packed in panels as wide as a tile. Whatever
is elementwise in the result (bias, activation, residual) is applied as each tile is finished.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from samediff.compiler.cpu.gemm.inner_loop import (
    CACHE_LINE,
    Panel,
    Rows,
    Terms,
    Tile,
    multiply_tile,
    tile_rows,
)
from samediff.compiler.cpu.gemm.packing_a import Gatherer
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import Axis, coordinates, index_expressions, merged
from samediff.compiler.cpu.loops.epilogue import Epilogue, prefetch
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.buffers import estimate, evenly_shared
from samediff.compiler.ir.expressions import Expr, Load, extent
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.sizes import (
    Size,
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
_CROSSING_COST = 2


@dataclass(frozen=True)
class Contraction:
    """For each of `batch`, `rows` and `column`: sum a * b over `summed`, and run `epilogue`."""

    tile: Tile
    batch: Sequence[Symbol]
    rows: Sequence[Symbol]
    summed: Sequence[Symbol]
    column: Symbol
    a: Load
    # The first element of a row-major [panel, summed, tile.columns].
    b: Load
    epilogue: Epilogue

    @cached_property
    def entries(self) -> Size:
        return product(map(extent, self.batch))

    @cached_property
    def row_count(self) -> Size:
        return product(map(extent, self.rows))

    @cached_property
    def depth(self) -> Size:
        return product(map(extent, self.summed))

    @cached_property
    def panels(self) -> Size:
        return ceildiv(extent(self.column), self.tile.columns)

    @property
    def multiply_adds(self) -> Size:
        return self.entries * self.row_count * extent(self.column) * self.depth

    @property
    def work(self) -> Size:
        # A tile's multiply-adds are quicker than a loop's operations, but its loads are not.
        per_column = self.row_count * (floordiv(self.depth, 2) + 4) + self.depth
        return self.entries * extent(self.column) * per_column

    @property
    def shares_columns(self) -> bool:
        """Whether threads divide the columns between them, rather than the rows.

        With rows, each goes on with the data that it wrote in the kernel before, but reads all the
        weights. A line that another core has written costs several times one that is only read.
        """
        rows, depth, columns = map(estimate, (self.row_count, self.depth, extent(self.column)))
        return depth * columns > _CROSSING_COST * rows * (depth + columns)

    @cached_property
    def row_start(self) -> Size:
        return Substitution(dict.fromkeys(self.summed, 0))(self.a.offset)

    @cached_property
    def term_offset(self) -> Size:
        return self.a.offset - self.row_start

    def term_axes(self) -> list[Axis]:
        return merged(self.summed, [self.term_offset]) or [Axis(Symbol(), 1)]

    def stride_along(self, terms: Axis) -> Size:
        return coefficient_of(self.term_offset, terms.symbol) or 0

    def is_spread(self, terms: Axis) -> bool:
        """Terms that lie far apart, as in a transposed operand, crowd into a few cache sets."""
        return abs(estimate(self.stride_along(terms))) * self.tile.dtype.itemsize > 2 * CACHE_LINE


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
        # The summed axes are segments: runs of evenly spaced elements of the left operand.
        *self.segment_axes, self.run = c.term_axes()
        if isinstance(self.run.extent, int) and self.run.extent < _SHORTEST_RUN:
            self.segment_axes, self.run = [*self.segment_axes, self.run], Axis(Symbol(), 1)
        self.segment_count = product(axis.extent for axis in self.segment_axes)
        self.stride = c.stride_along(self.run)
        self.chunk = max(_PANEL_BYTES // (tile.columns * tile.dtype.itemsize), _LEAST_CHUNK)
        self.pieces = maximum(ceildiv(self.run.extent, self.chunk), 1)
        self.piece_length = minimum(ceildiv(self.run.extent, 4 * self.pieces) * 4, self.run.extent)
        self.chunk_segments = maximum(floordiv(self.chunk, self.run.extent), 1)
        self.segment_chunks = maximum(ceildiv(self.segment_count, self.chunk_segments), 1)

        self.gathers = c.is_spread(self.run) and estimate(c.panels) > 1 and estimate(c.depth) > 32
        self.block_rows = _TILES_PER_BLOCK * tile.rows
        self.row_blocks = evenly_shared(ceildiv(c.row_count, self.block_rows))
        strips = estimate(self.row_blocks * c.panels * c.entries)
        # Wide blocks repay gathering, but there should be enough of them to share out evenly.
        least_items, most_columns = (8, 256) if self.gathers else (16, 64)
        widest = max(min(strips // least_items, most_columns // tile.columns), 1)
        panels = max(estimate(c.panels), 1)
        self.block_panels = -(-panels // -(-panels // widest))
        strip_bytes = estimate(c.depth) * tile.columns * tile.dtype.itemsize
        self.all_panels_fit = (
            strip_bytes * panels <= _PANEL_BYTES * 3 // 4 and estimate(self.row_blocks) >= 8
        )
        if self.all_panels_fit:
            self.block_panels = panels
        self.column_blocks = ceildiv(c.panels, self.block_panels)

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.row_offsets = k.array(INT64, self.block_rows)
        self.segment_offsets = k.array(INT64, self.chunk)
        self.sums = k.scratch(c.tile.dtype, self.block_panels * self.block_rows * c.tile.columns)
        batch = [Axis(symbol, extent(symbol)) for symbol in c.batch]
        blocks = self.row_blocks * self.column_blocks
        with k.loop(k.begin, k.end) as item:
            entry, block = divmod(item, size(blocks))
            if c.shares_columns:
                column_block, row_block = divmod(block, size(self.row_blocks))
            else:
                row_block, column_block = divmod(block, size(self.column_blocks))
            scope = Scope(k, self._coordinates(entry, batch))
            panels = k.pointer(c.b.buffer) + size(c.b.offset, scope.bindings)
            self._block(scope, panels, row_block, column_block * self.block_panels)
        return k.kernel("contraction", c.entries * blocks, c.work, c.multiply_adds)

    def _coordinates(self, position: Value, axes: Sequence[Axis]) -> dict[Symbol, Value]:
        return coordinates(position, axes, [self.k.size(axis.extent) for axis in axes])

    def _block(self, scope: Scope, panels: Pointer, row_block: Value, first_panel: Value) -> None:
        c, k, size, width = self.c, self.k, self.k.size, self.c.tile.columns
        first_row = row_block * size(c.row_count) // size(self.row_blocks)
        rows = (row_block + 1) * size(c.row_count) // size(self.row_blocks) - first_row
        row_axes = merged(c.rows, [c.row_start])
        with k.loop(rows) as row:
            bindings = {**scope.bindings, **self._coordinates(first_row + row, row_axes)}
            self.row_offsets[row] = size(c.row_start, bindings)
        last_panel = (first_panel + self.block_panels).min(size(c.panels))
        depth, row_offsets = size(c.depth), self.row_offsets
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
                weights = Panel(b, next_b, panel, extent(c.column))
                multiply_tile(c.tile, part, terms, row_offsets, weights, sums, adds=turn)
                with k.when(is_last):
                    self._finish(scope, sums, first_row + part.top, part.height, panel)

    @contextmanager
    def _tiles(self, first: Value, last: Value, rows: Value) -> Iterator[tuple[Value, Rows]]:
        """Goes along the rows if all panels stay in cache, so that results are written in order."""
        if self.all_panels_fit:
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
                self.segment_offsets[segment] = size(self.c.term_offset, bindings)
            with k.loop(size(self.pieces)) as piece:
                start = piece * size(self.piece_length)
                length = (whole - start).min(size(self.piece_length)).max(0)
                a = k.pointer(self.c.a.buffer) + start * stride
                terms = Terms(a, self.segment_offsets, segments, length, stride)
                yield terms, first * whole + start, group + piece

    def _prefetch_results(self, scope: Scope, top: Value, rows: Value, panel: Value) -> None:
        c = self.c
        streams = c.epilogue.streams(c.rows, c.column)
        row_axes = merged(c.rows, [x.offset for x in streams])
        with self.k.loop(rows) as row:
            place = self._coordinates(top + row, row_axes) | {c.column: panel * c.tile.columns}
            prefetch(scope.inside(place), streams, c.tile.columns)

    def _finish(self, scope: Scope, sums: Pointer, top: Value, rows: Value, panel: Value) -> None:
        c = self.c
        row_axes = merged(c.rows, index_expressions([c.epilogue.statement]))
        with self.k.loop(rows) as row:
            scope = scope.inside(self._coordinates(top + row, row_axes))
            c.epilogue.finish_row(scope, c.tile, sums + row * c.tile.columns, panel)
