"""Diagonals and triangles of the matrices in the last two axes, and products of vectors."""

from __future__ import annotations

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import INT64
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.dims import dim_product, smaller
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import fill_value
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.slicing import Stack
from samediff.ops.shape_checks import may_match, require_matrices
from samediff.ops.tensors.creation import diagonal_numbers, iota


def transposed(x: SDVariable) -> SDVariable:
    """Each matrix's transpose."""
    return move_axis(x, -1, -2)


def _diagonals_of(x: SDVariable) -> SDVariable:
    require_matrices(x.dims)
    return diagonal_numbers(x.dim(-2), x.dim(-1), x)


def _only(kept: SDVariable, x: SDVariable) -> SDVariable:
    return where(kept, x, fill_value(0, x.dtype))


@op_dataclass
class Triangle(CompositeOp):
    """Keeps what is on and above (`upper`) or on and below diagonal k, and zeroes the rest."""

    op_name = "triangle"
    same_type_inputs = (0,)

    upper: bool = b_arg(0, default=True)

    def decompose(self, x: SDVariable, k: SDVariable | None = None) -> SDVariable:
        k = x.graph.literal(0) if k is None else k
        self.require_integer(k.dtype)
        diagonals, k = _diagonals_of(x), k.reshape(()).cast_to(INT64)
        return _only(diagonals >= k if self.upper else diagonals <= k, x)


triu, tril = Triangle(upper=True), Triangle(upper=False)


class BandPart(CompositeOp):
    """Keeps so many diagonals below and above the main one; a negative count keeps all."""

    op_name = "matrix_band_part"
    same_type_inputs = (0,)

    def decompose(self, x: SDVariable, below: SDVariable, above: SDVariable) -> SDVariable:
        for count in (below, above):
            self.require_integer(count.dtype)
        below, above = (count.reshape(()).cast_to(INT64) for count in (below, above))
        k = _diagonals_of(x)
        return _only(((below < 0) | (-k <= below)) & ((above < 0) | (k <= above)), x)


class MatrixDiag(CompositeOp):
    """Diagonal matrices, [..., n, n], from their diagonals, [..., n]."""

    op_name = "matrix_diag"

    def decompose(self, x: SDVariable) -> SDVariable:
        return _only(diagonal_numbers(x.dim(-1), x.dim(-1), x).eq(0), x.expand_dims(-1))


def _flattened(x: SDVariable) -> tuple[SDVariable, SDVariable]:
    """Each matrix as a vector, and the offsets of its diagonal in that."""
    require_matrices(x.dims)
    *batch, rows, columns = x.sizes
    return x.reshape([*batch, rows * columns]), iota(smaller(rows, columns), x) * (columns + 1)


class MatrixDiagPart(CompositeOp):
    """Each matrix's main diagonal."""

    op_name = "matrix_diag_part"

    def decompose(self, x: SDVariable) -> SDVariable:
        return Gather(-1)(*_flattened(x))


class SetDiag(CompositeOp):
    """The matrices with their main diagonals replaced."""

    op_name = "matrix_set_diag"

    def decompose(self, x: SDVariable, diagonal: SDVariable) -> SDVariable:
        flat, offsets = _flattened(x)
        diagonal = diagonal.broadcast_to([*x.sizes[:-2], offsets.dim(0)])
        return Scatter(-1)(flat, offsets, diagonal).reshape(x.sizes)


class Trace(CompositeOp):
    """The sum of each matrix's main diagonal."""

    op_name = "trace"

    def decompose(self, x: SDVariable) -> SDVariable:
        return MatrixDiagPart()(x).sum(-1)


class Diag(CompositeOp):
    """A tensor of twice the rank, with y[i, j, ..., i, j, ...] = x[i, j, ...] and else zeros."""

    op_name = "diag"

    def decompose(self, x: SDVariable) -> SDVariable:
        return MatrixDiag()(x.reshape(-1)).reshape(x.sizes * 2)


class DiagPart(CompositeOp):
    """Undoes `Diag`. A plain matrix need not be square."""

    op_name = "diag_part"

    def decompose(self, x: SDVariable) -> SDVariable:
        half = x.ndim // 2
        if x.ndim == 2:
            return MatrixDiagPart()(x)
        if not may_match(x.dims[:half], x.dims[half:]):
            raise ShapeError(f"it needs a shape like [a, b, a, b], not {shape_text(x.dims)}.")
        square = x.reshape([dim_product(x.sizes[:half])] * 2)
        return MatrixDiagPart()(square).reshape(x.sizes[:half])


@op_dataclass
class Cross(CompositeOp):
    """The cross product of the 3-vectors along an axis."""

    op_name = "cross"

    axis: int = i_arg(0, default=-1)

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        a, b = (move_axis(x, self.require_axis(self.axis, x.dims), -1) for x in (a, b))
        if not all(may_be_equal(x.dims[-1], 3) for x in (a, b)):
            raise ShapeError(f"it needs vectors of 3 elements, not {a.dims[-1]} and {b.dims[-1]}.")
        parts = (a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1)))
        return Stack(self.axis)(*parts)
