"""Products of 2- and 4-bit weights with activations that are rounded to int8 in groups.

A group of activations is its codes, their scale, and a term that makes up for the zero point. The
codes are in the order in which masks take the weights out of a word.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from samediff.compiler.cpu.gemm.micro_kernels import INT16
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.packed.float_kernels import prefetch_ahead
from samediff.compiler.cpu.packed.formats import CODE_FORMATS, Columns, Layout
from samediff.compiler.ir.buffers import BYTE, Buffer
from samediff.compiler.ir.ops import Standalone
from samediff.compiler.ir.specs import KernelSpec, Operands
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import FLOAT32, INT32, INT64
from samediff.core.sizes import Size, product
from samediff.core.types import TensorType, ValueType
from samediff.graph.variable import SDVariable

_LANES = 8
# Each int16 then sums 16 products of at most 15 * 127, so none can overflow.
_LONGEST_GROUP = 32
_LARGEST_CODE = 127
# Adding this to a small float32 rounds it, and leaves the integer in the low bits.
_ROUNDER = 1.5 * 2**23


def group_length(target: Target, layout: Layout) -> int | None:
    """How many activations share a scale, or None where there is no such kernel."""
    if "avx2" not in target.extensions or layout.format.bits > 4:
        return None
    return next((n for n in (_LONGEST_GROUP, 16) if layout.block % n == 0), None)


def group_words(length: int) -> int:
    return length // 4 + 2


def tallest(target: Target, layout: Layout) -> int:
    """The most rows whose sums fit the registers, beside two steps of weights and two others."""
    vectors = layout.nr // _LANES
    return max((target.registers - 2 * vectors - 2) // vectors, 1)


@dataclass(frozen=True)
class RoundRows(Standalone):
    """[*rows, K] floats as [row, group, word]. The last word is the group's sum times `factor`."""

    length: int
    bits: int
    factor: int

    def infer(self, x: TensorType) -> Sequence[ValueType]:
        shape = product(x.dims[:-1]), x.dims[-1] // self.length, group_words(self.length)
        return [TensorType(INT32, shape)]

    def spec(self, operands: Operands, result: Buffer, x: SDVariable) -> KernelSpec:
        return RoundRowsSpec(self.length, self.bits, self.factor, operands.row_major(x), result)


@dataclass(frozen=True, eq=False)
class RoundRowsSpec(KernelSpec):
    kind = "rounding"

    length: int
    bits: int
    factor: int
    x: Buffer
    result: Buffer

    @property
    def work(self) -> Size:
        return 4 * product(self.x.shape)


def emit_round_rows(target: Target, c: RoundRowsSpec) -> Kernel:
    k, (rows, groups, words) = KernelWriter(target), c.result.shape
    first, count = k.begin * k.size(groups), (k.end - k.begin) * k.size(groups)
    places = k.pointer(c.x) + first * c.length, k.pointer(c.result) + first * k.size(words)
    k.call(_round_groups(target, c.length, c.bits, c.factor), [*places, count])
    return k.kernel(c, rows)


@functools.cache
def _round_groups(target: Target, length: int, bits: int, factor: int) -> Function:
    k = CheckedBuilder(target, POINTER, POINTER, INT64)
    floats, groups = map(Pointer, k.parameters, (FLOAT32, INT32))
    planes = 8 // bits
    order = [
        word + byte * planes + plane
        for word in range(0, length, 4 * planes)
        for plane in range(planes)
        for byte in range(4)
    ]
    with k.loop(k.parameters[2]) as number:
        x, group = (floats + number * length).load(length), groups + number * group_words(length)
        # As bits, a NaN is the largest. It then spreads through the scale, as an infinity does.
        largest = (x.bits_as(INT32) & 0x7FFFFFFF).reduced(Value.max).bits_as(FLOAT32)
        shares = x / largest.eq(0).select(1, largest)
        rounded = shares.multiply_add(_LARGEST_CODE, _ROUNDER).bits_as(INT32)
        codes = rounded - int(np.float32(_ROUNDER).view(np.int32))
        group.of(BYTE).store(codes.convert(BYTE).shuffle(order))
        scale, tail = largest * (1 / _LARGEST_CODE), (group + length // 4).of(FLOAT32)
        tail[0], tail[1] = scale, (codes.reduced(Value.__add__) * factor).convert(FLOAT32) * scale
    return k.finish()


def spread_layout(layout: Layout) -> Layout:
    """The same panel with a byte for each code, as many rows read it."""
    zero = FLOAT32 if layout.has_zeros else layout.zero
    return replace(layout, format=CODE_FORMATS[8], scale=FLOAT32, zero=zero)


def _vectors(layout: Layout, block: Pointer) -> list[Columns]:
    return [Columns(layout, block, first, _LANES) for first in range(0, layout.nr, _LANES)]


def _plane(words: Value, bits: int, number: int) -> Value:
    """One field of each byte."""
    return words if bits == 8 else (words >> number * bits) & (2**bits - 1) * 0x01010101


@functools.cache
def spread(target: Target, layout: Layout) -> Function:
    """(blocks, wide, count): so many blocks of a panel, in their `spread_layout`."""
    k, result = CheckedBuilder(target, POINTER, POINTER, INT64), spread_layout(layout)
    (start, wide), bits = map(Pointer, k.parameters, (BYTE, BYTE)), layout.format.bits
    with k.loop(k.parameters[2]) as number:
        source, block = start + number * layout.block_bytes, wide + number * result.block_bytes
        prefetch_ahead(source, layout.block_bytes)
        columns = _vectors(layout, source)
        with k.loop(layout.words) as word:
            rows = result.words_in(block) + word * (8 // bits * layout.nr)
            for x in columns:
                words = x.word(word)
                for plane in range(8 // bits):
                    (rows + plane * layout.nr + x.first).store(_plane(words, bits, plane))
        for x in columns:
            (result.scales_in(block) + x.first).store(x.scales())
            if layout.has_zeros:
                (result.zeros_in(block) + x.first).store(x.zeros())
    return k.finish()


@functools.cache
def multiply(target: Target, layout: Layout, length: int, most_rows: int) -> Function:
    """(a, panel, sums, rows, blocks, stride): sums[rows, nr] += rounded rows times the blocks."""
    k = CheckedBuilder(target, POINTER, POINTER, POINTER, INT64, INT64, INT64)
    a, panel, sums = map(Pointer, k.parameters, (INT32, BYTE, FLOAT32))
    row_count, blocks, stride = k.parameters[3:]
    groups = layout.block // length
    for height in range(1, most_rows + 1):
        with k.when(row_count.eq(height)):
            with k.loop(blocks) as number, k.loop(groups) as group:
                block = panel + number * layout.block_bytes
                if layout.format.bits < 8:  # straight from memory
                    share = -(-layout.block_bytes // groups)
                    prefetch_ahead(block + group * share, share)
                start = (number * groups + group) * group_words(length)
                rows = [a + stride * r + start for r in range(height)]
                _add_group(k, _vectors(layout, block), group, length, rows, sums)
            k.leave()
    return k.finish()


def _add_group(
    k: KernelBuilder,
    columns: Sequence[Columns],
    group: Value,
    length: int,
    rows: Sequence[Pointer],
    sums: Pointer,
) -> None:
    layout = columns[0].layout
    bits, words = layout.format.bits, length // layout.format.per_word
    zeros = k.constant(0, INT16).splat(2 * _LANES)
    totals = [[k.variable(zeros) for _ in columns] for _ in rows]

    def add(first: Value, offset: int) -> None:
        loaded = [
            x._replace(first=first * layout.nr + x.first).word(group * words + offset)
            for x in columns
        ]
        for plane in range(8 // bits):
            weights = [_plane(word, bits, plane).bits_as(BYTE) for word in loaded]
            for row, pair_sums in zip(rows, totals):
                codes = (row + first * (8 // bits))[offset * (8 // bits) + plane]
                for w, total in zip(weights, pair_sums):
                    operands = w, codes.splat(_LANES).bits_as(BYTE)
                    total.value += k.call("llvm.x86.avx2.pmadd.ub.sw", operands, INT16, 2 * _LANES)

    # Written out for many rows, LLVM would take one row after another and spill the weights.
    unroll = words if len(rows) <= 2 else 2 if bits == 8 else 1
    for offset in range(unroll):  # these have nothing to add to
        add(k.index(0), offset)
    if unroll < words:
        with k.loop(unroll, words, unroll) as first:
            for offset in range(unroll):
                add(first, offset)
    ones = k.constant(1, INT16).splat(2 * _LANES)
    for r, row in enumerate(rows):
        k.forget_loads()
        tail = (row + length // 4).of(FLOAT32)
        scale, offset = tail[0], tail[1]
        for j, x in enumerate(columns):
            exact = k.call("llvm.x86.avx2.pmadd.wd", [totals[r][j].value, ones], INT32, _LANES)
            term = x.zeros() * offset if layout.has_zeros else offset
            centred, total = (
                exact.convert(FLOAT32).multiply_add(scale, term),
                sums + r * layout.nr + x.first,
            )
            total.store(centred.multiply_add(x.scales(), total.load(_LANES)))
