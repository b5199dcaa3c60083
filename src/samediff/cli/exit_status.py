"""How a command ends: its exit status, and one message in place of a traceback."""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import typer

from samediff.cli.terminal import note
from samediff.core.errors import SameDiffError

STATUSES = (
    "The exit status is 0 on success, 1 after an error, 2 on bad usage, 130 on Ctrl-C and 141 if "
    "the reader closed the pipe. `diff` exits with 1 if the models differ, and 2 after an error."
)
_CLOSED_PIPE = 141  # as a shell reports a program that SIGPIPE ended


def exiting(command: Callable[..., int | None], failure: int = 1) -> Callable[..., None]:
    """The command, made to exit with the status that it returns, or with `failure`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        status = failure
        try:
            result = command(**arguments)
            sys.stdout.flush()  # while a closed pipe or a full disk can still be reported
            status = result or 0
        except BrokenPipeError:
            # Python flushes again as it exits, and would complain.
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            status = _CLOSED_PIPE
        except SameDiffError as error:
            note(f"{type(error).__name__}: {error}")
        except OSError as error:
            where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
            note(f"FileError: {where}{error.strerror or error}.")
        except Exception:  # a fault of ours, which a script must not take for a verdict
            note(traceback.format_exc().rstrip())
        raise typer.Exit(status)

    return run
