"""Puts off the jobs whose results are much larger than what they are made from.

The gradient of a deep convolution's weights is one. It is then made when the activations have gone.
"""

from __future__ import annotations

from samediff.compiler.schedule.liveness import Timeline

_LEAST_BYTES = 2**18
# The jobs that prepare a job's operands go with it, up to this far back.
_MOST_DEPTH = 5


def postponed(timeline: Timeline) -> Timeline:
    """An order in which such jobs come just before their first readers, if its peak is lower."""
    due = list(range(len(timeline.jobs)))

    def waiting(time: int, until: int, depth: int) -> tuple[int, list[int]]:
        """The bytes that must last longer if a job waits, and the jobs that should wait with it."""
        held, times = 0, [time]
        for buffer in timeline.jobs[time].reads:
            if any(due[reader] >= until for reader in timeline.read[buffer]):
                continue
            choices = [(timeline.bytes[buffer], list[int]())]
            writer = timeline.writer(buffer)
            readers = {reader for b in writer.writes for reader in timeline.read[b]}
            if depth and writer.computes and readers == {time}:
                choices.append(waiting(timeline.written[buffer], until, depth - 1))
            more, earlier = min(choices)
            held, times = held + more, times + earlier
        return held, times

    for time, job in reversed(list(enumerate(timeline.jobs))):
        results = [buffer for buffer in job.writes if timeline.read[buffer]]
        size = sum(timeline.bytes[buffer] for buffer in results)
        if job.computes and size >= _LEAST_BYTES and due[time] == time:
            until = min(due[reader] for buffer in results for reader in timeline.read[buffer])
            held, times = waiting(time, until, _MOST_DEPTH)
            for moved in times if 2 * held < size else ():
                due[moved] = until
    order = sorted(range(len(due)), key=due.__getitem__)  # a stable sort: writers stay first
    return min(timeline, Timeline([timeline.jobs[time] for time in order]), key=Timeline.peak)
