"""From a file to a skeleton and its arrays."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import ml_dtypes
import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper

from samediff.core.dtypes import STRING, Array, as_array, is_float, with_plain_booleans
from samediff.core.errors import FileError
from samediff.core.limits import count_file, count_unpacked, require_possible
from samediff.core.paging import Pager, Raw
from samediff.formats.companions import companion_part, companion_sha1
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.large_weights import split_model
from samediff.formats.onnx.protos import initializer_names, subgraphs_of
from samediff.formats.onnx.source import ModelSource, all_tensors, make_hollow, remember_elements
from samediff.formats.onnx.validation import require_distinct, require_text, require_within_limits
from samediff.formats.recognition import is_onnx
from samediff.graph.inference import located

# Given a stored value's name and tensor, the array to use in its place, if there is one.
Supply: TypeAlias = Callable[[str, TensorProto], Array | None]


def read_model(
    source: str | os.PathLike[str] | ModelProto, supply: Supply | None = None
) -> tuple[ModelSource, list[Array]]:
    """The skeleton, and the array of each stored value by number."""
    model, path, version, names_files = ModelProto(), None, None, False
    raw_data: dict[int, Raw] = {}
    if isinstance(source, ModelProto):
        model.CopyFrom(source)
    else:
        path = Path(source)
        with located(str(path)):
            version = _version_of(path)
            raw_data, names_files = _parse(model, path)
    if not model.HasField("graph"):
        raise FileError("it holds no graph, so it is cut short or no ONNX model.")
    require_text(model)
    require_within_limits(model)
    require_distinct("initializer", initializer_names(model.graph))
    if path and names_files:
        _require_checksums(model, path)
    arrays: list[Array] = []
    external = set()
    with Pager() as pager:
        for name, tensor in all_tensors(model.graph):
            if tensor.data_location == TensorProto.EXTERNAL:
                external.add(len(arrays))
            with located(f"tensor {name!r}"):
                data, given = (
                    raw_data.pop(len(arrays), None),
                    supply(name, tensor) if supply else None,
                )
                arrays.append(array_of(tensor, path, data, pager) if given is None else given)
            make_hollow(tensor, len(arrays) - 1)
            remember_elements(tensor, arrays[-1])
    if path and names_files:
        for tensor in _external_tensors(model):  # those that are no stored values
            tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, path), tensor.name))
        # A save replaces the model before its data, so this notices data of another save.
        if external and _version_of(path) != version:
            raise FileError("it was saved anew while its data were being read. Load it again.")
    # A message never gives back the memory of a field that was cleared; its copy does not have it.
    skeleton = ModelProto.FromString(model.SerializeToString())
    return ModelSource(skeleton, [None] * len(arrays), frozenset(external)), arrays


def _version_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _parse(model: ModelProto, path: Path) -> tuple[dict[int, Raw], bool]:
    """Fill `model`, but for the `raw_data` of large initializers.

    It returns those, and whether any tensor may name a data file.
    """
    try:
        with path.open("rb") as file:
            count_file(path)
            rest, raw_data = split_model(file)
        model.ParseFromString(rest)
    except (DecodeError, FileError):
        raise FileError("it is no ONNX model, or it is damaged or cut short.") from None
    return raw_data, b"location" in rest


def data_files_of(path: Path) -> set[Path]:
    """The real paths of the files in which `path` has its data, if it is an ONNX model."""
    if not os.path.isfile(path):
        return set()
    try:
        with path.open("rb") as file:
            if not (path.suffix.lower() == ".onnx" or is_onnx(file.read(3))):
                return set()
            file.seek(0)
            model = ModelProto.FromString(split_model(file, with_data=False)[0])
        locations = {_entries(tensor)["location"] for tensor in _external_tensors(model)}
        return {Path(os.path.realpath(path.parent / location)) for location in locations}
    except (OSError, DecodeError, FileError, TypeError, ValueError):
        return set()


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    """Initializers and attributes, at any depth, that name a data file."""

    def within(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
        for node in nodes:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
            for subgraph in subgraphs_of(node):
                yield from (*subgraph.initializer, *within(subgraph.node))

    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    return [t for t in (*model.graph.initializer, *within(nodes)) if "location" in _entries(t)]


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _require_checksums(model: ModelProto, path: Path) -> None:
    """ONNX's checksum is the SHA-1 of a whole data file. That of the tensor's part will do too."""
    of_file = functools.cache(functools.partial(companion_sha1, path))
    for tensor in _external_tensors(model):
        entries = _entries(tensor)
        stated, location = entries.get("checksum", "").lower(), entries["location"]
        if stated and stated != of_file(location):
            data = _external_data(tensor, path)
            if stated != hashlib.sha1(data, usedforsecurity=False).hexdigest():
                raise FileError(
                    f"its data file {location!r} fails the checksum that the model states. It is "
                    "damaged, or belongs to another model, so copy or download it again."
                )


def array_of(
    tensor: TensorProto,
    model: Path | None = None,
    data: Raw | None = None,
    pager: Pager | None = None,
) -> Array:
    """A tensor's elements. External data lie beside the file `model`; `data` are its raw ones."""
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_data(tensor, model, pager)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if data is None:
            return with_plain_booleans(as_array(numpy_helper.to_array(tensor)))
        dtype = dtype_from_onnx(tensor.data_type)
        is_plain = sys.byteorder == "little" and (dtype.kind != "V" or dtype.itemsize > 1)
        if is_plain:  # no message would hold 2 GB
            return with_plain_booleans(np.frombuffer(data, dtype).reshape(tensor.dims))
        packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
        return numpy_helper.to_array(packed)
    except (ValueError, TypeError, KeyError) as error:
        raise FileError(
            f"its data do not fit its type and its shape {list(tensor.dims)} ({error}). "
            "The file is damaged."
        ) from None


def _external_data(tensor: TensorProto, model: Path | None, pager: Pager | None = None) -> Raw:
    location, offset, size = place_of_data(tensor)
    if model is None:
        raise FileError(
            f"its data are in the file {location!r}, and a ModelProto has no folder to look in. "
            "Pass the model's path instead."
        )
    with companion_part(model, location, offset, size) as (file, size):
        return file.read(size) if pager is None else pager.read(file, size)


def place_of_data(tensor: TensorProto) -> tuple[str, int, int]:
    """The name of an external tensor's file, and the offset and size of its data in there."""
    entries = _entries(tensor)
    try:
        offset, size = int(entries.get("offset", 0)), int(entries.get("length", 0))
    except ValueError:
        raise FileError(f"the place of its data, {entries!r:.200}, is damaged.") from None
    return entries.get("location", ""), offset, size or raw_size(tensor)


def raw_size(tensor: TensorProto) -> int:
    """In bytes. Types that are narrower than one are packed."""
    dtype = dtype_from_onnx(tensor.data_type)
    bits = 8 * dtype.itemsize
    if dtype.kind == "V":
        bits = (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits
    return (math.prod(tensor.dims) * bits + 7) // 8


def dense_array(sparse: SparseTensorProto) -> Array:
    values, indices = array_of(sparse.values), array_of(sparse.indices)
    require_possible(tuple(sparse.dims))
    count_unpacked(abs(math.prod(sparse.dims)) * values.itemsize, "a sparse tensor")
    try:
        dense = np.full(tuple(sparse.dims), "" if values.dtype == STRING else 0, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        if flat.shape != values.shape or (flat < 0).any():
            raise ValueError("each value needs one index, from 0")
        dense.flat[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise FileError(f"a sparse tensor's indices do not fit its shape: {error}.") from None
    return dense
