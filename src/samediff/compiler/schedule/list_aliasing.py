"""Lets the list of a tensor's slices point into the tensor, where it would hold a copy.

A copy stays on the heap until the run ends. The tensor lasts only while its slices are read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.steps import (
    HostStep,
    Keep,
    Linked,
    ListStep,
    Move,
    Place,
    Step,
    all_steps,
)
from samediff.core.sizes import Symbol, symbols_in
from samediff.ops.control.lists import Pop, StackList, UnstackList

# What may point into a list's elements: the handle of a list, or a tensor that was popped.
Alias: TypeAlias = Symbol | Buffer


def with_aliased_lists(steps: Sequence[Step], results: Iterable[Place]) -> list[Step]:
    """Only the outermost steps borrow, since nothing overwrites the values that those read."""
    flows: dict[Alias, list[Alias]] = defaultdict(list)
    # Python remembers the cells that it has seen, and may hand them back at any time.
    seen_by_python = set(_handles(results))
    last_read: dict[Alias, int] = {}
    for time, outer in enumerate(steps):
        for step in all_steps([outer]):
            if isinstance(step, HostStep):
                seen_by_python.update(_handles(step.inputs))
            elif isinstance(step, Move):
                for target, size in step.values.items():
                    for source in symbols_in(size):
                        flows[source].append(target)
            elif isinstance(step, ListStep):
                for source in _handles(step.inputs):
                    flows[source] += *_handles(step.outputs), *step.lent
                    if isinstance(step.op, StackList):
                        last_read[source] = time
            if not (isinstance(step, ListStep) and isinstance(step.op, Pop)):
                last_read.update((buffer.owner, time) for buffer in step.buffers)
    placed = [[step] for step in steps]
    for time, step in reversed(list(enumerate(steps))):
        if isinstance(step, ListStep) and isinstance(step.op, UnstackList):
            pointers, (x,) = _reached(_handles(step.outputs), flows), step.buffers
            if seen_by_python.isdisjoint(pointers):
                end = max(time, *(last_read.get(pointer, time) for pointer in pointers))
                placed[time][0] = replace(step, borrows=True)
                placed[end].append(Keep([x]))
                last_read[x.owner] = max(last_read[x.owner], end)
    return [step for some in placed for step in some]


def _handles(places: Iterable[Place]) -> list[Symbol]:
    return [place.handle for place in places if isinstance(place, Linked)]


def _reached(starts: Iterable[Alias], flows: Mapping[Alias, Sequence[Alias]]) -> set[Alias]:
    found, pending = set[Alias](), list(starts)
    while pending:
        if (pointer := pending.pop()) not in found:
            found.add(pointer)
            pending += flows.get(pointer, ())
    return found
