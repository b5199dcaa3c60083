"""A line on the terminal that says how far a long compilation has come, and goes when it ends."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

PATIENCE_SECONDS = 1.5
_SECONDS_PER_UPDATE = 0.1


class _Line:
    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self._width = terminal, 0
        self.start = time.monotonic()
        self.due = self.start + PATIENCE_SECONDS

    def show(self, text: str) -> None:
        if text or self._width:
            with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
                self._terminal.write(f"\r{text:{self._width}}\r")
                self._terminal.flush()
        self._width = len(text)


_line: ContextVar[_Line | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """A program that has put something else in the place of stderr draws the terminal itself."""
    terminal = sys.stderr
    is_wanted = os.environ.get("SAMEDIFF_PROGRESS") != "0" and _line.get() is None
    if not (is_wanted and terminal is sys.__stderr__ and _is_terminal(terminal)):
        yield
        return
    token = _line.set(line := _Line(sys.stderr))
    try:
        yield
    finally:
        _line.reset(token)
        line.show("")


def report(stage: str, done: int = 0, total: int = 0) -> None:
    if (line := _line.get()) is not None and (now := time.monotonic()) >= line.due:
        line.due, count = now + _SECONDS_PER_UPDATE, f" {done}/{total}" if total else ""
        line.show(f"samediff is compiling ({now - line.start:.0f} s): {stage}{count}")


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not stream.closed and stream.isatty()
