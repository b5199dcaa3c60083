"""The micro-kernels, as rows of a table, and the MR by NR block of results that one computes.

A row says how one SIMD lane of A and of B add to an accumulator. All loops and all packing follow
from that, so a new instruction is one row and one small function.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Value
from samediff.core.dtypes import FLOAT32, FLOAT64, INT32, DataType
from samediff.core.sizes import Size

# Each row takes a general register for its address; x86-64 has none left for a ninth.
_MOST_ROWS = 8
INT16 = np.dtype(np.int16)


class MicroKernel(NamedTuple):
    name: str
    # The type of the operands' elements, and that of the accumulators.
    operand: DataType
    accumulator: DataType
    # (a, b, accumulator), as vectors of the accumulator's type, to the new accumulator.
    multiply_add: Callable[[Value, Value, Value], Value]
    # The registers that this needs beside its arguments.
    temporaries: int = 0
    # The extension of the instruction set that it needs, by LLVM's name.
    needs: str | None = None

    @property
    def k_step(self) -> int:
        """How many consecutive steps along K are packed in one lane."""
        return self.accumulator.itemsize // self.operand.itemsize

    def __str__(self) -> str:
        return self.name


def _int16_pairs(a: Value, b: Value, total: Value) -> Value:
    """LLVM makes one vpmaddwd of this."""
    products = a.bits_as(INT16).convert(INT32) * b.bits_as(INT16).convert(INT32)
    even, odd = (products.shuffle(range(start, products.lanes, 2)) for start in (0, 1))
    return total + (even + odd)


_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]

# Of those that suit, the first is taken.
MICRO_KERNELS = (
    MicroKernel("float32 fma", FLOAT32, FLOAT32, Value.multiply_add),
    MicroKernel("float64 fma", FLOAT64, FLOAT64, Value.multiply_add),
    MicroKernel("int16 pairs", INT16, INT32, _int16_pairs, temporaries=1, needs="sse2"),
    *(MicroKernel(str(kind), kind, kind, Value.multiply_add, temporaries=1) for kind in _INTEGERS),
)


def micro_kernel_for(target: Target, accumulator: DataType, *narrower: DataType) -> MicroKernel:
    """The best that the target runs, for operands that the `narrower` types could hold too."""
    return next(
        kernel
        for kernel in MICRO_KERNELS
        if kernel.accumulator == accumulator
        and kernel.operand in (accumulator, *narrower)
        and kernel.needs in (None, *target.extensions)
    )


@dataclass(frozen=True)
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
            return cls(target, kernel, min(max(vectors, 1), 4))
        choices = [cls(target, kernel, vectors) for vectors in (4, 2, 3, 1)]
        return min((x for x in choices if x.mr >= 4), key=lambda x: x._time(columns))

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
        """Beside the accumulators, one row of B and one element of A need registers."""
        spare = self.target.registers - self.vectors - 1 - self.kernel.temporaries
        return min(spare // self.vectors, _MOST_ROWS)

    def __str__(self) -> str:
        return f"{self.kernel}, {self.mr} by {self.nr}"
