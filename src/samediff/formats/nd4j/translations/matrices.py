"""Products of matrices, and linear algebra."""

from __future__ import annotations

from samediff.core.errors import UnsupportedError
from samediff.formats.nd4j.table import CUSTOM, OpContext, plain, translates
from samediff.formats.nd4j.translations.elementwise import promoted
from samediff.graph.variable import SDVariable
from samediff.ops.linalg import linear_systems, matrices
from samediff.ops.linalg.einsum import TensorDot
from samediff.ops.linalg.factorizations import Cholesky
from samediff.ops.primitives.contraction import MatMul

CUSTOM.update(
    cholesky=plain(Cholesky()),
    cross=plain(matrices.Cross()),
    diag=plain(matrices.Diag()),
    diag_part=plain(matrices.DiagPart()),
    logdet=plain(linear_systems.LogDeterminant()),
    matrix_determinant=plain(linear_systems.Determinant()),
    matrix_diag=plain(matrices.MatrixDiag()),
    matrix_diag_part=plain(matrices.MatrixDiagPart()),
    matrix_inverse=plain(linear_systems.Inverse()),
    matrix_set_diag=plain(matrices.SetDiag()),
    solve=lambda context, a, b: linear_systems.Solve(adjoint=context.b(0, False))(a, b),
    trace=plain(matrices.Trace()),
)


@translates("matmul", "mmul")
def matmul(context: OpContext, a: SDVariable, b: SDVariable) -> SDVariable:
    product = MatMul(*(context.i(slot, 0) for slot in range(3)))(*promoted(a, b))
    return product if (scale := context.t(0, 1)) == 1 else product * scale


@translates("tensordot", "tensormmul")
def tensordot(context: OpContext, a: SDVariable, b: SDVariable) -> SDVariable:
    count = context.i(0)
    if len(context.node.i_args) != 2 * count + 2 or context.i(count + 1) != count:
        raise UnsupportedError(f"{context.node.i_args} are not two counted lists of axes.")
    return TensorDot(context.ints(1, count + 1), context.ints(count + 2))(*promoted(a, b))
