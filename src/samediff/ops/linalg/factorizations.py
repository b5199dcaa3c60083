"""Factorisations of the matrices in the last two axes, by LAPACK."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import INT64, Array, DataType
from samediff.core.errors import GradientError
from samediff.core.sizes import Shape, minimum
from samediff.graph.contract.arguments import b_arg
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.linalg.linear_systems import MatrixRoutine, SolveMatrices, finite, identity_like
from samediff.ops.linalg.matrices import MatrixDiag, transposed, tril, triu
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import SizeAt, zeros_like
from samediff.ops.primitives.slicing import concat, split_sizes
from samediff.ops.scipy_extra import scipy_function
from samediff.ops.shape_checks import require_matrices, side_of_squares

_lower, _upper = SolveMatrices("lower"), SolveMatrices("upper")
_NOT_UNIQUE = (
    "the vectors that full_matrices adds to a matrix that is not square are arbitrary, so they "
    "have no gradient. Pass full_matrices=False."
)


def _over_transpose(x: SDVariable, solve: SolveMatrices, triangle: SDVariable) -> SDVariable:
    """x @ inverse(transpose(triangle))."""
    return transposed(solve(triangle, transposed(x)))


class Cholesky(MatrixRoutine):
    """The lower triangle L for which L @ L.T is x. Only the lower triangle of x is read."""

    op_name = "cholesky"
    failure = "a matrix is not positive definite. A small number added to its diagonal may help."

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        side_of_squares(x)
        return [tuple(x)]

    def compute(self, x: Array) -> list[Array]:
        return [np.linalg.cholesky(x)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        # Murray, "Differentiation of the Cholesky decomposition", folded onto the lower triangle.
        (y,) = node.outputs

        def lower_half(matrix: SDVariable) -> SDVariable:
            return tril(matrix) * (1 - 0.5 * identity_like(y))

        inner = _lower.adjoint(y, transposed(_lower.adjoint(y, lower_half(transposed(y) @ grad))))
        return [lower_half(inner + transposed(inner))]


class LU(MatrixRoutine):
    """L below the diagonal with U on and above it, and the int64 rows p for which x[p] is L @ U.

    The diagonal of L is all ones.
    """

    op_name = "lu"

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_float(x), INT64]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        side_of_squares(x)
        return [tuple(x), tuple(x[:-1])]

    def compute(self, x: Array) -> list[Array]:
        lu = scipy_function("linalg", "lu")
        if not x.size:
            return [x, np.zeros(x.shape[:-1], INT64)]
        places, lower, upper = lu(x, p_indices=True, check_finite=False)
        return [np.tril(lower, -1) + upper, np.argsort(places.reshape(x.shape[:-1])).astype(INT64)]

    def do_diff(self, node: Node, grad: SDVariable, for_rows: SDVariable) -> Gradients:
        packed, rows = node.outputs
        lower, upper = tril(packed, -1) + identity_like(packed), triu(packed)
        inner = tril(transposed(lower) @ tril(grad, -1), -1) + triu(triu(grad) @ transposed(upper))
        permuted = _lower.adjoint(lower, _over_transpose(inner, _upper, upper))
        return [Scatter(-2, packed.ndim - 2, "add")(zeros_like(packed), rows, permuted)]


@op_dataclass
class QR(MatrixRoutine):
    """Q with orthonormal columns, square if `full_matrices`, and the upper triangle R."""

    op_name = "qr"

    full_matrices: bool = b_arg(0, default=False)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_float(x)] * 2

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        require_matrices(x)
        *batch, rows, columns = x
        inner = rows if self.full_matrices else minimum(rows, columns)
        return [(*batch, rows, inner), (*batch, inner, columns)]

    def compute(self, x: Array) -> list[Array]:
        return list(np.linalg.qr(x, "complete" if self.full_matrices else "reduced"))

    def do_diff(self, node: Node, for_q: SDVariable, for_r: SDVariable) -> Gradients:
        # Roberts and Roberts, "QR and LQ decomposition matrix backpropagation algorithms": the
        # columns beyond the leading square are only multiplied by the Q that the square gives.
        (x,), (q, r) = node.inputs, node.outputs
        if self.full_matrices and x.fixed_dim(-2) > x.fixed_dim(-1):
            raise GradientError(_NOT_UNIQUE)
        widths = [r.dim(-2), r.dim(-1) - r.dim(-2)]
        (square, _), (_, beyond) = split_sizes(r, -1, widths), split_sizes(x, -1, widths)
        for_square, for_beyond = split_sizes(for_r, -1, widths)
        for_q += beyond @ transposed(for_beyond)
        inner = square @ transposed(for_square) - transposed(for_q) @ q
        leading = for_q + q @ (tril(inner) + transposed(tril(inner, -1)))
        return [concat([_over_transpose(leading, _upper, square), q @ for_beyond], -1)]


@op_dataclass
class SVD(MatrixRoutine):
    """u, s and vh for which x is (u * s) @ vh, with s descending; or, without `compute_uv`, s."""

    op_name = "svd"

    full_matrices: bool = b_arg(0, default=False)
    compute_uv: bool = b_arg(1, default=True)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_float(x)] * (3 if self.compute_uv else 1)

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        require_matrices(x)
        *batch, rows, columns = x
        count = minimum(rows, columns)
        if not self.compute_uv:
            return [(*batch, count)]
        left, right = (rows, columns) if self.full_matrices else (count, count)
        return [(*batch, rows, left), (*batch, count), (*batch, right, columns)]

    def compute(self, x: Array) -> list[Array]:
        if self.compute_uv:
            return list(np.linalg.svd(finite(x), self.full_matrices))
        return [np.linalg.svd(finite(x), compute_uv=False)]

    def do_diff(self, node: Node, *grads: SDVariable) -> Gradients:
        return self.pull_back(node, grads, [True])

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        # A missing gradient is left out: as zeros it would make NaN where singular values tie.
        (x,) = node.inputs
        for_u, for_s, for_vh = grads if self.compute_uv else (None, grads[0], None)
        uses_vectors = for_u is not None or for_vh is not None
        if self.full_matrices and uses_vectors and x.fixed_dim(-2) != x.fixed_dim(-1):
            raise GradientError(_NOT_UNIQUE)
        u, s, vh = node.outputs if self == SVD() else SVD().outputs(x)
        total = u @ MatrixDiag()(zeros_like(s) if for_s is None else for_s) @ vh
        if for_u is not None:
            total += _through_vectors(u, s, for_u) @ vh
        if for_vh is not None:
            total += u @ transposed(_through_vectors(transposed(vh), s, transposed(for_vh)))
        return [total]


def _through_vectors(vectors: SDVariable, s: SDVariable, grad: SDVariable) -> SDVariable:
    """One side's share in Townsend's "Differentiating the singular value decomposition"."""
    across, down = s.expand_dims(-2), s.expand_dims(-1)
    overlap = transposed(vectors) @ grad
    gaps = (across - down) * (across + down) + identity_like(overlap)
    turning = vectors @ ((overlap - transposed(overlap)) / gaps * across)
    # Vectors that span the whole space cannot leave it, and then a singular value may be 0.
    spans = SizeAt(-1)(vectors).eq(vectors.dim(-2))
    return turning + where(spans, 0, grad - vectors @ overlap) / where(spans, 1, across)
