"""Elementwise functions, distances, statistics, and simple work on matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from samediff.core.dtypes import DataTypeLike, as_dtype
from samediff.graph.contract.calling import Operand
from samediff.graph.variable import Dim
from samediff.ops.linalg import linear_systems, matrices
from samediff.ops.math import sorting
from samediff.ops.namespaces.diagonals import Diagonals
from samediff.ops.namespaces.math.functions import Functions
from samediff.ops.namespaces.math.operators import Operators
from samediff.ops.namespaces.math.statistics import Statistics
from samediff.ops.namespaces.namespace import T
from samediff.ops.primitives import gather_scatter
from samediff.ops.tensors import creation


class Math(Functions[T], Operators[T], Statistics[T], Diagonals[T]):
    """Elementwise functions, distances, statistics, and simple work on matrices."""

    def eye(
        self,
        rows: Dim,
        columns: Dim | None = None,
        k: int = 0,
        dtype: DataTypeLike = "float32",
        batch_shape: Sequence[Dim] = (),
        *,
        name: str | None = None,
    ) -> T:
        """A matrix with ones on diagonal k, or `batch_shape` copies of it."""
        shape = [*batch_shape, rows, rows if columns is None else columns]
        return self._apply(creation.Eye(k, as_dtype(dtype)), shape, name=name)

    def set_diag(self, x: Operand, diagonal: Operand, *, name: str | None = None) -> T:
        """The matrices in the last two axes, with their main diagonals replaced."""
        return self._apply(matrices.SetDiag(), x, diagonal, name=name)

    def trace(self, x: Operand, *, name: str | None = None) -> T:
        """The sum of the main diagonal of each matrix in the last two axes."""
        return self._apply(matrices.Trace(), x, name=name)

    def matrix_determinant(self, x: Operand, *, name: str | None = None) -> T:
        """The determinant of each matrix in the last two axes."""
        return self._apply(linear_systems.Determinant(), x, name=name)

    def matrix_inverse(self, x: Operand, *, name: str | None = None) -> T:
        """The inverse of each matrix in the last two axes. A singular one is an error."""
        return self._apply(linear_systems.Inverse(), x, name=name)

    def embedding_lookup(self, table: Operand, indices: Operand, *, name: str | None = None) -> T:
        """The rows of `table` at `indices`."""
        return self._apply(gather_scatter.Gather(), table, indices, name=name)

    def meshgrid(
        self, *vectors: Operand, indexing: Literal["xy", "ij"] = "xy", name: str | None = None
    ) -> tuple[T, ...]:
        """Each vector repeated over a grid that has an axis for each. "xy" swaps the first two."""
        return self._apply_all(creation.Meshgrid(indexing), *vectors, name=name)

    def list_diff(self, x: Operand, y: Operand, *, name: str | None = None) -> tuple[T, T]:
        """The elements of the vector x that y lacks, in order, and their int64 indices."""
        values, indices = self._apply_all(sorting.ListDiff(), x, y, name=name)
        return values, indices
