"""Compiles functions and links them into this process. Each distinct one is compiled once."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import os
import re
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from samediff.compiler.machine import cache
from samediff.compiler.machine.builder import ENTRY, Function
from samediff.compiler.machine.target import Target
from samediff.core.errors import UnsupportedError
from samediff.core.locks import LLVM_LOCK

# What LLVM may call in place of an instruction that the CPU lacks, or of a loop.
_IMPLIED = ["memcpy", "memmove", "memset"] + [
    name + suffix for name in ("floor", "rint", "fmod", "sqrt", "trunc") for suffix in ("", "f")
]

_addresses: dict[Function, int] = {}
# ORC never takes a name twice, even one whose library was lost to Ctrl-C.
_library_numbers = itertools.count()


def address_of(function: Function) -> int:
    """Where the function's machine code is. It stays there until the process ends."""
    with LLVM_LOCK.held():
        if function not in _addresses:
            library = llvm.JITLibraryBuilder().add_object_img(_object_code(function))
            symbols = {name: address_of(callee) for name, callee in function.callees}
            for name in (*re.findall(r"^declare .*@(\w+)\(", function.text, re.M), *_IMPLIED):
                library.import_symbol(name, symbols.get(name) or _c_function(name))
            tracker = library.export_symbol(ENTRY).link(_linker(), f"f{next(_library_numbers)}")
            tracker.detach()  # a worker thread may still be in the code while Python shuts down
            _addresses[function] = tracker[ENTRY]
        return _addresses[function]


def compiled_count() -> int:
    """How many distinct functions this process has linked."""
    return len(_addresses)


def python_api() -> ctypes.PyDLL:
    """CPython's functions, with signatures that can be set without changing anyone else's."""
    return ctypes.PyDLL(ctypes.pythonapi._name, handle=ctypes.pythonapi._handle)


def _object_code(function: Function) -> bytes:
    identity = (llvmlite.__version__, function.target, function.optimise, function.text)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    code = cache.read(key)
    if code is None:
        code = bytes(_machine(function.target, function.optimise).emit_object(_module(function)))
        cache.write(key, code)
    return code


def assembly_of(function: Function) -> str:
    return str(_machine(function.target, function.optimise).emit_assembly(_module(function)))


def _module(function: Function) -> Any:
    machine = _machine(function.target, function.optimise)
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


@functools.cache
def _machine(target: Target, optimise: bool) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if target.triple != llvm.get_process_triple():  # the others take memory even if never used
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2 if optimise else 0, codemodel="jitdefault", jit=True
    )


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(suppress_errors=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))  # never freed, for the same reason
    return linker


@functools.cache
def _c_function(name: str) -> int:
    """Generated code reaches CPython and the C library through this, and nothing else."""
    library = ctypes.pythonapi if name.startswith("Py") else _c_library()
    try:
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"this system's C library has no function {name!r}.") from None


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
