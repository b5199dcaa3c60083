"""Running a graph, and keeping what was compiled for it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from samediff.backends.allocation import making_room_for
from samediff.backends.executable import Executable
from samediff.backends.feeds import Feeds, keys_for, require_mapping
from samediff.backends.options import BackendName, Options, Precision
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, FeedError, GradientError, SameDiffError, some_quoted
from samediff.core.locks import GraphLock
from samediff.core.types import ABSENT
from samediff.facade.programs import Backend, Programs
from samediff.graph.editing import decides_shapes
from samediff.graph.graph import Graph, Reference
from samediff.graph.handle import WeakHandle
from samediff.graph.inference import located
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.slicing import Concat
from samediff.transforms.named_gradients import NamedGradients

if TYPE_CHECKING:
    from samediff.training.listeners.base import Listener

T = TypeVar("T")
References = Reference | Iterable[Reference]


class Running(Graph):
    """The part of `SameDiff` that runs."""

    def __init__(
        self,
        *,
        backend: BackendName = "compiled",
        threads: int | None = None,
        precision: Precision = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self._options = Options(backend, threads, precision, device)
        self._lock = GraphLock()
        self._run_numbers = itertools.count()
        self._compiled = Programs(self.version, self._lock)
        self._prepare = Backend(self._options, self._lock)
        self._gradient_calls: list[NamedGradients] = []
        self._functions: dict[str, Graph] = {}
        self.handle = WeakHandle(self)

    def __getstate__(self) -> dict[str, Any]:
        """What was compiled stays behind, as do listeners, which hold files and terminals."""
        runs = self._next_run_number()
        state = super().__getstate__() | {"_run_numbers": runs, "listeners": []}
        del state["_compiled"], state["_lock"], state["_prepare"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_run_numbers": itertools.count(state["_run_numbers"])})
        self._prepare = Backend(self._options, self._lock)

    @cached_property
    def listeners(self) -> list[Listener]:
        """The listeners of every operation in which they are active, besides a call's own."""
        return []

    def output(
        self, feeds: Feeds | Iterable[Feeds] | None = None, outputs: References | None = None
    ) -> dict[str, Array]:
        """Compute `outputs` (by default the graph's), keyed by the names as they were asked for.

        Given batches of feeds, it joins the results along their first axis.
        """
        # Small models spend as long here as in their kernels, so a repeated call takes few steps.
        programs = self._compiled
        if (
            type(feeds) is dict
            and (version := self.version) == programs.version
            and not self.listeners
        ):
            wanted = self._position if outputs is None else (outputs := tuple(as_list(outputs)))
            if call := programs.shortcuts.get((wanted, *feeds)):
                names, executable, keys = call
                try:
                    results = executable([*map(feeds.__getitem__, keys)], next(self._run_numbers))
                    return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results))
                except SameDiffError:
                    if version == self.version:  # else an edit by another thread may be the cause
                        raise
        if isinstance(feeds, Iterable) and _are_batches(feeds):
            return _joined(self.output_batches(feeds, outputs))
        feeds = require_mapping({} if feeds is None else feeds)
        compute = self._observed_output if self.listeners else self._compute
        return compute(feeds, outputs)

    def _observed_output(self, feeds: Feeds, outputs: References | None) -> dict[str, Array]:
        """`Training`, which knows listeners, shows them the run."""
        return self._compute(feeds, outputs)

    def _compute(self, feeds: Feeds, outputs: References | None) -> dict[str, Array]:
        wanted = None if outputs is None else tuple(as_list(outputs))
        version = self.version

        def run() -> dict[str, Array]:
            # A new node can change the default outputs, although it is no edit.
            key = (self._position if wanted is None else wanted, *feeds)
            names, executable, keys = self._shortcut(key, partial(self._call, feeds, wanted))
            results = executable([feeds[key] for key in keys], next(self._run_numbers))
            return dict(zip(names, results))

        try:
            return run()
        except SameDiffError:
            if version == self.version:
                raise
        with self._lock.held():
            return run()

    def _call(
        self, feeds: Feeds, wanted: Sequence[Reference] | None
    ) -> tuple[list[str], Executable, list[Any]]:
        """The names of the results, what computes them, and the key of each feed that it takes."""
        wanted = self._default_outputs() if wanted is None else wanted
        executable = self._forward(self.resolve(wanted))
        return names_of(wanted), executable, self._keys(executable.task.inputs, feeds)

    def output_single(self, feeds: Feeds | None = None, output: Reference | None = None) -> Array:
        """One output, by default the graph's only one."""
        wanted = self._default_outputs() if output is None else [output]
        if len(wanted) != 1:
            found = some_quoted(names_of(wanted)) or "none"
            raise ArgumentError(f"the graph's outputs are {found}. Name the one to compute.")
        return self.output(feeds, wanted).popitem()[1]

    def output_all(self, feeds: Feeds | None = None) -> dict[str, Array]:
        """The value of every variable."""
        return self.output(feeds, [x for x in self.variables if x.type != ABSENT])

    def output_batches(
        self, batches: Iterable[Feeds], outputs: References | None = None
    ) -> list[dict[str, Array]]:
        """`output` for each batch of feeds."""
        wanted = None if outputs is None else as_list(outputs)
        return [self.output(require_mapping(feeds), wanted) for feeds in batches]

    def assign_array(self, reference: Reference, array: Any) -> None:
        with self._lock.held():
            super().assign_array(reference, array)

    def _lets_vary(self, variable: SDVariable) -> bool:
        """Once the graph has run, each new value would otherwise mean compiling it again."""
        if variable.tensor_type.known is None:
            return variable.weight is not None and variable.weight.varies
        return self._prepare.has_been_used and not decides_shapes(variable)

    def drop_programs(self) -> None:
        self._compiled = Programs(self.version, self._lock)

    def dup(self) -> Self:
        with making_room_for(self), self._lock.held():
            return super().dup()

    __copy__ = dup

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with self._lock.held(), super()._editing():
            yield

    def _next_run_number(self) -> int:
        """What the next run will draw its random numbers from."""
        number = next(self._run_numbers)
        self._run_numbers = itertools.count(number)
        return number

    def _default_outputs(self) -> list[SDVariable]:
        """`outputs`, which takes a pass over the graph unless they were set."""
        return self._shortcut(("outputs", self._position), lambda: self.outputs)

    def _default_losses(self) -> list[SDVariable]:
        """What is differentiated when no loss is named."""
        if losses := self.loss_variables:
            return losses
        if len(outputs := self.outputs) != 1:
            found = some_quoted(names_of(outputs)) or "none"
            raise GradientError(f"no loss is named, and the outputs are {found}. Pass loss=.")
        return outputs

    def _forward(self, outputs: Sequence[SDVariable]) -> Executable:
        task = Task(tuple(outputs))
        return self._programs.program(task.outputs, partial(self._prepare, task))

    def _keys(self, inputs: Sequence[SDVariable], feeds: Feeds) -> list[Any]:
        return keys_for(self, inputs, list(feeds))

    @property
    def _programs(self) -> Programs:
        """Those of the graph as it is now. An edit drops them all."""
        if self._compiled.version != self.version:
            with self._lock.held():
                if self._compiled.version != self.version:
                    self.drop_programs()
        return self._compiled

    def _shortcut(self, key: Hashable, make: Callable[[], T]) -> T:
        return self._programs.shortcut(key, make)


def _are_batches(feeds: object) -> bool:
    return not isinstance(feeds, Mapping | np.ndarray | str | SDVariable)


def _joined(batches: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Results along their first axis. Scalars, such as losses, make up a vector."""
    if not batches:
        raise FeedError("there are no batches. Give a dictionary of feeds, or at least one batch.")
    joined = {}
    for name in batches[0]:
        with located(f"joining the batches of {name!r}"):
            joined[name] = Concat(0)(*(np.atleast_1d(batch[name]) for batch in batches))
    return joined


def as_list(references: References) -> list[Reference]:
    listed: list[Any] = (
        list(references)
        if isinstance(references, Iterable) and not isinstance(references, Reference)
        else [references]
    )
    for item in listed:
        if not isinstance(item, Reference):
            raise ArgumentError(f"a name or a variable is needed, not {item!r:.60}.")
    return listed


def names_of(references: Iterable[Reference]) -> list[str]:
    return [r if isinstance(r, str) else r.name for r in references]
