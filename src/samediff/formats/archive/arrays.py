"""An archive's arrays: elements in safetensors files, and a JSON record for each."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy

from samediff.core.dtypes import STRING, Array, DataType, as_dtype, dtype_name, with_plain_booleans
from samediff.core.errors import FileError

# safetensors reads whole files in memory, so this bounds what loading adds to a model.
SHARD_BYTES = 2**27


class ArrayWriter:
    """Hands out a record for each array, and then the files that the records point into."""

    def __init__(self) -> None:
        self._shards: list[dict[str, Array]] = []
        self._room = 0

    def record(self, key: str, array: Array) -> dict[str, Any]:
        record = {"dtype": dtype_name(array.dtype), "shape": list(array.shape)}
        if array.dtype == STRING:
            return record | {"strings": array.ravel().tolist()}
        if array.nbytes > self._room or not self._shards:
            self._shards.append({})
            self._room = SHARD_BYTES
        self._room -= array.nbytes
        self._shards[-1][key] = array
        return record | {"file": _shard_name(len(self._shards) - 1), "key": key}

    def files(self) -> Iterator[tuple[str, list[memoryview]]]:
        """Each file's name, and its contents in pieces."""
        for number, shard in enumerate(self._shards):
            yield _shard_name(number), _pieces({key: _storable(x) for key, x in shard.items()})


class ArrayReader:
    """Turns records back into arrays, given a way to read the archive's files."""

    def __init__(self, read_file: Callable[[str], bytes]) -> None:
        self._read_file = read_file
        self._shards: dict[str, dict[str, Array]] = {}
        self._taken: set[tuple[str, str]] = set()

    def array(self, record: dict[str, Any]) -> Array:
        dtype = as_dtype(str(record["dtype"]))
        if dtype == STRING:
            return np.array(list(map(str, record["strings"])), STRING).reshape(record["shape"])
        stored = self._shard(record["file"])[record["key"]]
        if stored.dtype != _stored_type(dtype):
            raise FileError(f"it is damaged: {record['key']!r} is {stored.dtype}, not {dtype}.")
        if (place := (record["file"], record["key"])) in self._taken:
            raise FileError(f"it is damaged: two arrays are both stored as {record['key']!r}.")
        self._taken.add(place)
        array = stored.reshape(-1).view(dtype).reshape(record["shape"])
        return np.require(with_plain_booleans(array), requirements=["C", "A", "W"])

    def _shard(self, name: str) -> dict[str, Array]:
        if name not in self._shards:
            try:
                self._shards[name] = safetensors.numpy.load(self._read_file(name))
            except safetensors.SafetensorError as error:
                raise FileError(f"it is damaged: {name!r} cannot be read ({error}).") from None
        return self._shards[name]


def _pieces(arrays: dict[str, Array]) -> list[memoryview]:
    """A safetensors file, as views of the arrays. The library would copy them twice."""
    entries, pieces, end = {}, [], 0
    # With the widest elements first, each array is aligned.
    for key, array in sorted(arrays.items(), key=lambda entry: -entry[1].itemsize):
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = [end, end := end + array.nbytes]
        entries[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
        pieces.append(little_endian.ravel().view(np.uint8).data)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return [memoryview(len(header).to_bytes(8, "little") + header), *pieces]


def _shard_name(number: int) -> str:
    return f"arrays-{number}.safetensors"


def _storable(array: Array) -> Array:
    dense, stored = np.asarray(array, order="C"), _stored_type(array.dtype)
    return dense.view(stored) if stored.itemsize == dense.itemsize else dense.ravel().view(stored)


def _stored_type(dtype: DataType) -> DataType:
    """Types that the NumPy side of safetensors lacks are stored as their bits."""
    is_plain = dtype.type.__module__ == "numpy" and dtype.kind in "biuf" and dtype.itemsize <= 8
    return dtype if is_plain else np.dtype(f"u{min(dtype.itemsize, 8)}")
