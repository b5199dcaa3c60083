"""What stands between a float weight that is being trained and the ops that read its codes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import FLOAT32, UINT8, is_float
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.relaxation import StraightThrough
from samediff.graph.variable import SDVariable
from samediff.ops.nn.quantization import Dequantize, Quantize, Quantizing, UnpackBits, spread
from samediff.ops.primitives.arithmetic import Round, maximum, minimum
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.shapes import full_like, stop_gradient
from samediff.ops.primitives.slicing import narrow
from samediff.ops.widening import widened

# In steps. A weight may lie this far beyond an end, so rounding errors alone move no range.
_MARGIN = 0.25


@op_dataclass
class Requantize(Quantizing):
    """From (weight, scale, zero) to (codes, scale, zero), in a range that holds the weight.

    A range never shrinks below the one that it is given, so an unchanged weight keeps its codes.
    """

    op_name = "requantize"

    # If not 0, the weight is a matrix whose rows' codes and zero points are packed into bytes.
    bits: int = i_arg(3, default=0)
    moves_scale: bool = b_arg(1, default=True)
    moves_zero: bool = b_arg(2, default=False)

    @property
    def _quantize(self) -> Quantize:
        return Quantize(self.dtype, self.axis, self.block_size, self.limits)

    def decompose(
        self, w: SDVariable, scale: SDVariable, zero: SDVariable | None = None
    ) -> list[SDVariable]:
        w = stop_gradient(w) if self.bits else w  # `PackedLayer` gives it its gradient
        step, origin = self._grid(w, scale, zero)
        if self.moves_scale:
            step, origin = map(stop_gradient, self._fitted(stop_gradient(w), step, origin))
        divisor = where(step.eq(0), 1, step)  # of a block of zeros
        if is_float(origin.dtype) and not is_float(self.dtype):  # it may lie between two codes
            w = w + spread(origin * step, w, self.axis, self.block_size)
            codes = self._quantize(w, divisor)
        else:
            codes = self._quantize(w, divisor, origin)
        if self.bits:
            blocks = _padded(codes, 1, self.block_size).reshape(w.dim(0), -1, self.block_size)
            codes = self._packed(blocks)
        if zero is None or not self.moves_zero:
            zero = origin if zero is None else zero
        else:
            zero = (self._packed(origin) if self.bits else origin).reshape(zero.sizes)
        return [codes, step.reshape(scale.sizes), zero]

    def dequantized(
        self, shape: Sequence[int], codes: SDVariable, scale: SDVariable, zero: SDVariable | None
    ) -> SDVariable:
        """The weight of this shape that gives these codes."""
        if self.bits:
            codes = narrow(UnpackBits(self.bits)(codes.reshape(shape[0], -1)), 1, 0, shape[1])
        step, origin = self._grid(codes, scale, zero)
        return Dequantize(self.axis, self.block_size)(codes, step.cast_to(FLOAT32), origin)

    def _grid(
        self, w: SDVariable, scale: SDVariable, zero: SDVariable | None
    ) -> tuple[SDVariable, SDVariable]:
        """The scale and the zero point as `Quantize` takes them, and of one shape."""
        if self.bits:
            scale = scale.reshape(w.dim(0), -1)
            zero = None if zero is None else zero.reshape(w.dim(0), -1)
            if zero is not None and zero.dtype == UINT8:
                zero = narrow(UnpackBits(self.bits)(zero), 1, 0, scale.dim(1))
        if zero is None:
            zero = w.graph.literal(2**self.bits // 2, self.dtype)
        zero = zero.reshape(()) if zero.shape == (1,) else zero
        if scale.ndim == 2 and w.ndim == 3:  # a stack of matrices, with one for each column
            return scale.expand_dims(1), zero.broadcast_to(scale.sizes).expand_dims(1)
        is_alike = zero.ndim == 1 and scale.ndim > 1  # as a convolution's [filters, 1, 1] may be
        return scale, zero.reshape(scale.sizes) if is_alike else zero.broadcast_to(scale.sizes)

    def _fitted(
        self, w: SDVariable, step: SDVariable, origin: SDVariable
    ) -> tuple[SDVariable, SDVariable]:
        first, last = self._quantize.ends
        w, old, zero = (x.cast_to(FLOAT32) for x in (w, step, origin))
        # Some quantisers choose a negative scale, to give the largest weight the longer side.
        sign = where(old < 0, full_like(old, -1), 1)
        w, old = w * spread(sign, w, self.axis, self.block_size), abs(old)
        least, most = -self._largest(-w, old), self._largest(w, old)
        if not self.moves_zero:
            # A side without codes has no scale that would hold a weight there.
            above = where(zero < last, most / (last - zero + _MARGIN), 0)
            below = where(zero > first, least / (first - zero - _MARGIN), 0)
            return (sign * maximum(old, maximum(above, below))).cast_to(step.dtype), origin
        low, high = (first - zero) * old, (last - zero) * old
        fits = (least >= low - _MARGIN * old) & (most <= high + _MARGIN * old)
        low, high = minimum(least, low), maximum(most, high)
        wider = (high - low) / (last - first - 2 * _MARGIN)
        moved = Round()(first + _MARGIN - low / wider).cast_to(origin.dtype)
        return (sign * where(fits, old, wider)).cast_to(step.dtype), where(fits, origin, moved)

    def _largest(self, w: SDVariable, step: SDVariable) -> SDVariable:
        """Of the weights that share each scale."""
        if self.block_size:
            axis = self.axis % w.ndim
            blocks = [*w.sizes[:axis], -1, self.block_size, *w.sizes[axis + 1 :]]
            return _padded(w, axis, self.block_size).reshape(blocks).max(axis + 1)
        sizes = spread(step, w, self.axis).dims
        shared = [i for i, size in enumerate((1,) * (w.ndim - len(sizes)) + sizes) if size == 1]
        return (w.max(shared) if shared else w).reshape(step.sizes)

    def _packed(self, codes: SDVariable) -> SDVariable:
        shifts = np.arange(0, 8, self.bits, dtype=UINT8)
        fields = _padded(codes, codes.ndim - 1, len(shifts))
        return (
            (fields.reshape([*codes.sizes[:-1], -1, len(shifts)]) << shifts).sum(-1).cast_to(UINT8)
        )


def _padded(x: SDVariable, axis: int, multiple: int) -> SDVariable:
    after = [-x.fixed_dim(axis) % multiple * (i == axis) for i in range(x.ndim)]
    return PadConstant()(x, [0] * x.ndim, after) if any(after) else x


class Rescale(CompositeOp):
    """The scale of an int32 bias, which runtimes take to be the input's times the weight's.

    It takes a scale, the weight's present one and, if that is a factor of the first, its old one.
    """

    op_name = "rescale_bias"
    same_type_inputs = ()
    setting_inputs = (0, 1, 2)

    def decompose(
        self, scale: SDVariable, present: SDVariable, old: SDVariable | None = None
    ) -> SDVariable:
        if old is None:
            return widened(scale).reshape(()) * widened(present)
        growth = where(present.eq(old), full_like(old, 1), present / old)
        return scale * growth.cast_to(scale.dtype).reshape(scale.sizes)


@op_dataclass
class PackedLayer(CompositeOp):
    """`op`, which multiplies its first input by a packed [out, in] matrix.

    No gradient can cross bytes that hold several codes, so the float matrix is an added last input.
    """

    op_name = "packed_layer"
    same_type_inputs = ()

    op: DynamicCustomOp = i_arg(0)

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        x, w = stop_gradient(inputs[0]), inputs[-1]
        (y,) = x.graph.add_node(self.op, inputs[:-1]).outputs
        return [StraightThrough()(y, y + MatMul(transpose_b=True)(x, w.cast_to(x.dtype)))]
