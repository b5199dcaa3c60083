"""Chooses the back end for a task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from samediff.backends.options import Options
from samediff.backends.reference import ReferenceExecutable
from samediff.core.collector import collecting_seldom
from samediff.core.locks import GraphLock
from samediff.graph.task import Task

if TYPE_CHECKING:
    from samediff.backends.cpu import CompiledExecutable


class Executable(Protocol):
    task: Task

    def __call__(self, values: Sequence[Any], run_number: int) -> list[Any]:
        """The task's outputs, from what the user fed for each of its inputs."""


def prepare(task: Task, options: Options, lock: GraphLock | None = None) -> Executable:
    """All tasks that share weights, and may run at once, must be given the same `lock`."""
    if options.backend == "reference":
        return ReferenceExecutable(task, lock)
    return compiled(task, options, lock)


def compiled(task: Task, options: Options, lock: GraphLock | None = None) -> "CompiledExecutable":
    with collecting_seldom():
        from samediff.backends.cpu import CompiledExecutable  # loads llvmlite

    return CompiledExecutable(task, options, lock or GraphLock())
