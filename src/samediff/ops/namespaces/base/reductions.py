"""Reductions and products. Without an `axis`, a reduction takes in every element."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.graph.contract.calling import Operand
from samediff.graph.variable import Axes, searching
from samediff.ops.linalg import einsum
from samediff.ops.math import distances, statistics
from samediff.ops.namespaces.arguments import axes_of, require_pairs
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.primitives import contraction, reductions


class Reductions(Namespace[T]):
    """Reductions and products. Without an `axis`, a reduction takes in every element."""

    def sum(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The sum."""
        return self._apply(reductions.ReduceSum(axes_of(axis), keepdims), x, name=name)

    def prod(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The product."""
        return self._apply(reductions.ReduceProd(axes_of(axis), keepdims), x, name=name)

    def mean(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The mean. That of integers is truncated."""
        return self._apply(reductions.ReduceMean(axes_of(axis), keepdims), x, name=name)

    def max(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The largest element. Elements that tie share the gradient."""
        return self._apply(reductions.ReduceMax(axes_of(axis), keepdims), x, name=name)

    def min(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The smallest element. Elements that tie share the gradient."""
        return self._apply(reductions.ReduceMin(axes_of(axis), keepdims), x, name=name)

    def all(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """Whether no element is false or zero."""
        return self._apply(statistics.ReduceAll(axes_of(axis), keepdims), x, name=name)

    def any(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """Whether some element is neither false nor zero."""
        return self._apply(statistics.ReduceAny(axes_of(axis), keepdims), x, name=name)

    def argmax(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The int64 index of the first largest element, in x flattened along `axis`, or wholly."""
        return self._apply(searching(reductions.ArgMax(), axis, keepdims), x, name=name)

    def argmin(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The int64 index of the first smallest element, in x flattened along `axis`, or wholly."""
        return self._apply(searching(reductions.ArgMin(), axis, keepdims), x, name=name)

    def variance(
        self,
        x: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        ddof: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """The sum of squared deviations from the mean, over the count less `ddof`."""
        return self._apply(statistics.Variance(axes_of(axis), keepdims, ddof), x, name=name)

    def standard_deviation(
        self,
        x: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        ddof: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """The square root of the variance. `ddof=1` corrects the variance's bias."""
        op = statistics.StandardDeviation(axes_of(axis), keepdims, ddof)
        return self._apply(op, x, name=name)

    def norm1(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The sum of magnitudes."""
        return self._apply(statistics.Norm1(axes_of(axis), keepdims), x, name=name)

    def norm2(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The square root of the sum of squares. At 0 its gradient is zero."""
        return self._apply(statistics.Norm2(axes_of(axis), keepdims), x, name=name)

    def normmax(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The largest magnitude."""
        return self._apply(statistics.NormMax(axes_of(axis), keepdims), x, name=name)

    def squared_norm(
        self, x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
    ) -> T:
        """The sum of squares."""
        return self._apply(statistics.SquaredNorm(axes_of(axis), keepdims), x, name=name)

    def cumsum(
        self,
        x: Operand,
        axis: int | None = None,
        exclusive: bool = False,
        reverse: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """The running total, of the elements so far or (`exclusive`) of those before."""
        return self._accumulate(reductions.CumSum(exclusive, reverse), x, axis, name)

    def cumprod(
        self,
        x: Operand,
        axis: int | None = None,
        exclusive: bool = False,
        reverse: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """The running product, of the elements so far or (`exclusive`) of those before."""
        return self._accumulate(reductions.CumProd(exclusive, reverse), x, axis, name)

    def _accumulate(
        self, op: reductions.Cumulative, x: Operand, axis: int | None, name: str | None
    ) -> T:
        if axis is None:
            return self._apply_after(lambda x: x.reshape(-1), op, x, name=name)
        return self._apply(op.replace(axis=axis), x, name=name)

    def dot(
        self,
        x: Operand,
        y: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """sum(x * y). For the matrix product, which NumPy's `dot` is, use `mmul`."""
        return self._apply(distances.Dot(axes_of(axis), keepdims), x, y, name=name)

    def mmul(
        self,
        a: Operand,
        b: Operand,
        transpose_a: bool = False,
        transpose_b: bool = False,
        transpose_result: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """NumPy's `a @ b`, which can transpose either operand's matrices, or the result's."""
        op = contraction.MatMul(transpose_a, transpose_b, transpose_result)
        return self._apply(op, a, b, name=name)

    def batch_mmul(
        self,
        a: Sequence[Operand],
        b: Sequence[Operand],
        transpose_a: bool = False,
        transpose_b: bool = False,
        *,
        name: str | None = None,
    ) -> tuple[T, ...]:
        """`a[i] @ b[i]` for each i."""
        op = contraction.PairwiseMatMul(transpose_a, transpose_b)
        require_pairs(op, a, b)
        return self._apply_all(op, *a, *b, name=name)

    def tensor_mmul(
        self,
        a: Operand,
        b: Operand,
        axes_a: int | Sequence[int],
        axes_b: int | Sequence[int],
        *,
        name: str | None = None,
    ) -> T:
        """NumPy's `tensordot`: sums products over pairs of axes, and keeps the others."""
        return self._apply(einsum.TensorDot(axes_of(axes_a), axes_of(axes_b)), a, b, name=name)

    def einsum(self, equation: str, *inputs: Operand, name: str | None = None) -> T:
        """NumPy's `einsum`. The inputs are multiplied from left to right."""
        return self._apply(einsum.Einsum(equation), *inputs, name=name)
