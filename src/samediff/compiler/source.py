"""Which version of the package this is, down to the last edit. Cached programs depend on that."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from samediff.compiler.llvm import disk_cache
from samediff.graph.contract import registry

_PACKAGE = str(Path(__file__).parents[1])
# A file system's clock may be so coarse that two edits this close get the same dates.
_TICK_SECONDS = 2

Listing = list[tuple[str, os.stat_result]]


@functools.cache
def source_digest() -> bytes | None:
    """Of the package's source, and of the versions that fold constants and read pickles.

    None if there is no source, or an upgrade or an edit has come since the import.
    """
    if not (files := _listing()) or _has_changed(files):
        return None
    versions = f"{sys.version} {np.__version__} {ml_dtypes.__version__}"
    marks = [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files]
    key = hashlib.sha256(repr((versions, marks)).encode()).hexdigest()
    if (known := disk_cache.read(key)) is not None:
        return known
    digest = hashlib.sha256(versions.encode())
    for path, _ in files:
        digest.update(Path(path).read_bytes())
    if _has_changed(_listing()):
        return None
    # On Windows no date is safe from being set back.
    if os.name == "posix" and all(s.st_ctime < time.time() - _TICK_SECONDS for _, s in files):
        disk_cache.write(key, digest.digest())
    return digest.digest()


def is_source_as_imported() -> bool:
    """Whether the modules that were imported after `source_digest` are those that it read."""
    return _is_unchanged(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _is_unchanged(module_count: int) -> bool:
    with contextlib.suppress(OSError):
        return not _has_changed(_listing())
    return False


def _has_changed(files: Listing) -> bool:
    now = time.time()
    return any(registry.BEGUN_AT < at <= now for _, s in files for at in (s.st_mtime, s.st_ctime))


def _listing() -> Listing:
    def within(folder: str) -> Iterator[os.DirEntry[str]]:
        for entry in os.scandir(folder):
            if entry.name.endswith(".py"):
                yield entry
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from within(entry.path)

    return sorted((entry.path, entry.stat()) for entry in within(_PACKAGE))
