"""Packed weights. Programs that need the same one share it, and it goes with the last of them."""

from __future__ import annotations

import weakref
from typing import NamedTuple, cast

import numpy as np

from samediff.backends.allocation import adjacent_bytes
from samediff.compiler.cpu.preparation import Preparation, Recipe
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

    def __init__(self, preparation: Preparation) -> None:
        editions = [Edition.of(result.recipe) for result in preparation.results]
        self.by_edition: dict[Edition, Array] = {}
        self.due = np.zeros((preparation.job_count, 1), bool)
        missing: dict[Edition, int] = {}
        for edition, result in zip(editions, preparation.results):
            if (array := _in_use.get(edition)) is not None:
                self.by_edition[edition] = array
            elif edition not in missing:
                missing[edition] = cast(int, result.buffer.bytes)
                self.due[list(result.jobs)] = True
        self.by_edition.update(zip(missing, adjacent_bytes([*missing.values()])))
        self.arrays = tuple(map(self.by_edition.__getitem__, editions))

    def share(self) -> None:
        """Offer the arrays to other programs, now that they are filled."""
        _in_use.update(self.by_edition)
