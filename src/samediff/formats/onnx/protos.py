"""What ONNX's messages say, where it takes more than reading a field."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    helper,
)

FunctionKey: TypeAlias = tuple[str, str, str]


def domain_of(proto: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def function_key(proto: NodeProto | FunctionProto) -> FunctionKey:
    """What a call and the function that it calls have in common."""
    name = proto.op_type if isinstance(proto, NodeProto) else proto.name
    return domain_of(proto), name, proto.overload


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    if not (attributes := node.attribute):  # going through a repeated field ends in an exception
        return []
    return [attribute.g for attribute in attributes[:] if attribute.HasField("g")]


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs_of(node):
            yield from nested_nodes(graph.node)


def keep_only(field: Any, is_kept: Callable[[Any], bool]) -> None:
    """Of a repeated field."""
    for position in reversed(range(len(field))):
        if not is_kept(field[position]):
            del field[position]


def drop_uncalled_functions(model: ModelProto) -> None:
    """Their domains go too, unless a node is left in one."""
    functions = {function_key(function): function for function in model.functions}
    used: set[FunctionKey] = set()
    pending = [model.graph.node] if functions else []
    while pending:
        new = set(map(function_key, nested_nodes(pending.pop()))) - used
        pending += [functions[key].node for key in new if key in functions]
        used |= new
    keep_only(model.functions, lambda function: function_key(function) in used)
    unused = {key[0] for key in functions} - {key[0] for key in used} - {""}
    keep_only(model.opset_import, lambda entry: entry.domain not in unused)


def with_scalar_counters(body: GraphProto) -> GraphProto:
    """A loop's body. ONNX Runtime passes a vector where its count or condition is declared one."""
    if not (vectors := [i for i, x in enumerate(body.input[:2]) if x.type.tensor_type.shape.dim]):
        return body
    result, one = GraphProto(), helper.make_tensor("", TensorProto.INT64, [1], [1])
    result.CopyFrom(body)
    for i in vectors:
        name = body.input[i].name
        scalar, shape = f"{name} as a scalar", f"{name}'s shape"
        result.input[i].name = scalar
        result.node.insert(0, helper.make_node("Reshape", [scalar, shape], [name]))
        result.node.insert(0, helper.make_node("Constant", [], [shape], value=one))
    return result


def initializer_names(graph: GraphProto) -> list[str]:
    tensors = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    return [tensor.name for tensor in tensors]


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Of several versions of one domain, the highest holds."""
    return dict(sorted((domain_of(entry), entry.version) for entry in imports))


def opsets_meant(model: ModelProto) -> dict[str, int]:
    """Files from before there were opsets are at the first."""
    return ({"": 1} if model.ir_version in (1, 2) else {}) | opsets_of(model.opset_import)


def listed(names: Iterable[str]) -> list[str]:
    """Inputs or outputs, without those left out at the end."""
    names = list(names)
    while names and not names[-1]:
        names.pop()
    return names


def describe(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"
