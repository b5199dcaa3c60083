"""The seeds of random ops that were given none.

A seed that the user gave is a promise, and one that was drawn is not: a second use of a composite,
a function or a graph gets others in place of the drawn ones. So those lie in a range of their own,
just beyond the 64 bits that random ops read, and are known wherever they are copied or saved.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

FIRST_DRAWN = 2**64
_DRAWN = range(FIRST_DRAWN, FIRST_DRAWN + 2**63)

_series: ContextVar[Iterator[int] | None] = ContextVar("seeds", default=None)


def seed_or_drawn(seed: int | None) -> int:
    """A missing seed comes from NumPy's global generator, unless a series is in force."""
    if seed is not None:
        return seed
    if (series := _series.get()) is not None:
        return next(series)
    return _DRAWN[int(np.random.randint(2**63 - 1, dtype=np.int64))]


def is_drawn(value: object) -> bool:
    return type(value) is int and value in _DRAWN


@contextmanager
def seeds_from(origin: Callable[[], bytes]) -> Iterator[None]:
    """Missing seeds are a series that `origin` decides. It is asked once the first is needed."""

    def series() -> Iterator[int]:
        start = origin()
        yield from (_hashed(start + b"%d" % count) for count in itertools.count())

    token = _series.set(series())
    try:
        yield
    finally:
        _series.reset(token)


def global_generator_state() -> bytes:
    """An origin that `numpy.random.seed` fixes, and that leaves the generator where it is."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if generator.seed_seq is not None:  # which `numpy.random.seed` takes away
        return os.urandom(16)  # or two loads of a file would draw alike
    return repr(generator.state).encode()


def holds_drawn_seed(value: object) -> bool:
    return _with_seeds(value, lambda seed: seed ^ 1) is not value


def reseeded(value: T, salt: int) -> T:
    """An op or a subgraph with other drawn seeds. Those that were equal still are."""
    result: T = _with_seeds(value, lambda seed: _hashed(b"%d %d" % (seed, salt)))
    return result


def _with_seeds(value: Any, change: Callable[[int], int]) -> Any:
    """It is `value` itself if that holds no drawn seed."""
    if is_drawn(value):
        return change(value)
    if type(value) is tuple:
        items = tuple(_with_seeds(item, change) for item in value)
        return value if all(a is b for a, b in zip(items, value)) else items
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.compare and field.init]
        old = tuple(getattr(value, name) for name in names)
        if (new := _with_seeds(old, change)) is not old:
            return dataclasses.replace(value, **dict(zip(names, new)))
    return value


def _hashed(text: bytes) -> int:
    return _DRAWN[int.from_bytes(hashlib.sha256(text).digest()[:8]) >> 1]
