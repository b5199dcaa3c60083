"""Links functions into this process. Each distinct one is compiled once."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import re
from typing import Any

import llvmlite.binding as llvm

from samediff.compiler.machine.builder import ENTRY, Function
from samediff.compiler.machine.objects import object_codes
from samediff.core.errors import UnsupportedError
from samediff.core.locks import LLVM_LOCK

# What LLVM may call in place of an instruction that the CPU lacks, or of a loop.
_IMPLIED = ["memcpy", "memmove", "memset"] + [
    name + suffix for name in ("floor", "rint", "fmod", "sqrt", "trunc") for suffix in ("", "f")
]

_MANY_FUNCTIONS = 16

_addresses: dict[Function, int] = {}
# ORC never takes a name twice, even one whose library was lost to Ctrl-C.
_library_numbers = itertools.count()


def address_of(function: Function, threads: int = 1) -> int:
    """Where the function's machine code is. It stays there until the process ends."""
    with LLVM_LOCK.held():
        missing = _unlinked(function)
        for each, code in zip(missing, object_codes(missing, threads)):
            library = llvm.JITLibraryBuilder().add_object_img(code)
            symbols = {name: _addresses[callee] for name, callee in each.callees}
            declarations = each.text.partition("define ")[0]
            for name in (*re.findall(r"^declare .*@(\w+)\(", declarations, re.M), *_IMPLIED):
                library.import_symbol(name, symbols.get(name) or _c_function(name))
            tracker = library.export_symbol(ENTRY).link(_linker(), f"f{next(_library_numbers)}")
            tracker.detach()  # a worker thread may still be in the code while Python shuts down
            _addresses[each] = tracker[ENTRY]
        if len(missing) >= _MANY_FUNCTIONS and hasattr(_c_library(), "malloc_trim"):
            _c_library().malloc_trim(0)  # glibc keeps what LLVM has freed, out of the arrays' reach
        return _addresses[function]


def _unlinked(function: Function) -> list[Function]:
    """It and all that it calls, callees first, but for those that have an address."""
    if function in _addresses:
        return []
    called = (each for _, callee in function.callees for each in _unlinked(callee))
    return [*dict.fromkeys(called), function]


def compiled_count() -> int:
    """How many distinct functions this process has linked."""
    return len(_addresses)


def python_api() -> ctypes.PyDLL:
    """CPython's functions, with signatures that can be set without changing anyone else's."""
    return ctypes.PyDLL(ctypes.pythonapi._name, handle=ctypes.pythonapi._handle)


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
