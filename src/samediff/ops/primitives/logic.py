"""Comparisons, selection, bit operations and casts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core import sizes
from samediff.core.dtypes import (
    BOOL,
    INT64,
    STRING,
    Array,
    DataType,
    is_float,
    is_integer,
    working_type,
)
from samediff.core.errors import DataTypeError, IndexRangeError
from samediff.core.sizes import Size
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import d_arg
from samediff.graph.contract.calling import Operand
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.elementwise import Binary, Elementwise


class Comparison(Binary):
    """Gives booleans, for operands of any one type."""

    def calculate_output_data_types(self, a: DataType, b: DataType) -> list[DataType]:
        self.require_same_type(a, b)
        return [BOOL]

    def reference(self, a: Array, b: Array) -> Sequence[Array]:
        return [np.asarray(type(self).function(a, b), BOOL)]


class Equal(Comparison):
    """a == b."""

    op_name = "equals"
    function = np.equal

    def on_sizes(self, a: Size, b: Size) -> Size:
        return sizes.is_equal(a, b)


class Less(Comparison):
    """a < b."""

    op_name = "less"
    function = np.less

    def on_sizes(self, a: Size, b: Size) -> Size:
        return sizes.is_less(a, b)


class LessEqual(Comparison):
    """a <= b."""

    op_name = "less_equal"
    function = np.less_equal

    def on_sizes(self, a: Size, b: Size) -> Size:
        return 1 - sizes.is_less(b, a)


class NotEqual(CompositeOp):
    """a != b, which is true where either is NaN."""

    op_name = "not_equals"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        return ~a.eq(b)


class Where(Elementwise):
    """`a` where the condition holds, and `b` elsewhere."""

    op_name = "where"
    same_type_inputs = (1, 2)

    def calculate_output_data_types(self, c: DataType, a: DataType, b: DataType) -> list[DataType]:
        self.require_bool(c)
        return [self.require_same_type(a, b)]

    def reference(self, condition: Array, a: Array, b: Array) -> Sequence[Array]:
        return [np.where(condition, a, b)]

    def on_sizes(self, condition: Size, a: Size, b: Size) -> Size:
        return b + condition * (a - b)

    def partials(self, grad: SDVariable, y: SDVariable, c: SDVariable, *_: object) -> Gradients:
        return [None, where(c, grad, 0), where(c, 0, grad)]


def where(condition: Operand, a: Operand, b: Operand) -> SDVariable:
    return Where()(condition, a, b)


class Bitwise(Binary):
    """Works on the bits of integers, and on booleans."""

    def calculate_output_data_types(self, a: DataType, b: DataType) -> list[DataType]:
        return [self.require_bool(a, b) if a == BOOL else self.require_integer(a, b)]

    def known_elements(self, *inputs: TensorType) -> Array | None:
        return super().known_elements(*inputs) if inputs[0].dtype == BOOL else None


class And(Bitwise):
    """a & b."""

    op_name = "and"
    function = np.bitwise_and

    def on_sizes(self, a: Size, b: Size) -> Size:
        return sizes.minimum(a, b)


class Or(Bitwise):
    """a | b."""

    op_name = "or"
    function = np.bitwise_or

    def on_sizes(self, a: Size, b: Size) -> Size:
        return sizes.maximum(a, b)


class Xor(Bitwise):
    """a ^ b."""

    op_name = "xor"
    function = np.bitwise_xor

    def on_sizes(self, a: Size, b: Size) -> Size:
        return a + b - 2 * a * b


class Not(CompositeOp):
    """~x."""

    op_name = "not"

    def decompose(self, x: SDVariable) -> SDVariable:
        dtype = x.dtype if x.dtype == BOOL else self.require_integer(x.dtype)
        return x ^ ~np.zeros((), dtype)


class Shift(Binary):
    """A count that is negative, or as large as the type is wide, shifts every bit out."""

    def calculate_output_data_types(self, a: DataType, b: DataType) -> list[DataType]:
        return [self.require_integer(a, b)]


class ShiftLeft(Shift):
    """a << b."""

    op_name = "shift_bits"
    function = np.left_shift


class ShiftRight(Shift):
    """a >> b, which keeps the sign of a signed integer."""

    op_name = "rshift_bits"
    function = np.right_shift


@op_dataclass
class Cast(Elementwise):
    """Converts to another type.

    Floats become integers by truncation; those out of range saturate, and NaN becomes 0.
    For 4- and 2-bit integers that is up to ml_dtypes, as it is in ONNX's own reference.
    Integers wrap around. Anything but zero is true.
    """

    op_name = "cast"

    dtype: DataType = d_arg(0)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        if (x == STRING) != (self.dtype == STRING):
            raise DataTypeError("a cast converts between numbers, not to or from strings.")
        return [self.dtype]

    def reference(self, x: Array) -> Sequence[Array]:
        if x.dtype.kind == "V":  # ml_dtypes converts to NumPy's own types, but not among its own
            x = x.astype(working_type(x.dtype) if is_float(x.dtype) else np.int64)
        if not (is_float(x.dtype) and is_integer(self.dtype)) or self.dtype.kind == "V":
            return [x.astype(self.dtype)]
        limits, x = np.iinfo(self.dtype), x.astype(np.float64)
        result = np.where((x > limits.min) & (x < limits.max), x, 0).astype(self.dtype)
        result[x <= limits.min], result[x >= limits.max] = limits.min, limits.max
        return [result]

    def on_sizes(self, x: Size) -> Size:
        return 1 - sizes.is_equal(x, 0) if self.dtype == BOOL else x

    def partials(self, grad: SDVariable, y: SDVariable, x: SDVariable) -> Gradients:
        return [grad.cast_to(x.dtype)]


@op_dataclass
class Bitcast(Elementwise):
    """Reads each element's bits as another type of the same width."""

    op_name = "reinterpret"

    dtype: DataType = d_arg(0)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        if self.require_numeric(x).itemsize != self.require_numeric(self.dtype).itemsize:
            raise DataTypeError(f"{x} and {self.dtype} differ in width.")
        return [self.dtype]

    def reference(self, x: Array) -> Sequence[Array]:
        return [x.view(self.dtype)]


class WrapIndex(Elementwise):
    """An index into an axis of a given size, counted from the front. One outside is an error."""

    op_name = "wrap_index"

    def calculate_output_data_types(self, index: DataType, size: DataType) -> list[DataType]:
        return [self.require_integer(index, size)]

    def reference(self, index: Array, size: Array) -> Sequence[Array]:
        return [wrapped_indices(index, size).astype(index.dtype)]


def from_front(indices: SDVariable) -> SDVariable:
    """`indices`, of which a negative one is an error. Our ops would count it from the end."""
    WrapIndex().require_integer(indices.dtype)
    if (known := indices.tensor_type.constant) is not None and (known >= 0).all():
        return indices
    # No index fits an empty axis. Unlike an `Assert`, this check compiles with what reads it.
    wide = indices.cast_to(INT64)
    return WrapIndex()(wide, where(wide < 0, 0, np.iinfo(INT64).max))


def wrapped_indices(indices: Array, size: Array | int) -> Array:
    """Indices counted from the front, after checking that each is in range."""
    indices, limits = np.broadcast_arrays(indices, np.asarray(size, np.int64))
    outside = (indices < -limits) | (indices >= limits)
    if outside.any():
        index, limit = indices[outside][0], limits[outside][0]
        if index < 0 == limit:  # how an op that takes no negative indices refuses one
            raise IndexRangeError(f"index {index} is outside its axis. Count from 0.")
        advice = f"Use {-limit} to {limit - 1}." if limit else "An empty axis has no elements."
        raise IndexRangeError(f"index {index} is outside an axis of size {limit}. {advice}")
    return np.where(indices < 0, indices.astype(np.int64) + limits, indices.astype(np.int64))
