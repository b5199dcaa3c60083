"""The shared functions that multiply a block of rows of bytes with panels of B.

Sums never saturate. vpmaddubsw does, but only where two neighbours in A are both far from the
middle of its range, which codes seldom are: those near 0 are taken as unsigned, and those near
128 as signed. The few groups of four that are too large are halved, and the other halves are
multiplied afterwards, from a list.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from samediff.compiler.cpu.gemm.inner_loop import Accumulators, micro_rows
from samediff.compiler.cpu.gemm.micro_kernels import INT16, MicroKernel, MicroTile, int16_pairs
from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function, KernelBuilder, Variable
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import BOOL, INT32, INT64, DataType

# The int32 fields of an entry of the list.
ENTRY_FIELDS = 3
_ROW, _STEP, _QUAD = range(ENTRY_FIELDS)


@functools.cache
def scan_rows(micro: MicroTile) -> Function:
    """(a, pitch, rows, steps, sums, entries): sums each row of A, and halves what is too large.

    Rows are `pitch` lanes apart, and have `steps` lanes and then zeros up to a whole vector. It
    returns the number of `entries`.
    """
    k = CheckedBuilder(micro.target, POINTER, INT64, INT64, INT64, POINTER, POINTER, result=INT64)
    a, sums, entries = (Pointer(k.parameters[i], INT32) for i in (0, 4, 5))
    (pitch, rows, steps), kernel, lanes = k.parameters[1:4], micro.kernel, micro.lanes
    count = k.variable(0)
    with k.loop(rows) as row:
        total = k.variable(k.constant(0, INT32).splat(lanes))
        with k.loop(0, steps, lanes) as step:
            place = a + row * pitch + step
            pairs = _pair_sums(place.load(lanes), kernel.operand)
            ones = k.constant(0x10001, INT32).splat(lanes)
            total.value = int16_pairs(pairs.bits_as(INT32), ones, total.value)
            if kernel.saturates:
                # Beside the extreme weight, these are the sums that still fit an int16.
                is_signed = kernel.operand.kind == "i"
                excess = (pairs + 128 * is_signed).bits_as(np.dtype(np.uint16))
                flags = (excess.max(256) - 256).bits_as(INT32)
                with k.when(flags.ne(0).any()):
                    _halve(k, kernel, flags, place, (row, step), entries, count)
        sums[row] = total.value.reduced(Value.__add__)
    k.leave(count.value)
    return k.finish()


def _pair_sums(quads: Value, dtype: DataType) -> Value:
    words = quads.bits_as(INT16 if dtype.kind == "i" else np.dtype(np.uint16))
    return ((words << 8 >> 8) + (words >> 8)).bits_as(INT16)


def _halve(
    k: KernelBuilder,
    kernel: MicroKernel,
    flags: Value,
    place: Pointer,
    position: tuple[Value, Value],
    entries: Pointer,
    count: Variable,
) -> None:
    """For each lane that is flagged, leave one half in its place and list the other."""
    bits = k.indices([1 << lane for lane in range(flags.lanes)]).convert(INT32)
    pending = k.variable(flags.ne(0).select(bits, 0).reduced(Value.__or__).convert(INT64))
    with k.repeat() as done:
        lane = k.call("llvm.cttz.i64", [pending.value, k.constant(1, BOOL)], INT64)
        codes = (place + lane).of(kernel.operand).load(4)
        (place + lane).of(kernel.operand).store(codes >> 1)
        entry = entries + count.value * ENTRY_FIELDS
        entry[_ROW], entry[_STEP] = position[0].convert(INT32), (position[1] + lane).convert(INT32)
        (entry + _QUAD).of(kernel.operand).store(codes - (codes >> 1))
        count.value += 1
        pending.value &= pending.value - 1
        done.when(pending.value.eq(0))


class Block(NamedTuple):
    """The arguments of `multiply_block`. All that is pointed to is int32."""

    a: Pointer
    # For each row, the sum of its codes less that of as many zero points.
    row_sums: Pointer
    entries: Pointer
    # The first of the panels: [panel, step, NR].
    b: Pointer
    # For each panel, its columns' zero points and then their sums: [panel, 2, NR].
    columns: Pointer
    results: Pointer
    pitch: Value
    rows: Value
    steps: Value
    entry_count: Value
    panels: Value
    results_pitch: Value
    a_zero: Value
    k_size: Value


@functools.cache
def multiply_block(micro: MicroTile) -> Function:
    """Takes a `Block`, and gives results[row, column] = sum((a - a_zero) * (b - b_zero))."""
    k = CheckedBuilder(micro.target, *[POINTER] * 6, *[INT64] * 8)
    x = Block(*(Pointer(p, INT32) for p in k.parameters[:6]), *k.parameters[6:])  # type: ignore[arg-type]
    kernel, lanes, nr = micro.kernel, micro.lanes, micro.nr
    starts, tiles = range(0, nr, lanes), (x.rows + (micro.mr - 1)) // micro.mr
    a_zero, offsets = x.a_zero.convert(INT32), (x.k_size * kernel.b_offset).convert(INT32)
    # Weights come from main memory, so each micro-tile fetches its share of the next panel.
    share = k.index(nr * INT32.itemsize) // tiles + 1
    with k.loop(x.panels) as panel:
        b, columns = x.b + panel * x.steps * nr, x.columns + panel * (2 * nr)
        zeros = [(columns + j).load(lanes) + kernel.b_offset for j in starts]
        firsts = [((columns + nr + j).load(lanes) + offsets) * -a_zero for j in starts]
        with micro_rows(micro, x.rows) as part:
            ahead = (b + x.steps * nr).of(BYTE) + part.number * share * x.steps
            ahead = ahead.pinned()
            for height in range(micro.mr, 0, -1):
                with k.when(part.height.eq(height)):
                    accumulators = Accumulators(k, micro, height, micro.vectors)
                    for zero, start, totals in zip(zeros, firsts, zip(*accumulators.totals)):
                        for r, total in enumerate(totals):
                            total.value = start - zero * (x.row_sums + part.top)[r]
                    rows = [(x.a + (part.top + r) * x.pitch).pinned() for r in range(height)]
                    with k.loop(x.steps) as step:
                        (ahead + step * share).prefetch()
                        accumulators.add([([row + step for row in rows], b + step * nr)])
                    for r, row in enumerate(accumulators.totals):
                        for j, total in zip(starts, row):
                            place = x.results + (part.top + r) * x.results_pitch + panel * nr
                            (place + j).store(total.value)
        if kernel.saturates:
            _add_entries(k, micro, x, b, x.results + panel * nr)
    return k.finish()


def _add_entries(k: KernelBuilder, micro: MicroTile, x: Block, b: Pointer, c: Pointer) -> None:
    with k.loop(x.entry_count) as number:
        entry = x.entries + number * ENTRY_FIELDS
        row, step = (entry[field].convert(INT64) for field in (_ROW, _STEP))
        quad = entry[_QUAD].splat(micro.lanes)
        for j in range(0, micro.nr, micro.lanes):
            place, weights = c + row * x.results_pitch + j, b + step * micro.nr + j
            total = place.load(micro.lanes)
            place.store(micro.kernel.multiply_add(quad, weights.load(micro.lanes), total))
