"""Memory for generated code, which NumPy owns."""

import functools
import gc
import itertools
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from samediff.core.checks import shape_text
from samediff.core.dtypes import Array, DataType
from samediff.core.errors import OutOfMemoryError
from samediff.graph.graph import Graph

_ALIGNMENT = 64
_LEAST_RECYCLED_BYTES = 2**17
# Less than this stays in the cache, and needs few pages of any size.
_LEAST_ADJACENT_BYTES = 2**24
_BYTES_BETWEEN_COLLECTIONS = 2**26

_bytes_since_collection = 0


def empty(shape: Sequence[int], dtype: DataType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise no_memory(f"{dtype}{shape_text(shape)}") from None


def no_memory(what: str) -> OutOfMemoryError:
    return OutOfMemoryError(f"there is no memory for {what}. Try a smaller batch or input.")


def aligned_bytes(count: int) -> Array:
    """Memory that starts on a cache line, so that no vector straddles two."""
    global _bytes_since_collection
    _bytes_since_collection += count
    try:
        memory = np.empty(count + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise no_memory(f"{count / 2**30:,.1f} GiB") from None
    return memory[-memory.ctypes.data % _ALIGNMENT :][:count]


def adjacent_bytes(counts: Sequence[int]) -> list[Array]:
    """`aligned_bytes` for each count: one after another, and in huge pages where there are any.

    A run that streams through all its weights then takes up to a fifth less time. Each part gives
    its memory back when it is dropped.
    """
    global _bytes_since_collection
    *starts, total = itertools.accumulate((n + -n % _ALIGNMENT for n in counts), initial=0)
    if total < _LEAST_ADJACENT_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return list(map(aligned_bytes, counts))
    _bytes_since_collection += total
    try:
        memory = mmap.mmap(-1, total, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise no_memory(f"{total / 2**30:,.1f} GiB") from None
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    parts = [np.frombuffer(memory, np.uint8, count, start) for count, start in zip(counts, starts)]
    for part, start in zip(parts, starts):
        first = start + -start % mmap.PAGESIZE
        if (length := (start + len(part) - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            weakref.finalize(part, memory.madvise, mmap.MADV_DONTNEED, first, length).atexit = False
    return parts


@contextmanager
def making_room_for(graph: Graph) -> Iterator[None]:
    """Before the block loads or copies `graph`, free the dropped ones if they may be large.

    A graph has cycles, and Python's collector goes by the number of objects, not by their bytes.
    """
    global _bytes_since_collection
    if _bytes_since_collection > _BYTES_BETWEEN_COLLECTIONS and gc.isenabled():
        _bytes_since_collection = 0
        gc.collect()
    yield
    _bytes_since_collection += sum(x.weight.array.nbytes for x in graph.variables if x.weight)


class Recycler:
    """Makes the arrays for one result. Fresh pages cost as much as filling them, so the memory of
    a large one serves again once the caller has dropped it and every view of it.
    """

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=1)
        self._latest = 0

    def maker(self, shape: tuple[int, ...], dtype: DataType) -> Callable[[], Array]:
        count = math.prod(shape) * dtype.itemsize
        if count < _LEAST_RECYCLED_BYTES:
            return functools.partial(empty, shape, dtype)
        return functools.partial(self._leased, count, shape, dtype)

    def _leased(self, count: int, shape: tuple[int, ...], dtype: DataType) -> Array:
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or not count <= len(memory) <= count + count // 4:
            # A result that has grown, as a decoder's cache does, will grow again.
            has_grown = 0 < self._latest < count
            memory = aligned_bytes(count + count // 8 * has_grown)
        self._latest = count
        return np.ndarray(shape, dtype, np.asarray(_Lease(memory, self._spare)))


class _Lease:
    """The base of every view of a result, which therefore outlives them all."""

    def __init__(self, memory: Array, spare: deque[Array]) -> None:
        self._memory, self._spare = memory, spare
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        self._spare.append(self._memory)


def array_at(address: int, shape: tuple[int, ...], dtype: DataType) -> Array:
    """A view of memory that something else keeps alive."""
    if 0 in shape:
        return empty(shape, dtype)
    interface = {"data": (address, False), "shape": shape, "typestr": f"V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def unshared(arrays: Sequence[Array | None], feeds: Sequence[Any]) -> list[Array | None]:
    """`arrays`, with None for each that may share memory with a feed or with another of them."""
    spans = sorted(
        (*byte_bounds(array), i)
        for i, array in enumerate((*arrays, *feeds))
        if isinstance(array, np.ndarray) and array.size
    )
    shared, reach, furthest = set(), 0, -1
    for start, end, i in spans:
        if start < reach:
            shared |= {i, furthest}
        if end > reach:
            reach, furthest = end, i
    return [None if i in shared else array for i, array in enumerate(arrays)]
