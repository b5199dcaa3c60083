"""Layer, batch, group and instance normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import DataType
from samediff.core.errors import ArgumentError, ShapeError
from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import build_if
from samediff.ops.dims import as_number, dim_product, larger
from samediff.ops.nn.dense import along_axes
from samediff.ops.primitives.chain_rule import times
from samediff.ops.primitives.shapes import stop_gradient
from samediff.ops.primitives.sources import IsTraining
from samediff.ops.primitives.spread import Spread, pooled_mean
from samediff.ops.primitives.transcendental import sqrt
from samediff.ops.shape_checks import may_broadcast
from samediff.ops.widening import FloatLayer


def moments(x: SDVariable, axes: Sequence[int]) -> tuple[SDVariable, SDVariable]:
    """The mean and the biased variance, with `axes` kept. Two passes, so a large mean is safe."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, (centred * centred).mean(axes, keepdims=True)


def training_flag(x: SDVariable, given: SDVariable | None) -> SDVariable:
    """`given` or, without it, whether the run in progress is a training step."""
    return x.graph.add_node(IsTraining(), []).outputs[0] if given is None else given


@op_dataclass
class Normalization(FloatLayer):
    """Divides by sqrt(variance + epsilon), then applies an optional gain and bias."""

    epsilon: float = t_arg(0, default=1e-5)

    def validate(self) -> None:
        self.require_at_least(0, "epsilon")

    def inverse_deviation(
        self, centred: SDVariable, axes: Sequence[int], groups: int | None = None
    ) -> SDVariable:
        return Spread(tuple(axes), self.epsilon, groups).outputs(centred)[0]

    def standardized(self, x: SDVariable, axes: Sequence[int]) -> SDVariable:
        return _Standardized(epsilon=self.epsilon, axes=tuple(axes))(x)


def _rescaled(
    x: SDVariable, axes: Sequence[int], gain: SDVariable | None, bias: SDVariable | None
) -> SDVariable:
    x = x if gain is None else x * along_axes("the gain", gain, x, axes)
    return x if bias is None else x + along_axes("the bias", bias, x, axes)


def _broadcasting(role: str, values: SDVariable, x: SDVariable) -> SDVariable:
    if not may_broadcast(values.dims, x.dims):
        raise ShapeError(
            f"{role} {shape_text(values.dims)} must broadcast to the input {shape_text(x.dims)}."
        )
    return values


@op_dataclass(kw_only=True)
class LayerNorm(Normalization):
    """Standardises over `axes`. Gain and bias broadcast or, if `channels_first`, lie on axis 1."""

    op_name = "layer_norm"

    axes: tuple[int, ...] = i_arg(0, default=(-1,))
    channels_first: bool = b_arg(0, default=False)

    def decompose(
        self, x: SDVariable, gain: SDVariable | None = None, bias: SDVariable | None = None
    ) -> SDVariable:
        y = self.standardized(x, self.require_axes(self.axes, x.dims))
        if self.channels_first:
            return _rescaled(y, [self.require_axis(1, x.dims)], gain, bias)
        y = y if gain is None else y * _broadcasting("the gain", gain, x)
        return y if bias is None else y + _broadcasting("the bias", bias, x)


class _Standardized(LayerNorm):
    """One without gain or bias, whose gradient takes fewer passes than that of its parts would."""

    def decompose(self, x: SDVariable) -> SDVariable:  # type: ignore[override]
        centred = x - x.mean(self.axes, keepdims=True)
        return centred * self.inverse_deviation(centred, self.axes)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        # The result ignores a shift and a stretch, so those directions leave the gradient.
        (x,), (y,) = node.inputs, node.outputs
        shift, stretch = (z.mean(self.axes, keepdims=True) for z in (grad, times(grad, y)))
        inverse = self.inverse_deviation(x - x.mean(self.axes, keepdims=True), self.axes)
        return [times(grad - shift - times(stretch, y), inverse)]


@op_dataclass(kw_only=True)
class RmsNorm(Normalization):
    """Divides by the root mean square over `axes`. The gain broadcasts."""

    op_name = "rms_norm"

    axes: tuple[int, ...] = i_arg(0, default=(-1,))

    def decompose(self, x: SDVariable, gain: SDVariable | None = None) -> SDVariable:
        y = x * self.inverse_deviation(x, self.axes)
        return y if gain is None else y * _broadcasting("the gain", gain, x)


@op_dataclass(kw_only=True)
class GroupNorm(Normalization):
    """Standardises each example over each of `groups` runs of channels, and all positions."""

    op_name = "group_norm"

    groups: int = i_arg(0)
    channels_last: bool = b_arg(0, default=False)

    def validate(self) -> None:
        super().validate()
        self.require_at_least(1, "groups")

    def decompose(
        self, x: SDVariable, gain: SDVariable | None = None, bias: SDVariable | None = None
    ) -> SDVariable:
        self.require_axis(1, x.dims)
        axis = x.ndim - 1 if self.channels_last else 1
        if not may_be_equal(x.dims[axis] % self.groups, 0):
            raise ShapeError(f"{x.dims[axis]} channels cannot be split into {self.groups} groups.")
        positions = [i for i in range(1, x.ndim) if i != axis]
        centred = x - pooled_mean(x, positions, self.groups)
        y = centred * self.inverse_deviation(centred, positions, self.groups)
        return _rescaled(y, [axis], gain, bias)


@op_dataclass(kw_only=True)
class InstanceNorm(Normalization):
    """Standardises each channel of each example over all positions."""

    op_name = "instance_norm"

    channels_last: bool = b_arg(0, default=False)

    def decompose(
        self, x: SDVariable, gain: SDVariable | None = None, bias: SDVariable | None = None
    ) -> SDVariable:
        self.require_axis(1, x.dims)
        axis = x.ndim - 1 if self.channels_last else 1
        y = self.standardized(x, [i for i in range(1, x.ndim) if i != axis])
        return _rescaled(y, [axis], gain, bias)


@op_dataclass(kw_only=True)
class BatchNorm(Normalization):
    """Standardises with a given mean and variance. Each parameter lies along the channel `axes`."""

    op_name = "batchnorm"
    setting_inputs = (1, 2)

    axes: tuple[int, ...] = i_arg(0, default=(1,))

    @classmethod
    def from_arguments(cls, *lists: Sequence[Any]) -> DynamicCustomOp:
        """ND4J's list starts with flags for the gain and the bias, which the inputs repeat."""
        i_args, *others = lists
        if tuple(i_args[:2]) not in ((0, 0), (1, 0), (1, 1)):
            raise ArgumentError(
                f"i_args {list(i_args)} must be [has a gain, has a bias, *axes], "
                "and a bias needs a gain."
            )
        return super().from_arguments(i_args[2:] or [-1], *others)

    @property
    def i_args(self) -> tuple[int, ...]:
        return 1, 1, *self.axes

    def decompose(
        self,
        x: SDVariable,
        mean: SDVariable,
        variance: SDVariable,
        gain: SDVariable | None = None,
        bias: SDVariable | None = None,
    ) -> SDVariable:
        axes = sorted(self.require_axes(self.axes, x.dims))
        inverse = 1 / sqrt(along_axes("the variance", variance, x, axes) + self.epsilon)
        return _by_channel(x - along_axes("the mean", mean, x, axes), inverse, axes, gain, bias)


def _by_channel(
    centred: SDVariable,
    inverse: SDVariable,
    axes: Sequence[int],
    gain: SDVariable | None,
    bias: SDVariable | None,
) -> SDVariable:
    """The gain joins the inverse deviation, which saves a product for each element."""
    scale = inverse if gain is None else inverse * along_axes("the gain", gain, centred, axes)
    return _rescaled(centred * scale, axes, None, bias)


@op_dataclass(kw_only=True)
class TrackingBatchNorm(Normalization):
    """A `BatchNorm` that, in training, uses the batch's own mean and variance.

    It also gives the next running statistics: momentum * old + (1 - momentum) * the batch's, whose
    variance divides by n - 1 if `unbiased`. Without a `training` input it asks the run.
    """

    op_name = "tracking_batchnorm"
    setting_inputs = (1, 2)
    same_type_inputs = (0, 1, 2, 3, 4)

    axes: tuple[int, ...] = i_arg(0, default=(1,))
    momentum: float = t_arg(1, default=0.9)
    unbiased: bool = b_arg(0, default=True)

    def validate(self) -> None:
        super().validate()
        if not 0 <= self.momentum <= 1:
            self.refuse(f"momentum must lie between 0 and 1, not {self.momentum}.")

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        return [*super().calculate_output_data_types(*inputs), inputs[1], inputs[1]]

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        # Wide statistics must not be rounded to the type of a narrow input.
        x, mean, variance, *others = inputs
        wide = x.cast_to(mean.dtype) if x.dtype.itemsize < mean.dtype.itemsize == 4 else x
        self.require_float(x.dtype)
        y, *statistics = super().expand([wide, mean, variance, *others])
        return [y.cast_to(x.dtype), *(value.cast_to(mean.dtype) for value in statistics)]

    def decompose(
        self,
        x: SDVariable,
        mean: SDVariable,
        variance: SDVariable,
        gain: SDVariable | None = None,
        bias: SDVariable | None = None,
        training: SDVariable | None = None,
    ) -> list[SDVariable]:
        channels = self.require_axes(self.axes, x.dims)
        others = [axis for axis in range(x.ndim) if axis not in channels]

        def blend(old: SDVariable, new: SDVariable) -> SDVariable:
            return self.momentum * old + (1 - self.momentum) * new.reshape(old.sizes)

        def from_batch() -> list[SDVariable]:
            centre = x.mean(others, keepdims=True)
            centred = x - centre
            inverse, spread = Spread(tuple(others), self.epsilon).outputs(centred)
            y = _by_channel(centred, inverse, sorted(channels), gain, bias)
            if self.unbiased:
                count = dim_product(x.dim(axis) for axis in others)
                spread *= as_number(count, x) / as_number(larger(count - 1, 1), x)
            return [y, stop_gradient(blend(mean, centre)), stop_gradient(blend(variance, spread))]

        def from_history() -> list[SDVariable]:
            y = BatchNorm(axes=self.axes, epsilon=self.epsilon)(x, mean, variance, gain, bias)
            return [y, stop_gradient(mean), stop_gradient(variance)]

        return build_if(training_flag(x, training), from_batch, from_history)
