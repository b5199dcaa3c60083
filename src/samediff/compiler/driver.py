"""Writes the driver: it takes a program's steps, so that a run is one native call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from samediff.compiler.buffers import THREADS, Buffer
from samediff.compiler.lowering import RUN_NUMBER
from samediff.compiler.machine import frame as cells
from samediff.compiler.machine import runtime
from samediff.compiler.machine.builder import Function, KernelBuilder
from samediff.compiler.machine.indices import size_value
from samediff.compiler.machine.target import Target
from samediff.compiler.machine.values import BYTE, POINTER, Pointer, Value
from samediff.compiler.memory import plan_slots
from samediff.compiler.steps import (
    Check,
    Conditional,
    HostStep,
    Launch,
    Move,
    Read,
    Repeat,
    Step,
    all_steps,
)
from samediff.core.dtypes import FLOAT64, INT64
from samediff.core.sizes import LONGEST_AXIS, Size, Symbol

# More than any machine has, and little enough that no offset within it overflows.
MOST_BYTES = 2**56


class Driver:
    """The function, and where in the frame it keeps things.

    A symbol has a cell for its value, and one of `arrays` a cell for its address. A slot has two:
    its address and its capacity.
    """

    def __init__(
        self,
        target: Target,
        steps: Sequence[Step],
        given: Sequence[Symbol],
        arrays: Sequence[Buffer],
    ) -> None:
        self.launches = [step for step in all_steps(steps) if isinstance(step, Launch)]
        self.host_steps = [step for step in all_steps(steps) if isinstance(step, HostStep)]
        self._numbers = {
            step: number
            for kind in (self.launches, self.host_steps)
            for number, step in enumerate(kind)
        }
        most = max((len(launch.kernel.arguments) for launch in self.launches), default=0)
        self.first_array = cells.ARGUMENTS + most
        self.buffer_cells = dict(zip(arrays, itertools.count(self.first_array)))
        slots, first_slot = plan_slots(steps, self.buffer_cells), self.first_array + len(arrays)
        self.buffer_cells.update((buffer, first_slot + 2 * slot) for buffer, slot in slots.items())
        self.temporaries = set(slots)
        self.first_symbol = first_slot + 2 * (max(slots.values(), default=-1) + 1)
        self.symbol_cells = dict(zip(given, itertools.count(self.first_symbol)))

        self._k = k = KernelBuilder(target, POINTER)
        self._frame = Pointer(k.parameters[0], INT64)
        self._values = {
            THREADS: self._frame[cells.THREAD_COUNT],
            RUN_NUMBER: self._frame[cells.RUN_NUMBER],
        }
        self._sizes: dict[Size, Value] = {}
        self._reserved: set[Buffer] = set()
        self._load(given)
        self._block(steps)
        # It runs once for each kernel launch, so quick compilation is worth more than quick code.
        self.function: Function = k.finish(optimise=False)
        self.cell_count = self.first_symbol + len(self.symbol_cells)
        del self._k, self._frame, self._values, self._sizes

    def _block(self, steps: Sequence[Step]) -> None:
        k, frame = self._k, self._frame
        for step in steps:
            match step:
                case Launch():
                    self._launch(step)
                case Check(margins):
                    for margin in margins:
                        self._fail_when(self._size(margin) < 0)
                case HostStep():
                    self._ask(cells.HOST_STEP, self._numbers[step])
                    self._load(step.binds)
                case Read(source, offsets):
                    for symbol, offset in offsets.items():
                        value = self._pointer(source)[offset].convert(INT64)
                        lowest = -LONGEST_AXIS if symbol.signed else 0
                        self._fail_when((value < lowest) | (value > LONGEST_AXIS))
                        self._assign({symbol: value})
                case Move(pairs, values):
                    self._assign({symbol: self._size(size) for symbol, size in values.items()})
                    for pair, field in itertools.product(pairs, (0, 1)):
                        a, b = (self.buffer_cells[buffer] + field for buffer in pair)
                        frame[a], frame[b] = frame[b], frame[a]
                case Conditional(condition, then, otherwise, binds, commits):
                    holds = self._holds(condition)
                    if commits:
                        frame[cells.WORK_DONE] = -(2**62)
                    for block, is_taken in ((then, holds), (otherwise, ~holds)):
                        with k.when(is_taken), self._nested():
                            self._block(block)
                    self._load(binds)
                case Repeat(condition, body, binds):
                    with k.repeat() as done, self._nested():
                        done.when(~self._holds(condition))
                        self._load(binds)
                        self._block(body)
                        self._call(runtime.account, 0)
                    self._load(binds)
            self._reserved.update(buffer.owner for buffer in step.buffers)

    def _launch(self, step: Launch) -> None:
        k, frame, kernel = self._k, self._frame, step.kernel
        for position, argument in enumerate(kernel.arguments, cells.ARGUMENTS):
            if isinstance(argument, Buffer):
                if argument in self.temporaries and argument not in self._reserved:
                    self._reserve(argument)
                frame[position] = frame[self.buffer_cells[argument]]
            else:
                frame[position] = self._size(argument.size)
        counts = self._size(kernel.items), self._size(kernel.work), self._numbers[step]
        self._call(runtime.launch, k.address_of(kernel.function), *counts)

    def _reserve(self, buffer: Buffer) -> None:
        k, cell = self._k, self.buffer_cells[buffer]
        if isinstance(buffer.bytes, int):
            amount = k.index(min(buffer.bytes, MOST_BYTES))
        else:  # in floats, where a product that is far too large cannot wrap around to a small one
            total = k.constant(buffer.dtype.itemsize, FLOAT64)
            for size in buffer.shape:
                total *= self._size(size).convert(FLOAT64)
            amount = total.min(MOST_BYTES).convert(INT64)
        with k.when(self._frame[cell + 1] <= amount):
            self._ask(cells.GROW, cell, amount)

    def _ask(self, request: int, detail: int, amount: Value | int = 0) -> None:
        self._call(runtime.ask_python, request, detail, amount)

    def _call(self, function: Callable[[Target], Function], *arguments: Value | int) -> None:
        """Call the runtime, and end the run if it says that something is wrong."""
        status = self._k.call(function(self._k.target), [self._frame, *arguments], INT64)
        with self._k.when(status.ne(0)):
            self._k.leave()

    def _fail_when(self, condition: Value) -> None:
        with self._k.when(condition):
            self._frame[cells.STATUS] = cells.FAILED
            self._k.leave()

    def _pointer(self, buffer: Buffer) -> Pointer:
        return Pointer(self._frame.of(POINTER)[self.buffer_cells[buffer.owner]], buffer.dtype)

    def _holds(self, condition: Buffer) -> Value:
        return self._pointer(condition).of(BYTE).load().ne(0)

    def _cell(self, symbol: Symbol) -> int:
        return self.symbol_cells.setdefault(symbol, self.first_symbol + len(self.symbol_cells))

    def _load(self, symbols: Sequence[Symbol]) -> None:
        self._set({symbol: self._frame[self._cell(symbol)] for symbol in symbols})

    def _assign(self, values: Mapping[Symbol, Value]) -> None:
        for symbol, value in values.items():
            self._frame[self._cell(symbol)] = value
        self._set(values)

    def _set(self, values: Mapping[Symbol, Value]) -> None:
        if not self._values.keys().isdisjoint(values):
            self._sizes = {}
        self._values.update(values)

    def _size(self, size: Size) -> Value:
        if size not in self._sizes:
            self._sizes[size] = size_value(self._k, size, self._values, lambda atom: None)
        return self._sizes[size]

    @contextmanager
    def _nested(self) -> Iterator[None]:
        values, sizes = dict(self._values), dict(self._sizes)
        yield
        self._values, self._sizes = values, sizes
