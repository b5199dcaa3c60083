"""Max, average and p-norm pooling, over any number of spatial axes."""

from __future__ import annotations

import enum
import math
from dataclasses import fields

from samediff.core.dtypes import INT32, INT64, DataType
from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.chain_rule import times
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import attains, positions_along
from samediff.ops.primitives.shapes import stop_gradient
from samediff.ops.primitives.sources import Iota
from samediff.ops.primitives.windows import Padding, Windows, place_windows, spatial_axes
from samediff.ops.widening import FloatLayer, widened


class Pooling2DType(enum.Enum):
    """What a pooling makes of the taps of each window."""

    MAX = 0
    AVG = 1
    PNORM = 2


@op_dataclass
class Pool(CompositeOp):
    """The properties that all poolings share. `place_windows` explains them."""

    kernel: tuple[int, ...] = i_arg(0)
    strides: tuple[int, ...] = i_arg(1, default=())
    dilations: tuple[int, ...] = i_arg(2, default=())
    pads: tuple[int, ...] = i_arg(3, default=())
    padding: Padding = i_arg(4, default="explicit")
    ceil_mode: bool = b_arg(0, default=False)
    channels_last: bool = b_arg(1, default=False)
    may_exceed: bool = b_arg(4, default=False)

    def validate(self) -> None:
        self.require_at_least(1, "kernel", "strides", "dilations")
        self.require_at_least(0, "pads")

    def windows(self, x: SDVariable) -> Windows:
        axes = spatial_axes(x, self.channels_last)
        geometry = self.kernel, self.strides, self.dilations, self.pads, self.padding
        return place_windows(x, axes, *geometry, self.ceil_mode, self.may_exceed)


def _ones(x: SDVariable, windows: Windows, sizes: list[Dim]) -> SDVariable:
    """Ones on the spatial axes of `x`, whose windows tell taps inside from padding."""
    shape = [dict(zip(windows.axes, sizes)).get(axis, 1) for axis in range(x.ndim)]
    return x.graph.literal(1, INT32).broadcast_to(shape)


class MaxPool(Pool):
    """The largest tap of each window. NaN wins, and padding never does.

    The whole gradient goes to the first maximum in row-major order.
    """

    op_name = "max_pool"

    def decompose(self, x: SDVariable) -> SDVariable:
        self.require_numeric(x.dtype)
        windows = self.windows(x)
        return windows.unfold(x, -math.inf).max(windows.tap_axes)

    def winners(self, x: SDVariable, y: SDVariable) -> SDVariable:
        """The row-major number of the tap that each element of the result `y` came from."""
        windows = self.windows(x)

        def first(wins: SDVariable) -> SDVariable:
            return where(wins, self._tap_numbers(x), math.prod(self.kernel)).min(windows.tap_axes)

        winner = first(attains(windows.unfold(x, -math.inf), y.expand_dims(windows.tap_axes)))
        if not windows.overhangs:
            return winner
        # Padding comes first only if all taps tie at the lowest number there is.
        return maximum(winner, first(windows.unfold(_ones(x, windows, windows.sizes)) > 0))

    def _tap_numbers(self, x: SDVariable) -> SDVariable:
        return Iota()(x.graph.literal(math.prod(self.kernel))).cast_to(INT32).reshape(self.kernel)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (x,), (y,) = node.inputs, node.outputs
        windows = self.windows(x)
        won = self.winners(x, y).expand_dims(windows.tap_axes).eq(self._tap_numbers(x))
        return [windows.fold(where(won, grad.expand_dims(windows.tap_axes), 0))]


@op_dataclass
class MaxPoolWithIndices(Pool):
    """A `MaxPool`, and the int64 position of each maximum in the flattened input.

    Without `include_batch` it counts within one example. `column_major` flattens the spatial axes
    in reverse order.
    """

    op_name = "max_pool_with_argmax"

    include_batch: bool = b_arg(2, default=True)
    column_major: bool = b_arg(3, default=False)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_numeric(x), INT64]

    def decompose(self, x: SDVariable) -> list[SDVariable]:
        pool = MaxPool(**{field.name: getattr(self, field.name) for field in fields(Pool)})
        y, windows = pool(x), self.windows(x)
        winner = pool.winners(x, y).cast_to(INT64)
        places = [positions_along(y, axis) for axis in range(x.ndim)]
        for i, axis in enumerate(windows.axes):
            tap = winner // math.prod(self.kernel[i + 1 :]) % self.kernel[i]
            start = places[axis] * windows.strides[i] - windows.before[i]
            places[axis] = start + tap * windows.dilations[i]
        mirrored = dict(zip(windows.axes, windows.axes[::-1])) if self.column_major else {}
        first, *others = (mirrored.get(i, i) for i in range(not self.include_batch, x.ndim))
        index = places[first]
        for axis in others:
            index = index * x.dim(axis) + places[axis]
        return [y, index]


@op_dataclass
class AveragePool(Pool, FloatLayer):
    """The mean of the taps inside the input or, with `count_padding`, inside its padding too."""

    op_name = "average_pool"

    count_padding: bool = b_arg(2, default=False)

    def decompose(self, x: SDVariable) -> SDVariable:
        windows = self.windows(x)
        total = windows.unfold(x).sum(windows.tap_axes)
        if not windows.overhangs or (
            self.count_padding and not (self.ceil_mode or windows.exceeds)
        ):
            return total / math.prod(self.kernel)
        if self.count_padding:  # what lies beyond the padding still does not count
            sizes = [a + n + b for a, n, b in zip(windows.before, windows.sizes, windows.after)]
            windows = windows._replace(before=[0] * len(sizes), sizes=sizes)
        taps = windows.unfold(_ones(x, windows, windows.sizes)).sum(windows.tap_axes)
        return total / maximum(taps, 1).cast_to(x.dtype)


@op_dataclass
class NormPool(Pool, FloatLayer):
    """(sum of abs(tap) ** p) ** (1 / p) over each window. A window of zeros has a zero gradient."""

    op_name = "norm_pool"

    p: float = t_arg(0, default=2.0)

    def validate(self) -> None:
        super().validate()
        if not 0 < self.p < math.inf:
            self.refuse(f"p must be positive and finite, not {self.p}.")

    def decompose(self, x: SDVariable) -> SDVariable:
        windows = self.windows(x)
        taps, axes = windows.unfold(x), windows.tap_axes
        # Dividing by the largest tap keeps the powers from overflowing, or from vanishing.
        largest = stop_gradient(abs(taps).max(axes))
        scale = where((largest > 0) & (largest < math.inf), largest, 1)
        ratios = taps / scale.expand_dims(axes)
        if self.p == 2:  # smooth at zero, where abs would lose the second derivative
            powers = ratios * ratios
        else:
            powers = where(ratios.eq(0), 0, abs(where(ratios.eq(0), 1, ratios)) ** self.p)
        total = powers.sum(axes)
        root = where(total.eq(0), 0, where(total.eq(0), 1, total) ** (1 / self.p))
        return scale * root

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        # From the result alone, so that no tensor of taps is ever stored.
        dtype = grad.dtype
        x, y, grad = map(widened, (*node.inputs, *node.outputs, grad))
        windows = self.windows(x)
        norms = where(y.eq(0), 1, y).expand_dims(windows.tap_axes)
        ratios = windows.unfold(x) / norms
        if self.p != 2:
            powers = abs(where(ratios.eq(0), 1, ratios)) ** (self.p - 1)
            ratios = where(ratios.eq(0), 0, where(ratios < 0, -powers, powers))
        shares = where(y.eq(0), 0, grad).expand_dims(windows.tap_axes)
        return [windows.fold(times(shares, ratios)).cast_to(dtype)]
