"""The few functions that every program shares: entry from Python, and the way back to it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.cpu.runtime.pool import parallel_for
from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT32, INT64

# Less work than this takes a few microseconds, about what handing it to a thread costs.
_WORK_PER_THREAD = 24_000
# A long kernel is run in slices of this much work for each thread: some tens of milliseconds.
_WORK_PER_SLICE = 2**30
# Work is only a guess at time, so the clock has the last word. Each launch counts as some.
_WORK_BETWEEN_CLOCK_READINGS = 2**24
_WORK_PER_LAUNCH = 1_000
# A check needs the GIL, for which a busy thread makes it wait 5 ms.
_MILLISECONDS_BETWEEN_CHECKS = 50
_TIME_UTC = 1

# Both a tuple's length and an array's data pointer come straight after the object's header.
# A tuple's items do not have a fixed place: they moved in Python 3.14.
_AFTER_HEADER = object.__basicsize__


@contextmanager
def _holding_gil(k: KernelBuilder, frame: Pointer) -> Iterator[None]:
    k.call("PyEval_RestoreThread", [frame.of(POINTER)[cells.PYTHON_STATE]])
    yield
    frame.of(POINTER)[cells.PYTHON_STATE] = k.call("PyEval_SaveThread", [], POINTER)


@functools.cache
def enter(target: Target) -> Function:
    """A built-in method of a frame's array, for ctypes would take longer than a small model does.

    It takes two tuples of arrays, notes their addresses, runs without the GIL, and returns the
    status or raises what is pending.
    """
    k = KernelBuilder(target, POINTER, POINTER, INT64, result=POINTER)
    frame, arguments = Pointer(_data(k.parameters[0]), INT64), Pointer(k.parameters[1], POINTER)
    table = frame.of(POINTER) + frame[cells.FIRST_ARRAY]
    for arrays in (Pointer(arguments[0], BYTE), Pointer(arguments[1], BYTE)):
        count = (arrays + _AFTER_HEADER).of(INT64).load()
        with k.loop(count) as i:
            table[i] = _data((arrays + tuple.__basicsize__).of(POINTER)[i])
        table += count
    frame[cells.STATUS] = frame[cells.WORK_DONE] = frame[cells.CHECK_TIME] = 0
    frame.of(POINTER)[cells.PYTHON_STATE] = k.call("PyEval_SaveThread", [], POINTER)
    k.call(frame.of(POINTER)[cells.DRIVER], [frame])
    k.call("PyEval_RestoreThread", [frame.of(POINTER)[cells.PYTHON_STATE]])
    with k.when(frame[cells.STATUS].eq(cells.RAISED)):
        k.leave(k.index(0).cast("inttoptr", POINTER))
    k.leave(k.call("PyLong_FromLongLong", [frame[cells.STATUS]], POINTER))
    return k.finish()


def _data(array: Value) -> Value:
    return (Pointer(array, BYTE) + _AFTER_HEADER).of(POINTER).load()


@functools.cache
def ask_python(target: Target) -> Function:
    """(frame, request, detail, amount): calls the frame's callback, and returns the status."""
    k = KernelBuilder(target, POINTER, INT64, INT64, INT64, result=INT64)
    frame = Pointer(k.parameters[0], INT64)
    frame[cells.REQUEST], frame[cells.DETAIL], frame[cells.AMOUNT] = k.parameters[1:]
    with _holding_gil(k, frame):
        _call_back(k, frame)
    k.leave(frame[cells.STATUS])
    return k.finish()


def _call_back(k: KernelBuilder, frame: Pointer) -> None:
    result = k.call("PyObject_CallNoArgs", [frame.of(POINTER)[cells.CALLBACK]], POINTER)
    with k.when(result.eq(0)):
        frame[cells.STATUS] = cells.RAISED
    k.call("Py_DecRef", [result])


@functools.cache
def account(target: Target) -> Function:
    """(frame, work): counts it, now and then asks whether to stop, and returns the status."""
    k = KernelBuilder(target, POINTER, INT64, result=INT64)
    frame = Pointer(k.parameters[0], INT64)
    frame[cells.WORK_DONE] = done = frame[cells.WORK_DONE] + k.parameters[1] + _WORK_PER_LAUNCH
    with k.when((done > _WORK_BETWEEN_CLOCK_READINGS) & frame[cells.STATUS].eq(0)):
        frame[cells.WORK_DONE], now = 0, _milliseconds(k)
        with k.when(frame[cells.CHECK_TIME].eq(0)):
            frame[cells.CHECK_TIME] = now
        passed = now - frame[cells.CHECK_TIME]
        with k.when((passed > _MILLISECONDS_BETWEEN_CHECKS) | (passed < 0)):
            with _holding_gil(k, frame):
                with k.when(k.call("PyErr_CheckSignals", [], INT32) < 0):
                    frame[cells.STATUS] = cells.RAISED
                with k.when(frame[cells.STATUS].eq(0)):
                    frame[cells.REQUEST] = cells.CHECK
                    _call_back(k, frame)
            frame[cells.CHECK_TIME] = _milliseconds(k)
    k.leave(frame[cells.STATUS])
    return k.finish()


def _milliseconds(k: KernelBuilder) -> Value:
    """By the wall clock, the only one in standard C. It may be set back."""
    time = k.array(INT64, 2)
    k.call(
        "_timespec64_get" if os.name == "nt" else "timespec_get",
        [time, k.constant(_TIME_UTC, INT32)],
        INT32,
    )
    return time[0] * 1000 + (time + 1).of(INT32).load().convert(INT64) // 1_000_000


@functools.cache
def launch(target: Target) -> Function:
    """(frame, kernel, items, work, number): runs a kernel, and returns the status."""
    k = KernelBuilder(target, POINTER, POINTER, INT64, INT64, INT64, result=INT64)
    frame, (kernel, items, work, number) = Pointer(k.parameters[0], INT64), k.parameters[1:]
    threads = frame[cells.THREAD_COUNT].min(items).min(work // _WORK_PER_THREAD).max(1)
    slices = (work // _WORK_PER_SLICE).max(1)
    step = (items // slices).max(1) * threads
    with k.loop(0, items, step) as begin:
        end = (begin + step).min(items)
        with k.when(threads > 1):
            pool = frame.of(POINTER)[cells.POOL_ADDRESS]
            k.call(parallel_for(target), [pool, kernel, frame, begin, end, threads])
        with k.when(threads.eq(1)):
            k.call(kernel, [frame, begin, end, 0])
        with k.when(k.call(account(target), [frame, work.min(_WORK_PER_SLICE)], INT64).ne(0)):
            k.leave(frame[cells.STATUS])
    with k.when(frame[cells.IS_TRACING].ne(0)):
        k.call(ask_python(target), [frame, cells.KERNEL_DONE, number, 0], INT64)
    k.leave(frame[cells.STATUS])
    return k.finish()
