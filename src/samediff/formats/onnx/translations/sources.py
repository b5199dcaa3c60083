"""Ops that make a tensor from numbers."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import FLOAT32, FLOAT64, INT64, STRING, Array, is_float
from samediff.core.errors import ArgumentError
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import equivalent, translation
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.sources import Literal, StringLiteral
from samediff.ops.tensors.creation import Eye, Range


def literal_op(array: Array) -> Literal | StringLiteral:
    return (StringLiteral if array.dtype == STRING else Literal).of(array)


@equivalent("Constant")
def constant(
    *,
    value: Literal | StringLiteral | None = None,
    sparse_value: Literal | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_string: str | None = None,
    value_strings: tuple[str, ...] | None = None,
) -> Literal | StringLiteral:
    spellings = (
        (INT64, (value_int, value_ints)),
        (FLOAT32, (value_float, value_floats)),
        (STRING, (value_string, value_strings)),
    )
    given = [op for op in (value, sparse_value) if op is not None]
    given += [
        literal_op(np.array(v, dtype)) for dtype, vs in spellings for v in vs if v is not None
    ]
    if len(given) != 1:
        raise ArgumentError(f"it needs one value, but has {len(given)}.")
    return given[0]


@translation("ConstantOfShape")
def constant_of_shape(shape: SDVariable, *, value: Literal | None = None) -> SDVariable:
    fill = np.float32(0) if value is None else value.array
    return shape.graph.literal(fill).reshape(()).broadcast_to(shape)


@translation("Range")
def range_(
    start: SDVariable, limit: SDVariable, delta: SDVariable, *, stash_type: int = 1
) -> SDVariable:
    """Floats are counted in float64, as by ONNX Runtime, which is the most `stash_type` asks."""
    wide = FLOAT64 if is_float(start.dtype) else start.dtype
    bounds = (x.reshape(()).cast_to(wide) for x in (start, limit, delta))
    return Range()(*bounds).cast_to(start.dtype)


@translation("EyeLike")
def eye_like(x: SDVariable, *, dtype: int | None = None, k: int = 0) -> SDVariable:
    return Eye(k, x.dtype if dtype is None else dtype_from_onnx(dtype))(shape_of(x))
