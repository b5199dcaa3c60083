"""The 8-bit GEMM: matrix products, and convolutions of any rank.

An item packs a block of A's rows, window by window, and multiplies it with a range of B's panels. A
group of columns at a time goes through the epilogue, which usually makes 8-bit codes of it again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from samediff.compiler.cpu.gemm.micro_kernels import MicroTile
from samediff.compiler.cpu.gemm.spec import GemmSpec
from samediff.compiler.cpu.integer.blocks import ENTRY_FIELDS, Block, multiply_block, scan_rows
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import Axis, coordinates, merged, overlapping_vectors, vectors
from samediff.compiler.cpu.loops.epilogue import is_short, prefetch, run_epilogue
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.buffers import THREADS, evenly_shared
from samediff.compiler.ir.expressions import Expr, Load, extent
from samediff.compiler.ir.strides import index_expressions
from samediff.compiler.llvm.builder import Function
from samediff.compiler.llvm.target import CACHE_LINE, Target
from samediff.compiler.llvm.values import Value
from samediff.core.dtypes import INT32, INT64, extremes
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, Symbol, ceildiv, floordiv, is_less, maximum, minimum

_TILES_PER_BLOCK = 12
# From this zero point on, counted from the lowest code, codes are safer taken as signed.
_CENTRED = 80


@frozen(eq=False)
class IntegerGemmSpec(GemmSpec):
    """A holds codes, in runs along K. B is int8: [panel, K / 4, NR, 4], filled up with zeros."""

    kind = "integer"

    # The micro-tile for codes whose zero point is near the middle of their range.
    centred: MicroTile
    # The first element of [panel, 2, NR]: the zero point of each column, and then its sum.
    columns: Load
    a_zero: Expr

    @property
    def work(self) -> Size:
        return floordiv(super().work, 2)


def emit_integer_gemm(target: Target, spec: IntegerGemmSpec) -> Kernel:
    return _Writer(spec).write()


class _Writer:
    def __init__(self, c: IntegerGemmSpec) -> None:
        self.c, self.k, micro = c, KernelWriter(c.micro.target), c.micro
        self.steps, self.block_rows = ceildiv(c.k_size, 4), _TILES_PER_BLOCK * micro.mr
        # In lanes. An odd number of cache lines keeps the rows of a micro-tile in different sets.
        self.pitch = (2 * floordiv(c.k_size, 2 * CACHE_LINE) + 3) * (CACHE_LINE // 4)
        # Four registers of results fill one of codes.
        self.widths = [4 * micro.lanes, 2 * micro.lanes, micro.lanes, min(4, micro.lanes)]
        self.unit = math.lcm(micro.nr, self.widths[0])
        self.group, self.units = 2 * self.unit, ceildiv(extent(c.column), self.unit)

        # Where the weights are the larger operand, each thread reads only its own columns.
        by_columns = is_less(2 * c.row_count * c.entries, extent(c.column))
        blocks = ceildiv(c.row_count, self.block_rows)
        self.blocks = blocks + (1 - by_columns) * (evenly_shared(blocks) - blocks)
        spare = maximum(floordiv(THREADS.size, blocks * c.entries), by_columns * THREADS.size)
        self.shares = maximum(minimum(spare, self.units), 1)

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.a = k.scratch(INT32, self.block_rows * self.pitch)
        self.row_sums = k.array(INT32, self.block_rows)
        listed = ENTRY_FIELDS * self.steps if c.micro.kernel.saturates else 0
        self.entries = k.scratch(INT32, self.block_rows * listed)
        self.results = k.scratch(INT32, self.block_rows * self.group)

        zero = Scope(k).value(c.a_zero).convert(INT64) - extremes(c.a.dtype)[0]
        self.is_centred = zero >= _CENTRED
        lowest = (extremes(micro.kernel.operand)[0] for micro in (c.centred, c.micro))
        self.a_zero = zero + (bottom := self.is_centred.select(*lowest))
        self.flip = (bottom - extremes(c.a.dtype)[0]).convert(c.a.dtype)

        batch = [Axis(symbol, extent(symbol)) for symbol in c.batch]
        with k.loop(k.begin, k.end) as item:
            rest, block = divmod(item, size(self.blocks))
            entry, share = divmod(rest, size(self.shares))
            scope = Scope(k, self._coordinates(entry, batch))
            top, end = (n * size(c.row_count) // size(self.blocks) for n in (block, block + 1))
            left, right = (n * size(self.units) // size(self.shares) for n in (share, share + 1))
            right = (right * self.unit).min(size(extent(c.column)))
            with k.when(top < end):
                entry_count = self._pack(scope, top, end - top, left * self.unit)
                with k.loop(left * self.unit, right, self.group) as start:
                    stop = (start + self.group).min(right)
                    self._multiply(scope, end - top, entry_count, start, stop)
                    self._finish(scope, top, end - top, start, stop, right)
        return k.kernel(c, c.entries * self.shares * self.blocks)

    def _coordinates(self, position: Value, axes: Sequence[Axis]) -> dict[Symbol, Value]:
        return coordinates(position, axes, [self.k.size(axis.extent) for axis in axes])

    def _chosen(self, function: Callable[[MicroTile], Function]) -> Value:
        both = (self.k.address_of(function(micro)) for micro in (self.c.centred, self.c.micro))
        return self.is_centred.select(*both)

    def _pack(self, scope: Scope, top: Value, rows: Value, left: Value) -> Value:
        """Copies rows of A, as the micro-kernel's type of code. It gives the number of entries."""
        c, k, size, lanes = self.c, self.k, self.k.size, 4 * self.c.micro.lanes
        (*segments, run), row_axes = c.term_axes(), merged(c.rows, [c.row_start])
        with k.loop(rows) as row, ExitStack() as loops:
            self._fetch_results(scope, top + row, left)
            bindings = {**scope.bindings, **self._coordinates(top + row, row_axes)}
            source = k.pointer(c.a.buffer) + size(c.row_start, bindings)
            target = (self.a + row * size(self.pitch)).of(c.a.dtype)
            if c.k_size % lanes != 0:
                (target + size(c.k_size)).store(k.constant(0, c.a.dtype).splat(lanes))
            done = k.index(0)
            for axis in segments:
                position = loops.enter_context(k.loop(size(axis.extent)))
                source += position * size(c.stride_along(axis))
                done = done * size(axis.extent) + position
            target += done * size(run.extent)
            while isinstance(run.extent, int) and lanes > max(run.extent, 1):
                lanes //= 2
            whole = k.index(0), size(run.extent)
            for at, width in overlapping_vectors(k, *whole, run.extent, [lanes]):
                (target + at).store((source + at).load(width) ^ self.flip)
        counts = size(self.pitch), rows, size(self.steps)
        arguments = self.a, *counts, self.row_sums, self.entries
        entry_count = k.call(self._chosen(scan_rows), arguments, INT64)
        with k.loop(rows) as row:
            self.row_sums[row] -= (self.a_zero * size(c.k_size)).convert(INT32)
        return entry_count

    def _fetch_results(self, scope: Scope, row: Value, left: Value) -> None:
        """Ask for a group's memory ahead of its epilogue: another core may still hold it."""
        c = self.c
        streams = c.epilogue.streams(c.rows, c.column)
        place = self._coordinates(row, merged(c.rows, [x.offset for x in streams]))
        prefetch(scope.inside(place | {c.column: left}), streams, self.group)

    def _multiply(
        self, scope: Scope, rows: Value, entry_count: Value, start: Value, stop: Value
    ) -> None:
        c, k, size, nr = self.c, self.k, self.k.size, self.c.micro.nr
        b, columns = (
            (k.pointer(x.buffer) + size(x.offset, scope.bindings)).of(INT32)
            for x in (c.b, c.columns)
        )
        block = Block(
            a=self.a,
            row_sums=self.row_sums,
            entries=self.entries,
            b=b + start * size(self.steps),
            columns=columns + start * 2,
            results=self.results,
            pitch=size(self.pitch),
            rows=rows,
            steps=size(self.steps),
            entry_count=entry_count,
            panels=(stop - start + (nr - 1)) // nr,
            results_pitch=k.index(self.group),
            a_zero=self.a_zero,
            k_size=size(c.k_size),
        )
        k.call(self._chosen(multiply_block), block)

    def _finish(
        self, scope: Scope, top: Value, rows: Value, start: Value, stop: Value, right: Value
    ) -> None:
        c, k, total = self.c, self.k, extent(self.c.column)
        row_axes = merged(c.rows, index_expressions([c.epilogue.statement]))
        widths = self.widths[0 if is_short(c.epilogue, 2) else 1 :]
        with k.loop(rows) as row:
            with k.when(stop < right):
                self._fetch_results(scope, top + row, stop)
            line = scope.inside(self._coordinates(top + row, row_axes))
            line.hoist([c.epilogue.statement], [c.column])
            results = self.results + (row * self.group - start)
            for column, lanes in vectors(k, start, stop, total, widths):
                element = line.along(Axis(c.column, total), column, lanes)
                run_epilogue(c.epilogue, element, (results + column).load(lanes))
