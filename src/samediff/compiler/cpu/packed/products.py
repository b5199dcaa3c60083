"""The kernels of a product with packed weights: a GEMV for few rows, and a GEMM for many.

The GEMV streams the weights through registers. The GEMM widens a piece of a panel into the cache,
where a block of rows repays that. Both only call shared functions, and then run their epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from samediff.compiler.cpu.gemm.inner_loop import Panel, Rows, RunsOfA, call_micro_kernel, even_rows
from samediff.compiler.cpu.gemm.micro_kernels import MicroTile
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import coordinates, merged
from samediff.compiler.cpu.loops.epilogue import finish_row
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.cpu.packed import float_kernels, int8_gradient, int8_kernels
from samediff.compiler.cpu.packed.float_kernels import FEW_ROWS
from samediff.compiler.cpu.packed.formats import Layout
from samediff.compiler.cpu.packed.rounding import Rounding
from samediff.compiler.ir.buffers import BYTE, Buffer, evenly_shared
from samediff.compiler.ir.expressions import extent
from samediff.compiler.ir.indexing import loop_symbols
from samediff.compiler.ir.ops import Anchor
from samediff.compiler.ir.specs import Epilogue, KernelSpec, Operands, by_size
from samediff.compiler.ir.strides import index_expressions
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import FLOAT32, INT32, INT64
from samediff.core.frozen import frozen
from samediff.core.lazy import lazy
from samediff.core.sizes import Shape, Size, Symbol, ceildiv, floordiv, minimum, product
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable

# An item of a GEMM is at most so many rows by so many panels. Its share of the activations stays
# in the second-level cache, and a widened piece of a panel in the first.
_BLOCK_ROWS, _BLOCK_PANELS = 144, 6
_WIDE_BYTES = 18 * 1024


@op_dataclass
class PackedProduct(Anchor):
    """[*rows, k_size] activations times a packed matrix, or times its transpose."""

    layout: Layout
    micro: MicroTile
    rows: Shape
    k_size: int
    columns: int
    is_transposed: bool = False
    # What has been done to the activations, unless they are floats.
    rounding: Rounding | None = None

    def infer(self, a: TensorType, b: TensorType) -> Sequence[ValueType]:
        return [TensorType(FLOAT32, (*self.rows, self.columns))]

    def spec(
        self, operands: Operands, epilogue: Epilogue, a: SDVariable, b: SDVariable
    ) -> KernelSpec:
        *rows, _ = loop_symbols(epilogue.result.index)
        fields = self, rows, operands.row_major(a), operands.row_major(b), epilogue
        few, many = PackedGemvSpec(*fields), PackedGemmSpec(*fields)
        return many if self.is_transposed else by_size(few.row_count, FEW_ROWS, few, many)


@frozen(eq=False)
class PackedSpec(KernelSpec):
    op: PackedProduct
    rows: Sequence[Symbol]
    a: Buffer
    b: Buffer
    epilogue: Epilogue

    @property
    def kind(self) -> str:
        return f"{self.op.layout.format} by {'int8' if self.op.rounding else 'float32'}"

    @lazy
    def row_count(self) -> Size:
        return product(map(extent, self.rows))

    @property
    def blocks(self) -> int:
        """Those of one panel of `b`."""
        return cast(int, self.b.shape[1])

    @property
    def width(self) -> int:
        """The columns in a panel of the result."""
        is_square = self.op.is_transposed and self.op.rounding
        return int8_gradient.SIDE if is_square else self.op.layout.nr

    @property
    def panels(self) -> int:
        return -(-self.op.columns // self.width)

    @property
    def row_stride(self) -> int:
        k_size, rounding = self.op.k_size, self.op.rounding
        return k_size if rounding is None else k_size // rounding.length * rounding.words

    @property
    def multiply_adds(self) -> Size:
        return self.row_count * self.op.columns * self.op.k_size

    @property
    def work(self) -> Size:
        return floordiv(self.multiply_adds, 2) + self.op.columns * self.op.k_size


@frozen(eq=False)
class PackedGemvSpec(PackedSpec):
    """An item is a panel."""


@frozen(eq=False)
class PackedGemmSpec(PackedSpec):
    """An item is a block of rows by a few panels."""


def emit_packed_gemv(target: Target, c: PackedGemvSpec) -> Kernel:
    k, layout = KernelWriter(target), c.op.layout
    sums, rows = k.array(FLOAT32, FEW_ROWS * layout.nr), k.size(c.row_count)
    with k.loop(k.begin, k.end) as panel:
        b = k.pointer(c.b).of(BYTE) + panel * (c.blocks * layout.block_bytes)
        arguments: list[Value | Pointer | int] = [k.pointer(c.a), b, sums, rows, c.blocks]
        if c.op.rounding is None:
            k.call(float_kernels.gemv(target, layout), arguments)
        else:
            _clear(k, sums, rows, layout.nr)
            multiply = int8_kernels.multiply(target, layout, c.op.rounding, FEW_ROWS)
            k.call(multiply, [*arguments, c.row_stride])
        _finish(k, c, sums, k.index(0), rows, panel)
    return k.kernel(c, c.panels * minimum(c.row_count, 1))


def emit_packed_gemm(target: Target, c: PackedGemmSpec) -> Kernel:
    k, nr = KernelWriter(target), c.width
    rounded = _GradientPieces if c.op.is_transposed else _Int8Pieces
    pieces = _FloatPieces(k, c) if c.op.rounding is None else rounded(k, c, c.op.rounding)
    row_blocks = ceildiv(c.row_count, _BLOCK_ROWS)
    column_blocks = minimum(evenly_shared(-(-c.panels // _BLOCK_PANELS)), c.panels)
    all_sums = k.scratch(FLOAT32, _BLOCK_PANELS * _BLOCK_ROWS * nr)
    with k.loop(k.begin, k.end) as item:
        row_block, column_block = divmod(item, k.size(column_blocks))
        top, bottom = _share(row_block, k.size(row_blocks), k.size(c.row_count))
        first, last = _share(column_block, k.size(column_blocks), k.index(c.panels))
        with k.loop(0, c.op.k_size, pieces.length) as start, k.loop(first, last) as panel:
            length = (c.op.k_size - start).min(pieces.length)
            pieces.widen(panel, start, length)
            with even_rows(pieces.mr, bottom - top) as part:
                sums = all_sums + ((panel - first) * _BLOCK_ROWS + part.top) * nr
                a = k.pointer(c.a) + (top + part.top) * c.row_stride
                pieces.multiply(a, part, panel, start, length, sums)
                with k.when((start + length).eq(c.op.k_size)):
                    _finish(k, c, sums, top + part.top, part.height, panel)
    return k.kernel(c, row_blocks * column_blocks)


def _share(number: Value, count: Value, total: Value) -> tuple[Value, Value]:
    return number * total // count, (number + 1) * total // count


def _piece_length(k_size: int, unit: int, unit_bytes: int) -> int:
    """The sum is cut into nearly equal pieces of whole units."""
    units = -(-k_size // unit)
    count = -(-units // max(_WIDE_BYTES // unit_bytes, 1))
    return -(-units // count) * unit


class _FloatPieces:
    """Widens to float32, for the micro-kernel of every other GEMM."""

    def __init__(self, k: KernelWriter, c: PackedSpec) -> None:
        self._k, self._c, self.mr, nr = k, c, c.op.micro.mr, c.op.layout.nr
        unit = nr if c.op.is_transposed else c.op.layout.block
        self.length = _piece_length(c.op.k_size, unit, 4 * nr * unit)
        self._wide = k.scratch(FLOAT32, self.length * nr)
        self._offsets = k.array(INT64, self.mr)
        for row in range(self.mr):
            self._offsets[row] = row * c.row_stride

    def widen(self, panel: Value, start: Value, length: Value) -> None:
        k, c, layout = self._k, self._c, self._c.op.layout
        b, panel_bytes = k.pointer(c.b).of(BYTE), c.blocks * layout.block_bytes
        if c.op.is_transposed:
            self._following = b = b + start // layout.nr * panel_bytes
            sizes = (length + (layout.nr - 1)) // layout.nr, c.blocks, panel * layout.nr
            k.call(float_kernels.widen_transposed(k.target, layout), [b, self._wide, *sizes])
        else:
            b += panel * panel_bytes + start // layout.block * layout.block_bytes
            self._following = b + panel_bytes
            k.call(float_kernels.widen(k.target, layout), [b, self._wide, length // layout.block])

    def multiply(
        self, a: Pointer, rows: Rows, panel: Value, start: Value, length: Value, sums: Pointer
    ) -> None:
        one, c = self._k.index(1), self._c
        terms = RunsOfA(a + start, self._offsets, one, length, one)
        weights = Panel(self._wide, self._following, panel, c.panels * c.op.layout.nr)
        rows = rows._replace(top=self._k.index(0))
        call_micro_kernel(c.op.micro, rows, terms, self._offsets, weights, sums, adds=start)


class _Int8Pieces:
    """Widens codes to bytes."""

    def __init__(self, k: KernelWriter, c: PackedSpec, rounding: Rounding) -> None:
        self._k, self._c, self._rounding = k, c, rounding
        self._layout = wide = int8_kernels.spread_layout(c.op.layout)
        self.mr = int8_kernels.tallest(k.target, wide)
        self.length = _piece_length(c.op.k_size, wide.block, wide.block_bytes)
        self._wide = k.scratch(BYTE, self.length // wide.block * wide.block_bytes)

    def widen(self, panel: Value, start: Value, length: Value) -> None:
        k, c, layout = self._k, self._c, self._c.op.layout
        b = k.pointer(c.b) + (panel * c.blocks + start // layout.block) * layout.block_bytes
        k.call(int8_kernels.spread(k.target, layout), [b, self._wide, length // layout.block])

    def multiply(
        self, a: Pointer, rows: Rows, panel: Value, start: Value, length: Value, sums: Pointer
    ) -> None:
        k, layout, rounding = self._k, self._layout, self._rounding
        with k.when(start.eq(0)):
            _clear(k, sums, rows.height, layout.nr)
        a += start // rounding.length * rounding.words
        arguments = a, self._wide, sums, rows.height, length // layout.block, self._c.row_stride
        k.call(int8_kernels.multiply(k.target, layout, rounding, self.mr), arguments)


class _GradientPieces:
    """Turns squares of codes, and widens them to bytes."""

    mr = int8_gradient.MOST_ROWS

    def __init__(self, k: KernelWriter, c: PackedSpec, rounding: Rounding) -> None:
        self._k, self._c, self._rounding = k, c, rounding
        self.length = _piece_length(c.op.k_size, c.width, 4 * int8_gradient.SQUARE_WORDS)
        self._squares = k.scratch(INT32, self.length // c.width * int8_gradient.SQUARE_WORDS)
        self._codes = k.array(BYTE, self.mr * self.length)

    def widen(self, panel: Value, start: Value, length: Value) -> None:
        k, c, layout = self._k, self._c, self._c.op.layout
        b = k.pointer(c.b) + start // layout.nr * (c.blocks * layout.block_bytes)
        last = k.size(c.b.shape[0] - 1) - start // layout.nr
        arguments = b, self._squares, length // c.width, c.blocks, panel * c.width, last
        k.call(int8_gradient.turn(k.target, layout), arguments)

    def multiply(
        self, a: Pointer, rows: Rows, panel: Value, start: Value, length: Value, sums: Pointer
    ) -> None:
        k, c = self._k, self._c
        with k.when(start.eq(0)):
            _clear(k, sums, rows.height, c.width)
        places = a + start // c.width * self._rounding.words, self._squares, sums, self._codes
        counts = rows.height, length // c.width, c.row_stride
        k.call(int8_gradient.multiply(k.target), [*places, *counts])


def _clear(k: KernelWriter, sums: Pointer, rows: Value, nr: int) -> None:
    with k.loop(rows) as row:
        (sums + row * nr).store(k.constant(0, FLOAT32).splat(nr))


def _finish(
    k: KernelWriter, c: PackedSpec, sums: Pointer, top: Value, rows: Value, panel: Value
) -> None:
    axes = merged(c.rows, index_expressions([c.epilogue.statement]))
    with k.loop(rows) as row:
        place = coordinates(top + row, axes, [k.size(axis.extent) for axis in axes])
        finish_row(c.epilogue, Scope(k, place), sums + row * c.width, panel, c.width)
