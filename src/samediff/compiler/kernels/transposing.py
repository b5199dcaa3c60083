"""Loops whose vectors run along another axis than the result's innermost, and turn before a store.

That serves a change of layout, and an innermost axis that is too short for a vector.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from samediff.compiler.buffers import estimate_count
from samediff.compiler.expressions import Expr, Store
from samediff.compiler.kernels.axes import (
    Axis,
    Pieces,
    coordinates,
    estimate_stride,
    main_load,
    overlapping_vectors,
)
from samediff.compiler.kernels.emission import WIDEST_SHUFFLED_STRIDE, Scope, interleaved
from samediff.compiler.kernels.kernel import KernelWriter
from samediff.compiler.kernels.storage import to_memory
from samediff.compiler.machine.target import Target
from samediff.compiler.machine.values import Value
from samediff.core.sizes import Size, coefficient_of, product

# An item is a block of about this many elements, so that both its layouts stay in the first cache.
_BLOCK = 64 * 64
# A larger square would leave more axes too short for it, and turn no faster.
_LARGEST_SIDE = 8


class Tiling(NamedTuple):
    """A tile is `lanes` along the axis that is `read` in order, by `rows` along that `written`."""

    statement: Store
    others: Sequence[Axis]
    read: Axis
    written: Axis
    lanes: int
    rows: int

    @classmethod
    def of(cls, target: Target, axes: Sequence[Axis], statements: Sequence[Expr]) -> Tiling | None:
        """None if vectors along the innermost axis serve as well."""
        (statement, *more), (*outer, inner) = statements, axes
        if more or not isinstance(statement, Store) or len(statement.values) > 1:
            return None
        load = main_load(statement.values, [axis.symbol for axis in axes])
        if load is None or coefficient_of(statement.offset, inner.symbol) != 1:
            return None
        lanes = min(target.lanes(statement.dtype), _LARGEST_SIDE)
        is_narrow = isinstance(inner.extent, int) and 0 < inner.extent < lanes
        is_scattered = estimate_stride(load.offset, inner.symbol) > WIDEST_SHUFFLED_STRIDE
        rows = inner.extent if is_narrow and isinstance(inner.extent, int) else lanes
        for axis in reversed(outer):
            step = coefficient_of(load.offset, axis.symbol)
            fills_rows = is_narrow and coefficient_of(statement.offset, axis.symbol) == rows
            longest = WIDEST_SHUFFLED_STRIDE if fills_rows else int(is_scattered)
            if step in range(1, longest + 1) and estimate_count([axis.extent]) >= lanes:
                return cls(statement, [a for a in outer if a is not axis], axis, inner, lanes, rows)
        return None

    def write(self, k: KernelWriter) -> Size:
        """Write the kernel's body, and return its number of items."""
        read, written, others = self.read, self.written, self.others
        short = min(estimate_count([read.extent]), estimate_count([written.extent]), 64)
        length = _BLOCK // short // self.lanes * self.lanes
        is_read_shorter = estimate_count([read.extent]) < estimate_count([written.extent])
        down = Pieces(read.extent, 64 if is_read_shorter else length, self.lanes)
        across = Pieces(written.extent, length if is_read_shorter else 64, self.rows)
        with k.loop(k.begin, k.end) as item:
            rest, column = divmod(item, k.size(across.count))
            place, row = divmod(rest, k.size(down.count))
            scope = Scope(k, coordinates(place, others, [k.size(axis.extent) for axis in others]))
            tops = overlapping_vectors(k, *down.range_of(k, row), read.extent, [self.lanes])
            for top, lanes in tops:
                span = across.range_of(k, column)
                for left, rows in overlapping_vectors(k, *span, written.extent, [self.rows]):
                    self._tile(scope.along(read, top, lanes), left, rows)
        return product(axis.extent for axis in others) * down.count * across.count

    def _tile(self, scope: Scope, left: Value, rows: int) -> None:
        k, statement, lanes = scope.k, self.statement, scope.lanes
        memory = k.pointer(statement.buffer)
        # Going through the stack lets one copy of the formula serve every row.
        tile = k.array(memory.dtype, rows * lanes)
        with k.loop(rows) as row:
            value = scope.inside(self.written.at(left + row)).value(statement.values[0])
            (tile + row * lanes).store(to_memory(value, statement.dtype).splat(lanes))
        vectors = [(tile + row * lanes).load(lanes) for row in range(rows)]
        corner = {**scope.bindings, **self.written.at(left)}
        if lanes == 1:
            for row, value in enumerate(vectors):
                memory[k.size(statement.offset + row, corner)] = value
        elif coefficient_of(statement.offset, self.read.symbol) == rows < lanes:
            (memory + k.size(statement.offset, corner)).store(interleaved(vectors))
        else:
            for lane, column in enumerate(_transposed(vectors)):
                place = corner | self.read.at(corner[self.read.symbol] + lane)
                (memory + k.size(statement.offset, place)).store(column)


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Each round swaps the corners of ever larger squares, which any CPU has shuffles for."""
    lanes = vectors[0].lanes
    square = [*vectors, *[vectors[-1]] * (lanes - len(vectors))]
    for step in (2**bit for bit in range(lanes.bit_length() - 1)):
        low = [lanes + lane - step if lane & step else lane for lane in range(lanes)]
        high = [lanes + lane if lane & step else lane + step for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & step):
            a, b = square[row], square[row + step]
            square[row], square[row + step] = a.shuffle(low, b), a.shuffle(high, b)
    return [column.shuffle(range(len(vectors))) for column in square]
