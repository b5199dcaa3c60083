"""Reductions that compare two tensors, and merges of several. The inputs broadcast."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from samediff.graph.composite import CompositeOp
from samediff.graph.variable import SDVariable
from samediff.ops.arithmetic import maximum, minimum
from samediff.ops.functions import widened
from samediff.ops.reductions import AlongAxes
from samediff.ops.shapes import shape_of
from samediff.ops.slicing import Stack
from samediff.ops.statistics import CountNonZero, Norm2, SquaredNorm, scale_for_squares
from samediff.ops.transcendental import sqrt
from samediff.ops.widening import FloatLayer


@dataclass(frozen=True)
class Dot(AlongAxes, CompositeOp):
    """sum(a * b)."""

    op_name = "dot"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        dtype = self.require_numeric(a.dtype, b.dtype)
        return (widened(a) * widened(b)).sum(self.axes, self.keepdims).cast_to(dtype)


@dataclass(frozen=True)
class ManhattanDistance(AlongAxes, CompositeOp):
    """sum(|a - b|)."""

    op_name = "manhattan"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        # Unlike abs(a - b), this is right for unsigned integers too.
        return (maximum(a, b) - minimum(a, b)).sum(self.axes, self.keepdims)


@dataclass(frozen=True)
class EuclideanDistance(AlongAxes, FloatLayer):
    """sqrt(sum((a - b) ** 2))."""

    op_name = "euclidean"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        return Norm2(self.axes, self.keepdims)(a - b)


@dataclass(frozen=True)
class CosineSimilarity(AlongAxes, FloatLayer):
    """The cosine of the angle between a and b."""

    op_name = "cosinesimilarity"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        shape, squares = shape_of(a * b), SquaredNorm(self.axes, self.keepdims)
        a, b = (x.broadcast_to(shape) for x in (a, b))
        a, b = (x * scale_for_squares(x, self.axes) for x in (a, b))
        return (a * b).sum(self.axes, self.keepdims) / sqrt(squares(a)) / sqrt(squares(b))


class CosineDistance(CosineSimilarity):
    """1 less the cosine of the angle between a and b."""

    op_name = "cosinedistance"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        return 1 - super().decompose(a, b)


@dataclass(frozen=True)
class JaccardDistance(AlongAxes, FloatLayer):
    """1 - sum(min(a, b)) / sum(max(a, b))."""

    op_name = "jaccarddistance"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        shared = minimum(a, b).sum(self.axes, self.keepdims)
        return 1 - shared / maximum(a, b).sum(self.axes, self.keepdims)


@dataclass(frozen=True)
class HammingDistance(AlongAxes, CompositeOp):
    """How many elements differ, as int64."""

    op_name = "hammingdistance"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        return CountNonZero(self.axes, self.keepdims)(a.neq(b))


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
