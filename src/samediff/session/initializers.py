"""The stored values that a session's options supply in place of the file's."""

from __future__ import annotations

from pathlib import Path

from onnx import TensorProto

from samediff.core.checks import shape_text
from samediff.core.dtypes import Array
from samediff.core.errors import FileError, ShapeError, UnknownNameError, UnsupportedError
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.reading import array_of, place_of_data
from samediff.graph.declarations import owned_array
from samediff.graph.graph import Graph
from samediff.session.options import DATA_FOLDER, SessionOptions
from samediff.session.values import array_text


class SuppliedInitializers:
    """Asked for each tensor as the file is read, so before anything is derived from its value."""

    def __init__(self, options: SessionOptions) -> None:
        self._arrays = options._external_initializers | options._initializers
        self._required = options._external_initializers.keys()
        self._files, self._folder = options._files, options._entries.get(DATA_FOLDER)
        self._seen: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._arrays or self._files or self._folder)

    def __call__(self, name: str, tensor: TensorProto) -> Array | None:
        self._seen.add(name)
        if name in self._arrays:
            return _fitting(self._arrays[name], tensor)
        if tensor.data_location != TensorProto.EXTERNAL:
            return None
        location, offset, size = place_of_data(tensor)
        if (file := self._files.get(Path(location))) is None:
            return array_of(tensor, Path(self._folder, "model")) if self._folder else None
        if not 0 <= offset <= offset + size <= len(file):
            raise FileError(f"its data end at byte {offset + size}, beyond those of {location!r}.")
        inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type)
        return array_of(inline, None, bytes(file[offset : offset + size]))

    def require_used(self, graph: Graph) -> None:
        """Models may share options, so an added initializer need not be in this one."""
        for name in self._arrays.keys() - self._seen:
            if name in self._required:
                raise UnknownNameError.among("initializer", name, sorted(self._seen))
            if name in graph and graph[name].weight is not None:
                raise UnsupportedError(f"{name!r} is stored in a form that cannot be replaced.")


def _fitting(array: Array, tensor: TensorProto) -> Array:
    dtype, shape = dtype_from_onnx(tensor.data_type), tuple(tensor.dims)
    if (array.dtype, array.shape) != (dtype, shape):
        raise ShapeError(
            f"the options give {array_text(array)}, but it must be {dtype}{shape_text(shape)}."
        )
    return owned_array(array, dtype)
