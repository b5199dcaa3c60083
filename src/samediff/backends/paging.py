"""Keeps weights out of memory while runs read only their packed forms.

The system reads them back whenever they are looked at, saved or packed again.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterable

import numpy as np

from samediff.backends.workspace import Workspace
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.program import Program
from samediff.core.dtypes import Array
from samediff.core.paging import Pager, is_worth_paging, paged_file_of
from samediff.graph.variable import Weight


class Preparing(Workspace):
    """Runs a program's preparation, in which a weight is in memory only while it is packed."""

    def __init__(self, program: Program, threads: int, training: bool) -> None:
        assert program.preparation is not None
        sources = program.preparation.sources.values()
        super().__init__(program.preparation.driver, program.target, threads, training)
        read = set(program.weights.values())
        _page_out(w for w in dict.fromkeys(sources) if w not in read)
        files = (paged_file_of(weight.array) for weight in sources)
        self._files = {file for file in files if file is not None}
        self.frame[cells.IS_TRACING] = bool(self._files)  # for a request after each kernel

    def _serve(self) -> None:
        super()._serve()
        for file in self._files:
            file.evict()


def _page_out(weights: Iterable[Weight]) -> None:
    """Without room for the file they stay where they are, which costs memory and nothing else."""
    arrays = {weight: array for weight in weights if _can_move(array := weight.array)}
    if not is_worth_paging(total := sum(x.nbytes for x in arrays.values())):
        return
    with contextlib.suppress(OSError), Pager() as pager:
        for weight, array in arrays.items():
            data = pager.written([array.reshape(-1).view(np.uint8).data], array.nbytes, total)
            if weight.array is array:
                weight.array = np.frombuffer(data, array.dtype).reshape(array.shape)


def _can_move(array: Array) -> bool:
    """Training overwrites arrays where they are, but never a read-only one."""
    is_large = array.nbytes >= mmap.PAGESIZE
    return is_large and not array.flags.writeable and paged_file_of(array) is None
