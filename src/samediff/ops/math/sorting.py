"""Ordering elements, and finding the distinct ones. NaN counts as the largest number."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import INT64, Array, DataType, working_type
from samediff.core.errors import ArgumentError
from samediff.core.sizes import Shape, fresh_size
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dim
from samediff.ops.primitives.gather_scatter import Gather, NonZero
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.slicing import narrow
from samediff.ops.tensors.selection import TakeAlongAxis


@op_dataclass
class ArgSort(DynamicCustomOp):
    """The int64 indices that put an axis in order. Equal elements keep theirs."""

    op_name = "argsort"

    axis: int = i_arg(0, default=-1)
    descending: bool = b_arg(0, default=False)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [INT64]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        self.require_axis(self.axis, x)
        return [tuple(x)]

    def reference(self, x: Array) -> list[Array]:
        x = x.astype(working_type(x.dtype), copy=False)
        if not self.descending:
            return [np.argsort(x, self.axis, "stable").astype(INT64, copy=False)]
        backwards = np.argsort(np.flip(x, self.axis), self.axis, "stable").astype(INT64)
        return [x.shape[self.axis] - 1 - np.flip(backwards, self.axis)]


@op_dataclass
class Sort(CompositeOp):
    """The elements in order along an axis."""

    op_name = "sort"

    axis: int = i_arg(0, default=-1)
    descending: bool = b_arg(0, default=False)

    def decompose(self, x: SDVariable) -> SDVariable:
        return TakeAlongAxis(self.axis)(x, ArgSort(self.axis, self.descending)(x))


@op_dataclass
class TopK(CompositeOp):
    """The k largest (or smallest) elements along an axis, in order, and their int64 indices."""

    op_name = "top_k"
    same_type_inputs = (0,)

    axis: int = i_arg(0, default=-1)
    largest: bool = b_arg(0, default=True)

    def calculate_output_data_types(self, x: DataType, k: DataType) -> list[DataType]:
        return [x, INT64]

    def decompose(self, x: SDVariable, k: SDVariable) -> list[SDVariable]:
        self.require_integer(k.dtype)
        axis = self.require_axis(self.axis, x.dims)
        indices = narrow(ArgSort(axis, self.largest)(x), axis, 0, as_dim(k))
        return [TakeAlongAxis(axis)(x, indices), indices]


@op_dataclass
class GroupEqual(DynamicCustomOp):
    """Groups equal slices along axis 0, in their order or else in that of first appearance.

    It gives each group's first index, each slice's group, and each group's size, as int64.
    """

    op_name = "group_equal"

    ordered: bool = b_arg(0, default=True)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [INT64] * 3

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        groups = fresh_size()
        return [(groups,), (x[self.require_axis(0, x)],), (groups,)]

    def reference(self, x: Array) -> list[Array]:
        x = x.astype(working_type(x.dtype), copy=False)
        if x.ndim > 1:  # NumPy compares slices of numbers only, so each element gets its rank
            x = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        _, firsts, groups, sizes = np.unique(x, True, True, True, 0 if x.ndim > 1 else None)
        order = np.arange(len(firsts)) if self.ordered else np.argsort(firsts)
        results = firsts[order], np.argsort(order)[groups.ravel()], sizes[order]
        return [result.astype(INT64) for result in results]


@op_dataclass
class Unique(CompositeOp):
    """The distinct elements, or slices along `axis`, followed by the outputs of `GroupEqual`."""

    op_name = "unique"

    axis: int | None = i_arg(0, default=None)
    ordered: bool = b_arg(0, default=True)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [x, INT64, INT64, INT64]

    def decompose(self, x: SDVariable) -> list[SDVariable]:
        x = x.reshape(-1) if self.axis is None else x
        axis = self.require_axis(self.axis or 0, x.dims)
        firsts, groups, sizes = GroupEqual(self.ordered).outputs(move_axis(x, axis, 0))
        return [Gather(axis)(x, firsts), firsts, groups, sizes]


class ListDiff(CompositeOp):
    """The elements of one vector that another lacks, in order, and their int64 indices."""

    op_name = "listdiff"

    def decompose(self, x: SDVariable, others: SDVariable) -> list[SDVariable]:
        self.require_rank(x.dims, "elements")
        is_shared = x.expand_dims(1).eq(others.reshape(-1)).max(1)
        indices = NonZero()(~is_shared).squeeze(1)
        return [Gather()(x, indices), indices]


class InvertPermutation(DynamicCustomOp):
    """The permutation y for which y[x[i]] is i."""

    op_name = "invert_permutation"

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_integer(x)]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        self.require_rank(x, "elements")
        return [tuple(x)]

    def reference(self, x: Array) -> list[Array]:
        if (missing := np.setdiff1d(np.arange(len(x)), x)).size:
            raise ArgumentError(
                f"a permutation holds each of 0 to {len(x) - 1} once, but {missing[0]} is missing."
            )
        return [np.argsort(x).astype(x.dtype)]
