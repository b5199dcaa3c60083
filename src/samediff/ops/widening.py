"""What ops themselves do about narrow floats.

A run widens the whole graph (`transforms/widening.py`). An export keeps its 16-bit nodes, and there
a formula of several steps would round at each of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import ml_dtypes

from samediff.core.dtypes import DataType, is_float, working_type
from samediff.core.types import ABSENT
from samediff.graph.contract.arguments import d_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable


def widened(x: SDVariable) -> SDVariable:
    """`x` in the type that arithmetic on it is carried out in."""
    return x.cast_to(working_type(x.dtype))


def float_limits(dtype: DataType) -> Any:
    """`numpy.finfo`, for the narrow floats too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


@op_dataclass
class ImplicitCast(CompositeOp):
    """A cast to a 16-bit float that nobody wrote. It gives the type, and no run rounds."""

    op_name = "implicit_cast"

    dtype: DataType = d_arg(0)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.dtype]

    def decompose(self, x: SDVariable) -> SDVariable:
        return x.cast_to(self.dtype)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad.cast_to(node.inputs[0].dtype)]


class FloatLayer(CompositeOp):
    """A composite on floats whose `decompose` sees narrow ones as float32.

    Its float results take the type of the first of `same_type_inputs`. The others need only share
    that input's working type, so float16 images may come with float32 statistics.
    """

    output_count: ClassVar[int] = 1

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        first = self.same_type_inputs[0] if self.same_type_inputs else 0
        return [self.require_float(inputs[first])] * self.output_count

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        places = range(len(inputs)) if self.same_type_inputs is None else self.same_type_inputs
        peers = [i for i in places if i < len(inputs) and inputs[i].type != ABSENT]
        dtype = inputs[peers[0]].dtype
        wide = self.require_float(*(working_type(inputs[i].dtype) for i in peers))
        results = super().expand(
            [x.cast_to(wide) if i in peers else x for i, x in enumerate(inputs)]
        )
        return [y.cast_to(dtype) if is_float(y.dtype) else y for y in results]
