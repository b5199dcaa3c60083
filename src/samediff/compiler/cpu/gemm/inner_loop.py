"""The register tile: the innermost loop of every matrix product and convolution."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from samediff.compiler.cpu.target import Target
from samediff.compiler.llvm.builder import Function, KernelBuilder, Variable
from samediff.compiler.llvm.values import BYTE, POINTER, Pointer, Value
from samediff.core.dtypes import INT64, DataType
from samediff.core.sizes import Size

# Each row takes a general register for its address; x86-64 has none left for a ninth.
_MOST_ROWS = 8
UNROLL = 4
CACHE_LINE = 64


@dataclass(frozen=True)
class Tile:
    """A block of results that stays in registers: `rows` by `vectors` of `lanes`."""

    target: Target
    dtype: DataType
    vectors: int
    # Whether each int32 of the operands holds two int16 terms.
    is_paired: bool = False

    @classmethod
    def for_columns(cls, target: Target, dtype: DataType, columns: Size, rows: Size = 4) -> Tile:
        """Of the tiles that the registers can hold, the quickest over this many columns."""
        if not isinstance(columns, int):
            return cls(target, dtype, 2)
        if rows in (1, 2):  # only a wide tile has sums enough to fill the pipeline
            return cls(target, dtype, min(max(-(-columns // target.lanes(dtype)), 1), 4))
        tiles = [cls(target, dtype, vectors) for vectors in (4, 2, 3, 1)]
        return min((tile for tile in tiles if tile.rows >= 4), key=lambda t: t._time(columns))

    def _time(self, columns: int) -> float:
        """One vector cannot fill the pipeline. Beyond that, fewer loads are a little quicker."""
        loads = (self.rows + 2 * self.vectors) / (self.rows * self.vectors)
        return -(-columns // self.columns) * max(self.vectors, 1.2) * (1 + loads / 4)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return total + a.pair_products(b) if self.is_paired else a.multiply_add(b, total)

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def fetch_shares(self) -> int:
        """How many tiles fetch a panel between them, each at one line for its unrolled terms."""
        return max(UNROLL * self.columns * self.dtype.itemsize // CACHE_LINE, 1)

    @property
    def rows(self) -> int:
        """Beside the sums, one row of b and one element of a need registers; so does a product,
        where there is no fused multiply-add.
        """
        spare = self.target.registers - self.vectors - 1 - (self.dtype.kind != "f")
        return min(spare // self.vectors, _MOST_ROWS)


# How the terms of a row lie: side by side, a stride apart, or each in a segment of its own.
Spacing: TypeAlias = Literal["adjacent", "strided", "listed"]


class Terms(NamedTuple):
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
    """A packed [terms, tile.columns] part of the right operand, which has `columns` in all."""

    start: Pointer
    following: Pointer
    number: Value
    columns: Size


class Rows(NamedTuple):
    """The rows of one tile."""

    number: Value
    top: Value
    height: Value


@contextmanager
def tile_rows(tile: Tile, rows: Value) -> Iterator[Rows]:
    """Loops over tiles of nearly equal height, since a very low one cannot fill the pipeline."""
    count = (rows + (tile.rows - 1)) // tile.rows
    height, taller = rows // count, rows % count
    with rows.k.loop(count) as number:
        top = number * height + number.min(taller)
        yield Rows(number, top, height + (number < taller).convert(INT64))


def multiply_tile(
    tile: Tile,
    rows: Rows,
    terms: Terms,
    row_offsets: Pointer,
    panel: Panel,
    sums: Pointer,
    adds: Value | int = 0,
) -> None:
    """sums[rows, columns] = (or, if it `adds`, +=) the terms times the panel.

    Weights come from main memory, so each of the first tiles fetches a share of the next panel.
    """
    a, segment_offsets, segments, length, stride = terms
    lines = segments * length // UNROLL
    ahead = panel.following.of(BYTE) + rows.number.min(tile.fetch_shares - 1) * (lines * CACHE_LINE)
    places = a, panel.start, sums, row_offsets + rows.top, segment_offsets, ahead
    counts = rows.height, segments, length, stride, a.k.index(adds)
    function = a.k.address_of(_tile_product(tile, terms.spacing, tile.vectors))
    if isinstance(panel.columns, int):
        last, rest = divmod(panel.columns - 1, tile.columns)
        if (vectors := rest // tile.lanes + 1) < tile.vectors:
            narrow = a.k.address_of(_tile_product(tile, terms.spacing, vectors))
            function = panel.number.eq(last).select(narrow, function)
    a.k.call(function, [*places, *counts])


@functools.cache
def _tile_product(tile: Tile, spacing: Spacing, vectors: int) -> Function:
    """One function serves every layer, which keeps their own code small."""
    k = KernelBuilder(tile.target, *[POINTER] * 6, *[INT64] * 5)
    a, b, c = (Pointer(address, tile.dtype) for address in k.parameters[:3])
    row_offsets, segment_offsets = (Pointer(address, INT64) for address in k.parameters[3:5])
    ahead, row_count, segments, length, stride, adds = k.parameters[5:]

    def run(count: Value, offset: Callable[[Value, int], Value], panel: Pointer) -> None:
        def add(i: Value, count: int = 1) -> None:
            places = (
                (offset(i, j), panel + i * tile.columns + j * tile.columns) for j in range(count)
            )
            sums.add(([row + place for row in rows], b_row) for place, b_row in places)

        with k.loop(0, count & -UNROLL, UNROLL) as i:
            line = Pointer(fetched.value, BYTE)
            line.prefetch()
            fetched.value = (line + CACHE_LINE).address
            if tile.dtype.kind != "f":  # unrolled, LLVM regroups integer sums and spills them
                with k.loop(i, i + UNROLL) as term:
                    add(term)
            else:
                add(i, UNROLL)
        with k.loop(count & -UNROLL, count) as i:
            add(i)

    fetched, step = k.variable(ahead), k.index(1) if spacing == "adjacent" else stride
    for height in range(tile.rows, 0, -1):
        with k.when(row_count.eq(height)):
            rows = [a + row_offsets[r] for r in range(height)]
            sums = Sums(k, tile, height, vectors)
            if spacing == "listed":
                run(segments, lambda i, j: (segment_offsets + i)[j], b)
            else:
                with k.loop(segments) as segment:
                    start = segment_offsets[segment]
                    offset = functools.partial(_evenly_spaced, start, step)
                    run(length, offset, b + segment * length * tile.columns)
            # Added last, earlier chunks do not swallow the digits of this one's terms.
            with k.when(adds.ne(0)):
                sums.add_from(c)
            sums.store(c)
            for r, j in itertools.product(range(height), range(vectors, tile.vectors)):
                (c + (r * tile.columns + j * tile.lanes)).store(sums.zeros)
            k.leave()
    return k.finish()


def _evenly_spaced(start: Value, step: Value, i: Value, j: int) -> Value:
    return start + i * step + step * j


class Sums:
    """The registers of a tile, or of its first `vectors` in each row."""

    def __init__(self, k: KernelBuilder, tile: Tile, height: int, vectors: int) -> None:
        self._tile, self.zeros = tile, k.constant(0, tile.dtype).splat(tile.lanes)
        self._columns = range(0, vectors * tile.lanes, tile.lanes)
        self.totals = [[k.variable(self.zeros) for _ in self._columns] for _ in range(height)]

    def add(self, terms: Iterable[tuple[Sequence[Pointer], Pointer]]) -> None:
        """Each term is an element of the left operand for each row, and a row of the panel."""
        tile, sums = self._tile, [[total.value for total in row] for row in self.totals]
        for a, b in terms:
            b.k.forget_loads()  # the terms of overlapping windows read the same elements
            b_row = [(b + j).load(tile.lanes) for j in self._columns]
            for place, row in zip(a, sums):
                element = place.load().splat(tile.lanes)
                row[:] = (tile.multiply_add(x, element, total) for x, total in zip(b_row, row))
        for total, value in zip(itertools.chain(*self.totals), itertools.chain(*sums)):
            total.value = value

    def add_from(self, c: Pointer) -> None:
        for place, total in self._places(c):
            total.value += place.load(self._tile.lanes)

    def store(self, c: Pointer) -> None:
        for place, total in self._places(c):
            place.store(total.value)

    def _places(self, c: Pointer) -> Iterator[tuple[Pointer, Variable]]:
        for r, totals in enumerate(self.totals):
            for j, total in zip(self._columns, totals):
                yield c + (r * self._tile.columns + j), total
