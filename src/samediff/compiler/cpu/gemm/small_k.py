"""The generator for contractions with few terms: first layers, narrow layers, attention.

With a short sum, calling the shared tile and passing its results through memory would cost about as
much as the multiplying. So the tile is written into the kernel, and its epilogue reads registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from samediff.compiler.cpu.gemm.blocked import Contraction
from samediff.compiler.cpu.gemm.inner_loop import (
    CACHE_LINE,
    UNROLL,
    Panel,
    Rows,
    Sums,
    Terms,
    multiply_tile,
)
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import Axis, coordinates, index_expressions, merged
from samediff.compiler.cpu.loops.epilogue import prefetch
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.buffers import estimate, evenly_shared
from samediff.compiler.ir.expressions import extent
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.sizes import Size, Substitution, ceildiv, product

_MOST_TERMS = 512
# A running total of more terms than this would lose their last digits.
_LONGEST_CHUNK = 2048
# More terms that lie far apart are worth gathering, if many panels read them.
_MOST_SPREAD_TERMS = 128
# Two units with a latency of four need this many independent sums.
_LEAST_SUMS = 8
# What a tile costs beyond its terms, in vector multiply-adds: written out here, and shared.
_OWN_OVERHEAD, _SHARED_OVERHEAD = 40, 180
_MOST_UNROLLED_TERMS = 9
# Each tile goes through as many panels as stay in the first-level cache.
_GROUP_BYTES = 24 * 1024
_TILES_PER_BLOCK = 12
_LEAST_ITEMS = 16


def is_shallow(c: Contraction) -> bool:
    """Whether this generator can do `c`, and is quicker than the general one."""
    *segments, run = c.term_axes()
    if c.tile.dtype.kind != "f" or not c.rows or not 0 < estimate(c.depth) <= _MOST_TERMS:
        return False
    if not isinstance(c.depth, int) and (segments or c.stride_along(run) != 1):
        return False
    if c.is_spread(run) and estimate(c.panels) > 4 and estimate(c.depth) > _MOST_SPREAD_TERMS:
        return False
    length = max(estimate(_row_axes(c)[-1].extent), 1)
    shared = length * (estimate(c.depth) * c.tile.vectors + _SHARED_OVERHEAD / c.tile.rows)
    return _line_cost(c, length, _height(c, length)) < shared


def shallow_kernel(c: Contraction) -> Kernel:
    return _Writer(c).write()


def _row_axes(c: Contraction) -> list[Axis]:
    return merged(c.rows, [c.row_start, *index_expressions([c.epilogue.statement])])


def _line_cost(c: Contraction, length: int, height: int) -> int:
    def terms(rows: int) -> int:
        return estimate(c.depth) * max(rows * c.tile.vectors, _LEAST_SUMS)

    tiles, rest = divmod(length, height)
    return tiles * (terms(height) + _OWN_OVERHEAD) + bool(rest) * (terms(rest) + _SHARED_OVERHEAD)


def _height(c: Contraction, length: Size) -> int:
    if not isinstance(length, int):
        return c.tile.rows
    return min(range(c.tile.rows, 0, -1), key=lambda height: _line_cost(c, length, height))


class _Writer:
    """Tiles lie along lines: runs of rows that all operands step through evenly."""

    def __init__(self, c: Contraction) -> None:
        self.c, self.k = c, KernelWriter(c.tile.target)
        *self.lines, self.line = _row_axes(c)
        self.height = _height(c, self.line.extent)
        self.line_tiles = ceildiv(self.line.extent, self.height)
        self.tiles = product(axis.extent for axis in self.lines) * self.line_tiles
        panels = max(estimate(c.panels), 1)
        panel_bytes = estimate(c.depth) * c.tile.columns * c.tile.dtype.itemsize
        self.group = -(-panels // -(-panels // max(_GROUP_BYTES // panel_bytes, 1)))
        self.groups = ceildiv(c.panels, self.group)
        self.streams_weights = estimate(self.groups) > 1
        tiles = estimate(c.entries * self.groups * self.tiles)
        most = 4 * _TILES_PER_BLOCK if self.streams_weights else _TILES_PER_BLOCK
        self.blocks = evenly_shared(ceildiv(self.tiles, min(max(tiles // _LEAST_ITEMS, 1), most)))
        self.epilogues = [c.epilogue.shifted(self.line.symbol, r) for r in range(self.height)]
        self.streams = [x for each in self.epilogues for x in each.streams(c.rows, c.column)]

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.sums = k.array(c.tile.dtype, self.height * c.tile.columns)
        columns, length = extent(c.column), self.line.extent
        is_regular = all(isinstance(size, int) for size in (columns, length, c.depth))
        self.has_remainders = not is_regular or length % self.height != 0
        if self.has_remainders:
            self._list_terms()
        batch = [Axis(symbol, extent(symbol)) for symbol in c.batch]
        with k.loop(k.begin, k.end) as item:
            entry, rest = divmod(item, size(self.blocks * self.groups))
            if c.shares_columns:
                group, block = divmod(rest, size(self.blocks))
            else:
                block, group = divmod(rest, size(self.groups))
            scope = Scope(k, coordinates(entry, batch, [size(axis.extent) for axis in batch]))
            self.b = k.pointer(c.b.buffer) + size(c.b.offset, scope.bindings)
            first, end = (n * size(self.tiles) // size(self.blocks) for n in (block, block + 1))
            with k.loop(first, end) as tile:
                self._across_group(scope, tile, tile - first, group * self.group)
        items = c.entries * self.blocks * self.groups
        return k.kernel("contraction", items, c.work, c.multiply_adds)

    def _across_group(self, scope: Scope, tile: Value, turn: Value, first: Value) -> None:
        c, k, size, width = self.c, self.k, self.k.size, self.c.tile.columns
        line, number = divmod(tile, size(self.line_tiles)) if self.lines else (tile, tile)
        top, columns = number * self.height, extent(c.column)
        place = coordinates(line, self.lines, [size(axis.extent) for axis in self.lines])
        scope = scope.inside(place | self.line.at(top))
        rows, end = size(self.line.extent) - top, (first + self.group).min(size(c.panels))
        whole = size(columns // width)
        is_own = rows >= self.height
        if not isinstance(c.depth, int):
            is_own &= size(c.depth) <= _LONGEST_CHUNK
        with k.when(is_own):
            with k.loop(first, end.min(whole)) as panel:
                if columns // width != 0:
                    self._tile(scope, panel, width, turn)
            if isinstance(columns, int) and columns % width:
                with k.when(end > whole):
                    self._tile(scope, whole, columns % width, turn)
        if self.has_remainders:
            done = end if isinstance(columns, int) else whole.max(first)
            with k.loop(is_own.select(done, first), end) as panel:
                self._shared_tile(scope, panel, rows.min(self.height))

    def _tile(self, scope: Scope, panel: Value, columns: int, turn: Value) -> None:
        c, k, tile = self.c, self.k, self.c.tile
        left, b = panel * tile.columns, self.b + panel * k.size(c.depth * tile.columns)
        prefetch(scope.inside({c.column: left}), self.streams, columns)
        sums = Sums(k, tile, self.height, -(-columns // tile.lanes))
        a = k.pointer(c.a.buffer) + k.size(c.row_start, scope.bindings)
        row = self.line.symbol
        below = [
            k.size(Substitution({row: row.size + r})(c.row_start) - c.row_start, scope.bindings)
            for r in range(self.height)
        ]
        for offset, steps, weights in self._terms(b, turn):
            start, width = a + offset, tile.columns
            sums.add(
                ([_moved(start, k.size(step), down) for down in below], weights + i * width)
                for i, step in enumerate(steps)
            )
        if not c.epilogue.is_short:
            sums.store(self.sums)
            return self._finish(scope, panel, k.index(self.height))
        starts = range(0, columns, tile.lanes)
        axis = Axis(c.column, extent(c.column))
        scopes = [scope.along(axis, left + j, min(tile.lanes, columns - j)) for j in starts]
        for epilogue, totals in zip(self.epilogues, sums.totals):
            for vector, total in zip(scopes, totals):
                epilogue.run(vector, total.value.shuffle(range(vector.lanes)))
        return None

    def _terms(self, b: Pointer, turn: Value) -> Iterator[tuple[Value, list[Size], Pointer]]:
        """Loops over the sum. Gives a few terms: an offset, steps from it, and their weights."""
        c, k, width = self.c, self.k, self.c.tile.columns
        looped, unrolled = c.term_axes(), list[Axis]()
        while looped and _count([looped[-1], *unrolled]) <= _MOST_UNROLLED_TERMS:
            unrolled.insert(0, looped.pop())
        # Weights come from main memory, so each of the first tiles fetches a share of the next.
        line = CACHE_LINE // c.tile.dtype.itemsize
        ahead = k.size(c.depth * (self.group * width)) + turn % c.tile.fetch_shares * line

        def weights(term: Value) -> Pointer:
            if self.streams_weights:
                (b + ahead + term * width).prefetch()
            return b + term * width

        with ExitStack() as loops:
            offset = term = k.index(0)
            for axis in looped if unrolled else looped[:-1]:
                position = loops.enter_context(k.loop(k.size(axis.extent)))
                offset += position * k.size(c.stride_along(axis))
                term = term * k.size(axis.extent) + position
            if unrolled:
                steps = (_multiples(c.stride_along(axis), _count([axis])) for axis in unrolled)
                every: list[Size] = list(map(sum, itertools.product(*steps)))
                yield offset, every, weights(term * _count(unrolled))
                return
            length, stride = looped[-1].extent, c.stride_along(looped[-1])
            even = length // UNROLL * UNROLL
            for start, stop, count in ((0, even, UNROLL), (even, length, 1)):
                if start != stop:
                    with k.loop(k.size(start), k.size(stop), count) as i:
                        row = weights(term * k.size(length) + i)
                        yield offset + i * k.size(stride), _multiples(stride, count), row

    def _list_terms(self) -> None:
        """The tables through which the shared tile reads the left operand."""
        c, k = self.c, self.k
        *segments, run = c.term_axes()
        count, offsets = _count(segments), k.array(INT64, _count(segments))
        with k.loop(count) as segment:
            place = coordinates(segment, segments, [k.size(axis.extent) for axis in segments])
            offsets[segment] = k.size(c.term_offset, place | run.at(k.index(0)))
        self.row_offsets = k.array(INT64, self.height)
        length, stride = k.size(run.extent), k.size(c.stride_along(run))
        self.terms = Terms(k.pointer(c.a.buffer), offsets, k.index(count), length, stride)

    def _shared_tile(self, scope: Scope, panel: Value, rows: Value) -> None:
        """For what is left over at the end of a line, or of columns whose number is open.

        A sum whose length is open comes here too if it turns out long, and goes in chunks.
        """
        c, k = self.c, self.k
        with k.loop(rows) as row:
            self.row_offsets[row] = k.size(c.row_start, self._down(scope, row).bindings)
        b, part = (
            self.b + panel * k.size(c.depth * c.tile.columns),
            Rows(k.index(0), k.index(0), rows),
        )
        length = self.terms.length
        with k.loop(0, length.max(1), _LONGEST_CHUNK) as start:
            terms = self.terms._replace(
                a=self.terms.a + start, length=(length - start).min(_LONGEST_CHUNK)
            )
            weights = Panel(b + start * c.tile.columns, b, panel, extent(c.column))
            multiply_tile(c.tile, part, terms, self.row_offsets, weights, self.sums, adds=start)
        self._finish(scope, panel, rows)

    def _finish(self, scope: Scope, panel: Value, rows: Value) -> None:
        c = self.c
        with self.k.loop(rows) as row:
            sums = self.sums + row * c.tile.columns
            c.epilogue.finish_row(self._down(scope, row), c.tile, sums, panel)

    def _down(self, scope: Scope, rows: Value) -> Scope:
        return scope.inside({self.line.symbol: scope.bindings[self.line.symbol] + rows})


def _moved(start: Pointer, first: Value, second: Value) -> Pointer:
    """What is fixed comes last, where it can be part of the instruction."""
    return start + first + second if first.number is None else start + second + first


def _count(axes: Sequence[Axis]) -> int:
    """How many positions these have. An open number counts as many."""
    count = product(axis.extent for axis in axes)
    return count if isinstance(count, int) else _MOST_TERMS


def _multiples(stride: Size, count: int) -> list[Size]:
    return [stride * i for i in range(count)]
