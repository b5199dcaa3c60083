"""The compiled back end: one native call for each run."""

from __future__ import annotations

import functools
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from samediff.backends.allocation import aligned_bytes, empty
from samediff.backends.explaining import Plan, Trace, plan_from
from samediff.backends.feeds import checked_values, handed_over
from samediff.backends.options import Options
from samediff.backends.reference import ReferenceExecutable
from samediff.backends.specialising import inputs_to_pin, specialise
from samediff.backends.workspace import Workspace
from samediff.compiler.buffers import Buffer
from samediff.compiler.lowering import Settings, lower
from samediff.compiler.machine import frame as cells
from samediff.compiler.machine.pool import MOST_THREADS, POOL, default_threads
from samediff.compiler.machine.target import current_target
from samediff.compiler.program import Program, build_program
from samediff.compiler.steps import Boxed
from samediff.core.dtypes import Array, DataType
from samediff.core.errors import SameDiffError, ShapeError
from samediff.core.sizes import Substitution, Symbol
from samediff.graph.task import Task

# NumPy's flags: C_CONTIGUOUS and ALIGNED, and with them WRITEABLE.
_DENSE_AND_ALIGNED = 0x101
_WRITABLE = _DENSE_AND_ALIGNED | 0x400
_MOST_REMEMBERED_SHAPES = 256


class Loaded:
    """A program, with the forms of its weights and the memory of its runs."""

    def __init__(
        self, program: Program, symbols: Sequence[Symbol], threads: int, training: bool
    ) -> None:
        self.program, self.symbols = program, symbols
        self._setting = program.target, threads, training
        self._idle: list[Workspace] = []
        self._watched = [*program.weights.values(), *program.sources.values()]
        self._arrays: tuple[list[int] | None, tuple[Array, ...]] = None, ()
        self._prepared: tuple[list[int] | None, tuple[Array, ...]] = None, ()
        self.is_plain = all(isinstance(x, Buffer) for x in program.inputs) and (
            len(program.allocated) == len(program.outputs) and not program.driver.host_steps
        )

    def workspace(self) -> Workspace:
        """One that no other run is using. `release` gives it back."""
        try:
            return self._idle.pop()
        except IndexError:
            return Workspace(self.program.driver, *self._setting)

    def release(self, workspace: Workspace) -> None:
        self._idle.append(workspace)

    def stored_arrays(self) -> tuple[Array, ...] | None:
        """The weights and what is made of them, as they are now; None if making that fails."""
        versions = [weight.version for weight in self._watched]
        if versions != self._arrays[0]:
            sources = versions[len(self.program.weights) :]
            if sources != self._prepared[0] and not self._prepare(sources):
                return None
            arrays = (_dense(weight.array) for weight in self.program.weights.values())
            self._arrays = versions, (*arrays, *self._prepared[1])
        return self._arrays[1]

    def note_commit(self) -> None:
        """The run has raised the versions of the weights that it changed, but kept their arrays."""
        versions = [weight.version for weight in self._watched]
        if versions[len(self.program.weights) :] == self._prepared[0]:
            self._arrays = versions, self._arrays[1]

    def _prepare(self, versions: list[int]) -> bool:
        program = self.program
        prepared = tuple(aligned_bytes(int(buffer.bytes)) for buffer in program.prepared)  # type: ignore[arg-type]
        if program.preparation is not None:
            workspace = Workspace(program.preparation, *self._setting)
            sources = tuple(_dense(weight.array) for weight in program.sources.values())
            if workspace.enter(workspace.address, prepared, sources):
                return False
        self._prepared = versions, prepared
        return True


def _dense(array: Array) -> Array:
    is_dense = array.flags.num & _DENSE_AND_ALIGNED == _DENSE_AND_ALIGNED
    return array if is_dense else np.array(array, order="C")


class Call(NamedTuple):
    """All that is the same for every run on feeds of one shape."""

    loaded: Loaded
    sizes: list[int]
    outputs: list[tuple[tuple[int, ...], DataType]]


class CompiledExecutable:
    def __init__(self, task: Task, options: Options, allows_winograd: bool = True) -> None:
        self.task, self._options = task, options
        self._target = current_target()
        self._settings = Settings(self._target, task.training, allows_winograd)
        self._threads = min(options.threads or default_threads(), MOST_THREADS)
        self._changing = [x.weight for x in task.new_values if x.weight is not None]
        self._pinned: set[int] = set()
        self._programs: dict[Hashable, Loaded] = {}
        self._calls: dict[Hashable, Call] = {}

    def __call__(self, values: Sequence[Any], run_number: int) -> list[Any]:
        call = self._calls.get(_signature(values))
        if call is None:
            values = checked_values(self.task.inputs, values)
            call = self._call_for(values, run_number)
        workspace = call.loaded.workspace()
        try:
            return self._run(call, workspace, values, run_number)
        finally:
            call.loaded.release(workspace)

    def explain(self, values: Sequence[Any], run_number: int) -> Plan:
        values = checked_values(self.task.inputs, values)
        call = self._call_for(values, run_number)
        workspace = call.loaded.workspace()
        self._run(call, workspace, values, run_number)
        workspace.frame[cells.IS_TRACING] = 1
        traces: list[tuple[float, Trace]] = []
        end = time.perf_counter() + 0.5
        while len(traces) < 3 or (len(traces) < 25 and time.perf_counter() < end):
            workspace.trace, start = [], time.perf_counter()
            self._run(call, workspace, values, run_number)
            traces.append((start, workspace.trace))
        return plan_from(call.loaded.program, traces)

    def _run(
        self, call: Call, workspace: Workspace, values: Sequence[Any], run_number: int
    ) -> list[Any]:
        loaded = call.loaded
        if POOL.threads < self._threads:
            POOL.grow(self._threads, self._target)
        for weight in self._changing:
            if weight.array.flags.num & _WRITABLE != _WRITABLE:
                weight.array = np.array(weight.array, order="C")
                weight.version += 1
        stored = loaded.stored_arrays()
        outputs = [empty(shape, dtype) for shape, dtype in call.outputs]
        workspace.set_sizes(call.sizes)
        workspace.frame[cells.RUN_NUMBER] = run_number
        try:
            arrays = values if loaded.is_plain else _unboxed(loaded.program, workspace, values)
            status = stored is None or workspace.enter(
                workspace.address, (*arrays, *outputs), stored
            )
            if status == cells.NOT_FINITE:
                return self._without_winograd(values, run_number)
            if status:
                self._raise_cause(values, run_number)
            if not loaded.is_plain:
                ready = dict(zip(loaded.program.allocated, outputs))
                outputs = [
                    ready[y] if y in ready else handed_over(workspace.value_of(y))
                    for y in loaded.program.outputs
                ]
        finally:
            workspace.clear()
            for weight in self._changing:
                weight.version += 1
        if self._changing:
            loaded.note_commit()
            outputs.pop()
        return outputs

    @functools.cached_property
    def _without_winograd(self) -> CompiledExecutable:
        return CompiledExecutable(self.task, self._options, allows_winograd=False)

    def _call_for(self, values: Sequence[Any], run_number: int) -> Call:
        key, kinds, sizes = specialise(self.task.inputs, values, self._pinned)
        if key not in self._programs:
            try:
                region = lower(self.task, dict(zip(self.task.inputs, kinds)), self._settings)
            except SameDiffError as error:
                self._raise_cause(values, run_number, error)
            if more := inputs_to_pin(region, values) - self._pinned:
                self._pinned |= more
                return self._call_for(values, run_number)
            program = build_program(region, list(sizes), self._changing, self._target)
            self._programs[key] = Loaded(program, list(sizes), self._threads, self.task.training)
        loaded = self._programs[key]
        actual = Substitution(dict(zip(loaded.symbols, sizes.values())))
        # A size below zero comes of feeds that do not fit, which the run itself will refuse.
        outputs = [
            (tuple(max(actual(size), 0) for size in y.shape), y.dtype)  # type: ignore[type-var]
            for y in loaded.program.allocated
        ]
        call = Call(loaded, list(sizes.values()), outputs)  # type: ignore[arg-type]
        if not self._pinned and (signature := _signature(values)) is not None:
            if len(self._calls) >= _MOST_REMEMBERED_SHAPES:
                self._calls.clear()
            self._calls[signature] = call
        return call

    def _raise_cause(
        self, values: Sequence[Any], run_number: int, error: Exception | None = None
    ) -> NoReturn:
        """Machine code knows only that something is wrong. The reference says what, and where."""
        try:
            ReferenceExecutable(self.task).results(values, run_number)
        except SameDiffError as cause:
            raise cause from None
        raise error or ShapeError("a size or an index within the graph does not fit these feeds.")


def _signature(values: Sequence[Any]) -> Hashable:
    """Equal for feeds that pass the same checks. None if they must be looked at one by one."""
    signature = []
    for value in values:
        if type(value) is not np.ndarray or value.dtype.hasobject:
            return None
        signature.append((value.shape, value.dtype, value.flags.num & _DENSE_AND_ALIGNED))
    return tuple(signature)


def _unboxed(program: Program, workspace: Workspace, values: Sequence[Any]) -> list[Array]:
    """The values that go to machine code. The others go into the workspace's boxes."""
    workspace.boxes.update((place, weight.array) for place, weight in program.boxed_weights.items())
    workspace.boxes.update(
        (x, value) for x, value in zip(program.inputs, values) if isinstance(x, Boxed)
    )
    return [value for x, value in zip(program.inputs, values) if isinstance(x, Buffer)]
