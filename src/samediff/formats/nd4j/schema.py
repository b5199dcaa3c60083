"""What a SameDiff .fb file holds, as plain records."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, TypeVar

from samediff.core.dtypes import Array, DataType
from samediff.core.errors import FileError
from samediff.formats.nd4j.arrays import data_type, decode_array
from samediff.formats.nd4j.flatbuffer import Table
from samediff.graph.variable import VariableType

E = TypeVar("E", bound=enum.Enum)


class OpType(enum.Enum):
    """ND4J's families of ops. But for CUSTOM and LOGIC they are "legacy" ops, known by number."""

    TRANSFORM_FLOAT = 0
    TRANSFORM_SAME = 1
    TRANSFORM_BOOL = 2
    TRANSFORM_STRICT = 3
    TRANSFORM_ANY = 4
    REDUCE_FLOAT = 5
    REDUCE_SAME = 6
    REDUCE_LONG = 7
    REDUCE_BOOL = 8
    INDEX_REDUCE = 9
    SCALAR = 10
    SCALAR_BOOL = 11
    BROADCAST = 12
    BROADCAST_BOOL = 13
    PAIRWISE = 14
    PAIRWISE_BOOL = 15
    REDUCE_3 = 16
    SUMMARY_STATS = 17
    SHAPE = 18
    AGGREGATION = 19
    RANDOM = 20
    CUSTOM = 21
    GRAPH = 22
    VARIABLE = 40
    BOOLEAN = 60
    LOGIC = 119


@dataclass(frozen=True)
class FlatVariable:
    name: str
    kind: VariableType
    dtype: DataType | None
    shape: list[int] | None
    array: Array | None
    # The names of the variables that must be computed, and be live, before this one is.
    after: list[str]


@dataclass(frozen=True)
class FlatNode:
    name: str
    op_name: str
    op_type: OpType
    op_number: int
    inputs: list[str]
    outputs: list[str]
    i_args: list[int]
    t_args: list[float]
    b_args: list[bool]
    d_args: list[DataType]
    dimensions: list[int]
    scalar: Array | None
    properties: dict[str, Any]
    # The names of the nodes and variables that must be computed, and be live, before this runs.
    after: list[str]


@dataclass(frozen=True)
class FlatGraph:
    variables: dict[str, FlatVariable]
    nodes: list[FlatNode]
    losses: list[str]
    # JSON, or empty.
    training_config: str
    # For each trained variable, its updater's arrays under ND4J's keys.
    updater_state: dict[str, dict[str, Array]]


def read_graph(data: bytes) -> FlatGraph:
    root = Table.root(data)
    variables = [(_pair(table.table(0)), _variable(table)) for table in root.tables(1)]
    if not variables:
        raise FileError("it holds no variables.")
    names = {pair: variable.name for pair, variable in variables}
    return FlatGraph(
        variables={variable.name: variable for _, variable in variables},
        nodes=[_node(table, names) for table in root.tables(2)],
        losses=root.texts(6),
        training_config=root.text(7),
        updater_state={
            table.text(0): dict(zip(table.texts(1), map(_array, table.tables(2))))
            for table in root.tables(8)
        },
    )


def _variable(table: Table) -> FlatVariable:
    code, array = table.number(2, "b"), table.table(4)
    return FlatVariable(
        name=table.text(1),
        kind=_member(VariableType, table.number(6, "b")),
        dtype=data_type(code) if code else None,
        shape=table.numbers(3, "q") if table.has(3) else None,
        array=None if array is None else _array(array),
        after=table.texts(7),
    )


def _node(table: Table, names: dict[tuple[int, int], str]) -> FlatNode:
    name, pairs, scalar = table.text(1), list(map(_pair, table.tables(6))), table.table(18)
    if not all(pair in names for pair in pairs):
        raise FileError(f"node {name!r} reads a variable that is not in the file.")
    return FlatNode(
        name=name,
        op_name=table.text(16),
        op_type=_member(OpType, table.number(2, "b")),
        op_number=table.number(3, "q"),
        inputs=[names[pair] for pair in pairs],
        outputs=table.texts(15),
        i_args=table.numbers(9, "q"),
        t_args=table.numbers(8, "d"),
        b_args=list(map(bool, table.numbers(10, "B"))),
        d_args=list(map(data_type, table.numbers(22, "b"))),
        dimensions=table.numbers(11, "i"),
        scalar=None if scalar is None else _array(scalar),
        properties={entry.text(0): _property(entry) for entry in table.tables(4)},
        after=table.texts(19) + table.texts(20),
    )


def _property(table: Table) -> Any:
    """None, one value, or a flat list if the property has a shape."""
    values = (
        table.numbers(1, "i")
        or table.numbers(2, "q")
        or table.numbers(3, "d")
        or list(map(_array, table.tables(4)))
        or list(map(bool, table.numbers(5, "B")))
        or table.texts(6)
    )
    return values if table.numbers(7, "i") else next(iter(values), None)


def _array(table: Table) -> Array:
    dtype, is_big_endian = data_type(table.number(2, "b")), table.number(3, "b")
    return decode_array(table.numbers(0, "q"), table.data(1), dtype, ">" if is_big_endian else "<")


def _pair(table: Table | None) -> tuple[int, int]:
    return (0, 0) if table is None else (table.number(0, "i"), table.number(1, "i"))


def _member(kind: type[E], number: int) -> E:
    try:
        return kind(number)
    except ValueError:
        raise FileError(f"{number} is no {kind.__name__}.") from None
