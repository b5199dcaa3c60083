"""Reads NumPy's files without loading them whole, which `numpy.load` does for an .npz file."""

from __future__ import annotations

import os
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import FileError

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz or .npy file: mapped into memory where they are not compressed."""
    try:
        if not zipfile.is_zipfile(path):
            with open(path, "rb") as file:
                return {path.stem: _read_array(path, file, can_map=True)}
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if m.filename.endswith(".npy")]
            return {
                m.filename.removesuffix(".npy"): _read_member(path, archive, m) for m in members
            }
    except OSError as error:
        raise FileError(f"it cannot be read: {error.strerror or error}.", str(path)) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(
            f"it is no .npy or .npz file of numbers or strings ({error}). Use numpy.save.",
            str(path),
        ) from None


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    if member.compress_type != zipfile.ZIP_STORED:
        with archive.open(member) as stream:
            return _read_array(path, stream, can_map=False)
    with open(path, "rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)
        return _read_array(path, file, can_map=True)


def _read_array(path: Path, file: Any, can_map: bool) -> Array:
    start = file.tell()
    if can_map and np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if shape and all(shape) and dtype.kind in "biuf":
            return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")
    file.seek(start)
    return np.lib.format.read_array(file, allow_pickle=False)
