"""Takes the large weights out of a file before protobuf sees it, which would copy them twice."""

import os
from collections.abc import Iterator
from typing import BinaryIO

from onnx import GraphProto, ModelProto, TensorProto

from samediff.core.errors import FileError
from samediff.formats.varints import read_varint, varint

_LEAST_BYTES = 4096
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_WAY_TO_DATA = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)


def split_model(file: BinaryIO) -> tuple[bytes, dict[int, bytes]]:
    """The serialised model, and the `raw_data` that it now lacks, by the initializer's position."""
    data: list[bytes] = []

    def message(end: int, wanted: int, *onward: int) -> bytes:
        kept = bytearray()
        if not onward:
            data.append(b"")
        for number, start, size in _fields(file, end):
            if number != wanted or size is None:
                stop = file.tell() + (size or 0)
                file.seek(start)
                kept += file.read(stop - start)
            elif onward:
                kept += _delimited(number, message(file.tell() + size, *onward))
            else:
                data[-1] = file.read(size)
                if size < _LEAST_BYTES:
                    kept += _delimited(number, data[-1])
        return bytes(kept)

    try:
        rest = message(os.fstat(file.fileno()).st_size, *_WAY_TO_DATA)
    except FileError:  # whether it is damaged or merely unusual is for protobuf to say
        file.seek(0)
        return file.read(), {}
    return rest, {position: raw for position, raw in enumerate(data) if len(raw) >= _LEAST_BYTES}


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int | None]]:
    """Each field's number, start and, if it is delimited, the size that is left for the caller."""
    while (start := file.tell()) < end:
        number, kind = divmod(read_varint(file), 8)
        size = read_varint(file) if kind == _DELIMITED else None
        if kind == _VARINT:
            read_varint(file)
        elif kind in _FIXED_SIZES:
            file.seek(_FIXED_SIZES[kind], os.SEEK_CUR)
        elif size is None:
            raise FileError("an unknown kind of field")
        if file.tell() + (size or 0) > end:
            raise FileError("a field is longer than its message")
        yield number, start, size


def _delimited(number: int, content: bytes) -> bytes:
    return varint(number * 8 + _DELIMITED) + varint(len(content)) + content
