"""Running a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from samediff.backends.executable import Executable, compiled, prepare
from samediff.backends.feeds import Feeds, keys_for
from samediff.backends.options import Options
from samediff.backends.plan import Plan
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, FeedError, SameDiffError
from samediff.core.locks import GraphLock
from samediff.facade.part import Part
from samediff.facade.programs import Programs
from samediff.facade.variants import as_in_training, inner_keys, inputs_for, without
from samediff.graph.graph import Graph, Reference
from samediff.graph.inference import located
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.slicing import Concat
from samediff.transforms.copying import copy_into

if TYPE_CHECKING:
    from samediff.backends.cpu import CompiledExecutable

References = Reference | Iterable[Reference]


class Runner(Part):
    """Compiles what a graph is asked for, keeps that, and runs it."""

    def __init__(self, graph: Graph, options: Options, first_run: int = 0) -> None:
        super().__init__(graph)
        self.options, self.lock = options, GraphLock()
        self.run_numbers = itertools.count(first_run)
        self.has_prepared = False
        # The keys of the trainings whose configuration has `batch_statistics`.
        self.tracking: set[object] = set()
        self.takes_inner_feeds = True
        self.drop_programs()

    @property
    def batch_statistics(self) -> bool:
        """Whether a run with `training` gives every batch norm the batch's own statistics."""
        return bool(self.tracking)

    def drop_programs(self) -> None:
        # Unlike `programs`, these may be from before an edit.
        self.latest_programs = Programs(self._graph.version, self.lock)

    @property
    def programs(self) -> Programs:
        """Those of the graph as it is now. An edit drops them all."""
        graph = self._handle()
        if self.latest_programs.version != graph.version:
            with self.lock.held():
                if self.latest_programs.version != graph.version:
                    self.drop_programs()
        return self.latest_programs

    def prepare(self, task: Task) -> Executable:
        with self.lock.held():
            self.has_prepared = True
            return prepare(task, self.options, self.lock)

    def compute(
        self, feeds: Feeds, outputs: References | None, training: bool = False
    ) -> dict[str, Array]:
        wanted = None if outputs is None else tuple(as_list(outputs))
        version = self._graph.version

        def run() -> dict[str, Array]:
            names, executable, keys = self.call_for(feeds, wanted, training)
            results = executable([feeds[key] for key in keys], next(self.run_numbers))
            return dict(zip(names, results))

        try:
            return run()
        except SameDiffError:
            if version == self._graph.version:
                raise
        with self.lock.held():
            return run()

    def compute_into(
        self,
        feeds: Feeds,
        names: Sequence[str],
        destinations: Mapping[str, Array],
        on_timed: Callable[[Plan], None] | None,
    ) -> dict[str, Any]:
        """`compute` by `CompiledExecutable.run_into`, and so on that back end only."""
        _, executable, keys = self.call_for(feeds, tuple(names))
        values, number = [feeds[key] for key in keys], next(self.run_numbers)
        run = cast("CompiledExecutable", executable).run_into
        return dict(zip(names, run(values, number, [*map(destinations.get, names)], on_timed)))

    def call_for(
        self, feeds: Feeds, wanted: tuple[Reference, ...] | None, training: bool = False
    ) -> tuple[list[str], Executable, list[Any]]:
        # A new node can change the default outputs, although it is no edit.
        key = (self._graph.latest_position if wanted is None else wanted, *feeds)
        return self.programs.shortcut(
            ("training", self.batch_statistics, key) if training else key,
            partial(self._call, feeds, wanted, training),
        )

    def _call(
        self, feeds: Feeds, wanted: Sequence[Reference] | None, training: bool
    ) -> tuple[list[str], Executable, list[Any]]:
        """The names of the results, what computes them, and the key of each feed that it takes."""
        wanted = self.default_outputs() if wanted is None else wanted
        outputs = tuple(self._graph.resolve(wanted))
        inner = inner_keys(self._graph, feeds) if self.takes_inner_feeds else {}
        executable = self.programs.program(
            (outputs, frozenset(inner), training, training and self.batch_statistics),
            lambda: self.prepare(self._task(outputs, inner, training)),
        )
        return names_of(wanted), executable, self._keys_with(inner, executable.task.inputs, feeds)

    def _task(
        self, outputs: Sequence[SDVariable], inner: Collection[SDVariable], training: bool
    ) -> Task:
        if inner:
            private = Graph.scratch()
            copies = copy_into(private, outputs, inputs_for(private, inner))
            outputs = [copies[y] for y in outputs]
        if training and outputs:
            copies = as_in_training(outputs, self.batch_statistics)
            outputs = [copies[y] for y in outputs]
        return Task(tuple(outputs), training=training)

    def _keys_with(
        self, inner: Mapping[SDVariable, Any], inputs: Sequence[SDVariable], feeds: Feeds
    ) -> list[Any]:
        by_name = {x.name: key for x, key in inner.items()}
        others = [x for x in inputs if x.name not in by_name]
        by_name.update(zip(names_of(others), self.keys(others, without(feeds, inner))))
        return [by_name[x.name] for x in inputs]

    def next_run_number(self) -> int:
        """What the next run will draw its random numbers from."""
        number = next(self.run_numbers)
        self.run_numbers = itertools.count(number)
        return number

    def default_outputs(self) -> list[SDVariable]:
        """`outputs`, which takes a pass over the graph unless they were set."""
        return self.programs.shortcut(
            ("outputs", self._graph.latest_position), lambda: self._graph.outputs
        )

    def keys(self, inputs: Sequence[SDVariable], feeds: Feeds) -> list[Any]:
        return keys_for(self._graph, inputs, list(feeds))

    def explain(self, feeds: Feeds, outputs: Sequence[SDVariable]) -> Plan:
        task = self._task(outputs, inner := inner_keys(self._graph, feeds), training=False)
        values = [feeds[key] for key in self._keys_with(inner, task.inputs, feeds)]
        return compiled(task, self.options).explain(values, 0)


def are_batches(feeds: object) -> bool:
    return not isinstance(feeds, Mapping | np.ndarray | str | SDVariable)


def joined_batches(batches: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Results along their first axis. Scalars, such as losses, make up a vector."""
    if not batches:
        raise FeedError("there are no batches. Give a dictionary of feeds, or at least one batch.")
    joined: dict[str, Any] = {}
    for name in batches[0]:
        with located(f"joining the batches of {name!r}"):
            parts = [batch[name] for batch in batches]
            if any(isinstance(part, list) and dict in map(type, part) for part in parts):
                joined[name] = [one for maps in parts for one in maps]
            else:
                joined[name] = Concat(0)(*map(np.atleast_1d, parts))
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
