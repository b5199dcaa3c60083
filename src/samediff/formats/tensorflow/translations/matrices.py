"""Products and linear algebra."""

from __future__ import annotations

from samediff.core.dtypes import INT32, DataType
from samediff.formats.tensorflow.table import enter_binary, enter_unary, translation
from samediff.graph.variable import SDVariable
from samediff.ops.linalg import factorizations, linear_systems, matrices
from samediff.ops.linalg.eigenvalues import SymmetricEigen
from samediff.ops.linalg.einsum import Einsum
from samediff.ops.linalg.matrices import transposed
from samediff.ops.primitives.contraction import MatMul

enter_unary(
    {"Cholesky": factorizations.Cholesky(), "MatrixDeterminant": linear_systems.Determinant()}
)
enter_binary({"Cross": matrices.Cross()})


@translation("MatMul")
def matmul(
    a: SDVariable, b: SDVariable, *, transpose_a: bool = False, transpose_b: bool = False
) -> SDVariable:
    return MatMul(transpose_a, transpose_b)(a, b)


@translation("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    a: SDVariable,
    b: SDVariable,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    Tout: DataType | None = None,
) -> SDVariable:
    if Tout is not None:
        a, b = a.cast_to(Tout), b.cast_to(Tout)
    return MatMul(adj_x, adj_y)(a, b)


@translation("Einsum")
def einsum(*inputs: SDVariable, equation: str) -> SDVariable:
    return Einsum(equation)(*inputs)


@translation("LogMatrixDeterminant", outputs="sign log_abs_determinant")
def log_determinant(x: SDVariable) -> list[SDVariable]:
    return linear_systems.SignedLogDeterminant().outputs(x)


@translation("MatrixInverse")
def inverse(x: SDVariable, *, adjoint: bool = False) -> SDVariable:
    return linear_systems.Inverse()(transposed(x) if adjoint else x)


@translation("MatrixSolve")
def solve(a: SDVariable, b: SDVariable, *, adjoint: bool = False) -> SDVariable:
    return linear_systems.Solve(adjoint=adjoint)(a, b)


@translation("MatrixTriangularSolve")
def solve_triangular(
    a: SDVariable, b: SDVariable, *, lower: bool = True, adjoint: bool = False
) -> SDVariable:
    return linear_systems.Solve("lower" if lower else "upper", adjoint)(a, b)


@translation("MatrixSolveLs")
def least_squares(
    a: SDVariable, b: SDVariable, penalty: SDVariable, *, fast: bool = True
) -> SDVariable:
    """Without `fast`, TensorFlow ignores the penalty."""
    return linear_systems.LeastSquares(float(penalty.fixed_value.item()) if fast else 0.0)(a, b)


@translation("Lu", outputs="lu p:output_idx_type")
def lu(x: SDVariable, *, output_idx_type: DataType = INT32) -> list[SDVariable]:
    factors, rows = factorizations.LU().outputs(x)
    return [factors, rows.cast_to(output_idx_type)]


@translation("Qr", outputs="q r")
def qr(x: SDVariable, *, full_matrices: bool = False) -> list[SDVariable]:
    return factorizations.QR(full_matrices).outputs(x)


@translation("Svd", outputs="s u v")
def svd(x: SDVariable, *, compute_uv: bool = True, full_matrices: bool = False) -> list[SDVariable]:
    if not compute_uv:
        nothing = x.graph.literal([], x.dtype)
        return [factorizations.SVD(compute_uv=False)(x), nothing, nothing]
    u, s, vh = factorizations.SVD(full_matrices).outputs(x)
    return [s, u, transposed(vh)]


@translation("SelfAdjointEigV2", outputs="e v")
def eigenvalues(x: SDVariable, *, compute_v: bool = True) -> list[SDVariable]:
    values, vectors = SymmetricEigen().outputs(x)
    return [values, vectors if compute_v else x.graph.literal([], x.dtype)]
