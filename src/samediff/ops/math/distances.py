"""Reductions that compare two tensors. The inputs broadcast."""

from __future__ import annotations

from samediff.graph.variable import SDVariable
from samediff.ops.math.statistics import (
    CountNonZero,
    FloatStatistic,
    Norm2,
    SquaredNorm,
    scale_for_squares,
)
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.reductions import CompositeReduction
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.transcendental import sqrt
from samediff.ops.widening import widened


class Dot(CompositeReduction):
    """sum(a * b)."""

    op_name = "dot"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        dtype = self.require_numeric(a.dtype, b.dtype)
        return (widened(a) * widened(b)).sum(self.axes, self.keepdims).cast_to(dtype)


class ManhattanDistance(CompositeReduction):
    """sum(|a - b|)."""

    op_name = "manhattan"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        # Unlike abs(a - b), this is right for unsigned integers too.
        return (maximum(a, b) - minimum(a, b)).sum(self.axes, self.keepdims)


class EuclideanDistance(FloatStatistic):
    """sqrt(sum((a - b) ** 2))."""

    op_name = "euclidean"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        return Norm2(self.axes, self.keepdims)(a - b)


class CosineSimilarity(FloatStatistic):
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


class JaccardDistance(FloatStatistic):
    """1 - sum(min(a, b)) / sum(max(a, b))."""

    op_name = "jaccarddistance"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        shared = minimum(a, b).sum(self.axes, self.keepdims)
        return 1 - shared / maximum(a, b).sum(self.axes, self.keepdims)


class HammingDistance(CompositeReduction):
    """How many elements differ, as int64."""

    op_name = "hammingdistance"

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        return CountNonZero(self.axes, self.keepdims)(a.neq(b))
