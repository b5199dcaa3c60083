"""Cutting tensors into pieces, and repeating them."""

from __future__ import annotations

from typing import Any

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import DataType
from samediff.core.errors import ShapeError
from samediff.core.limits import require_output_count
from samediff.core.sizes import floordiv
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, choose, larger
from samediff.ops.primitives.slicing import Slice, split_sizes


class Tile(CompositeOp):
    """The tensor, repeated so many times along each axis. Ranks are matched from the end."""

    op_name = "tile"
    same_type_inputs = (0,)

    def decompose(self, x: SDVariable, repeats: SDVariable) -> SDVariable:
        self.require_integer(repeats.dtype)
        counts = as_dims(repeats)
        rank = max(len(counts), x.ndim)
        pairs = list(zip([1] * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.sizes))
        spaced = x.reshape([dim for _, size in pairs for dim in (1, size)])
        copies = spaced.broadcast_to([dim for pair in pairs for dim in pair])
        return copies.reshape([count * size for count, size in pairs])


@op_dataclass
class Split(CompositeOp):
    """`count` equal pieces along an axis."""

    op_name = "split"

    count: int = i_arg(0)
    axis: int = i_arg(1, default=0)

    def validate(self) -> None:
        self.require_at_least(1, "count")
        require_output_count(self.count)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [x] * self.count

    def decompose(self, x: SDVariable) -> list[SDVariable]:
        size = x.dims[self.require_axis(self.axis, x.dims)]
        if not may_be_equal(size, floordiv(size, self.count) * self.count):
            raise ShapeError(
                f"axis {self.axis} has size {size}, which makes no {self.count} equal pieces."
            )
        return split_sizes(x, self.axis, [x.dim(self.axis) // self.count] * self.count)


@op_dataclass
class SplitSizes(CompositeOp):
    """`count` pieces along an axis, whose sizes a vector gives. One may be -1: the rest."""

    op_name = "split_v"
    same_type_inputs = (0,)

    count: int = i_arg(1)
    axis: int = i_arg(0, default=0)

    def validate(self) -> None:
        require_output_count(self.count)

    def calculate_output_data_types(self, x: DataType, sizes: DataType) -> list[DataType]:
        return [x] * self.count

    def decompose(self, x: SDVariable, sizes: SDVariable) -> list[SDVariable]:
        self.require_integer(sizes.dtype)
        given = as_dims(sizes.reshape(self.count), self.count)
        rest = x.dim(self.axis) - sum(larger(size, 0) for size in given)
        pieces = split_sizes(x, self.axis, [_or_rest(size, rest) for size in given])
        if not may_be_equal(sum(piece.dims[self.axis] for piece in pieces), x.dims[self.axis]):
            raise ShapeError(f"the sizes must add up to {x.dims[self.axis]}, that of the axis.")
        return pieces


def _or_rest(size: Dim, rest: Dim) -> Dim:
    return choose(size == -1 if isinstance(size, int) else size.eq(-1), rest, size)


@op_dataclass
class Unstack(Split):
    """The `count` slices along an axis, each without that axis."""

    op_name = "unstack"

    count: int = i_arg(1)
    axis: int = i_arg(0, default=0)

    def decompose(self, x: SDVariable) -> list[SDVariable]:
        size = x.dims[self.require_axis(self.axis, x.dims)]
        if not may_be_equal(size, self.count):
            raise ShapeError(f"axis {self.axis} has {size} slices, not {self.count}.")
        return [piece.squeeze(self.axis) for piece in split_sizes(x, self.axis, [1] * self.count)]


class SliceBySize(CompositeOp):
    """`sizes[i]` elements of axis i from `starts[i]`; a size of -1 takes all that follow."""

    op_name = "slice"
    same_type_inputs = (0,)

    def decompose(self, x: SDVariable, starts: SDVariable, sizes: SDVariable) -> SDVariable:
        for vector in (starts, sizes):
            self.require_integer(vector.dtype)
        first, given = as_dims(starts), as_dims(sizes)
        if not len(first) == len(given) == x.ndim:
            raise ShapeError(f"{shape_text(x.dims)} needs {x.ndim} starts and sizes.")
        counts = [_or_rest(size, whole - at) for size, whole, at in zip(given, x.sizes, first)]
        return Slice((1,) * x.ndim)(x, first, counts)


@op_dataclass
class StridedSlice(CompositeOp):
    """`x[begin[0]:end[0]:strides[0], ...]`, in which bit i of a mask changes item i.

    `begin_mask` and `end_mask` leave that bound out. The others make the item `...`, `None`, or
    the index `begin[i]`.
    """

    op_name = "strided_slice"
    same_type_inputs = (0,)

    begin_mask: int = i_arg(0, default=0)
    ellipsis_mask: int = i_arg(1, default=0)
    end_mask: int = i_arg(2, default=0)
    new_axis_mask: int = i_arg(3, default=0)
    shrink_axis_mask: int = i_arg(4, default=0)

    def decompose(
        self, x: SDVariable, begin: SDVariable, end: SDVariable, strides: SDVariable | None = None
    ) -> SDVariable:
        for vector in (begin, end, *([] if strides is None else [strides])):
            self.require_integer(vector.dtype)
        starts, stops = as_dims(begin), as_dims(end)
        steps = [1] * len(starts) if strides is None else strides.fixed_value.ravel().tolist()
        if not len(starts) == len(stops) == len(steps):
            raise ShapeError(
                f"begin, end and strides have {len(starts)}, {len(stops)} and {len(steps)} "
                "items, but need equally many."
            )
        items = enumerate(zip(starts, stops, steps))
        return x[tuple(self._item(1 << i, *item) for i, item in items)]

    def _item(self, bit: int, start: Dim, stop: Dim, step: int) -> Any:
        if bit & self.ellipsis_mask:
            return ...
        if bit & self.new_axis_mask:
            return None
        if bit & self.shrink_axis_mask:
            return start
        return slice(
            None if bit & self.begin_mask else start, None if bit & self.end_mask else stop, step
        )
