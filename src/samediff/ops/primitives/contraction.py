"""Sums of products: the primitive under matrix multiplication and convolution."""

from __future__ import annotations

import math

import numpy as np

from samediff.core.checks import broadcast_shapes, may_be_equal, shape_text
from samediff.core.dtypes import Array, DataType, working_type
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.shapes import Permute


@op_dataclass
class Contract(DynamicCustomOp):
    """[batch, rows, summed] times [batch, summed, columns] gives [batch, rows, columns].

    Each of the four groups may have any number of axes, so a convolution is one of these on a
    view of its input's windows.
    """

    op_name = "contract"

    batch_axes: int = i_arg(0, default=0)
    summed_axes: int = i_arg(1, default=1)

    def validate(self) -> None:
        self.require_at_least(0, "batch_axes", "summed_axes")

    def calculate_output_data_types(self, a: DataType, b: DataType) -> list[DataType]:
        return [self.require_numeric(a, b)]

    def calculate_output_shape(self, a: Shape, b: Shape) -> list[Shape]:
        batch, shared = self.batch_axes, self.batch_axes + self.summed_axes
        end = len(a) - self.summed_axes
        if min(len(a), len(b)) < shared or not all(map(may_be_equal, a[:batch] + a[end:], b)):
            raise ShapeError(
                f"the first {batch} and last {self.summed_axes} axes of {shape_text(a)} must match "
                f"the first {shared} of {shape_text(b)}."
            )
        return [a[:end] + b[shared:]]

    def reference(self, a: Array, b: Array) -> list[Array]:
        shared, end = self.batch_axes + self.summed_axes, a.ndim - self.summed_axes
        batch = math.prod(a.shape[: self.batch_axes])
        rows = math.prod(a.shape[self.batch_axes : end])
        depth, columns = math.prod(a.shape[end:]), math.prod(b.shape[shared:])
        dtype = working_type(a.dtype)
        left = a.reshape(batch, rows, depth).astype(dtype, copy=False)
        result = np.matmul(left, b.reshape(batch, depth, columns).astype(dtype, copy=False))
        return [result.reshape(a.shape[:end] + b.shape[shared:]).astype(a.dtype, copy=False)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        a, b = node.inputs
        batch, shared = self.batch_axes, self.batch_axes + self.summed_axes
        rows, columns = a.ndim - shared, b.ndim - shared
        of_a = Contract(batch, columns)(grad, _swap_groups(b, batch, shared))
        if (
            b.producer is not None
            and b.producer.op == Permute((1, 0))
            and a.ndim == grad.ndim == 2
            and not batch
        ):
            # Computed the other way round, it lies in memory as the weights that it will update.
            return [of_a, Contract()(grad.permute([1, 0]), a).permute([1, 0])]
        return [of_a, Contract(batch, rows)(_swap_groups(a, batch, batch + rows), grad)]


def _swap_groups(x: SDVariable, start: int, middle: int) -> SDVariable:
    return x.permute([*range(start), *range(middle, x.ndim), *range(start, middle)])


@op_dataclass
class MatMul(CompositeOp):
    """NumPy's `a @ b`, which can transpose either operand, or the result."""

    op_name = "matmul"

    transpose_a: bool = i_arg(0, default=False)
    transpose_b: bool = i_arg(1, default=False)
    transpose_result: bool = i_arg(2, default=False)

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        self.require_numeric(a.dtype, b.dtype)
        if not (a.ndim and b.ndim):
            raise ShapeError("a scalar is no matrix. To scale by it, use *.")
        a, b = _transposed(a, self.transpose_a), _transposed(b, self.transpose_b)
        columns, rows = a.dims[-1], b.dims[max(b.ndim - 2, 0)]
        if not may_be_equal(columns, rows):
            advice = "They must be equal."
            if b.dims[-1] == columns:
                advice = (
                    f"If it is stored the other way round, pass transpose_b={not self.transpose_b}."
                )
            raise ShapeError(
                f"the first has {columns} columns, but the second has {rows} rows. {advice}"
            )
        if b.ndim <= 2:
            return _transposed(Contract()(a, b), self.transpose_result and min(a.ndim, b.ndim) > 1)
        if a.ndim == 1:
            return (a.expand_dims(0) @ b).squeeze(-2)
        if a.dims[:-2] != b.dims[:-2]:
            broadcast_shapes(a.dims[:-2], b.dims[:-2])
            batch = (_batch_of(a) + _batch_of(b)).sizes
            a, b = (x.broadcast_to([*batch, *x.sizes[-2:]]) for x in (a, b))
        return _transposed(Contract(a.ndim - 2)(a, b), self.transpose_result)


class RoundingMatMul(MatMul):
    """A `MatMul` in which a back end may round short runs of each row of `a` to 8 bits."""

    op_name = "rounding_matmul"


@op_dataclass
class PairwiseMatMul(CompositeOp):
    """Takes some matrices, then as many others, and gives the product of each pair."""

    op_name = "pairwise_matmul"

    transpose_a: bool = i_arg(0, default=False)
    transpose_b: bool = i_arg(1, default=False)

    def decompose(self, first: SDVariable, *others: SDVariable) -> list[SDVariable]:
        inputs, product = (first, *others), MatMul(self.transpose_a, self.transpose_b)
        if len(inputs) % 2:
            self.refuse(f"it takes pairs of matrices, not {len(inputs)}.")
        return [product(a, b) for a, b in zip(inputs, inputs[len(inputs) // 2 :])]


def _transposed(x: SDVariable, wanted: bool) -> SDVariable:
    return _swap_groups(x, x.ndim - 2, x.ndim - 1) if wanted and x.ndim > 1 else x


def _batch_of(x: SDVariable) -> SDVariable:
    """A stand-in that has the batch axes of `x`. Only its shape is ever read."""
    return x.graph.literal(0).broadcast_to(x.sizes[:-2])
