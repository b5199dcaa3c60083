"""The compiled back end: one native call for each run."""

from __future__ import annotations

import functools
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

from samediff.backends.allocation import Recycler, unshared
from samediff.backends.diagnosis import Diagnosis
from samediff.backends.feeds import checked_values
from samediff.backends.loaded import DENSE, EDITED, Loaded
from samediff.backends.options import Options
from samediff.backends.plan import Plan, Trace, plan_from
from samediff.backends.reference import ReferenceExecutable
from samediff.backends.specialisation import SizePattern, Specialisation, inputs_to_pin, specialise
from samediff.backends.workspace import Workspace
from samediff.compiler.cache import ProgramEntry
from samediff.compiler.cpu.backend import CpuBackend
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.cpu.runtime.pool import MOST_THREADS, default_threads
from samediff.compiler.cpu.target import current_target
from samediff.compiler.passes.lowering import lower
from samediff.compiler.program import build_program
from samediff.core.dtypes import Array
from samediff.core.errors import GraphError, SameDiffError, ShapeError
from samediff.core.locks import GraphLock
from samediff.core.sizes import Substitution
from samediff.core.types import TensorType
from samediff.graph.evaluation import Run, running
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable

T = TypeVar("T")

_MOST_SHAPES = 256
_MOST_PROGRAMS = 32
_MOST_PARTS = 8


class Call(NamedTuple):
    """All that is the same for every run on feeds of one shape."""

    loaded: Loaded
    sizes: list[int]
    # Each makes an array for an output.
    makers: list[Callable[[], Array]]
    shapes: list[tuple[int, ...]]


@dataclass
class _Latest:
    loaded: Loaded
    specialisation: Specialisation
    # All of the feeds' signatures but their shapes.
    others: list[Any]

    @functools.cached_property
    def pattern(self) -> SizePattern:
        return SizePattern(self.specialisation)


class CompiledExecutable:
    def __init__(
        self, task: Task, options: Options, lock: GraphLock, fixes_sizes: bool = False
    ) -> None:
        self.task, self._options, self._lock = task, options, lock
        self._graph_versions = {y.graph.handle: y.graph.version for y in task.results}
        self._backend = CpuBackend(current_target())
        self._threads = min(options.threads or default_threads(), MOST_THREADS)
        self._changing = [x.weight for x in task.new_values if x.weight is not None]
        self._pinned: frozenset[int] = frozenset()
        self._fixes_sizes = fixes_sizes
        self._programs: dict[Hashable, Loaded] = {}
        self._calls: dict[Hashable, Call] = {}
        self._latest: _Latest | None = None
        # They compute the values that a diagnosis has asked for.
        self._parts: dict[Hashable, CompiledExecutable] = {}
        self._recyclers: defaultdict[int, Recycler] = defaultdict(Recycler)
        # The workspace of the last timed run.
        self._tracing: dict[Loaded, Workspace] = {}

    def __call__(
        self,
        values: Sequence[Any],
        run_number: int,
        workspace: Workspace | None = None,
        call: Call | None = None,
    ) -> list[Any]:
        call = call or self._calls.get(signature := tuple(map(_signature, values)))
        if call is None and (call := self._resized(signature)) is None:
            values = checked_values(self.task.inputs, values)
            call = self._call_for(values, run_number)
        loaded, sizes, makers, _ = call
        outputs = [*map(operator.call, makers)]
        if self._changing:
            status = loaded.update(values, sizes, outputs, run_number, workspace)
            del outputs[-1:]  # the condition of the update
        elif not (status := loaded.read(values, sizes, outputs, run_number, workspace)):
            return outputs
        if status == cells.UNUSUAL_SIZES:
            return self._assuming_less(values, run_number)
        if status:
            self._raise_cause(values, run_number)
        return outputs

    def run_into(
        self,
        values: Sequence[Any],
        run_number: int,
        destinations: Sequence[Array | None],
        on_timed: Callable[[Plan], None] | None = None,
    ) -> list[Any]:
        """A call that changes no weight, and whose kernels write to the caller's own arrays.

        An output is a new array if its destination is None, does not fit, or overlaps a feed or
        another. `on_timed` is told how long each step took.
        """
        if (call := self._calls.get(tuple(map(_signature, values)))) is None:
            values = checked_values(self.task.inputs, values)
            call = self._call_for(values, run_number)
        program, makers = call.loaded.program, list(call.makers)
        given = dict(zip(program.outputs, unshared(destinations, values)))
        for i, (y, shape) in enumerate(zip(program.allocated, call.shapes)):
            if (array := given.get(y)) is not None and _signature(array) == (shape, y.dtype, DENSE):
                makers[i] = functools.partial(np.asarray, array)
        call = call._replace(makers=makers)
        if on_timed is None:
            return self(values, run_number, None, call)
        workspace = self._tracing.pop(call.loaded, None) or self._traced(call, values, run_number)
        workspace.trace, start = [], time.perf_counter()
        outputs = self(values, run_number, workspace, call)
        on_timed(self._plan(call, [(start, workspace.trace)]))
        self._tracing = {call.loaded: workspace}
        return outputs

    def explain(self, values: Sequence[Any], run_number: int) -> Plan:
        values = checked_values(self.task.inputs, values)
        call = self._call_for(values, run_number)
        workspace = self._traced(call, values, run_number)
        traces: list[tuple[float, Trace]] = []
        end = time.perf_counter() + 0.5
        while len(traces) < 3 or (len(traces) < 25 and time.perf_counter() < end):
            workspace.trace, start = [], time.perf_counter()
            self(values, run_number, workspace)
            traces.append((start, workspace.trace))
        return self._plan(call, traces)

    def _traced(self, call: Call, values: Sequence[Any], run_number: int) -> Workspace:
        """It has had one run, so that packing weights and finding memory count for no kernel."""
        workspace = call.loaded.workspace()
        self(values, run_number, workspace)
        workspace.frame[cells.IS_TRACING] = 1
        return workspace

    def _plan(self, call: Call, traces: Sequence[tuple[float, Trace]]) -> Plan:
        sizes = Substitution(dict(zip(call.loaded.program.symbols, call.sizes)))
        return plan_from(call.loaded.program, traces, sizes, self._threads)

    @functools.cached_property
    def _assuming_less(self) -> CompiledExecutable | ReferenceExecutable:
        """Fixed sizes leave nothing to assume, unless others depend on data."""
        with self._lock.held():
            self._require_unedited()
            if self._fixes_sizes:
                return ReferenceExecutable(self.task, self._lock)
            return CompiledExecutable(self.task, self._options, self._lock, fixes_sizes=True)

    def _call_for(self, values: Sequence[Any], run_number: int) -> Call:
        pinned = self._pinned
        key, _, sizes = specialisation = specialise(
            self.task.inputs, values, pinned, self._fixes_sizes
        )
        if (loaded := self._programs.get(key)) is None:
            with self._lock.held():
                if key not in self._programs and pinned is self._pinned:
                    self._compile(specialisation, values, run_number)
                return self._call_for(values, run_number)
        call = self._sized(loaded, list(sizes.values()))
        if not pinned and None not in (signature := tuple(map(_signature, values))):
            _remember(self._calls, signature, call, _MOST_SHAPES)
            if all(isinstance(kind, TensorType) for kind in specialisation.kinds):
                self._latest = _Latest(loaded, specialisation, [*zip(*signature)][1:])
        return call

    def _resized(self, signature: Any) -> Call | None:
        """For feeds that differ only in dynamic dimensions from the latest that were checked."""
        if (latest := self._latest) is None or None in signature:
            return None
        shapes, *others = zip(*signature)
        if others != latest.others or (sizes := latest.pattern.sizes_of(shapes)) is None:
            return None
        _remember(self._calls, signature, call := self._sized(latest.loaded, sizes), _MOST_SHAPES)
        return call

    def _sized(self, loaded: Loaded, sizes: list[int]) -> Call:
        actual = Substitution(dict(zip(loaded.program.symbols, sizes)))
        distinct, numbers = loaded.output_shapes
        # A size below zero comes of feeds that do not fit, which the run itself will refuse.
        found = [tuple(max(cast(int, actual(n)), 0) for n in shape) for shape in distinct]
        shapes = [found[number] for number in numbers]
        makers = [
            self._recyclers[i].maker(shape, y.dtype)
            for i, (y, shape) in enumerate(zip(loaded.program.allocated, shapes))
        ]
        return Call(loaded, sizes, makers, shapes)

    def _compile(
        self, specialisation: Specialisation, values: Sequence[Any], run_number: int
    ) -> None:
        """Add a program, or else pin the inputs whose values it needs."""
        self._require_unedited()
        key, kinds, sizes = specialisation
        entry = ProgramEntry(self.task, kinds, self._backend)
        if (program := entry.read()) is None:
            try:
                region = lower(self.task, dict(zip(self.task.inputs, kinds)), self._backend)
            except SameDiffError as error:
                self._raise_cause(values, run_number, error)
            if more := inputs_to_pin(region, values) - self._pinned:
                self._pinned |= more
                return
            program = build_program(
                region, list(sizes), self._changing, self._backend, self.task.recompute
            )
            entry.write(program)
        loaded = Loaded(program, self._changing, self._threads, self.task.training, self._lock)
        _remember(self._programs, key, loaded, _MOST_PROGRAMS)

    def _require_unedited(self) -> None:
        if any(graph().version != version for graph, version in self._graph_versions.items()):
            raise GraphError(EDITED)

    def _raise_cause(
        self, values: Sequence[Any], run_number: int, error: Exception | None = None
    ) -> NoReturn:
        """Machine code knows only that something is wrong. This says what, and where."""
        with self._lock.held():
            self._require_unedited()
            diagnosis = Diagnosis(self.task)
        fed = dict(zip(self.task.inputs, values))

        def compute(wanted: tuple[SDVariable, ...]) -> list[Any]:
            if (part := self._parts.get(wanted)) is None:
                with self._lock.held():
                    self._require_unedited()
                    task = Task(wanted, training=self.task.training)
                    part = CompiledExecutable(task, self._options, self._lock)
                _remember(self._parts, wanted, part, _MOST_PARTS)
            return part([fed[x] for x in part.task.inputs], run_number)

        try:
            with running(Run(run_number, self.task.training)):
                diagnosis.raise_cause(values, compute)
        except SameDiffError as cause:
            raise cause from None
        raise error or ShapeError("a size or an index within the graph does not fit these feeds.")


def _remember(table: dict[Hashable, T], key: Hashable, value: T, most: int) -> None:
    if len(table) >= most:
        table.clear()
    table[key] = value


def _signature(value: Any) -> Hashable:
    """Equal for feeds that pass the same checks. None for one that must be looked into."""
    if type(value) is not np.ndarray or (dtype := value.dtype).hasobject:
        return None
    return value.shape, dtype, value.flags.num & DENSE
