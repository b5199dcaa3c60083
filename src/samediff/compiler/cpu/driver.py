"""Writes the driver: it takes a program's steps, so that a run is one native call."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

from samediff.compiler.cpu.kernel import first_argument
from samediff.compiler.cpu.list_steps import write_list_step
from samediff.compiler.cpu.runtime import calls
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.cpu.target import Target
from samediff.compiler.ir.buffers import THREADS, Buffer
from samediff.compiler.ir.steps import (
    Check,
    Conditional,
    HostStep,
    Launch,
    ListStep,
    Move,
    Read,
    Repeat,
    Step,
    all_steps,
)
from samediff.compiler.llvm import bounds_checks
from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.sizes import size_value
from samediff.compiler.llvm.values import BYTE, POINTER, Pointer, Value
from samediff.compiler.passes.lowering import RUN_NUMBER
from samediff.compiler.schedule.memory_plan import plan_memory
from samediff.core.checks import Assumption, shape_text
from samediff.core.dtypes import FLOAT64, INT64
from samediff.core.sizes import (
    LONGEST_AXIS,
    Atom,
    Size,
    Symbol,
    bounds,
    calls_within,
    terms_of,
)

# More than any machine has, and little enough that no offset within it overflows.
_MOST_BYTES = 2**56
_MOST_AXES = 64


class Driver:
    """The function, and where in the frame it keeps things.

    A symbol has a cell for its value, and a buffer a cell for its address. A slot has two: its
    address and its capacity.
    """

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
        lent = [buffer for step in every if isinstance(step, ListStep) for buffer in step.lent]
        most = max([_MOST_AXES, *(len(launch.kernel.arguments) for launch in self.launches)])
        self.first_array = first_argument(target) + most
        slots, self.arenas = plan_memory(steps, {*arrays, *lent}, given)
        placed = itertools.chain(arrays, lent, *self.arenas.values())
        self.buffer_cells = dict(zip(placed, itertools.count(self.first_array)))
        first_slot = self.first_array + len(self.buffer_cells)
        self.buffer_cells.update((buffer, first_slot + 2 * slot) for buffer, slot in slots.items())
        self.temporaries = set(slots)
        self.unwritten = {*results, *slots}.union(*self.arenas.values()) - set(self.arenas)
        self.first_symbol = first_slot + 2 * (max(slots.values(), default=-1) + 1)
        self.symbol_cells = dict(zip(given, itertools.count(self.first_symbol)))

        writer = DriverWriter(self, target, given)
        writer.block(steps)
        # It runs once for each kernel launch, so quick compilation is worth more than quick code.
        self.function = writer.k.finish(optimise=False)
        self.cell_count = self.first_symbol + len(self.symbol_cells)

    def cell_of(self, symbol: Symbol) -> int:
        return self.symbol_cells.setdefault(symbol, self.first_symbol + len(self.symbol_cells))

    def stray_access(self, number: int, frame: Sequence[int]) -> AssertionError:
        """What the checking mode has found. It is the compiler's fault, and never the user's."""
        launch, report = self.launches[number], frame[cells.ARGUMENTS :]
        memory = "a table on its stack"
        if (label := report[bounds_checks.LABEL]) >= 0:
            buffer = cast(Buffer, launch.kernel.arguments[label])
            memory = f"its argument {label}, {buffer.dtype}{shape_text(buffer.shape)}"
        return AssertionError(
            f"the {launch.kernel.kind} kernel of {launch.origin!r} ({', '.join(launch.ops)}) "
            f"touches {report[bounds_checks.BYTES]} bytes at byte {report[bounds_checks.OFFSET]} "
            f"of {memory}, which has {report[bounds_checks.ROOM]}."
        )


class DriverWriter:
    def __init__(self, driver: Driver, target: Target, given: Sequence[Symbol]) -> None:
        self.driver, self.k = driver, KernelBuilder(target.unchecked, POINTER)
        self._target = target
        self.frame = frame = Pointer(self.k.parameters[0], INT64)
        kinds: list[Sequence[Step]] = [driver.launches, driver.host_steps]
        self._numbers = {step: number for kind in kinds for number, step in enumerate(kind)}
        self._values = {THREADS: frame[cells.THREAD_COUNT], RUN_NUMBER: frame[cells.RUN_NUMBER]}
        self._sizes: dict[Size, Value] = {}
        self._written: set[Buffer] = set()
        self._load(given)
        for arena, offsets in driver.arenas.items():
            self.reserve(arena)
            for member, offset in offsets.items():
                frame[driver.buffer_cells[member]] = self.address(arena) + self.size(offset)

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
                    a, b = (self.driver.buffer_cells[buffer] + field for buffer in pair)
                    frame[a], frame[b] = frame[b], frame[a]
            case Conditional(condition, then, otherwise, binds, commits):
                holds = self._holds(condition)
                if commits:
                    frame[cells.WORK_DONE] = -(2**62)
                for block, is_taken in ((then, holds), (otherwise, ~holds)):
                    with k.when(is_taken), self._nested():
                        self.block(block)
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

    def _rough_product(self, sizes: Sequence[Size]) -> Value:
        """In floats, where a product that is far too large cannot wrap around to a small one."""
        return functools.reduce(operator.mul, (self.size(size).convert(FLOAT64) for size in sizes))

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

    def reserve(self, buffer: Buffer) -> None:
        """If this step is the first to touch a temporary, see that its slot is large enough."""
        if buffer in self._written:
            return
        if buffer in self.driver.temporaries:
            self._grow(buffer)
        # A checked kernel can reach what dead buffers have left behind only through a new one.
        if self._target.checks and buffer in self.driver.unwritten:
            bounds_checks.poison(self.pointer(buffer), self.size(buffer.bytes))

    def _grow(self, buffer: Buffer) -> None:
        k, cell = self.k, self.driver.buffer_cells[buffer]
        if isinstance(buffer.bytes, int):
            amount = k.index(min(buffer.bytes, _MOST_BYTES))
        else:
            total = self._rough_product([buffer.dtype.itemsize, *buffer.shape])
            amount = total.min(_MOST_BYTES).convert(INT64)
        with k.when(self.frame[cell + 1] <= amount):
            self.call(calls.ask_python, cells.GROW, cell, amount)

    def call(self, function: Callable[[Target], Function], *arguments: Value | int) -> Value:
        """Call the runtime, and end the run if that finds something wrong."""
        result = self.k.call(function(self.k.target), [self.frame, *arguments], INT64)
        self._leave_on_failure()
        return result

    def _leave_on_failure(self) -> None:
        with self.k.when(self.frame[cells.STATUS].ne(0)):
            self.k.leave()

    def fail_when(self, condition: Value, status: int = cells.FAILED) -> None:
        with self.k.when(condition):
            self.frame[cells.STATUS] = status
            self.k.leave()

    def address(self, buffer: Buffer) -> Value:
        return self.frame[self.driver.buffer_cells[buffer.owner]]

    def pointer(self, buffer: Buffer) -> Pointer:
        return Pointer(self.address(buffer).cast("inttoptr", POINTER), buffer.dtype)

    def size(self, size: Size) -> Value:
        if size not in self._sizes:
            calls = calls_within(size, lambda call: call.size in self._sizes)
            for part in (*(call.size for call in calls), size):
                self._sizes[part] = size_value(self.k, part, {}, self._at_hand)
        return self._sizes[size]

    def _at_hand(self, atom: Atom) -> Value | None:
        return self._values[atom] if isinstance(atom, Symbol) else self._sizes.get(atom.size)

    def assign(self, values: Mapping[Symbol, Value]) -> None:
        for symbol, value in values.items():
            self.frame[self.driver.cell_of(symbol)] = value
        self._set(values)

    def _load(self, symbols: Sequence[Symbol]) -> None:
        self._set({symbol: self.frame[self.driver.cell_of(symbol)] for symbol in symbols})

    def _set(self, values: Mapping[Symbol, Value]) -> None:
        if not self._values.keys().isdisjoint(values):
            self._sizes = {}
        self._values.update(values)

    def _holds(self, condition: Buffer) -> Value:
        return self.pointer(condition).of(BYTE).load().ne(0)

    @contextmanager
    def _nested(self) -> Iterator[None]:
        values, sizes = dict(self._values), dict(self._sizes)
        yield
        self._values, self._sizes = values, sizes


def _launch_checked(k: KernelBuilder) -> None:
    """As the runtime's `launch`, but Python hears of an access out of bounds."""
    frame, number = Pointer(k.parameters[0], INT64), k.parameters[-1]
    frame[cells.ARGUMENTS + bounds_checks.BYTES] = 0
    k.call(calls.launch(k.target), k.parameters, INT64)
    with k.when(frame[cells.ARGUMENTS + bounds_checks.BYTES].ne(0)):
        k.call(calls.ask_python(k.target), [frame, cells.STRAY_ACCESS, number, 0], INT64)
    k.leave(0)
