"""Reductions that are made from others: moments, norms, entropies and counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from samediff.core.dtypes import BOOL, FLOAT32, INT64, UINT64, is_float
from samediff.graph.contract.arguments import i_arg, t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.math.functions import IsFinite, Square
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.chain_rule import over, times
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import CompositeReduction, Search, positions_along
from samediff.ops.primitives.shapes import shape_of, stop_gradient
from samediff.ops.primitives.transcendental import exp, log, sqrt
from samediff.ops.widening import FloatLayer, float_limits, widened


def _root_of_squares(squares: SDVariable) -> SDVariable:
    """The square root, with a zero gradient at 0 where the plain one would make NaN."""
    is_zero = squares.eq(0)
    return where(is_zero, 0, sqrt(where(is_zero, 1, squares)))


def scale_for_squares(x: SDVariable, axes: tuple[int, ...] | None) -> SDVariable:
    """A factor for each run along `axes`, after which its squares neither overflow nor vanish.

    It is a power of two, and 1 for all but extreme values, so it rounds nothing.
    """
    return scale_for_magnitude(abs(x).max(axes, keepdims=True))


def scale_for_magnitude(largest: SDVariable) -> SDVariable:
    """`scale_for_squares`, from the largest magnitudes."""
    eighth = float_limits(largest.dtype).maxexp // 8
    bound, factor = 2.0 ** (3 * eighth), largest.graph.literal(2.0 ** (5 * eighth), largest.dtype)
    return where(largest > bound, 1 / factor, where(largest < 1 / bound, factor, 1))


class FloatStatistic(CompositeReduction, FloatLayer):
    """A reduction of floats, worked out in float32 at least."""

    def root_of(self, squares: Callable[[SDVariable], SDVariable], x: SDVariable) -> SDVariable:
        """sqrt(squares(x)) for a quadratic reduction, also where that alone is out of range."""
        scale = scale_for_squares(x, self.axes)
        root = _root_of_squares(squares(x * scale))
        return root / scale.reshape(shape_of(root))


class LogSumExp(FloatStatistic):
    """log(sum(exp(x))), without overflow."""

    op_name = "reduce_logsumexp"

    def decompose(self, x: SDVariable) -> SDVariable:
        shift, powers = self._shifted(x)
        return shift + log(powers.sum(self.axes, self.keepdims))

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        x = widened(node.inputs[0])
        _, powers = self._shifted(x)
        share = over(widened(grad), powers.sum(self.axes, self.keepdims))
        return [times(self.with_axes_kept(share, x), powers).cast_to(grad.dtype)]

    def _shifted(self, x: SDVariable) -> tuple[SDVariable, SDVariable]:
        largest = stop_gradient(x.max(self.axes, self.keepdims))
        shift = where(IsFinite()(largest), largest, 0)
        return shift, exp(x - self.with_axes_kept(shift, x))


@op_dataclass
class Variance(FloatStatistic):
    """The sum of squared deviations from the mean, over the count less `ddof`."""

    op_name = "reduce_variance"

    ddof: int = t_arg(1, default=0)

    @classmethod
    def from_arguments(cls, *lists: Sequence[Any]) -> DynamicCustomOp:
        """ND4J gives `keepdims` and then `ddof` as booleans or, in its older form, as floats."""
        i_args, t_args, b_args, d_args = lists
        given = [*b_args, *t_args[len(b_args) :]]
        keepdims, ddof, *others = given + [0] * (2 - len(given))
        return super().from_arguments(i_args, (), [keepdims, *others], d_args).replace(ddof=ddof)

    @property
    def t_args(self) -> tuple[float, ...]:
        return float(self.keepdims), float(self.ddof)

    def decompose(self, x: SDVariable) -> SDVariable:
        squares = Square()(x - x.mean(self.axes, keepdims=True))
        return squares.sum(self.axes, self.keepdims) / maximum(self.count(x) - self.ddof, 0)


class StandardDeviation(Variance):
    """The square root of the variance."""

    op_name = "reduce_stdev"

    def decompose(self, x: SDVariable) -> SDVariable:
        return self.root_of(super().decompose, x)


@op_dataclass
class Standardize(FloatLayer):
    """(x - mean) / standard deviation, along `axes`. Where all are equal, it gives 0."""

    op_name = "standardize"

    axes: tuple[int, ...] | None = i_arg(0, default=None)

    def decompose(self, x: SDVariable) -> SDVariable:
        x = x * scale_for_squares(x, self.axes)
        # Measured from the largest, equal elements are exactly 0, however their mean rounds.
        x -= stop_gradient(x.max(self.axes, keepdims=True))
        spread = _root_of_squares(Variance(self.axes, True)(x))
        return (x - x.mean(self.axes, keepdims=True)) / where(spread.eq(0), math.inf, spread)


class Moments(CompositeReduction):
    """The mean and the variance."""

    op_name = "moments"

    def decompose(self, x: SDVariable) -> list[SDVariable]:
        return [x.mean(self.axes, self.keepdims), Variance(self.axes, self.keepdims)(x)]


@op_dataclass
class NormalizeMoments(CompositeOp):
    """The mean and the variance, from a count and the sums of x - shift and of its square."""

    op_name = "normalize_moments"

    shift: float = t_arg(0, default=0.0)

    def decompose(
        self, count: SDVariable, total: SDVariable, squares: SDVariable
    ) -> list[SDVariable]:
        mean = total / count
        return [mean + self.shift, squares / count - mean * mean]


class Norm1(CompositeReduction):
    """The sum of magnitudes."""

    op_name = "reduce_norm1"

    def decompose(self, x: SDVariable) -> SDVariable:
        return abs(x).sum(self.axes, self.keepdims)


class SquaredNorm(CompositeReduction):
    """The sum of squares."""

    op_name = "reduce_sqnorm"

    def decompose(self, x: SDVariable) -> SDVariable:
        return Square()(widened(x)).sum(self.axes, self.keepdims).cast_to(x.dtype)


class Norm2(FloatStatistic):
    """The square root of the sum of squares. At 0 its gradient is zero."""

    op_name = "reduce_norm2"

    def decompose(self, x: SDVariable) -> SDVariable:
        return self.root_of(SquaredNorm(self.axes, self.keepdims), x)


class NormMax(CompositeReduction):
    """The largest magnitude."""

    op_name = "reduce_norm_max"

    def decompose(self, x: SDVariable) -> SDVariable:
        return maximum(abs(x).max(self.axes, self.keepdims), 0)


@op_dataclass
class ClipByNorm(FloatLayer):
    """x, scaled down where its Euclidean norm along `axes` is above `limit`."""

    op_name = "clipbynorm"

    limit: float = t_arg(0)
    axes: tuple[int, ...] | None = i_arg(0, default=None)

    def validate(self) -> None:
        self.require_at_least(0, "limit")

    def measure(self, x: SDVariable) -> SDVariable:
        return Norm2(self.axes, True)(x)

    def decompose(self, x: SDVariable) -> SDVariable:
        # The norm itself may be out of range, and so may the factor that undoes it.
        scale = scale_for_squares(x, self.axes)
        size = self.measure(x * scale)
        return where(size / scale <= self.limit, x, x * scale / size * self.limit)


class ClipByAverageNorm(ClipByNorm):
    """x, scaled down where its Euclidean norm along `axes`, over the count, is above `limit`."""

    op_name = "clipbyavgnorm"

    def measure(self, x: SDVariable) -> SDVariable:
        return super().measure(x) / Norm2(self.axes).count(x)


class Entropy(FloatStatistic):
    """-sum(x log x), in which 0 log 0 is 0."""

    op_name = "entropy"

    def decompose(self, x: SDVariable) -> SDVariable:
        return -(x * log(where(x.eq(0), 1, x))).sum(self.axes, self.keepdims)


class ShannonEntropy(Entropy):
    """The entropy in bits."""

    op_name = "shannonentropy"

    def decompose(self, x: SDVariable) -> SDVariable:
        return super().decompose(x) / math.log(2)


class LogEntropy(Entropy):
    """The logarithm of the entropy."""

    op_name = "logentropy"

    def decompose(self, x: SDVariable) -> SDVariable:
        return log(super().decompose(x))


class ReduceAll(CompositeReduction):
    """Whether no element is zero."""

    op_name = "all"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x.cast_to(BOOL).min(self.axes, self.keepdims)


class ReduceAny(CompositeReduction):
    """Whether some element is not zero."""

    op_name = "any"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x.cast_to(BOOL).max(self.axes, self.keepdims)


class CountNonZero(CompositeReduction):
    """How many elements are not zero, as int64."""

    op_name = "count_non_zero"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x.cast_to(BOOL).cast_to(INT64).sum(self.axes, self.keepdims)


class ZeroFraction(CompositeOp):
    """The share of the elements that are zero. Unless they are floats, it is a float32."""

    op_name = "zero_fraction"

    def decompose(self, x: SDVariable) -> SDVariable:
        return x.eq(0).cast_to(x.dtype if is_float(x.dtype) else FLOAT32).mean()


class FirstTrue(Search):
    """Where a true element is, or -1 if there is none."""

    op_name = "first_true"

    def along(self, x: SDVariable, axis: int) -> SDVariable:
        self.require_bool(x.dtype)
        found = where(x, positions_along(x, axis), -1)
        if self.last:
            return maximum(found.max(axis, self.keepdims), -1)
        # An unsigned -1 is the largest number, and so loses to every position in a minimum.
        return found.cast_to(UINT64).min(axis, self.keepdims).cast_to(INT64)
