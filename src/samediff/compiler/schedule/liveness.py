"""Liveness: a program's outermost steps as jobs, and when those read and write each temporary."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.steps import Compute, Place, Step, all_steps
from samediff.compiler.schedule.memory_plan import estimate_bytes
from samediff.core.frozen import frozen
from samediff.core.lazy import lazy


@frozen(eq=False)
class Job:
    """The kernels that make one value, or any other step with all that is inside it."""

    steps: Sequence[Step]
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]

    @lazy
    def computes(self) -> list[Compute]:
        """If it has any, it does nothing but fill its `writes`: it can wait, or be done again."""
        return [step for step in self.steps if isinstance(step, Compute)]

    def on(self, others: Mapping[Buffer, Buffer]) -> Job:
        """The same kernels, with some buffers in the place of others."""
        if not self.computes:
            return self
        steps = [compute.on(others) for compute in self.computes]
        return Job(steps, *([others.get(b, b) for b in some] for some in (self.reads, self.writes)))


def jobs_in(steps: Iterable[Step], external: Container[Place]) -> list[Job]:
    """Whichever job is the first to touch a temporary writes it."""
    runs: list[list[Step]] = []
    for step in steps:
        if isinstance(step, Compute) and step.continues:
            runs[-1].append(step)
        else:
            runs.append([step])
    jobs, written = [], set[Buffer]()
    for run in runs:
        owners = dict.fromkeys(b.owner for step in all_steps(run) for b in step.buffers)
        touched = [b for b in owners if b not in external]
        reads = [b for b in touched if b in written]
        jobs.append(Job(run, reads, [b for b in touched if b not in written]))
        written.update(touched)
    return jobs


class Timeline:
    """Jobs in one order, and the times at which they touch each temporary."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.written = {b: time for time, job in enumerate(jobs) for b in job.writes}
        self.read: dict[Buffer, list[int]] = defaultdict(list)
        for time, job in enumerate(jobs):
            for buffer in job.reads:
                self.read[buffer].append(time)
        self.bytes = {buffer: estimate_bytes(buffer) for buffer in self.written}

    def writer(self, buffer: Buffer) -> Job:
        return self.jobs[self.written[buffer]]

    def last_use(self, buffer: Buffer) -> int:
        return max(self.read[buffer], default=self.written[buffer])

    def totals(self, spans: Iterable[tuple[int, int, int]]) -> list[int]:
        """For each time, the sum of the amounts whose (first, last, amount) covers it."""
        changes = [0] * (len(self.jobs) + 1)
        for first, last, amount in spans:
            changes[first] += amount
            changes[last + 1] -= amount
        return list(itertools.accumulate(changes))

    def peak(self, without: Container[Buffer] = ()) -> int:
        """The most bytes that are in use at one time."""
        counted = (buffer for buffer in self.written if buffer not in without)
        return max(self.totals((self.written[b], self.last_use(b), self.bytes[b]) for b in counted))
