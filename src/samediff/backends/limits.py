"""The most that this machine can do, measured with generated code."""

from __future__ import annotations

import ctypes
import functools
import time
from typing import NamedTuple

import numpy as np

from samediff.backends.allocation import aligned_bytes
from samediff.compiler.cpu.gemm.micro_kernels import INT8, MicroKernel, micro_kernels_for
from samediff.compiler.cpu.runtime.pool import POOL, parallel_for
from samediff.compiler.llvm.builder import Function, KernelBuilder
from samediff.compiler.llvm.linking import address_of
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer
from samediff.core.dtypes import FLOAT32, INT32, INT64, UINT8, Array

_ITEMS, _TRIES = 512, 5
# Two units with a latency of five cycles need ten independent sums to stay busy.
_SUMS, _STEPS = 12, 20_000
# The items copy 128 MB in all, which with the copy is more than most caches hold.
_ITEM_FLOATS = 64 * 1024

_ParallelFor = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3)


class Limits(NamedTuple):
    """Per second: float32 multiply-adds in registers, and bytes that a copy reads and writes."""

    multiply_adds: float
    bytes: float


@functools.cache
def measured_limits(target: Target, threads: int) -> Limits:
    memory = aligned_bytes(2 * _ITEMS * _ITEM_FLOATS * FLOAT32.itemsize).view(FLOAT32)
    memory[:] = 1
    copying = memory.nbytes / _seconds(_copying(target), memory, threads)
    return Limits(_rate(target, micro_kernels_for(target, FLOAT32)[0], threads), copying)


@functools.cache
def measured_integer_limit(target: Target, threads: int) -> float:
    """Per second: multiply-adds of 8-bit codes in registers."""
    return _rate(target, micro_kernels_for(target, INT32, UINT8, INT8)[0], threads)


def _rate(target: Target, kernel: MicroKernel, threads: int) -> float:
    lanes = target.lanes(FLOAT32)
    seconds = _seconds(
        _multiplying(target, kernel), np.ones((_ITEMS, _SUMS + 1, lanes), FLOAT32), threads
    )
    return _ITEMS * _STEPS * _SUMS * lanes * kernel.k_step / seconds


def _seconds(kernel: Function, memory: Array, threads: int) -> float:
    POOL.grow(threads, kernel.target)
    run = _ParallelFor(address_of(parallel_for(kernel.target)))
    address, times = address_of(kernel), []
    for _ in range(_TRIES):
        start = time.perf_counter()
        run(POOL.address, address, memory.ctypes.data, 0, _ITEMS, threads)
        times.append(time.perf_counter() - start)
    return min(times)


def _multiplying(target: Target, kernel: MicroKernel) -> Function:
    k, lanes = KernelBuilder(target, POINTER, INT64, INT64, INT64), target.lanes(FLOAT32)
    address, begin, end, _ = k.parameters
    with k.loop(begin, end) as item:
        data = Pointer(address, kernel.accumulator) + item * ((_SUMS + 1) * lanes)
        places = [data + i * lanes for i in range(_SUMS + 1)]
        factor = places.pop().load(lanes)
        sums = [k.variable(place.load(lanes)) for place in places]
        with k.loop(_STEPS):
            for total in sums:
                total.value = kernel.multiply_add(total.value, factor, factor)
        for place, total in zip(places, sums):
            place.store(total.value)
    return k.finish()


def _copying(target: Target) -> Function:
    k, lanes = KernelBuilder(target, POINTER, INT64, INT64, INT64), target.lanes(FLOAT32)
    address, begin, end, _ = k.parameters
    with k.loop(begin * _ITEM_FLOATS, end * _ITEM_FLOATS, lanes) as position:
        source = Pointer(address, FLOAT32) + position
        (source + _ITEMS * _ITEM_FLOATS).store(source.load(lanes))
    return k.finish()
