"""Data-parallel training: the same script on each of several MPI ranks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import FeedError, SameDiffError, UnsupportedError
from samediff.graph.variable import Weight
from samediff.training.step.launchers import current_launcher, hydra_connection, is_open_mpi_rank

# Before MPI 4, which Open MPI 5 lacks, the length of a message is a C int.
LONGEST_MESSAGE = 2**31 - 1
# A rank that ends without having trained publishes this name. A message would not do: the script
# may be receiving its own, and a collective call would wait for ranks that never train either.
_DEPARTURE = "samediff-departure"
_POLL_SECONDS = 0.05


class Ranks:
    """The processes of one job. Each must make the same calls in the same order."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._has_failed = mpi, False
        self.rank: int = mpi.COMM_WORLD.rank
        self.size: int = mpi.COMM_WORLD.size
        self._world, joining = mpi.COMM_WORLD.Idup()
        while not _completes(joining, _POLL_SECONDS):
            with contextlib.suppress(mpi.Exception):  # nobody has published it
                self._fail_without(mpi.Lookup_name(_DEPARTURE))

    def shard(self, count: int) -> slice:
        """This rank's part of `count` examples, which may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        parcels = self._world.allgather([value])
        if [] in parcels:
            self._fail_without(parcels.index([]))
        return [value for (value,) in parcels]

    def require_same_batch(self, feeds: Mapping[Any, Array]) -> None:
        """Each rank takes only its shard, so the rest of a batch of its own would be lost."""
        first, *others = self.exchange({name: _checksum(x) for name, x in feeds.items()})
        for rank, checksums in enumerate(others, 1):
            for name in (n for n in first | checksums if first.get(n) != checksums.get(n)):
                self.abort_at_exit()
                raise FeedError(
                    f"rank {rank} is fed other values for {name!r} than rank 0. Give every rank "
                    "the whole batch, with the same seed for any shuffling or augmentation: each "
                    "takes its own shard. For a model on each rank, set data_parallel=False."
                )

    def leave(self) -> None:
        """Tell any rank that is waiting for this one that it waits in vain."""
        if not self._has_failed:
            self._world.allgather([])

    def adopt_first(self, weights: Sequence[Weight]) -> None:
        """Give every rank the values that rank 0 has."""
        layouts = self.exchange([(w.array.shape, w.array.dtype.name) for w in weights])
        for rank in (rank for rank, layout in enumerate(layouts) if layout != layouts[0]):
            raise SameDiffError(
                f"the weights that rank {rank} trains differ from rank 0's in number, shape or "
                "type. Build the same model on each, or set data_parallel=False."
            )
        for weight in weights:
            weight.array = np.require(weight.array, requirements=["C", "W"])
            for message in _messages(weight.array.reshape(-1).view(np.uint8)):
                self._world.Bcast(message)
            weight.version += 1

    def add_up(self, weights: Iterable[Weight]) -> None:
        """MPI gives every rank the same bits, so their weights never drift apart."""
        self.exchange(None)  # only an exchange notices a rank that has left
        for weight in weights:
            weight.array = np.require(weight.array, requirements=["C", "W"])
            for message in _messages(weight.array.reshape(-1)):
                self._world.Allreduce(self._mpi.IN_PLACE, message)
            weight.version += 1

    def abort_at_exit(self) -> None:
        """End the whole job when this process exits: the others would wait for it forever."""
        self._has_failed = True
        _abort_at_exit()

    def _fail_without(self, rank: int | str) -> NoReturn:
        self.abort_at_exit()
        raise SameDiffError(
            f"rank {rank} has ended while rank {self.rank} is still training. "
            "Every rank must make the same calls of fit, on as many batches."
        )


def _completes(request: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_done := bool(request.Test())) and time.monotonic() < deadline:
        time.sleep(seconds / 50)
    return is_done


def _checksum(array: Array) -> tuple[tuple[int, ...], int]:
    data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return array.shape, zlib.crc32(data)


def _messages(flat: Array) -> list[Array]:
    return np.split(flat, range(LONGEST_MESSAGE, flat.size, LONGEST_MESSAGE))


def launched_ranks(opting_out: str = "set data_parallel=False in TrainingConfig") -> Ranks | None:
    """The ranks that a launcher started, or None if this process is alone."""
    try:
        return _joined()
    except UnsupportedError as error:
        advice = f"To train a model in each process, {opting_out}."
        raise UnsupportedError(f"{error} {advice}") from None


@functools.cache
def _joined() -> Ranks | None:
    if (launcher := current_launcher()) is None:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"this process was started by {launcher.name}, but mpi4py cannot be loaded ({error}). "
            "Install samediff[mpi], and start the job with mpiexec."
        ) from None
    if not MPI.Is_initialized():
        MPI.Init_thread()
    size = MPI.COMM_WORLD.size
    if not launcher.agrees_with(size):  # they would train apart, and write the same checkpoints
        raise UnsupportedError(
            f"{launcher.name} started {launcher.size or 'several'} processes, but "
            f"{MPI.get_vendor()[0]}, which mpi4py loaded, sees {size}. Use the mpiexec that came "
            "with that library, or srun with the --mpi option that suits it."
        )
    return Ranks(MPI) if size > 1 else None


def _abort_at_exit() -> None:
    from mpi4py.run import set_abort_status

    set_abort_status(1)


def _leave(process: int) -> None:
    """At exit: see that no rank waits for this one. mpi4py aborts or finalises after this."""
    mpi = sys.modules.get("mpi4py.MPI")
    if os.getpid() != process or not mpi or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if hasattr(sys, "last_value"):  # an exception has ended the script. SystemExit leaves no trace
        _abort_at_exit()
    elif _joined.cache_info().currsize and (ranks := _joined()):
        ranks.leave()
    elif mpi.COMM_WORLD.size > 1:
        with contextlib.suppress(mpi.Exception):  # another rank was first
            mpi.Publish_name(_DEPARTURE, str(mpi.COMM_WORLD.rank))


def _watch_for_exit() -> None:
    """On import, since a rank may end while it is still reading its data."""
    atexit.register(_leave, os.getpid())
    # An mpiexec may overlook a rank that ends before it has started MPI, and the rest then wait.
    with contextlib.suppress(ImportError, RuntimeError):  # only training needs mpi4py, and says so
        if (connection := hydra_connection()) is not None:
            os.set_inheritable(connection, False)
            importlib.import_module("mpi4py.MPI")
        elif is_open_mpi_rank() and "mpi4py.MPI" not in sys.modules:
            _start_open_mpi()


def _start_open_mpi() -> None:
    """And no other library: under this launcher it would abort, even a job that never trains."""
    import mpi4py

    mpi4py.rc(initialize=False, finalize=True)
    from mpi4py import MPI

    if MPI.get_vendor()[0] == "Open MPI":
        MPI.Init_thread()


if current_launcher():
    _watch_for_exit()
