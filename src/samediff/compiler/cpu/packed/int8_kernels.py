"""Products of 2- and 4-bit weights with activations that are rounded to int8 in groups."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from samediff.compiler.cpu.gemm.micro_kernels import INT16
from samediff.compiler.cpu.packed.float_kernels import prefetch_ahead
from samediff.compiler.cpu.packed.formats import CODE_FORMATS, Columns, Layout
from samediff.compiler.cpu.packed.rounding import Rounding
from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import FLOAT32, INT32, INT64

LANES = 8
# Each int16 then sums 16 products of at most 15 * 127, so none can overflow.
_LONGEST_GROUP = 32


def rounding_for(target: Target, layout: Layout) -> Rounding | None:
    """None where there is no such kernel."""
    length = next((n for n in (_LONGEST_GROUP, 16) if layout.block % n == 0), None)
    if "avx2" not in target.extensions or layout.format.bits > 4 or length is None:
        return None
    factor = -layout.zero if isinstance(layout.zero, int) else -1
    return Rounding(length, BYTE, 127, 8 // layout.format.bits, factor)


def pair_products(k: KernelBuilder, unsigned: Value, signed: Value) -> Value:
    """The products of their bytes, with neighbours added, as int16."""
    operands = unsigned.bits_as(BYTE), signed.bits_as(BYTE)
    return k.call("llvm.x86.avx2.pmadd.ub.sw", operands, INT16, 2 * LANES)


def as_floats(k: KernelBuilder, pairs: Value) -> Value:
    """The sums of neighbouring int16."""
    ones = k.constant(1, INT16).splat(2 * LANES)
    return k.call("llvm.x86.avx2.pmadd.wd", [pairs, ones], INT32, LANES).convert(FLOAT32)


def tallest(target: Target, layout: Layout) -> int:
    """The most rows whose sums fit the registers, beside two steps of weights and two others."""
    vectors = layout.nr // LANES
    return max((target.registers - 2 * vectors - 2) // vectors, 1)


def spread_layout(layout: Layout) -> Layout:
    """The same panel with a byte for each code, as many rows read it."""
    zero = FLOAT32 if layout.has_zeros else layout.zero
    return replace(layout, format=CODE_FORMATS[8], scale=FLOAT32, zero=zero)


def _vectors(layout: Layout, block: Pointer) -> list[Columns]:
    return [Columns(layout, block, first, LANES) for first in range(0, layout.nr, LANES)]


def plane_of(words: Value, bits: int, number: int) -> Value:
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
                    (rows + plane * layout.nr + x.first).store(plane_of(words, bits, plane))
        for x in columns:
            (result.scales_in(block) + x.first).store(x.scales())
            if layout.has_zeros:
                (result.zeros_in(block) + x.first).store(x.zeros())
    return k.finish()


@functools.cache
def multiply(target: Target, layout: Layout, rounding: Rounding, most_rows: int) -> Function:
    """(a, panel, sums, rows, blocks, stride): sums[rows, nr] += rounded rows times the blocks."""
    k = CheckedBuilder(target, POINTER, POINTER, POINTER, INT64, INT64, INT64)
    a, panel, sums = map(Pointer, k.parameters, (INT32, BYTE, FLOAT32))
    row_count, blocks, stride = k.parameters[3:]
    groups = layout.block // rounding.length
    for height in range(1, most_rows + 1):
        with k.when(row_count.eq(height)):
            with k.loop(blocks) as number, k.loop(groups) as group:
                block = panel + number * layout.block_bytes
                if layout.format.bits < 8:  # straight from memory
                    share = -(-layout.block_bytes // groups)
                    prefetch_ahead(block + group * share, share)
                start = (number * groups + group) * rounding.words
                rows = [a + stride * r + start for r in range(height)]
                _add_group(k, _vectors(layout, block), group, rounding, rows, sums)
            k.leave()
    return k.finish()


def _add_group(
    k: KernelBuilder,
    columns: Sequence[Columns],
    group: Value,
    rounding: Rounding,
    rows: Sequence[Pointer],
    sums: Pointer,
) -> None:
    layout = columns[0].layout
    bits, words = layout.format.bits, rounding.length // layout.format.per_word
    zeros = k.constant(0, INT16).splat(2 * LANES)
    totals = [[k.variable(zeros) for _ in columns] for _ in rows]

    def add(first: Value, offset: int) -> None:
        loaded = [
            x._replace(first=first * layout.nr + x.first).word(group * words + offset)
            for x in columns
        ]
        for plane in range(8 // bits):
            weights = [plane_of(word, bits, plane) for word in loaded]
            for row, pair_sums in zip(rows, totals):
                codes = (row + first * (8 // bits))[offset * (8 // bits) + plane]
                for w, total in zip(weights, pair_sums):
                    total.value += pair_products(k, w, codes.splat(LANES))

    # Written out for many rows, LLVM would take one row after another and spill the weights.
    unroll = words if len(rows) <= 2 else 2 if bits == 8 else 1
    for offset in range(unroll):  # these have nothing to add to
        add(k.index(0), offset)
    if unroll < words:
        with k.loop(unroll, words, unroll) as first:
            for offset in range(unroll):
                add(first, offset)
    for r, row in enumerate(rows):
        k.forget_loads()
        tail = rounding.scale_and_sum(row)
        scale, shift = tail[0], tail[1]
        for x, pairs in zip(columns, totals[r]):
            term = x.zeros() * shift if layout.has_zeros else shift
            centred = as_floats(k, pairs.value).multiply_add(scale, term)
            total = sums + r * layout.nr + x.first
            total.store(centred.multiply_add(x.scales(), total.load(LANES)))
