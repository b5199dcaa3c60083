"""Reading from zip files, which may be damaged or made to unpack without end."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samediff.core.errors import FileError
from samediff.core.limits import count_file, count_unpacked

ZIP_MAGIC = b"PK\x03\x04"

# zipfile reports damage to its headers with whichever error the bad field happens to cause.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class ZipReader:
    """The files in a zip, whose checksums are verified as they are read."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.names = [name for name in archive.namelist() if not name.endswith("/")]
        self._known = set(self.names)

    def read(self, name: str, size: int | None = None) -> bytes:
        """A member, or its first `size` bytes."""
        if name not in self._known:
            raise FileError(f"it is damaged: the zip lacks {name!r}.")
        member = self._archive.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FileError(f"{name!r} is compressed with something other than deflate. Unzip it.")
        size = member.file_size if size is None else size
        count_unpacked(size, repr(name))
        with _reporting_damage(), self._archive.open(member) as stream:
            return stream.read(size)


@contextmanager
def open_zip(path: Path) -> Iterator[ZipReader]:
    with _reporting_damage():
        archive = zipfile.ZipFile(path)
    with archive:
        count_file(path)
        yield ZipReader(archive)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise FileError(
            f"it is a zip file that is cut short or damaged ({str(error) or 'it ends early'}). "
            "Copy or download it again."
        ) from None
