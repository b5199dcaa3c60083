"""Reading from zip files, which may be damaged or made to unpack without end."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samediff.core.errors import FileError

ZIP_MAGIC = b"PK\x03\x04"

# Weights hardly compress, so no real model comes near this ratio; small files are let off.
MOST_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 2**28

# zipfile reports damage to its headers with whichever error the bad field happens to cause.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class ZipReader:
    """The files in a zip, whose checksums are verified as they are read."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive = archive
        self.names = [name for name in archive.namelist() if not name.endswith("/")]
        self._allowance = max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * size)

    def read(self, name: str, size: int | None = None) -> bytes:
        """A member, or its first `size` bytes."""
        if name not in self.names:
            raise FileError(f"it is damaged: the zip lacks {name!r}.")
        member = self._archive.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FileError(f"{name!r} is compressed with something other than deflate. Unzip it.")
        size = member.file_size if size is None else size
        self._allowance -= size
        if self._allowance < 0:
            raise FileError(
                f"{name!r} would unpack to {size:,} bytes, over {MOST_EXPANSION} times the zip's "
                "size. If you trust it, zip it again without compression."
            )
        with _reporting_damage(), self._archive.open(member) as stream:
            return stream.read(size)


@contextmanager
def open_zip(path: Path) -> Iterator[ZipReader]:
    with _reporting_damage():
        archive = zipfile.ZipFile(path)
    with archive:
        yield ZipReader(archive, path.stat().st_size)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise FileError(
            f"it is a zip file that is cut short or damaged ({str(error) or 'it ends early'}). "
            "Copy or download it again."
        ) from None
