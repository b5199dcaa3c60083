"""Runs a decoder's graph a few tokens at a time, and keeps what it has seen."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from samediff.backends.allocation import aligned_bytes
from samediff.backends.executable import Executable
from samediff.core.dtypes import INT64, Array
from samediff.facade.samediff import SameDiff
from samediff.graph.task import Task
from samediff.language.signature import Signature
from samediff.language.step import DecoderStep, length_limits, step_of, stored_type

# A longer prompt goes in pieces, so that a run's memory stays small beside the cache.
_MOST_AT_ONCE = 256
_SPARE_ROWS = 256


class Cache:
    """The `states` after `ids`, by the graph as it was at `edition`."""

    def __init__(self, states: list[Array], edition: Hashable) -> None:
        self.ids: list[int] = []
        self.states, self.edition = states, edition
        self.capacity = 0
        # The greatest of the graph's length limits that the text had passed when these were made.
        self.passed = 0
        # Whether it still has what it had after fewer ids.
        self.can_rewind = True


class _Program(NamedTuple):
    step: DecoderStep
    run: Executable
    # Picks the executable's inputs from the ids, the count of the past, and the states.
    order: Sequence[int]
    # For each state that is appended to, the index of all its axes before that along which it is.
    leading: Sequence[tuple[slice, ...] | None]


class Decoder:
    """Any number of texts may be under way at once. Each has a cache to itself."""

    def __init__(self, graph: SameDiff, signature: Signature) -> None:
        self._graph, self._signature = graph, signature
        self._idle: list[Cache] = []

    def cache_for(self, ids: Sequence[int]) -> Cache:
        """The latest cache, cut back to what it shares with `ids`, or else an empty one."""
        graph = self._graph
        edition = graph.version, sum(x.weight.version for x in graph.variables if x.weight)
        try:
            cache = self._idle.pop()
        except IndexError:
            return Cache(self._no_states(), edition)
        same = [*map(operator.eq, cache.ids, ids[:-1]), False].index(False)
        if cache.edition != edition or not (cache.can_rewind or same == len(cache.ids)):
            return Cache(self._no_states(), edition)
        # A merged decoder's branch for a past takes one token at a time, so the other is quicker.
        starts_anew = self._signature.cache_switch and cache.can_rewind and same < len(ids) - 1
        del cache.ids[0 if starts_anew else same :]
        return cache

    def keep(self, cache: Cache) -> None:
        """Take back a cache that is no longer in use."""
        self._idle = [cache]

    def logits(self, cache: Cache, ids: Sequence[int]) -> Array:
        """Those of the token after `ids`, which begin with the ids of `cache`."""
        signature = self._signature
        passed = max((limit for limit in self._limits() if limit < len(ids)), default=0)
        if passed != cache.passed:
            cache.states, cache.ids, cache.capacity, cache.passed = self._no_states(), [], 0, passed
        while True:
            past = len(cache.ids)
            program = self._program(past > 0 or not signature.cache_switch)
            count, declared = len(ids) - past, program.step.ids.dims[1]
            if signature.states and (declared == 1 or (signature.cache_switch and past)):
                count = 1
            elif signature.states and not signature.cache_switch:
                count = max(count // -(-count // _MOST_AT_ONCE), passed + 1 - past)
            if len(ids) > cache.capacity:
                self._grow(cache, program, len(ids) + max(len(ids) // 4, _SPARE_ROWS))
            logits = self._advance(cache, program, ids[past : past + count])
            if past + count == len(ids):
                return logits

    def _no_states(self) -> list[Array]:
        return [x.empty(1).astype(stored_type(self._graph, x)) for x in self._signature.states]

    def _limits(self) -> list[int]:
        find = functools.partial(length_limits, self._graph, self._signature)
        return self._graph._runner.programs.program("length limits", find)

    def _program(self, has_past: bool) -> _Program:
        runner = self._graph._runner

        def make() -> _Program:
            step = step_of(self._graph, self._signature, has_past)
            task = Task((step.logits, *step.new_states))
            places = {x: i for i, x in enumerate([step.ids, step.past, *step.states])}
            leading = [
                (slice(None),) * state.axis if is_appended and state.axis is not None else None
                for state, is_appended in zip(self._signature.states, step.appended)
            ]
            return _Program(step, runner.prepare(task), [places[x] for x in task.inputs], leading)

        return runner.programs.program(("generation", has_past), make)

    def _grow(self, cache: Cache, program: _Program, capacity: int) -> None:
        cache.capacity, used = 0, slice(len(cache.ids))
        for i, (old, leading) in enumerate(zip(cache.states, program.leading)):
            if leading is not None:
                shape = (*old.shape[: len(leading)], capacity, *old.shape[len(leading) + 1 :])
                new = (
                    aligned_bytes(int(np.prod(shape)) * old.itemsize).view(old.dtype).reshape(shape)
                )
                new[*leading, used] = old[*leading, used]
                cache.states[i] = new
        cache.capacity = capacity

    def _advance(self, cache: Cache, program: _Program, ids: Sequence[int]) -> Array:
        """The rows are written first and the ids last, so an interrupted step changes nothing."""
        past, states = len(cache.ids), cache.states[:]
        values = [np.array([ids], program.step.ids.dtype), np.array(past, INT64), *states]
        logits, *results = program.run([values[i] for i in program.order], 0)
        rows, can_rewind = slice(past, past + len(ids)), True
        for i, (result, leading) in enumerate(zip(results, program.leading)):
            if leading is None:
                states[i], can_rewind = result, False
            else:
                states[i][*leading, rows] = result
        if states:
            cache.states, cache.ids, cache.can_rewind = states, [*cache.ids, *ids], can_rewind
        return np.asarray(logits[0, -1], np.float32)
