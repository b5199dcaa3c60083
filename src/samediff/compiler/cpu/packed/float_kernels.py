"""The shared functions for float32 activations: a product with few rows, and widening for many."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from samediff.compiler.cpu.loops.transposing import transposed
from samediff.compiler.cpu.packed.formats import Columns, Layout
from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function, KernelBuilder, Variable
from samediff.compiler.llvm.target import CACHE_LINE, Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import FLOAT32, INT64

# Up to this many rows, reading the weights takes longer than multiplying by them.
FEW_ROWS = 4
# How far ahead a stream of weights is asked for: what the bus delivers in its latency, and more.
_PREFETCH_BYTES = 2048
# Unscaled weights have no blocks, so this many steps of the sum stand in for one.
_UNROLL = 4
# How many codes of a word are masked between two shifts. More would spill their accumulators.
_PLACES = 2


def prefetch_ahead(place: Pointer, count: int) -> None:
    """For a loop that reads `count` bytes from `place` in each turn."""
    for line in range(0, count, CACHE_LINE):
        (place.of(BYTE) + (_PREFETCH_BYTES + line)).prefetch(level=1)


def _vectors(k: KernelBuilder, layout: Layout, block: Pointer) -> list[Columns]:
    lanes = k.target.lanes(FLOAT32)
    return [Columns(layout, block, first, lanes) for first in range(0, layout.nr, lanes)]


def _steps(layout: Layout, words: Value, i: Value, zeros: Value) -> Value:
    """How far weights lie from their zero points."""
    codes = layout.format.decode(words, i)
    return codes if zeros.number == 0 else codes - zeros


@functools.cache
def gemv(target: Target, layout: Layout) -> Function:
    """(a, panel, sums, rows, blocks): sums[rows, nr] = a[rows, blocks * block] times the panel."""
    k = CheckedBuilder(target, POINTER, POINTER, POINTER, INT64, INT64)
    a, panel, sums = map(Pointer, k.parameters, (FLOAT32, BYTE, FLOAT32))
    row_count, blocks = k.parameters[3:]
    lanes = target.lanes(FLOAT32)
    add = _add_unscaled if layout.scale is None else _add_scaled
    for height in range(1, FEW_ROWS + 1):
        with k.when(row_count.eq(height)):
            totals = _zeroed(k, height, layout)
            rows = [a + blocks * (layout.block * r) for r in range(height)]
            if height == 1 and layout.format.bits < 8:
                _add_fields(k, layout, a, panel, blocks, totals[0])
            else:
                add(k, layout, rows, panel, blocks, totals)
            for r, row in enumerate(totals):
                for j, total in enumerate(row):
                    (sums + (r * layout.nr + j * lanes)).store(total.value)
            k.leave()
    return k.finish()


Totals = Sequence[Sequence[Variable]]


def _zeroed(k: KernelBuilder, height: int, layout: Layout) -> Totals:
    zeros = k.constant(0, FLOAT32).splat(lanes := k.target.lanes(FLOAT32))
    return [[k.variable(zeros) for _ in range(layout.nr // lanes)] for _ in range(height)]


def _add_step(elements: Sequence[Pointer], weights: Sequence[Value], totals: Totals) -> None:
    for element, row in zip(elements, totals):
        x = element.load()
        for weight, total in zip(weights, row):
            total.value = weight.multiply_add(x, total.value)


def _add_unscaled(
    k: KernelBuilder,
    layout: Layout,
    rows: Sequence[Pointer],
    panel: Pointer,
    count: Value,
    totals: Totals,
) -> None:
    def add(step: Value, offset: int, totals: Totals) -> None:
        block = panel + step * layout.block_bytes + offset * layout.block_bytes
        weights = [x.word(0) for x in _vectors(k, layout, block)]
        _add_step([row + step + offset for row in rows], weights, totals)

    # One row has too few accumulators to fill the pipeline, so its steps take turns at two sets.
    others = _zeroed(k, 1, layout) if len(rows) == 1 else totals
    with k.loop(0, count & -_UNROLL, _UNROLL) as step:
        prefetch_ahead(panel + step * layout.block_bytes, _UNROLL * layout.block_bytes)
        for offset in range(_UNROLL):
            add(step, offset, others if offset % 2 else totals)
    with k.loop(count & -_UNROLL, count) as step:
        add(step, 0, totals)
    if others is not totals:
        for total, other in zip(totals[0], others[0]):
            total.value += other.value


def _add_scaled(
    k: KernelBuilder,
    layout: Layout,
    rows: Sequence[Pointer],
    panel: Pointer,
    count: Value,
    totals: Totals,
) -> None:
    per_word, word_bytes = layout.format.per_word, layout.format.word.itemsize * layout.nr
    with k.loop(count) as number:
        block = panel + number * layout.block_bytes
        columns, words_end = _vectors(k, layout, block), layout.words * word_bytes
        prefetch_ahead(block + words_end, layout.block_bytes - words_end)
        zeros = [x.zeros() for x in columns]
        sets = [_zeroed(k, len(rows), layout) for _ in range(2 if len(rows) == 1 else 1)]
        with k.loop(layout.words) as word:
            prefetch_ahead(block + word * word_bytes, word_bytes)
            words, first = [x.word(word) for x in columns], number * layout.block + word * per_word
            for i in range(per_word):
                weights = [_steps(layout, w, k.index(i), z) for w, z in zip(words, zeros)]
                _add_step([row + first + i for row in rows], weights, sets[i % len(sets)])
        for j, scales in enumerate(x.scales() for x in columns):
            for partial in sets:
                for row, part in zip(totals, partial):
                    row[j].value = part[j].value.multiply_add(scales, row[j].value)


def _add_fields(
    k: KernelBuilder,
    layout: Layout,
    a: Pointer,
    panel: Pointer,
    count: Value,
    totals: Sequence[Variable],
) -> None:
    """One row would take longer to decode narrow codes than to read them, so this does less.

    A code is only masked where it lies, and has accumulators of its own for that power of two. The
    zero point is taken off once for each block.
    """
    bits, per_word, word_bytes = layout.format.bits, layout.format.per_word, 4 * layout.nr
    with k.loop(count) as number:
        block = panel + number * layout.block_bytes
        columns, words_end = _vectors(k, layout, block), layout.words * word_bytes
        prefetch_ahead(block + words_end, layout.block_bytes - words_end)
        sets, a_sums = (
            _zeroed(k, _PLACES, layout),
            k.variable(k.constant(0, FLOAT32).splat(per_word)),
        )
        with k.loop(layout.words) as word:
            prefetch_ahead(block + word * word_bytes, word_bytes)
            words, first = (
                [x.word(word) for x in columns],
                a + (number * layout.block + word * per_word),
            )
            a_sums.value += first.load(per_word)
            for i in range(per_word):
                place, mask = i % _PLACES, 2**bits - 1
                codes = [(w >> (i - place) * bits) & mask << place * bits for w in words]
                _add_step([first + i], [x.convert(FLOAT32) for x in codes], [sets[place]])
        a_sum = a_sums.value.reduced(Value.__add__)
        for j, (x, total) in enumerate(zip(columns, totals)):
            part = a_sum.multiply_add(-x.zeros(), sets[0][j].value)
            for place in range(1, _PLACES):
                part = sets[place][j].value.multiply_add(2.0 ** (-place * bits), part)
            total.value = part.multiply_add(x.scales(), total.value)


@functools.cache
def widen(target: Target, layout: Layout) -> Function:
    """(blocks, wide, count): wide[count * block, nr] = so many blocks of a panel, as float32."""
    k = CheckedBuilder(target, POINTER, POINTER, INT64)
    start, wide = map(Pointer, k.parameters, (BYTE, FLOAT32))
    per_word = layout.format.per_word
    with k.loop(k.parameters[2]) as number:
        columns = _vectors(k, layout, start + number * layout.block_bytes)
        zeros = [x.zeros() for x in columns]
        scales = [1 if layout.scale is None else x.scales() for x in columns]
        with k.loop(layout.words) as word:
            rows = wide + (number * layout.block + word * per_word) * layout.nr
            for x, zero, scale in zip(columns, zeros, scales):
                words = x.word(word)
                for i in range(per_word):
                    weights = _steps(layout, words, k.index(i), zero) * scale
                    (rows + i * layout.nr + x.first).store(weights)
    return k.finish()


@functools.cache
def widen_transposed(target: Target, layout: Layout) -> Function:
    """(panels, wide, count, blocks, first): wide[count * nr, nr] = the transpose of steps `first`
    to `first + nr` in so many panels, of `blocks` each. Steps beyond the last repeat that.
    """
    k = CheckedBuilder(target, POINTER, POINTER, INT64, INT64, INT64)
    start, wide = map(Pointer, k.parameters, (BYTE, FLOAT32))
    count, blocks, first = k.parameters[2:]
    lanes, nr, per_word = target.lanes(FLOAT32), layout.nr, layout.format.per_word
    # The steps in a run share a word, and those of a square a block, wherever sizes allow it.
    run = min(per_word, lanes)
    shared = lanes if layout.block % lanes == 0 else run
    with k.loop(0, nr, lanes) as left, k.loop(count) as panel, k.loop(0, nr, lanes) as top:
        square = []
        for offset in range(0, lanes, shared):
            step = (first + left + offset).min(blocks * layout.block - shared)
            block = start + step // layout.block * layout.block_bytes
            x = Columns(layout, block + panel * blocks * layout.block_bytes, top, lanes)
            zeros, scales = x.zeros(), 1 if layout.scale is None else x.scales()
            for at in range(0, shared, run):
                words = x.word((step % layout.block + at) // per_word)
                field = step % per_word if per_word > run else k.index(0)
                square += [_steps(layout, words, field + i, zeros) * scales for i in range(run)]
        for i, row in enumerate(transposed(square)):
            (wide + ((panel * nr + top) * nr + left) + i * nr).store(row)
    return k.finish()
