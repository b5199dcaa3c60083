"""SciPy, which only a few rare ops need, and so may be absent."""

import importlib
from typing import Any

from samediff.core.errors import UnsupportedError


def scipy_function(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"scipy.{module}"), name)
    except ImportError:
        raise UnsupportedError("this needs SciPy. Run: pip install 'samediff[scipy]'") from None
