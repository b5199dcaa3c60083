"""Chooses the depthwise kernels for the convolutions that they suit."""

from __future__ import annotations

import math
from collections.abc import Sequence

from samediff.compiler.cpu.depthwise.emitter import DepthwiseGradientSpec, DepthwiseSpec
from samediff.compiler.cpu.depthwise.narrow import NarrowSpec
from samediff.compiler.cpu.depthwise.strips import LONGEST_STRIP, Strips
from samediff.compiler.cpu.images import Images
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.ops import Anchor, RowMajor, Standalone
from samediff.compiler.ir.specs import Epilogue, KernelSpec, Operands
from samediff.compiler.llvm.target import Target
from samediff.core.checks import collecting_checks, may_be_nonnegative
from samediff.core.dtypes import FLOAT32, FLOAT64
from samediff.core.sizes import ceildiv, maximum, minimum
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.nn.convolution import Convolve, ConvolveStridedTransposed, OnWindows
from samediff.ops.primitives.shapes import move_axis

_STRIPS_PER_PART, _MOST_PARTS = 16, 32
# Beyond those parts, more come only so that no running total is long enough to lose digits.
_MOST_STRIPS_PER_PART = 512


@op_dataclass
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


@op_dataclass
class Narrow(Anchor):
    """Convolves [1, batch, *sizes, channel] images with [column, *kernel, channel] weights."""

    strips: Strips

    def infer(self, images: TensorType, weights: TensorType) -> Sequence[ValueType]:
        return [TensorType(weights.dtype, (images.dims[1], *self.strips.counts, weights.dims[0]))]

    def spec(
        self, operands: Operands, epilogue: Epilogue, x: SDVariable, w: SDVariable
    ) -> KernelSpec:
        return NarrowSpec(self.strips, Images.of(operands, x), operands.row_major(w), epilogue)


@op_dataclass
class DepthwiseGradient(Standalone):
    """The weights' gradient in parts to add: [part, column, *kernel, member, channel]."""

    strips: Strips
    # More than one only for a convolution to a few channels.
    columns: int

    def infer(self, images: TensorType, grad: TensorType) -> Sequence[ValueType]:
        parts = minimum(ceildiv(self.strips.count, _STRIPS_PER_PART), _MOST_PARTS)
        parts = maximum(parts, ceildiv(self.strips.count, _MOST_STRIPS_PER_PART))
        shape = (parts, self.columns, *self.strips.filter_shape, images.dims[-1])
        return [TensorType(grad.dtype, shape)]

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
    before, counts = op.checked_geometry(x.cast_to(b.dtype), b, *geometry)
    strips = Strips(op.windows, x.dims[1], before, counts, x.fixed_dim(-1))
    return _by_channel(target, strips, x, b, isinstance(op, Convolve), zero)


def lower_transposed_depthwise(
    target: Target,
    op: ConvolveStridedTransposed,
    x: SDVariable,
    w: SDVariable,
    *geometry: SDVariable,
) -> SDVariable | None:
    before, sizes = (each.tensor_type.as_sizes() for each in geometry)
    if not (
        w.dtype in (FLOAT32, FLOAT64)
        and (x.dims[0], *op.windows.kernel, x.dims[-1]) == (*w.dims[:-2], w.dims[-1])
        and isinstance(before[-1], int)
        and op.windows.strides[-1] <= LONGEST_STRIP
    ):
        return None
    with collecting_checks(x.graph.checks):
        if not all(map(may_be_nonnegative, sizes)):
            return None
    strips = Strips(op.windows, x.dims[1], before, sizes, x.fixed_dim(-1))
    return _by_channel(target, strips, x, move_axis(w, -1, -2), is_forward=True)


def _by_channel(
    target: Target,
    strips: Strips,
    x: SDVariable,
    b: SDVariable,
    is_forward: bool,
    zero: SDVariable | None = None,
) -> SDVariable | None:
    groups, members, columns = x.fixed_dim(0), strips.members, b.fixed_dim(-1)
    lanes = target.lanes(b.dtype)
    if not (
        0 < columns < lanes <= groups * members
        and (members == 1 or (members == columns and lanes % members == 0))
        and strips.has_room
        and math.prod(strips.windows.kernel) > 1
    ):
        return None

    def by_channel(y: SDVariable) -> SDVariable:
        """[group, ..., column] as [..., channel]. An image's one channel is repeated."""
        y = move_axis(y.broadcast_to([*y.sizes[:-1], columns]), 0, -2)
        return y.reshape([*y.sizes[:-2], groups * columns])

    images = by_channel(x).expand_dims(0)
    if is_forward:
        y = Depthwise(strips)(images, RowMajor()(by_channel(b)), *[zero] * (zero is not None))
    else:
        y = DepthwiseGradient(strips, 1)(images, by_channel(b).expand_dims(0)).sum((0, 1))
    return move_axis(y.reshape([*y.sizes[:-1], groups, columns]), -2, 0)


def lower_to_few_channels(
    target: Target, op: OnWindows, x: SDVariable, b: SDVariable, *geometry: SDVariable
) -> SDVariable | None:
    if x.dtype != FLOAT32:
        return None
    before, counts = op.checked_geometry(x, b, *geometry)
    strips = Strips(op.windows, x.dims[1], before, counts, members=1)
    channels, columns, lanes = x.fixed_dim(-1), b.fixed_dim(-1), target.lanes(FLOAT32)
    if not (x.dims[0] == 1 and 0 < 2 * columns <= lanes <= channels and strips.has_room):
        return None
    if not isinstance(op, Convolve):
        sums = DepthwiseGradient(strips, columns)(x, b).sum(0)
        return move_axis(move_axis(sums, 0, -1), -3, 0)
    if channels % lanes or math.prod(op.windows.kernel) == 1:
        return None
    return Narrow(strips)(x, RowMajor()(move_axis(b.squeeze(0), -1, 0))).expand_dims(0)
