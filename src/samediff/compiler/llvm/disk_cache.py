"""Machine code and programs on disk. A damaged or read-only cache costs time and nothing else."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

MOST_BYTES = 2**28
# Listing the folder takes longer than compiling does, so it is done about once for this many bytes.
BYTES_PER_TRIM = 2**22

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
# Entries and their drafts. The user may have chosen a folder that holds other files too.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}(\w+\.part)?")


def read(key: str) -> bytes | None:
    """`key` is a SHA-256 in hex."""
    path = _folder() / key
    try:
        # What is read here gets executed, so only this user may have been able to write it.
        if not (_is_private(path.parent.stat()) and path.is_file()):
            return None
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    folder = _folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            return
        if int(key, 16) % BYTES_PER_TRIM < len(content) + _BLOCK_BYTES:
            _trim(folder)
        handle, draft = tempfile.mkstemp(".part", key, folder)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(draft, folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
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
        if total > MOST_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _folder() -> Path:
    if not (folder := os.environ.get("SAMEDIFF_CACHE_DIR")):
        import platformdirs

        folder = platformdirs.user_cache_dir("samediff")
    return Path(os.path.expanduser(folder), "code")
