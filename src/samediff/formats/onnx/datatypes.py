"""ONNX's types, as ours and back."""

from __future__ import annotations

from onnx import TypeProto, helper

from samediff.core.dtypes import DataType, as_dtype
from samediff.core.errors import FileError, UnsupportedError
from samediff.core.sizes import fresh_size
from samediff.core.text import printable
from samediff.core.types import ListType, MapType, OptionalType, TensorType, ValueType


def dtype_from_onnx(number: int) -> DataType:
    try:
        return as_dtype(helper.tensor_dtype_to_np_dtype(number))
    except KeyError:
        raise FileError(f"{number} is not the number of an ONNX data type.") from None


def dtype_to_onnx(dtype: DataType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def type_from_onnx(proto: TypeProto) -> ValueType:
    """Each dynamic dimension gets a symbol of its own: in a file, equal names prove nothing."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            tensor = proto.tensor_type
            shape = tuple(
                size.dim_value
                if size.HasField("dim_value") and size.dim_value >= 0
                else fresh_size(printable(size.dim_param) or "?")
                for size in tensor.shape.dim
            )
            known = tensor.HasField("shape")
            return TensorType(dtype_from_onnx(tensor.elem_type), shape if known else None)
        case "sequence_type":
            # Files often declare the shape of one element, for a sequence whose elements differ.
            element = type_from_onnx(proto.sequence_type.elem_type)
            if isinstance(element, TensorType):
                return ListType(element.dtype)
            if isinstance(element, MapType) and not element.is_list:
                return MapType(element.key_dtype, element.dtype, is_list=True)
        case "map_type":
            element = type_from_onnx(proto.map_type.value_type)
            if isinstance(element, TensorType):
                return MapType(dtype_from_onnx(proto.map_type.key_type), element.dtype)
        case "optional_type":
            element = type_from_onnx(proto.optional_type.elem_type)
            if isinstance(element, TensorType | ListType):
                return OptionalType(element)
    raise UnsupportedError(
        f"its type is {' '.join(str(proto).split()) or 'missing'}, but only tensors, maps of "
        "scalars, sequences of those, and optional tensors and sequences of them are supported."
    )


def type_to_onnx(kind: ValueType) -> TypeProto:
    """The type with its fixed sizes, and the others left dynamic."""
    if isinstance(kind, TensorType):
        sizes = [size if isinstance(size, int) else None for size in kind.shape or ()]
        shape = None if kind.shape is None else sizes
        return helper.make_tensor_type_proto(dtype_to_onnx(kind.dtype), shape)
    if isinstance(kind, MapType):
        values = type_to_onnx(TensorType(kind.dtype, None))
        one = helper.make_map_type_proto(dtype_to_onnx(kind.key_dtype), values)
        return helper.make_sequence_type_proto(one) if kind.is_list else one
    if kind.element is None:
        return TypeProto()
    wrap = (
        helper.make_sequence_type_proto
        if isinstance(kind, ListType)
        else helper.make_optional_type_proto
    )
    return wrap(type_to_onnx(kind.element))
