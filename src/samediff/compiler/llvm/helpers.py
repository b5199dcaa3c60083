"""The threads that call llvmlite, which the main thread must not.

Ctrl-C is raised there at any point. Inside llvmlite it would be lost in a finaliser, or leave the
library's lock held for good.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# LLVM's passes recurse, and expect as much stack as a main thread has.
_STACK_BYTES = 2**23
# On Windows no signal ends a wait.
_SECONDS_PER_WAIT = 0.1


class Helpers:
    """When its block ends, for whatever reason, `is_over` is set and no helper is at work.

    It waits on locks of its own, since an interrupted `Thread.join` marks the thread as ended.
    """

    def __init__(self) -> None:
        self.is_over = False
        self._busy: list[threading.Lock] = []
        self._unfinished: list[threading.Lock] = []
        self._errors: list[BaseException] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_over = True
        for busy in self._busy:
            with busy:
                pass

    def start(self, work: Callable[[], None], count: int) -> None:
        """As many as can start, which during Python 3.12's exit is none."""
        # Python has one stack size for all new threads, so the user's is put back at once.
        usual = threading.stack_size(_STACK_BYTES)
        try:
            with contextlib.suppress(RuntimeError):
                for _ in range(count):
                    self._busy.append(busy := threading.Lock())
                    (unfinished := threading.Lock()).acquire()
                    threading.Thread(target=self._run, args=(work, busy, unfinished)).start()
                    self._unfinished.append(unfinished)
        finally:
            threading.stack_size(usual)

    def finish(
        self, work: Callable[[], None], count: int, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Run `work` on so many helpers or, if none can start, here. It raises what they raise."""
        self.start(work, count)
        if not self._unfinished:
            work()
        for unfinished in self._unfinished:
            meanwhile()
            while not unfinished.acquire(timeout=_SECONDS_PER_WAIT):
                meanwhile()
        if self._errors:
            raise self._errors.pop()

    def _run(
        self, work: Callable[[], None], busy: threading.Lock, unfinished: threading.Lock
    ) -> None:
        try:
            with busy:
                if not self.is_over:
                    work()
        except BaseException as error:
            self._errors.append(error)
        finally:
            unfinished.release()


def off_main_thread(function: Callable[P, T]) -> Callable[P, T]:
    """For a short function, since Ctrl-C waits for its end."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        results: list[T] = []
        with Helpers() as helpers:
            helpers.finish(lambda: results.append(function(*args, **kwargs)), 1)
        return results[0]

    return call
