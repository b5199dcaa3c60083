"""Ensembles of decision trees."""

from __future__ import annotations

import math
import typing
from functools import cached_property
from typing import TypeAlias

import numpy as np

from samediff.core.checks import may_be_nonnegative, shape_text
from samediff.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, Array, DataType, dtype_name
from samediff.core.errors import DataTypeError, ShapeError
from samediff.core.limits import DEEPEST_TREE
from samediff.core.sizes import Shape
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.sources import Literal

Combine: TypeAlias = typing.Literal["add", "minimum", "maximum"]

NEUTRAL: dict[Combine, float] = {"add": 0.0, "minimum": math.inf, "maximum": -math.inf}


@op_dataclass
class TreeEnsemble(DynamicCustomOp):
    """[row, target] from [row, feature]: the weights of the leaves that a row reaches, combined.

    A split sends a row to its first child if the feature is at most the threshold, and else to its
    second. A root or a child is the number of a split, or `~leaf`, and splits may share children.
    A leaf has a row of weights, for consecutive targets. Trees are combined in their order and
    in float64, so that a forest's tied votes come to exactly one half.
    """

    op_name = "tree_ensemble"

    target_count: int = i_arg(0)
    combine: Combine = i_arg(1)
    roots: Literal = i_arg(2)
    # For each split.
    features: Literal = i_arg(3)
    thresholds: Literal = i_arg(4)
    nan_goes_first: Literal = i_arg(5)
    children: Literal = i_arg(6)
    # For each leaf.
    first_targets: Literal = i_arg(7)
    weights: Literal = i_arg(8)

    def validate(self) -> None:
        self.require_at_least(1, "target_count")
        splits, leaves = math.prod(self.features.shape), math.prod(self.first_targets.shape)
        width = math.prod(self.weights.shape[1:])
        for name, dtype, shape in (
            ("roots", INT32, (math.prod(self.roots.shape),)),
            ("features", INT32, (splits,)),
            ("thresholds", FLOAT64, (splits,)),
            ("nan_goes_first", BOOL, (splits,)),
            ("children", INT32, (splits, 2)),
            ("first_targets", INT32, (leaves,)),
            ("weights", FLOAT64, (leaves, width)),
        ):
            if ((table := getattr(self, name)).dtype, table.shape) != (dtype, shape):
                self.refuse(f"{name} must be {dtype}{shape_text(shape)}, not {table!r:.60}.")
        if not (self.roots.data and width):
            self.refuse("it needs at least one tree, and a weight for each leaf.")
        for what, table, low, end in (
            ("a root", self.roots, -leaves, splits),
            ("a child", self.children, -leaves, splits),
            ("a feature", self.features, 0, 2**31),
            ("a target", self.first_targets, 0, self.target_count - width + 1),
        ):
            if (outside := table.array[(table.array < low) | (table.array >= end)]).size:
                self.refuse(f"{what} has the number {outside[0]}, which does not exist.")
        self.depths  # noqa: B018  (machine code must be sure that every walk ends)

    @cached_property
    def depths(self) -> Array:
        """For each tree, the most splits that a row can pass."""
        first, second = self.children.array.T
        # The leaves follow the splits, so that `~leaf` finds them.
        depths = np.zeros(len(first) + self.weights.shape[0], INT32)
        depths[pending := np.arange(len(first))] = DEEPEST_TREE + 1
        for depth in range(1, DEEPEST_TREE + 1):
            is_ready = np.maximum(depths[first[pending]], depths[second[pending]]) < depth
            if not is_ready.any():
                break
            depths[pending[is_ready]], pending = depth, pending[~is_ready]
        if pending.size:
            self.refuse(f"a tree has a cycle, or passes the limit of {DEEPEST_TREE:,} levels.")
        return depths[self.roots.array]

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        if x not in (FLOAT32, FLOAT64):
            raise DataTypeError(f"it needs float32 or float64, not {dtype_name(x)}.")
        return [x]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        self.require_rank(x, "rows, features")
        if not may_be_nonnegative(x[1] - 1 - (last := int(self.features.array.max(initial=-1)))):
            raise ShapeError(f"the trees read {last + 1} features, but {shape_text(x)} has fewer.")
        return [(x[0], self.target_count)]

    def reference(self, x: Array) -> list[Array]:
        totals = np.full((len(x), self.target_count), NEUTRAL[self.combine])
        weights, rows = self.weights.array.astype(x.dtype), np.arange(len(x))[:, None]
        for root in self.roots.array:
            leaves = self._leaves_under(root, x)
            places = rows, self.first_targets.array[leaves, None] + np.arange(weights.shape[1])
            totals[places] = getattr(np, self.combine)(totals[places], weights[leaves])
        return [totals.astype(x.dtype)]

    def _leaves_under(self, root: int, x: Array) -> Array:
        at = np.full(len(x), root)
        while (rows := np.flatnonzero(at >= 0)).size:
            splits = at[rows]
            values = x[rows, self.features.array[splits]]
            is_first = values <= self.thresholds.array[splits]
            is_first |= np.isnan(values) & self.nan_goes_first.array[splits]
            at[rows] = self.children.array[splits, 1 - is_first]
        return ~at

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [None]

    def __repr__(self) -> str:
        return f"TreeEnsemble({self.roots.shape[0]} trees, {self.features.shape[0]} splits)"
