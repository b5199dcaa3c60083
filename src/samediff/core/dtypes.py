"""Data types are NumPy dtypes, with the narrow floats and integers of ml_dtypes."""

import contextlib
import sys
from collections.abc import Sequence
from numbers import Number
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from samediff.core.errors import DataTypeError, FeedError
from samediff.core.sizes import SizeExpr

DataType: TypeAlias = np.dtype[Any]
DataTypeLike: TypeAlias = npt.DTypeLike
Array: TypeAlias = npt.NDArray[Any]

BOOL: DataType = np.dtype(np.bool_)
UINT8: DataType = np.dtype(np.uint8)
INT32: DataType = np.dtype(np.int32)
INT64: DataType = np.dtype(np.int64)
UINT64: DataType = np.dtype(np.uint64)
FLOAT16: DataType = np.dtype(np.float16)
BFLOAT16: DataType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DataType = np.dtype(np.float32)
FLOAT64: DataType = np.dtype(np.float64)
STRING: DataType = np.dtype(object)  # each element is a Python str

_COMMON = frozenset(map(type, (BOOL, INT32, INT64, FLOAT32, FLOAT64)))
_PLAIN = (list, tuple, str, bytes)
_FLAT = (str, bytes, bytearray, memoryview, range)
_MOST_AXES = 64  # NumPy's limit, which also ends the search of a list that holds itself


def as_dtype(spec: DataTypeLike) -> DataType:
    """The data type that a name, a Python type or a dtype stands for, in native byte order."""
    if type(spec) in _COMMON and spec.isnative:  # type: ignore[union-attr]
        return spec  # type: ignore[return-value]
    if isinstance(spec, str) and spec == "string":
        return STRING
    try:
        dtype = None if spec is None else np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind in "mM" or dtype.type is np.void:
        raise DataTypeError(
            f"{spec!r} is not a data type. Use a name such as 'float32', 'int64' or 'bool'."
        )
    if dtype.kind in "UST":
        return STRING
    return dtype if dtype.isnative else dtype.newbyteorder()


def dtype_name(dtype: DataType) -> str:
    """The name that `as_dtype` reads back."""
    return "string" if dtype == STRING else dtype.name


def is_float(dtype: DataType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_integer(dtype: DataType) -> bool:
    return dtype.kind in "iu" or (dtype.kind == "V" and "int" in dtype.name)


def is_half(dtype: DataType) -> bool:
    return dtype in (FLOAT16, BFLOAT16)


def working_type(dtype: DataType) -> DataType:
    """The type that arithmetic is carried out in: float32 for every narrower float."""
    return FLOAT32 if dtype.itemsize < 4 and is_float(dtype) else dtype


def extremes(dtype: DataType) -> tuple[float, float]:
    """The values that no other of this type is below, and above."""
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return int(limits.min), int(limits.max)
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def as_array(value: object, dtype: DataType | None = None) -> Array:
    """`value` as an array, cast to `dtype` if given, unless that changes an integer's value.

    Without a `dtype`, arrays keep their type and Python floats become float32.
    """
    if type(value) is int and dtype is not None and is_float(dtype) and abs(value) < 2**1023:
        value = float(value)  # a Python scalar takes the type, as nearly as it can
    _require_unmasked(value)
    try:
        has_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if has_only_dlpack else np.asanyarray(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise FeedError(f"a {type(value).__name__} cannot be read as an array: {error}") from None
    if type(array) is not np.ndarray:
        _require_unmasked(array)  # a netCDF variable, say, shows its mask only once it is read
        array = np.asarray(array)
    found = as_dtype(array.dtype)
    if found == STRING:
        # NumPy's own strings would drop a final NUL, and spell out a number.
        array = _as_strings(np.asarray(value, object) if isinstance(value, _PLAIN) else array)
    if dtype is None:
        dtype = FLOAT32 if found == FLOAT64 and not hasattr(value, "dtype") else found
    if array.dtype == dtype:
        return array
    if array.size and ((found == STRING) != (dtype == STRING) or found.kind == "c" != dtype.kind):
        raise DataTypeError(f"found {dtype_name(found)} values, but {dtype_name(dtype)} is needed.")
    with np.errstate(all="ignore"):
        if isinstance(value, _PLAIN) and found == FLOAT64 and dtype in (INT64, UINT64):
            # NumPy has read a list such as [2**63 + 1, 1] as floats, which have fewer digits.
            with contextlib.suppress(OverflowError, ValueError):
                if ((exact := np.array(value, dtype)).astype(FLOAT64) == array).all():
                    return exact
        cast = array.astype(dtype)
        changed = _changed_integers(array, cast)
    if changed is not None and changed.any():
        raise DataTypeError(
            f"{dtype.name} is needed, and cannot hold the value {array[changed].flat[0]}. "
            f"If it should be rounded, convert it first with astype('{dtype.name}')."
        )
    return cast


def _require_unmasked(value: object) -> None:
    """NumPy would read whatever lies under a mask. Nothing has one until `numpy.ma` is imported."""
    if type(value) is np.ndarray or "numpy.ma" not in sys.modules:
        return
    level, depth = [value], 0
    while level and depth <= _MOST_AXES:
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) and any(
            isinstance(x, np.ma.MaskedArray) and np.any(x.recordmask) for x in level
        ):
            raise FeedError(
                "some elements of a masked array are masked. Give them a value first, with "
                "filled(), or leave those examples out."
            )
        nested = {k for k in kinds if issubclass(k, Sequence) and not issubclass(k, _FLAT)}
        rows: list[Any] = [x for x in level if type(x) in nested] if nested else []
        level, depth = [item for row in rows for item in row], depth + 1


def with_plain_booleans(array: Array) -> Array:
    """A file may hold any byte for a boolean, and machine code counts on 0 or 1."""
    return np.asarray(array.view(np.uint8) != 0) if array.dtype == BOOL else array


def _changed_integers(array: Array, cast: Array) -> Array | None:
    """Where a cast to or from integers changed a value; None if it cannot have."""
    if is_integer(cast.dtype) or cast.dtype == BOOL:
        return np.asarray(cast != array)
    if (
        array.dtype.kind not in "iu"
        or cast.dtype.kind == "c"
        or (cast.dtype.kind == "f" and cast.itemsize > array.itemsize)
    ):
        return None
    return np.asarray(cast.astype(FLOAT64).astype(array.dtype) != array)


def _as_strings(array: Array) -> Array:
    strings = array.astype(object, copy=False)
    if all(isinstance(element, str) for element in strings.flat):
        return strings
    for size in (element for element in strings.flat if isinstance(element, SizeExpr)):
        size.refuse_as_number()
    return np.array([*map(_as_string, strings.flat)], STRING).reshape(array.shape)


def _as_string(element: object) -> str:
    if isinstance(element, np.ndarray) and not element.ndim:
        element = element.item()
    if isinstance(element, bytes):
        try:
            return element.decode()
        except UnicodeDecodeError:
            raise DataTypeError(f"found {element!r:.80}, which is no text in UTF-8.") from None
    if isinstance(element, Number):
        raise DataTypeError(
            f"found the number {element!r:.80} among strings or Python objects. "
            "Make an array of one data type first, such as np.array(values, 'float32')."
        )
    if not isinstance(element, str):
        raise DataTypeError(f"found {element!r}, which is no number, string or array.")
    return element
