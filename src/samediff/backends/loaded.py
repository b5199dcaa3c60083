"""A program that is ready to run: with the forms of its weights, and memory for its runs."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from samediff.backends.allocation import aligned_bytes
from samediff.backends.feeds import handed_over
from samediff.backends.workspace import Workspace
from samediff.compiler.buffers import Buffer
from samediff.compiler.machine import frame as cells
from samediff.compiler.machine.pool import POOL
from samediff.compiler.program import Program
from samediff.compiler.steps import Boxed
from samediff.core.dtypes import Array
from samediff.graph.variable import Weight

# NumPy's flags: C_CONTIGUOUS and ALIGNED, and with them WRITEABLE.
DENSE = 0x101
_WRITABLE = DENSE | 0x400

_version = operator.attrgetter("version")


class Loaded:
    """Several threads may run it at once. `changing` are the weights that it overwrites."""

    def __init__(
        self, program: Program, changing: Sequence[Weight], threads: int, training: bool
    ) -> None:
        self.program, self._changing, self._threads = program, changing, threads
        self._setting = program.target, threads, training
        # The workspaces that no run is using.
        self._idle: list[Workspace] = []
        self._watched = [*program.weights.values(), *program.sources.values()]
        self._is_changing = list(map(set(changing).__contains__, self._watched))
        # Each after the versions of the weights that it was made from.
        self._arrays: tuple[list[int], tuple[Array, ...]] = [-1], ()
        self._prepared: tuple[list[int] | None, tuple[Array, ...]] = None, ()
        self._is_plain = not (changing or program.needs_python)

    def workspace(self) -> Workspace:
        return Workspace(self.program.driver, *self._setting)

    def run(
        self,
        values: Sequence[Any],
        sizes: Sequence[int],
        outputs: list[Any],
        run_number: int,
        workspace: Workspace | None = None,
    ) -> int:
        """Fill in `outputs`, which holds the program's allocated ones, and return the status."""
        if POOL.threads < self._threads:
            POOL.grow(self._threads, self.program.target)
        versions, stored = self._arrays
        if versions != list(map(_version, self._watched)):
            if failure := self._refresh():
                return failure
            versions, stored = self._arrays
        is_lent = workspace is not None
        try:
            workspace = workspace or self._idle.pop()
        except IndexError:
            workspace = self.workspace()
        if workspace.sizes is not sizes:
            workspace.set_sizes(sizes)
        workspace.frame[cells.RUN_NUMBER] = run_number
        if self._is_plain:
            status: int = workspace.enter(workspace.address, (*values, *outputs), stored)
        else:
            try:
                status = self._run_with_python(workspace, values, outputs, stored)
            finally:
                self._note_commit(versions, stored)
        if not is_lent:
            self._idle.append(workspace)
        return status

    def _run_with_python(
        self, workspace: Workspace, values: Sequence[Any], outputs: list[Any], stored: object
    ) -> int:
        program = self.program
        workspace.boxes.update((box, weight.array) for box, weight in program.boxed_weights.items())
        fed = list(zip(program.inputs, values))
        workspace.boxes.update((x, value) for x, value in fed if isinstance(x, Boxed))
        arrays = [value for x, value in fed if isinstance(x, Buffer)]
        try:
            status: int = workspace.enter(workspace.address, (*arrays, *outputs), stored)
            if not status and len(outputs) < len(program.outputs):
                ready = dict(zip(program.allocated, outputs))
                outputs[:] = (
                    ready[y] if y in ready else handed_over(workspace.value_of(y))
                    for y in program.outputs
                )
        finally:
            workspace.clear()
        return status

    def _note_commit(self, versions: list[int], stored: tuple[Array, ...]) -> None:
        """The weights have new contents in the same arrays.

        Counting on from the versions before the run lets an assignment during it be noticed.
        """
        for weight in self._changing:
            weight.version += 1
        self._arrays = list(map(operator.add, versions, self._is_changing)), stored

    def _refresh(self) -> int:
        """Catch up with the weights, and return the status of computing what is made of them."""
        program = self.program
        for weight in self._changing:
            if weight.array.flags.num & _WRITABLE != _WRITABLE:
                weight.array = np.array(weight.array, order="C")
                weight.version += 1
        versions = list(map(_version, self._watched))
        if (sources := versions[len(program.weights) :]) != self._prepared[0]:
            prepared = tuple(aligned_bytes(cast(int, buffer.bytes)) for buffer in program.prepared)
            if program.preparation is not None:
                workspace = Workspace(program.preparation, *self._setting)
                arrays = _arrays(program.sources.values())
                if status := workspace.enter(workspace.address, prepared, arrays):
                    return int(status)
            self._prepared = sources, prepared
        self._arrays = versions, (*_arrays(program.weights.values()), *self._prepared[1])
        return 0


def _arrays(weights: Iterable[Weight]) -> tuple[Array, ...]:
    return tuple(np.require(weight.array, requirements=["C", "A"]) for weight in weights)
