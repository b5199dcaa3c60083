"""The weight formats, as rows of a table, and how a matrix of one lies in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from samediff.compiler.llvm.storage import from_memory, memory_type
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DataType
from samediff.core.frozen import frozen
from samediff.core.lazy import lazy


class WeightFormat(NamedTuple):
    """A word is what one SIMD lane loads. It holds consecutive weights of one column."""

    name: str
    word: DataType
    bits: int
    # (words, i) to the i-th weight of each as a float32, before any zero point and scale.
    decode: Callable[[Value, Value], Value]

    @property
    def per_word(self) -> int:
        return 8 * self.word.itemsize // self.bits

    def __str__(self) -> str:
        return self.name


def _field(bits: int, words: Value, i: Value) -> Value:
    return ((words >> (i * bits).convert(INT32)) & ((1 << bits) - 1)).convert(FLOAT32)


def _uint2(words: Value, i: Value) -> Value:
    return _field(2, words, i)


def _uint4(words: Value, i: Value) -> Value:
    return _field(4, words, i)


def _uint8(words: Value, i: Value) -> Value:
    return _field(8, words, i)


def _float(words: Value, i: Value) -> Value:
    return words


# By the bits of a code. Signed codes are shifted to these, together with their zero points.
CODE_FORMATS = {
    2: WeightFormat("uint2", INT32, 2, _uint2),
    4: WeightFormat("uint4", INT32, 4, _uint4),
    8: WeightFormat("uint8", INT32, 8, _uint8),
}
FLOAT_FORMATS = {
    FLOAT16: WeightFormat("float16", FLOAT16, 16, _float),
    BFLOAT16: WeightFormat("bfloat16", BFLOAT16, 16, _float),
    FLOAT32: WeightFormat("float32", FLOAT32, 32, _float),
}


@frozen
class Layout:
    """A matrix is panels of `nr` columns, and a panel is blocks of `block` weights of each.

    A block is its words, its scales and its zero points, each in rows of `nr`. So a product reads
    one stream of memory, and one activation serves a whole row.
    """

    format: WeightFormat
    nr: int
    block: int = 1
    scale: DataType | None = None
    # The type of the zero points, or else the one that all blocks have.
    zero: DataType | int = 0

    @property
    def words(self) -> int:
        """Those of one column in a block."""
        return self.block // self.format.per_word

    @property
    def has_zeros(self) -> bool:
        return not isinstance(self.zero, int)

    @lazy
    def _ends(self) -> tuple[int, int, int]:
        words = self.words * self.format.word.itemsize * self.nr
        scales = words + (0 if self.scale is None else self.scale.itemsize * self.nr)
        return (
            words,
            scales,
            scales + (0 if isinstance(self.zero, int) else self.zero.itemsize * self.nr),
        )

    @property
    def block_bytes(self) -> int:
        return self._ends[-1]

    def words_in(self, block: Pointer) -> Pointer:
        return block.of(memory_type(self.format.word))

    def scales_in(self, block: Pointer) -> Pointer:
        assert self.scale is not None
        return (block + self._ends[0]).of(memory_type(self.scale))

    def zeros_in(self, block: Pointer) -> Pointer:
        assert not isinstance(self.zero, int)
        return (block + self._ends[1]).of(memory_type(self.zero))

    def __str__(self) -> str:
        return f"{self.format}" + f" in blocks of {self.block}" * (self.scale is not None)


class Columns(NamedTuple):
    """One vector of columns, from `first` on, of the block at a byte address."""

    layout: Layout
    block: Pointer
    first: Value | int
    lanes: int

    def word(self, number: Value | int) -> Value:
        row = self.layout.words_in(self.block) + number * self.layout.nr
        return from_memory((row + self.first).load(self.lanes), self.layout.format.word)

    def scales(self) -> Value:
        assert self.layout.scale is not None
        return self._floats(self.layout.scales_in(self.block), self.layout.scale)

    def zeros(self) -> Value:
        if isinstance(zero := self.layout.zero, int):
            return self.block.k.constant(zero, FLOAT32)
        return self._floats(self.layout.zeros_in(self.block), zero)

    def _floats(self, row: Pointer, dtype: DataType) -> Value:
        return from_memory((row + self.first).load(self.lanes), dtype).convert(FLOAT32)
