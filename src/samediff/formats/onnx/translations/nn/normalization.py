"""Normalisations."""

from __future__ import annotations

from samediff.core.dtypes import working_type
from samediff.core.errors import ArgumentError
from samediff.core.limits import MOST_AXES
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.onnx.translations.operands import along
from samediff.formats.operands import Ints, axis_of
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.math.statistics import StandardDeviation, scale_for_squares
from samediff.ops.nn.normalization import (
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    RmsNorm,
    TrackingBatchNorm,
    moments,
)
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.transcendental import sqrt
from samediff.ops.widening import widened


@translation("BatchNormalization")
def batch_normalization(
    x: SDVariable,
    scale: SDVariable,
    bias: SDVariable,
    mean: SDVariable,
    variance: SDVariable,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    output_count: int,
) -> list[SDVariable]:
    """Before opset 14, asking for the statistics is what asks for training."""
    if x.shape is not None and x.ndim == 1:  # one channel
        y, *statistics = batch_normalization(
            x.expand_dims(1),
            scale,
            bias,
            mean,
            variance,
            output_count=output_count,
            epsilon=epsilon,
            momentum=momentum,
            training_mode=training_mode,
        )
        return [y.squeeze(1), *statistics]
    axes = (1,) if spatial else tuple(range(1, x.ndim))
    if not training_mode and output_count == 1:
        return [BatchNorm(axes=axes, epsilon=epsilon)(x, mean, variance, scale, bias)]
    op = TrackingBatchNorm(axes=axes, epsilon=epsilon, momentum=momentum, unbiased=False)
    saved = moments(x, [axis for axis in range(x.ndim) if axis not in axes])
    results = op.outputs(x, mean, variance, scale, bias, x.graph.literal(True))
    return results + [statistic.reshape(mean.sizes) for statistic in saved]


@equivalent("InstanceNormalization")
def instance_normalization(*, epsilon: float = 1e-5) -> DynamicCustomOp:
    return InstanceNorm(epsilon=epsilon)


@equivalent("GroupNormalization", since=21)
def group_normalization(
    *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> DynamicCustomOp:
    """`stash_type` asks for a least precision, and ours is never below float32."""
    return GroupNorm(groups=num_groups, epsilon=epsilon)


@translation("GroupNormalization")
def group_normalization_by_group(
    x: SDVariable, scale: SDVariable, bias: SDVariable, *, num_groups: int, epsilon: float = 1e-5
) -> SDVariable:
    """Before opset 21, the scale and the bias have an entry for each group."""
    grouped = GroupNorm(groups=num_groups, epsilon=epsilon)(x).reshape(x.dim(0), num_groups, -1)
    return (grouped * along(scale, 1, grouped) + along(bias, 1, grouped)).reshape(x.sizes)


@equivalent("LayerNormalization", since=17)
def plain_layer_normalization(
    *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> DynamicCustomOp | None:
    return (
        LayerNorm(axes=tuple(range(axis, 0)), epsilon=epsilon) if -MOST_AXES <= axis < 0 else None
    )


@translation("LayerNormalization")
def layer_normalization(
    x: SDVariable,
    scale: SDVariable,
    bias: SDVariable | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[SDVariable]:
    """Before opset 17 it is ONNX Runtime's op, whose result has the type of `scale`."""
    op = LayerNorm(axes=tuple(range(axis_of(x, axis), x.ndim)), epsilon=epsilon)
    mean = widened(x).mean(op.axes, keepdims=True)
    statistics = mean, op.inverse_deviation(widened(x) - mean, op.axes)
    wide = x.cast_to(scale.dtype) if scale.dtype.itemsize > x.dtype.itemsize else x
    y = op(wide, scale, bias).cast_to(scale.dtype)
    return [y, *(value.cast_to(dtype_from_onnx(stash_type)) for value in statistics)]


@translation("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: SDVariable, scale: SDVariable, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[SDVariable]:
    op = RmsNorm(axes=tuple(range(axis_of(x, axis), x.ndim)), epsilon=epsilon)
    wide = x.cast_to(working_type(x.dtype))
    inverse = op.inverse_deviation(wide, op.axes)
    y = op(wide, scale.cast_to(wide.dtype))
    return [y.cast_to(scale.dtype), inverse.cast_to(dtype_from_onnx(stash_type))]


@translation("MeanVarianceNormalization")
def mean_variance_normalization(
    x: SDVariable, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> SDVariable:
    """Before opset 29, its function body takes only float32, and cancels beside a large mean."""
    wide = x.cast_to(working_type(x.dtype))
    axes = tuple(axes or range(x.ndim))
    deviation = StandardDeviation(axes, True)(wide)
    return ((wide - wide.mean(axes, keepdims=True)) / (deviation + epsilon)).cast_to(x.dtype)


@translation("LpNormalization")
def lp_normalization(x: SDVariable, *, axis: int = -1, p: int = 2) -> SDVariable:
    if p not in (1, 2):
        raise ArgumentError(f"p must be 1 or 2, not {p}.")
    wide = widened(x)
    scaled = wide * scale_for_squares(wide, (axis,))
    total = (abs(scaled) if p == 1 else scaled * scaled).sum(axis, True)
    divisor = where(total.eq(0), 1, total)
    y = scaled / (divisor if p == 1 else sqrt(divisor))
    return where(total.eq(0), wide, y).cast_to(x.dtype)
