"""Writes the driver: it takes a program's steps, so that a run is one native call."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import cast

from samediff.compiler.cpu.driver_frame import FrameLayout, FrameWriter
from samediff.compiler.cpu.kernel import Launch, first_argument
from samediff.compiler.cpu.list_steps import write_list_step
from samediff.compiler.cpu.runtime import calls
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.steps import (
    Check,
    Conditional,
    HostStep,
    ListStep,
    Move,
    Read,
    Repeat,
    Step,
    all_steps,
)
from samediff.compiler.llvm import bounds_checks
from samediff.compiler.llvm.builder import KernelBuilder
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Pointer
from samediff.core.checks import Assumption, shape_text
from samediff.core.dtypes import INT64
from samediff.core.sizes import LONGEST_AXIS, Size, Symbol, bounds, terms_of

_MOST_AXES = 64


class Driver(FrameLayout):
    """The function, and where in the frame it keeps things."""

    def __init__(
        self,
        target: Target,
        steps: Sequence[Step],
        given: Sequence[Symbol],
        arrays: Sequence[Buffer],
        results: Sequence[Buffer],
    ) -> None:
        """The caller brings the `arrays`. Of those, the `results` are only to be written."""
        every = self.steps = list(all_steps(steps))
        self.launches = [step for step in every if isinstance(step, Launch)]
        self.host_steps = [step for step in every if isinstance(step, HostStep)]
        most = max([_MOST_AXES, *(len(launch.kernel.arguments) for launch in self.launches)])
        super().__init__(steps, first_argument(target) + most, given, arrays, results)
        writer = _DriverWriter(self, target, given)
        writer.block(steps)
        # It runs once for each kernel launch, so quick compilation is worth more than quick code.
        self.function = writer.k.finish(optimise=False)
        self.cell_count = self.first_symbol + len(self.symbol_cells)

    def stray_access(self, number: int, frame: Sequence[int]) -> AssertionError:
        """What the checking mode has found. It is the compiler's fault, and never the user's."""
        launch, report = self.launches[number], frame[cells.ARGUMENTS :]
        node, ops, _ = launch.origin
        memory = "a table on its stack"
        if (label := report[bounds_checks.LABEL]) >= 0:
            buffer = cast(Buffer, launch.kernel.arguments[label])
            memory = f"its argument {label}, {buffer.dtype}{shape_text(buffer.shape)}"
        return AssertionError(
            f"the {launch.kernel.kind} kernel of {node!r} ({', '.join(ops)}) "
            f"touches {report[bounds_checks.BYTES]} bytes at byte {report[bounds_checks.OFFSET]} "
            f"of {memory}, which has {report[bounds_checks.ROOM]}."
        )


class _DriverWriter(FrameWriter):
    def __init__(self, driver: Driver, target: Target, given: Sequence[Symbol]) -> None:
        super().__init__(driver, target, given)
        kinds: list[Sequence[Step]] = [driver.launches, driver.host_steps]
        self._numbers = {step: number for kind in kinds for number, step in enumerate(kind)}

    def block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._step(step)
            self._written.update(buffer.owner for buffer in step.buffers)

    def _step(self, step: Step) -> None:
        k, frame = self.k, self.frame
        match step:
            case Launch():
                self._launch(step)
            case Check(margins):
                for margin in margins:
                    self._check(margin)
            case ListStep():
                write_list_step(self, step)
            case HostStep():
                self.call(calls.ask_python, cells.HOST_STEP, self._numbers[step], 0)
                self._load(step.binds)
            case Read(source, offsets):
                for symbol, offset in offsets.items():
                    value = self.pointer(source)[offset].convert(INT64)
                    lowest = -LONGEST_AXIS if symbol.signed else 0
                    self.fail_when((value < lowest) | (value > LONGEST_AXIS))
                    self.assign({symbol: value})
            case Move(pairs, values):
                self.assign({symbol: self.size(size) for symbol, size in values.items()})
                for pair, field in itertools.product(pairs, (0, 1)):
                    a, b = (self.layout.buffer_cells[buffer] + field for buffer in pair)
                    frame[a], frame[b] = frame[b], frame[a]
            case Conditional(condition, then, otherwise, binds, commits):
                holds = self._holds(condition)
                if commits:
                    frame[cells.WORK_DONE] = -(2**62)
                with k.when(holds), self._nested():
                    self.block(then)
                if otherwise:
                    with k.when(~holds), self._nested():
                        self.block(otherwise)
                self._load(binds)
            case Repeat(condition, body, binds):
                with k.repeat() as done, self._nested():
                    self._load(binds)
                    self.block(body)
                    self.call(calls.account, 0)
                    done.when(~self._holds(condition))

    def _check(self, margin: Size) -> None:
        status = cells.UNUSUAL_SIZES if isinstance(margin, Assumption) else cells.FAILED
        self.fail_when(self.size(margin) < 0, status)
        if bounds(margin)[0] < -(2**63):
            # Sizes may be so large that their product wraps around to one that fits.
            terms = (
                self._rough_product([factor, *(atom.size for atom in atoms)])
                for atoms, factor in terms_of(margin).items()
            )
            self.fail_when(functools.reduce(operator.add, terms) < -(2.0**62), status)

    def _launch(self, step: Launch) -> None:
        kernel = step.kernel
        for position, argument in enumerate(kernel.arguments, first_argument(self._target)):
            if isinstance(argument, Buffer):
                self.reserve(argument)
                self.frame[position] = self.address(argument)
            else:
                self.frame[position] = self.size(argument.size)
        counts = self.size(kernel.items), self.size(kernel.work), self._numbers[step]
        arguments = self.k.address_of(kernel.function), *counts
        if self._target.checks:
            self.k.call_shared(_launch_checked, [self.frame, *arguments], INT64)
            self._leave_on_failure()
        else:
            self.call(calls.launch, *arguments)


def _launch_checked(k: KernelBuilder) -> None:
    """As the runtime's `launch`, but Python hears of an access out of bounds."""
    frame, number = Pointer(k.parameters[0], INT64), k.parameters[-1]
    frame[cells.ARGUMENTS + bounds_checks.BYTES] = 0
    k.call(calls.launch(k.target), k.parameters, INT64)
    with k.when(frame[cells.ARGUMENTS + bounds_checks.BYTES].ne(0)):
        k.call(calls.ask_python(k.target), [frame, cells.STRAY_ACCESS, number, 0], INT64)
    k.leave(0)
