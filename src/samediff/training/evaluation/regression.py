"""Evaluations of real-valued predictions, and of the user's own design."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import UnsupportedError
from samediff.training.evaluation.base import Evaluator, Tally, picked, ratio


@dataclass(eq=False)
class RegressionEvaluation(Evaluator):
    """Each metric is for one column; or with none named, the mean over the columns."""

    def mean_squared_error(self, column: int | None = None) -> float:
        return picked(self._mean("squared"), column)

    def mean_absolute_error(self, column: int | None = None) -> float:
        return picked(self._mean("absolute"), column)

    def root_mean_squared_error(self, column: int | None = None) -> float:
        return picked(np.sqrt(self._mean("squared")), column)

    def relative_squared_error(self, column: int | None = None) -> float:
        """The squared error, as a share of that of always predicting the mean."""
        return picked(ratio(self._totals["squared"], self._totals["scatter"][0, 0]), column)

    def r_squared(self, column: int | None = None) -> float:
        return 1 - self.relative_squared_error(column)

    def pearson_correlation(self, column: int | None = None) -> float:
        scatter = self._totals["scatter"]
        return picked(ratio(scatter[0, 1], np.sqrt(scatter[0, 0] * scatter[1, 1])), column)

    def metrics(self) -> dict[str, float]:
        return {
            "mse": self.mean_squared_error(),
            "mae": self.mean_absolute_error(),
            "rmse": self.root_mean_squared_error(),
            "pearson": self.pearson_correlation(),
            "r2": self.r_squared(),
        }

    def _mean(self, name: str) -> Array:
        return ratio(self._totals[name], self._totals["count"])

    def _tally(self, labels: Array, predictions: Array) -> Tally:
        self._require_same_columns(labels, predictions)
        both, error = np.stack([labels, predictions]), predictions - labels
        mean = both.sum(axis=1) / max(len(labels), 1)
        centred = both - mean[:, None]
        return {
            "count": np.array(len(labels)),
            "squared": np.square(error).sum(axis=0),
            "absolute": np.abs(error).sum(axis=0),
            "mean": mean,
            "scatter": np.einsum("anc,bnc->abc", centred, centred),
        }

    def _combined(self, tallies: Sequence[Tally]) -> Tally:
        # Scatter about the mean, unlike a sum of squares, survives values far from zero.
        totals = super()._combined(tallies)
        counts, means = (np.array([t[name] for t in tallies]) for name in ("count", "mean"))
        totals["mean"] = np.tensordot(counts, means, 1) / max(counts.sum(), 1)
        offsets = means - totals["mean"]
        totals["scatter"] += np.einsum("t,tac,tbc->abc", counts, offsets, offsets)
        return totals


@dataclass(eq=False)
class CustomEvaluation(Evaluator):
    """The mean over examples of `function(labels, predictions)`.

    The function gets matrices with one example a row, and returns each row's value or their mean.
    """

    function: Callable[[Array, Array], Array | float]
    name: str = "custom"

    def value(self) -> float:
        return float(ratio(self._totals["sum"], self._totals["count"]))

    def metrics(self) -> dict[str, float]:
        return {self.name: self.value()}

    def to_json(self) -> str:
        raise UnsupportedError("a function cannot be written as JSON. Save its metrics() instead.")

    def _tally(self, labels: Array, predictions: Array) -> Tally:
        mean = np.mean(self.function(labels, predictions)) if len(labels) else 0.0
        return {"count": np.array(len(labels)), "sum": np.array(mean * len(labels))}
