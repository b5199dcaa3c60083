"""Turns functions of LLVM IR into object code: on several threads, and through the disk cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import queue
import sys
from collections.abc import Iterator, Sequence
from typing import Any, cast

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from samediff.compiler.llvm import disk_cache
from samediff.compiler.llvm.builder import Function
from samediff.compiler.llvm.helpers import Helpers, off_main_thread
from samediff.compiler.llvm.target import Target
from samediff.core import progress
from samediff.core.locks import LLVM_LOCK

# Each takes some megabytes, and parsing stays on one at a time.
_MOST_THREADS = 6
# After each call of llvmlite a thread waits so long for the GIL. The default is 5 ms.
_SWITCH_SECONDS = 2e-5

_idle_machines: dict[tuple[Target, int], list[Any]] = {}


def object_codes(functions: Sequence[Function], threads: int) -> list[bytes]:
    codes = {function: disk_cache.read(cache_key(function)) for function in functions}
    for reduces in (True, False):
        if due := [f for f in codes if codes[f] is None and f.reduces_strength == reduces]:
            with _reducing_strength(reduces):
                _compile_all(due, codes, threads)
    return [cast(bytes, codes[function]) for function in functions]


@contextlib.contextmanager
def _reducing_strength(is_wanted: bool) -> Iterator[None]:
    """LLVM has one switch for the whole process, in which Numba may use it too."""
    try:
        if not is_wanted:
            _set_option("-disable-lsr=true")
        yield
    finally:
        if not is_wanted:
            _set_option("-disable-lsr=false")


@off_main_thread
def _set_option(option: str) -> None:
    llvm.set_option("samediff", option)


def _compile_all(due: list[Function], codes: dict[Function, bytes | None], threads: int) -> None:
    pending = sorted(due, key=lambda function: len(function.text))
    for function in pending:
        llvm_target(function.target.triple)  # LLVM sets these up only on one thread
    at_end = sum(code is not None for code in codes.values()) + len(due)

    def work() -> None:
        with contextlib.suppress(IndexError):
            while not helpers.is_over:
                function = pending.pop()
                codes[function] = _compiled(function)

    def report() -> None:
        progress.report("machine code", at_end - len(pending), len(codes))

    with Helpers() as helpers:
        helpers.finish(work, min(threads, len(pending), _MOST_THREADS), report)


def assembly_of(function: Function) -> str:
    with _machine(function) as machine, _reducing_strength(function.reduces_strength):
        return str(machine.emit_assembly(_module(function, machine)))


def cache_key(function: Function) -> str:
    options = (llvmlite.__version__, function.target, function.optimise, function.reduces_strength)
    return hashlib.sha256(f"{options}{function.text}".encode()).hexdigest()


def _compiled(function: Function) -> bytes:
    """What `machine.emit_object` does, without the lock that llvmlite takes around every call.

    That lock guards the global context. This module and this machine belong to one thread.
    """
    emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
    with _machine(function) as machine, ffi.OutputString() as error:
        if not (buffer := emit(machine, _module(function, machine), True, error)):
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    disk_cache.write(cache_key(function), code)
    return code


def _module(function: Function, machine: Any) -> Any:
    # LLVM's global context never frees what a module leaves in it.
    module = llvm.parse_assembly(_preamble(function.target) + function.text, llvm.create_context())
    module.verify()
    if function.optimise:
        with (
            llvm.create_pipeline_tuning_options(speed_level=1) as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, builder)
    return module


@functools.cache
def _preamble(target: Target) -> str:
    with _machine(Function("", target)) as machine:
        return f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n'


@contextlib.contextmanager
def _machine(function: Function) -> Iterator[Any]:
    """One that no other thread is using. Making one takes as long as a small function does."""
    # Level 2 takes a fifth longer, and its code is no quicker.
    target, level = function.target, int(function.optimise)
    idle = _idle_machines.setdefault((target, level), [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = llvm_target(target.triple).create_target_machine(
            target.cpu, target.features, opt=level, codemodel="jitdefault", jit=True
        )
    yield machine
    idle.append(machine)


@functools.cache
@off_main_thread
def llvm_target(triple: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if triple != llvm.get_process_triple():  # the others take memory even if never used
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    """Only the holder of `LLVM_LOCK` uses this, so what it puts back is the user's setting."""
    usual = sys.getswitchinterval()
    try:
        sys.setswitchinterval(_SWITCH_SECONDS)
        yield
    finally:
        sys.setswitchinterval(usual)


def compile_meanwhile(functions: Sequence[Function]) -> None:
    """Another thread puts them into the cache. Whoever needs LLVM next waits for that."""

    def work() -> None:
        with LLVM_LOCK.held(), _switching_often():
            for function in functions:
                with _reducing_strength(function.reduces_strength):
                    _put_in_cache(function)

    Helpers().start(work, 1)


def _put_in_cache(function: Function) -> None:
    if disk_cache.read(cache_key(function)) is None:
        _compiled(function)


class HeadStart(contextlib.ExitStack):
    """Spare threads put the functions that are ready into the cache, while Python writes more."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._spare = min(threads, _MOST_THREADS) - 1
        self._offered: set[Function] = set()
        self._pending: queue.SimpleQueue[Function | None] = queue.SimpleQueue()
        self._helpers = Helpers()
        self._reduces_strength = False

    def offer(self, function: Function) -> None:
        if not self._spare or function in self._offered:
            return
        if not self._offered:
            self._start(function)
        self._offered.add(function)
        if function.reduces_strength == self._reduces_strength:
            self._pending.put(function)

    def _start(self, first: Function) -> None:
        self.enter_context(LLVM_LOCK.held())
        self._reduces_strength = first.reduces_strength
        self.enter_context(_reducing_strength(first.reduces_strength))
        llvm_target(first.target.triple)
        self.enter_context(_switching_often())
        self.enter_context(self._helpers)
        self.callback(self._stop)
        self._helpers.start(self._work, self._spare)

    def _work(self) -> None:
        while (function := self._pending.get()) is not None and not self._helpers.is_over:
            _put_in_cache(function)

    def _stop(self) -> None:
        self._helpers.is_over = True
        for _ in range(self._spare):
            self._pending.put(None)
