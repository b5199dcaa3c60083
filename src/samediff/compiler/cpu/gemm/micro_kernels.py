"""The micro-kernels, as rows of a table, and the MR by NR block of results that one computes.

A row says how one SIMD lane of A and of B add to an accumulator. All loops and all packing follow
from that, so a new instruction is one row and one small function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Value, in_pieces
from samediff.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, DataType
from samediff.core.frozen import frozen
from samediff.core.sizes import Size

# Each row takes a general register for its address; x86-64 has none left for a ninth.
_MOST_ROWS = 8
INT8, INT16 = np.dtype(np.int8), np.dtype(np.int16)


class MicroKernel(NamedTuple):
    name: str
    # The type of A's elements, and that of the accumulators. Beside bytes, B's are int8.
    operand: DataType
    accumulator: DataType
    # (a, b, accumulator), as vectors of the accumulator's type, to the new accumulator.
    multiply_add: Callable[[Value, Value, Value], Value]
    # The registers that this needs beside its arguments.
    temporaries: int = 0
    # The extension of the instruction set that it needs, by LLVM's name.
    needs: str | None = None
    # The time of one step, in that of an instruction.
    cost: int = 1
    # Whether it saturates where two neighbours in A sum to more than half of what they could.
    saturates: bool = False
    # What it adds to each element of B before multiplying.
    b_offset: int = 0

    @property
    def k_step(self) -> int:
        """How many consecutive steps along K are packed in one lane."""
        return self.accumulator.itemsize // self.operand.itemsize

    def __str__(self) -> str:
        return self.name


def int16_pairs(a: Value, b: Value, total: Value) -> Value:
    """LLVM makes one vpmaddwd of this."""
    products = a.bits_as(INT16).convert(INT32) * b.bits_as(INT16).convert(INT32)
    even, odd = (products.shuffle(range(start, products.lanes, 2)) for start in (0, 1))
    return total + (even + odd)


def byte_quads(dtype: DataType, a: Value, b: Value, total: Value) -> Value:
    """The definition of all rows on bytes: four products to a lane, of A's `dtype` with int8."""

    def halves(x: Value, is_signed: bool) -> list[Value]:
        words = x.bits_as(INT16 if is_signed else np.dtype(np.uint16))
        return [half.bits_as(INT32) for half in (words << 8 >> 8, words >> 8)]

    for left, right in zip(halves(a, dtype == INT8), halves(b, True)):
        total = int16_pairs(left, right, total)
    return total


def _unsigned_quads(a: Value, b: Value, total: Value) -> Value:
    return byte_quads(UINT8, a, b, total)


def _vpmaddubsw(unsigned: Value, signed: Value, total: Value) -> Value:
    name = "avx2.pmadd.ub.sw" if total.lanes >= 8 else "ssse3.pmadd.ub.sw.128"

    def pairs(a: Value, b: Value) -> Value:
        operands = [a.bits_as(INT8), b.bits_as(INT8)]
        return a.k.call(f"llvm.x86.{name}", operands, INT16, 2 * a.lanes, pure=True).bits_as(INT32)

    ones = total.k.constant(0x10001, INT32).splat(total.lanes)
    return int16_pairs(in_pieces(pairs, 8, unsigned, signed), ones, total)


def _vpmaddubsw_signed(a: Value, b: Value, total: Value) -> Value:
    return _vpmaddubsw((b.bits_as(INT8) ^ -128).bits_as(INT32), a, total)


def _vpdpbusd(a: Value, b: Value, total: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    return a.k.call(name, [total, a.bits_as(INT8), b.bits_as(INT8)], INT32, total.lanes, pure=True)


def _sdot(a: Value, b: Value, total: Value) -> Value:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return a.k.call(name, [total, a.bits_as(INT8), b.bits_as(INT8)], INT32, 4, pure=True)


_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]

# Of those that suit, the first is taken.
MICRO_KERNELS = (
    MicroKernel("float32 fma", FLOAT32, FLOAT32, Value.multiply_add),
    MicroKernel("float64 fma", FLOAT64, FLOAT64, Value.multiply_add),
    MicroKernel("vpdpbusd", UINT8, INT32, _vpdpbusd, needs="avx512vnni"),
    MicroKernel("vpdpbusd", UINT8, INT32, _vpdpbusd, needs="avxvnni"),
    MicroKernel("sdot", INT8, INT32, _sdot, needs="dotprod"),
    MicroKernel("vpmaddubsw", UINT8, INT32, _vpmaddubsw, 2, "avx2", cost=3, saturates=True),
    MicroKernel("vpmaddubsw, signed", INT8, INT32, _vpmaddubsw_signed, 2, "avx2", 3, True, 128),
    MicroKernel("byte quads", UINT8, INT32, _unsigned_quads, 5, cost=6),
    MicroKernel("int16 pairs", INT16, INT32, int16_pairs, 1, needs="sse2", cost=2),
    *(MicroKernel(str(kind), kind, kind, Value.multiply_add, 1, cost=2) for kind in _INTEGERS),
)


def micro_kernels_for(
    target: Target, accumulator: DataType, *operands: DataType
) -> list[MicroKernel]:
    """Those that the target runs on one of these types of operand, the best first."""
    return [
        kernel
        for kernel in MICRO_KERNELS
        if kernel.accumulator == accumulator
        and kernel.operand in (operands or (accumulator,))
        and kernel.needs in (None, *target.extensions)
    ]


def mismatches(target: Target, kernel: MicroKernel) -> Function:
    """(): on how many of some thousand vectors a row on bytes differs from its definition."""
    k, lanes = KernelBuilder(target, result=INT64), target.lanes(INT32)
    noise, count = k.variable(k.lane_numbers(lanes).convert(INT32)), k.variable(0)

    def drawn() -> Value:
        noise.value = noise.value * 1664525 + 1013904223
        return noise.value

    with k.loop(4096):
        operands = drawn(), drawn(), drawn()
        differs = kernel.multiply_add(*operands).ne(byte_quads(kernel.operand, *operands))
        count.value += differs.any().convert(INT64)
    k.leave(count.value)
    return k.finish()


@frozen
class MicroTile:
    """The results that stay in registers: `mr` rows of `vectors`, which are `nr` columns."""

    target: Target
    kernel: MicroKernel
    vectors: int

    @classmethod
    def for_columns(
        cls, target: Target, kernel: MicroKernel, columns: Size, rows: Size = 4
    ) -> MicroTile:
        """Of those that the registers can hold, the quickest over this many columns."""
        if not isinstance(columns, int):
            return cls(target, kernel, 2)
        if rows in (1, 2):  # only a wide one has accumulators enough to fill the pipeline
            vectors = -(-columns // target.lanes(kernel.accumulator))
            most = 8 if rows == 1 and kernel.k_step == 1 else 4
            return cls(target, kernel, min(max(vectors, 1), most))
        choices = [cls(target, kernel, vectors) for vectors in (4, 2, 3, 1)]
        return min(
            (x for x in choices if x.mr >= 4 or x.vectors == 1), key=lambda x: x._time(columns)
        )

    def without_remainders(self, rows: int, columns: int) -> MicroTile:
        """This tile or, if only that divides the result, a wider one with as many accumulators."""
        wider = MicroTile(self.target, self.kernel, self.vectors + 1)
        is_full = wider.vectors <= 4 and wider.mr * wider.vectors >= self.mr * self.vectors
        divides = rows % wider.mr == 0 and columns % wider.nr == 0
        return wider if is_full and divides and rows % self.mr != 0 else self

    def _time(self, columns: int) -> float:
        """One vector cannot fill the pipeline. Beyond that, fewer loads are a little quicker."""
        loads = (self.mr + 2 * self.vectors) / (self.mr * self.vectors)
        return -(-columns // self.nr) * max(self.vectors, 1.2) * (1 + loads / 4)

    @property
    def dtype(self) -> DataType:
        return self.kernel.accumulator

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def mr(self) -> int:
        """Beside the accumulators, one row of B and one element of A need registers.

        A single row uses each vector of B once, straight from memory.
        """
        spare = self.target.registers - self.vectors - 1 - self.kernel.temporaries
        return min(max(spare // self.vectors, 1), _MOST_ROWS)

    def __str__(self) -> str:
        return f"{self.kernel}, {self.mr} by {self.nr}"
