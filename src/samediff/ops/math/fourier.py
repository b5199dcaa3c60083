"""The discrete Fourier transform."""

from __future__ import annotations

import numpy as np

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import Array, DataType
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable


@op_dataclass
class Fourier(DynamicCustomOp):
    """The transform along `axis`, unscaled in both directions.

    The last axis holds each number's real and imaginary parts.
    """

    op_name = "fourier"

    axis: int = i_arg(0, default=-2)
    inverse: bool = b_arg(0, default=False)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_float(x)]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        if self.require_axis(self.axis, x) == len(x) - 1 or not may_be_equal(x[-1], 2):
            raise ShapeError(f"{shape_text(x)} must end in an axis of size 2, after `axis`.")
        return [tuple(x)]

    def reference(self, x: Array) -> list[Array]:
        if not x.size:
            return [x]
        wide, axis = x.astype(np.float64), self.axis % x.ndim
        numbers = wide[..., 0] + 1j * wide[..., 1]
        if self.inverse:
            result = np.fft.ifft(numbers, axis=axis, norm="forward")
        else:
            result = np.fft.fft(numbers, axis=axis)
        return [np.stack([result.real, result.imag], -1).astype(x.dtype)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [self.replace(inverse=not self.inverse)(grad)]
