"""FlatBuffers tables, read with the bounds checks that the library leaves out."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import flatbuffers.table
import numpy as np

from samediff.core.errors import FileError

# Many fields may point at the same bytes, so a small file could describe an enormous graph.
_MOST_READINGS_OF_A_BYTE = 16


@dataclass
class _Buffer:
    data: bytes
    allowance: int

    def view(self, start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(self.data):
            raise FileError(
                f"it refers to bytes {start} to {start + size}, but has only {len(self.data)}."
            )
        self.allowance -= size
        if self.allowance < 0:
            raise FileError("its parts overlap.")
        return memoryview(self.data)[start : start + size]

    def number(self, layout: str, start: int) -> int:
        return int(struct.unpack(f"<{layout}", self.view(start, struct.calcsize(layout)))[0])

    def follow(self, start: int) -> int:
        return start + self.number("I", start)

    def vector(self, start: int, item_size: int) -> memoryview:
        return self.view(start + 4, self.number("I", start) * item_size)

    def text(self, start: int) -> str:
        return str(self.vector(start, 1), errors="replace")


class Table:
    """A table's fields by slot. A layout is a `struct` code; an absent field is zero or empty."""

    def __init__(self, buffer: _Buffer, position: int) -> None:
        self._buffer = buffer
        vtable = position - buffer.number("i", position)
        size = buffer.number("H", vtable)
        if size < 4 or size % 2:
            raise FileError(f"there is no table at byte {position}.")
        buffer.view(vtable + size, 0)
        self._table = flatbuffers.table.Table(buffer.data, position)

    @classmethod
    def root(cls, data: bytes) -> Table:
        buffer = _Buffer(data, _MOST_READINGS_OF_A_BYTE * len(data))
        return cls(buffer, buffer.follow(0))

    def has(self, slot: int) -> bool:
        return self._position(slot) is not None

    def number(self, slot: int, layout: str) -> int:
        position = self._position(slot)
        return 0 if position is None else self._buffer.number(layout, position)

    def numbers(self, slot: int, layout: str) -> list[Any]:
        dtype = np.dtype(f"<{layout}")
        return list(np.frombuffer(self.data(slot, dtype.itemsize), dtype).tolist())

    def data(self, slot: int, item_size: int = 1) -> memoryview:
        target = self._target(slot)
        return memoryview(b"") if target is None else self._buffer.vector(target, item_size)

    def text(self, slot: int) -> str:
        target = self._target(slot)
        return "" if target is None else self._buffer.text(target)

    def texts(self, slot: int) -> list[str]:
        return list(map(self._buffer.text, self._targets(slot)))

    def table(self, slot: int) -> Table | None:
        target = self._target(slot)
        return None if target is None else Table(self._buffer, target)

    def tables(self, slot: int) -> list[Table]:
        return [Table(self._buffer, target) for target in self._targets(slot)]

    def _position(self, slot: int) -> int | None:
        offset = self._table.Offset(4 + 2 * slot)
        return self._table.Pos + offset if offset else None

    def _target(self, slot: int) -> int | None:
        position = self._position(slot)
        return None if position is None else self._buffer.follow(position)

    def _targets(self, slot: int) -> list[int]:
        first = (self._target(slot) or 0) + 4
        return [first + 4 * i + offset for i, offset in enumerate(self.numbers(slot, "I"))]
