"""Gives products and lookups the narrow form of their weights, so that no float copy is made."""

from __future__ import annotations

from typing import cast

from samediff.compiler.cpu.gemm.micro_kernels import MicroTile, micro_kernels_for
from samediff.compiler.cpu.packed.int8_kernels import RoundRows, group_length
from samediff.compiler.cpu.packed.matrices import (
    Packed,
    Quantized,
    packed_floats,
    stored_form,
    unturned,
)
from samediff.compiler.cpu.packed.products import PackedProduct
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import FLOAT32, is_half
from samediff.graph.variable import SDVariable
from samediff.ops.nn.quantization import Dequantize, UnpackBits
from samediff.ops.primitives.contraction import Contract, RoundingMatMul
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.padding import pad_axis
from samediff.transforms.rewriting import Replacement, Rule, composite_behind, rewrite

# A smaller matrix of floats stays in the cache at any width.
_LEAST_FLOATS = 2**16


class PackedProducts:
    """The rules for one graph. A matrix is packed once, in the direction of its first product."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._micro = MicroTile(target, micro_kernels_for(target, FLOAT32)[0], 2)
        self._packed: dict[SDVariable, tuple[Packed, int] | None] = {}

    @property
    def rules(self) -> list[Rule]:
        return [
            Rule((RoundingMatMul,), self._rounding),
            Rule((Contract,), self._exact),
            gather_before_dequantizing,
            gather_before_unpacking,
        ]

    def _exact(self, op: Contract, a: SDVariable, b: SDVariable) -> Replacement:
        return self._product(a, b, may_round=False) if op == Contract() else None

    def _rounding(self, op: RoundingMatMul, a: SDVariable, b: SDVariable) -> Replacement:
        if op.transpose_a or op.transpose_result or b.ndim != 2:
            return None
        return self._product(a, b.permute([1, 0]) if op.transpose_b else b, may_round=True)

    def _product(self, a: SDVariable, b: SDVariable, may_round: bool) -> Replacement:
        sizes = b.tensor_type.static_shape
        if b.dtype != FLOAT32 or sizes is None or len(sizes) != 2 or min(sizes) < 2:
            return None
        (matrix, is_turned), (k_size, columns) = unturned(b), sizes
        if matrix not in self._packed:
            self._packed[matrix] = self._pack(matrix, int(is_turned))
        if (found := self._packed[matrix]) is None:
            return None
        a.graph.infer_node(Contract(), [a, b], None)  # leaves its checks for the run
        (packed, axis), rows, group = found, a.dims[:-1], None
        layout, a = packed.layout, a.reshape([*a.sizes[:-1], k_size])
        if not (is_transposed := axis != is_turned):
            a, k_size = pad_axis(a, -1, 0, packed.steps - k_size), packed.steps
            if may_round and (group := group_length(self._target, layout)):
                factor = -layout.zero if isinstance(layout.zero, int) else -1
                a = RoundRows(group, layout.format.bits, factor)(a)
        op = PackedProduct(layout, self._micro, rows, k_size, columns, is_transposed, group)
        return op(a, packed.panels)

    def _pack(self, matrix: SDVariable, summed: int) -> tuple[Packed, int] | None:
        """The matrix, and the axis along which its steps run."""
        if (quantized := Quantized.of(matrix)) is not None:
            axis = summed if quantized.axis is None else quantized.axis
            return quantized.packed(axis, self._micro.nr), axis
        stored, (height, width) = stored_form(matrix), cast(tuple[int, int], matrix.dims)
        if is_half(stored.dtype) and height * width >= _LEAST_FLOATS:
            return packed_floats(stored, summed, self._micro.nr), summed
        return None


@rewrite(Gather)
def gather_before_dequantizing(op: Gather, table: SDVariable, indices: SDVariable) -> Replacement:
    """A batch reads few rows of an embedding table, so only those become floats."""
    if (node := composite_behind(table, Dequantize)) is None or table.ndim != 2 or op != Gather(0):
        return None
    dequantize, (codes, *parameters) = cast(Dequantize, node.op), node.inputs
    axis, block = dequantize.axis % 2, dequantize.block_size

    def of_rows(x: SDVariable) -> SDVariable:
        if x.shape in (None, (), (1,)) or (x.ndim == 1 and axis == 1):
            return x
        rows = op(x, indices)
        return rows.expand_dims(-1) if x.ndim == 1 else rows

    if (block and axis == 0) or any(x.ndim > 1 and not block for x in parameters if x.shape):
        return None
    return Dequantize(-1, block)(op(codes, indices), *map(of_rows, parameters))


@rewrite(Gather)
def gather_before_unpacking(op: Gather, table: SDVariable, indices: SDVariable) -> Replacement:
    if (node := composite_behind(table, UnpackBits)) is None or table.ndim < 2 or op != Gather(0):
        return None
    return None if node.inputs[0] is table else node.op(op(node.inputs[0], indices))
