"""Clipping gradients by their joint norm."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from samediff.core.dtypes import FLOAT32, FLOAT64
from samediff.graph.variable import SDVariable
from samediff.ops.math.functions import Square
from samediff.ops.math.statistics import scale_for_magnitude
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.spread import WideSquare
from samediff.ops.primitives.transcendental import sqrt

# A factor much below this would lose its digits in float32.
_TINY = 2.0**-100


def clipping_factors(gradients: Sequence[SDVariable], limit: SDVariable) -> list[SDVariable]:
    """Two float64s. Multiplied by each in turn, the gradients have a norm of at most `limit`."""
    factor = minimum(limit.cast_to(FLOAT64) / (_joint_norm(gradients) + 1e-6), 1)
    first = maximum(factor, _TINY)
    return [first, factor / first]


def _joint_norm(gradients: Sequence[SDVariable]) -> SDVariable:
    if all(g.dtype == FLOAT32 for g in gradients):
        return _root_of_sum(map(WideSquare(), gradients))
    wide = [g.cast_to(FLOAT64) for g in gradients]
    scale = scale_for_magnitude(functools.reduce(maximum, (abs(g).max() for g in wide)))
    return _root_of_sum(Square()(g * scale) for g in wide) / scale


def _root_of_sum(squares: Iterable[SDVariable]) -> SDVariable:
    return sqrt(functools.reduce(SDVariable.add, (each.sum() for each in squares)))
