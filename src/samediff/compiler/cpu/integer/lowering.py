"""Chooses a kernel for each product of 8-bit codes, and packs its weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from samediff.compiler.cpu.depthwise.lowering import lower_depthwise
from samediff.compiler.cpu.gemm.convolutions import padded_windows
from samediff.compiler.cpu.gemm.lowering import gemm_operands, in_panels
from samediff.compiler.cpu.gemm.micro_kernels import INT8, INT16, MicroTile, micro_kernels_for
from samediff.compiler.cpu.images import Images
from samediff.compiler.cpu.integer import toom_cook
from samediff.compiler.cpu.integer.gemm import IntegerGemmSpec
from samediff.compiler.cpu.integer.winograd import IntegerWinogradSpec
from samediff.compiler.cpu.winograd.lowering import guessed_extent
from samediff.compiler.cpu.winograd.patches import Patches
from samediff.compiler.cpu.winograd.toom_cook import Filtering
from samediff.compiler.ir.buffers import estimate
from samediff.compiler.ir.expressions import Load
from samediff.compiler.ir.ops import Anchor, Gemm, RowMajor, WholeToInt
from samediff.compiler.ir.specs import Epilogue, KernelSpec, Operands
from samediff.compiler.llvm.target import Target
from samediff.compiler.passes.contractions import with_even_k
from samediff.core.dtypes import FLOAT32, INT32, UINT8
from samediff.core.sizes import Shape
from samediff.core.types import ABSENT, TensorType, ValueType
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.dims import dim_product
from samediff.ops.nn.convolution import Convolve
from samediff.ops.nn.quantization import IntegerConvolution, IntegerMatMul
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.windows import Unfold
from samediff.transforms.rewriting import Replacement
from samediff.transforms.simplify import uniform_value

# Costs, in the time of a vector instruction on one lane: to transform one channel at one point
# along one axis, and to fetch one byte of weights from main memory.
_TRANSFORM_COST = 2
_MEMORY_COST = 5
# A float32 holds the sum of this many products of codes exactly.
_MOST_FLOAT_TAPS = 2**24 // 255**2


@op_dataclass
class IntegerGemm(Gemm):
    """It takes A, packed B, the table of B's columns, and A's zero point."""

    micro: MicroTile
    centred: MicroTile

    def infer(self, a: TensorType, *others: TensorType) -> Sequence[ValueType]:
        return [TensorType(INT32, (*a.dims[: a.rank - self.summed_axes], self.columns))]

    def spec(self, operands: Operands, epilogue: Epilogue, *inputs: SDVariable) -> KernelSpec:
        a, b, table, zero = inputs
        shared = gemm_operands(self, operands, epilogue, a, b, adjacent=True)
        corner = (*epilogue.result.index[: self.batch_axes], 0, 0, 0)
        columns, a_zero = cast(Load, operands.element(table, corner)), operands.element(zero, ())
        return IntegerGemmSpec(self.micro, *shared, epilogue, self.centred, columns, a_zero)


@op_dataclass
class IntegerWinograd(Anchor):
    """It takes [group, batch, *sizes, channel] codes, transformed weights, and the zero point."""

    micro: MicroTile
    patches: Patches
    columns: int

    def infer(self, images: TensorType, *others: TensorType) -> Sequence[ValueType]:
        return [TensorType(INT32, (*images.dims[:2], *self.patches.counts, self.columns))]

    def spec(self, operands: Operands, epilogue: Epilogue, *inputs: SDVariable) -> KernelSpec:
        x, weights, zero = inputs
        shared = self.micro, self.patches, Images.of(operands, x, zero), self.columns
        return IntegerWinogradSpec(*shared, operands.row_major(weights), epilogue)


def lower_integer_matmul(
    target: Target, op: IntegerMatMul, a: SDVariable, b: SDVariable, *zeros: SDVariable
) -> Replacement:
    if (found := _zero_points(a, b, *zeros)) is None or min(a.ndim, b.ndim) < 2:
        return None
    batch = b.ndim - 2
    if b.dims[-1] == 1 or (batch and a.dims[:-2] != b.dims[:-2]):
        return None
    contract = Contract(batch)
    a.graph.infer_node(contract, [a.cast_to(INT32), b.cast_to(INT32)], None)  # leaves its checks
    return _as_gemm(target, contract, with_even_k(a), b, *found)


def lower_integer_convolution(
    target: Target, op: IntegerConvolution, x: SDVariable, w: SDVariable, *zeros: SDVariable
) -> Replacement:
    if (found := _zero_points(x, w, *zeros)) is None or x.ndim < 3:
        return None
    weights = op.grouped_weights(w, x)
    op.require_channels(x, weights.dims[-2] * op.groups, w)
    images, x_zero = op.grouped_images(x), found[0]
    w_zero = found[1].broadcast_to([op.groups * weights.dim(-1)]).reshape([op.groups, -1])
    windows = op.windows(images, weights)
    product = Convolve(windows.unfolding())
    _, offsets, sizes = cast(Node, windows.unfold(images).producer).inputs
    geometry = offsets, sizes
    centred = weights.cast_to(INT32) - w_zero.expand_dims(range(1, weights.ndim - 1))
    before, counts = product.checked_geometry(images.cast_to(INT32), centred, *geometry)

    if (sums := _depthwise(target, product, images, centred, x_zero, geometry)) is not None:
        return WholeToInt()(op.plain_images(sums))
    if (
        plan := _winograd_plan(target, product.windows, images, weights, before, counts)
    ) is not None:
        return op.plain_images(plan(images, _transformed(plan, centred), x_zero))
    if weights.dims[-1] == 1:
        return None
    is_padded = product.windows.fill is not None
    a = padded_windows(product, images if is_padded else RowMajor()(images), *geometry, fill=x_zero)
    return op.plain_images(_as_gemm(target, Contract(1, x.ndim - 1), a, weights, x_zero, w_zero))


def _zero_points(
    a: SDVariable, b: SDVariable, *zeros: SDVariable
) -> tuple[SDVariable, SDVariable] | None:
    """A's, which must be one code, and B's as int32, which may be one for each column."""
    given = [*(None if zero.type == ABSENT else zero for zero in zeros), None, None]
    a_zero, b_zero = (
        a.graph.literal(0, x.dtype) if z is None else z for x, z in zip((a, b), given)
    )
    are_codes = all(x.dtype in (INT8, UINT8) for x in (a, b)) and a_zero.dtype == a.dtype
    if (
        not are_codes
        or b_zero.dtype != b.dtype
        or a_zero.shape not in ((), (1,))
        or b_zero.ndim > 1
    ):
        return None
    return a_zero.reshape(()), b_zero.cast_to(INT32)


def _as_gemm(
    target: Target,
    op: Contract,
    a: SDVariable,
    b: SDVariable,
    a_zero: SDVariable,
    b_zero: SDVariable,
) -> SDVariable:
    best, *others = micro_kernels_for(target, INT32, UINT8, INT8)
    signed = next(x for x in (*others, best) if x.saturates) if best.saturates else best
    micro = MicroTile.for_columns(target, best, b.dims[-1])
    batch, summed = b.sizes[: op.batch_axes], dim_product(b.sizes[op.batch_axes : -1])
    shift = -128 * (b.dtype == UINT8)
    codes = (b.cast_to(INT32) + shift).cast_to(INT8).reshape([*batch, summed, b.dim(-1)])
    steps = (summed + 3) // 4
    quads = pad_axis(codes, -2, 0, 4 * steps - summed).reshape([*batch, steps, 4, b.dim(-1)])
    panels = in_panels(quads, quads.ndim - 1, micro.nr)
    packed = RowMajor()(move_axis(move_axis(panels, -3, -1), -3, -4))

    sums = packed.cast_to(INT32).sum([-3, -1])
    zeros = in_panels((b_zero + shift).broadcast_to([*batch, b.dim(-1)]), len(batch), micro.nr)
    is_zero_row = np.array([[True], [False]])
    table = RowMajor()(where(is_zero_row, zeros.expand_dims(-2), sums.expand_dims(-2)))
    gemm = IntegerGemm(
        op.batch_axes, op.summed_axes, b.dims[-1], micro, replace(micro, kernel=signed)
    )
    return gemm(a, packed, table, a_zero)


def _depthwise(
    target: Target,
    op: Convolve,
    images: SDVariable,
    weights: SDVariable,
    zero: SDVariable,
    geometry: Sequence[SDVariable],
) -> SDVariable | None:
    """The sums as floats, whose multiply-add is quicker here than any on integers."""
    if math.prod(op.windows.kernel) * images.fixed_dim(-1) > _MOST_FLOAT_TAPS:
        return None
    floats = weights.cast_to(FLOAT32)
    if (sums := lower_depthwise(target, op, images, floats, *geometry, zero=zero)) is None:
        return None
    if uniform_value(zero) == 0:
        return sums
    totals = move_axis(floats.sum(range(1, floats.ndim - 1), keepdims=True), 0, -2)
    return sums - move_axis(RowMajor()(totals * zero.cast_to(FLOAT32)), -2, 0)


def _winograd_plan(
    target: Target,
    windows: Unfold,
    images: SDVariable,
    weights: SDVariable,
    before: Shape,
    counts: Shape,
) -> IntegerWinograd | None:
    """The form that beats the direct way by most, if any does. Costs are for one weight."""
    channels, columns, rank = images.fixed_dim(-1), weights.fixed_dim(-1), len(windows.axes)
    kernels = micro_kernels_for(target, INT32, INT16)
    suits = set(windows.strides) == {1} and set(windows.kernel) <= {1, 3} and channels % 2 == 0
    if not (kernels and suits and min(channels, columns) >= target.lanes(INT32)):
        return None
    batch, guessed = guessed_extent(images.dims[1], counts)
    direct = micro_kernels_for(target, INT32, UINT8, INT8)[0].cost / 4 * batch * math.prod(guessed)
    best, least = None, 0.9 * math.prod(windows.kernel) * math.hypot(direct, _MEMORY_COST)
    for outputs in (2, 4):
        filterings = tuple(Filtering(outputs if taps > 1 else 1, taps) for taps in windows.kernel)
        patches = Patches(filterings, batch, guessed, (), windows.dilations)
        count = estimate(patches.count)
        transforms = (
            count * (channels + 2 * columns) * rank * _TRANSFORM_COST / (channels * columns)
        )
        cost = math.hypot(kernels[0].cost / 2 * count, 2 * _MEMORY_COST) + transforms
        if patches.points * cost < least and toom_cook.is_exact(filterings, channels):
            best, least = filterings, patches.points * cost
    if best is None:
        return None
    patches = Patches(best, images.dims[1], counts, before, windows.dilations)
    return IntegerWinograd(MicroTile(target, kernels[0], 2), patches, columns)


def _transformed(op: IntegerWinograd, weights: SDVariable) -> SDVariable:
    """From [group, *kernel, channel, column]. The transform is exact in float32 too."""
    rows = (np.array(toom_cook.matrices(f).filters, FLOAT32) for f in op.patches.filterings)
    matrix, nr = functools.reduce(np.kron, rows), op.micro.nr
    groups, pairs = weights.fixed_dim(0), weights.fixed_dim(-2) // 2
    taps = weights.cast_to(FLOAT32).reshape([groups, matrix.shape[1], pairs, 2, op.columns])
    by_point = Contract()(matrix, in_panels(taps, 4, nr).permute([1, 0, 4, 2, 5, 3]))
    return RowMajor()(move_axis(by_point.cast_to(INT16), 0, 2))
