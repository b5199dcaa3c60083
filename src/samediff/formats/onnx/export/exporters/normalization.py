"""Batch, layer and instance normalisation."""

from __future__ import annotations

import numpy as np

from samediff.formats.onnx.export.native import Exported, Onnx, exporter
from samediff.graph.variable import SDVariable
from samediff.ops.nn.normalization import BatchNorm, InstanceNorm, LayerNorm
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.spread import Spread
from samediff.ops.widening import widened


@exporter(BatchNorm)
def batch_norm(
    op: BatchNorm,
    x: SDVariable,
    mean: SDVariable,
    variance: SDVariable,
    gain: SDVariable | None = None,
    bias: SDVariable | None = None,
) -> Exported:
    if len(op.axes) > 1 or x.ndim < 2 or not _share_type(x, mean, variance, gain, bias):
        return None
    images = move_axis(x, op.axes[0], 1)
    statistics = mean.reshape(-1), variance.reshape(-1)
    parameters = _gain_and_bias(x, [images.fixed_dim(1)], gain, bias)
    y = Onnx("BatchNormalization", images, *parameters, *statistics, epsilon=op.epsilon)
    return move_axis(y.like(images), 1, op.axes[0])


@exporter(InstanceNorm)
def instance_norm(
    op: InstanceNorm, x: SDVariable, gain: SDVariable | None = None, bias: SDVariable | None = None
) -> Exported:
    if x.ndim < 3 or not _share_type(x, gain, bias):
        return None
    axis = -1 if op.channels_last else 1
    images = move_axis(x, axis, 1)
    parameters = _gain_and_bias(x, [images.fixed_dim(1)], gain, bias)
    y = Onnx("InstanceNormalization", images, *parameters, epsilon=op.epsilon)
    return move_axis(y.like(images), 1, axis)


@exporter(LayerNorm)
def layer_norm(
    op: LayerNorm, x: SDVariable, gain: SDVariable | None = None, bias: SDVariable | None = None
) -> Exported:
    axes = sorted(op.require_axes(op.axes, x.dims))
    spans_the_end = axes and axes == list(range(axes[0], x.ndim))
    # ONNX takes the statistics in float32, whatever the input is.
    if op.channels_first or not spans_the_end or x.dtype.itemsize > 4:
        return None
    shape = [x.fixed_dim(axis) for axis in axes]
    fits = all(values is None or values.shape == tuple(shape) for values in (gain, bias))
    if not (fits and _share_type(x, gain, bias)):
        return None
    gain = _gain_and_bias(x, shape, gain, bias)[0]
    return Onnx("LayerNormalization", x, gain, bias, axis=axes[0], epsilon=op.epsilon)


@exporter(Spread)
def spread(op: Spread, x: SDVariable) -> Exported:
    """Without float64, which many runtimes lack."""
    return [y.cast_to(x.dtype) for y in op.by_scaling(widened(x))]


def _share_type(x: SDVariable, *parameters: SDVariable | None) -> bool:
    return all(values is None or values.dtype == x.dtype for values in parameters)


def _gain_and_bias(
    x: SDVariable, shape: list[int], gain: SDVariable | None, bias: SDVariable | None
) -> list[SDVariable]:
    return [
        x.graph.literal(np.full(shape, neutral, x.dtype)) if given is None else given.reshape(shape)
        for given, neutral in ((gain, 1), (bias, 0))
    ]
