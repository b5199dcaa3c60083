"""ONNX Runtime's exception classes, and which of them each of samediff's errors also is."""

from __future__ import annotations

import functools
import sys
from typing import Any

from samediff.core.errors import (
    FeedError,
    FileError,
    IndexRangeError,
    OutOfMemoryError,
    SameDiffError,
    UnknownNameError,
    UnsupportedError,
)

NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"

Kind = type[Exception]


class Fail(SameDiffError):
    """A model could not be built, an op failed, or a run was terminated."""


class InvalidArgument(SameDiffError):
    """A name, a feed or an index is wrong."""


class NoSuchFile(SameDiffError):
    """Nothing is at the model's path."""


class InvalidProtobuf(SameDiffError):
    """A model is damaged."""


class InvalidGraph(SameDiffError):
    """A model breaks the rules of its format."""


class NotImplemented(SameDiffError):
    """An op or a setting is not supported."""


class RuntimeException(SameDiffError):
    """A run found no memory."""


class ModelLoadCanceled(SameDiffError):
    """The options' cancellation flag was set."""


class NeverRaised(SameDiffError):
    """Stands in `except` clauses for the classes about devices, providers and the C interface."""


def of_loading(error: SameDiffError) -> SameDiffError:
    """Where ONNX Runtime tells apart what is one kind of error here, it is of all those classes."""
    if isinstance(error, FileError):
        return also(error, InvalidProtobuf, InvalidGraph, InvalidArgument, Fail)
    if isinstance(error, UnsupportedError):
        return also(error, NotImplemented, InvalidGraph, Fail)
    return also(error, Fail, InvalidGraph)


def of_running(error: SameDiffError) -> SameDiffError:
    is_about_a_feed = isinstance(error, FeedError) or error.where.startswith("feed ")
    if is_about_a_feed or isinstance(error, UnknownNameError | IndexRangeError):
        return also(error, InvalidArgument)
    if isinstance(error, UnsupportedError):
        return also(error, NotImplemented)
    if isinstance(error, OutOfMemoryError):
        return also(error, RuntimeException, Fail)
    return also(error, Fail, InvalidArgument)


def misuse(error: SameDiffError) -> SameDiffError:
    """ONNX Runtime's values, bindings and options raise a plain RuntimeError."""
    return also(error, RuntimeError)


def also(error: SameDiffError, *kinds: Kind) -> SameDiffError:
    """A copy of `error` that an `except` clause for any of `kinds` catches too."""
    own = getattr(error, "_kinds", (type(error),))
    return _made((*kinds, *own), error.reason, error.where)


def _made(kinds: tuple[Kind, ...], reason: str, where: str) -> SameDiffError:
    # A script that changes only its session's class catches those of the real package.
    native = sys.modules.get(NATIVE_MODULE)
    theirs = (getattr(native, kind.__name__, kind) for kind in kinds)
    distinct: tuple[Any, ...] = tuple(dict.fromkeys((*kinds, *theirs)))
    error = _joined(distinct)(reason, where)
    error._kinds = kinds  # type: ignore[attr-defined]
    return error


@functools.cache
def _joined(kinds: tuple[Kind, ...]) -> type[SameDiffError]:
    def reduce(error: Any) -> tuple[Any, ...]:  # a worker process sends its errors back pickled
        return _made, (error._kinds, error.reason, error.where)

    ours = [kind for kind in kinds if issubclass(kind, SameDiffError)]
    others = [kind for kind in kinds if not any(issubclass(own, kind) for own in ours)]
    return type(ours[0].__name__, (*ours, *others), {"__module__": __name__, "__reduce__": reduce})
