"""Links functions into this process. Each distinct one is compiled once, and shared."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import re
import weakref
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm

from samediff.compiler.llvm.builder import ENTRY, Function
from samediff.compiler.llvm.helpers import off_main_thread
from samediff.compiler.llvm.objects import object_codes
from samediff.core.errors import UnsupportedError
from samediff.core.locks import LLVM_LOCK

# What LLVM calls in place of an instruction that the CPU lacks. On Windows it also calls __chkstk.
_IMPLIED = [name + suffix for name in ("floor", "rint") for suffix in ("", "f")]

_MANY_FUNCTIONS = 16
# Each takes 46 kB and two mappings of memory. Linux gives a process 65,530 of those.
MOST_FUNCTIONS = 4096

# ORC's library for each function. Closing one frees its code.
_libraries: dict[Function, Any] = {}
# The functions whose addresses were asked for, by `id`, while their owners keep them.
_in_use: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()
# ORC never takes a name twice, even one whose library was lost to Ctrl-C.
_library_numbers = itertools.count()


def address_of(function: Function, threads: int = 1) -> int:
    """Where the function's machine code is. It stays there for as long as `function` is kept."""
    with LLVM_LOCK.held():
        link([function], threads)
        return int(_libraries[function][ENTRY])


def link(functions: Sequence[Function], threads: int) -> None:
    """Compiling several at once keeps the threads busier."""
    with LLVM_LOCK.held():
        _in_use.update((id(function), function) for function in functions)
        if missing := with_callees(functions, known=_libraries):
            _add(missing, object_codes(missing, threads))


@off_main_thread
def _add(functions: Sequence[Function], codes: Sequence[bytes]) -> None:
    if len(_libraries) + len(functions) > MOST_FUNCTIONS:
        _unlink_unused()
    for each, code in zip(functions, codes):
        # The key is a copy, so as not to keep it in use. A signal handler may have been first.
        _libraries.setdefault(replace(each), _linked(each, code))
    if len(functions) >= _MANY_FUNCTIONS and hasattr(_c_library(), "malloc_trim"):
        _c_library().malloc_trim(0)  # glibc keeps what LLVM has freed, out of the arrays' reach


def _linked(function: Function, code: bytes) -> Any:
    library = llvm.JITLibraryBuilder().add_object_img(code)
    symbols = {name: _libraries[callee][ENTRY] for name, callee in function.callees}
    declarations = function.text.partition("define ")[0]
    for name in (*re.findall(r"^declare .*@(\w+)\(", declarations, re.M), *_IMPLIED):
        library.import_symbol(name, symbols.get(name) or _c_function(name))
    return library.export_symbol(ENTRY).link(_linker(), f"f{next(_library_numbers)}")


def _unlink_unused() -> None:
    used = set(with_callees(_in_use.values()))
    # Callers go first, so that none is left without its callees.
    for function in [each for each in reversed(_libraries) if each not in used]:
        _libraries.pop(function).close()


def with_callees(functions: Iterable[Function], known: Container[Function] = ()) -> list[Function]:
    """They and all that they call, callees first, but for those that are `known`."""
    found = []
    for function in functions:
        if function not in known:
            found += [*with_callees((callee for _, callee in function.callees), known), function]
    return list(dict.fromkeys(found))


def compiled_count() -> int:
    """How many distinct functions are linked."""
    return len(_libraries)


def python_api() -> ctypes.PyDLL:
    """CPython's functions, with signatures that can be set without changing anyone else's."""
    return ctypes.PyDLL(ctypes.pythonapi._name, handle=ctypes.pythonapi._handle)


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(suppress_errors=True)
    # Never freed: a worker thread may still be in the code while Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((linker, _libraries)))
    return linker


@functools.cache
def _c_function(name: str) -> int:
    """ORC would search the whole process, and take the first function of that name."""
    library = ctypes.pythonapi if name.startswith("Py") else _c_library()
    try:
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"this system's C library has no function {name!r}.") from None


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
