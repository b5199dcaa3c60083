"""Attention for a prompt. Vectors run along the queries, so keys and values are read unpacked.

A strip is one vector of consecutive queries of one head. An item takes a few strips that share
their keys through blocks of those, and keeps a running softmax. It skips the keys that none of
its queries sees.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from samediff.compiler.cpu.attention.spec import (
    BLOCK,
    LOWEST,
    AttentionSpec,
    Block,
    Rows,
    unravelled,
)
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.transposing import transposed
from samediff.compiler.llvm.builder import Variable
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.compiler.llvm.vector_math import exp_below_one
from samediff.core.dtypes import FLOAT32, INT32
from samediff.core.frozen import frozen
from samediff.core.sizes import ceildiv, product

# By 4 keys, 12 sums, 3 vectors of queries and a splat take all of 16 registers.
_STRIPS = 3


@frozen(eq=False)
class ManyQueriesSpec(AttentionSpec):
    """Its bias is [batch, head, strip, key, lane]."""


def emit_many_queries(target: Target, spec: ManyQueriesSpec) -> Kernel:
    k = KernelWriter(target)
    batches, _, length, _ = spec.queries.shape
    shape = batches, spec.groups, ceildiv(ceildiv(length, spec.lanes) * spec.members, _STRIPS)
    with k.loop(k.begin, k.end) as number:
        item = _Item(k, spec, *unravelled(k, number, shape))
        start, end = item.begin()
        for position, segment in enumerate(spec.segments):
            with spec.blocks(k, position, start, end) as block:
                item.score(segment.keys, block)
                item.weigh(block)
                item.add_values(segment.values, block)
        item.finish()
    return k.kernel(spec, product(shape))


class _Item:
    """Each of its tables has rows of one element for each of its queries."""

    def __init__(
        self, k: KernelWriter, spec: AttentionSpec, batch: Value, group: Value, tile: Value
    ) -> None:
        self.k, self.spec, self.batch, self.group, self.tile = k, spec, batch, group, tile
        self.lanes = spec.lanes
        self.width = width = _STRIPS * spec.lanes
        # How many keys, or features of values, a tile of sums has.
        self.side = min(8 if k.target.registers >= 32 else 4, spec.lanes)
        self.queries = k.scratch(FLOAT32, spec.key_width * width)
        self.scores = k.scratch(FLOAT32, BLOCK * width)
        self.sums = k.scratch(FLOAT32, spec.value_width * width)
        self.top, self.earlier_top, self.total, self.fading = (
            k.array(FLOAT32, width) for _ in range(4)
        )
        self.starts, self.ends = k.array(INT32, width), k.array(INT32, width)
        self.length = k.size(spec.queries.shape[2])

    def strip(self, number: Value | int) -> tuple[Value, Value]:
        """Its head, and which of that head's it is. Any past the last repeat the last."""
        members = self.spec.members
        count = self.k.size(ceildiv(self.spec.queries.shape[2], self.lanes) * members)
        along, member = divmod((self.tile * _STRIPS + number).min(count - 1), members)
        return self.group * members + member, along

    def query(self, along: Value, lane: Value | int) -> Value:
        return (along * self.lanes + lane).min(self.length - 1)

    def begin(self) -> tuple[Value, Value]:
        """Fill the tables, and return the run of keys that any of the queries sees."""
        k, spec, lanes = self.k, self.spec, self.lanes
        first, last = k.variable(k.size(spec.key_count)), k.variable(0)
        with k.loop(_STRIPS) as number:
            (head, along), column = self.strip(number), number * lanes
            with k.loop(lanes) as lane:
                start, end = spec.seen(k, self.batch, self.query(along, lane))
                self.starts[column + lane] = start.convert(INT32)
                self.ends[column + lane] = end.convert(INT32)
                first.value, last.value = first.value.min(start), last.value.max(end)
            rows = [
                spec.queries.row(k, self.batch, head, self.query(along, i)) for i in range(lanes)
            ]
            with k.loop(0, spec.key_width, lanes) as feature:
                square = transposed([(row + feature).load(lanes) for row in rows])
                for i, vector in enumerate(square):
                    (self.queries + column + feature * self.width)[i * self.width] = (
                        vector * spec.formula.scale
                    )
            sink = spec.sinks.row(k, head).load() if spec.sinks else k.constant(-math.inf, FLOAT32)
            top = sink.splat(lanes).max(LOWEST)
            self.top[column] = self.earlier_top[column] = top
            self.total[column] = exp_below_one(sink - top) if spec.sinks else self.zeros
        with k.loop(0, spec.value_width * self.width, lanes) as at:
            self.sums[at] = self.zeros
        return first.value, last.value

    @property
    def zeros(self) -> Value:
        return self.k.constant(0, FLOAT32).splat(self.lanes)

    def floats(self, x: Rows, block: Block) -> Callable[[Value], Pointer]:
        """Where each row of the block is as float32. Narrow ones are converted first."""
        k = self.k

        def row(j: Value) -> Pointer:
            return x.row(k, self.batch, self.group, block.row + j)

        if x.element.dtype == FLOAT32:
            return row
        copy, width = k.scratch(FLOAT32, BLOCK * x.shape[3]), k.size(x.shape[3])
        with k.loop(block.length) as j, k.loop(0, width, self.lanes) as feature:
            copy[j * width + feature] = x.floats(row(j) + feature, self.lanes)
        return lambda j: copy + j * width

    def multiply(
        self, sums: Sequence[Sequence[Variable]], numbers: Sequence[Pointer], row: Pointer
    ) -> None:
        """Add to each row of `sums` one of the `numbers` times a row of a table."""
        vectors = [(row + s * self.lanes).load(self.lanes) for s in range(_STRIPS)]
        for totals, number in zip(sums, numbers):
            factor = number.load()
            for total, vector in zip(totals, vectors):
                total.value = vector.multiply_add(factor, total.value)

    def score(self, keys: Rows, block: Block) -> None:
        k, spec, lanes = self.k, self.spec, self.lanes
        row = self.floats(keys, block)
        with k.loop(0, block.length, self.side) as first:
            taken = [(first + i).min(block.length - 1) for i in range(self.side)]
            rows = list(map(row, taken))
            sums = [[k.variable(self.zeros) for _ in range(_STRIPS)] for _ in taken]
            with k.loop(0, spec.key_width, 2) as feature:
                for i in range(2):
                    queries = self.queries + feature * self.width + i * self.width
                    self.multiply(sums, [x + feature + i for x in rows], queries)
            for i, s in itertools.product(range(self.side), range(_STRIPS)):
                (self.scores + first * self.width)[i * self.width + s * lanes] = sums[i][s].value

    def weigh(self, block: Block) -> None:
        """Turn the scores into weights, and note by how much the earlier ones fade beside them."""
        k, spec, lanes = self.k, self.spec, self.lanes
        with k.loop(_STRIPS) as number:
            column = number * lanes
            start, end = ((x + column).load(lanes) for x in (self.starts, self.ends))
            earlier = (self.top + column).load(lanes)
            top, scores = k.variable(earlier), self.scores + column
            with k.loop(block.length) as j:
                score = spec.formula.capped((scores + j * self.width).load(lanes))
                if spec.bias:
                    place = self.batch, *self.strip(number), block.position + j
                    score += spec.bias.row(k, *place).load(lanes)
                at = (block.position + j).convert(INT32)
                scores[j * self.width] = score = ((start <= at) & (end > at)).select(
                    score, -math.inf
                )
                top.value = top.value.max(score)
            self.top[column] = highest = top.value
            self.fading[column] = fading = exp_below_one(earlier - highest)
            total = k.variable(self.zeros)
            with k.loop(block.length) as j:
                weight = exp_below_one((scores + j * self.width).load(lanes) - highest)
                scores[j * self.width] = weight
                total.value += weight
            self.total[column] = (self.total + column).load(lanes).multiply_add(fading, total.value)

    def add_values(self, values: Rows, block: Block) -> None:
        k, lanes = self.k, self.lanes
        row = self.floats(values, block)
        with k.loop(0, self.spec.value_width, self.side) as feature:
            sums = [[k.variable(self.zeros) for _ in range(_STRIPS)] for _ in range(self.side)]
            with k.loop(block.length) as j:
                numbers = [row(j) + feature + i for i in range(self.side)]
                self.multiply(sums, numbers, self.scores + j * self.width)
            for s, i in itertools.product(range(_STRIPS), range(self.side)):
                kept = self.sums + feature * self.width + (i * self.width + s * lanes)
                fading = (self.fading + s * lanes).load(lanes)
                kept.store(kept.load(lanes).multiply_add(fading, sums[i][s].value))

    def finish(self) -> None:
        k, spec, lanes = self.k, self.spec, self.lanes
        with k.loop(_STRIPS) as number:
            (head, along), column = self.strip(number), number * lanes
            total = (self.total + column).load(lanes)
            rows = [spec.written(k, self.batch, self.query(along, i), head) for i in range(lanes)]
            with k.loop(0, spec.value_width, lanes) as feature:
                sums = self.sums + column + feature * self.width
                square = ((sums + i * self.width).load(lanes) for i in range(lanes))
                means = transposed([spec.normalised(k, x, total) for x in square])
                # Lanes past the last query are written to its place, and so go first.
                for row, mean in reversed(list(zip(rows, means))):
                    row[feature] = mean
