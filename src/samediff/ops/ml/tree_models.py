"""Regressors and classifiers that are made of a `TreeEnsemble`."""

from __future__ import annotations

import math

import numpy as np

from samediff.core.dtypes import FLOAT32, FLOAT64, INT64, STRING, DataType
from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.ml.labels import require_labels
from samediff.ops.ml.lookups import taken
from samediff.ops.ml.scores import Transform, as_rows, for_both_classes, transformed
from samediff.ops.ml.trees import NEUTRAL, TreeEnsemble
from samediff.ops.primitives.logic import where


@op_dataclass
class TreeModel(CompositeOp):
    """`base` is added to the scores: nothing, one number, or one for each target."""

    trees: TreeEnsemble = i_arg(0)
    transform: Transform = i_arg(1)
    base: tuple[float, ...] = t_arg(0)

    def validate(self) -> None:
        if len(self.base) not in (0, 1, count := self.trees.target_count):
            self.refuse(f"{count} targets need as many base values, not {len(self.base)}.")

    def totals(self, x: SDVariable) -> SDVariable:
        totals = self.trees(as_rows(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32))
        neutral = NEUTRAL[self.trees.combine]
        return where(totals.eq(neutral), 0, totals) if neutral else totals

    def with_base(self, totals: SDVariable) -> SDVariable:
        return totals + np.array(self.base, totals.dtype) if self.base else totals


@op_dataclass
class TreeRegressor(TreeModel):
    """[row, target], in float32 unless it `keeps_type`. A target that no leaf reached is 0."""

    op_name = "tree_regressor"

    averages: bool = b_arg(0, default=False)
    keeps_type: bool = b_arg(1, default=False)

    def decompose(self, x: SDVariable) -> SDVariable:
        totals = self.totals(x)
        scores = self.with_base(totals / self.trees.roots.shape[0] if self.averages else totals)
        return transformed(scores, self.transform).cast_to(x.dtype if self.keeps_type else FLOAT32)


@op_dataclass
class TreeClassifier(TreeModel):
    """The likeliest of `labels` for each row, and the float32 scores [row, class].

    Only the classes that are `scored` can win. If that is one of two, its score speaks for the
    second class: as a share if no weight is negative, and otherwise by its sign. The trees may
    then have that one target alone.
    """

    op_name = "tree_classifier"

    labels: DynamicCustomOp = i_arg(2)
    scored: tuple[int, ...] = i_arg(3)

    def validate(self) -> None:
        super().validate()
        classes, targets = len(require_labels(self, self.labels)), self.trees.target_count
        fits = classes == targets or (classes, targets) == (2, 1)
        if not (fits and self.scored and all(0 <= target < targets for target in self.scored)):
            self.refuse(f"the trees' {targets} targets do not fit {classes} labels.")

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [getattr(self.labels, "dtype", STRING), FLOAT32]

    def decompose(self, x: SDVariable) -> list[SDVariable]:
        scores, (labels,) = self.with_base(self.totals(x)), self.labels.reference()
        is_share = bool((self.trees.weights.array >= 0).all())
        if len(labels) == 2 and len(self.scored) == 1:
            winners = (scores[:, self.scored[0]] > 0.5 * is_share).cast_to(INT64)
        elif len(self.scored) == len(labels):
            winners = scores.argmax(1)
        else:
            is_scored = np.isin(np.arange(len(labels)), self.scored)
            winners = where(is_scored, scores, -math.inf).argmax(1)
        if self.trees.target_count < len(labels):
            scores = for_both_classes(scores, self.transform, is_share)
        else:
            scores = transformed(scores, self.transform)
        return [taken(labels, winners), scores.cast_to(FLOAT32)]
