"""The micro-kernel's loop over K, which is the innermost of every GEMM and convolution."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple, TypeAlias

from samediff.compiler.cpu.gemm.micro_kernels import MicroTile
from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function, KernelBuilder, Variable, builder_of
from samediff.compiler.llvm.target import CACHE_LINE
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.sizes import Size

UNROLL = 4
# How often the unrolled steps ask for more of the next panel. A single row has no time for that.
_FETCHES = 2

# How the terms of a row lie: side by side, a stride apart, or each in a segment of its own.
Spacing: TypeAlias = Literal["adjacent", "strided", "listed"]


class RunsOfA(NamedTuple):
    """The left operand's part in a sum, read in place: `segments` runs of `length` elements.

    Element i of segment s of row r lies at a + row_offsets[r] + segment_offsets[s] + i * stride.
    """

    a: Pointer
    segment_offsets: Pointer
    segments: Value
    length: Value
    stride: Value

    @property
    def spacing(self) -> Spacing:
        if self.length.number == 1:
            return "listed"
        return "adjacent" if self.stride.number == 1 else "strided"


class Panel(NamedTuple):
    """A packed [terms, micro.nr] part of the right operand, which has `columns` in all."""

    start: Pointer
    following: Pointer
    number: Value
    columns: Size


class Rows(NamedTuple):
    """The rows of one tile, which has that `number` among so many `tiles`."""

    number: Value
    top: Value
    height: Value
    tiles: Value


def micro_rows(micro: MicroTile, rows: Value) -> AbstractContextManager[Rows]:
    return even_rows(micro.mr, rows)


@contextmanager
def even_rows(most: int, rows: Value) -> Iterator[Rows]:
    """Loops over tiles of nearly equal height, since a very low one cannot fill the pipeline."""
    count = (rows + (most - 1)) // most
    height, taller = rows // count, rows % count
    with builder_of(rows).loop(count) as number:
        top = number * height + number.min(taller)
        yield Rows(number, top, height + (number < taller).convert(INT64), count)


def call_micro_kernel(
    micro: MicroTile,
    rows: Rows,
    terms: RunsOfA,
    row_offsets: Pointer,
    panel: Panel,
    sums: Pointer,
    adds: Value | int = 0,
) -> None:
    """sums[rows, columns] = (or, if it `adds`, +=) the terms times the panel.

    Weights come from main memory, so each of the tiles fetches an even share of the next panel.
    """
    a, segment_offsets, segments, length, stride = terms
    unrolled, fetches = UNROLL * micro.nr * micro.dtype.itemsize, rows.tiles * _FETCHES
    pace = ((fetches + (unrolled - 1)) // fetches).min(CACHE_LINE)
    ahead = panel.following.of(BYTE) + rows.number * (segments * length // UNROLL * _FETCHES * pace)
    places = a, panel.start, sums, row_offsets + rows.top, segment_offsets, ahead
    counts = rows.height, segments, length, stride, a.k.index(adds), pace
    function = builder_of(a).address_of(micro_kernel(micro, terms.spacing, micro.vectors))
    if isinstance(panel.columns, int):
        last, rest = divmod(panel.columns - 1, micro.nr)
        if (vectors := rest // micro.lanes + 1) < micro.vectors:
            narrow = builder_of(a).address_of(micro_kernel(micro, terms.spacing, vectors))
            function = panel.number.eq(last).select(narrow, function)
    builder_of(a).call(function, [*places, *counts])


@functools.cache
def micro_kernel(micro: MicroTile, spacing: Spacing, vectors: int) -> Function:
    """One function serves every layer, which keeps their own code small."""
    k = CheckedBuilder(micro.target, *[POINTER] * 6, *[INT64] * 6)
    a, b, c = (Pointer(address, micro.dtype) for address in k.parameters[:3])
    row_offsets, segment_offsets = (Pointer(address, INT64) for address in k.parameters[3:5])
    ahead, row_count, segments, length, stride, adds, pace = k.parameters[5:]

    def run(count: Value, offset: Callable[[Value, int], Value], panel: Pointer) -> None:
        def add(i: Value, count: int = 1) -> None:
            places = ((offset(i, j), panel + i * micro.nr + j * micro.nr) for j in range(count))
            sums.add(([row + place for row in rows], b_row) for place, b_row in places)

        def fetch(distance: Value) -> None:
            line = Pointer(fetched.value, BYTE)
            line.prefetch()
            fetched.value = (line + distance).address

        if micro.dtype.kind != "f":  # unrolled, LLVM regroups integer sums and spills them
            with k.loop(count) as i:
                fetch(pace * _FETCHES // UNROLL)
                add(i)
            return
        with k.loop(0, count & -UNROLL, UNROLL) as i:
            for _ in range(min(len(rows), _FETCHES)):
                fetch(pace)
            add(i, UNROLL)
        with k.loop(count & -UNROLL, count) as i:
            add(i)

    fetched, step = k.variable(ahead), k.index(1) if spacing == "adjacent" else stride
    for height in range(micro.mr, 0, -1):
        with k.when(row_count.eq(height)):
            rows = [a + row_offsets[r] for r in range(height)]
            sums = Accumulators(k, micro, height, vectors)
            if spacing == "listed":
                run(segments, lambda i, j: (segment_offsets + i)[j], b)
            else:
                with k.loop(segments) as segment:
                    start = segment_offsets[segment]
                    offset = functools.partial(_evenly_spaced, start, step)
                    run(length, offset, b + segment * length * micro.nr)
            # Added last, earlier chunks do not swallow the digits of this one's terms.
            with k.when(adds.ne(0)):
                sums.add_from(c)
            sums.store(c)
            for r, j in itertools.product(range(height), range(vectors, micro.vectors)):
                (c + (r * micro.nr + j * micro.lanes)).store(sums.zeros)
            k.leave()
    return k.finish()


def _evenly_spaced(start: Value, step: Value, i: Value, j: int) -> Value:
    return start + i * step + step * j


class Accumulators:
    """The registers of a tile, or of its first `vectors` in each row."""

    def __init__(self, k: KernelBuilder, micro: MicroTile, height: int, vectors: int) -> None:
        self._micro, self.zeros = micro, k.constant(0, micro.dtype).splat(micro.lanes)
        self._columns = range(0, vectors * micro.lanes, micro.lanes)
        self.totals = [[k.variable(self.zeros) for _ in self._columns] for _ in range(height)]

    def add(self, terms: Iterable[tuple[Sequence[Pointer], Pointer]]) -> None:
        """Each term is an element of the left operand for each row, and a row of the panel."""
        micro, sums = self._micro, [[total.value for total in row] for row in self.totals]
        for a, b in terms:
            builder_of(b).forget_loads()  # the terms of overlapping windows read the same elements
            b_row = [(b + j).load(micro.lanes) for j in self._columns]
            for place, row in zip(a, sums):
                element = place.load().splat(micro.lanes)
                row[:] = (
                    micro.kernel.multiply_add(element, x, total) for x, total in zip(b_row, row)
                )
        for total, value in zip(itertools.chain(*self.totals), itertools.chain(*sums)):
            total.value = value

    def add_from(self, c: Pointer) -> None:
        for place, total in self._places(c):
            total.value += place.load(self._micro.lanes)

    def store(self, c: Pointer) -> None:
        for place, total in self._places(c):
            place.store(total.value)

    def _places(self, c: Pointer) -> Iterator[tuple[Pointer, Variable]]:
        for r, totals in enumerate(self.totals):
            for j, total in zip(self._columns, totals):
                yield c + (r * self._micro.nr + j), total
