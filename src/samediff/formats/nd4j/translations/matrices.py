"""Products of matrices, and linear algebra."""

from __future__ import annotations

from samediff.core.errors import UnsupportedError
from samediff.formats.nd4j.table import CUSTOM, Call, plain, translates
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
    solve=lambda call, a, b: linear_systems.Solve(adjoint=call.b(0, False))(a, b),
    trace=plain(matrices.Trace()),
)


@translates("matmul", "mmul")
def matmul(call: Call, a: SDVariable, b: SDVariable) -> SDVariable:
    product = MatMul(*(call.i(slot, 0) for slot in range(3)))(*promoted(a, b))
    return product if (scale := call.t(0, 1)) == 1 else product * scale


@translates("tensordot", "tensormmul")
def tensordot(call: Call, a: SDVariable, b: SDVariable) -> SDVariable:
    count = call.i(0)
    if len(call.node.i_args) != 2 * count + 2 or call.i(count + 1) != count:
        raise UnsupportedError(f"{call.node.i_args} are not two counted lists of axes.")
    return TensorDot(call.ints(1, count + 1), call.ints(count + 2))(*promoted(a, b))
