"""Attention for a new token. Vectors run along the features, and memory sets the pace.

An item takes the heads of one group, for one query, through one part of the keys, which it reads
once. A second kernel joins the parts. Their number depends on the keys alone, so that no result
depends on the threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

from samediff.compiler.cpu.attention.spec import (
    BLOCK,
    LOWEST,
    AttentionSpec,
    Block,
    Rows,
    Segment,
    unravelled,
)
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.llvm.target import CACHE_LINE, Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.compiler.llvm.vector_math import exp_below_one
from samediff.core.dtypes import FLOAT32, INT32
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, ceildiv, minimum, product

# More queries than this fill enough of a vector for the other kernel.
MOST_QUERIES = 4
# A tile of sums has so many keys, or vectors of a value, for each of its heads.
_SIDE = 4
_KEYS_PER_TWO_PARTS, _MOST_PARTS = 512, 16
# After its sums, a part has its highest score and the total of its weights.
_TOP, _TOTAL, _EXTRA = 0, 1, 16


@frozen(eq=False)
class FewQueriesSpec(AttentionSpec):
    """Its bias is [batch, head, query, key]. It writes only `parts`."""

    # [batch, query, part, head, features and `_EXTRA`]
    parts: Buffer

    def part(self, k: KernelWriter, *place: Value) -> Pointer:
        offset = k.index(0)
        for position, size in zip(place, self.parts.shape[1:]):
            offset = (offset + position) * k.size(size)
        return k.pointer(self.parts) + offset


@frozen(eq=False)
class JoinPartsSpec(FewQueriesSpec):
    """Writes the result from the parts."""

    multiply_adds = 0

    @property
    def work(self) -> Size:
        return product(self.parts.shape)


def parts_for(result: Buffer, key_count: Size) -> Buffer:
    batch, length, heads, width = result.shape
    parts = minimum(2 * (key_count // _KEYS_PER_TWO_PARTS + 1), _MOST_PARTS)
    shape = batch, minimum(length, MOST_QUERIES), parts, heads, width + _EXTRA
    return Buffer.row_major(FLOAT32, shape)


def emit_few_queries(target: Target, spec: FewQueriesSpec) -> Kernel:
    k = KernelWriter(target)
    batches, length, parts, _, _ = spec.parts.shape
    shape = batches, spec.groups, parts, length
    with k.loop(k.begin, k.end) as number:
        batch, group, part, query = unravelled(k, number, shape)
        first, last = spec.seen(k, batch, query)
        start, end = (first + (last - first) * (part + i) // k.size(parts) for i in (0, 1))
        item = _Item(k, spec, batch, group, query)
        item.begin()
        for position, segment in enumerate(spec.segments):
            with spec.blocks(k, position, start, end) as block:
                item.score(segment, block)
                item.weigh(block)
                item.add_values(segment, block)
        item.finish(part)
    return k.kernel(spec, product(shape))


class _Item:
    """Each of its tables has a row for each head. Any past the last repeat the last."""

    def __init__(
        self, k: KernelWriter, spec: FewQueriesSpec, batch: Value, group: Value, query: Value
    ) -> None:
        self.k, self.spec, self.batch, self.group, self.query = k, spec, batch, group, query
        self.lanes = spec.lanes
        tiles = ceildiv(spec.members, (k.target.registers - 4) // _SIDE)
        # The heads in a tile of sums, and in all of them.
        self.heads = cast(int, ceildiv(spec.members, tiles))
        self.rows = self.heads * cast(int, tiles)
        self.queries = k.scratch(FLOAT32, self.rows * spec.key_width)
        self.scores = k.scratch(FLOAT32, self.rows * BLOCK)
        self.sums = k.scratch(FLOAT32, self.rows * spec.value_width)
        self.top, self.total, self.fading = (k.scratch(FLOAT32, self.rows) for _ in range(3))
        self.zeros = k.constant(0, FLOAT32).splat(self.lanes)

    def head(self, row: Value) -> Value:
        return self.group * self.spec.members + row.min(self.spec.members - 1)

    def row(self, x: Rows, number: Value) -> Pointer:
        return x.row(self.k, self.batch, self.group, number)

    def prefetch(self, x: Rows, number: Value) -> None:
        step = CACHE_LINE // x.element.dtype.itemsize
        for feature in range(0, cast(int, x.shape[3]), step):
            (self.row(x, number) + feature).prefetch()

    def begin(self) -> None:
        k, spec, lanes = self.k, self.spec, self.lanes
        with k.loop(self.rows) as row:
            query = spec.queries.row(k, self.batch, self.head(row), self.query)
            with k.loop(0, spec.key_width, lanes) as feature:
                scaled = (query + feature).load(lanes) * spec.formula.scale
                self.queries[row * spec.key_width + feature] = scaled
            self.top[row], self.total[row] = LOWEST, 0.0
        with k.loop(0, self.rows * spec.value_width, lanes) as at:
            self.sums[at] = self.zeros

    def score(self, segment: Segment, block: Block) -> None:
        """Meanwhile the block's values are fetched."""
        k, lanes, width = self.k, self.lanes, self.spec.key_width
        with k.loop(0, block.length, _SIDE) as first:
            taken = [block.row + (first + i).min(block.length - 1) for i in range(_SIDE)]
            keys = [self.row(segment.keys, number) for number in taken]
            for number in taken:
                self.prefetch(segment.values, number)
            with k.loop(0, self.rows, self.heads) as row:
                sums = [[k.variable(self.zeros) for _ in keys] for _ in range(self.heads)]
                with k.loop(0, width, lanes) as feature:
                    at = self.queries + row * width + feature
                    queries = [(at + h * width).load(lanes) for h in range(self.heads)]
                    for i, key in enumerate(keys):
                        vector = segment.keys.floats(key + feature, lanes)
                        for totals, query in zip(sums, queries):
                            totals[i].value = query.multiply_add(vector, totals[i].value)
                for h, totals in enumerate(sums):
                    scores = self.scores + row * BLOCK + first
                    scores[h * BLOCK] = _sums_of([total.value for total in totals])

    def weigh(self, block: Block) -> None:
        """Turn the scores into weights, and note by how much the earlier ones fade beside them."""
        k, spec, lanes = self.k, self.spec, self.lanes
        with k.loop(self.rows) as row:
            scores, earlier = self.scores + row * BLOCK, self.top[row].splat(lanes)
            top, total = k.variable(earlier), k.variable(self.zeros)
            with k.loop(0, block.length, lanes) as j:
                is_there = k.lane_numbers(lanes).convert(INT32) < (block.length - j).convert(INT32)
                score = spec.formula.capped((scores + j).load(lanes))
                if spec.bias:
                    bias = spec.bias.row(k, self.batch, self.head(row), self.query)
                    score += (bias + block.position + j).load(lanes, is_there)
                scores[j] = score = is_there.select(score, -math.inf)
                top.value = top.value.max(score)
            self.top[row] = highest = top.value.reduced(Value.max)
            self.fading[row] = fading = exp_below_one(earlier - highest).shuffle([0])
            with k.loop(0, block.length, lanes) as j:
                scores[j] = weights = exp_below_one((scores + j).load(lanes) - highest)
                total.value += weights
            self.total[row] = self.total[row] * fading + total.value.reduced(Value.__add__)

    def add_values(self, segment: Segment, block: Block) -> None:
        """Meanwhile the next block's keys are fetched."""
        k, lanes, width = self.k, self.lanes, self.spec.value_width
        side = max(n for n in range(1, _SIDE + 1) if width // lanes % n == 0)
        cells = list(itertools.product(range(self.heads), range(0, side * lanes, lanes)))
        with k.loop(0, self.rows, self.heads) as row, k.loop(0, width, side * lanes) as first:
            sums = {cell: k.variable(self.zeros) for cell in cells}
            with k.loop(block.length) as j:
                ahead = self.row(segment.keys, block.row + BLOCK + j) + first
                for feature in range(0, side * lanes, CACHE_LINE // ahead.dtype.itemsize):
                    (ahead + feature).prefetch()
                value = self.row(segment.values, block.row + j) + first
                weights = [(self.scores + row * BLOCK + j)[h * BLOCK] for h in range(self.heads)]
                for feature in range(0, side * lanes, lanes):
                    vector = segment.values.floats(value + feature, lanes)
                    for h, weight in enumerate(weights):
                        sums[h, feature].value = vector.multiply_add(weight, sums[h, feature].value)
            for (h, feature), total in sums.items():
                kept = self.sums + (row * width + first) + (h * width + feature)
                kept.store(kept.load(lanes).multiply_add(self.fading[row + h], total.value))

    def finish(self, part: Value) -> None:
        k, width = self.k, self.spec.value_width
        with k.loop(self.spec.members) as row:
            written = self.spec.part(k, self.batch, self.query, part, self.head(row))
            with k.loop(0, width, self.lanes) as feature:
                written[feature] = (self.sums + row * width + feature).load(self.lanes)
            written[width + _TOP], written[width + _TOTAL] = self.top[row], self.total[row]


def _sums_of(vectors: Sequence[Value]) -> Value:
    """The sum of each of four vectors, in the lanes of one."""
    lanes = vectors[0].lanes

    def in_pairs(a: Value, b: Value) -> Value:
        """In each four lanes, the sums of neighbours in `a` and then in `b`, as x86 has it."""
        even = [four + i for four in range(0, lanes, 4) for i in (0, 2, lanes, lanes + 2)]
        return a.shuffle(even, b) + a.shuffle([lane + 1 for lane in even], b)

    sums = in_pairs(in_pairs(*vectors[:2]), in_pairs(*vectors[2:]))
    while (half := sums.lanes // 2) >= 4:
        sums = sums.shuffle(range(half)) + sums.shuffle(range(half, 2 * half))
    return sums


def emit_join_parts(target: Target, spec: JoinPartsSpec) -> Kernel:
    k, lanes, width = KernelWriter(target), spec.lanes, spec.value_width
    batches, length, parts, heads, _ = spec.parts.shape
    shares = k.array(FLOAT32, _MOST_PARTS)
    with k.loop(k.begin, k.end) as number:
        batch, query, head = unravelled(k, number, (batches, length, heads))
        sink = spec.sinks.row(k, head).load() if spec.sinks else k.constant(-math.inf, FLOAT32)
        top = k.variable(sink.max(LOWEST))
        with k.loop(k.size(parts)) as part:
            top.value = top.value.max(spec.part(k, batch, query, part, head)[width + _TOP])
        total = k.variable(exp_below_one(sink - top.value))
        with k.loop(k.size(parts)) as part:
            found = spec.part(k, batch, query, part, head) + width
            shares[part] = share = exp_below_one(found[_TOP] - top.value)
            total.value += share * found[_TOTAL]
        whole, written = total.value, spec.written(k, batch, query, head)
        with k.loop(0, width, lanes) as feature:
            sums = k.variable(k.constant(0, FLOAT32).splat(lanes))
            with k.loop(k.size(parts)) as part:
                vector = (spec.part(k, batch, query, part, head) + feature).load(lanes)
                sums.value = vector.multiply_add(shares[part], sums.value)
            written[feature] = spec.normalised(k, sums.value, whole)
    return k.kernel(spec, batches * length * heads)
