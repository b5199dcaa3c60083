"""The compiled plan, as `explain` shows it."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from samediff.core.sizes import Size, Substitution
from samediff.core.text import printable
from samediff.formats.files import replacing

if TYPE_CHECKING:
    from samediff.backends.limits import Limits
    from samediff.compiler.cpu.kernel import Launch
    from samediff.compiler.ir.steps import HostStep
    from samediff.compiler.llvm.target import Target
    from samediff.compiler.program import Program

# Each step of a run, with the time at which it ended.
Trace: TypeAlias = "list[tuple[Launch | HostStep, float]]"

# Ops that only rearrange indices, or supply sizes. Listing them would bury the work.
_FREE_OPS = {"reshape", "permute", "broadcast_to", "literal", "sizes", "rowmajor", "result"}


@dataclass(frozen=True)
class PlanStep:
    """`kind` is the family of a kernel, or "host" for a step that runs in NumPy.

    `multiply_adds` are those of matrix products. `bytes` is the whole size of the tensors that it
    reads and writes. All figures are for one run; counts are None where they depend on the data.
    `nodes` are all those whose work a kernel does, of which `node` is the chief.
    """

    kind: str
    node: str
    ops: tuple[str, ...]
    seconds: float
    multiply_adds: int | None = None
    bytes: int | None = None
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Plan:
    """What a run does. Printing it gives a table, with each kernel's share of `limits`.

    A share of memory's limit passes 100% if tensors stay in the cache, or are read only in part.
    """

    kernels: tuple[PlanStep, ...]
    host_steps: tuple[PlanStep, ...]
    _target: Target
    _threads: int

    @property
    def steps(self) -> tuple[PlanStep, ...]:
        return self.kernels + self.host_steps

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def limits(self) -> Limits:
        """What the run's threads can do in a second. It is measured when first asked for."""
        from samediff.backends.limits import measured_limits  # it brings LLVM with it

        return measured_limits(self._target, self._threads)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the steps, end to end, as a Chrome trace, which Perfetto also opens."""
        events, start = [], 0.0
        for step in self.steps:
            details = {"ops": step.ops, "multiply_adds": step.multiply_adds, "bytes": step.bytes}
            event = {"name": step.node, "cat": step.kind, "args": details}
            events.append(event | {"ph": "X", "pid": 0, "ts": start, "dur": step.seconds * 1e6})
            start += step.seconds * 1e6
        with replacing(os.path.expanduser(path)) as file:
            file.write(json.dumps({"traceEvents": events}).encode())

    def __repr__(self) -> str:
        from samediff.backends.limits import measured_integer_limit

        limits, on_codes = self.limits, {x for x in self.steps if x.kind.startswith("integer")}
        integer = measured_integer_limit(self._target, self._threads) if on_codes else 0
        lines = [f"{'ms':>9} {'mul-add':>7} {'memory':>7}  {'kind':<16} {'node':<40} ops"]
        for step in self.steps:
            most = integer if step in on_codes else limits.multiply_adds
            arithmetic = _share(step.multiply_adds, most * step.seconds)
            memory = _share(step.bytes, limits.bytes * step.seconds)
            node = printable(step.node)[-40:]
            lines.append(
                f"{step.seconds * 1e3:9.3f} {arithmetic:>7} {memory:>7}  {step.kind:<16} "
                f"{node:<40} {' '.join(step.ops)}"
            )
        counts = f"{len(self.kernels)} kernels, {len(self.host_steps)} host steps"
        rates = f"{limits.multiply_adds / 1e9:.0f} G multiply-adds/s, {limits.bytes / 1e9:.1f} GB/s"
        rates += f", {integer / 1e9:.0f} G on 8-bit codes" if on_codes else ""
        return "\n".join([*lines, f"{self.seconds * 1e3:9.3f}  in {counts}; 100% is {rates}"])


def _share(count: int | None, possible: float) -> str:
    return f"{count / possible:.0%}" if count and possible else ""


def plan_from(
    program: Program, traces: Sequence[tuple[float, Trace]], sizes: Substitution, threads: int
) -> Plan:
    """Each step's median time over several runs, from when each run began and each step ended."""
    turns = Counter(step for step, _ in traces[-1][1])
    runs = []
    for before, trace in traces:
        runs.append(totals := defaultdict[object, float](float))
        for step, end in trace:
            totals[step] += end - before
            before = end

    def seconds(step: object) -> float:
        return float(np.median([totals[step] for totals in runs]))

    def work(ops: Sequence[str]) -> tuple[str, ...]:
        return tuple(op for op in ops if op not in _FREE_OPS) or ("copy",)

    def count(step: Launch, each: Size) -> int | None:
        total = sizes(each) * turns[step]
        return total if isinstance(total, int) else None

    def is_taken(step: Launch) -> bool:
        """Of a kernel's variants, those that these sizes do not choose have no items."""
        return sizes(step.kernel.items) != 0

    def kernel(step: Launch) -> PlanStep:
        counts = count(step, step.kernel.multiply_adds), count(step, step.kernel.bytes)
        node, ops, sources = step.origin
        working = (name for name, op in zip(sources, ops) if op not in _FREE_OPS)
        nodes = tuple(dict.fromkeys(working)) or (node,)
        return PlanStep(step.kernel.kind, node, work(ops), seconds(step), *counts, nodes)

    def host_step(step: HostStep) -> PlanStep:
        return PlanStep(
            "host", step.origin, (step.op.op_name,), seconds(step), nodes=(step.origin,)
        )

    return Plan(
        tuple(kernel(step) for step in program.driver.launches if is_taken(step)),
        tuple(map(host_step, program.driver.host_steps)),
        program.target,
        threads,
    )
