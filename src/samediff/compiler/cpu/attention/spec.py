"""What the kernels for attention on a cache compute, and how they find their operands."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np

from samediff.compiler.cpu.images import bindings_of
from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.ir.buffers import Buffer, flat_index
from samediff.compiler.ir.expressions import Load
from samediff.compiler.ir.indexing import loop_index, loop_symbols
from samediff.compiler.ir.specs import KernelSpec, Operands
from samediff.compiler.llvm import vector_math
from samediff.compiler.llvm.storage import from_memory
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.frozen import frozen
from samediff.core.sizes import Shape, Size, coefficient_of, product
from samediff.graph.variable import SDVariable

# The keys and values of a block stay in the first cache while all queries of an item read them.
BLOCK = 64
# Where a running maximum starts. Unlike -inf, it can be taken from any score.
LOWEST = float(np.finfo(np.float32).min)

# Which rows give zeros in the place of NaN: those that see no key, or also those with a NaN score.
Zeroed: TypeAlias = Literal["none", "blind", "undefined"]


class Rows(NamedTuple):
    """A tensor in memory whose last axis is dense: the `element` at `place`."""

    element: Load
    place: Shape
    shape: Shape

    @classmethod
    def of(cls, operands: Operands, x: SDVariable) -> Rows:
        index = loop_index(x.dims)
        element, last = operands.element(x, index), loop_symbols(index[-1:])
        if not isinstance(element, Load) or any(
            coefficient_of(element.offset, symbol) != 1 for symbol in last
        ):
            element = Load(x.dtype, operands.row_major(x), flat_index(index, x.dims))
        return cls(element, index, x.dims)

    def row(self, k: KernelWriter, *place: Value | int) -> Pointer:
        """Where a row begins. Along an axis of size 1, any position is the first."""
        bindings = bindings_of(self.place, [*map(k.index, place), k.index(0)])
        return k.pointer(self.element.buffer) + k.size(self.element.offset, bindings)

    def floats(self, memory: Pointer, lanes: int) -> Value:
        return from_memory(memory.load(lanes), self.element.dtype)


class Segment(NamedTuple):
    """Some consecutive keys with their values, each [batch, group, length, features]."""

    keys: Rows
    values: Rows


class Block(NamedTuple):
    """`length` keys from `row` of a segment, the first of which is at `position` among all."""

    row: Value
    position: Value
    length: Value


@frozen
class Formula:
    """How scores become weights."""

    scale: float
    softcap: float = 0.0
    zeroed: Zeroed = "none"

    def capped(self, scores: Value) -> Value:
        return vector_math.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def normalised(self, sums: Value, total: Value) -> Value:
        """Weighted `sums` of values, given the `total` of their weights."""
        mean = sums * (1.0 / total)
        if self.zeroed == "none":
            return mean
        return (total.ne(0.0) if self.zeroed == "blind" else total > 0.0).select(mean, 0.0)


@frozen(eq=False)
class AttentionSpec(KernelSpec):
    """Queries are [batch, head, length, features]; `result` is [batch, length, head, features].

    A query sees the keys from `starts` up to `ends`, which are [batch, length, 1]. `sinks` is
    [head, 1]. Each kernel says how its `bias` lies.
    """

    kind = "attention"

    formula: Formula
    lanes: int
    queries: Rows
    segments: tuple[Segment, ...]
    starts: Rows
    ends: Rows
    bias: Rows | None
    sinks: Rows | None
    result: Buffer

    @property
    def groups(self) -> int:
        return cast(int, self.segments[0].keys.shape[1])

    @property
    def members(self) -> int:
        """How many heads of queries share one of keys."""
        return cast(int, self.queries.shape[1]) // self.groups

    @property
    def key_width(self) -> int:
        return cast(int, self.queries.shape[3])

    @property
    def value_width(self) -> int:
        return cast(int, self.segments[0].values.shape[3])

    @property
    def key_count(self) -> Size:
        return sum(segment.keys.shape[2] for segment in self.segments)

    @property
    def multiply_adds(self) -> Size:
        widths = self.key_width + self.value_width
        return product(self.queries.shape[:3]) * self.key_count * widths

    @property
    def work(self) -> Size:
        return self.multiply_adds + product(self.result.shape)

    def seen(self, k: KernelWriter, batch: Value, query: Value) -> tuple[Value, Value]:
        """The run of keys that a query sees. It lies within those that there are."""
        count = k.size(self.key_count)
        start = self.starts.row(k, batch, query).load().max(0).min(count)
        return start, self.ends.row(k, batch, query).load().min(count).max(start)

    @contextmanager
    def blocks(self, k: KernelWriter, number: int, start: Value, end: Value) -> Iterator[Block]:
        """A loop over those keys from `start` up to `end` that lie in one segment."""
        lengths = [segment.keys.shape[2] for segment in self.segments]
        before = k.size(sum(lengths[:number]))
        stop = (end - before).min(k.size(lengths[number]))
        with k.loop((start - before).max(0), stop, BLOCK) as row:
            yield Block(row, row + before, (stop - row).min(BLOCK))

    def normalised(self, k: KernelWriter, sums: Value, total: Value) -> Value:
        """A sum over no keys at all is 0 in any formula."""
        return k.size(self.key_count).eq(0).select(0.0, self.formula.normalised(sums, total))

    def written(self, k: KernelWriter, batch: Value, query: Value, head: Value) -> Pointer:
        """Where the result of a query begins."""
        _, length, heads, width = map(k.size, self.result.shape)
        return k.pointer(self.result) + ((batch * length + query) * heads + head) * width


def unravelled(k: KernelWriter, item: Value, shape: Shape) -> list[Value]:
    """The index of an item among those of `shape`, in row-major order."""
    index = []
    for size in shape[:0:-1]:
        item, position = divmod(item, k.size(size))
        index.append(position)
    return [item, *reversed(index)]
