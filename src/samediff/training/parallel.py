"""Data-parallel training: the same script on each of several MPI ranks."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from samediff.core.errors import UnsupportedError
from samediff.graph.variable import Weight

# Where MPICH, Intel MPI and Open MPI tell a process how many were started.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


class Ranks:
    """The processes of one job. Each must make the same calls in the same order."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._world = mpi, mpi.COMM_WORLD
        self.rank: int = self._world.rank
        self.size: int = self._world.size

    def shard(self, count: int) -> slice:
        """This rank's part of `count` examples, which may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        return list(self._world.allgather(value))

    def adopt_first(self, weights: Iterable[Weight]) -> None:
        """Give every rank the values that rank 0 has."""
        for weight in weights:
            weight.array = np.require(weight.array, requirements=["C", "W"])
            self._world.Bcast(weight.array.reshape(-1).view(np.uint8))
            weight.version += 1

    def add_up(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            self._world.Allreduce(self._mpi.IN_PLACE, weight.array)
            weight.version += 1

    def abort_at_exit(self) -> None:
        """End the whole job when this process exits: the others would wait for it forever."""
        from mpi4py.run import set_abort_status

        set_abort_status(1)


@functools.cache
def launched_ranks() -> Ranks | None:
    """The ranks that mpiexec started, or None if this process is alone."""
    if all(os.environ.get(name, "1") == "1" for name in _SIZE_VARIABLES):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"this process was started by mpiexec, but mpi4py cannot be loaded ({error}). "
            "Install samediff[mpi], or set data_parallel=False in the TrainingConfig."
        ) from None
    ranks, report = Ranks(MPI), sys.excepthook

    def report_and_abort(*error: Any) -> None:
        report(*error)
        ranks.abort_at_exit()

    sys.excepthook = report_and_abort
    return ranks if ranks.size > 1 else None
