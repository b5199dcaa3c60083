"""Random numbers, each a hash of a seed, the number of the run and the element's position.

So there is no generator state: every back end and thread count gives the same values, and a
gradient sees the values that the forward pass saw.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from samediff.core.dtypes import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    Array,
    DataType,
    extremes,
    is_integer,
    working_type,
)
from samediff.graph.contract.arguments import d_arg, i_arg, t_arg
from samediff.graph.contract.calling import as_variable
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.graph import Graph
from samediff.graph.seeds import is_drawn, seed_or_drawn
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dim
from samediff.ops.math.checked import Checked
from samediff.ops.math.functions import IsInf
from samediff.ops.math.special import IncompleteBeta
from samediff.ops.primitives.arithmetic import Ceil, maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import CumSum
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.sources import DrawnSeed, Iota, RunNumber
from samediff.ops.primitives.transcendental import Cos, Log1p, erf, exp, sqrt
from samediff.ops.scipy_extra import scipy_function
from samediff.ops.widening import float_limits

# The increment and the two multipliers of SplitMix64 (Steele, Lea and Flood; Stafford's mix 13).
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
# The search for a binomial's value has a step for each bit of a tensor of trials.
_TRIAL_BITS = 32


def run_number(graph: Graph) -> SDVariable:
    return graph.add_node(RunNumber(), []).outputs[0]


def hashed(bits: SDVariable) -> SDVariable:
    """A one-to-one map of uint64s, under which similar ones become unrelated."""
    bits += _INCREMENT
    bits = (bits ^ (bits >> 30)) * _MULTIPLIERS[0]
    bits = (bits ^ (bits >> 27)) * _MULTIPLIERS[1]
    return bits ^ (bits >> 31)


@op_dataclass
class Seeded(CompositeOp):
    """An op that draws other values on each run. Equal seeds give equal values."""

    is_pure = False

    seed: int = i_arg(0, default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", seed_or_drawn(self.seed))
        super().__post_init__()


@op_dataclass
class RandomOp(Seeded):
    """Takes a shape, and fills it with draws.

    Further inputs take the place of the parameters, in their order, and broadcast with the shape.
    """

    same_type_inputs: ClassVar[tuple[int, ...] | None] = ()

    dtype: DataType = d_arg(0, default=FLOAT32)

    def calculate_output_data_types(self, *inputs: Any) -> list[DataType]:
        return [self.dtype]

    def parameter(self, tensor: SDVariable | None, number: float) -> SDVariable | float:
        return number if tensor is None else tensor.cast_to(working_type(self.dtype))

    def bits(self, shape: SDVariable, stream: int = 0) -> SDVariable:
        """Uniform uint64s. Each `stream` is independent of the others."""
        graph = shape.graph
        if is_drawn(self.seed):
            key = graph.add_node(DrawnSeed.holding(self.seed), []).outputs[0]
        else:
            key = graph.literal(np.uint64(self.seed % 2**64))
        for part in (graph.literal(stream), run_number(graph)):
            key = hashed(key) + part.cast_to(UINT64)
        sizes = shape_of(graph.literal(0).broadcast_to(shape))  # which refuses negative ones
        positions = Iota()(sizes.prod()).reshape(sizes).cast_to(UINT64)
        return hashed(hashed(key) + positions * _INCREMENT)

    def fractions(self, shape: SDVariable, dtype: DataType, stream: int = 0) -> SDVariable:
        """Uniform in [0, 1), with as many digits as `dtype` holds, in its working type."""
        digits: int = float_limits(self.require_float(dtype)).nmant + 1
        whole = (self.bits(shape, stream) >> (64 - digits)).cast_to(INT32 if digits < 32 else INT64)
        return whole.cast_to(working_type(dtype)) * math.ldexp(1, -digits)


def _shape_with(shape: SDVariable, *parameters: SDVariable | None) -> SDVariable:
    for tensor in (x for x in parameters if x is not None):
        nothing = shape.graph.literal(False)
        shape = shape_of(nothing.broadcast_to(shape) & nothing.broadcast_to(shape_of(tensor)))
    return shape


@op_dataclass
class RandomUniform(RandomOp):
    """Floats or integers from `low` up to but without `high`."""

    op_name = "randomuniform"

    low: float = t_arg(0, default=0.0)
    high: float = t_arg(1, default=1.0)

    def validate(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf:
            self.refuse(f"it needs finite bounds in order, not {self.low} and {self.high}.")

    def decompose(
        self, shape: SDVariable, low: SDVariable | None = None, high: SDVariable | None = None
    ) -> SDVariable:
        if low is not None and high is not None:
            return self._between(_shape_with(shape, low, high), low, high)
        if low is not None or high is not None:
            self.refuse("it takes both bounds as inputs, or neither.")
        if is_integer(self.dtype):
            return self._integers(shape)
        fractions = self.fractions(shape, self.dtype)
        if (self.low, self.high) == (0, 1):
            return fractions.cast_to(self.dtype)
        values = (self.low + (self.high - self.low) * fractions).cast_to(self.dtype)
        # Rounding may carry a value up to `high` itself.
        return minimum(values, np.nextafter(*np.array([[self.high], [self.low]], self.dtype))[0])

    def _between(self, shape: SDVariable, low: SDVariable, high: SDVariable) -> SDVariable:
        if is_integer(self.dtype):
            low, high = self._whole_bound(low, 0), self._whole_bound(high, 1)
            high = Checked("high must leave room for an integer from low on")(high, high <= low)
            offsets = self.bits(shape) % maximum((high - low).cast_to(UINT64), 1)
            return (low + offsets.cast_to(INT64)).cast_to(self.dtype)
        fractions = self.fractions(shape, self.dtype)
        finite = Checked("the bounds must be finite")
        low, high = (x.cast_to(fractions.dtype) for x in (low, high))
        low, high = (finite(x, IsInf()(x)) for x in (low, high))
        high = Checked("high must be at least low")(high, high < low)
        values = (low + (high - low) * fractions).cast_to(self.dtype)
        # As in PyTorch, what rounding carries up to `high` becomes `low`.
        return where(values.eq(high.cast_to(self.dtype)), low.cast_to(self.dtype), values)

    def _whole_bound(self, bound: SDVariable, beyond: int) -> SDVariable:
        """As int64. It may lie so far `beyond` the largest value of the type."""
        least, most = extremes(self.dtype)
        bound = bound if is_integer(bound.dtype) else Ceil()(bound)
        wide = bound.cast_to(FLOAT64)
        fits = (wide >= float(least)) & (wide <= float(min(most + beyond, 2**63)))
        return Checked(f"the bounds must fit {self.dtype}")(bound, ~fits).cast_to(INT64)

    def _integers(self, shape: SDVariable) -> SDVariable:
        low, high = math.ceil(self.low), math.ceil(self.high)
        least, most = extremes(self.dtype)
        if not least <= low < high <= most + 1:
            self.refuse(f"[{low}, {high}) must hold an integer, and all must fit {self.dtype}.")
        bits = self.bits(shape)
        offsets = bits % np.uint64(high - low) if high - low < 2**64 else bits
        return (offsets + np.uint64(low % 2**64)).cast_to(self.dtype)


@op_dataclass
class RandomNormal(RandomOp):
    """The normal distribution."""

    op_name = "random_normal"

    mean: float = t_arg(0, default=0.0)
    stddev: float = t_arg(1, default=1.0)

    def validate(self) -> None:
        self.require_at_least(0, "stddev")

    def standard(self, shape: SDVariable, dtype: DataType) -> SDVariable:
        radius = sqrt(-2 * Log1p()(-self.fractions(shape, dtype)))  # Box and Muller's transform
        return radius * Cos()(2 * math.pi * self.fractions(shape, dtype, stream=1))

    def finish(self, values: SDVariable) -> SDVariable:
        return values

    def decompose(
        self, shape: SDVariable, mean: SDVariable | None = None, stddev: SDVariable | None = None
    ) -> SDVariable:
        dtype = working_type(self.require_float(self.dtype))
        standard = self.standard(_shape_with(shape, mean, stddev), dtype)
        if stddev is not None:
            stddev = Checked("stddev must be at least 0")(stddev, stddev < 0)
        values = self.parameter(mean, self.mean) + self.parameter(stddev, self.stddev) * standard
        return self.finish(values).cast_to(self.dtype)


class RandomLogNormal(RandomNormal):
    """The exponential of a normal value that has this `mean` and `stddev`."""

    op_name = "random_log_normal"

    def finish(self, values: SDVariable) -> SDVariable:
        return exp(values)


class RandomTruncatedNormal(RandomNormal):
    """The part of a normal distribution that is within two `stddev` of its mean."""

    op_name = "random_truncated_normal"

    def standard(self, shape: SDVariable, dtype: DataType) -> SDVariable:
        # Solves erf(z / sqrt 2) = mass. The first guess is within 3%, so Newton needs four steps.
        mass = (2 * self.fractions(shape, dtype) - 1) * math.erf(math.sqrt(2))
        z = sqrt(-math.pi / 2 * Log1p()(-(mass * mass)))
        z = where(mass < 0, -z, z)
        for _ in range(4):
            z -= (erf(z * math.sqrt(0.5)) - mass) * math.sqrt(math.pi / 2) * exp(0.5 * z * z)
        return minimum(maximum(z, -2), 2)


@op_dataclass
class RandomExponential(RandomOp):
    """The exponential distribution, whose mean is 1 / `rate`."""

    op_name = "random_exponential"

    rate: float = t_arg(0, default=1.0)

    def validate(self) -> None:
        if not self.rate > 0:
            self.refuse(f"rate must be above 0, not {self.rate}.")

    def decompose(self, shape: SDVariable, rate: SDVariable | None = None) -> SDVariable:
        fractions = self.fractions(_shape_with(shape, rate), working_type(self.dtype))
        if rate is not None:
            rate = Checked("rate must be above 0")(rate, rate <= 0)
        return (Log1p()(-fractions) / -self.parameter(rate, self.rate)).cast_to(self.dtype)


@op_dataclass
class RandomBernoulli(RandomOp):
    """1 with probability `p`, else 0."""

    op_name = "random_bernoulli"

    p: float = t_arg(0, default=0.5)

    def validate(self) -> None:
        if not 0 <= self.p <= 1:
            self.refuse(f"p must be from 0 to 1, not {self.p}.")

    def chance(self, graph: Graph, p: SDVariable | None) -> SDVariable:
        if p is None:
            return graph.literal(self.p, FLOAT64)
        p = p.cast_to(FLOAT64)
        return Checked("p must be from 0 to 1")(p, ~((p >= 0) & (p <= 1)))

    def decompose(self, shape: SDVariable, p: SDVariable | None = None) -> SDVariable:
        fractions = self.fractions(_shape_with(shape, p), FLOAT64)
        return (fractions < self.chance(shape.graph, p)).cast_to(self.dtype)


@op_dataclass
class RandomBinomial(RandomBernoulli):
    """How many of `trials` succeed, each with probability `p`."""

    op_name = "random_binomial"

    trials: int = i_arg(1, default=1)

    def validate(self) -> None:
        super().validate()
        self.require_at_least(0, "trials")
        if self.trials > extremes(self.dtype)[1]:
            self.refuse(f"{self.dtype} cannot count {self.trials} trials. Choose a wider type.")

    def decompose(
        self, shape: SDVariable, p: SDVariable | None = None, trials: SDVariable | None = None
    ) -> SDVariable:
        graph, shape = shape.graph, _shape_with(shape, p, trials)
        most = graph.literal(self.trials) if trials is None else self._counted(trials)
        table = graph.literal(self._chances_below()) if p is None and trials is None else None
        failure = 1 - self.chance(graph, p)

        def chance_below(count: SDVariable) -> SDVariable:
            if table is not None:
                return Gather()(table, count)
            a, b = (x.cast_to(FLOAT64) for x in (most - count + 1, maximum(count, 1)))
            return IncompleteBeta()(a, b, failure)

        # A binary search of the distribution function, so the work grows with log(trials).
        fractions, count = self.fractions(shape, FLOAT64), graph.literal(0).broadcast_to(shape)
        for bit in reversed(range(self.trials.bit_length() if trials is None else _TRIAL_BITS)):
            higher = minimum(count + 2**bit, most)
            count = where(chance_below(higher) <= fractions, higher, count)
        return count.cast_to(self.dtype)

    def _counted(self, trials: SDVariable) -> SDVariable:
        most, n = int(min(extremes(self.dtype)[1], 2**_TRIAL_BITS - 1)), trials.cast_to(FLOAT64)
        is_count = (n >= 0) & (n <= most) & n.eq(Ceil()(n))
        return Checked(f"n must be a whole number from 0 to {most}")(n, ~is_count).cast_to(INT64)

    def _chances_below(self) -> Array:
        """For each count from 0 to `trials`, the probability of fewer successes."""
        chances_up_to = scipy_function("special", "bdtr")
        return np.append(0.0, chances_up_to(np.arange(self.trials), self.trials, self.p))


@op_dataclass
class RandomCategorical(RandomOp):
    """From logits [..., classes] and a count, that many drawn classes for each: [..., count].

    Without a count, it draws one and gives [...].
    """

    op_name = "random_multinomial"

    dtype: DataType = d_arg(0, default=INT64)

    def decompose(self, logits: SDVariable, count: SDVariable | None = None) -> SDVariable:
        if count is None:
            return self.decompose(logits, logits.graph.literal(1)).squeeze(-1)
        self.require_float(logits.dtype)
        self.require_integer(count.dtype)
        logits = logits.cast_to(FLOAT64)
        top = logits.max(-1, keepdims=True)
        top = Checked("the largest logit of a row must be finite")(top, ~(abs(top) < math.inf))
        totals = CumSum(axis=-1)(exp(logits - top))
        shape = as_variable(logits.graph, [*logits.sizes[:-1], as_dim(count)])
        marks = self.fractions(shape, FLOAT64) * totals[..., -1:]
        passed = totals.expand_dims(-2) <= marks.expand_dims(-1)
        return passed.cast_to(INT64).sum(-1).cast_to(self.dtype)
