"""Packed weights on disk, for a user who allows that. A later process maps them, and packs nothing.

An entry is found by the weights' own bytes and by the kernels that pack them, so none is stale.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from samediff.compiler.cpu.preparation import Recipe
from samediff.compiler.llvm import disk_cache
from samediff.compiler.llvm.target import CACHE_LINE
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError
from samediff.core.paging import paged_file_of
from samediff.graph.variable import Weight

_SETTING = "SAMEDIFF_WEIGHT_CACHE_GB"
# Less is packed as soon as it is read.
_LEAST_BYTES = 4096


def allowed_bytes() -> int:
    text = os.environ.get(_SETTING) or "0"
    try:
        if 0 <= (gigabytes := float(text)) < math.inf:
            return int(min(gigabytes, 2**32) * 10**9)
    except ValueError:
        pass
    raise ArgumentError(f"{_SETTING} is {text!r:.60}. Set it to a number of gigabytes, such as 4.")


def is_worth_keeping(recipe: Recipe, size: int) -> bool:
    """A weight that training or an assignment has changed is unlikely to come again."""
    return size >= _LEAST_BYTES and all(weight.version == 0 for weight in recipe.weights)


class WeightEntry:
    """The place in the cache of what these recipes give, each in so many bytes."""

    def __init__(self, sizes: Mapping[Recipe, int], threads: int) -> None:
        weights = list(dict.fromkeys(weight for recipe in sizes for weight in recipe.weights))
        digests = dict(zip(weights, _digests(weights, threads)))
        identity = [(r.digest, [digests[w] for w in r.weights], size) for r, size in sizes.items()]
        self._key = hashlib.sha256(repr(identity).encode()).hexdigest()
        self._sizes = list(sizes.values())
        rooms = (size + -size % CACHE_LINE for size in self._sizes)
        *self._starts, self._total = itertools.accumulate(rooms, initial=0)

    def read(self) -> list[Array] | None:
        if (memory := disk_cache.mapped_weights(self._key, self._total)) is None:
            return None
        return [np.frombuffer(memory, np.uint8, *span) for span in zip(self._sizes, self._starts)]

    def write(self, arrays: Sequence[Array]) -> None:
        parts = [part for x in arrays for part in (x.data, bytes(-len(x) % CACHE_LINE))]
        disk_cache.write_weights(self._key, parts, allowed_bytes())


def _digests(weights: Sequence[Weight], threads: int) -> list[bytes]:
    from concurrent.futures import ThreadPoolExecutor

    try:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(_digest, weights))
    except RuntimeError:  # no thread can start while Python exits
        return list(map(_digest, weights))


def _digest(weight: Weight) -> bytes:
    digest = hashlib.sha256(weight.array.ravel().view(np.uint8).data).digest()
    if (file := paged_file_of(weight.array)) is not None:
        file.evict()
    return digest
