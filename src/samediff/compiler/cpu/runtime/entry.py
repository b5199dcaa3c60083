"""Makes the runtime's entry a function that Python calls as directly as one written in C."""

import ctypes
import functools
from collections.abc import Callable
from typing import TypeAlias

from samediff.compiler.cpu.runtime import calls
from samediff.compiler.llvm.linking import address_of, python_api
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import Array

Entry: TypeAlias = Callable[[tuple[Array, ...], tuple[Array, ...]], int]

_METH_FASTCALL = 0x80

_python = python_api()
_python.PyCFunction_NewEx.restype = ctypes.py_object


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def entry_for(frame: Array, target: Target) -> Entry:
    definition = ctypes.byref(_definition(target))
    entry: Entry = _python.PyCFunction_NewEx(definition, ctypes.py_object(frame), None)
    return entry


@functools.cache
def _definition(target: Target) -> _PyMethodDef:
    definition = _PyMethodDef(b"run", address_of(calls.enter(target)), _METH_FASTCALL, None)
    _python.Py_IncRef(ctypes.py_object(definition))  # its functions read it even as they are freed
    return definition
