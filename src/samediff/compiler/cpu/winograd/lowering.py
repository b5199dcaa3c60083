"""Decides which convolutions and weight gradients use Winograd's filtering, and arranges that."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from samediff.compiler.cpu.gemm.lowering import PackedGemm, in_panels
from samediff.compiler.cpu.gemm.micro_kernels import MicroTile, micro_kernels_for
from samediff.compiler.cpu.images import Images
from samediff.compiler.cpu.winograd.convolution import WinogradSpec
from samediff.compiler.cpu.winograd.patches import Patches
from samediff.compiler.cpu.winograd.phases import (
    phase_images,
    phase_kernel,
    phase_weights,
    real_taps,
    suits_phases,
)
from samediff.compiler.cpu.winograd.toom_cook import Filtering
from samediff.compiler.cpu.winograd.weight_gradient import WinogradGradientSpec, part_count
from samediff.compiler.ir.buffers import Buffer, estimate
from samediff.compiler.ir.ops import Anchor, RowMajor, Standalone
from samediff.compiler.ir.specs import Epilogue, KernelSpec, Operands
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import FLOAT32
from samediff.core.sizes import Shape, Size, ceildiv
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dims
from samediff.ops.nn.convolution import Convolve, OnWindows
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.slicing import narrow
from samediff.ops.primitives.windows import Unfold

# Costs, in the time of a micro-kernel's multiply-add: to transform one channel at one point along
# one axis, to move one number to or from main memory, and to make one transformed weight.
_TRANSFORM_COST = 9
_MEMORY_COST = 12
_WEIGHT_COST = 40
# To put one number of a strided convolution's input among its phases.
_COPY_COST = 24
# Rounding errors grow with the points of a patch. This many are 6 by 6 by 6.
_MOST_POINTS = 216


@op_dataclass
class Winograd(Anchor):
    """A convolution of [group, batch, *sizes, channel] images with transformed, packed weights.

    Its other inputs are for the results that its guard doubts: the weights before their transform
    and, if some only fill up the kernel, which are real.
    """

    micro: MicroTile
    patches: Patches
    columns: int

    def infer(self, images: TensorType, *weights: TensorType) -> Sequence[ValueType]:
        return [TensorType(images.dtype, (*images.dims[:2], *self.patches.counts, self.columns))]

    def spec(
        self, operands: Operands, epilogue: Epilogue, x: SDVariable, *weights: SDVariable
    ) -> KernelSpec:
        images, (transformed, taps, *is_real) = (
            Images.of(operands, x),
            map(operands.row_major, weights),
        )
        shared = self.micro, self.patches, images, self.columns
        return WinogradSpec(*shared, transformed, taps, epilogue, *is_real)


@op_dataclass
class WinogradGradient(Standalone):
    """The weights' gradient in `parts` to add: [group, part, *kernel, channel, whole panels]."""

    micro: MicroTile
    patches: Patches
    parts: Size

    def infer(self, images: TensorType, grad: TensorType) -> Sequence[ValueType]:
        columns = ceildiv(grad.dims[-1], self.micro.nr) * self.micro.nr
        shape = (grad.dims[0], self.parts, *self.patches.kernel, images.dims[-1], columns)
        return [TensorType(grad.dtype, shape)]

    def spec(
        self, operands: Operands, result: Buffer, x: SDVariable, grad: SDVariable
    ) -> KernelSpec:
        images, gradients = Images.of(operands, x), Images.of(operands, grad)
        shared = self.micro, self.patches, images, gradients.channels
        return WinogradGradientSpec(*shared, gradients, result)


def lower_to_winograd(
    target: Target,
    training: bool,
    op: OnWindows,
    x: SDVariable,
    b: SDVariable,
    *geometry: SDVariable,
) -> SDVariable | None:
    unfold, is_forward = op.windows, isinstance(op, Convolve)
    if x.dtype != FLOAT32:
        return None
    offsets, sizes = op.checked_geometry(x, b, *geometry)
    phases = math.prod(unfold.strides)
    if phases > 1 and not (is_forward and suits_phases(unfold, sizes)):
        return None
    rank = len(unfold.axes)
    channels, columns = x.fixed_dim(-1) * phases, b.fixed_dim(-1)
    if min(channels, columns) < target.lanes(FLOAT32):
        return None

    def cost_per_point(patches: int) -> float:
        transforms = patches * (channels + columns) * rank * _TRANSFORM_COST / (channels * columns)
        if is_forward:
            return math.hypot(patches, _MEMORY_COST) + _WEIGHT_COST * training + transforms
        return patches + _TRANSFORM_COST + transforms

    batch, guessed = guessed_extent(x.dims[1], sizes)
    direct = math.prod(unfold.kernel) / phases - (phases > 1) * _COPY_COST / columns
    filterings = _cheapest(unfold, batch, guessed, cost_per_point, direct)
    if filterings is None:
        return None
    micro = MicroTile.for_columns(target, micro_kernels_for(target, FLOAT32)[0], columns)
    if phases > 1:
        patches = Patches(filterings, x.dims[1], sizes, (0,) * rank, unfold.dilations)
        images = phase_images(unfold, x, *map(as_dims, geometry))
        is_real = x.graph.literal(real_taps(unfold, x.fixed_dim(-1)))
        return _convolved(micro, patches, images, phase_weights(unfold, b), is_real)
    patches = Patches(filterings, x.dims[1], sizes, offsets, unfold.dilations)
    return (_convolved if is_forward else _weight_gradient)(micro, patches, x, b)


def guessed_extent(batch: Size, counts: Shape) -> tuple[int, tuple[int, ...]]:
    """Dynamic dimensions are taken to be a few images of moderate size."""
    sizes = (size if isinstance(size, int) else max(estimate(size), 28) for size in counts)
    return batch if isinstance(batch, int) else 4, tuple(sizes)


def _cheapest(
    windows: Unfold,
    batch: int,
    counts: Sequence[int],
    cost_per_point: Callable[[int], float],
    direct: float,
) -> tuple[Filtering, ...] | None:
    """The filterings that beat the `direct` cost of an output by most, if any does.

    Costs are for one channel and one column.
    """
    kernel = phase_kernel(windows)
    best, least = None, 0.9 * direct * max(batch * math.prod(counts), _MEMORY_COST)
    for most_products in (4, 6, 8):
        filterings = [f for taps in kernel if (f := Filtering.longest(taps, most_products))]
        points = math.prod(filtering.products for filtering in filterings)
        if len(filterings) == len(kernel) and 1 < points <= _MOST_POINTS:
            patches = Patches(tuple(filterings), batch, tuple(counts), (), windows.dilations)
            if (cost := points * cost_per_point(estimate(patches.count))) < least:
                best, least = tuple(filterings), cost
    return best


def _convolved(
    micro: MicroTile,
    patches: Patches,
    images: SDVariable,
    weights: SDVariable,
    *is_real: SDVariable,
) -> SDVariable:
    """`weights` are [group, *kernel, channel, column]."""
    rank = len(patches.filterings)
    matrix = functools.reduce(np.kron, (f.filter_matrix() for f in patches.filterings))
    panels = in_panels(weights, weights.ndim - 1, micro.nr)
    # The taps are packed as the transform's own product wants them, so one copy serves both.
    taps = RowMajor()(panels.permute([0, rank + 2, rank + 1, *range(1, rank + 1), rank + 3]))
    outer = [taps.fixed_dim(axis) for axis in range(3)]
    transform = PackedGemm(0, 1, math.prod(outer) * micro.nr, micro)
    by_point = transform(matrix.astype(FLOAT32), taps).reshape([-1, *outer, micro.nr])
    winograd = Winograd(micro, patches, weights.fixed_dim(-1))
    return winograd(images, RowMajor()(move_axis(by_point, 0, 1)), taps, *is_real)


def _weight_gradient(
    micro: MicroTile, patches: Patches, images: SDVariable, grad: SDVariable
) -> SDVariable:
    columns = grad.fixed_dim(-1)
    sums = WinogradGradient(micro, patches, part_count(patches, images.fixed_dim(-1), columns))
    return narrow(sums(images, grad), -1, 0, columns).sum(1)
