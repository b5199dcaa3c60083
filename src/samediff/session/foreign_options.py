"""The real package's `SessionOptions`, from a script that changes only its session's class."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import helper

from samediff.core.errors import ArgumentError, UnsupportedError
from samediff.session.errors import NATIVE_MODULE, also
from samediff.session.options import DATA_FOLDER, REFUSED_ENTRIES, SessionOptions

_ADVICE = "Use samediff.SessionOptions, or call samediff.replace_onnxruntime() first."


def converted(theirs: Any) -> SessionOptions:
    """All that can be read of them."""
    if not hasattr(theirs, "get_session_config_entry"):
        reason = f"sess_options cannot be {theirs!r:.60}. Pass a SessionOptions, and providers=."
        raise also(ArgumentError(reason), TypeError)
    names = (field.name for field in dataclasses.fields(SessionOptions) if field.init)
    ours = SessionOptions(**{n: getattr(theirs, n) for n in names if hasattr(theirs, n)})
    for key in (*REFUSED_ENTRIES, DATA_FOLDER):
        with contextlib.suppress(RuntimeError):  # there is no such entry
            ours._entries[key] = theirs.get_session_config_entry(key)
    return ours


def require_no_initializers(theirs: Any, names: Iterable[str]) -> None:
    """Those that were added cannot be read, but a copy of the options refuses their names."""
    package, native = sys.modules["onnxruntime"], sys.modules[NATIVE_MODULE]
    value = package.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    try:
        copy = _copy_of(theirs, native)
    except (AttributeError, TypeError, RuntimeError, native.Fail) as error:
        raise UnsupportedError(f"ONNX Runtime's options cannot be read. {_ADVICE}") from error
    for name in names:
        try:
            copy.add_initializer(name, value)
            copy.add_external_initializers([name], [value])
        except (RuntimeError, native.Fail, native.InvalidArgument):
            raise UnsupportedError(
                f"ONNX Runtime's options hold a value for {name!r}, and do not give it out. "
                + _ADVICE
            ) from None


def _copy_of(options: Any, native: Any) -> Any:
    """Only a session makes one. This one has no nodes, and is never initialised."""
    empty = helper.make_graph([], "empty", [], [])
    model = helper.make_model(empty, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    was_profiling, options.enable_profiling = options.enable_profiling, False  # it opens a file
    try:
        session = native.InferenceSession(options, model.SerializeToString(), False, False)
        return session.session_options
    finally:
        options.enable_profiling = was_profiling
