"""Tells from the environment whether this process is one of several that were started together."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass

# Each launcher's variables for the number of processes, and for this one's. One launcher may run
# inside another, as torchrun and mpiexec do in a Slurm step, so the inner ones come first.
# SLURM_NTASKS is not among them: a batch script has it too, and is one process.
_VARIABLES = (
    ("torchrun", "WORLD_SIZE", "RANK"),
    ("Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("a PMI launcher", "PMI_SIZE", "PMI_RANK"),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


@dataclass(frozen=True)
class Launcher:
    """`size` is None where only MPI can tell it."""

    name: str
    size: int | None
    rank: int

    def agrees_with(self, mpi_size: int) -> bool:
        return mpi_size > self.rank if self.size is None else mpi_size == self.size


def current_launcher() -> Launcher | None:
    """What started this process, unless it is known to be alone."""
    found = [
        Launcher(name, size, _number(rank_variable) or 0)
        for name, size_variable, rank_variable in _VARIABLES
        if (size := _number(size_variable))
        if name != "torchrun" or rank_variable in os.environ  # WORLD_SIZE could be anyone's
    ]
    if not found and (rank := _number("PMIX_RANK")) is not None:
        return Launcher("a PMIx launcher", None, rank)
    if "SLURM_PTY_PORT" in os.environ:  # an interactive shell, whose step's other tasks are idle
        found = [launcher for launcher in found if launcher.name != "srun"]
    return next((launcher for launcher in found if launcher.size != 1), None)


def hydra_connection() -> int | None:
    """The socket to Hydra, the mpiexec of MPICH and Intel MPI, if this process holds one.

    A rank's children have its variables, but not its socket.
    """
    if (descriptor := _number("PMI_FD")) is None or "MPI_LOCALNRANKS" not in os.environ:
        return None
    try:
        is_inherited = os.get_inheritable(descriptor)  # Python's own sockets are not
        return descriptor if is_inherited and stat.S_ISSOCK(os.fstat(descriptor).st_mode) else None
    except OSError:
        return None


def is_open_mpi_rank() -> bool:
    """Open MPI gives each rank a process group within its own session. Children only join that."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ and os.getpgrp() == os.getpid() != os.getsid(0)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
