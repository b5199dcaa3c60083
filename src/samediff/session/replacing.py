"""Puts samediff in the place of the package `onnxruntime`."""

import importlib
import sys
from pathlib import Path

from samediff.core.errors import UnsupportedError

# It holds a package of that name, with its metadata. Being first on the path is all that takes,
# and `multiprocessing` hands the path on to its workers.
STAND_IN = Path(__file__).with_name("stand_in")


def replace_onnxruntime() -> None:
    """From here on `import onnxruntime` gives samediff, whether or not the real one is installed.

    Call it before importing anything that imports onnxruntime. A second call does nothing.
    """
    if (imported := sys.modules.get("onnxruntime")) is None:
        sys.path.insert(0, str(STAND_IN))
        importlib.import_module("onnxruntime")  # so that no later change to the path matters
    elif not hasattr(imported, "__samediff_version__"):
        raise UnsupportedError(
            "onnxruntime is already imported, and its users would keep it. Call "
            "replace_onnxruntime() before other imports, or start the script with `samediff exec`."
        )
