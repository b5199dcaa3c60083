"""The general GEMM: matrix products, convolutions and their gradients, blocked for the caches.

A is read where it lies, through tables of offsets, so an image's patches are an index map and never
a buffer. B has been packed in panels of NR columns. Whatever is elementwise in the result (bias,
activation, residual) is applied as each micro-tile is finished.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from samediff.compiler.cpu.gemm.inner_loop import (
    Panel,
    Rows,
    RunsOfA,
    call_micro_kernel,
    micro_rows,
)
from samediff.compiler.cpu.gemm.packing_a import PackedA
from samediff.compiler.cpu.gemm.spec import BlockedGemmSpec, GemmSpec
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import Axis, coordinates, merged
from samediff.compiler.cpu.loops.epilogue import finish_row, prefetch
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.buffers import estimate, evenly_shared
from samediff.compiler.ir.expressions import extent
from samediff.compiler.ir.strides import index_expressions
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.sizes import Symbol, ceildiv, floordiv, maximum, minimum, product

_LEAST_CHUNK = 256
# Starting a segment costs more than looking up the offset of each term in a shorter one.
_SHORTEST_RUN = 12
_TILES_PER_BLOCK, _PACKED_TILES_PER_BLOCK = 12, 16


def emit_blocked_gemm(target: Target, spec: BlockedGemmSpec) -> Kernel:
    return _Writer(spec).write()


class _Writer:
    """An item is a block of rows by a few panels. K goes in chunks that fit the cache."""

    def __init__(self, c: GemmSpec) -> None:
        self.c, self.k, micro = c, KernelWriter(c.micro.target), c.micro
        # The summed axes are segments: runs of evenly spaced elements of the left operand.
        *self.segment_axes, self.run = c.term_axes()
        if isinstance(self.run.extent, int) and self.run.extent < _SHORTEST_RUN:
            self.segment_axes, self.run = [*self.segment_axes, self.run], Axis(Symbol(), 1)
        self.segment_count = product(axis.extent for axis in self.segment_axes)
        self.stride = c.stride_along(self.run)
        # KC: the part of a panel that the micro-tiles of a block go over in turn.
        l1_bytes = micro.target.l1_bytes
        self.kc = max(l1_bytes // (micro.nr * micro.dtype.itemsize), _LEAST_CHUNK)
        self.pieces = maximum(ceildiv(self.run.extent, self.kc), 1)
        self.piece_length = minimum(ceildiv(self.run.extent, 4 * self.pieces) * 4, self.run.extent)
        self.chunk_segments = maximum(floordiv(self.kc, self.run.extent), 1)
        self.segment_chunks = maximum(ceildiv(self.segment_count, self.chunk_segments), 1)

        self.packs_a = c.is_spread(self.run) and estimate(c.panels) > 1 and estimate(c.k_size) > 32
        self.block_tiles = _PACKED_TILES_PER_BLOCK if self.packs_a else _TILES_PER_BLOCK
        self.block_rows = self.block_tiles * micro.mr
        self.row_blocks = evenly_shared(ceildiv(c.row_count, self.block_rows))
        strips = estimate(self.row_blocks * c.panels * c.entries)
        # Wide blocks repay packing A, but there should be enough of them to share out evenly.
        least_items, most_columns = (8, 768) if self.packs_a else (16, 64)
        widest = max(min(strips // least_items, most_columns // micro.nr), 1)
        panels = max(estimate(c.panels), 1)
        self.block_panels = -(-panels // -(-panels // widest))
        strip_bytes = estimate(c.k_size) * micro.nr * micro.dtype.itemsize
        self.all_panels_fit = (
            strip_bytes * panels <= l1_bytes * 3 // 4 and estimate(self.row_blocks) >= 8
        )
        if self.all_panels_fit:
            self.block_panels = panels
        self.column_blocks = ceildiv(c.panels, self.block_panels)

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.row_offsets = k.array(INT64, self.block_rows)
        self.segment_offsets = k.array(INT64, self.kc)
        self.results = k.scratch(c.micro.dtype, self.block_panels * self.block_rows * c.micro.nr)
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
        return k.kernel(c, c.entries * blocks)

    def _coordinates(self, position: Value, axes: Sequence[Axis]) -> dict[Symbol, Value]:
        return coordinates(position, axes, [self.k.size(axis.extent) for axis in axes])

    def _block(self, scope: Scope, panels: Pointer, row_block: Value, first_panel: Value) -> None:
        c, k, size, width = self.c, self.k, self.k.size, self.c.micro.nr
        first_row = row_block * size(c.row_count) // size(self.row_blocks)
        rows = (row_block + 1) * size(c.row_count) // size(self.row_blocks) - first_row
        row_axes = merged(c.rows, [c.row_start])
        with k.loop(rows) as row:
            bindings = {**scope.bindings, **self._coordinates(first_row + row, row_axes)}
            self.row_offsets[row] = size(c.row_start, bindings)
        last_panel = (first_panel + self.block_panels).min(size(c.panels))
        k_size, row_offsets = size(c.k_size), self.row_offsets
        if self.packs_a:
            packed_a = PackedA(k, c.micro, row_offsets, rows, self.block_tiles, self.kc)
            row_offsets = packed_a.row_offsets
        with self._chunks() as (terms, done, turn):
            count = terms.segments * terms.length
            terms = packed_a.pack(terms) if self.packs_a else terms
            with self._tiles(first_panel, last_panel, rows) as (panel, part):
                b = panels + (panel * k_size + done) * width
                after_last = (done + count < k_size).select(
                    (first_panel - panel) * k_size, 0
                ) + count
                next_b = b + (panel + 1 < last_panel).select(k_size, after_last) * width
                results = self.results
                if (self.pieces, self.segment_chunks) != (1, 1):
                    results += ((panel - first_panel) * self.block_rows + part.top) * width
                is_last = turn.eq(size(self.segment_chunks + self.pieces - 2))
                with k.when(is_last):
                    self._prefetch_results(scope, first_row + part.top, part.height, panel)
                weights = Panel(b, next_b, panel, extent(c.column))
                call_micro_kernel(c.micro, part, terms, row_offsets, weights, results, adds=turn)
                with k.when(is_last):
                    self._finish(scope, results, first_row + part.top, part.height, panel)

    @contextmanager
    def _tiles(self, first: Value, last: Value, rows: Value) -> Iterator[tuple[Value, Rows]]:
        """Goes along the rows if all panels stay in cache, so that results are written in order."""
        if self.all_panels_fit:
            with micro_rows(self.c.micro, rows) as part, self.k.loop(first, last) as panel:
                yield panel, part
        else:
            with self.k.loop(first, last) as panel, micro_rows(self.c.micro, rows) as part:
                yield panel, part

    @contextmanager
    def _chunks(self) -> Iterator[tuple[RunsOfA, Value, Value]]:
        """Loops over chunks of K: several short segments, or a piece of a long one.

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
                terms = RunsOfA(a, self.segment_offsets, segments, length, stride)
                yield terms, first * whole + start, group + piece

    def _prefetch_results(self, scope: Scope, top: Value, rows: Value, panel: Value) -> None:
        c = self.c
        streams = c.epilogue.streams(c.rows, c.column)
        row_axes = merged(c.rows, [x.offset for x in streams])
        with self.k.loop(rows) as row:
            place = self._coordinates(top + row, row_axes) | {c.column: panel * c.micro.nr}
            prefetch(scope.inside(place), streams, c.micro.nr)

    def _finish(
        self, scope: Scope, results: Pointer, top: Value, rows: Value, panel: Value
    ) -> None:
        c = self.c
        row_axes = merged(c.rows, index_expressions([c.epilogue.statement]))
        with self.k.loop(rows) as row:
            scope = scope.inside(self._coordinates(top + row, row_axes))
            finish_row(c.epilogue, scope, results + row * c.micro.nr, panel, c.micro.nr)
