"""The formulas of support vector machines, as LIBSVM defines them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import FLOAT32, FLOAT64, Array
from samediff.graph.variable import SDVariable
from samediff.ops.control.loop import build_while
from samediff.ops.nn.activations import Sigmoid, clamp
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.slicing import concat

# LIBSVM's limits. Its probabilities are what the iteration has reached when they end it.
_LEAST_SHARE = 1e-7
_MOST_SWEEPS = 100
_TOLERANCE = 0.005


def squared_distances(a: SDVariable, b: SDVariable) -> SDVariable:
    """Between each row of `a` and each of `b`, by one product: in float64, as its terms cancel."""
    wide_a, wide_b = a.cast_to(FLOAT64), b.cast_to(FLOAT64)
    squares = (wide_a * wide_a).sum(1, keepdims=True) + (wide_b * wide_b).sum(1)
    distances = maximum(squares - 2 * (wide_a @ wide_b.T), 0)
    return where(squares.eq(math.inf), squares, distances).cast_to(a.dtype)  # not inf - inf


def decisions_by_pair(kernel: SDVariable, coefficients: Array, counts: Sequence[int]) -> SDVariable:
    """[row, pair of classes], from the kernel [row, vector]. Each class has `counts` vectors.

    A vector has a coefficient for each other class.
    """
    ends, others = np.cumsum(counts).tolist(), len(counts) - 1
    blocks = [slice(end - count, end) for count, end in zip(counts, ends)]
    parts = concat([kernel[:, block] @ coefficients[:, block].T for block in blocks], 1)
    first, second = np.triu_indices(len(counts), 1)
    return Gather(1)(parts, first * others + second - 1) + Gather(1)(parts, second * others + first)


def by_class(firsts: SDVariable, seconds: SDVariable, classes: int) -> SDVariable:
    """[row, i, j]: what class i has against j, from what the two of each pair have."""
    first, second = np.triu_indices(classes, 1)
    places = np.zeros((classes, classes), np.int64)
    places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    return where(np.eye(classes, dtype=bool), 0, Gather(1)(concat([firsts, seconds], 1), places))


def votes(decisions: SDVariable, classes: int) -> SDVariable:
    """[row, class]: how many of its pairs each class wins."""
    wins = (decisions > 0).cast_to(FLOAT32)
    return by_class(wins, 1 - wins, classes).sum(2)


def coupled_probabilities(logits: SDVariable, classes: int) -> SDVariable:
    """[row, class], from the log odds of the first class of each pair.

    This is the second method of Wu, Lin and Weng (2004): the p that sums to 1 and has the least
    p'Qp, found one class at a time.
    """
    shares = clamp(Sigmoid()(logits), _LEAST_SHARE, 1 - _LEAST_SHARE)
    r = by_class(shares, 1 - shares, classes)
    diagonal = (r * r).sum(1)
    q = where(np.eye(classes, dtype=bool), diagonal.expand_dims(2), -r * r.permute(0, 2, 1))
    zero = logits.graph.literal(0)

    def q_times(p: SDVariable) -> SDVariable:
        return (q * p.expand_dims(1)).sum(2)

    def errors(p: SDVariable, qp: SDVariable) -> SDVariable:
        return (p * qp).sum(1, keepdims=True) - qp

    def improve(i: SDVariable, p: SDVariable, qp: SDVariable) -> list[SDVariable]:
        step = Gather(1)(errors(p, qp) / diagonal, i).expand_dims(1)
        moved = where(positions_along(p, 1).eq(i), p + step, p), qp + step * Gather(1)(q, i)
        return [i + 1 < classes, i + 1, *(y / (1 + step) for y in moved)]

    def sweep(count: SDVariable, p: SDVariable) -> list[SDVariable]:
        qp = q_times(p)
        is_far = abs(errors(p, qp)).max(1, keepdims=True) >= _TOLERANCE / classes
        _, better, _ = build_while(zero < classes, [zero, p, qp], improve)
        return [is_far.max() & (count + 1 < _MOST_SWEEPS), count + 1, where(is_far, better, p)]

    uniform = logits.graph.literal(1 / classes, logits.dtype).broadcast_to(diagonal.sizes)
    return build_while(zero < _MOST_SWEEPS, [zero, uniform], sweep)[1]
