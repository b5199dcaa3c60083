"""Indices: an expression over loop symbols for each axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from samediff.compiler.ir.buffers import flat_index
from samediff.core.sizes import Shape, Size, Symbol, minimum, product, symbols_in

Index: TypeAlias = tuple[Size, ...]


def loop_index(shape: Sequence[Size]) -> Index:
    """An index that ranges over `shape`: a new symbol for each axis that is longer than 1."""
    return tuple(0 if size == 1 else Symbol("i", extent=size).size for size in shape)


def loop_symbols(index: Sequence[Size]) -> list[Symbol]:
    return [
        symbol
        for coordinate in index
        for symbol in symbols_in(coordinate)
        if symbol.extent is not None
    ]


def broadcast_index(index: Index, source: Shape, target: Shape) -> Index:
    """An axis that may or may not be repeated is read with a stride that says which."""
    skipped = len(target) - len(source)
    return tuple(
        0 if size == 1 else i if size == full or isinstance(size, int) else i * minimum(size - 1, 1)
        for i, size, full in zip(index[skipped:], source, target[skipped:])
    )


def reshaped(index: Sequence[Size], shape: Shape, new_shape: Shape) -> Index:
    """The index in `new_shape` of the element at `index` in `shape`.

    Axes are split and merged in the smallest groups that match, so the others stay as they are.
    """
    if shape == new_shape:
        return tuple(index)
    old = [axis for axis, size in enumerate(shape) if size != 1]
    new = [axis for axis, size in enumerate(new_shape) if size != 1]
    result: list[Size] = [0] * len(new_shape)
    while old or new:
        old_group, new_group = _innermost_group(old, shape, new, new_shape)
        position = flat_index(
            [index[axis] for axis in old_group], [shape[axis] for axis in old_group]
        )
        for axis in new_group[:0:-1]:
            result[axis], position = position % new_shape[axis], position // new_shape[axis]
        for axis in new_group[:1]:
            result[axis] = position
        old, new = old[: len(old) - len(old_group)], new[: len(new) - len(new_group)]
    return tuple(result)


def _innermost_group(
    old: list[int], shape: Shape, new: list[int], new_shape: Shape
) -> tuple[list[int], list[int]]:
    counts = {product(new_shape[a] for a in new[start:]): start for start in range(len(new))}
    for start in reversed(range(len(old))):
        if (match := counts.get(product(shape[a] for a in old[start:]))) is not None:
            return old[start:], new[match:]
    return old, new
