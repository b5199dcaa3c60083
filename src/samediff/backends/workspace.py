"""The memory of one run at a time, and the Python side of the requests that a driver makes."""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.backends.allocation import aligned_bytes, array_at
from samediff.backends.heap import Heap
from samediff.backends.plan import Trace
from samediff.compiler.cpu.driver import Driver
from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.cpu.runtime.entry import entry_for
from samediff.compiler.cpu.runtime.pool import POOL
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.steps import Boxed, HostStep, Linked, Place
from samediff.compiler.llvm.linking import address_of
from samediff.compiler.llvm.target import Target
from samediff.core.checks import shape_text
from samediff.core.dtypes import Array
from samediff.core.errors import ShapeError
from samediff.core.sizes import Substitution, as_symbol, symbols_in
from samediff.core.stopping import stop_if_asked
from samediff.graph.evaluation import Run, evaluate_op, running


class Workspace:
    def __init__(self, driver: Driver, target: Target, threads: int, training: bool) -> None:
        self._driver, self._training = driver, training
        self._table = aligned_bytes(driver.cell_count * 8).view(np.int64)
        self._table[:] = 0
        self.frame = self._table.data  # quicker than an array, one element at a time
        self.enter = entry_for(self._table, target)
        self.boxes: dict[Boxed, Any] = {}
        self.trace: Trace = []
        self._heap = Heap()
        self._slots: dict[int, Array] = {}
        self.sizes: Sequence[int] | None = None
        serve = weakref.WeakMethod(self._serve)  # no cycle, so that memory goes with its graph
        self._callback = lambda: serve()()  # type: ignore[misc]
        self.frame[cells.CALLBACK] = id(self._callback)
        self.frame[cells.DRIVER] = address_of(driver.function, threads)
        self.frame[cells.FIRST_ARRAY] = driver.first_array
        self.frame[cells.POOL_ADDRESS] = POOL.address
        self.frame[cells.THREAD_COUNT] = threads

    @property
    def bytes(self) -> int:
        return sum(map(len, list(self._slots.values())))

    def set_sizes(self, sizes: Sequence[int]) -> None:
        self._table[self._driver.first_symbol :][: len(sizes)] = self.sizes = sizes

    def clear(self) -> None:
        """Let go of the values of the run that has ended."""
        self.boxes.clear()
        if self.frame[cells.HEAP_END] or self._driver.host_steps:
            self.frame[cells.HEAP_NEXT] = self.frame[cells.HEAP_END] = 0
            self._heap.reset()

    def value_of(self, place: Place) -> Any:
        """What is in a place now, as a copy."""
        if isinstance(place, Linked):
            handle = self.frame[self._driver.symbol_cells[place.handle]]
            return self._heap.to_python(handle, place.dtype, place.depth)
        return self.boxes[place] if isinstance(place, Boxed) else self._view(place).copy()

    def _shape(self, buffer: Buffer) -> tuple[int, ...]:
        symbols = symbols_in(*buffer.shape)
        values = Substitution({s: self.frame[self._driver.symbol_cells[s]] for s in symbols})
        return tuple(map(values, buffer.shape))  # type: ignore[arg-type]

    def _view(self, buffer: Buffer) -> Array:
        address = self.frame[self._driver.buffer_cells[buffer.owner]]
        return array_at(address, self._shape(buffer), buffer.dtype)

    def _serve(self) -> None:
        request, detail = self.frame[cells.REQUEST], self.frame[cells.DETAIL]
        if request == cells.GROW:
            self._grow(detail, self.frame[cells.AMOUNT])
        elif request == cells.GROW_HEAP:
            chunk = self._heap.next_chunk(self.frame[cells.AMOUNT])
            self.frame[cells.HEAP_NEXT], self.frame[cells.HEAP_END] = chunk
        elif request == cells.CHECK:
            stop_if_asked()
        elif request == cells.STRAY_ACCESS:
            raise self._driver.stray_access(detail, self.frame)
        elif request == cells.KERNEL_DONE:
            self.trace.append((self._driver.launches[detail], time.perf_counter()))
        else:
            self._host_step(step := self._driver.host_steps[detail])
            if self.frame[cells.IS_TRACING]:
                self.trace.append((step, time.perf_counter()))

    def _grow(self, cell: int, amount: int) -> None:
        if self.frame[cell + 1] > amount:
            return
        # A size that has changed once will change again, so it gets room to spare.
        capacity = amount + 1 + (amount // 4 if self.frame[cell + 1] else 0)
        self.frame[cell + 1] = 0
        self._slots.pop(self.frame[cell], None)
        self.frame[cell] = 0
        memory = aligned_bytes(capacity)
        self._slots[memory.ctypes.data] = memory
        self.frame[cell], self.frame[cell + 1] = memory.ctypes.data, capacity

    def _host_step(self, step: HostStep) -> None:
        with running(Run(self.frame[cells.RUN_NUMBER], self._training)):
            results = evaluate_op(step.op, list(map(self.value_of, step.inputs)), step.origin)
        for place, result in zip(step.outputs, results):
            for size, found in zip(getattr(place, "shape", ()), getattr(result, "shape", ())):
                if (symbol := as_symbol(size)) and symbol in step.binds:
                    self.frame[self._driver.symbol_cells[symbol]] = found
        for place, result in zip(step.outputs, results, strict=True):
            if isinstance(place, Boxed):
                self.boxes[place] = result
                continue
            if isinstance(place, Linked):
                self.frame[self._driver.symbol_cells[place.handle]] = self._heap.from_python(result)
                continue
            if (result.dtype, result.shape) != (place.dtype, shape := self._shape(place)):
                raise ShapeError(
                    f"it gave {result.dtype}{shape_text(result.shape)}, where "
                    f"{place.dtype}{shape_text(shape)} was inferred.",
                    f"{step.op.op_name} {step.origin!r}",
                )
            if place in self._driver.temporaries:
                self._grow(self._driver.buffer_cells[place], result.nbytes)
            self._view(place)[...] = result
