"""Dense layers, normalisations and losses."""

from __future__ import annotations

from samediff.core.errors import FileError
from samediff.formats.nd4j.table import CUSTOM, OpContext, Translation, alike, plain, translates
from samediff.formats.nd4j.translations.windows import as_vector
from samediff.graph.variable import SDVariable
from samediff.ops.image import pixel_blocks
from samediff.ops.math.statistics import Standardize
from samediff.ops.nn import dense, losses, normalization
from samediff.ops.nn.activations import LogSoftmax, Softmax
from samediff.ops.nn.lrn import LocalResponseNormalization
from samediff.ops.primitives.shapes import move_axis

_WEIGHTED_LOSSES = (
    losses.AbsoluteDifference,
    losses.CosineDistanceLoss,
    losses.Hinge,
    losses.Huber,
    losses.LogLoss,
    losses.LogPoisson,
    losses.MeanSquaredError,
    losses.SigmoidCrossEntropy,
    losses.SoftmaxCrossEntropy,
)
_ALIKE = (
    LocalResponseNormalization,
    dense.ReluLayer,
    losses.L2Loss,
    losses.SparseSoftmaxCrossEntropy,
    losses.WeightedCrossEntropy,
    pixel_blocks.DepthToSpace,
    pixel_blocks.SpaceToDepth,
)
# The ops that only training needs: what they read is what the model predicts.
LOSS_NAMES = frozenset(
    op_class.op_name
    for op_class in (*_WEIGHTED_LOSSES, *_ALIKE)
    if op_class.__module__ == losses.__name__
)


def _weighted(translation: Translation) -> Translation:
    return lambda context, predictions, weights, labels: translation(
        context, predictions, weights.cast_to(predictions.dtype), labels
    )


CUSTOM.update({op_class.op_name: _weighted(alike(op_class)) for op_class in _WEIGHTED_LOSSES})
CUSTOM.update({op_class.op_name: alike(op_class) for op_class in _ALIKE})
CUSTOM.update(
    batch_to_space_nd=plain(pixel_blocks.BatchToSpace()),
    biasadd=lambda context, x, bias: dense.BiasAdd(context.b(0, False))(x, bias),
    log_softmax=lambda context, x: LogSoftmax(context.i(0, -1))(x),
    softmax=lambda context, x: Softmax(context.i(0, -1))(x),
    space_to_batch_nd=plain(pixel_blocks.SpaceToBatch()),
    xw_plus_b=lambda context, x, w, bias: dense.Linear()(x, w, as_vector(bias)),
)


@translates("softmax_cross_entropy_loss_with_logits")
def cross_entropy(context: OpContext, logits: SDVariable, labels: SDVariable) -> SDVariable:
    axis = context.i(0, -1)
    logits, labels = (move_axis(x, axis, -1) for x in (logits, labels))
    return losses.SoftmaxCrossEntropy(losses.LossReduce.NONE)(logits, None, labels)


@translates("batchnorm")
def batch_norm(
    context: OpContext, x: SDVariable, mean: SDVariable, variance: SDVariable, *affine: SDVariable
) -> SDVariable:
    has_gain, has_bias = bool(context.i(0)), bool(context.i(1))
    if len(affine) < has_gain + has_bias:
        raise FileError("it lacks the gain or the bias that it says it has.")
    gain, bias = affine[0] if has_gain else None, affine[has_gain] if has_bias else None
    op = normalization.BatchNorm(axes=context.ints(2) or (-1,), epsilon=context.t(0))
    return op(x, mean, variance, gain, bias)


@translates("layer_norm")
def layer_norm(
    context: OpContext, x: SDVariable, gain: SDVariable, bias: SDVariable | None = None
) -> SDVariable:
    """ND4J's has no epsilon: it gives 0 where all elements are equal."""
    axis = 1 if context.b(0, True) else -1
    y = Standardize(context.axes(None))(x) * dense.along_axes("the gain", gain, x, [axis % x.ndim])
    return y if bias is None else dense.BiasAdd(axis == 1)(y, bias)
