"""How commands print."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from samediff.core.text import printable, printable_lines


def examples(*commands: str) -> str:
    """The end of a help page. The backspace tells click to keep the lines as they are."""
    return "\b\nExamples:\n" + "\n".join(f"  samediff {command}" for command in commands)


def show(text: object = "") -> None:
    """Print a result."""
    print(printable_lines(text))


def note(text: str) -> None:
    print(printable_lines(text), file=sys.stderr)


@contextmanager
def working(task: str) -> Iterator[None]:
    """At a terminal, shows a spinner on stderr for the length of the block."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import console, live, spinner, text

    shown = spinner.Spinner("line", text.Text(printable(task)))
    with live.Live(
        shown, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ):
        yield


def print_table(rows: Iterable[Sequence[Any]], indent: str = "  ") -> None:
    """Aligned columns that are never cut short, so that names can be copied and searched for."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
