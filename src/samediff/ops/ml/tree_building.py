"""From trees with any kind of test to a `TreeEnsemble`, whose only test is x <= threshold."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import FLOAT64, INT32, INT64, Array
from samediff.core.errors import ArgumentError
from samediff.core.limits import count_unpacked
from samediff.ops.ml.trees import NEUTRAL, Combine, TreeEnsemble
from samediff.ops.primitives.sources import Literal


class Mode(enum.IntEnum):
    """How a test compares its feature with its value, by ONNX's numbers."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


class Tests(NamedTuple):
    """Vectors with an element for each test. A child is the number of a test, or `~leaf`."""

    features: Array
    modes: Array
    values: Array
    is_true_of_nan: Array
    if_true: Array
    if_false: Array
    # The values of each test whose mode is MEMBER, in turn.
    sets: Sequence[Array] = ()


class Votes(NamedTuple):
    """Vectors: each leaf gives weights to any number of targets."""

    leaves: Array
    targets: Array
    weights: Array


def ensemble_of(
    roots: Array, tests: Tests, votes: Votes, leaf_count: int, target_count: int, combine: Combine
) -> TreeEnsemble:
    count = len(tests.modes)
    for what, numbers, low, end in (
        ("node", np.concatenate([roots, tests.if_true, tests.if_false]), -leaf_count, count),
        ("feature", tests.features, 0, 2**31),
        ("mode", tests.modes, 0, len(Mode)),
        ("target", votes.targets, 0, min(target_count, 2**31)),
    ):
        for wrong in numbers[(numbers < low) | (numbers >= end)]:
            is_leaf = what == "node" and wrong < 0
            raise ArgumentError(
                f"there is no {f'leaf {~wrong}' if is_leaf else f'{what} {wrong}'}."
            )
    origins, thresholds, nan_goes_first, children = _splits(tests)
    # The splits of one test go together, so that a tree's stay close to each other.
    order = origins.argsort(kind="stable")
    renumbered = np.concatenate([order.argsort(), np.arange(-leaf_count, 0)]).astype(INT32)
    tables = (
        renumbered[roots],
        tests.features[origins[order]].astype(INT32),
        thresholds[order],
        nan_goes_first[order],
        renumbered[children[order]],
        *_leaves(votes, leaf_count, target_count, combine),
    )
    return TreeEnsemble(target_count, combine, *map(Literal.of, tables))


def _splits(tests: Tests) -> list[Array]:
    """Each split's test, threshold, way for NaN and children. Split i starts test i."""
    _, modes, values, is_true_of_nan, if_true, if_false, sets = tests
    thresholds = np.where(np.isin(modes, (Mode.LT, Mode.GTE)), _below(values), values)
    is_reversed = np.isin(modes, (Mode.GTE, Mode.GT))
    thresholds[is_reversed & np.isnan(values)] = math.inf
    children = np.stack([if_true, if_false], 1)
    children[is_reversed] = children[is_reversed, ::-1]
    columns = [np.arange(len(modes)), thresholds, is_true_of_nan != is_reversed, children]

    if len(sets) < (needed := (modes == Mode.MEMBER).sum()):
        raise ArgumentError(f"{needed} nodes test membership, but there are {len(sets)} sets.")
    searches, remaining = _Searches(len(modes)), iter(sets)
    for test in np.flatnonzero(modes >= Mode.EQ).tolist():
        members = next(remaining) if modes[test] == Mode.MEMBER else values[test : test + 1]
        outside, inside = int(if_false[test]), int(if_true[test])
        has_nan = bool(is_true_of_nan[test])
        if modes[test] == Mode.NEQ:
            outside, inside, has_nan = inside, outside, False
        first = searches.split(test, _edges(members), (outside, inside), has_nan)
        for column, entry in zip(columns, first):
            column[test] = entry
    added = zip(columns, zip(*searches.splits))
    return [np.concatenate([column, more]) for column, more in added] or columns


def _below(values: Array) -> Array:
    """The thresholds for which x <= threshold means x < value. Nothing is at most NaN."""
    return np.where(values == -math.inf, math.nan, np.nextafter(values, -math.inf))


def _edges(members: Array) -> list[float]:
    """For each member, the thresholds just before and just after it."""
    ascending = np.unique(members[~np.isnan(members)])
    edges: list[float] = np.stack([_below(ascending), ascending], 1).ravel().tolist()
    return edges or [math.nan, math.nan]


_Split = tuple[int, float, bool, tuple[int, int]]


class _Searches:
    """Binary searches that stand for tests of equality. Their splits are numbered from `start`."""

    def __init__(self, start: int) -> None:
        self._start = start
        self.splits: list[_Split] = []

    def split(
        self, test: int, edges: Sequence[float], ends: tuple[int, int], is_nan_second: bool
    ) -> _Split:
        """The first split. Below all `edges` lies `ends[0]`, and at each the end changes.

        NaN is sent below the first edge, or else between it and the second.
        """

        def between(low: int, high: int) -> _Split:
            middle = (low + high) // 2
            children = child(low, middle), child(middle + 1, high)
            return test, edges[middle], middle >= is_nan_second, children

        def child(low: int, high: int) -> int:
            if low == high:
                return ends[low % 2]
            self.splits.append(between(low, high))
            return self._start + len(self.splits) - 1

        return between(0, len(edges))


def _leaves(votes: Votes, count: int, target_count: int, combine: Combine) -> tuple[Array, Array]:
    """Each leaf's first target, and weights for as many as the widest leaf needs."""
    leaves, targets, weights = (x[votes.weights != NEUTRAL[combine]] for x in votes)
    firsts = np.full(count, min(target_count, 2**31) - 1, INT64)
    np.minimum.at(firsts, leaves, targets)
    width = int((targets - firsts[leaves]).max(initial=0)) + 1
    firsts = np.minimum(firsts, target_count - width)
    count_unpacked(max(count * width - len(votes.weights), 0) * FLOAT64.itemsize, "its leaves")
    table = np.full((count, width), NEUTRAL[combine])
    getattr(np, combine).at(table, (leaves, targets - firsts[leaves]), weights)
    return firsts.astype(INT32), table
