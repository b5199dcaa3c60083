"""Reading the files that belong to a model, without leaving its folder."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from samediff.core.errors import FileError
from samediff.core.limits import count_file, count_unpacked
from samediff.formats.recognition import STAND_INS


def read_companion(model: Path, name: str, offset: int = 0, size: int | None = None) -> bytes:
    """`size` bytes, or else all, from `offset` of the file `name` in the folder of `model`."""
    with companion_part(model, name, offset, size) as (file, size):
        return file.read(size)


@contextmanager
def companion_part(
    model: Path, name: str, offset: int, size: int | None
) -> Iterator[tuple[BinaryIO, int]]:
    """The file, at the start of those bytes, and their number."""
    path = _located(model, name)
    length = path.stat().st_size
    size = length - offset if size is None else size
    with path.open("rb") as file:
        start = file.read(64)
        for pattern, reason in STAND_INS.items():
            # Weights may begin with any few bytes, but do not go on as text.
            if re.match(pattern, start) and re.fullmatch(rb"(\xef\xbb\xbf)?[\s -~]+", start):
                raise FileError(f"its data file {name!r} cannot be used: {reason}")
        if not 0 <= offset <= offset + size <= length:
            raise FileError(
                f"its data file {name!r} has {length:,} bytes, not {size:,} from byte {offset:,}. "
                "It is cut short or damaged, so copy or download it again."
            )
        count_file(path)
        count_unpacked(size, "its data")  # any number of tensors may point to the same bytes
        file.seek(offset)
        yield file, size


def companion_sha1(model: Path, name: str) -> str:
    with _located(model, name).open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(usedforsecurity=False)).hexdigest()


def _located(model: Path, name: str) -> Path:
    folder = model.parent.resolve()
    if "\0" in name:
        raise FileError(f"{name!r} is no name of a file. The model is damaged.")
    named = Path(os.path.normpath(folder / name))
    path = Path(os.path.realpath(named))
    # In a download cache, the model and its data are both links into one folder of blobs.
    is_near = path.is_relative_to(folder) or path.parent == model.resolve().parent
    if not (named.is_relative_to(folder) and is_near):
        raise FileError(
            f"its data file {name!r} lies outside the model's folder, {folder}, so it is refused. "
            "Copy the file there."
        )
    if not os.path.isfile(path):
        fault = "no ordinary file" if os.path.exists(path) else "missing"
        raise FileError(f"its data file {name!r} is {fault}. Put the file in {folder}.")
    return path
