"""The statistics that normalisations divide by, safe where the squares are out of range."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from samediff.core.dtypes import FLOAT32, FLOAT64, Array, DataType
from samediff.graph.contract.arguments import i_arg, t_arg
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.dims import as_number, dim_product
from samediff.ops.math.statistics import scale_for_magnitude
from samediff.ops.primitives.arithmetic import minimum
from samediff.ops.primitives.chain_rule import times
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.shapes import stop_gradient
from samediff.ops.primitives.transcendental import sqrt
from samediff.ops.widening import FloatLayer, widened


class WideSquare(Elementwise):
    """The square of a float32, as a float64, which holds any.

    Compiled code may add such squares in float32, where that has the range for it.
    """

    op_name = "wide_square"

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        self.require_same_type(x, FLOAT32)
        return [FLOAT64]

    def reference(self, x: Array) -> list[Array]:
        return [np.asarray(np.square(x, dtype=FLOAT64))]

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [times(grad, 2 * x.cast_to(FLOAT64)).cast_to(FLOAT32)]


def pooled_mean(x: SDVariable, axes: Sequence[int], groups: int | None) -> SDVariable:
    """The mean over `axes`, which are kept.

    With `groups`, the other two axes are examples and channels, and each channel gets the mean of
    its group. Only the small tensor of means is regrouped.
    """
    means = x.mean(axes, keepdims=True)
    if groups is None:
        return means
    # Dividing last has each channel's mean stored, so that no reader works out its group.
    totals = _by_group(SDVariable.sum, means, axes, groups)
    return totals / as_number(_channels(x, axes) // groups, x)


def _by_group(
    reduce: Callable[..., SDVariable], values: SDVariable, axes: Sequence[int], groups: int
) -> SDVariable:
    split = [values.dim(0), groups, _channels(values, axes) // groups]
    shared = reduce(values.reshape(split), -1, keepdims=True)
    return shared.broadcast_to(split).reshape(values.sizes)


def _channels(x: SDVariable, axes: Sequence[int]) -> Dim:
    return next(x.dim(axis) for axis in range(1, x.ndim) if axis not in axes)


@op_dataclass
class Spread(FloatLayer):
    """1 / sqrt(m + epsilon) for the `pooled_mean` m of the squares; then m, without a gradient."""

    op_name = "spread"
    output_count = 2

    axes: tuple[int, ...] = i_arg(0)
    epsilon: float = t_arg(0)
    groups: int | None = i_arg(1, default=None)

    def decompose(self, x: SDVariable) -> list[SDVariable]:
        if x.dtype == FLOAT64:
            return self.by_scaling(x)
        mean = self._mean(WideSquare()(x))  # which saves a pass to find the largest
        return [1 / sqrt(mean + self.epsilon), stop_gradient(mean)]

    def by_scaling(self, x: SDVariable) -> list[SDVariable]:
        """The same without a wider type."""
        largest = abs(x).max(self.axes, keepdims=True)
        if self.groups is not None:
            largest = _by_group(SDVariable.max, largest, self.axes, self.groups)
        scale = scale_for_magnitude(largest)
        scale = minimum(scale, 1) if self.epsilon else scale  # beside it, tiny squares may vanish
        scaled = x * scale
        mean = self._mean(scaled * scaled)
        inverse = scale / sqrt(mean + self.epsilon * scale * scale)
        return [inverse, stop_gradient(mean / scale / scale)]

    def do_diff(self, node: Node, grad: SDVariable, _: SDVariable) -> Gradients:
        x, inverse = widened(node.inputs[0]), widened(node.outputs[0])
        count = as_number(dim_product(map(x.dim, self.axes)), x)
        # The cube of the inverse would underflow, so its last factor comes after x.
        share = -times(self._mean(times(widened(grad), inverse)), inverse / count)
        return [times(times(share, x), inverse).cast_to(grad.dtype)]

    def _mean(self, x: SDVariable) -> SDVariable:
        return pooled_mean(x, self.axes, self.groups)
