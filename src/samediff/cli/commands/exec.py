"""`samediff exec`: another program, with samediff in the place of ONNX Runtime."""

import os
import subprocess
import sys
from typing import Annotated

import typer

from samediff.core.errors import FileError, UnsupportedError


def execute(
    script: Annotated[str, typer.Argument(help="A Python script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    module: Annotated[bool, typer.Option("--module", "-m", help="As in python -m.")] = False,
) -> int:
    """Run a Python script in which `import onnxruntime` gives samediff.

    So it does in the Python processes that the script starts. The exit status is the script's.
    """
    from samediff.session.replacing import STAND_IN, holds_onnxruntime

    if not (module or os.path.exists(script)):
        raise FileError("there is no such script. For an installed module, pass -m.", script)
    folder = script if os.path.isdir(script) else os.path.dirname(os.path.realpath(script))
    if holds_onnxruntime(folder := os.getcwd() if module else folder):
        raise UnsupportedError(
            "Python looks here first, and would find another onnxruntime. Move that away, or call "
            "samediff.replace_onnxruntime() in the script.",
            folder,
        )
    command = [sys.executable, "-m" if module else "--", script, *(arguments or ())]
    path = os.pathsep.join(filter(None, [str(STAND_IN), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    if os.name == "nt":  # where a process cannot become another
        return subprocess.call(command, env=environment)
    return os.execve(sys.executable, command, environment)
