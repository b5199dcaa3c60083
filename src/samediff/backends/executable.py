"""Chooses the back end for a task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from samediff.backends.options import Options
from samediff.backends.reference import ReferenceExecutable
from samediff.graph.task import Task

if TYPE_CHECKING:
    from samediff.backends.cpu import CompiledExecutable


class Executable(Protocol):
    task: Task

    def __call__(self, values: Sequence[Any], run_number: int) -> list[Any]:
        """The task's outputs, from what the user fed for each of its inputs."""


def prepare(task: Task, options: Options) -> Executable:
    return ReferenceExecutable(task) if options.backend == "reference" else compiled(task, options)


def compiled(task: Task, options: Options) -> "CompiledExecutable":
    from samediff.backends.cpu import CompiledExecutable  # loads llvmlite

    return CompiledExecutable(task, options)
