"""Writing a file so that a failure, or Ctrl-C, leaves what was there before."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from samediff.core.errors import FileError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only once the block has succeeded."""
    target = Path(os.path.realpath(path))  # through a link, as a plain write would go
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        advice = "" if target.parent.is_dir() else f" Create the folder {target.parent} first."
        raise FileError(
            f"it cannot be written: {error.strerror or error}.{advice}", os.fspath(path)
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()
