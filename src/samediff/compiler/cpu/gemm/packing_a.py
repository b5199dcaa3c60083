"""Packs a block of A, so that each micro-tile reads it in one stream."""

from __future__ import annotations

from samediff.compiler.cpu.gemm.inner_loop import RunsOfA, micro_rows
from samediff.compiler.cpu.gemm.micro_kernels import MicroTile
from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import BOOL, INT64

# All tiles take this many terms before going on, while the lines that they share are in cache.
_TERMS_AT_ONCE = 8


class PackedA:
    """The copy is [tile, term, row]. Rows that lie side by side move as one vector."""

    def __init__(
        self, k: KernelWriter, micro: MicroTile, offsets: Pointer, rows: Value, tiles: int, kc: int
    ) -> None:
        """`offsets` locate the `rows`. There is room for this many `tiles`, of this `kc`."""
        self._k, self._micro, self._offsets, self._rows = k, micro, offsets, rows
        self._copy = k.scratch(micro.dtype, tiles * (kc + _TERMS_AT_ONCE) * micro.mr)
        self._is_adjacent, self._no_offset = k.array(INT64, tiles), k.array(INT64, 1)
        self._no_offset[0] = 0
        self.row_offsets = k.array(INT64, tiles * micro.mr)
        with micro_rows(micro, rows) as part:
            is_adjacent, first = k.constant(1, BOOL), offsets[part.top]
            for step in range(micro.mr):
                is_adjacent &= offsets[(part.top + step).min(rows - 1)].eq(first + step)
            self._is_adjacent[part.number] = is_adjacent.convert(INT64)
            with k.loop(part.height) as row:
                self.row_offsets[part.top + row] = (
                    part.number * ((kc + _TERMS_AT_ONCE) * micro.mr) + row
                )

    def pack(self, terms: RunsOfA) -> RunsOfA:
        k, height, stride = self._k, self._micro.mr, terms.stride
        with (
            k.loop(terms.segments) as segment,
            k.loop(0, terms.length, _TERMS_AT_ONCE) as start,
            micro_rows(self._micro, self._rows) as part,
        ):
            stop = (start + _TERMS_AT_ONCE).min(terms.length)
            source = terms.a + terms.segment_offsets[segment]
            target = self._copy + (self.row_offsets[part.top] + segment * terms.length * height)
            is_adjacent, first = (
                self._is_adjacent[part.number].ne(0),
                source + self._offsets[part.top],
            )
            with k.when(is_adjacent), k.loop(start, stop) as i:
                (target + i * height).store((first + i * stride).load(height))
            with k.when(~is_adjacent), k.loop(part.height) as row:
                scattered = source + self._offsets[part.top + row]
                with k.loop(start, stop) as i:
                    (target + row)[i * height] = scattered[i * stride]
        return RunsOfA(
            self._copy, self._no_offset, k.index(1), terms.segments * terms.length, k.index(height)
        )
