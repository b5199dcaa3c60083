"""Lowers each `Contract` to a GEMM: chooses its micro-kernel, and packs B for that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from samediff.compiler.cpu.gemm.micro_kernels import MicroTile, micro_kernels_for
from samediff.compiler.cpu.gemm.small_k import MOST_K, suits_small_k
from samediff.compiler.cpu.gemm.spec import BlockedGemmSpec, SmallKGemmSpec, can_read_in_place
from samediff.compiler.ir.buffers import estimate, estimate_count
from samediff.compiler.ir.expressions import Load
from samediff.compiler.ir.indexing import loop_symbols
from samediff.compiler.ir.ops import Gemm, RowMajor
from samediff.compiler.ir.specs import Epilogue, KernelSpec, Operands, by_size
from samediff.compiler.llvm.storage import is_native, register_type
from samediff.compiler.llvm.target import Target
from samediff.compiler.passes.contractions import as_reduction, is_vector_product, with_even_k
from samediff.core.sizes import Symbol, product
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import dim_product
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.shapes import Permute, move_axis

# A batch of this many products is work enough for the threads.
_LEAST_ENTRIES = 4
_SHORTEST_PART, _MOST_PARTS = 512, 16


@op_dataclass
class PackedGemm(Gemm):
    micro: MicroTile

    def infer(self, a: TensorType, b: TensorType) -> Sequence[ValueType]:
        return [TensorType(a.dtype, (*a.dims[: a.rank - self.summed_axes], self.columns))]

    def spec(
        self, operands: Operands, epilogue: Epilogue, a: SDVariable, b: SDVariable
    ) -> KernelSpec:
        fields = self.micro, *gemm_operands(self, operands, epilogue, a, b), epilogue
        small, blocked = SmallKGemmSpec(*fields), BlockedGemmSpec(*fields)
        return by_size(small.k_size, MOST_K, small, blocked) if suits_small_k(small) else blocked


def gemm_operands(
    op: Gemm,
    operands: Operands,
    epilogue: Epilogue,
    a: SDVariable,
    b: SDVariable,
    adjacent: bool = False,
) -> tuple[list[Symbol], list[Symbol], list[Symbol], Symbol, Load, Load]:
    """The loops and loads of a `GemmSpec`. A is copied if it must be, also to make K `adjacent`."""
    index, summed = epilogue.result.index, operands.terms(a.dims[a.ndim - op.summed_axes :])
    left, along_k = operands.element(a, index[:-1] + summed), loop_symbols(summed)
    if not can_read_in_place(left, along_k, adjacent):
        copy = operands.copied(a)
        left = Load(a.dtype, copy, copy.offset(index[:-1] + summed))
    right = operands.element(b, index[: op.batch_axes] + (0,) * (b.ndim - op.batch_axes))
    batch, rows = loop_symbols(index[: op.batch_axes]), loop_symbols(index[op.batch_axes : -1])
    return batch, rows, along_k, loop_symbols(index[-1:])[0], cast(Load, left), cast(Load, right)


def lower_contraction(
    target: Target, op: Contract, a: SDVariable, b: SDVariable
) -> SDVariable | None:
    a.graph.infer_node(op, [a, b], None)  # leaves its checks for the run
    if not is_native(a.dtype):
        return None
    if (wide := register_type(a.dtype)) != a.dtype:
        return op(a.cast_to(wide), b.cast_to(wide)).cast_to(a.dtype)
    if is_vector_product(op, b):
        return as_reduction(op, a, b)
    # With a transposed A, as in the gradient of weights, K runs over the samples.
    is_transposed = a.producer is not None and isinstance(a.producer.op, Permute)
    return as_gemm(target, op, with_even_k(a), b, splits_k=is_transposed)


def as_gemm(
    target: Target, op: Contract, a: SDVariable, b: SDVariable, splits_k: bool
) -> SDVariable:
    if splits_k and (parts := _split_along_k(op, a, b)) is not None:
        each = op.replace(batch_axes=op.batch_axes + 1)
        return as_gemm(target, each, *parts, splits_k=False).sum(op.batch_axes)
    shared, summed = op.batch_axes + op.summed_axes, a.ndim - op.summed_axes
    shape, columns = [*a.sizes[:summed], *b.sizes[shared:]], product(b.dims[shared:])
    kernel = micro_kernels_for(target, a.dtype)[0]
    rows = product(a.dims[op.batch_axes : summed])
    micro = MicroTile.for_columns(target, kernel, columns, rows)
    # For a small K, where the tile is written into the kernel, its shape costs no compilation.
    is_small = op.summed_axes == 1 and not splits_k and a.dims[-1] in range(MOST_K + 1)
    if is_small and isinstance(rows, int) and isinstance(columns, int):
        micro = micro.without_remainders(rows, columns)
    packed = RowMajor()(move_axis(in_panels(b, shared, micro.nr), -2, op.batch_axes))
    return PackedGemm(op.batch_axes, op.summed_axes, columns, micro)(a, packed).reshape(shape)


def _split_along_k(
    op: Contract, a: SDVariable, b: SDVariable
) -> tuple[SDVariable, SDVariable] | None:
    """A K that is long beside the result is cut up, so that each thread reads its own samples."""
    batch, first = op.batch_axes, a.ndim - op.summed_axes
    axis = next((axis for axis in range(first, a.ndim) if a.dims[axis] != 1), first)
    rows, columns = estimate_count(a.dims[batch:first]), b.dims[batch + op.summed_axes :]
    most = estimate_count(a.dims[first:]) // max(rows, estimate_count(columns), _SHORTEST_PART)
    if estimate_count(a.dims[:batch]) >= _LEAST_ENTRIES:
        return None
    if isinstance(size := a.dims[axis], int):
        divisors = [n for n in range(2, min(most, _MOST_PARTS) + 1) if size % n == 0]
        sizes: list[Dim] = [divisors[-1], size // divisors[-1]] if divisors else []
    else:
        sizes = [a.dim(axis), 1] if estimate(size) <= most else []
    if not sizes:
        return None

    def cut(x: SDVariable, axis: int) -> SDVariable:
        x = x.reshape([*x.sizes[:axis], *sizes, *x.sizes[axis + 1 :]])
        return move_axis(x, axis, batch)

    return cut(a, axis), cut(b, axis - first + batch)


def in_panels(b: SDVariable, leading_axes: int, width: int) -> SDVariable:
    """[*leading, *columns] as [*leading, panel, width], the last panel filled up with zeros."""
    leading, columns = b.sizes[:leading_axes], dim_product(b.sizes[leading_axes:])
    panels = (columns + width - 1) // width
    b = pad_axis(b.reshape([*leading, columns]), -1, 0, panels * width - columns)
    return b.reshape([*leading, panels, width])
