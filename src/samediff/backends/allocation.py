"""Memory for generated code, which NumPy owns."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import Array, DataType
from samediff.core.errors import OutOfMemoryError

_ALIGNMENT = 64


def empty(shape: Sequence[int], dtype: DataType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(
            f"there is no memory for {dtype}{shape_text(shape)}. Try a smaller batch or input."
        ) from None


def aligned_bytes(count: int) -> Array:
    """Memory that starts on a cache line, so that no vector straddles two."""
    memory = empty([count + _ALIGNMENT], np.dtype(np.uint8))
    return memory[-memory.ctypes.data % _ALIGNMENT :][:count]


def array_at(address: int, shape: tuple[int, ...], dtype: DataType) -> Array:
    """A view of memory that something else keeps alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {"data": (address, False), "shape": shape, "typestr": f"V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)
