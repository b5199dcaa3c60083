"""Compiles pieces of a graph for the very batches that they will meet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from samediff.backends.executable import prepare
from samediff.backends.options import Options
from samediff.core.dtypes import is_float
from samediff.core.sizes import Size, fresh_size
from samediff.core.types import TensorType, ValueType, type_of
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable

# What one tensor is in each batch.
Column: TypeAlias = Sequence[Any]
Function: TypeAlias = Callable[[Graph, list[SDVariable]], Sequence[SDVariable]]
Program: TypeAlias = Callable[[Sequence[Any], int], list[Any]]

# As many numbers as a resize has scales, or a pad has margins.
_MOST_SETTINGS = 10
# A network's blocks repeat, but each program keeps the memory of its last run.
_MOST_PROGRAMS = 24


def types_of(columns: Sequence[Column]) -> tuple[ValueType, ...]:
    """All that holds in every batch. Sizes that vary together share a symbol."""
    symbols: dict[tuple[int, ...], Size] = {}

    def size(sizes: tuple[int, ...]) -> Size:
        return sizes[0] if len(set(sizes)) == 1 else symbols.setdefault(sizes, fresh_size())

    def kind(column: Column) -> ValueType:
        if not isinstance(first := column[0], np.ndarray):
            return type_of(first, 0)
        if any(x.ndim != first.ndim for x in column):
            return TensorType(first.dtype, None)
        is_setting = first.size <= _MOST_SETTINGS and (first.ndim <= 1 or not is_float(first.dtype))
        if is_setting and all(np.array_equal(x, first) for x in column):
            return TensorType.of(first, _MOST_SETTINGS)
        return TensorType(first.dtype, tuple(map(size, zip(*(x.shape for x in column)))))

    return tuple(map(kind, columns))


def program_of(function: Function, kinds: Sequence[ValueType], options: Options) -> Program:
    """It takes a value of each of these types, and the number of the run."""
    graph = Graph.scratch()
    inputs = [
        graph.add_input(kind)
        if (known := getattr(kind, "constant", None)) is None
        else graph.literal(known)
        for kind in kinds
    ]
    task = Task(tuple(function(graph, inputs)))
    executable, places = prepare(task, options), {x: place for place, x in enumerate(inputs)}
    return lambda values, run: executable([values[places[x]] for x in task.inputs], run)


class Programs:
    """Runs subgraphs, and keeps the latest programs."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._latest: dict[object, Program] = {}

    def run(self, subgraph: Subgraph, columns: Sequence[Column], count: int) -> Iterator[list[Any]]:
        """The outputs for each of so many batches."""
        key = subgraph, (kinds := types_of(columns))
        program = self._latest.pop(key, None) or program_of(subgraph.inline, kinds, self._options)
        self._latest[key] = program
        if len(self._latest) > _MOST_PROGRAMS:
            del self._latest[next(iter(self._latest))]
        return (program([column[i] for column in columns], 0) for i in range(count))
