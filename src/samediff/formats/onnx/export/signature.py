"""The inputs and outputs that a written model declares."""

from __future__ import annotations

from collections.abc import Sequence, Set

from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from samediff.core.errors import UnsupportedError
from samediff.core.sizes import Size, Symbol, as_symbol
from samediff.core.types import ListType, TensorType, ValueType
from samediff.formats.onnx.datatypes import dtype_to_onnx, type_from_onnx, type_to_onnx
from samediff.formats.onnx.export.edits import contradicts, declared_type
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable


def write_signature(
    model: ModelProto,
    graph: Graph,
    needed: Sequence[SDVariable],
    original: GraphProto,
    is_unedited: bool,
    outdated: Set[SDVariable],
) -> None:
    """Declare what the `original` did wherever that still holds, and otherwise what we infer."""
    proto = model.graph
    declared: dict[str, ValueInfoProto] = {x.name: x for x in (*original.output, *original.input)}
    outputs = list(dict.fromkeys(graph.outputs))
    # A caller of the original feeds all its inputs, also one that it makes no use of.
    is_drop_in = [y.name for y in outputs] == [y.name for y in original.output]
    inputs = [x for x in graph.inputs if x in needed or (is_drop_in and x.name in declared)]
    is_narrowed = any(_narrows(x, declared.get(x.name)) for x in inputs)
    if is_narrowed and not is_unedited:
        declared = {}  # new nodes may rely on a size that the original left dynamic
    symbols = {symbol for x in inputs for symbol in x.type.symbols}

    def holds(x: SDVariable, info: ValueInfoProto) -> bool:
        if is_unedited:  # types that we inferred for other inputs say nothing against it
            return is_narrowed or not contradicts(x.type, info)
        return x not in outdated and _agrees(x.type, info)

    def value(x: SDVariable) -> ValueInfoProto:
        if x.name in declared and holds(x, declared[x.name]):
            return declared[x.name]
        info = _inferred(x, symbols)
        if is_narrowed and declared and x not in inputs:  # its sizes are those for other inputs
            for size in info.type.tensor_type.shape.dim:
                size.Clear()
        return info

    listed = {x.name: value(x) for x in inputs}
    for name in (name for name, info in listed.items() if _lacks_rank(info)):
        raise UnsupportedError(
            f"ONNX needs the rank of each input, and {name!r} has none. Give the placeholder a "
            "shape, or pass shapes= to load. None leaves a size dynamic."
        )
    # Older files list their weights among the inputs too.
    for tensor in proto.initializer:
        if tensor.name in {x.name for x in original.input}:
            listed[tensor.name] = helper.make_tensor_value_info(
                tensor.name, tensor.data_type, tensor.dims
            )
    order = {x.name: place for place, x in enumerate(original.input)}
    proto.input.extend(sorted(listed.values(), key=lambda x: order.get(x.name, len(order))))
    proto.output.extend(map(value, outputs))
    if is_unedited:
        present = {name for node in proto.node for name in node.output}
        present.update(tensor.name for tensor in proto.initializer)
        notes = (info for info in original.value_info if info.name in present)
        proto.value_info.extend(x for x in notes if x.name not in graph or holds(graph[x.name], x))


def _inferred(x: SDVariable, symbols: set[Symbol]) -> ValueInfoProto:
    if isinstance(x.type, ListType):
        return helper.make_value_info(x.name, type_to_onnx(ListType(x.dtype)))
    if x.shape is None:
        return helper.make_value_info(x.name, type_to_onnx(x.type))
    shape = [_declared_size(size, symbols) for size in x.shape]
    return helper.make_tensor_value_info(x.name, dtype_to_onnx(x.dtype), shape)


def _declared_size(size: Size, symbols: set[Symbol]) -> int | str | None:
    if isinstance(size, int):
        return size
    symbol = as_symbol(size)
    return symbol.name if symbol and symbol in symbols and symbol.name != "?" else None


def _lacks_rank(value: ValueInfoProto) -> bool:
    return value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape")


def _agrees(kind: ValueType, declared: ValueInfoProto) -> bool:
    """Whether the declaration fits what we know, and has a rank if we do."""
    theirs = declared_type(declared)
    has_rank = isinstance(kind, TensorType) and kind.shape is not None
    return not (
        theirs is None or contradicts(kind, declared) or (has_rank and _lacks_rank(declared))
    )


def _narrows(x: SDVariable, declared: ValueInfoProto | None) -> bool:
    """Whether `x` fixes a size that was declared otherwise, or left open."""
    if declared is None or x.shape is None:
        return False
    shape = getattr(type_from_onnx(declared.type), "shape", None)
    if shape is None or len(shape) != x.ndim:
        return True
    return any(isinstance(ours, int) and ours != theirs for ours, theirs in zip(x.shape, shape))
