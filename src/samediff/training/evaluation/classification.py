"""Evaluations that count right and wrong decisions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError
from samediff.training.evaluation.base import Evaluator, Tally, picked, ratio
from samediff.training.settings import checked_count

_MOST_CLASSES_SHOWN = 20


class Counts(NamedTuple):
    """True and false positives and negatives, for each class or output."""

    tp: Array
    fp: Array
    fn: Array
    tn: Array


@dataclass(eq=False)
class Decisions(Evaluator):
    """Each metric is for one class or output; or with none named, the mean where it is defined."""

    def counts(self) -> Counts:
        raise NotImplementedError

    def precision(self, index: int | None = None) -> float:
        tp, fp, _, _ = self.counts()
        return self._picked(ratio(tp, tp + fp), index)

    def recall(self, index: int | None = None) -> float:
        tp, _, fn, _ = self.counts()
        return self._picked(ratio(tp, tp + fn), index)

    def f1(self, index: int | None = None) -> float:
        tp, fp, fn, _ = self.counts()
        return self._picked(ratio(2 * tp, 2 * tp + fp + fn), index)

    def g_measure(self, index: int | None = None) -> float:
        """The geometric mean of precision and recall."""
        tp, fp, fn, _ = self.counts()
        return self._picked(np.sqrt(ratio(tp, tp + fp) * ratio(tp, tp + fn)), index)

    def matthews_correlation(self, index: int | None = None) -> float:
        tp, fp, fn, tn = (count.astype(np.float64) for count in self.counts())
        spread = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        return self._picked(ratio(tp * tn - fp * fn, spread), index)

    def false_alarm_rate(self, index: int | None = None) -> float:
        """The mean of the false positive rate and the false negative rate."""
        tp, fp, fn, tn = self.counts()
        return self._picked((ratio(fp, fp + tn) + ratio(fn, fn + tp)) / 2, index)

    def accuracy(self) -> float:
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        measures = (self.accuracy, self.precision, self.recall, self.f1)
        return {measure.__name__: measure() for measure in measures}

    def _picked(self, values: Array, index: int | None) -> float:
        return picked(values, index)


@dataclass(eq=False)
class Evaluation(Decisions):
    """One class for each example. Labels are class numbers or one-hot rows.

    Predictions are scores for each class, or one column with the probability of class 1. With two
    classes, the metrics are by default those of class 1.
    """

    top_n: int = 1
    class_names: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.top_n, self.class_names = checked_count("top_n", self.top_n), tuple(self.class_names)

    @property
    def confusion_matrix(self) -> Array:
        """Counts, with a row for each true class and a column for each predicted one."""
        count = max(len(self._totals["columns"]), 2)
        matrix = np.zeros(count * count, np.int64)
        matrix[self._totals["cells"].astype(np.int64)] = self._totals["counts"]
        return matrix.reshape(count, count)

    def counts(self) -> Counts:
        count, totals = max(len(self._totals["columns"]), 2), self._totals
        actual, predicted = np.divmod(totals["cells"].astype(np.int64), count)

        def per_class(classes: Array, numbers: Array) -> Array:
            return np.bincount(classes, numbers, count).astype(np.int64)

        tp = per_class(actual, totals["counts"] * (actual == predicted))
        fp, fn = (per_class(classes, totals["counts"]) - tp for classes in (predicted, actual))
        return Counts(tp, fp, fn, totals["counts"].sum() - tp - fp - fn)

    def accuracy(self) -> float:
        return float(ratio(self.counts().tp.sum(), self._totals["counts"].sum()))

    def top_n_accuracy(self) -> float:
        return float(ratio(self._totals["in_top"], self._totals["counts"].sum()))

    def metrics(self) -> dict[str, float]:
        top = {f"top_{self.top_n}_accuracy": self.top_n_accuracy()} if self.top_n > 1 else {}
        return super().metrics() | top

    def stats(self) -> str:
        count = len(self.counts().tp)
        if count > _MOST_CLASSES_SHOWN:
            return super().stats()
        names = self.class_names or list(map(str, range(count)))
        width = max(map(len, names))
        rows = (
            f"{name:>{width}} " + "".join(f"{n:>7}" for n in row)
            for name, row in zip(names, self.confusion_matrix)
        )
        return "\n".join([super().stats(), "", "True classes down, predicted ones across:", *rows])

    def _tally(self, labels: Array, predictions: Array) -> Tally:
        if predictions.shape[1] == 1:
            self._require_probabilities(predictions)
            predictions = np.hstack([1 - predictions, predictions])
        count = predictions.shape[1]
        if self.class_names and len(self.class_names) != count:
            raise ArgumentError(f"there are {len(self.class_names)} names for {count} classes.")
        actual = self._classes(labels, count)
        own = np.take_along_axis(predictions, actual[:, None], axis=1)
        # A tie goes to the lower class, as in argmax.
        ahead = (predictions > own) | ((predictions == own) & (np.arange(count) < actual[:, None]))
        # Only the cells in use are kept: a vocabulary's whole matrix would take gigabytes.
        cells, counts = np.unique(actual * count + predictions.argmax(axis=1), return_counts=True)
        return {"cells": cells, "counts": counts, "in_top": np.sum(ahead.sum(axis=1) < self.top_n)}

    def _combined(self, tallies: Sequence[Tally]) -> Tally:
        cells, places = np.unique(
            np.concatenate([t["cells"] for t in tallies]), return_inverse=True
        )
        counts = np.bincount(places, np.concatenate([t["counts"] for t in tallies]))
        in_top = np.sum([t["in_top"] for t in tallies])
        return {"cells": cells, "counts": counts.astype(np.int64), "in_top": in_top}

    def _picked(self, values: Array, index: int | None) -> float:
        return picked(values, 1 if index is None and len(values) == 2 else index)


@dataclass(eq=False)
class EvaluationBinary(Decisions):
    """Independent yes-or-no outputs, each yes if above `threshold`. For logits, set that to 0."""

    threshold: float = 0.5

    def counts(self) -> Counts:
        return Counts(*self._totals["counts"])

    def accuracy(self, index: int | None = None) -> float:
        tp, fp, fn, tn = self.counts()
        return picked(ratio(tp + tn, tp + fp + fn + tn), index)

    def _tally(self, labels: Array, predictions: Array) -> Tally:
        self._require_same_columns(labels, predictions)
        if self.threshold == 0.5:
            # A runtime's sigmoid may end a rounding error beyond 0 or 1.
            self._require_probabilities(predictions.round(6), "For logits, pass threshold=0.")
        actual, said = self._truths(labels), predictions > self.threshold
        cases = [actual & said, ~actual & said, actual & ~said, ~actual & ~said]
        return {"counts": np.sum(cases, axis=1)}
