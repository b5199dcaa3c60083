"""Keeps weights out of memory while runs read only their packed forms.

They move to a temporary file that has no name, which nothing else can change and which goes with
them. The system reads them back whenever they are looked at, saved or packed again.
"""

from __future__ import annotations

import contextlib
import mmap
import tempfile
from collections.abc import Iterable

import numpy as np

from samediff.backends.workspace import Workspace
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.program import Program
from samediff.core.dtypes import Array
from samediff.graph.variable import Weight

_LEAST_BYTES = 2**26


class Preparing(Workspace):
    """Runs a program's preparation, in which a weight is in memory only while it is packed."""

    def __init__(self, program: Program, threads: int, training: bool) -> None:
        assert program.preparation is not None
        sources = program.preparation.sources.values()
        super().__init__(program.preparation.driver, program.target, threads, training)
        read = set(program.weights.values())
        _page_out(w for w in dict.fromkeys(sources) if w not in read)
        bases: Iterable[object] = (weight.array.base for weight in sources)
        self._files = {base for base in bases if isinstance(base, _Paged)}
        self.frame[cells.IS_TRACING] = bool(self._files)  # for a request after each kernel

    def _serve(self) -> None:
        super()._serve()
        for file in self._files:
            file.madvise(mmap.MADV_DONTNEED)


class _Paged(mmap.mmap):
    """A file of weights."""


def _page_out(weights: Iterable[Weight]) -> None:
    """Without room for the file they stay where they are, which costs memory and nothing else."""
    arrays = {weight: array for weight in weights if _can_move(array := weight.array)}
    if sum(x.nbytes for x in arrays.values()) < _LEAST_BYTES or not hasattr(mmap, "MADV_DONTNEED"):
        return
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        starts = []
        for array in arrays.values():
            starts.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
            file.write(array.reshape(-1).view(np.uint8).data)
        file.flush()
        paged = _Paged(file.fileno(), 0, access=mmap.ACCESS_READ)
        for (weight, array), start in zip(arrays.items(), starts):
            moved = np.ndarray(array.shape, array.dtype, paged, start)
            if weight.array is array:
                weight.array = moved


def _can_move(array: Array) -> bool:
    """Training overwrites arrays where they are, but never a read-only one."""
    is_large = array.nbytes >= mmap.PAGESIZE
    return is_large and not array.flags.writeable and not isinstance(array.base, _Paged)
