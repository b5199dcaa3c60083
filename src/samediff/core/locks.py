"""Locks that a forked child finds free, and what they guard whole."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# Long enough for a sleeping thread to wake up and take a lock that is free.
_WAKING_SECONDS = 0.0002


class Lock:
    """Re-entrant. A fork waits until no other thread holds it, and a copy is a new lock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._claims: set[object] = set()
        _living.add(weakref.ref(self, _living.discard))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @contextmanager
    def held(self) -> Iterator[None]:
        claim = object()
        try:
            self._claims.add(claim)
            with self._lock:
                yield
        finally:
            self._claims.discard(claim)

    def held_after_others(self) -> threading.RLock:
        """For a caller in a tight loop, which would have the lock back before another woke up."""
        if self._claims:
            time.sleep(_WAKING_SECONDS)
        return self._lock


class GraphLock(Lock):
    """Held to edit a graph, to compile it, and to write its weights or make other forms of them.

    A run that only reads does without it, and asks afterwards whether `updates` has moved.
    """

    def __init__(self) -> None:
        super().__init__()
        # How many runs have begun that overwrite weights in place.
        self.updates = 0


_living: set[weakref.ref[Lock]] = set()
# Held inside LLVM, whose own locks a child could never take. Its holder waits for no other lock.
LLVM_LOCK = Lock()

_forking = threading.RLock()
_held_for_fork = ExitStack()


def _before_fork() -> None:
    _held_for_fork.enter_context(_forking)
    for lock in sorted(_locks(), key=lambda lock: lock is LLVM_LOCK):
        _held_for_fork.enter_context(lock.held())


def _after_fork() -> None:
    _held_for_fork.pop_all().close()  # emptied first, since the next fork may be waiting


def _after_fork_in_child() -> None:
    for lock in _locks():
        lock._claims.clear()
    _after_fork()


def _locks() -> list[Lock]:
    return [lock for reference in list(_living) if (lock := reference()) is not None]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
