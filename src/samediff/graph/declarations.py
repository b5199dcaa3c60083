"""Reads the shapes and values that users declare."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from samediff.core.dtypes import Array, DataTypeLike, as_array, as_dtype
from samediff.core.errors import GraphError, ShapeError
from samediff.core.sizes import LONGEST_AXIS, Shape, Size, SizeExpr, fresh_size
from samediff.core.text import printable

ShapeLike: TypeAlias = Sequence[int | str | SizeExpr | None] | None


def symbolic_shape(shape: ShapeLike, symbols: dict[str, SizeExpr]) -> Shape | None:
    """A shape with a symbol for each dynamic dimension. Named ones are kept in `symbols`."""
    if shape is None:
        return None
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise ShapeError(f"a shape is a sequence of sizes, such as ({shape!r},), not {shape!r}.")
    return tuple(_size(size, symbols) for size in shape)


def symbolic_shapes(shapes: Sequence[Any]) -> list[Shape]:
    """Shapes of known ranks, in all of which one name is one size."""
    symbols: dict[str, SizeExpr] = {}
    for shape in shapes:
        if isinstance(shape, str) or not isinstance(shape, Sequence | np.ndarray):
            raise ShapeError(f"a shape is a sequence of sizes, such as x.shape, not {shape!r:.60}.")
    return [
        tuple(n if type(n) is int and n != -1 else _size(n, symbols) for n in shape)
        for shape in shapes
    ]


def _size(size: object, symbols: dict[str, SizeExpr]) -> Size:
    if isinstance(size, SizeExpr):
        return size
    if isinstance(size, str):
        return symbols.setdefault(size, fresh_size(printable(size)))
    if isinstance(size, int | np.integer) and 0 <= size <= LONGEST_AXIS:
        return int(size)
    if size is None or (isinstance(size, int | np.integer) and size == -1):
        return fresh_size()
    raise ShapeError(f"{size!r} is no size. Use an integer from 0, a name, or None for any.")


def fixed_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise ShapeError(f"a stored value needs sizes that are integers from 0, not {shape!r}.")
    return tuple(map(int, sizes))


def owned_array(value: Any, dtype: DataTypeLike | None = None) -> Array:
    """A dense copy of `value`, for a graph to store."""
    return np.array(as_array(value, None if dtype is None else as_dtype(dtype)), order="C")


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise GraphError(f"a name must be a string that is not empty, not {name!r:.60}.")
    return name
