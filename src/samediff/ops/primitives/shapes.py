"""Ops that read a shape, or give the same elements another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import numpy as np

from samediff.core import sizes
from samediff.core.checks import (
    assume_nonnegative,
    assume_nonzero,
    collecting_checks,
    may_be_equal,
    may_be_nonnegative,
    shape_text,
)
from samediff.core.dtypes import INT64, STRING, Array, DataType
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape, Size, fresh_size, product
from samediff.core.types import ListType, TensorType, ValueType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.contract.registry import op_named
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.dims import as_dims, choose
from samediff.ops.primitives.elementwise import sum_like
from samediff.ops.shape_checks import may_broadcast


class Movement(DynamicCustomOp):
    """A primitive that only moves the elements of its first input, so symbolic ones can follow."""

    same_type_inputs: ClassVar[tuple[int, ...] | None] = (0,)

    def calculate_output_data_types(self, *inputs: Any, **_: Any) -> list[DataType]:
        for dtype in inputs[1:]:
            self.require_integer(dtype)
        return [np.dtype(inputs[0])]

    def known_elements(self, *inputs: TensorType) -> Array | None:
        x, *others = inputs
        if x.known is None or any(kind.constant is None for kind in others):
            return None
        moved = self.reference(x.elements, *(kind.constant for kind in others))[0]
        return np.asarray(moved, object)


class Identity(DynamicCustomOp):
    """Its input, of any kind."""

    op_name = "identity"

    def infer(self, x: ValueType) -> Sequence[ValueType]:
        return [x]

    def reference(self, x: Any) -> list[Any]:
        return [x]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad]


class StopGradient(Identity):
    """Its input, through which no gradient flows."""

    op_name = "stop_gradient"

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return []


class ShapeOf(DynamicCustomOp):
    """The run-time shape, as an int64 vector."""

    op_name = "shape_of"

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [INT64]

    def output_shapes(self, x: TensorType) -> list[Shape]:
        return [(fresh_size() if x.shape is None else x.rank,)]

    def known_elements(self, x: TensorType) -> Array:
        return np.array(x.dims, object)

    def reference(self, x: Array) -> list[Array]:
        return [np.array(x.shape, INT64)]


@op_dataclass
class SizeAt(CompositeOp):
    """The run-time size of one axis, as a rank-0 int64. A negative axis counts from the end."""

    op_name = "size_at"

    dimension: int = i_arg(0)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [INT64]

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        if (size := self.size_of(*inputs)) is None:
            return super().infer(*inputs)
        return [TensorType.holding(INT64, np.array(size, object))]

    def size_of(self, x: ValueType) -> Size | None:
        """The size, if it is known and cannot overflow. That is far quicker than decomposing."""
        if not isinstance(x, TensorType) or x.shape is None:
            return None
        size = x.shape[self.require_axis(self.dimension, x.shape)]
        return size if max(map(abs, sizes.bounds(size))) < 2**62 else None

    def decompose(self, x: SDVariable) -> SDVariable:
        if x.shape is not None:
            self.require_axis(self.dimension, x.shape)
        return op_named("gather", axis=0)(shape_of(x), self.dimension)

    def reference(self, x: Array) -> list[Array]:
        return [np.array(x.shape[self.require_axis(self.dimension, x.shape)], INT64)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [zeros_like(node.inputs[0])]


class SizeVector(CompositeOp):
    """Integer scalars, joined in an int64 vector."""

    op_name = "size_vector"
    same_type_inputs = ()

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        # Every shape that is computed passes through here, and this is quicker than decomposing.
        scalars = [x for x in inputs if isinstance(x, TensorType) and x.shape == ()]
        if len(scalars) < len(inputs) or any(x.dtype != INT64 for x in scalars):
            return super().infer(*inputs)
        return [TensorType.holding(INT64, np.array([x.elements.item() for x in scalars], object))]

    def decompose(self, first: SDVariable, *others: SDVariable) -> SDVariable:
        for size in (first, *others):
            self.require_integer(size.dtype)
        return op_named("concat", axis=0)(*(x.cast_to(INT64).reshape(1) for x in (first, *others)))


class Reshape(Movement):
    """The same elements in row-major order, in another shape. One size may be -1: the rest."""

    op_name = "reshape"
    size_inputs = (1,)

    def output_shapes(self, x: TensorType, shape: TensorType) -> list[Shape]:
        target = shape.as_sizes()
        with collecting_checks(None):
            may_fit = x.shape is None or may_be_equal(product(x.dims), product(target))
        is_usual = may_fit or -1 in target
        is_rest = [_is_rest(size, is_usual) for size in target]
        if x.shape is None:
            return [
                tuple(size if rest == 0 else fresh_size() for size, rest in zip(target, is_rest))
            ]
        given = [
            size if rest == 0 else sizes.maximum(size, -size) for size, rest in zip(target, is_rest)
        ]
        left, right = _without_common_factors(x.dims, given)
        if all(isinstance(rest, int) for rest in is_rest):
            remainder = sizes.floordiv(product(left), product(right))
            if 1 in is_rest and remainder * product(right) != product(left):
                assume_nonzero(product(right))  # or else zeros might cancel
        else:
            remainder = _ratio(left, right)
        result = tuple(
            size if rest == 0 else remainder if rest == 1 else sizes.maximum(size, rest * remainder)
            for size, rest in zip(target, is_rest)
        )
        if not may_be_nonnegative(1 - sum(is_rest)) or not all(
            may_be_nonnegative(size + rest) for size, rest in zip(target, is_rest)
        ):
            raise ShapeError(f"{shape_text(target)} is no shape: one size may be -1, none lower.")
        if not may_be_equal(product(x.dims), product(result)):
            raise ShapeError(
                f"{shape_text(x.dims)} has {product(x.dims)} elements, which do not fill "
                f"{shape_text(target)}. Give sizes with that product, or -1 for one of them."
            )
        return [result]

    def reference(self, x: Array, shape: Array) -> list[Array]:
        (target,) = self.output_shapes(TensorType(x.dtype, x.shape), TensorType.of(shape))
        return [x.reshape(cast(tuple[int, ...], target))]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad.reshape(shape_of(node.inputs[0]))]


def _is_rest(size: Size, is_usual: bool) -> Size:
    """1 where `size` is negative. In a usual shape, none is that was computed from other sizes."""
    is_data = any(symbol.signed for symbol in sizes.symbols_in(size))
    if is_data or not is_usual or sizes.bounds(size)[1] < 0:
        return sizes.is_less(size, 0)
    assume_nonnegative(size)
    return 0


def _ratio(a: Sequence[Size], b: Sequence[Size]) -> Size:
    """The quotient of two products, in which zeros cancel although only a run shows them."""
    above, below = (sum(sizes.is_less(size, 1) for size in side) for side in (a, b))
    quotient = sizes.floordiv(*(product([sizes.maximum(n, 1) for n in side]) for side in (a, b)))
    # The maximum changes no value, but shows in the bounds that the size is not negative.
    return sizes.maximum(sizes.is_equal(above, below), 0) * quotient


def _without_common_factors(a: Sequence[Size], b: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """Zeros cancel too, so that a batch of none flattens as any other does."""
    left, right = list(a), []
    for size in b:
        if size in left:
            left.remove(size)
        else:
            right.append(size)
    return left, right


@op_dataclass
class Permute(Movement):
    """Axis i of the result is axis `axes[i]` of the input."""

    op_name = "permute"

    axes: tuple[int, ...] = i_arg(0)

    def output_shapes(self, x: TensorType) -> list[Shape]:
        shape = tuple(fresh_size() for _ in self.axes) if x.shape is None else x.shape
        if len(self.axes) != len(shape):
            raise ShapeError(f"axes {list(self.axes)} must name each axis of {shape_text(shape)}.")
        return [tuple(shape[axis] for axis in self.require_axes(self.axes, shape))]

    def reference(self, x: Array) -> list[Array]:
        return [x.transpose(self.axes)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad.permute(inverse_permutation(self.axes))]


def inverse_permutation(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=lambda position: axes[position] % len(axes))


def move_axis(x: SDVariable, source: int, destination: int) -> SDVariable:
    source, destination = (Identity().require_axis(axis, x.dims) for axis in (source, destination))
    order = list(range(x.ndim))
    order.insert(destination, order.pop(source))
    return x if order == sorted(order) else x.permute(order)


class Transpose(CompositeOp):
    """The axes in reverse order."""

    op_name = "transpose"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x.permute(list(range(x.ndim))[::-1])


class BroadcastTo(Movement):
    """Repeats the input along new leading axes, and along those of size 1."""

    op_name = "broadcast_to"
    size_inputs = (1,)

    def output_shapes(self, x: TensorType, shape: TensorType) -> list[Shape]:
        target, source = shape.as_sizes(), x.shape or ()
        if not (all(map(may_be_nonnegative, target)) and may_broadcast(source, target)):
            raise ShapeError(
                f"{shape_text(source)} does not broadcast to {shape_text(target)}. "
                "Counting from the end, each size must be 1 or the target's."
            )
        return [target]

    def reference(self, x: Array, shape: Array) -> list[Array]:
        return [np.broadcast_to(x, shape.ravel().tolist())]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [sum_like(grad, node.inputs[0])]


class SumTo(CompositeOp):
    """The adjoint of `BroadcastTo`: sums over each axis along which `shape` would be repeated."""

    op_name = "sum_to"
    same_type_inputs = (0,)

    def decompose(self, x: SDVariable, shape: SDVariable) -> SDVariable:
        target = shape.tensor_type.as_sizes()
        extra = x.ndim - len(target)
        if extra < 0:
            raise ShapeError(f"{shape_text(target)} has more axes than {shape_text(x.dims)}.")
        split: list[Dim] = list(x.sizes[:extra])
        summed = list(range(extra))
        for axis, (size, dim) in enumerate(zip(target, as_dims(shape)), extra):
            if size == 1:
                summed.append(len(split))
                split.append(x.dim(axis))
            elif size == x.dims[axis] or isinstance(dim, int):
                split.append(dim)
            else:  # whether this axis was repeated shows only at run time
                summed.append(len(split))
                split += [choose(dim.eq(1), x.dim(axis), 1), dim]
        return x.reshape(split).sum(summed).reshape(shape)


@op_dataclass
class ExpandDims(CompositeOp):
    """Inserts axes of size 1, at these positions of the result."""

    op_name = "expand_dims"

    axes: tuple[int, ...] = i_arg(0)

    def decompose(self, x: SDVariable) -> SDVariable:
        shape = list(x.sizes)
        for axis in sorted(self.require_axes(self.axes, [None] * (x.ndim + len(self.axes)))):
            shape.insert(axis, 1)
        return x.reshape(shape)


@op_dataclass
class Squeeze(CompositeOp):
    """Removes these axes of size 1, or all that there are."""

    op_name = "squeeze"

    axes: tuple[int, ...] | None = i_arg(0, default=None)

    def decompose(self, x: SDVariable) -> SDVariable:
        if self.axes is None:
            axes = tuple(axis for axis in range(x.ndim) if x.fixed_dim(axis) == 1)
        else:
            axes = self.require_axes(self.axes, x.dims)
        for axis in axes:
            if not may_be_equal(x.dims[axis], 1):
                raise ShapeError(
                    f"axis {axis} has size {x.dims[axis]}: only size 1 can be removed."
                )
        return x.reshape([size for axis, size in enumerate(x.sizes) if axis not in axes])


class ZerosLike(CompositeOp):
    """Zeros of the input's type and shape. For a list it is the empty one, its zero gradient."""

    op_name = "zeros_like"

    def decompose(self, x: SDVariable) -> SDVariable:
        if isinstance(x.type, ListType):
            empty = op_named("empty_list", dtype=x.dtype, depth=x.type.depth)
            return x.graph.add_node(empty, []).outputs[0]
        return full_like(x, "" if x.dtype == STRING else 0)


def full_like(x: SDVariable, value: object) -> SDVariable:
    return x.graph.literal(value, x.dtype).broadcast_to(shape_of(x))


shape_of, zeros_like, stop_gradient = ShapeOf(), ZerosLike(), StopGradient()
