"""The run-time value of a list of tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from samediff.core.dtypes import DataType
from samediff.core.sizes import Size


@dataclass(frozen=True, eq=False, repr=False)
class TensorList:
    """An immutable list whose versions share cells, so that push and pop take constant time.

    Its elements are arrays or, at a `depth` above one, lists.
    """

    dtype: DataType
    depth: int = 1
    length: int = 0
    last: Any = None
    rest: TensorList | None = None
    # What all arrays within agree on: None for a size that varies, or for the whole if ranks do.
    element_shape: tuple[Size | None, ...] | None = None
    # Whether there is no array within, at any depth.
    is_bare: bool = True

    @classmethod
    def of(cls, dtype: DataType, elements: Iterable[Any], depth: int = 1) -> TensorList:
        result = cls(dtype, depth)
        for element in elements:
            result = result.pushed(element)
        return result

    def pushed(self, element: Any) -> TensorList:
        nested = isinstance(element, TensorList)
        shape, is_bare = self.element_shape, self.is_bare
        if not (nested and element.is_bare):
            added = element.element_shape if nested else element.shape
            shape, is_bare = added if is_bare else common_sizes(shape, added), False
        return TensorList(self.dtype, self.depth, self.length + 1, element, self, shape, is_bare)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        elements, cell = [], self
        while cell.rest is not None:
            elements.append(cell.last)
            cell = cell.rest
        return iter(elements[::-1])


def common_sizes(
    a: Sequence[Size | None] | None, b: Sequence[Size | None] | None
) -> tuple[Size | None, ...] | None:
    """What two shapes agree on: None for a size where they differ, or for all if ranks do."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b))
