"""Loops whose vectors run along another axis than the result's innermost, and turn before a store.

That serves a change of layout, and an innermost axis that is too short for a vector.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.cpu.loops.axes import (
    Axis,
    Pieces,
    coordinates,
    merged,
    overlapping_vectors,
    vectors,
)
from samediff.compiler.cpu.loops.reductions import ReducingScope
from samediff.compiler.cpu.loops.scope import WIDEST_SHUFFLED_STRIDE, Scope, interleaved
from samediff.compiler.ir.buffers import estimate_count
from samediff.compiler.ir.expressions import Apply, Constant, Expr, Load, Store, walk
from samediff.compiler.ir.strides import estimate_stride, index_expressions, main_load
from samediff.compiler.llvm.storage import from_memory, memory_type, to_memory
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import FLOAT32
from samediff.core.sizes import Size, Symbol, coefficient_of, product

# An item is as large as a square of this side, so that both its layouts stay in the first cache.
_BLOCK_SIDE = 64
# A larger square would leave more axes too short for it, and turn no faster.
_LARGEST_SIDE = 8
# A staged block lies on the stack, since an update cannot stop halfway to ask for memory.
_STAGED_ROWS, _STAGED_COLUMNS = 16, 512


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
        is_empty = any(axis.extent == 0 for axis in axes)
        if is_empty or load is None or coefficient_of(statement.offset, inner.symbol) != 1:
            return None
        lanes = min(target.lanes(statement.dtype), _LARGEST_SIDE)
        is_narrow = isinstance(inner.extent, int) and inner.extent < lanes
        is_scattered = estimate_stride(load.offset, inner.symbol) > WIDEST_SHUFFLED_STRIDE
        rows = inner.extent if is_narrow and isinstance(inner.extent, int) else lanes
        for axis in reversed(outer):
            step = coefficient_of(load.offset, axis.symbol)
            fills_rows = is_narrow and coefficient_of(statement.offset, axis.symbol) == rows
            longest = WIDEST_SHUFFLED_STRIDE if fills_rows else int(is_scattered)
            is_read_in_order = step != 0 and step in range(-1, longest + 1) and longest > 0
            if is_read_in_order and estimate_count([axis.extent]) >= lanes:
                return cls(statement, [a for a in outer if a is not axis], axis, inner, lanes, rows)
        return None

    def write(self, k: KernelWriter) -> Size:
        """Write the kernel's body, and return its number of items."""
        read, written, others = self.read, self.written, self.others
        height, width = estimate_count([read.extent]), estimate_count([written.extent])
        long = _BLOCK_SIDE**2 // min(height, width, _BLOCK_SIDE) // self.lanes * self.lanes
        down = Pieces(read.extent, _BLOCK_SIDE if height < width else long, self.lanes)
        across = Pieces(written.extent, long if height < width else _BLOCK_SIDE, self.rows)
        with _block(k, others, down, across) as (scope, column_span, row_span):
            for top, lanes in overlapping_vectors(k, *column_span, read.extent, [self.lanes]):
                for left, rows in overlapping_vectors(k, *row_span, written.extent, [self.rows]):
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
            for step, element in enumerate(vectors):
                memory[k.size(statement.offset + step, corner)] = element
        elif coefficient_of(statement.offset, self.read.symbol) == rows < lanes:
            (memory + k.size(statement.offset, corner)).store(interleaved(vectors))
        else:
            for lane, column in enumerate(transposed(vectors)):
                place = corner | self.read.at(corner[self.read.symbol] + lane)
                (memory + k.size(statement.offset, place)).store(column)


class Staging(NamedTuple):
    """Elementwise work with one operand in another layout, as a gradient may be beside its weight.

    Each item turns a block of that operand into the others' layout, and then goes through it.
    """

    statements: Sequence[Expr]
    operand: Load
    others: Sequence[Axis]
    read: Axis
    # The axes within `read`: as one, and as the operand needs them.
    written: Axis
    parts: Sequence[Axis]
    lanes: int

    @classmethod
    def of(
        cls, target: Target, symbols: Sequence[Symbol], statements: Sequence[Expr]
    ) -> Staging | None:
        exprs, lanes = list(walk(statements)), min(target.lanes(FLOAT32), _LARGEST_SIDE)
        if not symbols or not all(isinstance(x, Apply | Constant | Load) for x in exprs):
            return None
        loads = [x for x in exprs if isinstance(x, Load)]
        strays = [x for x in loads if estimate_stride(x.offset, symbols[-1]) > lanes]
        if len(strays) != 1 or type(operand := strays[0]) is not Load:
            return None
        steps = [coefficient_of(operand.offset, symbol) for symbol in symbols]
        if 1 not in steps:
            return None
        end = steps.index(1) + 1
        *others, read = merged(symbols[:end], index_expressions(statements))
        written, *more = merged(symbols[end:], [x.offset for x in loads if x is not operand])
        is_large = all(isinstance(a.extent, int) and a.extent >= 2 * lanes for a in (read, written))
        parts = merged(symbols[end:], [operand.offset])
        staging = cls(statements, operand, others, read, written, parts, lanes)
        return staging if is_large and not more else None

    def write(self, k: KernelWriter) -> Size:
        """Write the kernel's body, and return its number of items."""
        read, written, lanes, dtype = self.read, self.written, self.lanes, self.operand.dtype
        down, across = (
            Pieces(read.extent, _STAGED_ROWS, lanes),
            Pieces(written.extent, _STAGED_COLUMNS, lanes),
        )
        # A last piece is a little longer. The spare line also keeps rows out of each other's sets.
        pitch = _STAGED_COLUMNS + 2 * lanes
        block = k.array(memory_type(dtype), (_STAGED_ROWS + lanes) * pitch)
        with _block(k, self.others, down, across) as (scope, (top, bottom), (left, right)):

            def place(row: Value, column: Value) -> Pointer:
                return block + ((row - top) * pitch + (column - left))

            for column, _ in overlapping_vectors(k, left, right, written.extent, [lanes]):
                for row, _ in overlapping_vectors(k, top, bottom, read.extent, [lanes]):
                    for i, vector in enumerate(self._turned(scope, row, column)):
                        place(row + i, column).store(vector)
            with k.loop(top, bottom) as row:
                line = scope.inside(read.at(row))
                line.hoist(self.statements, [written.symbol, *written.absorbed])
                for column, width in vectors(k, left, right, written.extent, [lanes]):
                    inner = line.along(written, column, width)
                    inner.known[self.operand] = from_memory(place(row, column).load(width), dtype)
                    inner.run(self.statements)
        return product(axis.extent for axis in self.others) * down.count * across.count

    def _turned(self, scope: Scope, row: Value, column: Value) -> list[Value]:
        k, extents = scope.k, [scope.k.size(axis.extent) for axis in self.parts]
        corner = {**scope.bindings, **self.read.at(row)}
        places = (corner | coordinates(column + i, self.parts, extents) for i in range(self.lanes))
        memory, offset = k.pointer(self.operand.buffer), self.operand.offset
        return transposed([(memory + k.size(offset, place)).load(self.lanes) for place in places])


@contextmanager
def _block(
    k: KernelWriter, others: Sequence[Axis], down: Pieces, across: Pieces
) -> Iterator[tuple[Scope, tuple[Value, Value], tuple[Value, Value]]]:
    """The loop over a kernel's items: the indices of `others`, and the range of each piece."""
    with k.loop(k.begin, k.end) as item:
        rest, column = divmod(item, k.size(across.count))
        place, row = divmod(rest, k.size(down.count))
        scope = ReducingScope(
            k, coordinates(place, others, [k.size(axis.extent) for axis in others])
        )
        yield scope, down.range_of(k, row), across.range_of(k, column)


def transposed(vectors: Sequence[Value]) -> list[Value]:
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
