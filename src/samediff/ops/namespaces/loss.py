"""Loss functions."""

from __future__ import annotations

from typing import Literal, TypeAlias

from samediff.graph.contract.calling import Operand
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.nn import losses

Reduction: TypeAlias = Literal["none", "sum", "mean_by_weight", "mean_by_nonzero_weight_count"]
MEAN: Reduction = "mean_by_nonzero_weight_count"


class Loss(Namespace[T]):
    """Loss functions. In a graph, each result becomes one of its loss variables.

    `weights` broadcast to the losses of the elements, and multiply them. `reduction` then keeps
    those ("none"), adds them ("sum"), or divides that sum by the sum of the weights
    ("mean_by_weight") or by how many of them are not zero, which without weights is the mean.
    """

    def _weighted(
        self,
        op: losses.WeightedLoss,
        labels: Operand,
        predictions: Operand,
        weights: Operand,
        reduction: Reduction,
        name: str | None,
    ) -> T:
        return self._apply(op.replace(reduction=reduction), predictions, weights, labels, name=name)

    def absolute_difference(
        self,
        labels: Operand,
        predictions: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        name: str | None = None,
    ) -> T:
        """abs(prediction - label)."""
        return self._weighted(
            losses.AbsoluteDifference(), labels, predictions, weights, reduction, name
        )

    def mean_squared_error(
        self,
        labels: Operand,
        predictions: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        name: str | None = None,
    ) -> T:
        """(prediction - label) ** 2."""
        return self._weighted(
            losses.MeanSquaredError(), labels, predictions, weights, reduction, name
        )

    def mean_pairwise_squared_error(
        self,
        labels: Operand,
        predictions: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        name: str | None = None,
    ) -> T:
        """For each example, the mean over pairs of its elements of (error i - error j) ** 2."""
        return self._weighted(
            losses.MeanPairwiseSquaredError(), labels, predictions, weights, reduction, name
        )

    def huber_loss(
        self,
        labels: Operand,
        predictions: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        delta: float = 1.0,
        name: str | None = None,
    ) -> T:
        """Half the squared error up to `delta`, and a straight line from there on."""
        op = losses.Huber(delta=delta)
        return self._weighted(op, labels, predictions, weights, reduction, name)

    def hinge_loss(
        self,
        labels: Operand,
        predictions: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        name: str | None = None,
    ) -> T:
        """max(0, 1 - (2 * label - 1) * prediction), for labels of 0 and 1."""
        return self._weighted(losses.Hinge(), labels, predictions, weights, reduction, name)

    def cosine_distance(
        self,
        labels: Operand,
        predictions: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        axis: int = -1,
        name: str | None = None,
    ) -> T:
        """1 - the dot product along `axis`, of vectors that already have length 1."""
        op = losses.CosineDistanceLoss(axis=axis)
        return self._weighted(op, labels, predictions, weights, reduction, name)

    def log_loss(
        self,
        labels: Operand,
        predictions: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        epsilon: float = 1e-7,
        name: str | None = None,
    ) -> T:
        """The binary cross-entropy of probabilities, with `epsilon` added inside each logarithm."""
        op = losses.LogLoss(epsilon=epsilon)
        return self._weighted(op, labels, predictions, weights, reduction, name)

    def log_poisson(
        self,
        labels: Operand,
        log_rates: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        full: bool = False,
        name: str | None = None,
    ) -> T:
        """exp(log_rate) - label * log_rate. `full` adds Stirling's approximation of log(label!)."""
        op = losses.LogPoisson(full=full)
        return self._weighted(op, labels, log_rates, weights, reduction, name)

    def sigmoid_cross_entropy(
        self,
        labels: Operand,
        logits: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        label_smoothing: float = 0.0,
        name: str | None = None,
    ) -> T:
        """The binary cross-entropy of sigmoid(logit). Smoothing moves labels towards 0.5."""
        op = losses.SigmoidCrossEntropy(label_smoothing=label_smoothing)
        return self._weighted(op, labels, logits, weights, reduction, name)

    def softmax_cross_entropy(
        self,
        labels: Operand,
        logits: Operand,
        weights: Operand = None,
        *,
        reduction: Reduction = MEAN,
        label_smoothing: float = 0.0,
        name: str | None = None,
    ) -> T:
        """For each example, -sum(labels * log_softmax(logits)) over the last axis.

        Labels are one-hot, or any distribution. Smoothing moves them towards an even one.
        """
        op = losses.SoftmaxCrossEntropy(label_smoothing=label_smoothing)
        return self._weighted(op, labels, logits, weights, reduction, name)

    def sparse_softmax_cross_entropy(
        self,
        logits: Operand,
        labels: Operand,
        *,
        ignore_index: int | None = None,
        reduction: Reduction | Literal["mean"] = "none",
        name: str | None = None,
    ) -> T:
        """For each example, -log_softmax(logits)[label]. Labels are class numbers.

        One that is `ignore_index` gives 0, and is not counted in a "mean", as in PyTorch.
        """
        op = losses.SparseSoftmaxCrossEntropy(ignore_index=ignore_index)
        op = op.replace(reduction=MEAN if reduction == "mean" else reduction)
        return self._apply(op, labels, logits, name=name)

    def weighted_cross_entropy_with_logits(
        self, targets: Operand, logits: Operand, weights: Operand, *, name: str | None = None
    ) -> T:
        """The binary cross-entropy of sigmoid(logit), unreduced, with a weighted positive term."""
        return self._apply(losses.WeightedCrossEntropy(), targets, logits, weights, name=name)

    def l2_loss(self, x: Operand, *, name: str | None = None) -> T:
        """Half the sum of the squares."""
        return self._apply(losses.L2Loss(), x, name=name)
