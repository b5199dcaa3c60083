"""A graph as plain-text tables."""

from collections.abc import Iterable, Sequence

from samediff.core.checks import shape_text
from samediff.core.dtypes import dtype_name
from samediff.core.text import printable
from samediff.core.types import TensorType
from samediff.graph.graph import Graph
from samediff.graph.variable import Node, SDVariable


def summary(graph: Graph, function_names: Sequence[str]) -> str:
    variables, nodes = graph.variables, graph.nodes
    lines = [
        f"Variables: {len(variables)}",
        f"Ops: {len(nodes)}",
        f"Sub-functions: {len(function_names)}",
        f"Losses: {printable(_names(graph.loss_variables))}",
        "",
        *_table(
            ["Variable", "Shape", "Kind", "Type", "Producer", "Consumers"], map(_row, variables)
        ),
        "",
        *_table(
            ["Op", "Type", "Inputs", "Outputs"],
            ([n.name, n.op.op_name, _names(n.inputs), _names(n.outputs)] for n in nodes),
        ),
    ]
    return "\n".join(lines)


def _row(x: SDVariable) -> list[str]:
    return [
        x.name,
        shape_text(x.shape) if isinstance(x.type, TensorType) else str(x.type),
        x.variable_type.name.lower(),
        dtype_name(x.dtype),
        _names([x.producer] if x.producer else []),
        _names(x.consumers),
    ]


def _names(things: Iterable[SDVariable | Node]) -> str:
    return ", ".join(thing.name for thing in things) or "-"


def _table(headings: list[str], body: Iterable[list[str]]) -> list[str]:
    rows = [list(map(printable, row)) for row in (headings, *body)]
    # One op with a hundred inputs should not widen every line.
    widths = [min(max(map(len, column)), 60) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
