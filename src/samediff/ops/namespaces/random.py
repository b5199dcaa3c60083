"""Random tensors. Each run of a graph draws fresh values, and a `seed` repeats the series."""

from __future__ import annotations

from typing import Any

import numpy as np

from samediff.core.dtypes import FLOAT32, FLOAT64, DataTypeLike, as_array, as_dtype, is_float
from samediff.graph.contract.calling import Operand
from samediff.graph.seeds import seed_or_drawn
from samediff.graph.variable import SDVariable
from samediff.ops.math import randomness
from samediff.ops.namespaces.namespace import Namespace, T


class Random(Namespace[T]):
    """Random tensors. Each run of a graph draws fresh values, and a `seed` repeats the series.

    A parameter may be a tensor, which broadcasts with `shape`, and gets a gradient if the
    distribution is continuous. `dtype` is by default that of such a tensor, or else float32.
    """

    def _draw(
        self,
        op_class: type[randomness.RandomOp],
        shape: Operand,
        dtype: DataTypeLike | None,
        seed: int | None,
        name: str | None,
        **parameters: Any,
    ) -> T:
        given = parameters.values()
        if dtype is None:
            typed = (x for x in given if isinstance(x, SDVariable | np.ndarray) and _is_tensor(x))
            dtype = next((x.dtype for x in typed if is_float(x.dtype)), FLOAT32)
        op = op_class(seed_or_drawn(seed), as_dtype(dtype))
        if op_class is randomness.RandomUniform and any(map(_is_tensor, given)):
            # One bound as a property would be checked against the default of the other.
            bounds = (as_array(x, FLOAT64) if isinstance(x, float) else x for x in given)
            return self._apply(op, shape, *bounds, name=name)
        op = op.replace(**{key: x for key, x in parameters.items() if not _is_tensor(x)})
        return self._apply(op, shape, *(x if _is_tensor(x) else None for x in given), name=name)

    def uniform(
        self,
        low: Operand = 0.0,
        high: Operand = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike | None = None,
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """Floats or integers from `low` up to but without `high`."""
        return self._draw(randomness.RandomUniform, shape, dtype, seed, name, low=low, high=high)

    def normal(
        self,
        mean: Operand = 0.0,
        stddev: Operand = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike | None = None,
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """The normal distribution."""
        return self._draw(
            randomness.RandomNormal, shape, dtype, seed, name, mean=mean, stddev=stddev
        )

    def normal_truncated(
        self,
        mean: Operand = 0.0,
        stddev: Operand = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike | None = None,
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """The part of a normal distribution that is within two `stddev` of its mean."""
        return self._draw(
            randomness.RandomTruncatedNormal, shape, dtype, seed, name, mean=mean, stddev=stddev
        )

    def log_normal(
        self,
        mean: Operand = 0.0,
        stddev: Operand = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike | None = None,
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """The exponential of a normal value that has this `mean` and `stddev`."""
        return self._draw(
            randomness.RandomLogNormal, shape, dtype, seed, name, mean=mean, stddev=stddev
        )

    def exponential(
        self,
        rate: Operand = 1.0,
        shape: Operand = (),
        dtype: DataTypeLike | None = None,
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """The exponential distribution, whose mean is 1 / `rate`."""
        return self._draw(randomness.RandomExponential, shape, dtype, seed, name, rate=rate)

    def bernoulli(
        self,
        p: Operand = 0.5,
        shape: Operand = (),
        dtype: DataTypeLike | None = None,
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """1 with probability p, else 0."""
        return self._draw(randomness.RandomBernoulli, shape, dtype, seed, name, p=p)

    def binomial(
        self,
        n: Operand,
        p: Operand,
        shape: Operand = (),
        dtype: DataTypeLike | None = None,
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """How many of n trials succeed, each with probability p."""
        return self._draw(randomness.RandomBinomial, shape, dtype, seed, name, p=p, trials=n)

    def categorical(
        self,
        logits: Operand,
        num_samples: Operand = None,
        dtype: DataTypeLike = "int64",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """A class for each row of logits [..., classes]; or `num_samples`, along a last axis."""
        op = randomness.RandomCategorical(seed_or_drawn(seed), as_dtype(dtype))
        return self._apply(op, logits, num_samples, name=name)


def _is_tensor(parameter: Any) -> bool:
    return isinstance(parameter, SDVariable | list | tuple) or np.ndim(parameter) > 0
