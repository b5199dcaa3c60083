"""The run-time value of a map, or of a list of maps."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import repeat
from typing import Any

from samediff.core.dtypes import Array


@dataclass(frozen=True, eq=False)
class Maps:
    """A vector of `keys`, and a vector of `values` or, for a list of maps, a row for each."""

    keys: Array
    values: Array

    def as_dicts(self) -> dict[Any, Any] | list[dict[Any, Any]]:
        keys, values = self.keys.tolist(), self.values.tolist()
        if self.values.ndim == 1:
            return dict(zip(keys, values))
        return [*map(dict, map(zip, repeat(keys), values))]
