"""ONNX Runtime's `OrtValue`: here a NumPy array, a list or None, under another interface."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from samediff.backends.allocation import array_at
from samediff.core.checks import shape_text
from samediff.core.dtypes import Array, DataType, as_dtype
from samediff.core.errors import ArgumentError, DataTypeError, ShapeError, UnsupportedError
from samediff.core.types import TensorType
from samediff.formats.onnx.datatypes import dtype_from_onnx, dtype_to_onnx
from samediff.session.descriptions import described_input
from samediff.session.errors import misuse

_DLPACK_CPU = (1, 0)


class OrtValue:
    """A value in the CPU's memory. It shares that with the array that it is made from."""

    def __init__(self, held: Any) -> None:
        self._held = held

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """An array that is not contiguous is copied."""
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise misuse(DataTypeError(f"a NumPy array is needed, not {numpy_obj!r:.60}."))
        return cls(np.require(numpy_obj, requirements=["C", "E"]))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, read as another type of the same size, such as bfloat16."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), _dtype(onnx_element_type)
        if array.itemsize != dtype.itemsize or array.dtype.hasobject:
            raise misuse(DataTypeError(f"{array.dtype} cannot be read as {dtype}: sizes differ."))
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Zeros, of a NumPy type or of ONNX's number for one."""
        require_cpu(device_type)
        return cls(np.zeros(_sizes(shape), _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """The memory of another library's tensor, or of a DLPack capsule."""
        if not hasattr(capsule := data, "__dlpack__"):
            data = SimpleNamespace(__dlpack__=lambda **_: capsule)
        array = np.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise misuse(ArgumentError("the tensor is not contiguous, so it cannot be shared."))
        return cls(array)

    def numpy(self) -> Array:
        """The tensor itself, and no copy."""
        if not isinstance(self._held, np.ndarray):
            raise misuse(DataTypeError("this OrtValue holds no tensor. Ask is_tensor() first."))
        return self._held

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrite the elements with as many others, of the same type."""
        old, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (old.dtype, old.size):
            raise misuse(ShapeError(f"{array_text(new)} cannot overwrite {array_text(old)}."))
        writable(old)[...] = new.reshape(old.shape)

    def shape(self) -> list[int]:
        """The tensor's sizes."""
        return list(self.numpy().shape)

    def data_type(self) -> str:
        """As in "tensor(float)" or "seq(tensor(int64))"."""
        if isinstance(self._held, list) and self._held:
            return f"seq({OrtValue(self._held[0]).data_type()})"
        if isinstance(self._held, dict):  # a row of `ZipMap`, the one op that gives maps
            key = "string" if isinstance(next(iter(self._held)), str) else "int64"
            return f"map({key},tensor(float))"
        return described_input("", TensorType(as_dtype(self.numpy().dtype), None)).type

    def element_type(self) -> int:
        """ONNX's number for the type of the elements."""
        if self.is_tensor_sequence() and self._held:
            return OrtValue(self._held[0]).element_type()
        return dtype_to_onnx(as_dtype(self.numpy().dtype))

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """That of the elements."""
        return self.numpy().nbytes

    def device_name(self) -> str:
        """Always "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """False for an empty optional, and for a bound output that no run has made yet."""
        return self._held is not None

    def is_tensor(self) -> bool:
        """Whether `numpy` has something to give."""
        return isinstance(self._held, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        """Whether it holds a list of tensors."""
        return isinstance(self._held, list) and all(isinstance(x, np.ndarray) for x in self._held)

    def is_sparse_tensor(self) -> bool:
        """Never."""
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def held_by(value: Any) -> Any:
    """What a value of ours or of the real package holds. Anything else is given back."""
    if isinstance(value, OrtValue):
        return value._held
    return value.numpy() if type(value).__name__ == OrtValue.__name__ else value


def tensor_in(value: Any) -> Array:
    if not isinstance(array := held_by(value), np.ndarray):
        raise misuse(DataTypeError(f"an OrtValue with a tensor is needed, not {value!r:.60}."))
    return array


def tensor_at(address: int, shape: Sequence[int], element_type: Any) -> Array:
    """Memory that the caller owns, and keeps alive."""
    sizes, dtype = _sizes(shape), _dtype(element_type)
    if not address and 0 not in sizes:
        raise misuse(ArgumentError("buffer_ptr is 0. Pass the address of the first element."))
    return array_at(int(address), sizes, dtype)


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    if len(src) != len(dst):
        raise misuse(ArgumentError(f"{len(src)} tensors cannot be copied into {len(dst)}."))
    for source, destination in zip(src, dst):
        destination.update_inplace(source)


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise misuse(UnsupportedError(f"samediff has no device {device_type!r}. Use 'cpu'."))


def writable(array: Array) -> Array:
    if not array.flags.writeable:
        raise misuse(ArgumentError("the array is read-only. Make the OrtValue from a copy."))
    return array


def array_text(array: Array) -> str:
    return f"{array.dtype}{shape_text(array.shape)}"


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise misuse(ShapeError(f"the shape {shape!r:.60} needs a number for each size."))
    return tuple(map(int, shape))


def _dtype(element_type: Any) -> DataType:
    is_onnx = isinstance(element_type, int)
    dtype = dtype_from_onnx(element_type) if is_onnx else as_dtype(element_type)
    # ONNX Runtime packs these into shared bytes, where NumPy gives each its own.
    is_packed = dtype.kind == "V" and dtype.itemsize == 1 and not dtype.name.startswith("float8")
    if is_packed or dtype.hasobject:
        raise misuse(UnsupportedError(f"memory cannot be read as {dtype}. Feed an array of it."))
    return dtype
