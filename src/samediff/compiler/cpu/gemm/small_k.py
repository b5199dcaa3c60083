"""The GEMM for a small K: first layers, narrow layers, attention.

There, calling the shared micro-kernel and passing its results through memory would cost about as
much as the multiplying. So it is written into the kernel, and the epilogue reads its registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from samediff.compiler.cpu.gemm.inner_loop import (
    UNROLL,
    Accumulators,
    Panel,
    Rows,
    RunsOfA,
    call_micro_kernel,
)
from samediff.compiler.cpu.gemm.spec import GemmSpec, SmallKGemmSpec
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import Axis, coordinates, merged
from samediff.compiler.cpu.loops.epilogue import finish_row, is_short, prefetch, run_epilogue
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.buffers import estimate, evenly_shared
from samediff.compiler.ir.expressions import extent
from samediff.compiler.ir.strides import index_expressions
from samediff.compiler.llvm.target import CACHE_LINE, Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.sizes import Size, Substitution, ceildiv, product

MOST_K = 512
# More terms that lie far apart are worth packing, if many panels read them.
_MOST_SPREAD_K = 128
# Two units with a latency of four need this many independent accumulators.
_LEAST_ACCUMULATORS = 8
# What a tile costs beyond its terms, in vector multiply-adds: written out here, and shared.
_OWN_OVERHEAD, _SHARED_OVERHEAD = 40, 180
_MOST_UNROLLED_K = 9
_TILES_PER_BLOCK = 12
_LEAST_ITEMS = 16


def suits_small_k(c: GemmSpec) -> bool:
    """Whether this emitter can do `c`, and is quicker than the general one."""
    *segments, run = c.term_axes()
    if c.micro.dtype.kind != "f" or not c.rows or not 0 < estimate(c.k_size) <= MOST_K:
        return False
    if not isinstance(c.k_size, int) and (segments or c.stride_along(run) != 1):
        return False
    if c.is_spread(run) and estimate(c.panels) > 4 and estimate(c.k_size) > _MOST_SPREAD_K:
        return False
    length = max(estimate(_row_axes(c)[-1].extent), 1)
    shared = length * (estimate(c.k_size) * c.micro.vectors + _SHARED_OVERHEAD / c.micro.mr)
    return _line_cost(c, length, _height(c, length)) < shared


def emit_small_k_gemm(target: Target, spec: SmallKGemmSpec) -> Kernel:
    return _Writer(spec).write()


def _row_axes(c: GemmSpec) -> list[Axis]:
    return merged(c.rows, [c.row_start, *index_expressions([c.epilogue.statement])])


def _line_cost(c: GemmSpec, length: int, height: int) -> int:
    def terms(rows: int) -> int:
        return estimate(c.k_size) * max(rows * c.micro.vectors, _LEAST_ACCUMULATORS)

    tiles, rest = divmod(length, height)
    return tiles * (terms(height) + _OWN_OVERHEAD) + bool(rest) * (terms(rest) + _SHARED_OVERHEAD)


def _height(c: GemmSpec, length: Size) -> int:
    if not isinstance(length, int):
        return c.micro.mr
    return min(range(c.micro.mr, 0, -1), key=lambda height: _line_cost(c, length, height))


class _Writer:
    """Tiles lie along lines: runs of rows that all operands step through evenly."""

    def __init__(self, c: GemmSpec) -> None:
        self.c, self.k = c, KernelWriter(c.micro.target)
        *self.lines, self.line = _row_axes(c)
        self.height = _height(c, self.line.extent)
        self.line_tiles = ceildiv(self.line.extent, self.height)
        self.tiles = product(axis.extent for axis in self.lines) * self.line_tiles
        panels = max(estimate(c.panels), 1)
        panel_bytes = estimate(c.k_size) * c.micro.nr * c.micro.dtype.itemsize
        # Each micro-tile goes through as many panels as stay in the first-level cache.
        room = c.micro.target.l1_bytes * 3 // 4
        self.group = -(-panels // -(-panels // max(room // panel_bytes, 1)))
        self.groups = ceildiv(c.panels, self.group)
        self.streams_weights = estimate(self.groups) > 1
        tiles = estimate(c.entries * self.groups * self.tiles)
        most = 4 * _TILES_PER_BLOCK if self.streams_weights else _TILES_PER_BLOCK
        self.blocks = evenly_shared(ceildiv(self.tiles, min(max(tiles // _LEAST_ITEMS, 1), most)))
        self.epilogues = [c.epilogue.shifted(self.line.symbol, r) for r in range(self.height)]
        self.streams = [x for each in self.epilogues for x in each.streams(c.rows, c.column)]

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.results = k.array(c.micro.dtype, self.height * c.micro.nr)
        columns, length = extent(c.column), self.line.extent
        is_regular = isinstance(columns, int) and isinstance(length, int)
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
        return k.kernel(c, items)

    def _across_group(self, scope: Scope, tile: Value, turn: Value, first: Value) -> None:
        c, k, size, width = self.c, self.k, self.k.size, self.c.micro.nr
        line, number = divmod(tile, size(self.line_tiles)) if self.lines else (tile, tile)
        top, columns = number * self.height, extent(c.column)
        place = coordinates(line, self.lines, [size(axis.extent) for axis in self.lines])
        scope = scope.inside(place | self.line.at(top))
        rows, end = size(self.line.extent) - top, (first + self.group).min(size(c.panels))
        whole = size(columns // width)
        with k.when(rows >= self.height):
            with k.loop(first, end.min(whole)) as panel:
                if columns // width != 0:
                    self._tile(scope, panel, width, turn)
            if isinstance(columns, int) and columns % width:
                with k.when(end > whole):
                    self._tile(scope, whole, columns % width, turn)
        if self.has_remainders:
            done = end if isinstance(columns, int) else whole.max(first)
            with k.loop((rows < self.height).select(first, done), end) as panel:
                self._shared_tile(scope, panel, rows.min(self.height))

    def _tile(self, scope: Scope, panel: Value, columns: int, turn: Value) -> None:
        c, k, micro = self.c, self.k, self.c.micro
        left, b = panel * micro.nr, self.b + panel * k.size(c.k_size * micro.nr)
        prefetch(scope.inside({c.column: left}), self.streams, columns)
        accumulators = Accumulators(k, micro, self.height, -(-columns // micro.lanes))
        a = k.pointer(c.a.buffer) + k.size(c.row_start, scope.bindings)
        row = self.line.symbol
        below = [
            k.size(Substitution({row: row.size + r})(c.row_start) - c.row_start, scope.bindings)
            for r in range(self.height)
        ]
        for offset, steps, weights in self._terms(b, turn):
            start, width = a + offset, micro.nr
            accumulators.add(
                ([_moved(start, k.size(step), down) for down in below], weights + i * width)
                for i, step in enumerate(steps)
            )
        if not is_short(c.epilogue):
            accumulators.store(self.results)
            return self._finish(scope, panel, k.index(self.height))
        starts = range(0, columns, micro.lanes)
        axis = Axis(c.column, extent(c.column))
        scopes = [scope.along(axis, left + j, min(micro.lanes, columns - j)) for j in starts]
        for epilogue, totals in zip(self.epilogues, accumulators.totals):
            for vector, total in zip(scopes, totals):
                run_epilogue(epilogue, vector, total.value.shuffle(range(vector.lanes)))
        return None

    def _terms(self, b: Pointer, turn: Value) -> Iterator[tuple[Value, list[Size], Pointer]]:
        """Loops over the sum. Gives a few terms: an offset, steps from it, and their weights."""
        c, k, width = self.c, self.k, self.c.micro.nr
        looped, unrolled = c.term_axes(), list[Axis]()
        while looped and _count([looped[-1], *unrolled]) <= _MOST_UNROLLED_K:
            unrolled.insert(0, looped.pop())
        # Weights come from main memory, so each of the first tiles fetches a share of the next.
        line = CACHE_LINE // c.micro.dtype.itemsize
        shares = max(UNROLL * width // line, 1)
        ahead = k.size(c.k_size * (self.group * width)) + turn % shares * line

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
        self.terms = RunsOfA(k.pointer(c.a.buffer), offsets, k.index(count), length, stride)

    def _shared_tile(self, scope: Scope, panel: Value, rows: Value) -> None:
        """For what is left over at the end of a line, or of columns whose number is open."""
        c, k = self.c, self.k
        with k.loop(rows) as row:
            self.row_offsets[row] = k.size(c.row_start, self._down(scope, row).bindings)
        b, part = (
            self.b + panel * k.size(c.k_size * c.micro.nr),
            Rows(k.index(0), k.index(0), rows, k.index(1)),
        )
        weights = Panel(b, b, panel, extent(c.column))
        call_micro_kernel(c.micro, part, self.terms, self.row_offsets, weights, self.results)
        self._finish(scope, panel, rows)

    def _finish(self, scope: Scope, panel: Value, rows: Value) -> None:
        c = self.c
        with self.k.loop(rows) as row:
            results = self.results + row * c.micro.nr
            finish_row(c.epilogue, self._down(scope, row), results, panel, c.micro.nr)

    def _down(self, scope: Scope, rows: Value) -> Scope:
        return scope.inside({self.line.symbol: scope.bindings[self.line.symbol] + rows})


def _moved(start: Pointer, first: Value, second: Value) -> Pointer:
    """What is fixed comes last, where it can be part of the instruction."""
    return start + first + second if first.number is None else start + second + first


def _count(axes: Sequence[Axis]) -> int:
    """How many positions these have. An open number counts as many."""
    count = product(axis.extent for axis in axes)
    return count if isinstance(count, int) else MOST_K


def _multiples(stride: Size, count: int) -> list[Size]:
    return [stride * i for i in range(count)]
