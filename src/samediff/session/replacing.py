"""Puts samediff in the place of the package `onnxruntime`."""

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from samediff.core.errors import UnsupportedError

# It holds a package of that name, with its metadata. Being ahead on the path is all it takes,
# and `multiprocessing` hands the path on to its workers.
STAND_IN = Path(__file__).with_name("stand_in")


def replace_onnxruntime() -> None:
    """From here on `import onnxruntime` gives samediff, whether or not the real one is installed.

    Call it before importing anything that imports onnxruntime. A second call does nothing.
    """
    if (imported := sys.modules.get("onnxruntime")) is None:
        # Scripts take the first entry for their own folder, so it stays first if it can.
        sys.path.insert(0 if any(map(holds_onnxruntime, sys.path[:1])) else 1, str(STAND_IN))
        sys.modules.pop("onnxruntime", None)  # None there forbids the import
        importlib.import_module("onnxruntime")  # so that no later change to the path matters
    elif not hasattr(imported, "__samediff_version__"):
        raise UnsupportedError(
            "onnxruntime is already imported, and its users would keep it. Call "
            "replace_onnxruntime() before other imports, or start the script with `samediff exec`."
        )


def holds_onnxruntime(folder: str) -> bool:
    spec = PathFinder.find_spec("onnxruntime", [folder])
    return spec is not None and spec.origin is not None
