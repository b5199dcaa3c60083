"""A node's attributes, as `OnnxOp` holds them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper

from samediff.core.dtypes import dtype_name
from samediff.core.errors import FileError, UnsupportedError
from samediff.core.types import ListType
from samediff.formats.onnx.datatypes import type_from_onnx
from samediff.formats.onnx.reading import array_of, dense_array
from samediff.formats.onnx.translations.sources import literal_op
from samediff.formats.onnx.validation import require_distinct


def attribute_values(
    attributes: Sequence[AttributeProto], op_type: str, opset: int, domain: str
) -> dict[str, Any]:
    """The value of each that is no graph. All must be of the kinds that the op declares."""
    require_distinct("attribute", [attribute.name for attribute in attributes])
    _require_kinds(attributes, _attribute_kinds(op_type, opset, domain))
    return {a.name: _value(a) for a in attributes if a.type != AttributeProto.GRAPH}


@functools.cache
def _attribute_kinds(op_type: str, opset: int, domain: str) -> dict[str, int]:
    if not onnx.defs.has(op_type, opset, domain):
        return {}
    declared: Any = onnx.defs.get_schema(op_type, opset, domain).attributes
    return {name: attribute.type.value for name, attribute in declared.items()}


def _require_kinds(attributes: Iterable[AttributeProto], kinds: Mapping[str, int]) -> None:
    for attribute in attributes:
        if (kind := kinds.get(attribute.name, attribute.type)) != attribute.type:
            found, wanted = (AttributeProto.AttributeType.Name(k) for k in (attribute.type, kind))
            raise FileError(f"its attribute {attribute.name!r} is {found}, but must be {wanted}.")


def _value(attribute: AttributeProto) -> Any:
    try:
        value = helper.get_attribute_value(attribute)
    except ValueError:
        value = None
    match attribute.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            return value
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return tuple(value)
        case AttributeProto.STRING:
            return value.decode(errors="replace")
        case AttributeProto.STRINGS:
            return tuple(item.decode(errors="replace") for item in value)
        case AttributeProto.TENSOR:
            return literal_op(array_of(value))
        case AttributeProto.SPARSE_TENSOR:
            return literal_op(dense_array(value))
        case AttributeProto.TYPE_PROTO:
            kind = type_from_onnx(value)
            return dtype_name(kind.dtype), isinstance(kind, ListType)
    raise UnsupportedError(f"its attribute {attribute.name!r} is of a kind that is not supported.")
