"""Evaluations of scores at every threshold: ROC, precision against recall, and calibration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import ShapeError
from samediff.training.evaluation.base import Evaluator, Tally, picked, ratio
from samediff.training.settings import checked_count


@dataclass(eq=False)
class ROCBinary(Evaluator):
    """A curve for each independent output. An area is one output's, or else the mean.

    Curves are exact, and keep every score. With `threshold_steps`, probabilities are counted
    against that many evenly spaced thresholds, in constant memory.
    """

    threshold_steps: int = 0

    def __post_init__(self) -> None:
        self.threshold_steps = checked_count("threshold_steps", self.threshold_steps, least=0)

    def roc_curve(self, column: int = 0) -> tuple[Array, Array, Array]:
        """False positive rates, true positive rates, and the falling thresholds that give them."""
        thresholds, fp, tp = self._above(column)
        return ratio(fp, fp[-1]), ratio(tp, tp[-1]), thresholds

    def precision_recall_curve(self, column: int = 0) -> tuple[Array, Array, Array]:
        """Precisions, recalls, and the falling thresholds that give them."""
        thresholds, fp, tp = self._above(column)
        return np.nan_to_num(ratio(tp, tp + fp), nan=1), ratio(tp, tp[-1]), thresholds

    def auroc(self, column: int | None = None) -> float:
        curves = map(self.roc_curve, range(self._curve_count))
        return picked(np.array([np.trapezoid(y, x) for x, y, _ in curves]), column)

    def auprc(self, column: int | None = None) -> float:
        curves = map(self.precision_recall_curve, range(self._curve_count))
        return picked(np.array([np.trapezoid(y, x) for y, x, _ in curves]), column)

    def metrics(self) -> dict[str, float]:
        return {"auroc": self.auroc(), "auprc": self.auprc()}

    @property
    def _curve_count(self) -> int:
        return int(self._totals["counts" if self.threshold_steps else "scores"].shape[-1])

    def _above(self, column: int) -> tuple[Array, Array, Array]:
        """Thresholds from infinity down, with the negatives and positives that reach each."""
        picked(np.zeros(self._curve_count), column)  # refuses a column that is not there
        if steps := self.threshold_steps:
            levels, counts = np.arange(steps + 1) / steps, self._totals["counts"][..., column]
        else:
            levels, places = np.unique(self._totals["scores"][:, column], return_inverse=True)
            truths = self._totals["truths"][:, column]
            counts = _histograms(places[:, None], truths[:, None], len(levels))[..., 0]
        fp, tp = np.pad(counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
        return np.append(np.inf, levels[::-1]), fp, tp

    def _tally(self, labels: Array, predictions: Array) -> Tally:
        truths, scores = self._columns(labels, predictions)
        if not (steps := self.threshold_steps):
            return {"scores": scores.copy(), "truths": truths}
        self._require_probabilities(scores)
        places = np.searchsorted(np.arange(steps + 1) / steps, scores, side="right") - 1
        return {"counts": _histograms(places, truths, steps + 1)}

    def _columns(self, labels: Array, predictions: Array) -> tuple[Array, Array]:
        self._require_same_columns(labels, predictions)
        return self._truths(labels), predictions

    def _combined(self, tallies: Sequence[Tally]) -> Tally:
        if self.threshold_steps:
            return super()._combined(tallies)
        return {name: np.concatenate([t[name] for t in tallies]) for name in ("scores", "truths")}


@dataclass(eq=False)
class ROC(ROCBinary):
    """The curve of two classes, from one column of scores for class 1, or two of probabilities."""

    def _columns(self, labels: Array, predictions: Array) -> tuple[Array, Array]:
        if (count := predictions.shape[1]) > 2:
            raise ShapeError(f"ROC is for two classes, not {count}. Use ROCMultiClass.")
        if count == 2:
            self._require_probabilities(predictions)
        return self._classes(labels, 2)[:, None] == 1, predictions[:, -1:]


@dataclass(eq=False)
class ROCMultiClass(ROCBinary):
    """A curve for each class against all the others."""

    def _columns(self, labels: Array, predictions: Array) -> tuple[Array, Array]:
        count = predictions.shape[1]
        return self._classes(labels, count)[:, None] == np.arange(count), predictions


@dataclass(eq=False)
class EvaluationCalibration(Evaluator):
    """Whether predicted probabilities come true as often as they say."""

    reliability_bins: int = 10
    histogram_bins: int = 50

    def __post_init__(self) -> None:
        self.reliability_bins = checked_count("reliability_bins", self.reliability_bins)
        self.histogram_bins = checked_count("histogram_bins", self.histogram_bins)

    def reliability_diagram(self, index: int) -> tuple[Array, Array]:
        """For each bin in use, the mean probability given to a class, and how often it was true."""
        counts, sums = self._of_class("reliability", index), self._of_class("sums", index)
        total = counts.sum(axis=0)
        return ratio(sums.sum(axis=0), total)[total > 0], ratio(counts[1], total)[total > 0]

    def probability_histogram(self, index: int | None = None) -> Array:
        """Counts of the probabilities given to one class, or to all."""
        return np.asarray(self._of_class("probabilities", index).sum(axis=0))

    def residual_histogram(self, index: int | None = None) -> Array:
        """Counts of |label - probability|, for one class or for all."""
        return np.asarray(self._of_class("residuals", index).sum(axis=0))

    def calibration_error(self, index: int | None = None) -> float:
        """The gap between the two sides of the reliability diagram, averaged over examples."""
        counts, sums = self._totals["reliability"], self._totals["sums"]
        gaps = np.abs(sums.sum(axis=0) - counts[1]).sum(axis=0)
        return picked(ratio(gaps, counts.sum(axis=(0, 1))), index)

    def metrics(self) -> dict[str, float]:
        return {"calibration_error": self.calibration_error()}

    def _of_class(self, name: str, index: int | None) -> Array:
        picked(self._totals["columns"], index)  # refuses a class that is not there
        table = self._totals[name]
        return np.asarray(table.sum(axis=-1) if index is None else table[..., index])

    def _tally(self, labels: Array, predictions: Array) -> Tally:
        self._require_probabilities(predictions)
        if labels.shape != predictions.shape:
            count = predictions.shape[1]
            labels = self._classes(labels, count)[:, None] == np.arange(count)
        truths = self._truths(labels)

        def binned(values: Array, bins: int, weights: Array | None = None) -> Array:
            places = np.minimum(values * bins, bins - 1).astype(np.int64)
            return _histograms(places, truths, bins, weights)

        return {
            "reliability": binned(predictions, self.reliability_bins),
            "sums": binned(predictions, self.reliability_bins, predictions.ravel()),
            "probabilities": binned(predictions, self.histogram_bins),
            "residuals": binned(np.abs(truths - predictions), self.histogram_bins),
        }


def _histograms(places: Array, truths: Array, bins: int, weights: Array | None = None) -> Array:
    """Counts as [negative or positive, bin, column]."""
    columns = places.shape[1]
    cells = (truths * bins + places) * columns + np.arange(columns)
    return np.bincount(cells.ravel(), weights, 2 * bins * columns).reshape(2, bins, columns)
