"""The input gradient of a product with rounded activations, in int8 too.

Its sum runs across the columns, each of which has a scale of its own. So the gradients are
multiplied by those scales before their last rounding, anew for each block, and the weights stay
exact. Here the gradients are the instruction's unsigned operand, and the weights its signed one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from samediff.compiler.cpu.gemm.micro_kernels import INT16
from samediff.compiler.cpu.packed.formats import Columns, Layout
from samediff.compiler.cpu.packed.int8_kernels import LANES, as_floats, pair_products, plane_of
from samediff.compiler.cpu.packed.rounding import Rounding, rounded_shares
from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import FLOAT32, INT32, INT64

# A square is so many columns of the matrix, by so many steps that share their scales.
SIDE = 32
MOST_ROWS = 5
# The high half of a gradient times a scale is then at most 127.
ROUNDING = Rounding(SIDE, INT16, largest=127 * 16)
_LARGEST_SCALE = 2**11

# A turned square, in words: [quad of columns, step] weights; for each step, what makes up for the
# gradients' offset of 128; the columns' scales as int16; and the scale of those.
_QUADS = SIDE // 4
_OFFSETS = _QUADS * SIDE
_SCALES = _OFFSETS + SIDE
_SCALE = _SCALES + SIDE // 2
SQUARE_WORDS = _SCALE + 16
# Where each quad of columns lies, once x86 has narrowed two vectors to one.
_PLACES = (0, 1, 4, 5, 2, 3, 6, 7)


def suits(target: Target, layout: Layout) -> bool:
    is_whole = (isinstance(layout.zero, int) and 0 <= layout.zero < 16) or layout.zero == BYTE
    fits = layout.format.bits == 4 and layout.block % SIDE == SIDE % layout.nr == 0
    return "avx2" in target.extensions and fits and is_whole


@functools.cache
def turn(target: Target, layout: Layout) -> Function:
    """(panels, squares, count, blocks, first, last): so many squares, of the steps from `first`.

    The panels have `blocks` each, and those beyond the `last` repeat it.
    """
    k = CheckedBuilder(target, POINTER, POINTER, *[INT64] * 4)
    start, squares = map(Pointer, k.parameters, (BYTE, INT32))
    count, blocks, first, last = k.parameters[2:]
    scales = k.array(FLOAT32, SIDE)
    with k.loop(count) as number:
        square, columns = squares + number * SQUARE_WORDS, []
        for left in range(0, SIDE, LANES):
            panel = (number * (SIDE // layout.nr) + left // layout.nr).min(last)
            block = start + (panel * blocks + first // layout.block) * layout.block_bytes
            columns.append(Columns(layout, block, left % layout.nr, LANES))
            (scales + left).store(columns[-1].scales())
        shares, size = rounded_shares(scales.load(SIDE), _LARGEST_SCALE)
        (square + _SCALES).of(INT16).store(shares.convert(INT16))
        square.of(FLOAT32)[_SCALE] = size * (2**15 / _LARGEST_SCALE)
        zeros = [(x.zeros().cast("fptosi", INT32) * 0x01010101).splat(LANES) for x in columns]
        with k.loop(SIDE // LANES) as word:
            words = [x.word(first % layout.block // LANES + word) for x in columns]
            _turn_words(k, words, zeros, square + word * LANES)
    return k.finish()


def _turn_words(
    k: KernelBuilder, words: Sequence[Value], zeros: Sequence[Value], square: Pointer
) -> None:
    offset, total = k.constant(128, BYTE).splat(4 * LANES), k.constant(0, INT16)
    for number, (word, zero) in enumerate(zip(words, zeros)):
        even, odd = (plane_of(word, 4, i).bits_as(BYTE) - zero.bits_as(BYTE) for i in (0, 1))
        for half in (0, 1):
            places = [
                step % 2 * even.lanes + (4 * half + column) * 4 + step // 2
                for step in range(LANES)
                for column in range(4)
            ]
            quads = even.shuffle(places, odd)
            (square + _PLACES[2 * number + half] * SIDE).of(BYTE).store(quads)
            total = total - pair_products(k, offset, quads)
    (square + _OFFSETS).of(INT16).store(total)


@functools.cache
def multiply(target: Target) -> Function:
    """(a, squares, sums, codes, rows, count, stride): sums[rows, SIDE] += rows times the squares.

    `codes` is room for a byte of each of those gradients.
    """
    k = CheckedBuilder(target, *[POINTER] * 4, *[INT64] * 3)
    a, squares, sums, codes = map(Pointer, k.parameters, (INT32, INT32, FLOAT32, INT32))
    row_count, count, stride = k.parameters[4:]
    for height in range(1, MOST_ROWS + 1):
        with k.when(row_count.eq(height)):
            with k.loop(count) as number:
                scales = squares + number * SQUARE_WORDS + _SCALES
                for r in range(height):
                    scaled = _scaled(k, a + stride * r + number * ROUNDING.words, scales)
                    (codes + number * (MOST_ROWS * _QUADS) + r * _QUADS).of(BYTE).store(scaled)
            with k.loop(count) as number, k.loop(0, SIDE, 2 * LANES) as left:
                square = squares + number * SQUARE_WORDS
                rows = [codes + number * (MOST_ROWS * _QUADS) + r * _QUADS for r in range(height)]
                totals = _products(k, rows, square + left)
                for r, row in enumerate(totals):
                    k.forget_loads()
                    own = ROUNDING.scale_and_sum(a + stride * r + number * ROUNDING.words)[0]
                    scale = own.splat(LANES) * square.of(FLOAT32)[_SCALE]
                    for j, pairs in enumerate(row):
                        total = sums + left + (r * SIDE + j * LANES)
                        total.store(as_floats(k, pairs).multiply_add(scale, total.load(LANES)))
            k.leave()
    return k.finish()


def _scaled(k: KernelBuilder, group: Pointer, scales: Pointer) -> Value:
    """Gradients times their columns' scales, as bytes that are 128 too large."""
    halves = []
    for left in (0, SIDE // 2):
        operands = [(x.of(INT16) + left).load(SIDE // 2) for x in (group, scales)]
        halves.append(k.call("llvm.x86.avx2.pmul.hr.sw", operands, INT16, SIDE // 2))
    return k.call("llvm.x86.avx2.packsswb", halves, BYTE, SIDE) ^ 128


def _products(k: KernelBuilder, rows: Sequence[Pointer], square: Pointer) -> list[list[Value]]:
    """The sums wrap around on the way, but end within an int16."""
    offsets = [(square + (_OFFSETS + j * LANES)).of(INT16).load(2 * LANES) for j in (0, 1)]
    totals = [[k.variable(offset) for offset in offsets] for _ in rows]
    with k.loop(0, _QUADS, 2) as first:
        for quad in (0, 1):
            weights = [
                (square + first * SIDE + (quad * SIDE + j * LANES)).load(LANES) for j in (0, 1)
            ]
            for row, pair_sums in zip(rows, totals):
                gradients = (row + first)[quad].splat(LANES)
                for w, total in zip(weights, pair_sums):
                    total.value += pair_products(k, gradients, w)
    return [[total.value for total in row] for row in totals]
