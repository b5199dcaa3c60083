"""The memory of one run at a time, and the Python side of the requests that a driver makes."""

from __future__ import annotations

import ctypes
import time
import types
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.backends.explaining import Trace
from samediff.compiler.buffers import Buffer
from samediff.compiler.driver import Driver
from samediff.compiler.machine import frame as cells
from samediff.compiler.machine import runtime
from samediff.compiler.machine.linking import address_of
from samediff.compiler.machine.pool import POOL
from samediff.compiler.machine.target import Target
from samediff.compiler.steps import Boxed, HostStep, Place
from samediff.core.checks import shape_text
from samediff.core.dtypes import Array, DataType
from samediff.core.errors import ShapeError, UnsupportedError
from samediff.core.sizes import Substitution, as_symbol, symbols_in
from samediff.graph.evaluation import Run, evaluate_op, running

_ALIGNMENT = 64
# With the GIL held on entry, ctypes raises any exception that the run leaves pending.
_Entry = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)


def empty(shape: Sequence[int], dtype: DataType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise UnsupportedError(
            f"there is no memory for {dtype}{shape_text(shape)}. Try a smaller batch or input."
        ) from None


def aligned_bytes(count: int) -> Array:
    """Memory that starts on a cache line, so that no vector straddles two."""
    memory = empty([count + _ALIGNMENT], np.dtype(np.uint8))
    return memory[-memory.ctypes.data % _ALIGNMENT :][:count]


class Workspace:
    def __init__(self, driver: Driver, target: Target, threads: int, training: bool) -> None:
        self._driver, self._training = driver, training
        self._table = aligned_bytes(driver.cell_count * 8).view(np.int64)
        self._table[:] = 0
        self.frame = self._table.data  # quicker than an array, one element at a time
        self.address = self._table.ctypes.data
        self.enter = _Entry(address_of(runtime.enter(target)))
        self.boxes: dict[Boxed, Any] = {}
        self.trace: Trace = []
        self._slots: dict[int, Array] = {}
        self._sizes: Sequence[int] | None = None
        serve = weakref.WeakMethod(self._serve)  # no cycle, so that memory goes with its graph
        self._callback = lambda: serve()()  # type: ignore[misc]
        self.frame[cells.CALLBACK] = id(self._callback)
        self.frame[cells.DRIVER] = address_of(driver.function)
        self.frame[cells.FIRST_ARRAY] = driver.first_array
        self.frame[cells.POOL_ADDRESS] = POOL.address
        self.frame[cells.THREAD_COUNT] = threads

    def set_sizes(self, sizes: Sequence[int]) -> None:
        if sizes is not self._sizes:
            self._table[self._driver.first_symbol :][: len(sizes)] = self._sizes = sizes

    def value_of(self, place: Place) -> Any:
        """What is in a place now, as a copy."""
        return self.boxes[place] if isinstance(place, Boxed) else self._view(place).copy()

    def _shape(self, buffer: Buffer) -> tuple[int, ...]:
        symbols = symbols_in(*buffer.shape)
        values = Substitution({s: self.frame[self._driver.symbol_cells[s]] for s in symbols})
        return tuple(map(values, buffer.shape))  # type: ignore[arg-type]

    def _view(self, buffer: Buffer) -> Array:
        shape, address = self._shape(buffer), self.frame[self._driver.buffer_cells[buffer.owner]]
        interface = {
            "data": (address, False),
            "shape": shape,
            "typestr": f"V{buffer.dtype.itemsize}",
        }
        if 0 in shape:
            return np.empty(shape, buffer.dtype)
        return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(buffer.dtype)

    def _serve(self) -> None:
        request, detail = self.frame[cells.REQUEST], self.frame[cells.DETAIL]
        if request == cells.GROW:
            self._grow(detail, self.frame[cells.AMOUNT])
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
        capacity = amount + _ALIGNMENT + (amount // 4 if self.frame[cell + 1] else 0)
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
            if (result.dtype, result.shape) != (place.dtype, shape := self._shape(place)):
                raise ShapeError(
                    f"it gave {result.dtype}{shape_text(result.shape)}, where "
                    f"{place.dtype}{shape_text(shape)} was inferred.",
                    f"{step.op.op_name} {step.origin!r}",
                )
            if place in self._driver.temporaries:
                self._grow(self._driver.buffer_cells[place], result.nbytes)
            self._view(place)[...] = result
