"""Makes the kernels of one fused group, and chooses the layout of its result.

A result lies in memory as the largest of its inputs does. A convolution reads and writes
channels-last, so that layout spreads through a network with no transposes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from samediff.compiler.buffers import Buffer, estimate_count, flat_index
from samediff.compiler.elements import (
    Elements,
    Index,
    before_views,
    loop_index,
    loop_symbols,
    through_views,
)
from samediff.compiler.expressions import (
    Accumulated,
    Apply,
    Constant,
    Expr,
    Guarded,
    Indexed,
    Load,
    Store,
    extent,
    walk,
)
from samediff.compiler.fusion import Group
from samediff.compiler.keeping import Keeping, worth_keeping
from samediff.compiler.kernels.axes import in_memory_order, main_load, period_along
from samediff.compiler.kernels.contraction import Contraction, can_read_in_place, contraction_kernel
from samediff.compiler.kernels.depthwise import (
    DepthwiseConvolution,
    depthwise_gradient_kernel,
    depthwise_kernel,
)
from samediff.compiler.kernels.epilogue import Epilogue
from samediff.compiler.kernels.images import Images
from samediff.compiler.kernels.kernel import Kernel
from samediff.compiler.kernels.loops import loop_kernel
from samediff.compiler.kernels.shallow import is_shallow, shallow_kernel
from samediff.compiler.kernels.winograd import WinogradConvolution, winograd_kernel
from samediff.compiler.kernels.winograd_gradient import WinogradGradient, winograd_gradient_kernel
from samediff.compiler.lowered_ops import (
    Depthwise,
    DepthwiseSums,
    PartialSums,
    Result,
    RowMajor,
    TiledContract,
    Winograd,
    WinogradSums,
)
from samediff.compiler.machine.target import Target
from samediff.compiler.reuse import KernelMemo
from samediff.compiler.slabs import WHOLE, Slab
from samediff.core.dtypes import BOOL
from samediff.core.sizes import Size, as_symbol, coefficient_of, product, symbols_in
from samediff.graph.variable import Node, SDVariable
from samediff.ops.arithmetic import Add, Maximum, Minimum, Multiply
from samediff.ops.gathering import Scatter
from samediff.ops.reductions import Cumulative
from samediff.ops.slicing import Concat

_COMBINING = {"add": Add(), "multiply": Multiply(), "maximum": Maximum(), "minimum": Minimum()}


class Generator:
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
        self._slab, self._room = slab, WHOLE if stores else slab
        self.target, self.buffers, self._once = target, buffers, once
        self.kernels: list[Kernel] = []

    def result_of(self, node: Node, group: Group) -> Buffer:
        if group.anchor is not None:
            return self._anchored(node, group.anchor, group.views)
        if isinstance(node.op, Concat):
            return self._concatenated(node.op, node.inputs, node.outputs[0])
        if isinstance(node.op, PartialSums):
            return self._partial_sums(node)
        if isinstance(node.op, Scatter):
            return self._scattered(node.op, *node.inputs)
        if isinstance(node.op, Cumulative):
            return self._accumulated(node.op, node.inputs[0])
        y, index = node.outputs[0], self._slab.index(node.outputs[0].dims)
        elements = Elements(self.buffers)
        value = elements.computed(node, index)
        if not isinstance(node.op, Result) and (whole := _whole_buffer(value, y, index)):
            return whole
        is_fixed = isinstance(node.op, RowMajor) or group.row_reductions > 0
        buffer = _buffer_for(y, index, None if is_fixed else _leading_offset(value, index))
        buffer = self._room.holding(buffer)
        if (costly := worth_keeping(y, group)) is not None:
            elements = Keeping(self.buffers, costly, buffer, index)
        self._fill(buffer, index, functools.partial(elements.computed, node))
        return buffer

    def row_major(self, x: SDVariable) -> Buffer:
        """`x` as one row-major block, which is a copy only if it has to be."""
        index = loop_index(x.dims)
        value = Elements(self.buffers).at(x, index)
        if (buffer := _whole_buffer(value, x, index)) is None:
            self._fill(buffer := Buffer.row_major(x.dtype, x.dims), index, self._reader(x))
        return buffer

    def commit(
        self, pairs: Sequence[tuple[SDVariable, SDVariable]], changing: set[Buffer]
    ) -> Kernel:
        """The kernel that overwrites stored values, once those in `kernels` have run."""
        index, elements = loop_index(pairs[0][0].dims), Elements(self.buffers)
        stores = []
        own = {self.buffers[stored]: self.buffers[stored].offset(index) for stored, _ in pairs}
        can_fail = not self._tried_first([elements.at(new, index) for _, new in pairs], index)
        for stored, new in pairs:
            buffer, value = self.buffers[stored], elements.at(new, index)
            loads = [x for x in walk([value]) if isinstance(x, Load) and x.buffer.owner in changing]
            if can_fail or any(own.get(load.buffer.owner) != load.offset for load in loads):
                # It reads what may be overwritten by then, so it is computed beforehand.
                self._fill(copy := Buffer.row_major(new.dtype, new.dims), index, self._reader(new))
                value = Load(new.dtype, copy, copy.offset(index))
            stores.append(Store(stored.dtype, buffer, own[buffer], (value,)))
        return self._once(loop_kernel, self.target, loop_symbols(index), stores)

    def _tried_first(self, values: Sequence[Expr], index: Index) -> bool:
        """Add kernels that fail if an index from data in `values` would, if that is easily done."""
        parts = list(walk(values))
        lookups = [x for x in parts if isinstance(x, Indexed)]
        inner = {symbol for x in parts for symbol in x.binds}
        is_guarded = any(isinstance(x, Guarded) for x in parts)
        if any(is_guarded or inner & (x.index.symbols | x.size.symbols) for x in lookups):
            return False
        for x in lookups:
            trial = Indexed(BOOL, x.symbol, x.index, x.size, Constant(BOOL, True))
            axes = [s for s in loop_symbols(index) if s in trial.symbols]
            flags = Buffer.row_major(BOOL, tuple(map(extent, axes)))
            store = Store(BOOL, flags, flags.offset([s.size for s in axes]), (trial,))
            self.kernels.append(self._once(loop_kernel, self.target, axes, [store]))
        return True

    def _reader(self, x: SDVariable) -> Callable[[Index], Expr]:
        return functools.partial(Elements(self.buffers).at, x)

    def _fill(
        self, buffer: Buffer, index: Index, value_at: Callable[[Index], Expr], start: Size = 0
    ) -> None:
        """Write a value for each `index` into `buffer`, counting offsets from `start`.

        Where the innermost index is divided, as in upsampling, each of its remainders is computed
        apart. That leaves indices which step evenly, and so can be vectors.
        """

        def add(index: Index, values: Sequence[Expr], loops: Index) -> None:
            symbols = loop_symbols([loops[axis] for axis in buffer.order])
            store = Store(buffer.dtype, buffer, buffer.offset(index) + start, tuple(values))
            self.kernels.append(self._once(loop_kernel, self.target, symbols, [store]))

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

    def _concatenated(self, op: Concat, inputs: Sequence[SDVariable], y: SDVariable) -> Buffer:
        axis, indices = op.axis % y.ndim, [loop_index(x.dims) for x in inputs]
        values = [Elements(self.buffers).at(x, index) for x, index in zip(inputs, indices)]
        largest = max(range(len(inputs)), key=lambda i: estimate_count(inputs[i].dims))
        buffer = _buffer_for(
            y, indices[largest], _leading_offset(values[largest], indices[largest])
        )
        start: Size = 0
        for x, index in zip(inputs, indices):
            corner = [start if i == axis else 0 for i in range(y.ndim)]
            self._fill(buffer, index, self._reader(x), buffer.offset(corner))
            start += x.dims[axis]
        return buffer

    def _scattered(
        self, op: Scatter, x: SDVariable, indices: SDVariable, updates: SDVariable
    ) -> Buffer:
        buffer, index = Buffer.row_major(x.dtype, x.dims), loop_index(updates.dims)
        if updates.ndim == x.ndim:
            leading = _leading_offset(self._reader(updates)(index), index)
            buffer = _buffer_for(x, index, leading)
        self._fill(buffer, loop_index(x.dims), self._reader(x))
        self.scatter_into(buffer, op, x, indices, updates)
        return buffer

    def scatter_into(
        self, buffer: Buffer, op: Scatter, x: SDVariable, indices: SDVariable, updates: SDVariable
    ) -> None:
        """Apply the updates to `buffer`, which holds `x`."""
        elements, index = Elements(self.buffers), loop_index(updates.dims)
        symbol, size, given, place = elements.through_indices(op, x, indices, index)
        offset, value = buffer.offset(place), elements.at(updates, index)
        if op.mode != "update":
            value = Apply(x.dtype, _COMBINING[op.mode], (Load(x.dtype, buffer, offset), value))
        statement = Indexed(x.dtype, symbol, given, size, Store(x.dtype, buffer, offset, (value,)))
        symbols = loop_symbols([index[a] for a in buffer.order] if len(index) == x.ndim else index)
        in_order = [s for s in symbols if s not in symbols_in(offset)]
        self.kernels.append(self._once(loop_kernel, self.target, symbols, [statement], in_order))

    def _accumulated(self, op: Cumulative, x: SDVariable) -> Buffer:
        """Each total is the one before it, read back from the result, and one more element."""
        axis, index, element = op.axis % x.ndim, loop_index(x.dims), self._reader(x)
        buffer = _buffer_for(x, index, _leading_offset(element(index), index))
        here, before = (
            (*index[:axis], x.dims[axis] - 1 - i if op.reverse else i, *index[axis + 1 :])
            for i in (index[axis], index[axis] - 1)
        )
        first = Constant(x.dtype, op.function.identity) if op.exclusive else element(here)
        operands = (
            Load(x.dtype, buffer, buffer.offset(before)),
            element(before) if op.exclusive else first,
        )
        later = Apply(x.dtype, _COMBINING[op.function.__name__], operands)
        total = Guarded(x.dtype, (index[axis] - 1,), later, first)
        store = Store(x.dtype, buffer, buffer.offset(here), (total,))
        symbols, in_order = (
            loop_symbols([index[a] for a in buffer.order]),
            loop_symbols([index[axis]]),
        )
        self.kernels.append(self._once(loop_kernel, self.target, symbols, [store], in_order))
        return buffer

    def _anchored(self, node: Node, anchor: Node, views: Sequence[Node]) -> Buffer:
        y, product_ = node.outputs[0], anchor.outputs[0]
        index = self._slab.index(product_.dims)
        result = Accumulated(product_.dtype, index)
        elements = Elements(self.buffers, {product_: result})

        def value_at(place: Index) -> Expr:
            return elements.at(y, place) if node is anchor else elements.computed(node, place)

        probe, place = loop_index(y.dims), through_views(index, views)
        order = flat_index(before_views(probe, views), product_.dims)
        buffer = _buffer_for(y, probe, None if isinstance(node.op, RowMajor) else order)
        buffer = self._room.holding(buffer)
        statement = Store(y.dtype, buffer, buffer.offset(place), (value_at(place),))
        generate = {
            Winograd: self._winograd,
            Depthwise: self._depthwise,
            TiledContract: self._contraction,
        }[type(anchor.op)]
        self.kernels.append(generate(anchor, Epilogue(result, statement)))
        return buffer

    def _images(self, x: SDVariable) -> Images:
        index = loop_index(x.dims)
        element, (channel,) = Elements(self.buffers).at(x, index), loop_symbols(index[-1:])
        if not isinstance(element, Load) or coefficient_of(element.offset, channel) != 1:
            element = Load(x.dtype, self.row_major(x), flat_index(index, x.dims))
        return Images(element, index, x.dims)

    def _winograd(self, anchor: Node, epilogue: Epilogue) -> Kernel:
        op, (x, weights) = cast(Winograd, anchor.op), anchor.inputs
        operands = self._images(x), self.row_major(weights), op.columns
        return self._once(
            winograd_kernel, WinogradConvolution(op.tile, op.patches, *operands, epilogue)
        )

    def _depthwise(self, anchor: Node, epilogue: Epilogue) -> Kernel:
        op, (x, weights) = cast(Depthwise, anchor.op), anchor.inputs
        operands = self._images(x), self.row_major(weights), epilogue
        return self._once(
            depthwise_kernel,
            DepthwiseConvolution(self.target, op.strips, *operands),
        )

    def _partial_sums(self, node: Node) -> Buffer:
        op, (y,) = node.op, node.outputs
        images, gradients = map(self._images, node.inputs)
        operands = images, gradients, (sums := Buffer.row_major(y.dtype, y.dims))
        if isinstance(op, WinogradSums):
            c = WinogradGradient(op.tile, op.patches, *operands)
            self.kernels.append(self._once(winograd_gradient_kernel, c))
        else:
            strips = cast(DepthwiseSums, op).strips
            self.kernels.append(
                self._once(depthwise_gradient_kernel, self.target, strips, *operands)
            )
        return sums

    def _contraction(self, anchor: Node, epilogue: Epilogue) -> Kernel:
        op, (a, packed) = cast(TiledContract, anchor.op), anchor.inputs
        index = epilogue.result.index
        terms = loop_index(a.dims[a.ndim - op.summed_axes :])
        left = Elements(self.buffers).at(a, index[:-1] + terms)
        if not can_read_in_place(left, loop_symbols(terms)):
            copy = self._slab.holding(Buffer.row_major(a.dtype, a.dims))
            self._fill(copy, self._slab.index(a.dims), self._reader(a))
            left = Load(a.dtype, copy, copy.offset(index[:-1] + terms))
        batch, rows = loop_symbols(index[: op.batch_axes]), loop_symbols(index[op.batch_axes : -1])
        (column,) = loop_symbols(index[-1:])
        corner = index[: op.batch_axes] + (0,) * (packed.ndim - op.batch_axes)
        operands = cast(Load, left), cast(Load, Elements(self.buffers).at(packed, corner))
        c = Contraction(op.tile, batch, rows, loop_symbols(terms), column, *operands, epilogue)
        return self._once(shallow_kernel if is_shallow(c) else contraction_kernel, c)


def _whole_buffer(value: Expr, x: SDVariable, index: Index) -> Buffer | None:
    """The buffer that holds all of `x` in row-major order, if `value` shows that one does."""
    if not isinstance(value, Load) or value.offset != flat_index(index, x.dims):
        return None
    is_whole = product(value.buffer.shape) == product(x.dims)
    return Buffer.row_major(x.dtype, x.dims, value.buffer.owner) if is_whole else None


def _leading_offset(value: Expr, index: Index) -> Size | None:
    load = main_load([value], loop_symbols(index))
    return None if load is None else load.offset


def _buffer_for(y: SDVariable, index: Index, offset: Size | None) -> Buffer:
    """A buffer whose axes are in the order in which `offset` steps along those of `index`."""
    if offset is None:
        return Buffer.row_major(y.dtype, y.dims)
    axes = {symbol: axis for axis, i in enumerate(index) for symbol in loop_symbols([i])}
    moving = (axes[symbol] for symbol in in_memory_order(list(axes), offset))
    order = (next(moving) if axis in axes.values() else axis for axis in range(len(index)))
    return Buffer(y.dtype, y.dims, tuple(order))
