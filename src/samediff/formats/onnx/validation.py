"""What must hold of a whole ONNX model before any of it is translated."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from onnx import FunctionProto, ModelProto, NodeProto

from samediff.core.errors import FileError
from samediff.core.limits import require_modest_inlining, require_shallow
from samediff.formats.onnx.protos import FunctionKey, function_key, subgraphs_of

_LOOPS = {"Loop", "Scan", "SequenceMap"}
# Nothing reads these, and old tools wrote them in any encoding.
_PROSE = {"doc_string", "producer_name", "producer_version", "denotation", "value_info"}


def require_text(message: Any) -> None:
    """Where a string is not UTF-8, protobuf gives bytes instead of an error."""
    pending = [message]
    while pending:
        for field, value in pending.pop().ListFields():
            if (holds := _holds(field)) == "messages":
                pending += [value] if hasattr(value, "ListFields") else value
            elif holds == "text" and type(value) is not str:
                for item in [value] if isinstance(value, bytes) else value:
                    if isinstance(item, bytes):
                        raise FileError(
                            f"the {field.name} {item!r:.60} is not UTF-8. It is damaged."
                        )


@functools.cache
def _holds(field: Any) -> str | None:
    kinds = {field.TYPE_STRING: "text", field.TYPE_MESSAGE: "messages"}
    return None if field.name in _PROSE else kinds.get(field.type)


def require_distinct(kind: str, names: list[Any]) -> None:
    if len(set(names)) < len(names):
        ((name, _),) = Counter(names).most_common(1)
        raise FileError(f"the {kind} {name!r} is given twice, so it is not clear which one holds.")


def require_assigned_once(given: Iterable[str], nodes: Iterable[NodeProto]) -> None:
    require_distinct("value", [*given, *(name for node in nodes for name in node.output if name)])


class _Extent(NamedTuple):
    """Of some nodes, with every call inlined."""

    nodes: int = 0
    depth: int = 0
    loops: int = 0


def require_within_limits(model: ModelProto) -> None:
    """Each function is measured once, so this is quick however many nodes they stand for."""
    require_distinct("function", list(map(function_key, model.functions)))
    functions = {function_key(function): function for function in model.functions}
    measured: dict[FunctionKey, _Extent] = {}
    written = 0

    def of_function(function: FunctionProto, depth: int) -> _Extent:
        if (key := function_key(function)) not in measured:
            measured[key] = _Extent(-1)
            measured[key] = of_nodes(function.node, depth)
        elif measured[key].nodes < 0:
            raise FileError(f"the function {function.name!r} calls itself, which ONNX forbids.")
        return measured[key]

    def of_node(node: NodeProto, depth: int) -> _Extent:
        function, graphs = functions.get(function_key(node)), subgraphs_of(node)
        if function is None and not graphs:
            return _Extent(1)
        own = _joined([of_nodes(graph.node, depth + 1) for graph in graphs])
        if function is None:
            return _Extent(1 + own.nodes, 1 + own.depth, (node.op_type in _LOOPS) + own.loops)
        # Any node of a function may refer to a graph that the call passes.
        body = of_function(function, depth + 1)
        count = 1 + body.nodes * (1 + own.nodes)
        return _Extent(count, 1 + body.depth + own.depth, body.loops + own.loops)

    def of_nodes(nodes: Iterable[NodeProto], depth: int) -> _Extent:
        nonlocal written
        require_shallow(depth)
        extents = [of_node(node, depth) for node in nodes]
        written += len(extents)
        return _joined(extents)

    whole = of_nodes(model.graph.node, 0)
    require_shallow(whole.depth, whole.loops)
    require_modest_inlining(written, whole.nodes)


def _joined(extents: list[_Extent]) -> _Extent:
    counts, depths, loops = zip(_Extent(), *extents)
    return _Extent(sum(counts), max(depths), max(loops))
