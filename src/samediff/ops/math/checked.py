"""Checks of a tensor's values, made while a graph runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import INT64, Array
from samediff.core.errors import ArgumentError, IndexRangeError
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.logic import WrapIndex


def unless_any(wrong: SDVariable, x: SDVariable) -> SDVariable:
    """`x`, or an `IndexRangeError`. Unlike an `Assert`, this check is machine code."""
    zero = WrapIndex()(wrong.cast_to(INT64).sum(), 1)  # only 0 fits an axis of size 1
    return x + zero.cast_to(x.dtype)


@op_dataclass
class Checked(CompositeOp):
    """`x`, or an error that states the `rule` if any of `wrong` is true. The two broadcast."""

    op_name = "checked"
    same_type_inputs = ()

    rule: str

    def decompose(self, x: SDVariable, wrong: SDVariable) -> SDVariable:
        return unless_any(wrong, x)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad]

    def reference(self, x: Array, wrong: Array) -> Sequence[Array]:
        try:
            return super().reference(x, wrong)
        except IndexRangeError:
            x, wrong = np.broadcast_arrays(x, wrong)
            raise ArgumentError(f"{self.rule}, not {x[wrong][0]:g}.") from None
