"""First values for trained variables."""

from __future__ import annotations

import math
import numbers
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, ShapeError, UnknownNameError

# A scheme's name, a number to fill with, or a function of a random generator and the shape.
# The quotes let `numpy.random` load only when something is drawn.
Initializer: TypeAlias = str | float | Callable[["np.random.Generator", tuple[int, ...]], Any]

# The standard deviation of a standard normal that is cut off at two of them.
_TRUNCATED_DEVIATION = 0.8796256610342398


def _normal(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return generator.standard_normal(shape)


def _uniform(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return generator.uniform(-math.sqrt(3), math.sqrt(3), shape)


def _truncated(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    values = generator.standard_normal(shape)
    while (outside := abs(values) > 2).any():
        values[outside] = generator.standard_normal(outside.sum())
    return values / _TRUNCATED_DEVIATION


# Each scheme is a distribution of variance 1, and the variance to give it from fan in and fan out.
_SCHEMES: dict[str, tuple[Callable[..., Array], Callable[[int, int], float]]] = {
    "xavier": (_normal, lambda i, o: 2 / (i + o)),
    "xavier_fan_in": (_normal, lambda i, o: 1 / i),
    "relu": (_normal, lambda i, o: 2 / i),
    "xavier_uniform": (_uniform, lambda i, o: 2 / (i + o)),
    "sigmoid_uniform": (_uniform, lambda i, o: 32 / (i + o)),
    "relu_uniform": (_uniform, lambda i, o: 2 / i),
    "uniform": (_uniform, lambda i, o: 1 / (3 * i)),
    "lecun_uniform": (_uniform, lambda i, o: 1 / i),
    "var_scaling_normal_fan_in": (_truncated, lambda i, o: 1 / i),
    "var_scaling_normal_fan_out": (_truncated, lambda i, o: 1 / o),
    "var_scaling_normal_fan_avg": (_truncated, lambda i, o: 2 / (i + o)),
    "var_scaling_uniform_fan_in": (_uniform, lambda i, o: 1 / i),
    "var_scaling_uniform_fan_out": (_uniform, lambda i, o: 1 / o),
    "var_scaling_uniform_fan_avg": (_uniform, lambda i, o: 2 / (i + o)),
}


def initial_value(
    init: Initializer,
    shape: tuple[int, ...],
    fans: tuple[int, int] | None,
    seed: int | None,
    name: str,
) -> Array:
    """The default seed comes from the name: each start is alike, and each variable differs."""
    if isinstance(init, numbers.Real) or init in ("zero", "one"):
        return np.full(shape, {"zero": 0, "one": 1}.get(str(init), init), float)
    if seed is not None and not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise ArgumentError(f"seed must be an integer from 0, not {seed!r}.")
    generator = np.random.default_rng(zlib.crc32(name.encode()) if seed is None else seed)
    if callable(init):
        if (values := np.asarray(init(generator, shape))).shape != shape:
            raise ShapeError(f"init gave {list(values.shape)}, but the shape is {list(shape)}.")
        return values
    if init == "identity":
        if len(shape) != 2:
            raise ShapeError(f"an identity is a matrix, but the shape is {list(shape)}.")
        return np.eye(shape[0], shape[1])
    if init not in _SCHEMES:
        raise UnknownNameError.among("initialiser", init, ["zero", "one", "identity", *_SCHEMES])
    if fans is not None and (len(fans) != 2 or min(fans) < 1):
        raise ArgumentError(f"fans must be (fan in, fan out), each at least 1, not {fans}.")
    draw, variance = _SCHEMES[init]
    return draw(generator, shape) * math.sqrt(variance(*(fans or _fans(shape))))


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """Weights are taken to be [..., in, out], as matrices and ND4J's kernels are."""
    *window, inputs, outputs = shape if len(shape) > 1 else (math.prod(shape),) * 2
    return max(inputs * math.prod(window), 1), max(outputs * math.prod(window), 1)
