"""Pulling weights towards zero, before the updater or after it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from samediff.graph.variable import SDVariable
from samediff.ops.primitives.arithmetic import Sign
from samediff.training.updaters.schedules import Scheduled, WithSchedules


@dataclass(frozen=True)
class Regularization(WithSchedules):
    """Adds `coefficient * pull(w)` to a weight's gradient, or else to its update.

    Weights with fewer axes than `least_rank` are left alone: 2 spares biases and norms' scales.
    """

    _plumbing = (
        *WithSchedules._plumbing,
        "joins_gradient",
        "score_name",
        "scale",
        "pull",
        "penalty",
    )
    scheduled_fields = ("coefficient",)
    joins_gradient: ClassVar[bool] = True
    score_name: ClassVar[str]

    coefficient: Scheduled
    least_rank: int = field(default=0, kw_only=True)

    def validate(self) -> None:
        self._require_counts("least_rank", least=0)

    def scale(self, learning_rate: float) -> float:
        """What the coefficient is multiplied by in a step."""
        return 1.0

    def pull(self, w: SDVariable) -> SDVariable:
        return w

    def penalty(self, w: Any) -> Any:
        """The score of a variable or an array, at a coefficient of 1."""
        return (w * w).sum() / 2


@dataclass(frozen=True)
class L1Regularization(Regularization):
    """Adds coefficient * sign(w) to the gradient."""

    score_name = "l1"

    def pull(self, w: SDVariable) -> SDVariable:
        return Sign()(w)

    def penalty(self, w: Any) -> Any:
        return abs(w).sum()


@dataclass(frozen=True)
class L2Regularization(Regularization):
    """Adds coefficient * w to the gradient."""

    score_name = "l2"


@dataclass(frozen=True)
class WeightDecay(Regularization):
    """Adds coefficient * w to the update, times the learning rate unless told otherwise."""

    joins_gradient = False
    score_name = "weight_decay"

    apply_learning_rate: bool = True

    def scale(self, learning_rate: float) -> float:
        return learning_rate if self.apply_learning_rate else 1.0
