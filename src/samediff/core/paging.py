"""Keeps large weights in a temporary file, from which the system reads what is looked at.

The file has no name, so nothing else can change it, and it goes with the last array in it. Mapping
a model's own file would not do: a later save would change the weights, or crash the process.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import BinaryIO, TypeAlias

import numpy as np

from samediff.core.dtypes import Array

Raw: TypeAlias = bytes | memoryview

_LEAST_BYTES = 2**26
_ALIGNMENT = 64
_BYTES_PER_READ = 2**20


class PagedFile(mmap.mmap):
    def evict(self) -> None:
        """Give back the memory of all that was looked at."""
        self.madvise(mmap.MADV_DONTNEED)


def paged_file_of(array: Array) -> PagedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, PagedFile) else None


def is_worth_paging(total_bytes: int) -> bool:
    return total_bytes >= _LEAST_BYTES and hasattr(mmap, "MADV_DONTNEED")


class Pager(contextlib.ExitStack):
    """Writes temporary files. What it has written outlasts it."""

    _file: BinaryIO | None = None
    _room = 0

    def read(self, source: BinaryIO, size: int) -> Raw:
        """`source.read(size)`. Without room for a file, that costs memory and nothing else."""
        start, total = source.tell(), os.fstat(source.fileno()).st_size
        if size >= mmap.PAGESIZE and is_worth_paging(total):
            with contextlib.suppress(OSError):
                return self._filled(functools.partial(_copy, source, size), size, total)
            source.seek(start)
        return source.read(size)

    def written(self, parts: Iterable[Raw], size: int, total: int) -> memoryview:
        """A read-only copy of `size` bytes in `parts`, out of about `total` that will come."""
        return self._filled(functools.partial(_write, parts), size, total)

    def _filled(self, fill: Callable[[BinaryIO], None], size: int, total: int) -> memoryview:
        room, self._room = self._room, 0  # a file that failed is not used again
        if self._file is None or room < size + _ALIGNMENT:
            self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            room = self._file.truncate(max(size, total + total // 32) + _ALIGNMENT)
            self._mapped = memoryview(PagedFile(self._file.fileno(), room, access=mmap.ACCESS_READ))
        start = self._file.seek(-self._file.tell() % _ALIGNMENT, os.SEEK_CUR)
        fill(self._file)
        self._room = len(self._mapped) - self._file.tell()
        return self._mapped[start : self._file.tell()]


def _write(parts: Iterable[Raw], file: BinaryIO) -> None:
    for part in parts:
        rest = memoryview(part)
        while rest:
            rest = rest[file.write(rest) :]


def _copy(source: BinaryIO, size: int, file: BinaryIO) -> None:
    """Linux copies from file to file by itself, in half the time."""
    position, end = source.tell(), source.tell() + size
    with contextlib.suppress(OSError):
        while sys.platform == "linux" and position < end:
            if not (count := os.sendfile(file.fileno(), source.fileno(), position, end - position)):
                break
            position += count
    source.seek(position)
    counts = (min(end - at, _BYTES_PER_READ) for at in range(position, end, _BYTES_PER_READ))
    _write(map(source.read, counts), file)
