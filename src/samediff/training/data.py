"""Turns a data set into batches of feeds, one at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np

from samediff.backends.feeds import Feeds
from samediff.core.dtypes import as_array
from samediff.core.errors import ArgumentError, FeedError, quoted
from samediff.graph.graph import Graph, Reference
from samediff.training.settings import checked_count

# Arrays by name, with one example a row; or batches, each of them feeds or a tuple of arrays.
Data: TypeAlias = Mapping[Any, Any] | Iterable[Any]

DEFAULT_BATCH_SIZE = 32


class Batches:
    """The batches of `data`, for any epoch and from any position in it."""

    def __init__(
        self,
        graph: Graph,
        data: Data,
        batch_size: int | None = None,
        shuffle: bool | None = False,
        seed: int = 0,
        mapping: Sequence[Reference] = (),
    ) -> None:
        self._graph, self._data, self._mapping = graph, data, list(mapping or graph.inputs)
        self._shuffle, self._seed = shuffle is not False, checked_count("seed", seed, least=0)
        self.count: int | None
        if isinstance(data, Mapping):
            self._columns = {key: _as_column(value) for key, value in data.items()}
            self._rows = _row_count(self._columns)
            size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
            self._size = checked_count("batch_size", size)
            self.count = math.ceil(self._rows / self._size)
            order = f"shuffled by seed {seed}" if self._shuffle else "in order"
            self.description = f"{self._rows} examples in batches of {self._size}, {order}"
        elif hasattr(data, "columns") and hasattr(data, "shape"):
            raise FeedError(
                "a data frame does not say which columns feed what. Pass a dict, as in "
                "{'x': frame[['a', 'b']], 'y': frame['label']}."
            )
        elif not isinstance(data, Iterable) or isinstance(data, np.ndarray | str):
            raise FeedError(
                "data is a dict of arrays, as in {'x': images, 'y': labels}, or an iterable of "
                f"such dicts, but found {type(data).__name__}."
            )
        elif batch_size is not None or shuffle:
            raise ArgumentError(
                f"batch_size and shuffle apply to a dict of arrays, but a {type(data).__name__} "
                "gives batches of its own. Leave them out."
            )
        else:
            self.count = _length(data)
            self.description = "batches from an iterable"

    @property
    def is_one_pass(self) -> bool:
        return isinstance(self._data, Iterator)

    def of_epoch(self, epoch: int = 0, start: int = 0) -> Iterator[Feeds]:
        if not isinstance(self._data, Mapping):
            yield from map(self._as_feeds, itertools.islice(self._data, start, None))
            return
        # The order depends on nothing but the seed and the epoch, so a resumed run repeats it.
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(self._rows) if self._shuffle else None
        for first in range(start * self._size, self._rows, self._size):
            rows = slice(first, first + self._size)
            # Rising indices read a memory-mapped file in order, and h5py accepts no others.
            chosen = rows if order is None else np.sort(order[rows])
            yield {key: x[chosen] if len(x.shape) else x for key, x in self._columns.items()}

    def _as_feeds(self, batch: Any) -> Feeds:
        if isinstance(batch, Mapping):
            return batch
        items = batch if isinstance(batch, tuple | list) else [batch]
        if len(items) != len(self._mapping):
            names = quoted(x.name for x in self._graph.resolve(self._mapping))
            raise FeedError(
                f"a batch has {len(items)} items, which cannot be matched to {names}. Yield dicts, "
                "or name the items with feature_mapping and label_mapping in the TrainingConfig."
            )
        return dict(zip(self._mapping, items))


def example_count(values: Sequence[Any]) -> int:
    """The size of a batch: the first axis of its feeds. One of size 1 may be broadcast."""
    sizes = {shape[0] for value in values if (shape := _as_column(value).shape)}
    sizes = sizes - {1} or {1}
    if len(sizes) > 1 or 0 in sizes:
        raise FeedError(
            f"the first axes of the feeds have sizes {sorted(sizes)}, so the batch has no size to "
            "weigh it by. Put the examples along the first axis of every feed."
        )
    return int(sizes.pop())


def leading_size(batch: Feeds) -> int:
    """The longest first axis, for a batch whose feeds need not agree on one."""
    longest = 0
    for x in batch.values():
        shape = getattr(x, "shape", None) or ((len(x),) if isinstance(x, list | tuple) else (1,))
        longest = max(longest, shape[0])
    return longest if batch else 1


def rows_of(feeds: Feeds, rows: slice, count: int) -> Feeds:
    """Some of the `count` examples in a batch."""
    columns = {key: _as_column(value) for key, value in feeds.items()}
    return {key: x[rows] if tuple(x.shape[:1]) == (count,) else x for key, x in columns.items()}


def _as_column(value: Any) -> Any:
    """What can be indexed stays as it is, so that an array on disk is read a batch at a time."""
    if hasattr(value, "iloc"):  # pandas' brackets go by label, and a frame's choose columns
        return np.asarray(value)
    return value if hasattr(value, "shape") and hasattr(value, "__getitem__") else _read(value)


def _read(value: Any) -> Any:
    # Python's floats keep their precision until they meet their placeholder's type.
    is_plain = isinstance(value, list | tuple | float)
    array = as_array(value)
    return np.asarray(value) if is_plain and array.dtype.kind == "f" else array


def _row_count(columns: Mapping[Any, Any]) -> int:
    lengths = {getattr(k, "name", k): x.shape[0] for k, x in columns.items() if len(x.shape)}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        found = ", ".join(f"{name!r} has {n}" for name, n in lengths.items()) or "there is none"
        raise FeedError(
            f"the arrays of a data set need the same number of rows, one or more, but {found}."
        )
    return int(next(iter(lengths.values())))


def _length(data: Iterable[Any]) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # a DataLoader over a stream has the method, but no answer
        return None
