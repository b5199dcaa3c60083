"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, shape_inference
from onnx.checker import ValidationError

from samediff.core.dtypes import DataType
from samediff.core.sizes import Size, as_symbol
from samediff.core.types import ListType, MapType, OptionalType, TensorType, ValueType
from samediff.formats.onnx.datatypes import dtype_to_onnx, type_from_onnx
from samediff.formats.onnx.source import ModelSource
from samediff.graph.graph import Graph

_FIRST_WITH_DEFAULTS = 4  # before this IR version, every weight had to be listed as an input
_NO_VERSION = 2**63 - 1  # what ONNX Runtime gives for a model that has none


@dataclass(frozen=True)
class NodeArg:
    """A dynamic dimension is its name, or None. A sequence or an unranked tensor has shape []."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def described_model(graph: Graph) -> ModelMetadata:
    model = _file_of(graph)
    return ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.domain,
        model.doc_string,
        model.graph.doc_string,
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        dict(graph.metadata),
    )


def described_input(name: str, kind: ValueType) -> NodeArg:
    return NodeArg(name, _type_text(kind), _sizes(kind))


def described_outputs(graph: Graph, is_optimised: bool) -> list[NodeArg]:
    """A size that inference cannot fix keeps the file's word for it.

    Without optimisation only ONNX's own inference counts against a name in the file, as in ONNX
    Runtime. Exporters ask that way for the names that they have yet to replace.
    """
    model = _file_of(graph)
    if not is_optimised:
        with contextlib.suppress(shape_inference.InferenceError, ValidationError):
            model = shape_inference.infer_shapes(model, data_prop=True)
    declared = {y.name: y.type for y in model.graph.output if y.type.WhichOneof("value")}
    described = []
    for y in graph.outputs:
        kind = type_from_onnx(declared[y.name]) if y.name in declared else y.type
        theirs, ours = _sizes(kind), _sizes(y.type)
        if len(theirs) == len(ours):
            ours = [
                a if b is None or (is_optimised and isinstance(a, int)) else b
                for a, b in zip(ours, theirs)
            ]
        # skl2onnx declares float64 for the scores of trees, which are float32 by definition.
        text = _type_text(kind if kind.dtype == y.type.dtype else y.type)
        described.append(NodeArg(y.name, text, ours or theirs))
    return described


def inputs_with_defaults(graph: Graph) -> dict[str, ValueType]:
    """The initializers that the file also lists as inputs, which a feed may replace."""
    model = _file_of(graph)
    if model.ir_version < _FIRST_WITH_DEFAULTS:
        return {}
    stored = {tensor.name for tensor in model.graph.initializer}
    return {x.name: type_from_onnx(x.type) for x in model.graph.input if x.name in stored}


def _file_of(graph: Graph) -> ModelProto:
    return graph.source.model if isinstance(graph.source, ModelSource) else ModelProto()


def _type_text(kind: ValueType) -> str:
    if isinstance(kind, OptionalType):
        return f"optional({_type_text(kind.element or TensorType(kind.dtype, None))})"
    if isinstance(kind, ListType):
        return f"seq({_type_text(kind.element)})"
    tensor = f"tensor({_onnx_name(kind.dtype)})"
    if isinstance(kind, MapType):
        one = f"map({_onnx_name(kind.key_dtype)},{tensor})"
        return f"seq({one})" if kind.is_list else one
    return tensor


def _onnx_name(dtype: DataType) -> str:
    return str(TensorProto.DataType.Name(dtype_to_onnx(dtype))).lower()


def _sizes(kind: ValueType) -> list[int | str | None]:
    held = kind.element if isinstance(kind, OptionalType) else kind
    return list(map(size_as_declared, held.shape or ())) if isinstance(held, TensorType) else []


def size_as_declared(size: Size) -> int | str | None:
    if isinstance(size, int):
        return size
    symbol = as_symbol(size)
    return symbol.name if symbol and symbol.name != "?" else None
