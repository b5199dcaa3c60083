"""The compiled back end: one native call for each run."""

from __future__ import annotations

import functools
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from samediff.backends.allocation import Recycler, unshared
from samediff.backends.compiling import MOST_SHAPES, CompilingExecutable, remember
from samediff.backends.feeds import checked_values
from samediff.backends.loaded import DENSE, Loaded
from samediff.backends.options import Options
from samediff.backends.plan import Plan, Trace, plan_from
from samediff.backends.specialisation import SizePattern, Specialisation
from samediff.backends.workspace import Workspace
from samediff.compiler.cpu.runtime import calls
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.cpu.runtime.pool import MOST_THREADS, default_threads, worker
from samediff.compiler.cpu.target import current_target
from samediff.compiler.llvm.linking import link, with_callees
from samediff.compiler.llvm.objects import HeadStart, compile_meanwhile
from samediff.compiler.program import Program, build_program
from samediff.core.dtypes import Array
from samediff.core.locks import GraphLock
from samediff.core.sizes import Substitution, Symbol
from samediff.core.types import TensorType
from samediff.graph.task import Task

if TYPE_CHECKING:
    from samediff.compiler.cpu.backend import CpuBackend
    from samediff.compiler.ir.ops import Region

# A graph with fewer is lowered in a moment, and may have no matrix product.
_WEIGHTS_OF_A_NETWORK = 16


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


class CompiledExecutable(CompilingExecutable[Program, Loaded]):
    def __init__(
        self, task: Task, options: Options, lock: GraphLock, fixes_sizes: bool = False
    ) -> None:
        super().__init__(task, options, lock, fixes_sizes)
        self._target = current_target()
        self._threads = min(options.threads or default_threads(), MOST_THREADS)
        self._calls: dict[Hashable, Call] = {}
        self._latest: _Latest | None = None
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

    def _call_for(self, values: Sequence[Any], run_number: int) -> Call:
        loaded, specialisation = self._program_for(values, run_number)
        call = self._sized(loaded, list(specialisation.sizes.values()))
        if not self._pinned and None not in (signature := tuple(map(_signature, values))):
            remember(self._calls, signature, call, MOST_SHAPES)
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
        if self._fixes_ones and 1 in sizes:
            return None
        remember(self._calls, signature, call := self._sized(latest.loaded, sizes), MOST_SHAPES)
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

    @functools.cached_property
    def _backend(self) -> CpuBackend:  # type: ignore[override]
        from samediff.compiler.cpu.backend import CpuBackend  # a cached program needs no emitter

        return CpuBackend(self._target)

    def _machine(self) -> object:
        return self._target

    @contextmanager
    def _while_compiling(self) -> Iterator[None]:
        if self._threads > 1 and len(self.task.stored) >= _WEIGHTS_OF_A_NETWORK:
            runtime = [write(self._target) for write in (calls.enter, calls.launch, worker)]
            compile_meanwhile(with_callees([*runtime, self._backend.usual_micro_kernel()]))
        with HeadStart(self._threads) as self._head_start:
            yield

    def _built(self, region: Region, symbols: Sequence[Symbol]) -> Program:
        settings = self._changing, self._backend, self.task.recompute
        return build_program(region, symbols, *settings, self._head_start.offer)

    def _loaded(self, program: Program) -> Loaded:
        drivers = [x.driver for x in (program, program.preparation) if x is not None]
        link([calls.enter(self._target), *(x.function for x in drivers)], self._threads)
        return Loaded(program, self._changing, self._threads, self.task.training, self._lock)


def _signature(value: Any) -> Hashable:
    """Equal for feeds that pass the same checks. None for one that must be looked into."""
    if type(value) is not np.ndarray or (dtype := value.dtype).hasobject:
        return None
    return value.shape, dtype, value.flags.num & DENSE
