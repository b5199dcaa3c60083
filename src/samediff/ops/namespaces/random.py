"""Random tensors. Each run of a graph draws fresh values, and a `seed` repeats the series."""

from __future__ import annotations

from samediff.core.dtypes import DataTypeLike, as_dtype
from samediff.graph.contract.calling import Operand
from samediff.graph.seeds import seed_or_drawn
from samediff.ops.math import randomness
from samediff.ops.namespaces.namespace import Namespace, T


class Random(Namespace[T]):
    """Random tensors. Each run of a graph draws fresh values, and a `seed` repeats the series."""

    def uniform(
        self,
        low: float = 0.0,
        high: float = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike = "float32",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """Floats or integers from `low` up to but without `high`."""
        op = randomness.RandomUniform(seed_or_drawn(seed), as_dtype(dtype), low, high)
        return self._apply(op, shape, name=name)

    def normal(
        self,
        mean: float = 0.0,
        stddev: float = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike = "float32",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """The normal distribution."""
        op = randomness.RandomNormal(seed_or_drawn(seed), as_dtype(dtype), mean, stddev)
        return self._apply(op, shape, name=name)

    def normal_truncated(
        self,
        mean: float = 0.0,
        stddev: float = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike = "float32",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """The part of a normal distribution that is within two `stddev` of its mean."""
        op = randomness.RandomTruncatedNormal(seed_or_drawn(seed), as_dtype(dtype), mean, stddev)
        return self._apply(op, shape, name=name)

    def log_normal(
        self,
        mean: float = 0.0,
        stddev: float = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike = "float32",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """The exponential of a normal value that has this `mean` and `stddev`."""
        op = randomness.RandomLogNormal(seed_or_drawn(seed), as_dtype(dtype), mean, stddev)
        return self._apply(op, shape, name=name)

    def exponential(
        self,
        rate: float = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike = "float32",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """The exponential distribution, whose mean is 1 / `rate`."""
        op = randomness.RandomExponential(seed_or_drawn(seed), as_dtype(dtype), rate)
        return self._apply(op, shape, name=name)

    def bernoulli(
        self,
        p: float = 0.5,
        shape: Operand = (),
        dtype: DataTypeLike = "float32",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """1 with probability p, else 0."""
        op = randomness.RandomBernoulli(seed_or_drawn(seed), as_dtype(dtype), p)
        return self._apply(op, shape, name=name)

    def binomial(
        self,
        n: int,
        p: float,
        shape: Operand = (),
        dtype: DataTypeLike = "float32",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """How many of n trials succeed, each with probability p."""
        op = randomness.RandomBinomial(seed_or_drawn(seed), as_dtype(dtype), p, n)
        return self._apply(op, shape, name=name)
