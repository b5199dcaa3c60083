"""Rematerialisation: lets go of values that the backward pass needs, and computes them again there.

It repeats finished kernel specs. So nothing merges the two computations, nothing more is compiled,
and the second gives the same bits as the first.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Set

from samediff.compiler.ir.buffers import Buffer, estimate
from samediff.compiler.ir.steps import Compute, all_steps
from samediff.compiler.schedule.liveness import Job, Timeline

# Unless it is asked for, recomputing starts at this peak, and must save this many times as large a
# share of the memory as it adds to the time.
_LEAST_PEAK = 2**26
_LEAST_RETURN = 5
_SEGMENT_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48)


def cheaply_rematerialised(timeline: Timeline) -> Timeline:
    """Without the values that a quick kernel makes from others which are stored anyway."""
    if (peak := timeline.peak()) < _LEAST_PEAK:
        return timeline
    passes, total = _Passes(timeline), sum(map(_cost, timeline.jobs))

    def pays(buffer: Buffer) -> bool:
        job = timeline.writer(buffer)
        if any(compute.spec.multiply_adds != 0 for compute in job.computes):
            return False  # at guessed sizes, a product may look as if it were nothing
        held = sum(timeline.bytes[b] for b in job.reads if timeline.last_use(b) < passes.turn)
        return (timeline.bytes[buffer] - held) * total > _LEAST_RETURN * _cost(job) * peak

    return min(timeline, passes.without(set(filter(pays, passes.stored))), key=Timeline.peak)


def rematerialised_in_segments(timeline: Timeline) -> Timeline:
    """With only what one segment of the forward pass hands to the next, but for the last one."""
    passes = _Passes(timeline)
    choices = (passes.without(passes.inside(passes.cuts(count))) for count in _SEGMENT_COUNTS)
    # Dynamic dimensions are guessed, so the weights' gradients might hide what counts.
    return min(itertools.chain([timeline], choices), key=lambda each: each.peak(passes.fixed))


class _Passes:
    """A timeline as a forward pass, and a backward pass that starts at `turn`."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = t = timeline
        # What control flow, Python or the update touches stays where it is.
        self.fixed = {b for job in t.jobs if not job.computes for b in (*job.reads, *job.writes)}
        # The turn is where most memory waits longest to be read.
        waits = t.totals(
            (start + 1, end, t.bytes[b] * (end - start))
            for b in t.written
            if b not in self.fixed
            for start, end in itertools.pairwise([t.written[b], *t.read[b]])
        )
        self.turn = waits.index(max(waits))
        self._forward = [b for b, time in t.written.items() if time < self.turn]
        self.stored = [
            b for b in self._forward if b not in self.fixed and t.last_use(b) >= self.turn
        ]
        self._spans = {
            b: (t.written[b], max([t.written[b], *(r for r in t.read[b] if r < self.turn)]))
            for b in self._forward
        }

    def cuts(self, count: int) -> list[int]:
        """The times at which segments start, so that each stores about as much as the others."""
        t = self._timeline
        stored = t.totals((t.written[b] + 1, self.turn, t.bytes[b]) for b in self.stored)
        handed = t.totals((first + 1, last, t.bytes[b]) for b, (first, last) in self._spans.items())
        share = stored[self.turn] / count

        def near(shares: float) -> int:
            return bisect.bisect(stored, shares * share, hi=self.turn)

        windows = (range(near(i - 0.5), near(i + 0.5) + 1) for i in range(1, count))
        return [min(window, key=handed.__getitem__) for window in windows]

    def inside(self, cuts: list[int]) -> set[Buffer]:
        """The values that the forward pass uses within one segment, which is not the last."""
        return {
            buffer
            for buffer, (first, last) in self._spans.items()
            if bisect.bisect(cuts, first) == bisect.bisect(cuts, last) < len(cuts)
            and buffer not in self.fixed
        }

    def without(self, dropped: Set[Buffer]) -> Timeline:
        """A timeline whose backward pass makes these anew, each just before it first reads it."""
        t, fresh = self._timeline, dict[Buffer, Buffer]()

        def remake(wanted: Iterable[Buffer]) -> Iterator[Job]:
            times, pending = set(), list(wanted)
            while pending:
                if (buffer := pending.pop()) in dropped and buffer not in fresh:
                    fresh.update((b, dataclasses.replace(b)) for b in t.writer(buffer).writes)
                    times.add(t.written[buffer])
                    pending += t.writer(buffer).reads
            return (t.jobs[time] for time in sorted(times))

        jobs = list(t.jobs[: self.turn])
        for job in t.jobs[self.turn :]:
            jobs += [each.on(fresh) for each in (*remake(job.reads), job)]
        return Timeline(jobs)


def _cost(job: Job) -> int:
    """Moving a byte takes about as long as one operation on an element."""
    steps = (step for step in all_steps(job.steps) if isinstance(step, Compute))
    costs = (step.spec.work + sum(buffer.bytes for buffer in step.buffers) for step in steps)
    return sum(max(estimate(cost), 0) for cost in costs)
