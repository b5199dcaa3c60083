"""Products, diagonals and linear algebra."""

from __future__ import annotations

from samediff.core.dtypes import INT32, DataType
from samediff.core.errors import ArgumentError
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import count_to, integer, integers, one_of
from samediff.graph.variable import Dim, SDVariable
from samediff.ops import factoring, matrices, solving
from samediff.ops.arithmetic import maximum, minimum
from samediff.ops.contraction import MatMul
from samediff.ops.creation import diagonal_numbers
from samediff.ops.dims import as_dim, larger, smaller
from samediff.ops.eigenvalues import SymmetricEigen
from samediff.ops.einsum import Einsum
from samediff.ops.gathering import Gather
from samediff.ops.logic import where
from samediff.ops.matrices import transposed

_ALIGNMENTS = ["LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"]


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


@translation("Cross")
def cross(a: SDVariable, b: SDVariable) -> SDVariable:
    return matrices.Cross()(a, b)


# Diagonals


@translation("Diag")
def diag(x: SDVariable) -> SDVariable:
    return matrices.Diag()(x)


@translation("DiagPart")
def diag_part(x: SDVariable) -> SDVariable:
    return matrices.DiagPart()(x)


@translation("MatrixBandPart")
def band_part(x: SDVariable, below: SDVariable, above: SDVariable) -> SDVariable:
    return matrices.BandPart()(x, below, above)


@translation("MatrixDiag")
def matrix_diag(x: SDVariable) -> SDVariable:
    return matrices.MatrixDiag()(x)


@translation("MatrixDiagPart")
def matrix_diag_part(x: SDVariable) -> SDVariable:
    return matrices.MatrixDiagPart()(x)


@translation("MatrixSetDiag")
def set_diag(x: SDVariable, diagonal: SDVariable) -> SDVariable:
    return matrices.SetDiag()(x, diagonal)


class _Band:
    """Diagonals `low` to `high`, packed as rows from the highest down, or as a vector if one.

    `align` says at which end of its row a short diagonal lies: those above, then those below.
    """

    def __init__(self, k: SDVariable, align: str) -> None:
        one_of("align", align, _ALIGNMENTS)
        ends = integers(k)
        if len(ends) not in (1, 2) or ends[0] > ends[-1]:
            raise ArgumentError(f"k must be a diagonal, or the lowest and the highest, not {ends}.")
        self.low, self.high, self.align = ends[0], ends[-1], align
        self.count = self.high - self.low + 1

    def width(self, rows: Dim, columns: Dim) -> Dim:
        return smaller(rows + min(self.high, 0), columns - max(self.low, 0))

    def indent(self, k: SDVariable, rows: Dim, columns: Dim) -> SDVariable:
        """Where diagonal `k` starts in its row."""
        spare = self.width(rows, columns) - minimum(rows + minimum(k, 0), columns - maximum(k, 0))
        above, below = (side == "RIGHT" for side in self.align.split("_"))
        return where(((k >= 0) & above) | ((k <= 0) & below), spare, 0)

    def written(self, packed: SDVariable, rows: Dim, columns: Dim, rest: SDVariable) -> SDVariable:
        k, width = diagonal_numbers(rows, columns, packed), packed.dim(-1)
        along = minimum(count_to(k, rows).expand_dims(1), count_to(k, columns))
        inside = (k >= self.low) & (k <= self.high)
        places = (self.high - k) * width + along + self.indent(k, rows, columns)
        flat = packed.reshape([*packed.sizes[: -1 - (self.count > 1)], self.count * width])
        return where(inside, Gather(-1)(flat, where(inside, places, 0)), rest)

    def read(self, x: SDVariable, padding: SDVariable) -> SDVariable:
        rows, columns = x.dim(-2), x.dim(-1)
        k = (self.high - count_to(x, self.count)).expand_dims(1)
        along = count_to(x, self.width(rows, columns)) - self.indent(k, rows, columns)
        row, column = along - minimum(k, 0), along + maximum(k, 0)
        inside = (along >= 0) & (row < rows) & (column < columns)
        flat = x.reshape([*x.sizes[:-2], rows * columns])
        packed = where(inside, Gather(-1)(flat, where(inside, row * columns + column, 0)), padding)
        return packed if self.count > 1 else packed.squeeze(-2)


def _enter_bands(version: str, default_align: str) -> None:
    @translation(f"MatrixDiag{version}")
    def from_band(
        packed: SDVariable,
        k: SDVariable,
        rows: SDVariable,
        columns: SDVariable,
        padding: SDVariable,
        *,
        align: str = default_align,
    ) -> SDVariable:
        """A size of -1 is the least that fits. If both are, the matrix is square."""
        band = _Band(k, align)
        height: Dim = packed.dim(-1) - min(band.high, 0)
        width: Dim = packed.dim(-1) + max(band.low, 0)
        if _is_open(rows) and _is_open(columns):
            height = width = larger(height, width)
        height = height if _is_open(rows) else as_dim(rows)
        width = width if _is_open(columns) else as_dim(columns)
        return band.written(packed, height, width, padding)

    @translation(f"MatrixDiagPart{version}")
    def to_band(
        x: SDVariable, k: SDVariable, padding: SDVariable, *, align: str = default_align
    ) -> SDVariable:
        return _Band(k, align).read(x, padding)

    @translation(f"MatrixSetDiag{version}")
    def set_band(
        x: SDVariable, packed: SDVariable, k: SDVariable, *, align: str = default_align
    ) -> SDVariable:
        return _Band(k, align).written(packed, x.dim(-2), x.dim(-1), x)


def _is_open(size: SDVariable) -> bool:
    return integer(size) < 0


_enter_bands("V2", "LEFT_LEFT")
_enter_bands("V3", "RIGHT_LEFT")


# Linear algebra


@translation("MatrixDeterminant")
def determinant(x: SDVariable) -> SDVariable:
    return solving.Determinant()(x)


@translation("LogMatrixDeterminant", outputs="sign log_abs_determinant")
def log_determinant(x: SDVariable) -> list[SDVariable]:
    return solving.SignedLogDeterminant().outputs(x)


@translation("MatrixInverse")
def inverse(x: SDVariable, *, adjoint: bool = False) -> SDVariable:
    return solving.Inverse()(transposed(x) if adjoint else x)


@translation("MatrixSolve")
def solve(a: SDVariable, b: SDVariable, *, adjoint: bool = False) -> SDVariable:
    return solving.Solve(adjoint=adjoint)(a, b)


@translation("MatrixTriangularSolve")
def solve_triangular(
    a: SDVariable, b: SDVariable, *, lower: bool = True, adjoint: bool = False
) -> SDVariable:
    return solving.Solve("lower" if lower else "upper", adjoint)(a, b)


@translation("MatrixSolveLs")
def least_squares(
    a: SDVariable, b: SDVariable, penalty: SDVariable, *, fast: bool = True
) -> SDVariable:
    """Without `fast`, TensorFlow ignores the penalty."""
    return solving.LeastSquares(float(penalty.fixed_value.item()) if fast else 0.0)(a, b)


@translation("Cholesky")
def cholesky(x: SDVariable) -> SDVariable:
    return factoring.Cholesky()(x)


@translation("Lu", outputs="lu p:output_idx_type")
def lu(x: SDVariable, *, output_idx_type: DataType = INT32) -> list[SDVariable]:
    factors, rows = factoring.LU().outputs(x)
    return [factors, rows.cast_to(output_idx_type)]


@translation("Qr", outputs="q r")
def qr(x: SDVariable, *, full_matrices: bool = False) -> list[SDVariable]:
    return factoring.QR(full_matrices).outputs(x)


@translation("Svd", outputs="s u v")
def svd(x: SDVariable, *, compute_uv: bool = True, full_matrices: bool = False) -> list[SDVariable]:
    if not compute_uv:
        nothing = x.graph.literal([], x.dtype)
        return [factoring.SVD(compute_uv=False)(x), nothing, nothing]
    u, s, vh = factoring.SVD(full_matrices).outputs(x)
    return [s, u, transposed(vh)]


@translation("SelfAdjointEigV2", outputs="e v")
def eigenvalues(x: SDVariable, *, compute_v: bool = True) -> list[SDVariable]:
    values, vectors = SymmetricEigen().outputs(x)
    return [values, vectors if compute_v else x.graph.literal([], x.dtype)]
