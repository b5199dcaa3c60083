"""Reads a checkpoint: an index in LevelDB's table format, and shards of raw tensor bytes."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samediff.core.dtypes import Array
from samediff.core.errors import FileError, UnsupportedError
from samediff.core.limits import count_unpacked
from samediff.formats.companions import read_companion
from samediff.formats.tensorflow import protos
from samediff.formats.varints import read_varint

_PREFIX = "variables/variables"
_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")


class Checkpoint:
    """The tensors in a SavedModel's `variables` folder, each read when it is asked for."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._entries = dict(_table(read_companion(model, f"{_PREFIX}.index")))
        self._header = protos.parsed(protos.BundleHeader, self._entries.pop("", b""))
        if self._header.endianness:
            raise UnsupportedError("the checkpoint is big-endian. Save it on another machine.")

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def array(self, key: str) -> Array:
        entry, data = self._stored(key)
        array = protos.array_from_bytes(data, protos.dtype_of(entry.dtype), entry.shape)
        if protos.checksum(data) != entry.crc32c:
            raise _damaged(f"{key!r} does not match its checksum")
        return array

    def text(self, key: str) -> bytes:
        """A scalar string, which is stored as its length, a checksum of that, and its bytes."""
        entry, data = self._stored(key)
        stream = io.BytesIO(data)
        length = read_varint(stream)
        rest = stream.read()
        if protos.checksum((length % 2**32).to_bytes(4, "little") + rest) != entry.crc32c:
            raise _damaged(f"{key!r} does not match its checksum")
        return rest[4:]

    def _stored(self, key: str) -> tuple[Any, bytes]:
        if key not in self._entries:
            raise _damaged(f"it lacks {key!r}")
        entry = protos.parsed(protos.BundleEntry, self._entries[key])
        if entry.slices:
            raise UnsupportedError(f"{key!r} is a partitioned variable. Freeze the model first.")
        shard = f"{_PREFIX}.data-{entry.shard_id:05}-of-{self._header.num_shards:05}"
        return entry, read_companion(self._model, shard, entry.offset, entry.size)


def _table(data: bytes) -> Iterator[tuple[str, bytes]]:
    """The footer points to a block of metadata, then to a block that points to all the others."""
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise _damaged("its index does not end as an index does")
    footer = io.BytesIO(data[-_FOOTER_BYTES:])
    _block(data, footer)
    for _, handle in _records(_block(data, footer)):
        for key, value in _records(_block(data, io.BytesIO(handle))):
            yield protos.text_of(key), value


def _block(data: bytes, handle: io.BytesIO) -> bytes:
    """A block is followed by a byte for its compression, and by a checksum of both."""
    start, size = read_varint(handle), read_varint(handle)
    count_unpacked(min(size, len(data)), "its index")
    block, stored = data[start : start + size + 1], data[start + size + 1 : start + size + 5]
    if len(stored) < 4 or protos.checksum(block) != int.from_bytes(stored, "little"):
        raise _damaged("its index does not match its checksum")
    if block[-1]:
        raise UnsupportedError("the checkpoint's index is compressed. Freeze the model first.")
    return block[:-1]


def _records(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key shares a prefix with the one before. Offsets to search by fill the block's end."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    stream, key = io.BytesIO(block), b""
    while stream.tell() < end:
        shared, own, size = (min(read_varint(stream), end) for _ in range(3))
        key = key[:shared] + stream.read(own)
        count_unpacked(len(key), "its index")
        yield key, stream.read(size)


def _damaged(reason: str) -> FileError:
    return FileError(f"the checkpoint is truncated or damaged: {reason}. Copy or export it again.")
