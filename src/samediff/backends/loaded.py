"""A program that is ready to run: with the forms of its weights, and memory for its runs."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samediff.backends.feeds import handed_over
from samediff.backends.packed_weights import Edition, Packing
from samediff.backends.paging import Preparing
from samediff.backends.workspace import Workspace
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.cpu.runtime.pool import POOL
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.steps import Boxed
from samediff.compiler.program import Program
from samediff.core.dtypes import Array
from samediff.core.errors import EDITED, GraphError
from samediff.core.locks import GraphLock
from samediff.core.sizes import Shape
from samediff.graph.variable import Weight

# NumPy's flags: C_CONTIGUOUS and ALIGNED, and with them WRITEABLE.
DENSE = 0x101
_WRITABLE = DENSE | 0x400

# Taking memory anew costs a run its page faults, so a few programs that alternate keep theirs:
# say a training step's two halves, and validation.
_SPARED_PROGRAMS = 2
_LARGE_WORKSPACE_BYTES = 2**22

_clock = itertools.count()
_version = operator.attrgetter("version")
# The programs of each graph.
_programs: weakref.WeakKeyDictionary[GraphLock, set[weakref.ref[Loaded]]]
_programs = weakref.WeakKeyDictionary()


class Loaded:
    """Several threads may run it at once. `changing` are the weights that it overwrites.

    A run fills in `outputs`, which holds the program's allocated ones, and returns the status.
    """

    def __init__(
        self,
        program: Program,
        changing: Sequence[Weight],
        threads: int,
        training: bool,
        lock: GraphLock,
    ) -> None:
        self.program, self._changing, self._threads = program, changing, threads
        self._lock = lock
        self._setting = program.target, threads, training
        # The workspaces that no run is using.
        self._idle: list[Workspace] = []
        sources = program.preparation.sources if program.preparation else {}
        self._watched = [*program.weights.values(), *sources.values()]
        is_changing = map(set(changing).__contains__, self._watched)
        self._versions_per_run = [2 if changes else 0 for changes in is_changing]
        # The arrays of a run, after the lock's `updates` and the weights' versions as they were.
        self._arrays: tuple[int, list[int], tuple[Array, ...]] = lock.updates, [-1], ()
        # They are kept from being freed, while they are current.
        self._packed: dict[Edition, Array] = {}
        self._source_versions: list[int] | None = None
        self._prepared: tuple[Array, ...] = ()
        self._family = _programs.setdefault(lock, set())
        self._family.add(weakref.ref(self, self._family.discard))
        self._took_memory_at = 0
        self._is_plain = not program.needs_python

    @functools.cached_property
    def output_shapes(self) -> tuple[list[Shape], list[int]]:
        """The distinct shapes of the allocated outputs, and which of them each has."""
        numbers: dict[Shape, int] = {}
        each = [numbers.setdefault(y.shape, len(numbers)) for y in self.program.allocated]
        return list(numbers), each

    def workspace(self) -> Workspace:
        return Workspace(self.program.driver, *self._setting)

    def read(
        self,
        values: Sequence[Any],
        sizes: Sequence[int],
        outputs: list[Any],
        run_number: int,
        workspace: Workspace | None,
    ) -> int:
        """A run that changes no weight. Beside a thread that trains, it goes between two steps."""
        lock, (updates, versions, stored) = self._lock, self._arrays
        if updates == lock.updates:
            if versions != [*map(_version, self._watched)]:
                del stored
                with lock.held():
                    if failure := self._refresh():
                        return failure
                    updates, _, stored = self._arrays
            allocated = outputs[:]
            status = self._run(values, sizes, outputs, run_number, workspace, stored)
            if updates == lock.updates:
                return status
            outputs[:] = allocated
        del stored
        with lock.held():
            return self._refresh() or self._run(
                values, sizes, outputs, run_number, workspace, self._arrays[2]
            )

    def update(
        self,
        values: Sequence[Any],
        sizes: Sequence[int],
        outputs: list[Any],
        run_number: int,
        workspace: Workspace | None,
    ) -> int:
        """A run that gives the weights new contents, in the same arrays."""
        with self._lock.held_after_others():
            if self._arrays[1] != [*map(_version, self._watched)] and (failure := self._refresh()):
                return failure
            _, versions, stored = self._arrays
            # Both before, since Ctrl-C may cut short what follows the run, and after, since an op
            # or a signal handler may use the graph in the middle of it.
            self._note_update()
            try:
                return self._run(values, sizes, outputs, run_number, workspace, stored)
            finally:
                self._note_update()
                # Counting on from before the run lets an assignment during it be noticed.
                self._arrays = -1, [*map(operator.add, versions, self._versions_per_run)], stored

    def _note_update(self) -> None:
        self._lock.updates += 1
        for weight in self._changing:
            weight.version += 1

    def _run(
        self,
        values: Sequence[Any],
        sizes: Sequence[int],
        outputs: list[Any],
        run_number: int,
        lent: Workspace | None,
        stored: tuple[Array, ...],
    ) -> int:
        if POOL.threads < self._threads:
            POOL.grow(self._threads, self.program.target)
        try:
            workspace = lent or self._idle.pop()
        except IndexError:
            self._make_room()
            workspace = self.workspace()
        if workspace.sizes is not sizes:
            workspace.set_sizes(sizes)
        workspace.frame[cells.RUN_NUMBER] = run_number
        if self._is_plain:
            status = workspace.enter((*values, *outputs), stored)
        else:
            status = self._run_with_python(workspace, values, outputs, stored)
        if not lent:
            self._idle.append(workspace)
        if not status:
            for position, op in self.program.labellings:
                outputs[position] = op.handed_over(outputs[position])
        return status

    def _programs_of_graph(self) -> list[Loaded]:
        return [loaded for ref in list(self._family) if (loaded := ref()) is not None]

    def _make_room(self) -> None:
        """Before this takes working memory, the others give up all but the latest of theirs."""
        self._took_memory_at = next(_clock)
        others = (x for x in self._programs_of_graph() if x is not self)
        large = [x for x in others if sum(w.bytes for w in x._idle[:]) >= _LARGE_WORKSPACE_BYTES]
        for loaded in sorted(large, key=lambda x: x._took_memory_at)[:-_SPARED_PROGRAMS]:
            loaded._idle.clear()

    def _run_with_python(
        self,
        workspace: Workspace,
        values: Sequence[Any],
        outputs: list[Any],
        stored: tuple[Array, ...],
    ) -> int:
        program = self.program
        workspace.boxes.update((box, weight.array) for box, weight in program.boxed_weights.items())
        fed = list(zip(program.inputs, values))
        workspace.boxes.update((x, value) for x, value in fed if isinstance(x, Boxed))
        arrays = [value for x, value in fed if isinstance(x, Buffer)]
        try:
            status = workspace.enter((*arrays, *outputs), stored)
            if not status and len(outputs) < len(program.outputs):
                ready = dict(zip(program.allocated, outputs))
                outputs[:] = (
                    ready[y] if y in ready else handed_over(workspace.value_of(y))
                    for y in program.outputs
                )
        finally:
            workspace.clear()
        return status

    def _refresh(self) -> int:
        """Catch up with the weights, and return the status of computing what is made of them."""
        program = self.program
        for weight in self._changing:
            if weight.array.flags.num & _WRITABLE != _WRITABLE:
                weight.array = np.array(weight.array, order="C")
                weight.version += 1
        # What is stale goes first, so that the new takes its room. A program that is not run again
        # would otherwise keep its own copy of the old weights.
        for loaded in self._programs_of_graph():
            loaded._forget_stale()
        versions = list(map(_version, self._watched))
        sources = versions[len(program.weights) :]
        if (preparation := program.preparation) and sources != self._source_versions:
            packing = Packing(preparation, self._threads)
            if packing.due.any():
                workspace = Preparing(program, *self._setting[1:])
                arrays = (*_arrays(preparation.sources), *packing.due)
                if status := workspace.enter(packing.arrays, arrays):
                    return status
            packing.share()
            self._packed, self._prepared = packing.by_edition, packing.arrays
            self._source_versions = sources
        self._arrays = self._lock.updates, versions, (*_arrays(program.weights), *self._prepared)
        return 0

    def _forget_stale(self) -> None:
        versions = list(map(_version, self._watched))
        if versions != self._arrays[1]:
            self._arrays = self._lock.updates, [-1], ()
        if self._packed and versions[len(self.program.weights) :] != self._source_versions:
            self._source_versions, self._prepared = None, ()
            self._packed = {key: array for key, array in self._packed.items() if key.is_current}


def _arrays(weights: Mapping[Buffer, Weight]) -> tuple[Array, ...]:
    for buffer, weight in weights.items():
        if (weight.array.dtype, weight.array.shape) != (buffer.dtype, buffer.shape):
            raise GraphError(EDITED)
    return tuple(np.require(weight.array, requirements=["C", "A"]) for weight in weights.values())
