"""Packed weights. Programs that need the same one share it, and it goes with the last of them."""

from __future__ import annotations

import weakref
from typing import NamedTuple, cast

import numpy as np

from samediff.backends.allocation import adjacent_bytes
from samediff.backends.weight_cache import WeightEntry, allowed_bytes, is_worth_keeping
from samediff.compiler.cpu.preparation import Packed, Preparation, Recipe
from samediff.core.dtypes import Array


class Edition(NamedTuple):
    """A recipe, and the versions of its weights that it was followed with."""

    recipe: Recipe
    versions: tuple[int, ...]

    @classmethod
    def of(cls, recipe: Recipe) -> Edition:
        return cls(recipe, tuple(weight.version for weight in recipe.weights))

    @property
    def is_current(self) -> bool:
        return self == self.of(self.recipe)


_in_use: weakref.WeakValueDictionary[Edition, Array] = weakref.WeakValueDictionary()


class Packing:
    """Memory for the results of a preparation, of which only those that nobody has are due."""

    def __init__(self, preparation: Preparation, threads: int) -> None:
        editions = [Edition.of(result.recipe) for result in preparation.results]
        self.by_edition: dict[Edition, Array] = {}
        missing: dict[Edition, Packed] = {}
        for edition, result in zip(editions, preparation.results):
            if (array := _in_use.get(edition)) is not None:
                self.by_edition[edition] = array
            else:
                missing.setdefault(edition, result)
        sizes = {edition: cast(int, result.buffer.bytes) for edition, result in missing.items()}
        self._unsaved = self._map_from_disk(sizes, threads) if allowed_bytes() else None
        due = [edition for edition in missing if edition not in self.by_edition]
        self.due = np.zeros((preparation.job_count, 1), bool)
        self.due[[job for edition in due for job in missing[edition].jobs]] = True
        self.by_edition.update(zip(due, adjacent_bytes([sizes[edition] for edition in due])))
        self.arrays = tuple(map(self.by_edition.__getitem__, editions))

    def _map_from_disk(
        self, sizes: dict[Edition, int], threads: int
    ) -> tuple[WeightEntry, list[Edition]] | None:
        """If there is no such entry, it gives that, and what to write there."""
        kept = [edition for edition, n in sizes.items() if is_worth_keeping(edition.recipe, n)]
        if not kept:
            return None
        entry = WeightEntry({edition.recipe: sizes[edition] for edition in kept}, threads)
        if (arrays := entry.read()) is None:
            return entry, kept
        self.by_edition.update(zip(kept, arrays))
        return None

    def share(self) -> None:
        """Offer the arrays to other programs and processes, now that they are filled."""
        _in_use.update(self.by_edition)
        if self._unsaved is not None:
            entry, editions = self._unsaved
            if all(edition.is_current for edition in editions):
                entry.write([self.by_edition[edition] for edition in editions])
