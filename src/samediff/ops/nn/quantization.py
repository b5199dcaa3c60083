"""The one form of every quantised tensor: codes, with a scale and a zero point.

A scale or a zero point is one number, a vector along `axis` or, with a `block_size`, a tensor of
the codes' rank with one number for each block along `axis`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import (
    FLOAT32,
    INT32,
    UINT8,
    DataType,
    extremes,
    is_float,
    is_integer,
    working_type,
)
from samediff.core.errors import DataTypeError, ShapeError
from samediff.core.types import ABSENT
from samediff.graph.contract.arguments import b_arg, d_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.relaxation import MakesShadows, Shadowed
from samediff.graph.variable import SDVariable
from samediff.ops.nn.convolution import Convolution, Convolving
from samediff.ops.primitives.arithmetic import Round, maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import stop_gradient
from samediff.ops.tensors.creation import iota
from samediff.ops.widening import float_limits


class QuantizedInput(NamedTuple):
    """The positions, among an op's inputs, of some codes and of what gives them their meaning."""

    codes: int
    # None if later nodes apply it to the op's result.
    scale: int | None
    zero: int
    axis: int = 1
    block_size: int = 0
    # Those of an int32 bias and of the other scale that its steps are counted in.
    bias: tuple[int, ...] = ()
    # The bits of a code, the rows and the columns of a matrix that is packed into bytes.
    packed: tuple[int, ...] = ()


class ReadsCodes:
    """An op that says which of its inputs are codes. A quantiser names the floats that it takes."""

    @property
    def quantized_inputs(self) -> tuple[QuantizedInput, ...]:
        raise NotImplementedError


def spread(parameter: SDVariable, x: SDVariable, axis: int, block_size: int = 0) -> SDVariable:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if parameter.shape in ((), (1,)):
        return parameter.reshape(())
    if not block_size and parameter.ndim != 1:
        return parameter
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(f"its scales lie along axis {axis}, but the tensor has {x.ndim} axes.")
    if block_size:
        return Gather(axis)(parameter, iota(x.dim(axis), x) // block_size)
    return parameter.reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))


def centred(codes: SDVariable, zero: SDVariable | None, axis: int, block: int = 0) -> SDVariable:
    """How many steps each code lies from the zero point: as int32, unless either is a float."""
    floats = [x.dtype for x in (codes, zero) if x is not None and is_float(x.dtype)]
    dtype = working_type(floats[-1]) if floats else INT32
    steps = codes.cast_to(dtype)
    return steps if zero is None else steps - spread(zero.cast_to(dtype), codes, axis, block)


def _real_type(scale: DataType) -> DataType:
    return scale if is_float(scale) and scale.itemsize > 1 else FLOAT32


@op_dataclass
class Quantizing(CompositeOp):
    """The properties of a grid of codes of `dtype`, which is an integer or an 8-bit float."""

    same_type_inputs = ()
    setting_inputs = (1, 2)

    dtype: DataType = d_arg(0, default=UINT8)
    axis: int = i_arg(0, default=1)
    block_size: int = i_arg(1, default=0)
    # The lowest and the highest code, where those are not the type's own.
    limits: tuple[int, ...] = i_arg(2, default=())
    # If False, a value beyond a float type's range becomes whatever a cast makes of it.
    saturate: bool = b_arg(0, default=True)

    def validate(self) -> None:
        self.require_at_least(0, "block_size")
        if len(self.limits) not in (0, 2):
            self.refuse(f"limits must be a lowest and a highest code, not {self.limits}.")


class Quantize(Quantizing, MakesShadows, ReadsCodes):
    """x / scale + zero, as the nearest code. Ties go to an even number of steps.

    The gradient overlooks the rounding, and is 0 wherever a value was cut off at an end.
    """

    op_name = "quantize"

    @property
    def ends(self) -> tuple[float, ...]:
        """The lowest and the highest code."""
        if is_float(self.dtype) and not self.limits:
            return -(largest := float(float_limits(self.dtype).max)), largest
        return self.limits or extremes(self.dtype)

    @property
    def quantized_inputs(self) -> tuple[QuantizedInput, ...]:
        return (QuantizedInput(0, 1, 2, self.axis, self.block_size),)

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        return [self.dtype]

    def decompose(
        self, x: SDVariable, scale: SDVariable, zero: SDVariable | None = None
    ) -> SDVariable:
        steps, (low, high) = self._steps(x, scale), self.ends
        codes = self._shifted(steps if is_float(self.dtype) else Round()(steps), zero)
        if not is_float(self.dtype):
            codes = where(codes > low, minimum(codes, high), low)  # a NaN too, as runtimes do
        elif self.saturate:
            codes = where(codes > high, high, where(codes < low, low, codes))
        return codes.cast_to(self.dtype)

    def with_shadows(self, *inputs: Shadowed) -> list[Shadowed]:
        x, scale, zero, *_ = (*(None if v.type == ABSENT else v for v, _ in inputs), None)
        assert x is not None and scale is not None
        steps, (low, high) = self._steps(x, scale), self.ends
        # Up to half a step beyond an end, a value is only rounded.
        slack = high * float(float_limits(self.dtype).eps) / 4 if is_float(self.dtype) else 0.5
        exact = self._shifted(steps, zero)
        inside = where((exact >= low - slack) & (exact <= high + slack), steps, 0)
        return [Shadowed.following(self(x, scale, zero), inside)]

    def _steps(self, x: SDVariable, scale: SDVariable) -> SDVariable:
        dtype = _real_type(scale.dtype)
        steps = x.cast_to(dtype) / spread(scale.cast_to(dtype), x, self.axis, self.block_size)
        return steps.cast_to(working_type(dtype))

    def _shifted(self, steps: SDVariable, zero: SDVariable | None) -> SDVariable:
        if zero is None:
            return steps
        return steps + spread(zero.cast_to(steps.dtype), steps, self.axis, self.block_size)


@op_dataclass
class Dequantize(CompositeOp, ReadsCodes):
    """(codes - zero) * scale, in the type of the scale."""

    op_name = "dequantize"
    same_type_inputs = ()
    setting_inputs = (1, 2)

    axis: int = i_arg(0, default=1)
    block_size: int = i_arg(1, default=0)

    def validate(self) -> None:
        self.require_at_least(0, "block_size")

    @property
    def quantized_inputs(self) -> tuple[QuantizedInput, ...]:
        return (QuantizedInput(0, 1, 2, self.axis, self.block_size),)

    def calculate_output_data_types(
        self, codes: DataType, scale: DataType, *zero: DataType
    ) -> list[DataType]:
        return [_real_type(scale)]

    def decompose(
        self, codes: SDVariable, scale: SDVariable, zero: SDVariable | None = None
    ) -> SDVariable:
        work = working_type(dtype := _real_type(scale.dtype))
        steps = centred(codes, zero, self.axis, self.block_size).cast_to(work)
        y = steps * spread(scale.cast_to(work), codes, self.axis, self.block_size)
        return y.cast_to(dtype)


class FakeQuantize(Quantizing):
    """Rounds floats to those that codes can stand for."""

    op_name = "fake_quantize"

    def decompose(
        self, x: SDVariable, scale: SDVariable, zero: SDVariable | None = None
    ) -> SDVariable:
        codes = Quantize(**self.properties_for_function())(x, scale, zero)
        return Dequantize(self.axis, self.block_size)(codes, scale, zero)


def quantize_dynamically(x: SDVariable) -> list[SDVariable]:
    """uint8 codes, a scale and a zero point, for the narrowest range that holds 0 and all of x."""
    fixed = stop_gradient(x)
    low, high = minimum(fixed.min(), 0), maximum(fixed.max(), 0)
    scale = where(high.eq(low), 1, (high - low) / 255)
    zero = stop_gradient(Quantize()(-low, scale))
    return [Quantize()(x, scale, zero), scale, zero]


def rounded_to_8_bits(x: SDVariable) -> SDVariable:
    return Dequantize()(*quantize_dynamically(x))


def _require_codes(*operands: SDVariable) -> None:
    for x in operands:
        if not is_integer(x.dtype):
            raise DataTypeError(f"it multiplies integers, not {x.dtype}. Dequantise those first.")


class IntegerMatMul(CompositeOp):
    """(a - a_zero) @ (b - b_zero), summed exactly in int32.

    A vector of zero points has one for each row of `a`, or for each column of `b`.
    """

    op_name = "integer_matmul"
    same_type_inputs = ()
    setting_inputs = (2, 3)

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        return [INT32]

    def decompose(
        self,
        a: SDVariable,
        b: SDVariable,
        a_zero: SDVariable | None = None,
        b_zero: SDVariable | None = None,
    ) -> SDVariable:
        _require_codes(a, b)
        return centred(a, a_zero, -2) @ centred(b, b_zero, -1)


class IntegerConvolution(Convolving):
    """The `Convolution` of x - x_zero with w - w_zero, summed exactly in int32.

    A vector of zero points has one for each channel of `x`, or for each filter of `w`.
    """

    op_name = "integer_convolution"
    same_type_inputs = ()  # type: ignore[assignment]
    setting_inputs = (2, 3)

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        return [INT32]

    def decompose(
        self,
        x: SDVariable,
        w: SDVariable,
        x_zero: SDVariable | None = None,
        w_zero: SDVariable | None = None,
    ) -> SDVariable:
        _require_codes(x, w)
        images = centred(x, x_zero, -1 if self.channels_last else 1)
        filters = centred(w, w_zero, -1 if self.kernel_first else 0)
        return Convolution(**self.properties_for_function())(images, filters)


@op_dataclass
class UnpackBits(CompositeOp):
    """The fields of `bits` bits in each byte along the last axis, lowest first, as uint8."""

    op_name = "unpack_bits"

    bits: int = i_arg(0, default=4)

    def validate(self) -> None:
        if self.bits not in (1, 2, 4, 8):
            self.refuse(f"bits must be 1, 2, 4 or 8, not {self.bits}.")

    def decompose(self, packed: SDVariable) -> SDVariable:
        if packed.dtype != UINT8:
            raise DataTypeError(f"it unpacks uint8, not {packed.dtype}.")
        if self.bits == 8:
            return packed
        shifts = np.arange(0, 8, self.bits, dtype=UINT8)
        fields = (packed.expand_dims(-1) >> shifts) & ((1 << self.bits) - 1)
        return fields.reshape([*packed.sizes[:-1], packed.dim(-1) * len(shifts)])
