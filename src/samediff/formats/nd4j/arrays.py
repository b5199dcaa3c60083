"""ND4J's arrays: the data types and shape info that both of its formats use, and .bin files."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Literal

import numpy as np

from samediff.core.dtypes import STRING, Array, DataType, as_dtype
from samediff.core.errors import FileError, UnsupportedError
from samediff.core.limits import MOST_ELEMENTS

# Each type's number in a graph file, its name in an array file, and its name here.
_DATA_TYPES = [
    (1, "BOOL", "bool"),
    (3, "HALF", "float16"),
    (5, "FLOAT", "float32"),
    (6, "DOUBLE", "float64"),
    (7, "BYTE", "int8"),
    (8, "SHORT", "int16"),
    (9, "INT", "int32"),
    (10, "LONG", "int64"),
    (11, "UBYTE", "uint8"),
    (12, "UINT16", "uint16"),
    (13, "UINT32", "uint32"),
    (14, "UINT64", "uint64"),
    (17, "BFLOAT16", "bfloat16"),
    (50, "UTF8", "string"),
]
_EMPTY_FLAG = 8
_FORTRAN_ORDER = ord("f")
_MOST_AXES = 32
# An array file begins with an allocation mode, which says how its counts are stored.
_COUNT_FORMATS = {
    "MIXED_DATA_TYPES": ">q",
    "LONG_SHAPE": ">q",
    "JAVACPP": ">i",
    "HEAP": ">i",
    "DIRECT": ">i",
}


def data_type(code: int | str) -> DataType:
    """The data type that ND4J gives this number or name."""
    for number, java_name, name in _DATA_TYPES:
        if code in (number, java_name):
            return as_dtype(name)
    raise UnsupportedError(f"ND4J's data type {code!r} is not supported. Cast it in ND4J first.")


def decode_array(
    shape_info: Sequence[int], data: memoryview, dtype: DataType, byte_order: Literal["<", ">"]
) -> Array:
    """An array of its own, from [rank, sizes..., strides..., flags, stride, order] and bytes."""
    rank = shape_info[0] if shape_info else -1
    shape = tuple(shape_info[1 : 1 + rank])
    if not 0 <= rank <= _MOST_AXES or len(shape_info) < 2 * rank + 4 or min(shape, default=0) < 0:
        raise FileError(f"{list(shape_info[:12])} does not describe the shape of an array.")
    flags, _, order = shape_info[2 * rank + 1 : 2 * rank + 4]
    if flags & _EMPTY_FLAG and 0 not in shape:
        shape = (0,)  # ND4J has empty arrays of rank 0, and NumPy does not
    count = math.prod(shape)
    if math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise FileError(f"no array is as large as {list(shape)}.")
    if not count:
        return np.empty(shape, dtype)
    elements = (
        _strings(data, count) if dtype == STRING else _numbers(data, count, dtype, byte_order)
    )
    shaped = elements.reshape(shape, order="F" if order == _FORTRAN_ORDER else "C")
    return np.asarray(shaped, order="C")


def _numbers(data: memoryview, count: int, dtype: DataType, byte_order: str) -> Array:
    if len(data) < count * dtype.itemsize:
        raise FileError(f"{count} {dtype.name} values do not fit in the {len(data)} bytes stored.")
    # Words are swapped as integers, since bfloat16 has no big-endian form.
    words = np.frombuffer(data, f"{byte_order}u{dtype.itemsize}", count)
    return words != 0 if dtype.kind == "b" else words.astype(f"u{dtype.itemsize}").view(dtype)


def _strings(data: memoryview, count: int) -> Array:
    """Offsets, then text. Releases put a count in front or not, and misstate their byte order."""
    for start, byte_order in itertools.product((8, 0), "><"):
        end = start + 8 * (count + 1)
        if end > len(data) or any(data[start : start + 8]):
            continue
        offsets = np.frombuffer(data[start:end], f"{byte_order}i8").tolist()
        is_counted = not start or np.frombuffer(data, f"{byte_order}i8", 1)[0] == count
        if is_counted and offsets == sorted(offsets) and offsets[-1] <= len(data) - end:
            pieces = (data[end + a : end + b] for a, b in itertools.pairwise(offsets))
            return np.array([str(piece, errors="replace") for piece in pieces], STRING)
    raise FileError("an array of strings points outside its text.")


def is_array_file(start: bytes) -> bool:
    """Whether a file that begins with these bytes is what `Nd4j.write` writes."""
    return any(start.startswith(struct.pack(">H", len(m)) + m.encode()) for m in _COUNT_FORMATS)


def read_array(data: bytes) -> Array:
    """The array in a .bin file: a buffer of shape info, then a buffer of elements."""
    stream = _Stream(memoryview(data))
    info, info_type = stream.buffer()
    if info_type.kind != "i":
        raise FileError(f"its shape is stored as {info_type.name}, not as integers.")
    shape_info = _numbers(info, len(info) // info_type.itemsize, info_type, ">").tolist()
    return decode_array(shape_info, *stream.buffer(), ">")


class _Stream:
    """Reads what Java's DataOutputStream wrote."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise FileError(f"it is cut short: {size} bytes should follow, not {len(self._rest)}.")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def number(self, layout: str) -> int:
        return int(struct.unpack(layout, self.take(struct.calcsize(layout)))[0])

    def text(self) -> str:
        return str(self.take(self.number(">H")), errors="replace")

    def buffer(self) -> tuple[memoryview, DataType]:
        if (mode := self.text()) not in _COUNT_FORMATS:
            raise FileError(f"{mode!r:.40} is none of ND4J's allocation modes.")
        count, dtype = self.number(_COUNT_FORMATS[mode]), data_type(self.text()[:40])
        return self.take(len(self._rest) if dtype == STRING else count * dtype.itemsize), dtype
