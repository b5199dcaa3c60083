"""Ways to read and write at indices that are made from `Gather` and `Scatter`."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.checks import may_be_nonnegative, shape_text
from samediff.core.dtypes import INT64
from samediff.core.errors import ShapeError
from samediff.core.limits import require_output_count
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import dim_product
from samediff.ops.primitives.gather_scatter import Gather, NonZero, Scatter, ScatterMode
from samediff.ops.primitives.logic import WrapIndex, where
from samediff.ops.primitives.padding import fill_value
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.shapes import full_like
from samediff.ops.primitives.slicing import concat
from samediff.ops.shape_checks import require_leading
from samediff.ops.tensors.creation import count_of_ids
from samediff.ops.tensors.indexing import flat_offsets


@op_dataclass
class AlongAxis(CompositeOp):
    """Each index stands for the element at its own position, but for its place on `axis`.

    The indices have the rank of the tensor, and are no longer than it on any other axis.
    """

    axis: int = i_arg(0, default=-1)

    def offsets(self, x: SDVariable, indices: SDVariable) -> SDVariable:
        self.require_integer(indices.dtype)
        axis = self.require_axis(self.axis, x.dims)
        if indices.ndim != x.ndim or not all(
            may_be_nonnegative(x.dims[i] - indices.dims[i]) for i in range(x.ndim) if i != axis
        ):
            raise ShapeError(
                f"indices {shape_text(indices.dims)} must have the rank of {shape_text(x.dims)}, "
                f"and may be longer only on axis {axis}."
            )
        places = [indices if i == axis else positions_along(indices, i) for i in range(x.ndim)]
        return flat_offsets(places, x.sizes)


class TakeAlongAxis(AlongAxis):
    """One element for each index, in the shape of the indices."""

    op_name = "take_along_axis"
    same_type_inputs = (0,)

    def decompose(self, x: SDVariable, indices: SDVariable) -> SDVariable:
        axis = self.require_axis(self.axis, x.dims)
        if axis == x.ndim - 1 == indices.ndim - 1 and x.dims[:-1] == indices.dims[:-1]:
            return Gather(axis, axis)(x, indices)
        return Gather()(x.reshape(-1), self.offsets(x, indices)).reshape(indices.sizes)


class BroadcastTakeAlongAxis(AlongAxis):
    """`TakeAlongAxis`, once the other axes are broadcast. There, a size of 1 reads the first."""

    op_name = "broadcast_take_along_axis"
    same_type_inputs = (0,)

    def decompose(self, x: SDVariable, indices: SDVariable) -> SDVariable:
        axis = self.require_axis(self.axis, x.dims)
        if indices.ndim != x.ndim:
            raise ShapeError(
                f"indices {shape_text(indices.dims)} must have the rank of {shape_text(x.dims)}. "
                "Add the axis with expand_dims."
            )
        # Only the sizes of these are read.
        flags = [x.graph.literal(False).broadcast_to(_with(t.sizes, axis, 1)) for t in (x, indices)]
        sizes = (flags[0] & flags[1]).sizes
        x, indices = (t.broadcast_to(_with(sizes, axis, t.dim(axis))) for t in (x, indices))
        return TakeAlongAxis(axis)(x, indices)


def _with(sizes: Sequence[Dim], axis: int, size: Dim) -> list[Dim]:
    return [*sizes[:axis], size, *sizes[axis + 1 :]]


@op_dataclass
class PutAlongAxis(AlongAxis):
    """A copy of the tensor with one update combined into it for each index."""

    op_name = "put_along_axis"
    same_type_inputs = (0, 2)

    mode: ScatterMode = i_arg(1, default="update")

    def decompose(self, x: SDVariable, indices: SDVariable, updates: SDVariable) -> SDVariable:
        flat = Scatter(mode=self.mode)(x.reshape(-1), self.offsets(x, indices), updates)
        return flat.reshape(x.sizes)


def _as_rows(x: SDVariable, points: SDVariable, batch: int) -> tuple[SDVariable, SDVariable]:
    """`x` with the axes that `points` address merged into one, and the offsets into that."""
    depth = points.fixed_dim(-1)
    if batch >= points.ndim or batch + depth > x.ndim:
        raise ShapeError(
            f"indices {shape_text(points.dims)} address {depth} axes after {batch} batch axes, "
            f"which {shape_text(x.dims)} does not have."
        )
    addressed = x.sizes[batch : batch + depth]
    rows = x.reshape([*x.sizes[:batch], dim_product(addressed), *x.sizes[batch + depth :]])
    if depth == 0:
        return rows, x.graph.literal(0).broadcast_to(points.sizes[:-1])
    return rows, flat_offsets([points[..., i] for i in range(depth)], addressed)


@op_dataclass
class GatherNd(CompositeOp):
    """The slices at points whose coordinates lie along the last axis of the indices."""

    op_name = "gather_nd"
    same_type_inputs = (0,)

    batch_axes: int = i_arg(0, default=0)

    def validate(self) -> None:
        self.require_at_least(0, "batch_axes")

    def decompose(self, x: SDVariable, indices: SDVariable) -> SDVariable:
        self.require_integer(indices.dtype)
        return Gather(self.batch_axes, self.batch_axes)(*_as_rows(x, indices, self.batch_axes))


@op_dataclass
class ScatterNd(CompositeOp):
    """A copy of the tensor with `updates`, shaped as `GatherNd` would give them, combined in."""

    op_name = "scatter_points"
    same_type_inputs = (0, 2)

    mode: ScatterMode = i_arg(0, default="update")

    def decompose(self, x: SDVariable, indices: SDVariable, updates: SDVariable) -> SDVariable:
        self.require_integer(indices.dtype)
        return Scatter(mode=self.mode)(*_as_rows(x, indices, 0), updates).reshape(x.sizes)


@op_dataclass
class ScatterSubtract(CompositeOp):
    """A copy of the tensor with `updates` subtracted from the slices at the indices."""

    op_name = "scatter_sub"
    same_type_inputs = (0, 2)

    axis: int = i_arg(0, default=0)

    def decompose(self, x: SDVariable, indices: SDVariable, updates: SDVariable) -> SDVariable:
        return Scatter(self.axis, mode="add")(x, indices, -updates)


class ScatterDivide(ScatterSubtract):
    """A copy of the tensor with the slices at the indices divided by `updates`."""

    op_name = "scatter_div"

    def decompose(self, x: SDVariable, indices: SDVariable, updates: SDVariable) -> SDVariable:
        return x / Scatter(self.axis, mode="multiply")(full_like(x, 1), indices, updates)


@op_dataclass
class ReverseSequence(CompositeOp):
    """Reverses the first `lengths[i]` steps of batch entry i, and leaves the rest in place."""

    op_name = "reverse_sequence"
    same_type_inputs = (0,)

    sequence_axis: int = i_arg(0, default=1)
    batch_axis: int = i_arg(1, default=0)

    def decompose(self, x: SDVariable, lengths: SDVariable) -> SDVariable:
        self.require_integer(lengths.dtype)
        self.require_rank(lengths.dims, "batch")
        axes = self.require_axes((self.batch_axis, self.sequence_axis), x.dims)
        order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
        rows = x.permute(order)
        steps = positions_along(rows, 1).reshape(rows.dim(1))
        ends = lengths.cast_to(INT64).expand_dims(1)
        reversed_rows = Gather(1, 1)(rows, where(steps < ends, ends - 1 - steps, steps))
        return reversed_rows.permute([order.index(axis) for axis in range(x.ndim)])


@op_dataclass
class DynamicPartition(CompositeOp):
    """Sends each slice to the output that its entry in `partitions` names, keeping their order."""

    op_name = "dynamic_partition"
    same_type_inputs = (0,)

    count: int = i_arg(0)

    def validate(self) -> None:
        self.require_at_least(1, "count")
        require_output_count(self.count)

    def decompose(self, x: SDVariable, partitions: SDVariable) -> list[SDVariable]:
        self.require_integer(partitions.dtype)
        require_leading("partitions", partitions.dims, x.dims)
        rows = x.reshape([dim_product(partitions.sizes), *x.sizes[partitions.ndim :]])
        owners = WrapIndex()(partitions.cast_to(INT64).reshape(-1), self.count)
        return [Gather()(rows, NonZero()(owners.eq(i)).squeeze(1)) for i in range(self.count)]


class DynamicStitch(CompositeOp):
    """Takes some index tensors, then as many of data, and puts each slice at its index.

    Of two slices with one index the later stays, and a place that none names is zero.
    """

    op_name = "dynamic_stitch"
    same_type_inputs = ()

    def decompose(self, first: SDVariable, *others: SDVariable) -> SDVariable:
        inputs = (first, *others)
        if len(inputs) % 2:
            self.refuse("it needs one tensor of indices for each tensor of data.")
        places, slices = [], []
        for indices, x in zip(inputs, inputs[len(inputs) // 2 :]):
            self.require_integer(indices.dtype)
            require_leading("indices", indices.dims, x.dims)
            places.append(indices.cast_to(INT64).reshape(-1))
            slices.append(x.reshape([places[-1].dim(0), *x.sizes[indices.ndim :]]))
        indices, rows = concat(places), concat(slices)
        zero = rows.graph.literal(fill_value(0, rows.dtype))
        zeros = zero.broadcast_to([count_of_ids(indices), *rows.sizes[1:]])
        return Scatter()(zeros, indices, rows)
