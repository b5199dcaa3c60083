"""The register tile: the innermost loop of every matrix product and convolution."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samediff.compiler.machine.builder import Function, KernelBuilder, Variable
from samediff.compiler.machine.target import Target
from samediff.compiler.machine.values import BYTE, POINTER, Pointer, Value, type_text
from samediff.core.dtypes import INT32, INT64, DataType
from samediff.core.sizes import Size

# Each row takes a general register for its address; x86-64 has none left for a ninth.
_MOST_ROWS = 8
_UNROLL = 4
CACHE_LINE = 64

_INT16 = np.dtype(np.int16)
# x86's instruction that multiplies int16 lanes and adds neighbours, by the width of a vector.
_PAIR_PRODUCTS = {
    16: "llvm.x86.sse2.pmadd.wd",
    32: "llvm.x86.avx2.pmadd.wd",
    64: "llvm.x86.avx512.pmaddw.d.512",
}


@dataclass(frozen=True)
class Tile:
    """A block of results that stays in registers: `rows` by `vectors` of `lanes`."""

    target: Target
    dtype: DataType
    vectors: int
    # Whether each int32 of the operands holds two int16 terms.
    is_paired: bool = False

    @classmethod
    def for_columns(cls, target: Target, dtype: DataType, columns: Size) -> Tile:
        """Of the tiles that the registers can hold, the quickest over this many columns."""
        tiles = [cls(target, dtype, vectors) for vectors in range(target.registers // 8, 0, -1)]
        if not isinstance(columns, int):
            return cls(target, dtype, 2)
        # A tile of one vector loads as much as it multiplies, which slows it by about a third.
        return min(tiles, key=lambda t: -(-columns // t.columns) * max(t.vectors, 1.35))

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if not self.is_paired:
            return a.multiply_add(b, total)
        halves = [
            x.k.pure(f"bitcast {x} to {type_text(_INT16, 2 * x.lanes)}", _INT16, 2 * x.lanes, x)
            for x in a.matched(b)
        ]
        return total + a.k.call(_PAIR_PRODUCTS[self.target.vector_bytes], halves, INT32, self.lanes)

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def rows(self) -> int:
        """Beside the sums, one row of b and one repeated element of a need registers."""
        return min((self.target.registers - self.vectors - 1) // self.vectors, _MOST_ROWS)


class Terms(NamedTuple):
    """The left operand's part in a sum, read in place: `segments` runs of `length` elements.

    Element i of segment s of row r lies at a + row_offsets[r] + segment_offsets[s] + i * stride.
    """

    a: Pointer
    segment_offsets: Pointer
    segments: Value
    length: Value
    stride: Value | None = None  # None for 1


class Rows(NamedTuple):
    """The rows of one tile."""

    number: Value
    top: Value
    count: Value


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
    b: Pointer,
    next_b: Pointer,
    sums: Pointer,
    adds: Value | int = 0,
) -> None:
    """sums[rows, columns] = (or, if it `adds`, +=) a b, where b is a packed [terms, columns].

    Weights come from main memory, so each of the first tiles fetches a share of the next panel.
    """
    a, segment_offsets, segments, length, stride = terms
    shares = max(_UNROLL * tile.columns * tile.dtype.itemsize // CACHE_LINE, 1)
    lines = segments * length // _UNROLL
    ahead = next_b.of(BYTE) + rows.number.min(shares - 1) * (lines * CACHE_LINE)
    left: list[Value | Pointer | int] = [
        a,
        row_offsets + rows.top,
        segment_offsets,
        segments,
        length,
        stride or 1,
    ]
    a.k.call(_tile_product(tile, stride is None), [rows.count, *left, b, sums, adds, ahead])


@functools.cache
def _tile_product(tile: Tile, unit_stride: bool) -> Function:
    """One function serves every layer, which keeps their own code small."""
    kinds = (
        INT64,
        POINTER,
        POINTER,
        POINTER,
        INT64,
        INT64,
        INT64,
        POINTER,
        POINTER,
        INT64,
        POINTER,
    )
    k = KernelBuilder(tile.target, *kinds)
    row_count, a, row_offsets, segment_offsets, segments, length, stride, b, c, adds, ahead = (
        k.parameters
    )
    for count in range(tile.rows, 0, -1):
        with k.when(row_count.eq(count)):
            rows = [Pointer(a, tile.dtype) + Pointer(row_offsets, INT64)[r] for r in range(count)]
            sums = _Sums(k, tile, rows, Pointer(c, tile.dtype))
            with k.when(adds.ne(0)):
                sums.load()
            step = k.index(1) if unit_stride else stride
            fetched = k.variable(ahead)
            with k.loop(segments) as segment:
                start = Pointer(segment_offsets, INT64)[segment]
                panel = Pointer(b, tile.dtype) + segment * length * tile.columns
                with k.loop(0, length & -_UNROLL, _UNROLL) as i:
                    line = Pointer(fetched.value, BYTE)
                    line.prefetch()
                    fetched.value = (line + CACHE_LINE).address
                    for j in range(_UNROLL):
                        sums.add(
                            start + i * step, j * step, panel + i * tile.columns + j * tile.columns
                        )
                with k.loop(length & -_UNROLL, length) as i:
                    sums.add(start + i * step, k.index(0), panel + i * tile.columns)
            sums.store()
            k.leave()
    return k.finish()


class _Sums:
    def __init__(self, k: KernelBuilder, tile: Tile, rows: list[Pointer], c: Pointer) -> None:
        self._tile, self._rows = tile, rows
        zeros = k.constant(0, tile.dtype).splat(tile.lanes)
        self._columns = range(0, tile.columns, tile.lanes)
        self._totals: dict[tuple[int, int], Variable] = {
            (r, j): k.variable(zeros) for r in range(len(rows)) for j in self._columns
        }
        self._places = {(r, j): c + (r * tile.columns + j) for r, j in self._totals}

    def load(self) -> None:
        for key, total in self._totals.items():
            total.value = self._places[key].load(self._tile.lanes)

    def add(self, offset: Value, further: Value, b: Pointer) -> None:
        b_row = {j: (b + j).load(self._tile.lanes) for j in self._columns}
        for r, row in enumerate(self._rows):
            element = row[offset + further]
            for j, vector in b_row.items():
                self._totals[r, j].value = self._tile.multiply_add(
                    vector, element, self._totals[r, j].value
                )

    def store(self) -> None:
        for key, total in self._totals.items():
            self._places[key].store(total.value)
