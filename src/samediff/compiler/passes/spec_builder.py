"""Fills buffers with the elements of values, by kernels of the loop generator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from samediff.compiler.cpu.kernel import Kernel
from samediff.compiler.cpu.kernel_memo import KernelMemo
from samediff.compiler.cpu.loops.axes import period_along
from samediff.compiler.cpu.loops.emitter import loop_kernel
from samediff.compiler.cpu.target import Target
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.expressions import Expr, Store, extent
from samediff.compiler.ir.tiles import WHOLE, Slab
from samediff.compiler.passes.elements import Elements, Index, loop_index, loop_symbols
from samediff.compiler.passes.layout import whole_buffer
from samediff.core.sizes import Size, Symbol, as_symbol
from samediff.graph.variable import SDVariable


class Filler:
    """Collects `kernels`. It reads the values that have `buffers`, and computes all others.

    Given a `slab`, it computes only that part of a result. Unless it `stores` the result, it
    makes room only for that part.
    """

    def __init__(
        self,
        target: Target,
        buffers: Mapping[SDVariable, Buffer],
        once: KernelMemo,
        slab: Slab = WHOLE,
        stores: bool = True,
    ) -> None:
        self.slab, self.room = slab, WHOLE if stores else slab
        self.target, self.buffers, self.once = target, buffers, once
        self.kernels: list[Kernel] = []

    def add_loops(
        self, symbols: Sequence[Symbol], statements: Sequence[Expr], in_order: Sequence[Symbol] = ()
    ) -> None:
        kernel = self.once(loop_kernel, self.target, symbols, statements, in_order)
        self.kernels.append(kernel)

    def row_major(self, x: SDVariable) -> Buffer:
        """`x` as one row-major block, which is a copy only if it has to be."""
        index = loop_index(x.dims)
        value = Elements(self.buffers).at(x, index)
        if (buffer := whole_buffer(value, x, index)) is None:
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
            self.add_loops(symbols, [store])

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
