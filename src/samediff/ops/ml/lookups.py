"""Finding categories among fixed keys."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from samediff.core.dtypes import INT64, STRING, Array, DataType, dtype_name, is_integer
from samediff.core.errors import DataTypeError
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.ml.labels import TakeLabels
from samediff.ops.nn.activations import clamp
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.sources import StringLiteral

# Integer keys get a table with a place for every number between them, if it is no longer than this.
_MOST_PLACES_PER_KEY = 16


@op_dataclass
class FindStrings(DynamicCustomOp):
    """The int64 position of each string among `keys`: the last if there are several, or else -1."""

    op_name = "find_strings"

    keys: tuple[str, ...] = i_arg(0)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        if x != STRING:
            raise DataTypeError(f"its keys are strings, so it cannot look up {dtype_name(x)}.")
        return [INT64]

    def reference(self, x: Array) -> list[Array]:
        position = self._positions.get
        return [np.array([position(text, -1) for text in x.flat], INT64).reshape(x.shape)]


def taken(table: Array, positions: SDVariable) -> SDVariable:
    if table.dtype == STRING:
        return TakeLabels(StringLiteral.of(table))(positions)
    return Gather()(positions.graph.literal(table), positions)


def looked_up(x: SDVariable, keys: Array, values: Array, default: object) -> SDVariable:
    """The value beside the key that each element equals, or `default`. NaN equals NaN."""
    return taken(np.append(values, np.array([default], values.dtype)), positions_in(keys, x))


def positions_in(keys: Array, x: SDVariable) -> SDVariable:
    """As `FindStrings`, for keys of any type."""
    if keys.dtype == STRING:
        return FindStrings(tuple(keys))(x)
    if x.dtype != keys.dtype:
        raise DataTypeError(f"its keys are {keys.dtype}, so it cannot look up {x.type}.")
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    positions = len(keys) - 1 - from_end.astype(INT64)
    if is_integer(keys.dtype) and len(keys):
        low, high = int(distinct[0]), int(distinct[-1])
        if high - low <= _MOST_PLACES_PER_KEY * len(keys):
            table = np.full(high - low + 1, -1, INT64)
            table[distinct.astype(INT64) - low] = positions
            inside = clamp(x, low, high)
            return where(inside.eq(x), taken(table, inside.cast_to(INT64) - low), -1)
    is_nan = np.isnan(distinct)
    found = _searched(distinct[~is_nan], positions[~is_nan], x)
    return where(x.neq(x), int(positions[-1]), found) if is_nan.any() else found


def _searched(ascending: Array, positions: Array, x: SDVariable) -> SDVariable:
    """A binary search, unrolled."""
    at, count = x.graph.literal(0, INT64).broadcast_to(x.shape_of()), len(ascending)
    if not count:
        return at - 1
    while half := count // 2:
        at = where(taken(ascending, at + half) <= x, at + half, at)
        count -= half
    return where(taken(ascending, at).eq(x), taken(positions, at), -1)
