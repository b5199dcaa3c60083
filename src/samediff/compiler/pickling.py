"""Pickles for the disk cache, in which a number stands for each object that lies `outside` them.

The cache is trusted that far in any case, since it holds machine code.
"""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

from samediff.graph.seeds import FIRST_DRAWN, is_drawn
from samediff.graph.subgraph import SubgraphStep


def dumped(value: object, outside: list[object]) -> bytes:
    return zlib.compress(Pickler.bytes_of(value, outside), 1)


def loaded(content: bytes, outside: Sequence[object]) -> Any:
    return _Unpickler(zlib.decompress(content), outside).load()


class Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, outside: list[object]) -> None:
        super().__init__(file)
        self._outside = outside
        self._numbers = {id(x): number for number, x in enumerate(outside)}

    @classmethod
    def bytes_of(cls, value: object, outside: list[object]) -> bytes:
        cls(file := io.BytesIO(), outside).dump(value)
        return file.getvalue()

    def persistent_id(self, x: object) -> int | None:
        if type(x) is int and x >= FIRST_DRAWN and is_drawn(x):
            return self._number_of_seed(x)
        return self._numbers.get(id(x))

    def _number_of_seed(self, seed: int) -> int:
        if seed not in self._outside:
            raise pickle.PicklingError("it may be derived from a seed that the key leaves out")
        return self._outside.index(seed)

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, SubgraphStep):  # without its source, which only an exporter reads
            return SubgraphStep, (x.op, x.inputs, x.output_count, x.name)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, outside: Sequence[object]) -> None:
        super().__init__(io.BytesIO(content))
        self._outside = outside

    def persistent_load(self, number: int) -> object:
        return self._outside[number]
