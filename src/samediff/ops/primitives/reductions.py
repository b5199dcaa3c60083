"""Reductions along axes, and running totals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from samediff.core.dtypes import (
    BOOL,
    FLOAT64,
    INT64,
    Array,
    DataType,
    extremes,
    is_float,
    working_type,
)
from samediff.core.errors import ShapeError
from samediff.core.limits import MOST_ELEMENTS
from samediff.core.sizes import Shape
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.dims import as_number, as_scalar, dim_product
from samediff.ops.primitives.arithmetic import TruncateDivide
from samediff.ops.primitives.chain_rule import over, times
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.sources import Iota
from samediff.ops.primitives.zero_factors import Product
from samediff.ops.widening import widened


@op_dataclass
class AlongAxes(DynamicCustomOp):
    """The properties of every reduction: `axes` (None for all) and whether they stay, as size 1."""

    axes: tuple[int, ...] | None = i_arg(0, default=None)
    keepdims: bool = b_arg(0, default=False)

    def count(self, x: SDVariable) -> SDVariable:
        """How many elements of `x` go into each result, in its working type."""
        count = dim_product(x.dim(axis) for axis in self.require_axes(self.axes, x.dims))
        return as_number(count, widened(x))

    def with_axes_kept(self, reduced: SDVariable, x: SDVariable) -> SDVariable:
        """A result, or its gradient, shaped to broadcast against the input `x`."""
        if self.keepdims or self.axes is None:
            return reduced
        return reduced.expand_dims(self.require_axes(self.axes, x.dims))


class Reduce(AlongAxes):
    """A primitive reduction. It keeps the type, and gives its identity for no elements."""

    function: ClassVar[np.ufunc]

    def identity(self, dtype: DataType) -> float:
        return float(self.function.identity)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_numeric(x)]

    def output_shapes(self, x: TensorType) -> list[Shape]:
        if self.axes is None and not self.keepdims:
            return [()]
        axes = self.require_axes(self.axes, x.dims)
        kept = (1 if axis in axes else size for axis, size in enumerate(x.dims))
        return [tuple(size for axis, size in enumerate(kept) if self.keepdims or axis not in axes)]

    def reference(self, x: Array) -> list[Array]:
        # NumPy adds pairwise only along a contiguous axis; float64 is accurate along any.
        is_sum = self.function is np.add and is_float(x.dtype)
        dtype = FLOAT64 if is_sum else working_type(x.dtype)
        initial = np.array(self.identity(dtype)).astype(dtype)
        result = self.function.reduce(x, self.axes, dtype, keepdims=self.keepdims, initial=initial)
        return [np.asarray(result).astype(x.dtype)]

    def known_elements(self, x: TensorType) -> Array | None:
        if x.known is None or self.function.identity is None or None in x.elements.flat:
            return None
        return np.asarray(self.function.reduce(x.elements, self.axes), object)


class ReduceSum(Reduce):
    """The sum."""

    op_name = "reduce_sum"
    function = np.add

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (x,) = node.inputs
        return [self.with_axes_kept(grad, x).broadcast_to(shape_of(x))]


class ReduceProd(Reduce, Product):
    """The product."""

    op_name = "reduce_prod"
    function = np.multiply
    # How far the exponential of a sum of float64 logarithms may be from the product.
    TOLERANCE = 1e-9

    def reference(self, x: Array) -> list[Array]:
        if not is_float(x.dtype):
            return super().reference(x)
        # Part of a product may leave the range that the whole is in. Logarithms do not.
        wide = x.astype(FLOAT64)
        (direct,) = super().reference(wide)
        logarithm = np.log(abs(wide)).sum(self.axes, keepdims=self.keepdims)
        rough = np.exp(logarithm) * super().reference(np.copysign(1, wide))[0]
        is_sound = abs(direct / rough - 1) <= self.TOLERANCE
        return [np.where(is_sound, direct, rough).astype(x.dtype)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [self.exact_factor_gradients(node, grad)]

    def factor_gradients(self, node: Node, grad: SDVariable, rest: SDVariable) -> SDVariable:
        # The product of all other elements, with zeros set apart so that nothing divides by one.
        (x,) = node.inputs
        is_zero = x.eq(0)
        factors, zeros, flags = where(is_zero, 1, x), where(is_zero, x, 0), is_zero.cast_to(INT64)
        other_zeros = flags.sum(self.axes, True) - flags
        only_other_zero = where(other_zeros.eq(1), zeros.sum(self.axes, True) - zeros, 0)
        others = factors.prod(self.axes, True) / factors
        of_zeros = where(other_zeros.eq(0), 1, only_other_zero)
        result = times(self.with_axes_kept(grad, x), others * of_zeros)
        return result + where(other_zeros > 1, rest, 0)

    def first_zeros(self, *inputs: SDVariable) -> tuple[SDVariable, SDVariable]:
        (x,) = inputs
        turn = turns_of(x)
        is_first = where(x.eq(0), turn, MOST_ELEMENTS).min(self.axes, True).eq(turn)
        return is_first, where(is_first, x, 0).sum(self.axes, True)


class ReduceExtremum(Reduce):
    """NaN wins over any number. Elements that tie share the gradient."""

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [BOOL if x == BOOL else self.require_numeric(x)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (x,), (y,) = node.inputs, node.outputs
        wins = attains(x, self.with_axes_kept(y, x))
        ties = wins.cast_to(x.dtype).sum(self.axes, True)
        return [where(wins, self.with_axes_kept(grad, x) / ties, 0)]


def attains(x: SDVariable, extremum: SDVariable) -> SDVariable:
    """Where `x` is the maximum or minimum that it went into."""
    return x.eq(extremum) | x.neq(x) if is_float(x.dtype) else x.eq(extremum)


class ReduceMax(ReduceExtremum):
    """The largest element; of booleans, whether any is true."""

    op_name = "reduce_max"
    function = np.maximum

    def identity(self, dtype: DataType) -> float:
        return extremes(dtype)[0]


class ReduceMin(ReduceExtremum):
    """The smallest element; of booleans, whether all are true."""

    op_name = "reduce_min"
    function = np.minimum

    def identity(self, dtype: DataType) -> float:
        return extremes(dtype)[1]


@op_dataclass
class CompositeReduction(AlongAxes, CompositeOp):
    """A reduction that is made from others."""


class ReduceMean(CompositeReduction):
    """The mean. That of integers is truncated."""

    op_name = "reduce_mean"

    def decompose(self, x: SDVariable) -> SDVariable:
        if not is_float(self.require_numeric(x.dtype)):
            wide = x.cast_to(INT64 if x.dtype.itemsize < 8 else x.dtype)
            total = wide.sum(self.axes, self.keepdims)
            return TruncateDivide()(total, self.count(wide)).cast_to(x.dtype)
        total = widened(x).sum(self.axes, self.keepdims)
        return (total / self.count(x)).cast_to(x.dtype)


def turns_of(x: SDVariable) -> SDVariable:
    """Each element's place in row-major order."""
    return Iota()(as_scalar(dim_product(x.sizes), x)).reshape(shape_of(x))


def positions_along(x: SDVariable, axis: int) -> SDVariable:
    """Each element's index along `axis`, shaped to broadcast against `x`."""
    size = x.dim(axis)
    return Iota()(as_scalar(size, x)).reshape([size] + [1] * (x.ndim - 1 - axis % x.ndim))


@op_dataclass
class Search(CompositeOp):
    """An int64 index along `axis`, or into the flattened input. Of ties, the first or `last`."""

    axis: int | None = i_arg(0, default=None)
    keepdims: bool = b_arg(0, default=False)
    last: bool = b_arg(1, default=False)

    def calculate_output_data_types(self, *inputs: Any) -> list[DataType]:
        return [INT64]

    def along(self, x: SDVariable, axis: int) -> SDVariable:
        raise NotImplementedError

    def decompose(self, x: SDVariable) -> SDVariable:
        if self.axis is not None:
            return self.along(x, self.require_axis(self.axis, x.dims))
        index = self.replace(axis=0, keepdims=False)(x.reshape(-1))
        return index.reshape([1] * x.ndim) if self.keepdims else index


class ArgExtremum(Search):
    """Where the result of `reduction` is. An empty axis is an error."""

    reduction: ClassVar[type[ReduceExtremum]]

    def along(self, x: SDVariable, axis: int) -> SDVariable:
        if x.dims[axis] == 0:
            raise ShapeError(f"axis {axis} is empty, so no index can be chosen.")
        wins, positions = attains(x, self.reduction((axis,), True)(x)), positions_along(x, axis)
        if self.last:
            return where(wins, positions, -1).max(axis, self.keepdims)
        return where(wins, positions, x.dim(axis)).min(axis, self.keepdims)


class ArgMax(ArgExtremum):
    """Where the largest element is."""

    op_name = "argmax"
    reduction = ReduceMax


class ArgMin(ArgExtremum):
    """Where the smallest element is."""

    op_name = "argmin"
    reduction = ReduceMin


@op_dataclass(kw_only=True)
class IndexOverAxes(CompositeReduction):
    """What `search`, an op such as `ArgMax`, finds along `axes`, flattened in ascending order."""

    op_name = "index_over_axes"

    search: DynamicCustomOp = i_arg(1)

    def calculate_output_data_types(self, *inputs: Any) -> list[DataType]:
        return [INT64]

    def decompose(self, x: SDVariable) -> SDVariable:
        axes = sorted(self.require_axes(self.axes, x.dims))
        others = [axis for axis in range(x.ndim) if axis not in axes]
        sizes = [*map(x.dim, others), dim_product(map(x.dim, axes))]
        index = self.search.replace(axis=-1)(x.permute([*others, *axes]).reshape(sizes))
        return index.expand_dims(axes) if self.keepdims else index


@op_dataclass
class Cumulative(DynamicCustomOp):
    """A reduction, for each place on one axis, of the elements so far or (`exclusive`) before."""

    function: ClassVar[np.ufunc]
    # Beyond this many, rounding each total to float32 would show, so they are kept in float64.
    MOST_NARROW_TERMS: ClassVar[int] = 4096

    exclusive: bool = i_arg(0, default=False)
    reverse: bool = i_arg(1, default=False)
    axis: int = i_arg(2, default=0)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_numeric(x)]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        self.require_axis(self.axis, x)
        return [tuple(x)]

    def reference(self, x: Array) -> Sequence[Array]:
        direction = -1 if self.reverse else 1
        rows = np.moveaxis(x, self.axis, 0)[::direction]
        is_long = is_float(x.dtype) and len(rows) > self.MOST_NARROW_TERMS
        totals = self.function.accumulate(rows, 0, FLOAT64 if is_long else working_type(x.dtype))
        if self.exclusive:
            totals = np.concatenate([np.full_like(totals[:1], self.function.identity), totals[:-1]])
        return [np.moveaxis(totals[::direction], 0, self.axis).astype(x.dtype)]


class CumSum(Cumulative):
    """The running total."""

    op_name = "cumsum"
    function = np.add

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        # An input feeds every total from its position on, so the gradient runs the other way.
        return [self.replace(reverse=not self.reverse)(grad)]


class CumProd(Cumulative, Product):
    """The running product."""

    op_name = "cumprod"
    function = np.multiply

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [self.exact_factor_gradients(node, grad)]

    def factor_gradients(self, node: Node, grad: SDVariable, rest: SDVariable) -> SDVariable:
        # A factor is divided out of the products that hold it, but a zero is left out of them
        # instead. The second zero's gradient is 0, yet changes with the first.
        (x,), (y,) = node.inputs, node.outputs
        onwards = CumSum(self.exclusive, not self.reverse, self.axis)
        is_zero = x.eq(0)
        zeros_before = CumSum(True, self.reverse, self.axis)(is_zero.cast_to(INT64))
        result = over(onwards(times(grad, y)), where(is_zero, 1, x))
        for rank in (0, 1):
            is_left_out = is_zero & zeros_before.eq(rank)
            without = onwards(times(grad, self(where(is_left_out, 1, x))))
            result = where(is_left_out, without, result)
        return where(is_zero & (zeros_before > 1), rest, result)

    def first_zeros(self, *inputs: SDVariable) -> tuple[SDVariable, SDVariable]:
        (x,) = inputs
        is_first = x.eq(0) & CumSum(True, self.reverse, self.axis)(x.eq(0).cast_to(INT64)).eq(0)
        return is_first, where(is_first, x, 0).sum(self.axis, True)
