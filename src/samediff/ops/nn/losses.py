"""Loss functions. The weighted ones take (predictions, weights, labels), as ND4J's do."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import ClassVar

from samediff.core.checks import shape_text
from samediff.core.dtypes import INT64, Array, is_float
from samediff.core.errors import DataTypeError, IndexRangeError, ShapeError
from samediff.graph.contract.arguments import i_arg, t_arg
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_number, dim_product
from samediff.ops.nn.activations import LogSoftmax, Relu, Softplus
from samediff.ops.nn.labels import CheckedLabels
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.transcendental import exp, log
from samediff.ops.shape_checks import may_broadcast, require_shape
from samediff.ops.widening import FloatLayer


class LossReduce(enum.Enum):
    """What becomes of the weighted losses of the elements."""

    NONE = 0
    SUM = 1
    MEAN_BY_WEIGHT = 2  # their sum, over that of the weights
    MEAN_BY_NONZERO_WEIGHT_COUNT = 3  # their sum, over the count of the weights that are not 0


def _quotient_or_zero(total: SDVariable, divisor: SDVariable) -> SDVariable:
    return where(divisor.eq(0), 0, total / where(divisor.eq(0), 1, divisor))


def _reduced(losses: SDVariable, weights: SDVariable | None, reduction: LossReduce) -> SDVariable:
    """The `losses` are weighted already."""
    if reduction is LossReduce.NONE:
        return losses
    if reduction is LossReduce.SUM:
        return losses.sum()
    if weights is None:
        return losses.sum() / maximum(as_number(dim_product(losses.sizes), losses), 1)
    if reduction is LossReduce.MEAN_BY_NONZERO_WEIGHT_COUNT:
        weights = weights.neq(0).cast_to(weights.dtype)
    return _quotient_or_zero(losses.sum(), weights.sum())


@op_dataclass
class WeightedLoss(FloatLayer):
    """A loss for each element or example, times weights that broadcast to those, then reduced.

    Weights may be absent. Labels are cast to the type of the predictions. A mean of nothing is 0.
    """

    is_loss = True
    setting_inputs = (1, 2)
    same_type_inputs = (0, 1)
    # Labels lie from 0 to this. With None they are any numbers, and may swap with the predictions.
    highest_label: ClassVar[float | None] = None

    reduction: LossReduce = i_arg(0, default=LossReduce.MEAN_BY_NONZERO_WEIGHT_COUNT)

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        raise NotImplementedError

    def decompose(
        self, predictions: SDVariable, weights: SDVariable | None, labels: SDVariable
    ) -> SDVariable:
        require_shape("the labels", labels, *predictions.dims, layout="as the predictions")
        labels = labels.cast_to(predictions.dtype).reshape(predictions.sizes)
        losses = self.losses(predictions, labels)
        weights = None if weights is None else self._spread(weights, losses)
        if self.highest_label is not None:
            losses = self.losses(predictions, CheckedLabels(self.highest_label)(labels, weights))
        if weights is not None:
            losses = losses * weights
        return _reduced(losses, weights, self.reduction)

    def _spread(self, weights: SDVariable, losses: SDVariable) -> SDVariable:
        if weights.ndim == losses.ndim + 1 and weights.dims[-1] == 1:
            weights = weights.squeeze(-1)
        if not may_broadcast(weights.dims, losses.dims):
            raise ShapeError(
                f"the weights {shape_text(weights.dims)} must broadcast to the losses "
                f"{shape_text(losses.dims)}. To weigh whole examples, add axes of size 1."
            )
        return weights.broadcast_to(losses.sizes)


class AbsoluteDifference(WeightedLoss):
    """abs(prediction - label)."""

    op_name = "absolute_difference_loss"

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        return abs(predictions - labels)


class MeanSquaredError(WeightedLoss):
    """(prediction - label) ** 2."""

    op_name = "mean_sqerr_loss"

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        error = predictions - labels
        return error * error


class MeanPairwiseSquaredError(WeightedLoss):
    """For each example, the mean over pairs of its elements of (error i - error j) ** 2.

    The losses keep the other axes, with size 1. A vector of weights has one for each example.
    """

    op_name = "mean_pairwssqerr_loss"

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        self.require_axis(0, predictions.dims)
        error, axes = predictions - labels, range(1, predictions.ndim)
        centred = error - error.mean(axes, keepdims=True)
        count = as_number(dim_product(error.sizes[1:]), error)
        return 2 * (centred * centred).sum(axes, keepdims=True) / maximum(count - 1, 1)

    def _spread(self, weights: SDVariable, losses: SDVariable) -> SDVariable:
        if weights.ndim == 1:  # one for each example
            weights = weights.reshape([weights.dim(0)] + [1] * (losses.ndim - 1))
        return super()._spread(weights, losses)


@op_dataclass
class Huber(WeightedLoss):
    """Half the squared error up to `delta`, and a straight line from there on."""

    op_name = "huber_loss"

    delta: float = t_arg(0, default=1.0)

    def validate(self) -> None:
        self.require_at_least(0, "delta")

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        error = predictions - labels
        line = self.delta * (abs(error) - self.delta / 2)
        return where(abs(error) <= self.delta, 0.5 * error * error, line)


class Hinge(WeightedLoss):
    """max(0, 1 - (2 * label - 1) * prediction), for labels of 0 and 1."""

    op_name = "hinge_loss"
    highest_label = 1

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        return Relu()(1 - (2 * labels - 1) * predictions)


@op_dataclass
class CosineDistanceLoss(WeightedLoss):
    """1 - the dot product of unit vectors that lie along `axis`, which stays with size 1."""

    op_name = "cosine_distance_loss"

    axis: int = i_arg(1, default=-1)

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        return 1 - (predictions * labels).sum(self.axis, keepdims=True)


@op_dataclass
class LogLoss(WeightedLoss):
    """The binary cross-entropy of probabilities, with `epsilon` added inside each logarithm."""

    op_name = "log_loss"
    highest_label = 1

    epsilon: float = t_arg(0, default=1e-7)

    def validate(self) -> None:
        self.require_at_least(0, "epsilon")

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        hit, miss = log(predictions + self.epsilon), log(1 - predictions + self.epsilon)
        return -labels * hit - (1 - labels) * miss


@op_dataclass
class LogPoisson(WeightedLoss):
    """exp(p) - label * p, for the logarithm p of a rate.

    `full` adds Stirling's approximation of log(label!) where the label is above 1.
    """

    op_name = "log_poisson_loss"
    highest_label = math.inf

    full: bool = i_arg(1, default=False)

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        losses = exp(predictions) - labels * predictions
        if not self.full:
            return losses
        count = maximum(labels, 1)
        stirling = count * log(count) - count + 0.5 * log(2 * math.pi * count)
        return losses + where(labels > 1, stirling, 0)


@op_dataclass
class CrossEntropy(WeightedLoss):
    """`label_smoothing` moves that share of each label to an even split over the classes."""

    highest_label = 1

    label_smoothing: float = t_arg(0, default=0.0)

    def validate(self) -> None:
        if not 0 <= self.label_smoothing <= 1:
            self.refuse(f"label_smoothing must lie between 0 and 1, not {self.label_smoothing}.")

    def smoothed(self, labels: SDVariable, classes: SDVariable | int) -> SDVariable:
        share = self.label_smoothing
        return labels * (1 - share) + share / classes if share else labels


class SigmoidCrossEntropy(CrossEntropy):
    """The binary cross-entropy of sigmoid(logit)."""

    op_name = "sigm_cross_entropy_loss"

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        # Each side has its own term, so that a confident, right answer keeps its small loss.
        labels = self.smoothed(labels, 2)
        return labels * Softplus()(-predictions) + (1 - labels) * Softplus()(predictions)


class SoftmaxCrossEntropy(CrossEntropy):
    """For each example, -sum(labels * log_softmax(logits)) over the last axis."""

    op_name = "softmax_cross_entropy_loss"

    def losses(self, predictions: SDVariable, labels: SDVariable) -> SDVariable:
        logs = LogSoftmax()(predictions)
        labels = self.smoothed(labels, as_number(labels.dim(-1), labels))
        # A class that a logit of -inf rules out costs nothing unless it is the label.
        return -(labels * where(labels.eq(0) & logs.eq(-math.inf), 0, logs)).sum(-1)


@op_dataclass
class SparseSoftmaxCrossEntropy(FloatLayer):
    """For each example, -log_softmax(logits)[label]. A label that is no class is an error.

    An example whose label is `ignore_index` gives 0, and does not count in a mean.
    """

    op_name = "sparse_softmax_cross_entropy_loss_with_logits"
    is_loss = True
    same_type_inputs = (1,)

    reduction: LossReduce = i_arg(0, default=LossReduce.NONE)
    ignore_index: int | None = i_arg(1, default=None)

    def decompose(self, labels: SDVariable, logits: SDVariable) -> SDVariable:
        if is_float(labels.dtype):
            raise DataTypeError(
                f"it needs integers as labels, not {labels.dtype}. Pass the logits first, "
                "and then the class numbers."
            )
        self.require_integer(labels.dtype)
        axis = self.require_axis(-1, logits.dims)
        require_shape(
            "the labels", labels, *logits.dims[:-1], layout="the logits' without the last"
        )
        labels = labels.cast_to(INT64)
        if self.ignore_index is None:
            return _reduced(self._losses(labels, logits, axis), None, self.reduction)
        counts = labels.neq(self.ignore_index)
        losses = where(counts, self._losses(where(counts, labels, 0), logits, axis), 0)
        return _reduced(losses, counts.cast_to(losses.dtype), self.reduction)

    @staticmethod
    def _losses(labels: SDVariable, logits: SDVariable, axis: int) -> SDVariable:
        # Gather would count a negative label from the end; this puts it out of range.
        labels = where(labels < 0, labels - logits.dim(axis), labels)
        return -Gather(axis, batch_axes=axis)(LogSoftmax()(logits), labels)

    def reference(self, labels: Array, logits: Array) -> Sequence[Array]:
        try:
            return super().reference(labels, logits)
        except IndexRangeError:  # which shows a negative label as moved, and advises negative ones
            classes = logits.shape[-1]
            wrong = labels[((labels < 0) | (labels >= classes)) & (labels != self.ignore_index)][0]
            raise IndexRangeError(
                f"the label {wrong} is no index of the {classes} classes. Use 0 to {classes - 1}, "
                "or pass it as ignore_index."
            ) from None


class WeightedCrossEntropy(FloatLayer):
    """The binary cross-entropy of sigmoid(logit), with the positive term times `weights`."""

    op_name = "weighted_cross_entropy_with_logits"
    setting_inputs = (0, 2)
    is_loss = True
    same_type_inputs = (1, 2)

    def decompose(self, targets: SDVariable, logits: SDVariable, weights: SDVariable) -> SDVariable:
        require_shape("the targets", targets, *logits.dims, layout="as the logits")
        targets = CheckedLabels()(targets.cast_to(logits.dtype))
        return weights * targets * Softplus()(-logits) + (1 - targets) * Softplus()(logits)


class L2Loss(FloatLayer):
    """Half the sum of the squares."""

    op_name = "l2_loss"
    is_loss = True

    def decompose(self, x: SDVariable) -> SDVariable:
        return 0.5 * (x * x).sum()
