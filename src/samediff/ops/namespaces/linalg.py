"""Linear algebra on the matrices in the last two axes. Any axes before are a batch."""

from __future__ import annotations

from typing import Literal, overload

from samediff.core.dtypes import DataTypeLike, as_dtype
from samediff.graph.contract.calling import Operand
from samediff.graph.variable import Dim
from samediff.ops.linalg import eigenvalues, factorizations, linear_systems, matrices
from samediff.ops.namespaces.diagonals import Diagonals
from samediff.ops.namespaces.namespace import T
from samediff.ops.primitives import contraction
from samediff.ops.tensors import creation


class LinearAlgebra(Diagonals[T]):
    """Linear algebra on the matrices in the last two axes. Any axes before are a batch."""

    def matmul(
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

    mmul = matmul

    def solve(
        self, matrix: Operand, rhs: Operand, adjoint: bool = False, *, name: str | None = None
    ) -> T:
        """The x for which `matrix @ x` is `rhs`; with `adjoint`, for the transposed matrix."""
        return self._apply(linear_systems.Solve(adjoint=adjoint), matrix, rhs, name=name)

    def triangular_solve(
        self,
        matrix: Operand,
        rhs: Operand,
        lower: bool = True,
        adjoint: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """`solve`, reading only the lower or the upper triangle of the matrix."""
        op = linear_systems.Solve("lower" if lower else "upper", adjoint)
        return self._apply(op, matrix, rhs, name=name)

    def lstsq(
        self, matrix: Operand, rhs: Operand, l2_regularizer: float = 0.0, *, name: str | None = None
    ) -> T:
        """The shortest x that minimises |matrix @ x - rhs| ** 2 + l2_regularizer * |x| ** 2."""
        return self._apply(linear_systems.LeastSquares(l2_regularizer), matrix, rhs, name=name)

    def logdet(self, x: Operand, *, name: str | None = None) -> T:
        """The logarithm of the determinant, without overflow. It is NaN where that is negative."""
        return self._apply(linear_systems.LogDeterminant(), x, name=name)

    def cholesky(self, x: Operand, *, name: str | None = None) -> T:
        """The lower triangle L for which L @ L.T is x. Only the lower triangle of x is read."""
        return self._apply(factorizations.Cholesky(), x, name=name)

    def lu(self, x: Operand, *, name: str | None = None) -> tuple[T, T]:
        """L below the diagonal with U on and above it, and the rows p for which x[p] is L @ U."""
        packed, rows = self._apply_all(factorizations.LU(), x, name=name)
        return packed, rows

    def eigh(self, x: Operand, *, name: str | None = None) -> tuple[T, T]:
        """Ascending e and orthonormal v for which x is `(v * e) @ v.T`, from its lower triangle."""
        e, v = self._apply_all(eigenvalues.SymmetricEigen(), x, name=name)
        return e, v

    def qr(
        self, x: Operand, full_matrices: bool = False, *, name: str | None = None
    ) -> tuple[T, T]:
        """Q with orthonormal columns, square if `full_matrices`, and the upper triangle R."""
        q, r = self._apply_all(factorizations.QR(full_matrices), x, name=name)
        return q, r

    @overload
    def svd(
        self,
        x: Operand,
        full_matrices: bool = False,
        *,
        compute_uv: Literal[True] = True,
        name: str | None = None,
    ) -> tuple[T, T, T]: ...
    @overload
    def svd(
        self,
        x: Operand,
        full_matrices: bool = False,
        *,
        compute_uv: Literal[False],
        name: str | None = None,
    ) -> T: ...
    def svd(
        self,
        x: Operand,
        full_matrices: bool = False,
        *,
        compute_uv: bool = True,
        name: str | None = None,
    ) -> T | tuple[T, ...]:
        """u, s and vh for which x is `(u * s) @ vh`, with s descending; or only s."""
        outputs = self._apply_all(factorizations.SVD(full_matrices, compute_uv), x, name=name)
        return outputs if compute_uv else outputs[0]

    def tri(
        self,
        rows: Dim,
        columns: Dim | None = None,
        k: int = 0,
        dtype: DataTypeLike = "float32",
        *,
        name: str | None = None,
    ) -> T:
        """A matrix with ones on and below diagonal k."""
        shape = [rows, rows if columns is None else columns]
        return self._apply(creation.Tri(k, as_dtype(dtype)), shape, name=name)

    def triu(self, x: Operand, k: Operand = 0, *, name: str | None = None) -> T:
        """x with zeros below diagonal k."""
        return self._apply(matrices.triu, x, k, name=name)

    def tril(self, x: Operand, k: Operand = 0, *, name: str | None = None) -> T:
        """x with zeros above diagonal k."""
        return self._apply(matrices.tril, x, k, name=name)

    def matrix_band_part(
        self, x: Operand, num_lower: Operand, num_upper: Operand, *, name: str | None = None
    ) -> T:
        """Keeps so many diagonals below and above the main one; a negative count keeps all."""
        return self._apply(matrices.BandPart(), x, num_lower, num_upper, name=name)
