"""What `samediff inspect` says of a graph, as plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

from samediff.core.dtypes import dtype_name
from samediff.core.types import TensorType
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.viewing.arithmetic import Count, MultiplyAdds
from samediff.viewing.facts import element_count, op_label, trainable_weights
from samediff.viewing.sizes import PlainSizes, readable


def report(graph: Graph) -> dict[str, Any]:
    sizes = PlainSizes(graph)
    multiply_adds = MultiplyAdds(graph)
    counts = {node: multiply_adds(node) for node in graph.nodes if node.inputs}
    labels = {node: op_label(node) for node in counts}
    weights = trainable_weights(graph)
    trained = set(weights)
    constants = [x for x in graph.variables if x.weight is not None and x not in trained]

    def tensor(x: SDVariable) -> dict[str, Any]:
        kind = sizes.type(x.type)
        dims = kind.shape if isinstance(kind, TensorType) else None
        shape = None if dims is None else list(map(readable, dims))
        return {"name": x.name, "type": str(kind), "dtype": dtype_name(x.dtype), "shape": shape}

    def stored(variables: list[SDVariable]) -> dict[str, Any]:
        return {
            "elements": sum(map(element_count, variables)),
            "bytes": sum(element_count(x) * x.dtype.itemsize for x in variables),
            "tensors": list(map(tensor, variables)),
        }

    return {
        "inputs": list(map(tensor, graph.inputs)),
        "outputs": list(map(tensor, graph.outputs)),
        "ops": [
            {"op": op, "count": count}
            | _figures(Count.sum(counts[node] for node in counts if labels[node] == op))
            for op, count in Counter(labels.values()).most_common()
        ],
        **_figures(Count.sum(counts.values())),
        "weights": stored(weights),
        "constants": stored(constants),
        "nodes": [
            {
                "name": node.name,
                "op": labels[node],
                "inputs": [x.name for x in node.inputs],
                "outputs": list(map(tensor, node.outputs)),
                **_figures(count),
            }
            for node, count in counts.items()
        ],
        "metadata": dict(graph.metadata),
    }


def _figures(count: Count) -> dict[str, Any]:
    """`multiply_adds` is a number, a formula over named sizes, or None if neither says it all."""
    known = readable(count.total)
    if count.is_partial:
        return {"multiply_adds": None, "multiply_adds_at_least": known}
    return {"multiply_adds": known}
