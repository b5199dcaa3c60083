"""From a file to a skeleton and its arrays."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper

from samediff.core.dtypes import Array, as_array
from samediff.core.errors import FileError
from samediff.formats.onnx.source import ModelSource, all_tensors, make_hollow, subgraphs_of
from samediff.graph.inference import located


def read_model(source: str | os.PathLike[str] | ModelProto) -> tuple[ModelSource, list[Array]]:
    """The skeleton, and the array of each stored value by number."""
    model, folder = ModelProto(), None
    if isinstance(source, ModelProto):
        model.CopyFrom(source)
    else:
        path = Path(source)
        folder = path.absolute().parent
        with located(str(path)):
            _parse(model, path)
    if not model.HasField("graph"):
        raise FileError("it holds no graph, so it is no ONNX model.", str(source)[:200].strip())
    arrays, external = [], set()
    for name, tensor in all_tensors(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            external.add(len(arrays))
        with located(f"tensor {name!r}"):
            arrays.append(array_of(tensor, folder))
        make_hollow(tensor, len(arrays) - 1)
    if folder is not None:
        for nodes in (model.graph.node, *(function.node for function in model.functions)):
            _read_attributes(nodes, folder)
    # A message never gives back the memory of a field that was cleared; its copy does not have it.
    skeleton = ModelProto.FromString(model.SerializeToString())
    return ModelSource(skeleton, external=frozenset(external)), arrays


def _parse(model: ModelProto, path: Path) -> None:
    try:
        model.ParseFromString(path.read_bytes())
    except OSError as error:
        raise FileError(f"it cannot be read: {error.strerror}. Check the path.") from None
    except DecodeError:
        raise FileError("it is no ONNX model, or it is damaged or cut short.") from None


def _read_attributes(nodes: Iterable[NodeProto], folder: Path) -> None:
    """Bring in the external data of tensors that are attributes, and so no stored values."""
    for node in nodes:
        for attribute in node.attribute:
            if any(entry.key == "location" for entry in attribute.t.external_data):
                _read_external(attribute.t, folder)
        for subgraph in subgraphs_of(node):
            _read_attributes(subgraph.node, folder)


def array_of(tensor: TensorProto, folder: Path | None = None) -> Array:
    """A tensor's elements. `folder` is where its external data may lie."""
    if tensor.data_location == TensorProto.EXTERNAL:
        # In a message of its own, so that the bytes are freed with it and not with the model.
        tensor = TensorProto.FromString(tensor.SerializeToString())
        _read_external(tensor, folder)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return as_array(numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError) as error:
        raise FileError(
            f"its data do not fit its type and its shape {list(tensor.dims)} ({error}). "
            "The file is damaged."
        ) from None


def _read_external(tensor: TensorProto, folder: Path | None) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if folder is None:
        raise FileError(
            f"its data are in the file {location!r}, and a ModelProto has no folder to look in. "
            "Pass the model's path instead."
        )
    try:
        path = _data_file(folder, location)
        offset, size = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(f"it has {size} bytes, not {length} from byte {offset}")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, ValueError) as error:
        raise FileError(
            f"its data cannot be read from {location!r}: {getattr(error, 'strerror', error)}. "
            f"Put the complete file beside the model, in {folder}."
        ) from None
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _data_file(folder: Path, location: str) -> Path:
    path = (folder / location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise FileError(
            f"its data file {location!r} lies outside the model's folder, {folder}, so it is "
            "refused. Copy the file there; a link will not do."
        )
    if path.exists() and not path.is_file():
        raise ValueError("it is no ordinary file")
    return path


def dense_array(sparse: SparseTensorProto) -> Array:
    values, indices = array_of(sparse.values), array_of(sparse.indices)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise FileError(f"a sparse tensor's indices do not fit its shape: {error}.") from None
    return dense
