"""Machine code on disk. A damaged or read-only cache costs time and nothing else."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    try:
        with _path(key).open("rb") as file:
            # What is read here gets executed, so only this user may have been able to write it.
            status = os.fstat(file.fileno())
            if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _path(key: str) -> Path:
    folder = os.environ.get("SAMEDIFF_CACHE_DIR") or platformdirs.user_cache_dir("samediff")
    return Path(folder, "code", key)
