"""The products of the chain rule, in which a zero cotangent stays zero.

A value that a `where` or a maximum discards may be infinite or NaN, as may its derivative. A plain
product would turn the zero that comes back to it into NaN. These are primitives, and no `where` on
the cotangent, because that would lose the second derivative wherever the cotangent passes zero.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import Array, DataType
from samediff.graph.contract.calling import Operand
from samediff.graph.contract.op import Gradients
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.elementwise import Binary
from samediff.ops.primitives.logic import where


class ChainStep(Binary):
    """A function of a cotangent and a float, which is 0 wherever the cotangent is."""

    def calculate_output_data_types(self, grad: DataType, other: DataType) -> list[DataType]:
        return [self.require_float(grad, other)]

    def reference(self, a: Array, b: Array) -> Sequence[Array]:
        (result,) = super().reference(a, b)
        return [np.where(a == 0, np.zeros((), result.dtype), result)]


class ChainMultiply(ChainStep):
    """A cotangent times a derivative."""

    op_name = "chain_multiply"
    function = np.multiply

    def partials(self, grad: SDVariable, y: SDVariable, a: SDVariable, b: SDVariable) -> Gradients:
        return [times(grad, b), _product_of_cotangents(grad, a)]


class ChainDivide(ChainStep):
    """A cotangent over the inverse of a derivative."""

    op_name = "chain_divide"
    function = np.divide

    def partials(self, grad: SDVariable, y: SDVariable, a: SDVariable, b: SDVariable) -> Gradients:
        return [over(grad, b), -over(_product_of_cotangents(grad, y), b)]


def times(grad: SDVariable, derivative: Operand) -> SDVariable:
    """grad * derivative, but 0 where `grad` is."""
    return ChainMultiply()(grad, derivative)


def over(grad: SDVariable, divisor: Operand) -> SDVariable:
    """grad / divisor, but 0 where `grad` is."""
    return ChainDivide()(grad, divisor)


def _product_of_cotangents(a: SDVariable, b: SDVariable) -> SDVariable:
    """a * b, but 0 where either is."""
    return times(where(b.eq(0) & (a - a).neq(0), 0, a), b)
