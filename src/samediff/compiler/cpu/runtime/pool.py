"""The thread pool: one per process, with its workers' loop in machine code.

A job is a kernel and a number of items. Each thread starts on a share of its own, so that it
meets the data that it wrote in the kernel before, and then takes from the others' shares. The
caller is one of the threads, so a job ends even if no worker turns up.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading

import numpy as np

from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.linking import address_of, python_api
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT32, INT64

MOST_THREADS = 256

# The pool's state is a table of int64. What different threads write lies on different cache lines.
_LINE = 16
_BUSY = 0
_EPOCH, _OPEN, _KERNEL, _FRAME, _FIRST, _ITEMS, _THREADS, _GRAIN = range(_LINE, _LINE + 8)
_INSIDE = 2 * _LINE
_PER_THREAD = 3 * _LINE
_NEXT, _ASLEEP, _LOCK = 0, _LINE, _LINE + 1

# About a millisecond of spinning: enough to bridge the Python between two runs.
_SPINS = 30_000

_python = python_api()
_python.PyThread_allocate_lock.restype = _python.PyMem_RawCalloc.restype = ctypes.c_void_p


class Pool:
    def __init__(self) -> None:
        # Never freed, since workers outlive the interpreter.
        count = _PER_THREAD + MOST_THREADS * 2 * _LINE
        self.address = -(-_python.PyMem_RawCalloc(count + _LINE, 8) // 128) * 128
        self._state = np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(self.address))
        self._inherited_cores = 0
        self._reset()

    def after_fork(self) -> None:
        """A child has none of the workers, and may be pinned to fewer cores."""
        if default_threads.cache_info().currsize:
            self._inherited_cores = default_threads()
        default_threads.cache_clear()
        self._reset()

    def _reset(self) -> None:
        self._state[:] = 0
        self._growing = threading.Lock()
        self.threads = 0

    def grow(self, threads: int, target: Target) -> None:
        """Have workers for jobs of this many threads."""
        if self._inherited_cores and default_threads() < self._inherited_cores:
            threads = min(threads, default_threads())  # the parent's programs ask for its count
        with self._growing:
            for thread in range(self.threads, threads):
                lock = _python.PyThread_allocate_lock()
                _python.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
                row = _PER_THREAD + thread * 2 * _LINE
                self._state[row + _LOCK : row + _LOCK + 3] = lock, thread, self.address
                main = ctypes.c_void_p(address_of(worker(target)) if thread else 0)
                # Jobs do without a worker that fails to start, but two of one number would share
                # their scratch memory. So it is counted first, in case Ctrl-C comes in between.
                self.threads = thread + 1
                if main:
                    _python.PyThread_start_new_thread(main, ctypes.c_void_p(self.address + row * 8))


@functools.cache
def default_threads() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    import loky

    return int(loky.cpu_count())


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.after_fork)


def _row(pool: Pointer, thread: Value | int) -> Pointer:
    return pool + (pool.k.index(thread) * (2 * _LINE) + _PER_THREAD)


def _pause(k: KernelBuilder) -> None:
    if k.target.is_x86:
        k.call("llvm.x86.sse2.pause")
    elif k.target.triple.startswith(("aarch64", "arm64")):
        k.call("llvm.aarch64.isb", [k.constant(15, INT32)])


def _take_items(k: KernelBuilder, pool: Pointer, thread: Value) -> None:
    kernel, frame = pool.of(POINTER)[_KERNEL], pool.of(POINTER)[_FRAME]
    first, items, threads, grain = pool[_FIRST], pool[_ITEMS], pool[_THREADS], pool[_GRAIN]
    with k.loop(threads) as turn:
        owner = (thread + turn) % threads
        end = first + items * (owner + 1) // threads
        with k.repeat() as done:
            begin = (_row(pool, owner) + _NEXT).atomic("add", grain)
            done.when(begin >= end)
            k.call(kernel, [frame, begin, (begin + grain).min(end), thread])


@functools.cache
def worker(target: Target) -> Function:
    k = KernelBuilder(target, POINTER)
    row = Pointer(k.parameters[0], INT64)
    lock, thread = row.of(POINTER)[_LOCK], row[_LOCK + 1]
    pool = Pointer(row.of(POINTER)[_LOCK + 2], INT64)
    seen, spins = k.variable(0), k.variable(_SPINS)
    with k.repeat():
        with k.repeat() as woken:
            woken.when((pool + _EPOCH).atomic_load().ne(seen.value))
            _pause(k)
            spins.value += 1
            with k.when(spins.value > _SPINS):
                (row + _ASLEEP).atomic("xchg", 1)
                # A job may have come in between. Whoever clears the flag decides who wakes whom.
                with k.when((pool + _EPOCH).atomic_load().ne(seen.value)):
                    woken.when((row + _ASLEEP).atomic("xchg", 0).eq(1))
                k.call("PyThread_acquire_lock", [lock, k.constant(1, INT32)], INT32)
                spins.value = 0
        seen.value = (pool + _EPOCH).atomic_load()
        (pool + _INSIDE).atomic("add", 1)
        with k.when((pool + _OPEN).atomic_load() > thread):
            _take_items(k, pool, thread)
            spins.value = 0
        (pool + _INSIDE).atomic("add", -1)
    return k.finish()


@functools.cache
def parallel_for(target: Target) -> Function:
    """(pool, kernel, frame, begin, end, threads): shares out kernel(frame, begin, end, thread).

    If the pool is serving another caller, this one does all its items itself.
    """
    k = KernelBuilder(target, POINTER, POINTER, POINTER, INT64, INT64, INT64)
    address, kernel, frame, begin, end, threads = k.parameters
    pool, items = Pointer(address, INT64), end - begin
    with k.when((pool + _BUSY).atomic("xchg", 1).eq(1)):
        k.call(kernel, [frame, begin, end, 0])
        k.leave()
    pool.of(POINTER)[_KERNEL], pool.of(POINTER)[_FRAME] = kernel, frame
    pool[_FIRST], pool[_ITEMS] = begin, items
    pool[_THREADS], pool[_GRAIN] = threads, (items // (threads * 16)).max(1)
    with k.loop(threads) as thread:
        _row(pool, thread)[_NEXT] = begin + items * thread // threads
    (pool + _OPEN).atomic("xchg", threads)
    (pool + _EPOCH).atomic("add", 1)
    with k.loop(1, threads) as thread:
        asleep = _row(pool, thread) + _ASLEEP
        with k.when(asleep.atomic_load().eq(1)), k.when(asleep.atomic("xchg", 0).eq(1)):
            k.call("PyThread_release_lock", [_row(pool, thread).of(POINTER)[_LOCK]])
    _take_items(k, pool, k.index(0))
    (pool + _OPEN).atomic("xchg", 0)
    spins = k.variable(0)
    with k.repeat() as done:
        done.when((pool + _INSIDE).atomic_load().eq(0))
        _pause(k)
        spins.value += 1
        with k.when(spins.value > _SPINS):
            # A worker has lost its core. Nobody releases this lock, so waiting for it is a nap.
            nap = [_row(pool, 0).of(POINTER)[_LOCK], k.index(50), k.constant(0, INT32)]
            k.call("PyThread_acquire_lock_timed", nap, INT32)
    (pool + _BUSY).atomic("xchg", 0)
    return k.finish()
