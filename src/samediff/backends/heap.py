"""The heap that a run's lists live on, and the way between those and Python's."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from samediff.backends.allocation import aligned_bytes, array_at
from samediff.compiler.cpu.runtime.linked_lists import CONTENT, PREVIOUS, RANK, SHAPE
from samediff.core.dtypes import Array, DataType
from samediff.core.lists import TensorList

_FIRST_CHUNK_BYTES = 2**16


class Heap:
    """Each cell is converted once, so a host step in a loop pays only for what the step added."""

    def __init__(self) -> None:
        self._chunks: list[Array] = []
        self._used = 0
        self._lists: dict[int, TensorList] = {}
        self._handles: dict[TensorList, int] = {}
        self._lent: list[Array] = []

    def reset(self) -> None:
        """The run is over. Its chunks will serve the next."""
        self._used, self._lists, self._handles, self._lent = 0, {}, {}, []

    def next_chunk(self, least: int) -> tuple[int, int]:
        """The start and the end of some memory that this run has not used."""
        if self._used == len(self._chunks) or len(self._chunks[self._used]) <= least:
            so_far = sum(map(len, self._chunks[: self._used]))
            self._chunks[self._used :] = [
                aligned_bytes(least + max(so_far // 2, _FIRST_CHUNK_BYTES))
            ]
        chunk, self._used = self._chunks[self._used], self._used + 1
        return chunk.ctypes.data, chunk.ctypes.data + len(chunk)

    def to_python(self, handle: int, dtype: DataType, depth: int) -> TensorList:
        unseen = []
        while handle and handle not in self._lists:
            unseen.append(handle)
            handle = _fields(handle)[PREVIOUS]
        items = self._lists[handle] if handle else TensorList(dtype, depth)
        for handle in reversed(unseen):
            cell = _fields(handle)
            if depth > 1:
                items = items.pushed(self.to_python(cell[CONTENT], dtype, depth - 1))
            else:
                shape = tuple(cell[SHAPE : SHAPE + cell[RANK]])
                items = items.pushed(array_at(cell[CONTENT], shape, dtype).copy())
            self._lists[handle], self._handles[items] = items, handle
        return items

    def from_python(self, items: TensorList) -> int:
        unseen = []
        while items.rest is not None and items not in self._handles:
            unseen.append(items)
            items = items.rest
        handle = self._handles.get(items, 0)
        for items in reversed(unseen):
            if items.depth > 1:
                content = [self.from_python(items.last), 0]
            else:
                content = [self._lend(items.last), items.last.ndim, *items.last.shape]
            handle = self._lend(np.array([handle, len(items), *content], np.int64))
            self._lists[handle], self._handles[items] = items, handle
        return handle

    def _lend(self, array: Array) -> int:
        self._lent.append(np.require(array, requirements=["C", "A"]))
        return self._lent[-1].ctypes.data


def _fields(handle: int) -> Any:
    return ctypes.cast(handle, ctypes.POINTER(ctypes.c_int64))
