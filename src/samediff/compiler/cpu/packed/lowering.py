"""Gives products and lookups the narrow form of their weights, so that no float copy is made."""

from __future__ import annotations

from typing import NamedTuple, cast

from samediff.compiler.cpu.gemm.micro_kernels import MicroTile, micro_kernels_for
from samediff.compiler.cpu.packed import int8_gradient
from samediff.compiler.cpu.packed.int8_kernels import rounding_for
from samediff.compiler.cpu.packed.matrices import (
    Packed,
    Quantized,
    packed_floats,
    stored_form,
    unturned,
)
from samediff.compiler.cpu.packed.products import PackedProduct
from samediff.compiler.cpu.packed.rounding import Rounding, RoundRows
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import FLOAT32, is_half
from samediff.core.sizes import product
from samediff.graph.variable import SDVariable, VariableType
from samediff.ops.nn.quantization import Dequantize, UnpackBits
from samediff.ops.primitives.contraction import Contract, RoundingMatMul
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.padding import pad_axis
from samediff.transforms.rewriting import Replacement, Rule, composite_behind, rewrite

# A smaller matrix of floats stays in the cache at any width.
_LEAST_FLOATS = 2**16


class _FirstUse(NamedTuple):
    packed: Packed
    # The matrix's axis along which the steps run.
    axis: int
    micro: MicroTile
    may_round: bool


class PackedProducts:
    """The rules for one graph. A matrix is packed once, in the direction of its first product."""

    def __init__(self, target: Target, training: bool) -> None:
        self._target, self._training = target, training
        self._uses: dict[SDVariable, _FirstUse | None] = {}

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
        if matrix not in self._uses:
            self._uses[matrix] = self._first_use(a, matrix, int(is_turned), may_round)
        if (use := self._uses[matrix]) is None:
            return None
        layout, rows, is_transposed = use.packed.layout, a.dims[:-1], use.axis != is_turned
        if layout.format.word == FLOAT32 and not is_transposed:
            return None  # the ordinary GEMM asks for these very panels
        a.graph.infer_node(Contract(), [a, b], None)  # leaves its checks for the run
        rounding = self._rounding_for(use, is_transposed, may_round)
        unit = layout.block if not is_transposed else rounding.length if rounding else 1
        a = pad_axis(a.reshape([*a.sizes[:-1], k_size]), -1, 0, -k_size % unit)
        k_size += -k_size % unit
        op = PackedProduct(layout, use.micro, rows, k_size, columns, is_transposed, rounding)
        return op(RoundRows(rounding)(a) if rounding else a, use.packed.panels)

    def _rounding_for(
        self, use: _FirstUse, is_transposed: bool, may_round: bool
    ) -> Rounding | None:
        """A training step rounds the gradient of what it rounded. Any other is exact."""
        if not is_transposed:
            return rounding_for(self._target, use.packed.layout) if may_round else None
        rounds = self._training and use.may_round
        suits = int8_gradient.suits(self._target, use.packed.layout)
        return int8_gradient.ROUNDING if rounds and suits else None

    def _first_use(
        self, a: SDVariable, matrix: SDVariable, summed: int, may_round: bool
    ) -> _FirstUse | None:
        micro = MicroTile(self._target, micro_kernels_for(self._target, FLOAT32)[0], 2)
        if (quantized := Quantized.of(matrix)) is not None:
            axis = summed if quantized.axis is None else quantized.axis
            return _FirstUse(quantized.packed(axis, micro.nr), axis, micro, may_round)
        if cast(int, product(matrix.dims)) < _LEAST_FLOATS:
            return None
        if not is_half((stored := stored_form(matrix)).dtype):
            # Beside frozen weights, a second copy would be most of a training step's memory.
            if not self._training or matrix.variable_type is not VariableType.CONSTANT:
                return None
            columns, rows = matrix.dims[1 - summed], product(a.dims[:-1])
            micro = MicroTile.for_columns(self._target, micro.kernel, columns, rows)
        return _FirstUse(packed_floats(stored, summed, micro.nr), summed, micro, False)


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
