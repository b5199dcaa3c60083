"""Reads NumPy's files."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import FileError


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file, or that of an .npy file, which is mapped into memory."""
    try:
        found = np.load(path, mmap_mode="r")
        if isinstance(found, np.ndarray):
            return {path.stem: found}
        with found:
            # NumPy reads as far as an array's header says, which may be short of the checksum.
            if damaged := found.zip.testzip():
                raise zipfile.BadZipFile(f"{damaged!r} fails its checksum")
            return {name: x for name, x in found.items() if isinstance(x, np.ndarray)}
    except OSError as error:
        raise FileError(f"it cannot be read: {error.strerror or error}.", str(path)) from None
    except (zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"it is damaged: {error}. Copy or write it again.", str(path)) from None
    except (ValueError, EOFError):
        raise FileError(
            "it is no .npy or .npz file of numbers or strings, or is cut short. Use numpy.save.",
            str(path),
        ) from None
