"""Reading and writing at indices that come from data. An index out of range is an error."""

from __future__ import annotations

import itertools
import math
from typing import Literal, TypeAlias, cast

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import INT64, Array, DataType, working_type
from samediff.core.errors import IndexRangeError, ShapeError
from samediff.core.sizes import Shape, fresh_size
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.dims import as_scalar, dim_product
from samediff.ops.primitives.chain_rule import times
from samediff.ops.primitives.logic import where, wrapped_indices
from samediff.ops.primitives.reductions import attains
from samediff.ops.primitives.shapes import Movement, full_like, shape_of, zeros_like
from samediff.ops.primitives.sources import Iota
from samediff.ops.shape_checks import may_match


@op_dataclass
class AtIndices(DynamicCustomOp):
    """Indices point along `axis`, from the end if negative.

    The first `batch_axes` axes of the tensor and of the indices go together: each batch entry
    has indices of its own.
    """

    axis: int = i_arg(0, default=0)
    batch_axes: int = i_arg(1, default=0)

    def validate(self) -> None:
        self.require_at_least(0, "batch_axes")

    def gathered_shape(self, x: Shape, indices: Shape) -> Shape:
        axis, batch = self.require_axis(self.axis, x), self.batch_axes
        if batch > axis or not may_match(x[:batch], indices[:batch]):
            raise ShapeError(
                f"{shape_text(x)} and indices {shape_text(indices)} must share their first "
                f"{batch} axes, all before axis {axis}."
            )
        return (*x[:axis], *indices[batch:], *x[axis + 1 :])

    def flattened(self, x: Array, indices: Array) -> tuple[Array, tuple[Array, slice, Array]]:
        """`x` as [batch, outer, axis, inner], and a key for [batch, index, outer, inner]."""
        axis, batch = self.axis % x.ndim, self.batch_axes
        edges = itertools.pairwise((0, batch, axis, axis + 1, x.ndim))
        blocks = x.reshape([math.prod(x.shape[start:end]) for start, end in edges])
        rows = wrapped_indices(indices, x.shape[axis])
        rows = rows.reshape(len(blocks), math.prod(indices.shape[batch:]))
        return blocks, (np.arange(len(blocks))[:, None], slice(None), rows)


class Gather(AtIndices, Movement):
    """The slices at `indices`, whose axes take the place of `axis`."""

    op_name = "gather"

    def calculate_output_shape(self, x: Shape, indices: Shape) -> list[Shape]:
        return [self.gathered_shape(x, indices)]

    def known_elements(self, *inputs: TensorType) -> Array | None:
        try:
            return super().known_elements(*inputs)
        except IndexRangeError:
            return None  # the op may sit in a branch that is never taken

    def reference(self, x: Array, indices: Array) -> list[Array]:
        blocks, key = self.flattened(x, indices)
        shape = cast(tuple[int, ...], self.gathered_shape(x.shape, indices.shape))
        return [blocks[key].swapaxes(1, 2).reshape(shape)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        x, indices = node.inputs
        return [Scatter(self.axis, self.batch_axes, "add")(zeros_like(x), indices, grad)]


ScatterMode: TypeAlias = Literal["update", "add", "multiply", "maximum", "minimum"]


@op_dataclass
class Scatter(AtIndices):
    """A copy of the tensor with `updates`, shaped as `Gather` would give them, combined into it.

    Updates apply in order, so where "update" meets an index twice, the last one stays.
    """

    op_name = "scatter"
    same_type_inputs = (0, 2)

    mode: ScatterMode = i_arg(2, default="update")

    def calculate_output_data_types(
        self, x: DataType, indices: DataType, updates: DataType
    ) -> list[DataType]:
        self.require_integer(indices)
        if self.mode in ("add", "multiply"):
            self.require_numeric(x)
        return [self.require_same_type(x, updates)]

    def calculate_output_shape(self, x: Shape, indices: Shape, updates: Shape) -> list[Shape]:
        expected = self.gathered_shape(x, indices)
        if not may_match(updates, expected):
            raise ShapeError(
                f"the updates must be {shape_text(expected)}, not {shape_text(updates)}."
            )
        return [tuple(x)]

    def reference(self, x: Array, indices: Array, updates: Array) -> list[Array]:
        blocks, key = self.flattened(x.astype(working_type(x.dtype), order="C"), indices)
        batch, outer, _, inner = blocks.shape
        updates = updates.reshape(batch, outer, key[2].shape[1], inner).swapaxes(1, 2)
        if self.mode == "update":
            blocks[key] = updates
        else:
            getattr(np, self.mode).at(blocks, key, updates.astype(blocks.dtype))
        return [blocks.reshape(x.shape).astype(x.dtype, copy=False)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (x, indices, updates), (y,) = node.inputs, node.outputs

        def gather(tensor: SDVariable) -> SDVariable:
            return Gather(self.axis, self.batch_axes)(tensor, indices)

        def scatter(mode: ScatterMode, tensor: SDVariable, values: SDVariable) -> SDVariable:
            return self.replace(mode=mode)(tensor, indices, values)

        if self.mode == "add":
            return [grad, None, gather(grad)]
        if self.mode == "update":
            turn = Iota()(as_scalar(dim_product(updates.sizes), x)).reshape(shape_of(updates))
            last = scatter("maximum", x.graph.literal(-1).broadcast_to(shape_of(x)), turn)
            return [where(last < 0, grad, 0), None, where(gather(last).eq(turn), gather(grad), 0)]
        if self.mode == "multiply":
            # As for a product: each factor's gradient is that of the others, without dividing by 0.
            zero = updates.eq(0)
            factors, zeros = where(zero, 1, updates), where(zero, updates, 0)

            def sum_of_others(values: SDVariable) -> SDVariable:
                return gather(scatter("add", zeros_like(x), values)) - values

            count = sum_of_others(zero.cast_to(x.dtype))
            of_zeros = where(count.eq(0), 1, where(count.eq(1), sum_of_others(zeros), 0))
            others = gather(scatter("multiply", x, factors)) / factors
            for_x = times(grad, scatter("multiply", full_like(x, 1), updates))
            return [for_x, None, times(gather(grad), others * of_zeros)]
        kept, won = attains(x, y), attains(updates, gather(y))
        share = grad / scatter("add", kept.cast_to(x.dtype), won.cast_to(x.dtype))
        return [where(kept, share, 0), None, where(won, gather(share), 0)]


class NonZero(DynamicCustomOp):
    """The int64 coordinates of the elements that are not zero, as [count, rank], in order."""

    op_name = "nonzero"

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [INT64]

    def output_shapes(self, x: TensorType) -> list[Shape]:
        if x.constant is not None:
            return [(int(np.count_nonzero(x.constant)), x.rank)]
        return [(fresh_size(), fresh_size() if x.shape is None else x.rank)]

    def reference(self, x: Array) -> list[Array]:
        return [np.argwhere(x).astype(INT64)]
