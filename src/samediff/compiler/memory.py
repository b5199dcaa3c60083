"""The memory plan: buffers whose lifetimes do not overlap share a slot.

A slot grows to the largest size that a run has asked of it, so one plan serves all sizes, those
that depend on data too.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence

from samediff.compiler.buffers import Buffer, estimate_count
from samediff.compiler.steps import Repeat, Step


def plan_slots(steps: Sequence[Step], external: Container[Buffer]) -> dict[Buffer, int]:
    """A slot number for each buffer that is not `external`."""
    events: dict[int, tuple[list[Buffer], list[Buffer]]] = defaultdict(lambda: ([], []))
    for buffer, (first, last) in _lifetimes(steps).items():
        if buffer not in external:
            events[first][0].append(buffer)
            events[last][1].append(buffer)
    slots: dict[Buffer, int] = {}
    capacities: list[int] = []
    free: list[int] = []
    for _, (starting, ending) in sorted(events.items()):
        for buffer in starting:
            size = estimate_count(buffer.shape) * buffer.dtype.itemsize
            # Of the slots that suit, the one freed last is the likeliest to be in a cache.
            recent = free[: -64 - 1 : -1]
            slot = min(recent, key=lambda slot: _misfit(capacities[slot], size), default=None)
            if slot is None or capacities[slot] > 64 * max(size, 4096):
                slot = len(capacities)
                capacities.append(0)
            else:
                free.remove(slot)
            slots[buffer], capacities[slot] = slot, max(capacities[slot], size)
        free += [slots[buffer] for buffer in ending]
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
