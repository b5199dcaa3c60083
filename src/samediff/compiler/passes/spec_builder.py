"""Collects the specs of the kernels that make one value, and of the copies that they need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.expressions import Expr, Store, extent
from samediff.compiler.ir.indexing import Index, loop_index, loop_symbols
from samediff.compiler.ir.specs import KernelSpec, LoopSpec
from samediff.compiler.ir.strides import period_along
from samediff.compiler.ir.tiles import WHOLE, Tile
from samediff.compiler.passes.elements import Elements
from samediff.compiler.passes.layout import whole_buffer
from samediff.core.sizes import Shape, Size, as_symbol
from samediff.graph.variable import SDVariable


class SpecBuilder:
    """Collects `specs`. They read the values that have `buffers`, and compute all others.

    Given a `tile`, it computes only that part of a result. Unless it `stores` the result, it
    makes room only for that part.
    """

    def __init__(
        self, buffers: Mapping[SDVariable, Buffer], tile: Tile = WHOLE, stores: bool = True
    ) -> None:
        self.buffers, self.tile, self.room = buffers, tile, WHOLE if stores else tile
        self.specs: list[KernelSpec] = []

    def element(self, x: SDVariable, index: Index) -> Expr:
        return Elements(self.buffers).at(x, index)

    def terms(self, sizes: Shape) -> Index:
        return loop_index(sizes)

    def copied(self, x: SDVariable) -> Buffer:
        copy = self.tile.holding(Buffer.row_major(x.dtype, x.dims))
        self.fill(copy, self.tile.index(x.dims), self.reader(x))
        return copy

    def row_major(self, x: SDVariable) -> Buffer:
        index = loop_index(x.dims)
        if (buffer := whole_buffer(self.element(x, index), x, index)) is None:
            self.fill(buffer := Buffer.row_major(x.dtype, x.dims), index, self.reader(x))
        return buffer

    def reader(self, x: SDVariable) -> Callable[[Index], Expr]:
        return functools.partial(Elements(self.buffers).at, x)

    def fill(
        self, buffer: Buffer, index: Index, value_at: Callable[[Index], Expr], start: Size = 0
    ) -> None:
        """Write a value for each `index` into `buffer`, counting offsets from `start`.

        Where the innermost index is divided, as in upsampling, each of its remainders is computed
        apart. That leaves indices which step evenly, and so can be vectors.
        """

        def add(index: Index, values: Sequence[Expr], loops: Index) -> None:
            symbols = loop_symbols([loops[axis] for axis in buffer.order])
            store = Store(buffer.dtype, buffer, buffer.offset(index) + start, tuple(values))
            self.specs.append(LoopSpec(symbols, [store]))

        value = value_at(index)
        axis = next((axis for axis in reversed(buffer.order) if buffer.shape[axis] != 1), None)
        symbols = [] if axis is None else loop_symbols([index[axis]])
        is_plain = axis is not None and as_symbol(index[axis]) in symbols
        if axis is None or not is_plain or (period := period_along([value], symbols[0])) == 1:
            return add(index, [value], index)

        def at(position: Size) -> Index:
            return (*index[:axis], position, *index[axis + 1 :])

        size = extent(symbols[0])
        group, rest = loop_index([size // period, size % period])
        add(
            at(group * period), [value_at(at(group * period + r)) for r in range(period)], at(group)
        )
        if size % period != 0:
            add(last := at(size // period * period + rest), [value_at(last)], at(rest))
        return None
