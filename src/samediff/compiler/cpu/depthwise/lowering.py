"""Chooses the depthwise kernels for the convolutions that they suit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from samediff.compiler.cpu.depthwise.emitter import DepthwiseGradientSpec, DepthwiseSpec
from samediff.compiler.cpu.depthwise.strips import MOST_ROW_TAPS, MOST_TAPS, Strips
from samediff.compiler.cpu.images import Images
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.ops import Anchor, RowMajor, Standalone
from samediff.compiler.ir.specs import Epilogue, KernelSpec, Operands
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import FLOAT32, FLOAT64
from samediff.core.sizes import Size, ceildiv, maximum, minimum
from samediff.core.types import TensorType, ValueType
from samediff.graph.variable import SDVariable
from samediff.ops.nn.convolution import Convolve, OnWindows
from samediff.ops.primitives.shapes import move_axis

_STRIPS_PER_PART, _MOST_PARTS = 16, 32
# Beyond those parts, more come only so that no running total is long enough to lose digits.
_MOST_STRIPS_PER_PART = 512


@dataclass(frozen=True)
class Depthwise(Anchor):
    """Convolves [1, batch, *sizes, channel] images with [*kernel, member, channel] weights.

    Images of 8-bit codes come with the one to pad them with, and are multiplied as floats.
    """

    strips: Strips

    def infer(
        self, images: TensorType, weights: TensorType, *zero: TensorType
    ) -> Sequence[ValueType]:
        return [TensorType(weights.dtype, (images.dims[1], *self.strips.counts, images.dims[-1]))]

    def spec(
        self,
        operands: Operands,
        epilogue: Epilogue,
        x: SDVariable,
        w: SDVariable,
        *zero: SDVariable,
    ) -> KernelSpec:
        return DepthwiseSpec(
            self.strips, Images.of(operands, x, *zero), operands.row_major(w), epilogue
        )


@dataclass(frozen=True)
class DepthwiseGradient(Standalone):
    """The weights' gradient in `parts` to add: [part, *kernel, member, channel]."""

    strips: Strips
    parts: Size

    def infer(self, images: TensorType, grad: TensorType) -> Sequence[ValueType]:
        return [TensorType(grad.dtype, (self.parts, *self.strips.filter_shape, grad.dims[-1]))]

    def spec(
        self, operands: Operands, result: Buffer, x: SDVariable, grad: SDVariable
    ) -> KernelSpec:
        images, gradients = Images.of(operands, x), Images.of(operands, grad)
        return DepthwiseGradientSpec(self.strips, images, gradients, result)


def lower_depthwise(
    target: Target,
    op: OnWindows,
    x: SDVariable,
    b: SDVariable,
    *geometry: SDVariable,
    zero: SDVariable | None = None,
) -> SDVariable | None:
    if b.dtype not in (FLOAT32, FLOAT64):
        return None
    windows, (before, counts) = op.windows, op.checked_geometry(x.cast_to(b.dtype), b, *geometry)
    groups, members, columns = x.fixed_dim(0), x.fixed_dim(-1), b.fixed_dim(-1)
    lanes = target.lanes(b.dtype)
    if not (
        0 < columns < lanes <= groups * members
        and (members == 1 or (members == columns and lanes % members == 0))
        and windows.kernel[-1] * members <= MOST_ROW_TAPS
        and 1 < math.prod(windows.kernel) <= MOST_TAPS
    ):
        return None

    def by_channel(y: SDVariable) -> SDVariable:
        """[group, ..., column] as [..., channel]. An image's one channel is repeated."""
        y = move_axis(y.broadcast_to([*y.sizes[:-1], columns]), 0, -2)
        return y.reshape([*y.sizes[:-2], groups * columns])

    strips = Strips(windows, x.dims[1], before, counts, members)
    images = by_channel(x).expand_dims(0)
    if isinstance(op, Convolve):
        y = Depthwise(strips)(images, RowMajor()(by_channel(b)), *[zero] * (zero is not None))
    else:
        parts = minimum(ceildiv(strips.count, _STRIPS_PER_PART), _MOST_PARTS)
        parts = maximum(parts, ceildiv(strips.count, _MOST_STRIPS_PER_PART))
        sums = DepthwiseGradient(strips, parts)(images, by_channel(b).expand_dims(0))
        y = sums.sum(0)
    return move_axis(y.reshape([*y.sizes[:-1], groups, columns]), -2, 0)
