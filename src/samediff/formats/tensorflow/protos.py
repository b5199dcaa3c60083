"""TensorFlow's protocol buffers, and the arrays, shapes and attributes in them."""

from __future__ import annotations

import io
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from samediff.core.dtypes import STRING, Array, DataType, as_dtype, with_plain_booleans
from samediff.core.errors import FileError, UnsupportedError
from samediff.core.limits import count_file, count_unpacked, require_possible
from samediff.formats.varints import read_varint

try:
    import google_crc32c
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto import (
        attr_value_pb2,
        graph_pb2,
        meta_graph_pb2,
        tensor_shape_pb2,
        trackable_object_graph_pb2,
        types_pb2,
        variable_pb2,
    )
except ImportError as error:
    raise UnsupportedError(
        f"reading TensorFlow models needs the extra 'tensorflow' ({error}). "
        "Install its packages with: pip install tensorboard google-crc32c"
    ) from None

_Field = descriptor_pb2.FieldDescriptorProto


def _message(name: str, **fields: Any) -> Any:
    """A message class that tensorboard lacks. Fields are numbered from 1; a list marks repeats."""
    file = descriptor_pb2.FileDescriptorProto(
        name=f"samediff/{name}.proto", package="samediff", syntax="proto3"
    )
    message = file.message_type.add(name=name)
    for number, (field_name, kind) in enumerate(fields.items(), 1):
        field = message.field.add(name=field_name, number=number, label=_Field.LABEL_OPTIONAL)
        if isinstance(kind, list):
            field.label, (kind,) = _Field.LABEL_REPEATED, kind
        if isinstance(kind, int):
            field.type = kind
        else:
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind.DESCRIPTOR.full_name}"
            file.dependency.append(kind.DESCRIPTOR.file.name)
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name[name])


AttrValue: Any = attr_value_pb2.AttrValue
GraphDef: Any = graph_pb2.GraphDef
TrackableObjectGraph: Any = trackable_object_graph_pb2.TrackableObjectGraph
DOUBLE: int = types_pb2.DT_DOUBLE
VariableDef: Any = variable_pb2.VariableDef
SavedModel = _message(
    "SavedModel",
    saved_model_schema_version=_Field.TYPE_INT64,
    meta_graphs=[meta_graph_pb2.MetaGraphDef],
)
BundleHeader = _message("BundleHeader", num_shards=_Field.TYPE_INT32, endianness=_Field.TYPE_INT32)
# An extent without a length is the whole axis. Read as a list, that differs from a length of 0.
_Extent = _message("Extent", start=_Field.TYPE_INT64, length=[_Field.TYPE_INT64])
_Slice = _message("Slice", extent=[_Extent])
BundleEntry = _message(
    "BundleEntry",
    dtype=_Field.TYPE_INT32,
    shape=tensor_shape_pb2.TensorShapeProto,
    shard_id=_Field.TYPE_INT32,
    offset=_Field.TYPE_INT64,
    size=_Field.TYPE_INT64,
    crc32c=_Field.TYPE_FIXED32,
    slices=[_Slice],
)


def parsed(message_class: Any, data: bytes) -> Any:
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise _not_whole(message_class, "its protocol buffer is truncated or damaged") from None


def read_message(message_class: Any, path: Path) -> Any:
    """The message in a file, in its binary form or as text."""
    count_file(path)
    data = path.read_bytes()
    try:
        return parsed(message_class, data)
    except FileError:
        # The binary form can be valid UTF-8 too, but its field tags are control characters.
        if re.search(rb"[\0-\x08\x0e-\x1f]", data):
            raise
    try:
        return text_format.Parse(data.decode("utf-8-sig"), message_class())
    except (text_format.ParseError, RecursionError, UnicodeDecodeError) as error:
        raise _not_whole(message_class, f"as text, it goes wrong at {error!s:.200}") from None


def _not_whole(message_class: Any, reason: str) -> FileError:
    return FileError(f"it is no whole {message_class.DESCRIPTOR.name}: {reason}. Export it again.")


def checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as checkpoints store it."""
    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


# NumPy's name for each type, and the field that lists its values where they are not packed.
_TYPES = {
    "DT_FLOAT": ("float32", "float_val"),
    "DT_DOUBLE": ("float64", "double_val"),
    "DT_HALF": ("float16", "half_val"),
    "DT_BFLOAT16": ("bfloat16", "half_val"),
    "DT_INT8": ("int8", "int_val"),
    "DT_INT16": ("int16", "int_val"),
    "DT_INT32": ("int32", "int_val"),
    "DT_INT64": ("int64", "int64_val"),
    "DT_UINT8": ("uint8", "int_val"),
    "DT_UINT16": ("uint16", "int_val"),
    "DT_UINT32": ("uint32", "uint32_val"),
    "DT_UINT64": ("uint64", "uint64_val"),
    "DT_BOOL": ("bool", "bool_val"),
    "DT_STRING": ("string", "string_val"),
}


def _type_entry(number: int) -> tuple[str, str]:
    known = types_pb2.DataType.DESCRIPTOR.values_by_number.get(number)
    name = known.name.removesuffix("_REF") if known else f"number {number}"
    if name not in _TYPES:
        raise UnsupportedError(
            f"the data type {name} is not supported. Floats, integers, booleans and strings are."
        )
    return _TYPES[name]


def dtype_of(number: int) -> DataType:
    return as_dtype(_type_entry(number)[0])


def shape_of_proto(shape: Any) -> tuple[int, ...] | None:
    """-1 stands for an unknown size, and None for an unknown rank."""
    return None if shape.unknown_rank else tuple(max(dim.size, -1) for dim in shape.dim)


def text_of(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def full_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape_of_proto(shape)
    if sizes is None or -1 in sizes:
        raise FileError(f"a stored tensor cannot have the shape {sizes}. The file is damaged.")
    require_possible(sizes)
    return sizes


def string_lengths(stream: io.BytesIO, count: int) -> list[int]:
    """Packed strings begin with the length of each. Their bytes follow end to end."""
    return [read_varint(stream) for _ in range(count)]


def split_strings(data: bytes, count: int) -> list[bytes]:
    lengths = string_lengths(stream := io.BytesIO(data), count)
    if stream.tell() + sum(lengths) != len(data):
        raise FileError(f"{len(data)} bytes are not {count} strings. The file is damaged.")
    return [*map(stream.read, lengths)]


def array_from_bytes(data: bytes, dtype: DataType, shape: Any) -> Array:
    sizes = full_shape(shape)
    if dtype == STRING:
        texts = [*map(text_of, split_strings(data, math.prod(sizes)))]
        return np.array(texts, STRING).reshape(sizes)
    if len(data) != math.prod(sizes) * dtype.itemsize:
        raise FileError(f"{len(data)} bytes are no {dtype}{list(sizes)}. The file is damaged.")
    return with_plain_booleans(np.frombuffer(data, dtype).reshape(sizes))


def array_of(tensor: Any) -> Array:
    """A TensorProto's value. Where it lists too few elements, the last stands for the rest."""
    dtype, field = dtype_of(tensor.dtype), _type_entry(tensor.dtype)[1]
    if content := tensor.tensor_content:
        return array_from_bytes(content, dtype, tensor.tensor_shape)
    sizes, listed = full_shape(tensor.tensor_shape), list(getattr(tensor, field))
    if dtype == STRING:
        values = np.array([text_of(text) for text in listed] or [""], STRING)
    elif field == "half_val":
        values = np.array(listed or [0]).astype(np.uint16).view(dtype)
    else:
        values = np.array(listed or [0], np.int64 if field == "int_val" else dtype).astype(dtype)
    if len(listed) > max(math.prod(sizes), 1):
        raise FileError(f"{len(listed)} values do not fit {list(sizes)}. The file is damaged.")
    count_unpacked(math.prod(sizes) * dtype.itemsize, f"a constant of shape {list(sizes)}")
    array = np.full(sizes, values[-1], dtype)
    array.reshape(-1)[: len(values)] = values[: array.size]
    return array


_DECODERS: dict[str, Any] = {
    "s": text_of,
    "i": int,
    "f": float,
    "b": bool,
    "type": dtype_of,
    "shape": shape_of_proto,
    "tensor": array_of,
    "func": lambda function: function.name,
}


def attribute_value(attribute: Any) -> Any:
    """An AttrValue as a number, text, a data type, a shape, an array, or a tuple of those."""
    kind = attribute.WhichOneof("value")
    if kind in _DECODERS:
        return _DECODERS[kind](getattr(attribute, kind))
    return tuple(
        _DECODERS[field.name](item)
        for field, items in attribute.list.ListFields()
        for item in items
    )
