"""Machine code, programs and packed weights on disk.

A cache that cannot be read or written costs time and nothing else.
"""

import contextlib
import hashlib
import mmap
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from samediff.core.paging import Raw

MOST_BYTES = 2**28
# Listing the folder takes longer than compiling does, so it is done about once for this many bytes.
BYTES_PER_TRIM = 2**22

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
# Entries and their drafts. The user may have chosen a folder that holds other files too.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}(\w+\.part)?")


def read(key: str) -> bytes | None:
    """`key` is a SHA-256 in hex."""
    try:
        with _opened(_folder("code") / key) as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = _made("code")
        if int(key, 16) % BYTES_PER_TRIM < len(content) + _BLOCK_BYTES:
            _trim(folder, MOST_BYTES)
        with _replacing(folder / key) as file:
            file.write(_checksum(key, content) + content)


def mapped_weights(key: str, size: int) -> mmap.mmap | None:
    """An entry of `size` bytes. What is written to the memory stays in this process."""
    try:
        with _opened(path := _folder("weights") / key) as file:
            if os.fstat(file.fileno()).st_size != size:
                return None
            with contextlib.suppress(OSError):
                os.utime(path)  # it counts as used last
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
    except OSError:
        return None


def write_weights(key: str, parts: Sequence[Raw], most_bytes: int) -> None:
    """A checksum would take as long as packing, so an entry gets its name once it is on disk."""
    if (room := most_bytes - sum(map(len, parts))) < 0:
        return
    with contextlib.suppress(OSError):
        _trim(folder := _made("weights"), room)
        with _replacing(folder / key) as file:
            for part in parts:
                file.write(part)
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """What is read here gets executed, so only this user may have been able to write it."""
    _require_private(path.parent.stat())
    if not path.is_file():
        raise FileNotFoundError
    with path.open("rb") as file:
        _require_private(os.fstat(file.fileno()))
        yield file


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    handle, draft = tempfile.mkstemp(".part", path.name, path.parent)
    try:
        with open(handle, "wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _made(name: str) -> Path:
    (folder := _folder(name)).mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(folder.stat())
    return folder


def _trim(folder: Path, most_bytes: int) -> None:
    """Keep the entries that were used last, as many as fit."""
    entries = []
    for entry in os.scandir(folder):
        if _OUR_NAMES.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # another process may be trimming too
                status = entry.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
        if total > most_bytes:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _require_private(status: os.stat_result) -> None:
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _folder(name: str) -> Path:
    if not (folder := os.environ.get("SAMEDIFF_CACHE_DIR")):
        import platformdirs

        folder = platformdirs.user_cache_dir("samediff")
    return Path(os.path.expanduser(folder), name)
