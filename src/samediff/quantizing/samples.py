"""Takes as many examples from a data set as time and memory allow, and holds some out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samediff.backends.feeds import Feeds, checked_values
from samediff.core.errors import FeedError, quoted
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.training.classifiers.batch_size import baked_batch_size
from samediff.training.data import Batches, Data, leading_size

Batch: TypeAlias = dict[SDVariable, Any]

LEAST_EXAMPLES = 8
# Two to check each other while fitting, and one to hold out.
_LEAST_BATCHES = 3
_MOST_BATCHES, _LARGEST_BATCH = 128, 64
_HELD_OUT_SHARE = 1 / 8


class Samples(NamedTuple):
    calibration: list[Batch]
    held_out: list[Batch]


class Sampler:
    """Reads batches for the `inputs` of a graph. Whatever else the data holds is ignored."""

    def __init__(self, graph: Graph, inputs: Sequence[SDVariable], data: Data) -> None:
        self._graph, self._inputs, self._data = graph, inputs, data
        if isinstance(data, Mapping):
            self._data = columns = self._named(data)
            if all(
                x.shape is not None and len(_shape(columns[x.name])) == x.ndim + 1 for x in inputs
            ):
                self._data = (dict(zip(columns, row)) for row in _in_any_order(columns))
        self._baked = baked_batch_size(inputs)
        self._batches = self._read(self._baked or 1)
        if (first := next(self._batches, None)) is None:
            raise _too_few(0, 0)
        self.first: Batch = first

    def split(self, affordable: int) -> Samples:
        """Of about so many batches like the first, if there are enough."""
        batches: Iterator[Batch] = itertools.chain([self.first], self._batches)
        if isinstance(self._data, Mapping) and not self._baked:
            examples = min(affordable, Batches(self._graph, self._data, 1).count or 0)
            size = min(math.ceil(examples / _MOST_BATCHES), _LARGEST_BATCH)
            batches, affordable = self._read(size), affordable // size
        least = max(math.ceil(LEAST_EXAMPLES / _examples_in([self.first])), _LEAST_BATCHES)
        taken = list(itertools.islice(batches, max(min(affordable, _MOST_BATCHES), least)))
        if len(taken) < _LEAST_BATCHES or _examples_in(taken) < LEAST_EXAMPLES:
            raise _too_few(_examples_in(taken), len(taken))
        if all(_are_equal(batch, taken[0]) for batch in taken[1:]):
            raise FeedError(
                "the examples are all the same, so the model would suit no others. Give inputs "
                "like those that it will meet."
            )
        held = math.ceil(len(taken) * _HELD_OUT_SHARE)
        return Samples(taken[:-held], taken[-held:])

    def _read(self, size: int) -> Iterator[Batch]:
        if not isinstance(self._data, Mapping):
            return map(self._checked, Batches(self._graph, self._data).of_epoch())
        batches = Batches(self._graph, self._data, size, shuffle=True).of_epoch()
        first = next(batches)
        whole = (feeds for feeds in batches if leading_size(feeds) == size)
        return map(self._checked, itertools.chain([first], whole))

    def _named(self, feeds: Feeds) -> dict[str, Any]:
        given = {str(getattr(key, "name", key)): value for key, value in feeds.items()}
        if missing := [x.name for x in self._inputs if x.name not in given]:
            raise FeedError(
                f"the data has {quoted(given) or 'no arrays'}, but the model needs "
                f"{quoted(missing)}. Name the arrays for the model's inputs."
            )
        return {x.name: given[x.name] for x in self._inputs}

    def _checked(self, feeds: Feeds) -> Batch:
        values = checked_values(self._inputs, list(self._named(feeds).values()))
        # A loader may fill the same array again.
        return {
            x: v.copy() if isinstance(v, np.ndarray) else v for x, v in zip(self._inputs, values)
        }


def _shape(column: Any) -> tuple[int, ...]:
    return tuple(getattr(column, "shape", ()))


def _in_any_order(columns: Mapping[str, Any]) -> Iterator[list[Any]]:
    """The rows of arrays in which each row is a whole batch."""
    count = min(_shape(column)[0] for column in columns.values())
    for i in np.random.default_rng(0).permutation(count):
        yield [column[i : i + 1][0] for column in columns.values()]


def _are_equal(one: Batch, other: Batch) -> bool:
    return all(
        isinstance(value, np.ndarray) and np.array_equal(value, other[x])
        for x, value in one.items()
    )


def not_finite(place: str) -> FeedError:
    return FeedError(
        f"on this data, the float model's values at {place!r} are not finite. "
        "Check the data for NaN, and for its scale."
    )


def _examples_in(batches: Sequence[Batch]) -> int:
    return sum(map(leading_size, batches))


def _too_few(examples: int, batches: int) -> FeedError:
    return FeedError(
        f"the data has too few examples: {examples}, in {batches} batches. Give at least "
        f"{LEAST_EXAMPLES}, in {_LEAST_BATCHES} or more batches. About a hundred are plenty."
    )
