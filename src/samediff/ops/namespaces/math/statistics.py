"""Statistics and distances. Without an `axis`, they take in every element."""

from __future__ import annotations

import operator

from samediff.graph.contract.calling import Operand
from samediff.graph.variable import Axes, SDVariable, searching
from samediff.ops.math import distances, segments, statistics
from samediff.ops.namespaces.arguments import Condition, axes_of, mask_of
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.primitives import logic, reductions


class Statistics(Namespace[T]):
    """Statistics and distances. Without an `axis`, they take in every element."""

    def amax(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The largest magnitude."""
        return self._apply(statistics.NormMax(axes_of(axis), keepdims), x, name=name)

    def amin(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The smallest magnitude."""
        return self._apply_after(abs, reductions.ReduceMin(axes_of(axis), keepdims), x, name=name)

    def amean(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The mean magnitude."""
        return self._apply_after(abs, reductions.ReduceMean(axes_of(axis), keepdims), x, name=name)

    def asum(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The sum of magnitudes."""
        return self._apply(statistics.Norm1(axes_of(axis), keepdims), x, name=name)

    def iamax(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The int64 index of the largest magnitude."""
        return self._apply_after(abs, searching(reductions.ArgMax(), axis, keepdims), x, name=name)

    def iamin(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The int64 index of the smallest magnitude."""
        return self._apply_after(abs, searching(reductions.ArgMin(), axis, keepdims), x, name=name)

    def first_index(
        self,
        x: Operand,
        condition: Condition,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """The int64 index of the first element that meets the condition, or -1 if none does."""
        op = searching(statistics.FirstTrue(), axis, keepdims)
        return self._apply_after(mask_of(condition), op, x, name=name)

    def last_index(
        self,
        x: Operand,
        condition: Condition,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """The int64 index of the last element that meets the condition, or -1 if none does."""
        op = searching(statistics.FirstTrue(last=True), axis, keepdims)
        return self._apply_after(mask_of(condition), op, x, name=name)

    def count_non_zero(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """How many elements are not zero, as int64."""
        return self._apply(statistics.CountNonZero(axes_of(axis), keepdims), x, name=name)

    def count_zero(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """How many elements are zero, as int64."""
        op = statistics.CountNonZero(axes_of(axis), keepdims)
        return self._apply_after(lambda x: x.eq(0), op, x, name=name)

    def zero_fraction(self, x: Operand, *, name: str | None = None) -> T:
        """The share of the elements that are zero."""
        return self._apply(statistics.ZeroFraction(), x, name=name)

    def is_max(self, x: Operand, axis: Axes = None, *, name: str | None = None) -> T:
        """Whether each element equals the largest."""
        return self._apply_after(lambda x: (x, x.max(axis, True)), logic.Equal(), x, name=name)

    def is_non_decreasing(self, x: Operand, *, name: str | None = None) -> T:
        """Whether no element, in row-major order, is below the one before."""
        return self._apply_after(
            lambda x: operator.le(*_neighbours(x)), statistics.ReduceAll(), x, name=name
        )

    def is_strictly_increasing(self, x: Operand, *, name: str | None = None) -> T:
        """Whether each element, in row-major order, is above the one before."""
        return self._apply_after(
            lambda x: operator.lt(*_neighbours(x)), statistics.ReduceAll(), x, name=name
        )

    def log_sum_exp(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """log(sum(exp(x))), without overflow."""
        return self._apply(statistics.LogSumExp(axes_of(axis), keepdims), x, name=name)

    def entropy(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """-sum(x log x), in which 0 log 0 is 0."""
        return self._apply(statistics.Entropy(axes_of(axis), keepdims), x, name=name)

    def shannon_entropy(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The entropy in bits."""
        return self._apply(statistics.ShannonEntropy(axes_of(axis), keepdims), x, name=name)

    def log_entropy(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The logarithm of the entropy."""
        return self._apply(statistics.LogEntropy(axes_of(axis), keepdims), x, name=name)

    def moments(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> tuple[T, T]:
        """The mean, and the variance without a correction of its bias."""
        mean, variance = self._apply_all(statistics.Moments(axes_of(axis), keepdims), x, name=name)
        return mean, variance

    def normalize_moments(
        self,
        count: Operand,
        total: Operand,
        squares: Operand,
        shift: float = 0.0,
        *,
        name: str | None = None,
    ) -> tuple[T, T]:
        """The mean and the variance, from a count and the sums of x - shift and of its square."""
        op = statistics.NormalizeMoments(shift)
        mean, variance = self._apply_all(op, count, total, squares, name=name)
        return mean, variance

    def standardize(self, x: Operand, axis: Axes = None, *, name: str | None = None) -> T:
        """(x - mean) / standard deviation. Where all elements are equal, it gives 0."""
        return self._apply(statistics.Standardize(axes_of(axis)), x, name=name)

    def clip_by_norm(
        self, x: Operand, limit: float, axis: Axes = None, *, name: str | None = None
    ) -> T:
        """x, scaled down where its Euclidean norm is above `limit`."""
        return self._apply(statistics.ClipByNorm(limit, axes_of(axis)), x, name=name)

    def clip_by_avg_norm(
        self, x: Operand, limit: float, axis: Axes = None, *, name: str | None = None
    ) -> T:
        """x, scaled down where its Euclidean norm over its count of elements is above `limit`."""
        return self._apply(statistics.ClipByAverageNorm(limit, axes_of(axis)), x, name=name)

    def cosine_similarity(
        self,
        x: Operand,
        y: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """The cosine of the angle between x and y."""
        return self._apply(distances.CosineSimilarity(axes_of(axis), keepdims), x, y, name=name)

    def cosine_distance(
        self,
        x: Operand,
        y: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """1 less the cosine similarity."""
        return self._apply(distances.CosineDistance(axes_of(axis), keepdims), x, y, name=name)

    def euclidean_distance(
        self,
        x: Operand,
        y: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """sqrt(sum((x - y) ** 2))."""
        return self._apply(distances.EuclideanDistance(axes_of(axis), keepdims), x, y, name=name)

    def manhattan_distance(
        self,
        x: Operand,
        y: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """sum(|x - y|)."""
        return self._apply(distances.ManhattanDistance(axes_of(axis), keepdims), x, y, name=name)

    def hamming_distance(
        self,
        x: Operand,
        y: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """How many elements differ, as int64."""
        return self._apply(distances.HammingDistance(axes_of(axis), keepdims), x, y, name=name)

    def jaccard_distance(
        self,
        x: Operand,
        y: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """1 - sum(min(x, y)) / sum(max(x, y))."""
        return self._apply(distances.JaccardDistance(axes_of(axis), keepdims), x, y, name=name)

    def confusion_matrix(
        self,
        labels: Operand,
        predictions: Operand,
        num_classes: Operand = None,
        weights: Operand = None,
        *,
        name: str | None = None,
    ) -> T:
        """How often each label (row) met each prediction (column), or the sum of their weights.

        Without `num_classes`, the largest class that occurs is the last.
        """
        op = segments.ConfusionMatrix()
        return self._apply(op, labels, predictions, num_classes, weights, name=name)


def _neighbours(x: SDVariable) -> tuple[SDVariable, SDVariable]:
    flat = x.reshape(-1)
    return flat[:-1], flat[1:]
