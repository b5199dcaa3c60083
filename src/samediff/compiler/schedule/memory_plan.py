"""The memory plan: buffers whose lifetimes do not overlap share memory.

Large buffers whose sizes are fixed multiples of each other, whatever the feeds, lie at offsets in
an arena. Every other buffer, and each arena, has a slot, which grows to the largest size that a
run has asked of it. So one plan serves all sizes, those that depend on data too.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from samediff.compiler.ir.buffers import BYTE, Buffer, estimate_count
from samediff.compiler.ir.steps import Move, Repeat, Step, all_steps
from samediff.core.sizes import Shape, Size, Symbol, maximum, product, symbols_in, terms_of

_ALIGNMENT = 64
_LEAST_ARENA_BYTES = 2**16
# Placing them takes quadratic time.
_MOST_IN_ARENA = 2000
# Centring is for the few buffers that take turns in a cache, and is worth only a little memory.
_MOST_ROOMS, _MOST_CACHED_BYTES, _MOST_GROWTH = 8, 2**25, 4 / 3

Lifetimes = Mapping[Buffer, Sequence[int]]


class MemoryPlan(NamedTuple):
    slots: dict[Buffer, int]
    # For each arena, its members and their offsets in bytes.
    arenas: dict[Buffer, dict[Buffer, Size]]


def plan_memory(
    steps: Sequence[Step], external: Container[Buffer], given: Collection[Symbol]
) -> MemoryPlan:
    """Room for each buffer that is not `external`. The `given` symbols are known on entry."""
    lifetimes = {b: span for b, span in _lifetimes(steps).items() if b not in external}
    swapped = {b for step in all_steps(steps) if isinstance(step, Move) for b in step.buffers}
    families: dict[Hashable, list[Buffer]] = defaultdict(list)
    for buffer in lifetimes:
        factor, unit = _factored(buffer)
        is_large = factor * estimate_count(unit) >= _LEAST_ARENA_BYTES
        pads_little = factor % _ALIGNMENT == 0 or factor > 16 * _ALIGNMENT
        if is_large and pads_little and buffer not in swapped and symbols_in(*unit) <= set(given):
            families[frozenset(Counter(unit).items())].append(buffer)
    arenas = dict(_arena(members[:_MOST_IN_ARENA], lifetimes) for members in families.values())
    for member in itertools.chain(*arenas.values()):
        del lifetimes[member]
    return MemoryPlan(_slots(dict.fromkeys(arenas, (-1, 2**62)) | lifetimes, swapped), arenas)


def estimate_bytes(buffer: Buffer) -> int:
    return estimate_count(buffer.shape) * buffer.dtype.itemsize


def _factored(buffer: Buffer) -> tuple[int, Shape]:
    """Room for it as a number of bytes, and the dynamic dimensions that multiply it."""
    parts = list(map(_as_multiple, buffer.shape))
    factor = math.prod(factor for factor, _ in parts) * buffer.dtype.itemsize
    return factor, tuple(size for _, unit in parts for size in unit)


def _as_multiple(size: Size) -> tuple[int, Shape]:
    """A factor and a unit. 64 * batch + 1 counts as 65 * batch, so as to join that family."""
    if isinstance(size, int):
        return size, ()
    terms = dict(terms_of(size))
    extra = terms.pop((), 0)
    (atoms, factor), *others = terms.items()
    if others or not 0 <= 4 * extra <= factor:
        return 1, (size,)
    return factor + extra, tuple(atom.size for atom in atoms)


def _arena(members: Sequence[Buffer], lifetimes: Lifetimes) -> tuple[Buffer, dict[Buffer, Size]]:
    largest_first = sorted(members, key=lambda member: -_factored(member)[0])
    sizes = {b: -(-_factored(b)[0] // _ALIGNMENT) * _ALIGNMENT for b in largest_first}

    def end(starts: Mapping[Buffer, int]) -> int:
        return max(starts[b] + sizes[b] for b in members)

    starts, centred = _packed(sizes, lifetimes), _centred(sizes, lifetimes)
    if centred and end(centred) <= min(end(starts) * _MOST_GROWTH, _MOST_CACHED_BYTES):
        starts = centred
    total, unit = end(starts), _factored(members[0])[1]
    if any(_factored(b)[0] * product(unit) != b.bytes for b in members):
        unit = tuple(maximum(size, 1) for size in unit)  # what was rounded up needs room at 0 too
    return Buffer.row_major(BYTE, (total, *unit)), {b: starts[b] * product(unit) for b in members}


def _packed(sizes: Mapping[Buffer, int], lifetimes: Lifetimes) -> dict[Buffer, int]:
    """Each in turn goes into the lowest gap that is free for all its life."""
    starts: dict[Buffer, int] = {}
    for member, size in sizes.items():
        start = 0
        for other in sorted(_living_with(member, starts, lifetimes), key=starts.__getitem__):
            if start + size <= starts[other]:
                break
            start = max(start, starts[other] + sizes[other])
        starts[member] = start
    return starts


def _centred(sizes: Mapping[Buffer, int], lifetimes: Lifetimes) -> dict[Buffer, int] | None:
    """Each in turn goes in the middle of a larger one's room, if a few such rooms hold them all.

    Threads share out a buffer in order, so each then writes where it wrote before, and need not
    take those lines from another core's cache.
    """
    starts, rooms, end = dict[Buffer, int](), list[list[Buffer]](), 0
    for member, size in sizes.items():
        if room := next((x for x in rooms if not _living_with(member, x, lifetimes)), None):
            starts[member] = (
                starts[room[0]] + (sizes[room[0]] - size) // _ALIGNMENT // 2 * _ALIGNMENT
            )
            room.append(member)
        elif len(rooms) < _MOST_ROOMS:
            starts[member], end = end, end + size
            rooms.append([member])
        else:
            return None
    return starts


def _living_with(buffer: Buffer, others: Iterable[Buffer], lifetimes: Lifetimes) -> list[Buffer]:
    first, last = lifetimes[buffer]
    return [b for b in others if lifetimes[b][0] <= last and first <= lifetimes[b][1]]


def _slots(lifetimes: Lifetimes, swapped: Container[Buffer]) -> dict[Buffer, int]:
    """Memory wanders among the slots of `swapped` buffers, until each is as large as the largest.

    So those share slots only with others of their own size.
    """

    def kind(buffer: Buffer) -> int | None:
        return estimate_bytes(buffer) if buffer in swapped else None

    events: dict[int, tuple[list[Buffer], list[Buffer]]] = defaultdict(lambda: ([], []))
    for buffer, (first, last) in lifetimes.items():
        events[first][0].append(buffer)
        events[last][1].append(buffer)
    slots: dict[Buffer, int] = {}
    capacities: list[int] = []
    unused: dict[int | None, list[int]] = defaultdict(list)
    for _, (starting, ending) in sorted(events.items()):
        for buffer in starting:
            size, free = estimate_bytes(buffer), unused[kind(buffer)]
            # Of the slots that suit, the one freed last is the likeliest to be in a cache.
            recent = free[: -64 - 1 : -1]
            slot = min(recent, key=lambda slot: _misfit(capacities[slot], size), default=None)
            if slot is None or capacities[slot] > 64 * max(size, 4096):
                slot = len(capacities)
                capacities.append(0)
            else:
                free.remove(slot)
            slots[buffer], capacities[slot] = slot, max(capacities[slot], size)
        for buffer in ending:
            unused[kind(buffer)].append(slots[buffer])
    return slots


def _misfit(capacity: int, size: int) -> tuple[bool, int]:
    """A slot that is large enough beats one that must grow; then the nearer in size wins."""
    return capacity < size, abs(capacity.bit_length() - size.bit_length()) // 2


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, list[int]]:
    spans: dict[Buffer, list[int]] = {}
    clock = itertools.count()

    def visit(block: Sequence[Step]) -> None:
        for step in block:
            now = next(clock)
            for buffer in step.buffers:
                spans.setdefault(buffer.owner, [now, now])[1] = now
            for inner in step.blocks:
                visit(inner)
            if isinstance(step, Repeat):  # what it reads from outside, every step of it needs
                end = next(clock)
                for span in spans.values():
                    if span[0] <= now <= span[1]:
                        span[1] = end

    visit(steps)
    return spans
