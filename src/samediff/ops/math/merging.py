"""Several tensors merged element by element. The inputs broadcast."""

from __future__ import annotations

import functools

from samediff.graph.contract.composite import CompositeOp
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.slicing import Stack
from samediff.ops.widening import FloatLayer, widened


class MergeAdd(CompositeOp):
    """The sum of the inputs."""

    op_name = "mergeadd"

    def decompose(self, first: SDVariable, *others: SDVariable) -> SDVariable:
        dtype = self.require_numeric(*(x.dtype for x in (first, *others)))
        return sum(map(widened, others), widened(first)).cast_to(dtype)


class MergeAverage(FloatLayer):
    """The mean of the inputs."""

    op_name = "mergeavg"

    def decompose(self, first: SDVariable, *others: SDVariable) -> SDVariable:
        return MergeAdd()(first, *others) / (1 + len(others))


class MergeMax(CompositeOp):
    """The largest of the inputs, element by element."""

    op_name = "mergemax"

    def decompose(self, first: SDVariable, *others: SDVariable) -> SDVariable:
        return functools.reduce(maximum, others, first)


class MergeMaxIndex(CompositeOp):
    """Which input is the largest, element by element, as int64. Of ties, the first."""

    op_name = "mergemaxindex"

    def decompose(self, first: SDVariable, *others: SDVariable) -> SDVariable:
        shape = shape_of(MergeMax()(first, *others))
        return Stack()(*(x.broadcast_to(shape) for x in (first, *others))).argmax(0)
