"""Takes large weights past protobuf, in both directions, since it would copy them twice."""

import io
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Protocol, TypeVar

from onnx import GraphProto, ModelProto, TensorProto, checker

from samediff.core.errors import FileError
from samediff.core.paging import Pager, Raw
from samediff.formats.varints import read_varint, varint

_LEAST_BYTES = 4096
_VARINT, _DELIMITED = 0, 2
_GROUP_EDGES = {3: 1, 4: -1}
_FIXED_SIZES = {1: 8, 5: 4}
_WAY_TO_DATA = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)


def split_model(file: BinaryIO, with_data: bool = True) -> tuple[bytes, dict[int, Raw]]:
    """The serialised model, and the `raw_data` that it now lacks, by the initializer's position."""
    data: list[Raw] = []

    def message(end: int, wanted: int, *onward: int) -> bytes:
        kept = bytearray()
        if not onward:
            data.append(b"")
        for number, start, size in _fields(file, end):
            if number != wanted or size is None:
                stop = file.tell() + (size or 0)
                if len(kept) + stop - start > checker.MAXIMUM_PROTOBUF:
                    raise FileError("it holds more than a message can")
                file.seek(start)
                kept += file.read(stop - start)
            elif onward:
                kept += _delimited(number, message(file.tell() + size, *onward))
            elif with_data:
                data[-1] = pager.read(file, size)
                if size < _LEAST_BYTES:
                    kept += _delimited(number, bytes(data[-1]))
            else:
                file.seek(size, os.SEEK_CUR)
        return bytes(kept)

    with Pager() as pager:
        rest = message(os.fstat(file.fileno()).st_size, *_WAY_TO_DATA)
    return rest, {position: raw for position, raw in enumerate(data) if len(raw) >= _LEAST_BYTES}


class _Data(Protocol):
    def __len__(self) -> int: ...


Data = TypeVar("Data", bound=_Data)


def spliced(model: ModelProto, mark: bytes, data_of: Callable[[bytes], Data]) -> list[bytes | Data]:
    """The serialised model in pieces. A `raw_data` of `mark + key` gives way to `data_of(key)`."""

    def pieces(content: bytes, kind: Any) -> list[bytes | Data]:
        if mark not in content:
            return [content]
        if kind is None:
            return [data_of(content.removeprefix(mark))]
        found: list[bytes | Data] = []
        stream = io.BytesIO(content)
        for number, start, size in _fields(stream, len(content)):
            value = stream.read(size or 0)
            if mark in value:
                inner = pieces(value, kind.fields_by_number[number].message_type)
                found += [_header(number, sum(map(len, inner))), *inner]
            else:
                found.append(content[start : stream.tell()])
        return found

    return pieces(model.SerializeToString(), ModelProto.DESCRIPTOR)


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int | None]]:
    """Each field's number, start and, if it is delimited, the size that is left for the caller.

    ONNX has no groups, so the fields inside one get a negative number, which nobody looks for.
    """
    depth = 0
    while (start := file.tell()) < end:
        number, kind = divmod(read_varint(file), 8)
        if not number:  # as in the zeros at the end of an unfinished download
            raise FileError("a field has no number")
        size = read_varint(file) if kind == _DELIMITED else None
        if kind == _VARINT:
            read_varint(file)
        elif kind in _FIXED_SIZES:
            file.seek(_FIXED_SIZES[kind], os.SEEK_CUR)
        elif kind in _GROUP_EDGES:
            depth += _GROUP_EDGES[kind]
        elif size is None:
            raise FileError("an unknown kind of field")
        if file.tell() + (size or 0) > end:
            raise FileError("a field is longer than its message")
        yield -number if depth else number, start, size


def _delimited(number: int, content: bytes) -> bytes:
    return _header(number, len(content)) + content


def _header(number: int, size: int) -> bytes:
    return varint(number * 8 + _DELIMITED) + varint(size)
