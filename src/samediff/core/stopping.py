"""Lets another thread stop a run, as Ctrl-C does only for the main one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from samediff.core.errors import SameDiffError

_condition: ContextVar[Callable[[], bool] | None] = ContextVar("stopping", default=None)


class StoppedError(SameDiffError):
    """The condition of `stopping_when` came true."""


@contextmanager
def stopping_when(condition: Callable[[], bool]) -> Iterator[None]:
    """It is asked before and after the block, and now and then by each run within it."""
    token = _condition.set(condition)
    try:
        stop_if_asked()
        yield
        stop_if_asked()
    finally:
        _condition.reset(token)


def stop_if_asked() -> None:
    if (condition := _condition.get()) is not None and condition():
        raise StoppedError("the run was stopped.")
