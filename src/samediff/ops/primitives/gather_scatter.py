"""Reading and writing at indices that come from data. An index out of range is an error."""

from __future__ import annotations

import itertools
import math
from typing import Literal, TypeAlias, cast

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import FLOAT64, INT64, Array, DataType, is_float, working_type
from samediff.core.errors import IndexRangeError, ShapeError
from samediff.core.limits import MOST_ELEMENTS
from samediff.core.sizes import Shape, Size, fresh_size, maximum, minimum, product
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.chain_rule import times
from samediff.ops.primitives.logic import where, wrapped_indices
from samediff.ops.primitives.reductions import Cumulative, attains, turns_of
from samediff.ops.primitives.shapes import Movement, full_like, shape_of, zeros_like
from samediff.ops.primitives.zero_factors import Product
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
_MOST_ORDINARY_IDS = 2**16


@op_dataclass
class Scatter(AtIndices, Product):
    """A copy of the tensor with `updates`, shaped as `Gather` would give them, combined into it.

    Updates apply in order, so where "update" meets an index twice, the last one stays.
    """

    op_name = "scatter"
    same_type_inputs = (0, 2)

    mode: ScatterMode = i_arg(2, default="update")

    @property
    def rounds(self) -> bool:
        return self.mode in ("add", "multiply")

    def excess_terms(self, x: Shape, indices: Shape) -> Size:
        """Above 0 if so many updates might meet in one element that totals are kept in float64.

        Those cost little where the tensor is much smaller than the updates. A larger one gets them
        only beyond the number of ids that a batch ordinarily looks up.
        """
        most = minimum(maximum(4 * x[self.axis], Cumulative.MOST_NARROW_TERMS), _MOST_ORDINARY_IDS)
        return product(indices[self.batch_axes :]) - most

    def calculate_output_data_types(
        self, x: DataType, indices: DataType, updates: DataType
    ) -> list[DataType]:
        self.require_integer(indices)
        if self.rounds:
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
        is_long = self.rounds and cast(int, self.excess_terms(x.shape, indices.shape)) > 0
        dtype = FLOAT64 if is_long and is_float(x.dtype) else working_type(x.dtype)
        blocks, key = self.flattened(x.astype(dtype, order="C"), indices)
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
            turn = turns_of(updates)
            last = scatter("maximum", x.graph.literal(-1).broadcast_to(shape_of(x)), turn)
            return [where(last < 0, grad, 0), None, where(gather(last).eq(turn), gather(grad), 0)]
        if self.mode == "multiply":
            for_x = times(grad, scatter("multiply", full_like(x, 1), updates))
            return [for_x, None, self.exact_factor_gradients(node, grad)]
        kept, won = attains(x, y), attains(updates, gather(y))
        share = grad / scatter("add", kept.cast_to(x.dtype), won.cast_to(x.dtype))
        return [where(kept, share, 0), None, where(won, gather(share), 0)]

    def factor_gradients(self, node: Node, grad: SDVariable, rest: SDVariable) -> SDVariable:
        # As for a product: each factor's gradient is that of the others, without dividing by 0.
        x, indices, updates = node.inputs
        zero = updates.eq(0)
        factors, zeros = where(zero, 1, updates), where(zero, updates, 0)

        def sum_of_others(values: SDVariable) -> SDVariable:
            return self._over_group("add", zeros_like(x), indices, values) - values

        count = sum_of_others(zero.cast_to(x.dtype))
        of_zeros = where(count.eq(0), 1, where(count.eq(1), sum_of_others(zeros), 0))
        others = self._over_group("multiply", x, indices, factors) / factors
        gathered = Gather(self.axis, self.batch_axes)(grad, indices)
        return times(gathered, others * of_zeros) + where(count > 1, rest, 0)

    def first_zeros(self, *inputs: SDVariable) -> tuple[SDVariable, SDVariable]:
        x, indices, updates = inputs
        turn, never = turns_of(updates), x.graph.literal(MOST_ELEMENTS).broadcast_to(shape_of(x))
        turns_of_zeros = where(updates.eq(0), turn, MOST_ELEMENTS)
        is_first = self._over_group("minimum", never, indices, turns_of_zeros).eq(turn)
        return is_first, self._over_group(
            "add", zeros_like(x), indices, where(is_first, updates, 0)
        )

    def _over_group(
        self, mode: ScatterMode, x: SDVariable, indices: SDVariable, values: SDVariable
    ) -> SDVariable:
        """For each of `values`, what all those at its index make of `x`."""
        table = self.replace(mode=mode)(x, indices, values)
        return Gather(self.axis, self.batch_axes)(table, indices)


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
