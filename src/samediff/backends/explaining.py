"""The compiled plan, as `explain` shows it."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from samediff.compiler.program import Program
    from samediff.compiler.steps import HostStep, Launch

# Each step of a run, with the time at which it ended.
Trace: TypeAlias = "list[tuple[Launch | HostStep, float]]"

# Ops that only rearrange indices, or supply sizes. Listing them would bury the work.
_FREE_OPS = {"reshape", "permute", "broadcast_to", "literal", "sizes", "rowmajor", "result"}


@dataclass(frozen=True)
class PlanStep:
    """`kind` is the generator that wrote a kernel, or "host" for a step that runs in NumPy."""

    kind: str
    node: str
    ops: tuple[str, ...]
    seconds: float


@dataclass(frozen=True, repr=False)
class Plan:
    """What a run does. Printing it gives a table."""

    kernels: tuple[PlanStep, ...]
    host_steps: tuple[PlanStep, ...]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.kernels + self.host_steps)

    def __repr__(self) -> str:
        lines = [f"{'ms':>9}  {'kind':<12} {'node':<40} ops"]
        for step in self.kernels + self.host_steps:
            node = repr(step.node)[1:-1][-40:]
            lines.append(
                f"{step.seconds * 1e3:9.3f}  {step.kind:<12} {node:<40} {' '.join(step.ops)}"
            )
        counts = f"{len(self.kernels)} kernels, {len(self.host_steps)} host steps"
        return "\n".join([*lines, f"{self.seconds * 1e3:9.3f}  in {counts}"])


def plan_from(program: Program, traces: Sequence[tuple[float, Trace]]) -> Plan:
    """Each step's median time over several runs, from when each run began and each step ended."""
    runs = []
    for before, trace in traces:
        runs.append(totals := defaultdict[object, float](float))
        for step, end in trace:
            totals[step] += end - before
            before = end

    def seconds(step: object) -> float:
        return statistics.median(totals[step] for totals in runs)

    def work(ops: Sequence[str]) -> tuple[str, ...]:
        return tuple(op for op in ops if op not in _FREE_OPS) or ("copy",)

    return Plan(
        tuple(
            PlanStep(s.kernel.kind, s.origin, work(s.ops), seconds(s))
            for s in program.driver.launches
        ),
        tuple(
            PlanStep("host", s.origin, (s.op.op_name,), seconds(s))
            for s in program.driver.host_steps
        ),
    )
