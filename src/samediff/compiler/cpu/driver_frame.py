"""The driver's cells in the frame: which holds what, and the code that reads and writes them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from samediff.compiler.cpu.runtime import calls
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.ir.buffers import BYTE, RUN_NUMBER, THREADS, Buffer
from samediff.compiler.ir.steps import ListStep, Step, all_steps
from samediff.compiler.llvm import bounds_checks
from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.sizes import size_value
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.compiler.schedule.memory_plan import plan_memory
from samediff.core.dtypes import FLOAT64, INT64
from samediff.core.sizes import Atom, Size, Symbol, calls_within

# More than any machine has, and little enough that no offset within it overflows.
_MOST_BYTES = 2**56


class FrameLayout:
    """A symbol has a cell for its value, and a buffer a cell for its address.

    A slot has two: its address and its capacity.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        first_array: int,
        given: Sequence[Symbol],
        arrays: Sequence[Buffer],
        results: Sequence[Buffer],
    ) -> None:
        lent = [
            buffer
            for step in all_steps(steps)
            if isinstance(step, ListStep)
            for buffer in step.lent
        ]
        self.first_array = first_array
        slots, self.arenas = plan_memory(steps, {*arrays, *lent}, given)
        placed = itertools.chain(arrays, lent, *self.arenas.values())
        self.buffer_cells = dict(zip(placed, itertools.count(self.first_array)))
        first_slot = self.first_array + len(self.buffer_cells)
        self.buffer_cells.update((buffer, first_slot + 2 * slot) for buffer, slot in slots.items())
        self.temporaries = set(slots)
        self.unwritten = {*results, *slots}.union(*self.arenas.values()) - set(self.arenas)
        self.first_symbol = first_slot + 2 * (max(slots.values(), default=-1) + 1)
        self.symbol_cells = dict(zip(given, itertools.count(self.first_symbol)))

    def cell_of(self, symbol: Symbol) -> int:
        return self.symbol_cells.setdefault(symbol, self.first_symbol + len(self.symbol_cells))


class FrameWriter:
    """Writes the code that keeps sizes and addresses in the frame, and finds them there."""

    def __init__(self, layout: FrameLayout, target: Target, given: Sequence[Symbol]) -> None:
        self.layout, self.k = layout, KernelBuilder(target.unchecked, POINTER)
        self._target = target
        self.frame = frame = Pointer(self.k.parameters[0], INT64)
        self._values = {THREADS: frame[cells.THREAD_COUNT], RUN_NUMBER: frame[cells.RUN_NUMBER]}
        self._sizes: dict[Size, Value] = {}
        self._written: set[Buffer] = set()
        self._load(given)
        for arena, offsets in layout.arenas.items():
            self.reserve(arena)
            for member, offset in offsets.items():
                frame[layout.buffer_cells[member]] = self.address(arena) + self.size(offset)

    def reserve(self, buffer: Buffer) -> None:
        """If this step is the first to touch a temporary, see that its slot is large enough."""
        if buffer in self._written:
            return
        if buffer in self.layout.temporaries:
            self._grow(buffer)
        # A checked kernel can reach what dead buffers have left behind only through a new one.
        if self._target.checks and buffer in self.layout.unwritten:
            bounds_checks.poison(self.pointer(buffer), self.size(buffer.bytes))

    def _grow(self, buffer: Buffer) -> None:
        k, cell = self.k, self.layout.buffer_cells[buffer]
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
        self.k.leave_when(self.frame[cells.STATUS].ne(0))

    def fail_when(self, condition: Value, status: int = cells.FAILED) -> None:
        self.frame[cells.STATUS] = condition.select(status, 0)
        self.k.leave_when(condition)

    def address(self, buffer: Buffer) -> Value:
        return self.frame[self.layout.buffer_cells[buffer.owner]]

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
            self.frame[self.layout.cell_of(symbol)] = value
        self._set(values)

    def _load(self, symbols: Sequence[Symbol]) -> None:
        self._set({symbol: self.frame[self.layout.cell_of(symbol)] for symbol in symbols})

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

    def _rough_product(self, sizes: Sequence[Size]) -> Value:
        """In floats, where a product that is far too large cannot wrap around to a small one."""
        return functools.reduce(operator.mul, (self.size(size).convert(FLOAT64) for size in sizes))
