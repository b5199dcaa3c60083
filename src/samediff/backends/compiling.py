"""What compiled back ends share: a program for each kind of feeds, and the cause of a failure."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

from samediff.backends.diagnosis import Diagnosis
from samediff.backends.options import Options
from samediff.backends.plan import Plan
from samediff.backends.reference import ReferenceExecutable
from samediff.backends.specialisation import Pinnable, Specialisation, pinnable_inputs, specialise
from samediff.compiler.cache import ProgramEntry
from samediff.compiler.passes.ranks import has_ranks_from_sizes
from samediff.core.collector import collecting_seldom
from samediff.core.errors import EDITED, GraphError, SameDiffError, ShapeError
from samediff.core.locks import GraphLock
from samediff.core.progress import showing_progress
from samediff.core.sizes import Symbol
from samediff.graph.evaluation import Run, running
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable

if TYPE_CHECKING:
    from samediff.compiler.backend import Backend
    from samediff.compiler.ir.ops import Region

T = TypeVar("T")
ProgramT = TypeVar("ProgramT")
LoadedT = TypeVar("LoadedT")

MOST_SHAPES = 256
_MOST_PROGRAMS = 32
_MOST_PARTS = 8


class CompilingExecutable(Generic[ProgramT, LoadedT]):
    _backend: Backend

    def __init__(
        self, task: Task, options: Options, lock: GraphLock, fixes_sizes: bool = False
    ) -> None:
        self.task, self._options, self._lock = task, options, lock
        self._graph_versions = {y.graph.handle: y.graph.version for y in task.results}
        self._changing = [x.weight for x in task.new_values if x.weight is not None]
        self._pinned: frozenset[int] = frozenset()
        self._fixes_sizes, self._fixes_ones = fixes_sizes, has_ranks_from_sizes(task)
        self._programs: dict[Hashable, LoadedT] = {}
        # They compute the values that a diagnosis has asked for.
        self._parts: dict[Hashable, CompilingExecutable[ProgramT, LoadedT]] = {}

    def __call__(self, values: Sequence[Any], run_number: int) -> list[Any]:
        raise NotImplementedError

    def explain(self, values: Sequence[Any], run_number: int) -> Plan:
        raise NotImplementedError

    def _machine(self) -> object:
        """All that programs depend on of the back end, besides its source."""
        return self._backend

    def _while_compiling(self) -> AbstractContextManager[None]:
        """Surrounds the lowering, building and keeping of a program that is not in the cache."""
        return nullcontext()

    def _built(self, region: Region, symbols: Sequence[Symbol]) -> ProgramT:
        raise NotImplementedError

    def _loaded(self, program: ProgramT) -> LoadedT:
        raise NotImplementedError

    @functools.cached_property
    def _assuming_less(self) -> Self | ReferenceExecutable:
        """Fixed sizes leave nothing to assume, unless others depend on data."""
        with self._lock.held():
            self._require_unedited()
            if self._fixes_sizes:
                return ReferenceExecutable(self.task, self._lock)
            return type(self)(self.task, self._options, self._lock, fixes_sizes=True)

    def _program_for(
        self, values: Sequence[Any], run_number: int
    ) -> tuple[LoadedT, Specialisation]:
        pinned = self._pinned
        specialisation = specialise(
            self.task.inputs, values, pinned, self._fixes_sizes, self._fixes_ones
        )
        if (loaded := self._programs.get(specialisation.key)) is not None:
            return loaded, specialisation
        with self._lock.held():
            if specialisation.key not in self._programs and pinned is self._pinned:
                with collecting_seldom(), showing_progress():
                    self._compile(specialisation, values, run_number)
            return self._program_for(values, run_number)

    def _compile(
        self, specialisation: Specialisation, values: Sequence[Any], run_number: int
    ) -> None:
        """Add a program, or else pin the inputs whose values it needs."""
        self._require_unedited()
        key, kinds, sizes = specialisation
        entry = ProgramEntry[ProgramT | Pinnable](self.task, kinds, self._machine())
        program = entry.read()
        if isinstance(program, Pinnable) and self._pins(program, values):
            return
        if program is None or isinstance(program, Pinnable):
            from samediff.compiler.passes.lowering import lower  # a cached program needs no pass

            with self._while_compiling():
                try:
                    region = lower(self.task, dict(zip(self.task.inputs, kinds)), self._backend)
                except SameDiffError as error:
                    self._raise_cause(values, run_number, error)
                if self._pins(pinnable := pinnable_inputs(region), values):
                    entry.write(pinnable)
                    return
                entry.write(program := self._built(region, list(sizes)))
        remember(self._programs, key, self._loaded(program), _MOST_PROGRAMS)

    def _pins(self, pinnable: Pinnable, values: Sequence[Any]) -> bool:
        """Whether that has pinned another input."""
        if more := pinnable.among(values) - self._pinned:
            self._pinned |= more
        return bool(more)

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
                    part = type(self)(task, self._options, self._lock)
                remember(self._parts, wanted, part, _MOST_PARTS)
            return part([fed[x] for x in part.task.inputs], run_number)

        try:
            with running(Run(run_number, self.task.training)):
                diagnosis.raise_cause(values, compute)
        except SameDiffError as cause:
            raise cause from None
        raise error or ShapeError("a size or an index within the graph does not fit these feeds.")


def remember(table: dict[Hashable, T], key: Hashable, value: T, most: int) -> None:
    if len(table) >= most:
        table.clear()
    table[key] = value
