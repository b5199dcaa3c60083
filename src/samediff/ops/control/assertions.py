"""Checks that a graph makes on its own values while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.dtypes import BOOL, Array
from samediff.core.errors import SameDiffError
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable


class FailedAssertionError(SameDiffError):
    """A check that the model itself makes did not hold."""


@op_dataclass
class Assert(DynamicCustomOp):
    """True, or an error with `message` and the `shown` values unless all of `condition` holds."""

    op_name = "assert"
    same_type_inputs = ()

    message: str = i_arg(0, default="")

    def infer(self, condition: TensorType, *shown: TensorType) -> Sequence[ValueType]:
        self.require_bool(condition.dtype)
        return [TensorType(BOOL, ())]

    def reference(self, condition: Array, *shown: Array) -> list[Array]:
        if not condition.all():
            texts: Any = {"object": lambda text: text or '""'}  # NumPy fails on an empty one
            values = (np.array2string(x, threshold=6, formatter=texts) for x in shown)
            raise FailedAssertionError(" ".join([self.message or "it does not hold.", *values]))
        return [np.array(True)]


class After(DynamicCustomOp):
    """Its first input, once the others have been computed. That is what makes an `Assert` run."""

    op_name = "after"
    same_type_inputs = ()

    def infer(self, x: ValueType, *earlier: ValueType) -> Sequence[ValueType]:
        # A result that inference knew would be folded, and the checks lost with it.
        return [x.without_elements() if isinstance(x, TensorType) else x]

    def reference(self, x: Any, *earlier: Any) -> list[Any]:
        return [x]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad]
