"""Taking tensors apart along their axes, and joining them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from samediff.core.checks import (
    assumed_equal,
    may_be_equal,
    may_be_nonnegative,
    shape_text,
    simplest,
)
from samediff.core.dtypes import Array, DataType
from samediff.core.errors import ArgumentError, ShapeError
from samediff.core.sizes import LONGEST_AXIS, Shape, is_nonnegative, minimum
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.dims import as_dim, as_dims, choose, larger, smaller
from samediff.ops.primitives.padding import PadConstant, sliced
from samediff.ops.primitives.shapes import Movement, shape_of
from samediff.ops.primitives.windows import Fold


@op_dataclass
class Slice(Movement):
    """`counts[i]` elements of axis i, from `starts[i]` in `steps[i]`, all of which must exist.

    `slice_axes` offers Python's forgiving bounds on top of this.
    """

    op_name = "take_slice"
    size_inputs = (1, 2)

    steps: tuple[int, ...] = i_arg(0)

    def validate(self) -> None:
        if 0 in self.steps:
            self.refuse("a step cannot be 0.")

    def output_shapes(self, x: TensorType, starts: TensorType, counts: TensorType) -> list[Shape]:
        first, shape = starts.as_sizes(), counts.as_sizes()
        if not len(first) == len(shape) == len(self.steps) == x.rank:
            raise ShapeError(f"{shape_text(x.dims)} needs {x.rank} starts, counts and steps.")
        for axis, (size, start, count, step) in enumerate(zip(x.dims, first, shape, self.steps)):
            if (start, count, step) == (0, size, 1):
                continue
            ends = (start, start + (count - 1) * step)
            room = [margin * minimum(count, 1) for end in ends for margin in (end, size - 1 - end)]
            if not all(map(may_be_nonnegative, [count, *room])):
                raise ShapeError(
                    f"axis {axis} of {shape_text(x.dims)} has no {count} elements "
                    f"from {start} in steps of {step}."
                )
        return [shape]

    def reference(self, x: Array, starts: Array, counts: Array) -> list[Array]:
        x = sliced(x, (slice(start, None, step) for start, step in zip(starts.flat, self.steps)))
        return [sliced(x, map(slice, counts.flat))]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        x, starts, counts = node.inputs
        if all(step == 1 for step in self.steps):
            return [PadConstant()(grad, starts, shape_of(x) - starts - counts)]
        backwards = [axis for axis, step in enumerate(self.steps) if step < 0]
        lowest = as_dims(starts)
        for axis in backwards:
            lowest[axis] += (grad.dim(axis) - 1) * self.steps[axis]
        ones = (1,) * x.ndim
        fold = Fold(tuple(range(x.ndim)), ones, tuple(map(abs, self.steps)), ones)
        windows = Reverse(tuple(backwards))(grad).reshape([*grad.sizes, *ones])
        return [fold(windows, [-start for start in lowest], x.sizes)]


def narrow(x: SDVariable, axis: int, start: Dim, count: Dim) -> SDVariable:
    """`count` elements of one axis from `start`, all of which must exist."""
    starts: list[Dim] = [0] * x.ndim
    op, counts = Slice((1,) * x.ndim), list(x.sizes)
    axis = op.require_axis(axis, x.dims)
    starts[axis], counts[axis] = start, count
    return op(x, starts, counts)


def slice_axes(
    x: SDVariable, bounds: Mapping[int, tuple[Dim | None, Dim | None, int]]
) -> SDVariable:
    """Python's `start:stop:step` on each axis in `bounds`."""
    starts: list[Dim] = [0] * x.ndim
    counts, steps = list(x.sizes), [1] * x.ndim
    for axis, (start, stop, step) in bounds.items():
        size = counts[axis]
        if step == 0:
            raise ArgumentError("a slice's step cannot be 0.")
        near, far = (0, size) if step > 0 else (size - 1, -1)
        first = near if start is None else _clamped(as_dim(start), size, step)
        last = far if stop is None else _clamped(as_dim(stop), size, step)
        distance = last - first if step > 0 else first - last
        stride = min(abs(step), LONGEST_AXIS)
        starts[axis], steps[axis] = first, stride if step > 0 else -stride
        counts[axis] = larger(distance if stride == 1 else (distance + stride - 1) // stride, 0)
    return Slice(tuple(steps))(x, starts, counts)


def _clamped(index: Dim, size: Dim, step: int) -> Dim:
    low, high = (0, size) if step > 0 else (-1, size - 1)
    if isinstance(index, int):
        if abs(index) >= LONGEST_AXIS:
            return low if index < 0 else high
        return larger(index + size, low) if index < 0 else smaller(index, high)
    return choose(index < 0, larger(index + size, low), smaller(index, high))


@op_dataclass
class Reverse(CompositeOp):
    """Reverses the order along these axes."""

    op_name = "reverse"

    axes: tuple[int, ...] = i_arg(0)

    def decompose(self, x: SDVariable) -> SDVariable:
        return slice_axes(x, dict.fromkeys(self.require_axes(self.axes, x.dims), (None, None, -1)))


@op_dataclass
class Concat(DynamicCustomOp):
    """Joins tensors along an axis that they have.

    As in ONNX Runtime, one that is empty along it may have any other sizes.
    """

    op_name = "concat"

    axis: int = i_arg(0, default=0)

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        return [self.require_same_type(*inputs)]

    def calculate_output_shape(self, *inputs: Shape) -> list[Shape]:
        axis, rank = self.require_axis(self.axis, inputs[0]), len(inputs[0])
        if any(len(shape) != rank for shape in inputs):
            shapes = list(inputs)
        else:
            shapes = [shape for shape in inputs if shape[axis] != 0] or [inputs[0]]
        # Feeds in which one turns out to be empty, and unlike the others, get another look.
        are_filled = all(len(s) == rank and is_nonnegative(s[axis] - 1) for s in shapes)
        first, agree = shapes[0], may_be_equal if are_filled else assumed_equal
        for shape in shapes[1:]:
            if len(shape) != rank or not all(
                agree(a, b) for i, (a, b) in enumerate(zip(first, shape)) if i != axis
            ):
                raise ShapeError(
                    f"{shape_text(first)} and {shape_text(shape)} may differ only on axis {axis}."
                )
        return [tuple(sum(s) if i == axis else simplest(*s) for i, s in enumerate(zip(*shapes)))]

    def known_elements(self, *inputs: TensorType) -> Array | None:
        if any(kind.static_shape is None for kind in inputs):
            return None
        return self.reference(*(kind.elements for kind in inputs))[0]

    def reference(self, first: Array, *others: Array) -> list[Array]:
        filled = [x for x in (first, *others) if x.shape[self.axis]]
        return [np.concatenate(filled or [first], self.axis)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        pieces = split_sizes(grad, self.axis, [x.dim(self.axis) for x in node.inputs])
        return [None if x.dims[self.axis] == 0 else y for x, y in zip(node.inputs, pieces)]


def concat(inputs: Sequence[SDVariable], axis: int = 0) -> SDVariable:
    return Concat(axis)(*inputs)


def split_sizes(x: SDVariable, axis: int, sizes: Sequence[Dim]) -> list[SDVariable]:
    """Consecutive pieces of these sizes along `axis`."""
    pieces = []
    start: Dim = 0
    for size in sizes:
        pieces.append(narrow(x, axis, start, size))
        start += size
    return pieces


@op_dataclass
class Stack(CompositeOp):
    """Joins tensors of one shape along a new axis."""

    op_name = "stack"

    axis: int = i_arg(0, default=0)

    def decompose(self, first: SDVariable, *others: SDVariable) -> SDVariable:
        return concat([x.expand_dims(self.axis) for x in (first, *others)], self.axis)
