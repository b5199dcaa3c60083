"""Turns functions of LLVM IR into object code: on several threads, and through the disk cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from samediff.compiler.llvm import disk_cache
from samediff.compiler.llvm.builder import Function
from samediff.compiler.llvm.target import Target
from samediff.core import progress
from samediff.core.locks import LLVM_LOCK

# Each takes some megabytes, and parsing stays on one at a time.
_MOST_THREADS = 6
# LLVM's passes recurse, and expect as much stack as a main thread has.
_STACK_BYTES = 2**23
# After each call of llvmlite a thread waits so long for the GIL. The default is 5 ms.
_SWITCH_SECONDS = 1e-4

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
            llvm.set_option("samediff", "-disable-lsr=true")
        yield
    finally:
        if not is_wanted:
            llvm.set_option("samediff", "-disable-lsr=false")


def _compile_all(due: list[Function], codes: dict[Function, bytes | None], threads: int) -> None:
    pending = sorted(due, key=lambda function: len(function.text))
    for function in pending:
        llvm_target(function.target.triple)  # LLVM sets these up only on one thread
    at_end = sum(code is not None for code in codes.values()) + len(due)

    def work() -> None:
        with contextlib.suppress(IndexError):
            while function := pending.pop():
                progress.report("machine code", at_end - len(pending), len(codes))
                codes[function] = _compiled(function)

    # Any other thread that calls may have a small stack, so it only waits.
    takes_part = threading.current_thread() is threading.main_thread()
    helpers: list[threading.Thread] = []
    try:
        # Where no thread can start, as during Python 3.12's exit, the last loop does it all.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(threads, len(pending), _MOST_THREADS) - takes_part):
                helpers.append(_started(work))
        if takes_part:
            work()
        for helper in helpers:
            helper.join()
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()
    for function in due:
        codes[function] = codes[function] or _compiled(function)


def _started(work: Callable[[], None]) -> threading.Thread:
    """Python has one stack size for all new threads, so the user's is put back at once."""
    thread, usual = threading.Thread(target=work), threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    finally:
        threading.stack_size(usual)
    return thread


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
    module = llvm.parse_assembly(function.text, llvm.create_context())
    module.triple, module.data_layout = function.target.triple, str(machine.target_data)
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
def llvm_target(triple: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if triple != llvm.get_process_triple():  # the others take memory even if never used
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


class HeadStart(contextlib.ExitStack):
    """Spare threads put the functions that are ready into the cache, while Python writes more."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._spare = min(threads, _MOST_THREADS) - 1
        self._offered: set[Function] = set()
        self._pending: queue.SimpleQueue[Function | None] = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self._is_over = self._reduces_strength = False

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
        self.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        self.callback(self._stop)
        with contextlib.suppress(RuntimeError):
            for _ in range(self._spare):
                self._helpers.append(_started(self._work))

    def _work(self) -> None:
        while (function := self._pending.get()) is not None and not self._is_over:
            if disk_cache.read(cache_key(function)) is None:
                _compiled(function)

    def _stop(self) -> None:
        self._is_over = True
        for _ in range(self._spare):
            self._pending.put(None)
        for helper in self._helpers:
            helper.join()
