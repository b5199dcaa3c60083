"""The few functions that every program shares: entry from Python, and the way back to it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from samediff.compiler.machine import frame as cells
from samediff.compiler.machine.builder import Function, KernelBuilder
from samediff.compiler.machine.pool import parallel_for
from samediff.compiler.machine.target import Target
from samediff.compiler.machine.values import BYTE, POINTER, Pointer
from samediff.core.dtypes import INT32, INT64

# Less work than this takes a few microseconds, about what handing it to a thread costs.
_WORK_PER_THREAD = 40_000
# Some tens of milliseconds of work, counting each launch as some.
_WORK_BETWEEN_SIGNAL_CHECKS = 2**30
_WORK_PER_LAUNCH = 1_000

# Both a tuple's length and an array's data pointer come straight after the object's header.
_AFTER_HEADER = object.__basicsize__


@contextmanager
def _holding_gil(k: KernelBuilder, frame: Pointer) -> Iterator[None]:
    k.call("PyEval_RestoreThread", [frame.of(POINTER)[cells.PYTHON_STATE]])
    yield
    frame.of(POINTER)[cells.PYTHON_STATE] = k.call("PyEval_SaveThread", [], POINTER)


@functools.cache
def enter(target: Target) -> Function:
    """(frame, arrays, more arrays): notes the addresses in two tuples, and runs without the GIL."""
    k = KernelBuilder(target, POINTER, POINTER, POINTER, result=INT64)
    frame = Pointer(k.parameters[0], INT64)
    table = frame.of(POINTER) + frame[cells.FIRST_ARRAY]
    for arrays in (Pointer(parameter, BYTE) for parameter in k.parameters[1:]):
        count = (arrays + _AFTER_HEADER).of(INT64).load()
        with k.loop(count) as i:
            array = Pointer((arrays + tuple.__basicsize__).of(POINTER)[i], BYTE)
            table[i] = (array + _AFTER_HEADER).of(POINTER).load()
        table += count
    frame[cells.STATUS] = frame[cells.WORK_DONE] = 0
    frame.of(POINTER)[cells.PYTHON_STATE] = k.call("PyEval_SaveThread", [], POINTER)
    k.call(frame.of(POINTER)[cells.DRIVER], [frame])
    k.call("PyEval_RestoreThread", [frame.of(POINTER)[cells.PYTHON_STATE]])
    k.leave(frame[cells.STATUS])
    return k.finish()


@functools.cache
def ask_python(target: Target) -> Function:
    """(frame, request, detail, amount): calls the frame's callback, and returns the status."""
    k = KernelBuilder(target, POINTER, INT64, INT64, INT64, result=INT64)
    frame = Pointer(k.parameters[0], INT64)
    frame[cells.REQUEST], frame[cells.DETAIL], frame[cells.AMOUNT] = k.parameters[1:]
    with _holding_gil(k, frame):
        result = k.call("PyObject_CallNoArgs", [frame.of(POINTER)[cells.CALLBACK]], POINTER)
        with k.when(result.eq(0)):
            frame[cells.STATUS] = cells.RAISED
        k.call("Py_DecRef", [result])
    k.leave(frame[cells.STATUS])
    return k.finish()


@functools.cache
def account(target: Target) -> Function:
    """(frame, work): notes work done, now and then lets Ctrl-C through, and returns the status."""
    k = KernelBuilder(target, POINTER, INT64, result=INT64)
    frame = Pointer(k.parameters[0], INT64)
    frame[cells.WORK_DONE] = done = frame[cells.WORK_DONE] + k.parameters[1] + _WORK_PER_LAUNCH
    with k.when((done > _WORK_BETWEEN_SIGNAL_CHECKS) & frame[cells.STATUS].eq(0)):
        frame[cells.WORK_DONE] = 0
        with _holding_gil(k, frame), k.when(k.call("PyErr_CheckSignals", [], INT32) < 0):
            frame[cells.STATUS] = cells.RAISED
    k.leave(frame[cells.STATUS])
    return k.finish()


@functools.cache
def launch(target: Target) -> Function:
    """(frame, kernel, items, work, number): runs a kernel, and returns the status."""
    k = KernelBuilder(target, POINTER, POINTER, INT64, INT64, INT64, result=INT64)
    frame, (kernel, items, work, number) = Pointer(k.parameters[0], INT64), k.parameters[1:]
    threads = frame[cells.THREAD_COUNT].min(items).min(work // _WORK_PER_THREAD)
    with k.when(threads > 1):
        pool = frame.of(POINTER)[cells.POOL_ADDRESS]
        k.call(parallel_for(target), [pool, kernel, frame, items, threads])
    with k.when((threads <= 1) & (items > 0)):
        k.call(kernel, [frame, 0, items, 0])
    with k.when(frame[cells.IS_TRACING].ne(0)):
        k.call(ask_python(target), [frame, cells.KERNEL_DONE, number, 0], INT64)
    k.leave(k.call(account(target), [frame, work], INT64))
    return k.finish()
