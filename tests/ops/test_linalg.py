"""Products, diagonals, linear systems and factorisations."""

import numpy as np
import scipy.linalg
from ops.harness import case, checks, integers, normal

from samediff import make_op
from samediff.ops.linalg.linear_systems import Cofactors

SINGULAR = np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 5]])


def well_conditioned(*batch):
    return normal(*batch, 4, 4)[..., [2, 0, 3, 1], :] / 2 + 3 * np.eye(4)[[2, 0, 3, 1]]


def positive_definite(*batch):
    x = normal(*batch, 4, 4)
    return x @ x.mT + np.eye(4)


def each(function):
    return lambda *batches: np.array(list(map(function, *batches)))


def packed_lu(x):
    packed, swaps = scipy.linalg.lu_factor(x)
    rows = np.arange(len(x))
    for i, j in enumerate(swaps):
        rows[[i, j]] = rows[[j, i]]
    return packed, rows


def with_diagonal(x, diagonal):
    y = x.copy()
    for matrix, values in zip(y, diagonal):
        np.fill_diagonal(matrix, values)
    return y


def cofactors(x):
    def minor(i, j):
        return (-1) ** (i + j) * scipy.linalg.det(np.delete(np.delete(x, i, 0), j, 1))

    return np.array([[minor(i, j) for j in range(len(x))] for i in range(len(x))])


def ridge(a, b, penalty):
    return scipy.linalg.solve(a.T @ a + penalty * np.eye(a.shape[1]), a.T @ b)


def einsum(equation, *shapes):
    inputs = [equation, *(normal(*shape) for shape in shapes)]
    return case("einsum", inputs, np.einsum, id=f"einsum-{equation}")


CASES = [
    case(lambda g, x: g.linalg.eigh(x)[0], [normal(2, 4, 4)], np.linalg.eigvalsh, id="linalg.eigh"),
    case("mmul", [normal(3, 5), normal(5, 7)], np.matmul),
    case("mmul", [normal(2, 1, 3, 5), normal(4, 5, 2)], np.matmul, id="mmul-broadcast"),
    case("mmul", [normal(5), normal(2, 5, 3)], np.matmul, id="mmul-vector-first"),
    case("linalg.matmul", [integers(-9, 9, 2, 3, 5), integers(-9, 9, 5)], np.matmul),
    case("linalg.mmul", [normal(5, 3), normal(7, 5), True, True, True], lambda a, b, *_: b @ a),
    case(
        "batch_mmul",
        [[normal(2, 3), normal(4, 5)], [normal(6, 3), normal(2, 5)]],
        lambda xs, ys: [x @ y.T for x, y in zip(xs, ys)],
        transpose_b=True,
    ),
    case(
        "tensor_mmul",
        [normal(3, 2, 4), normal(4, 5, 3), (0, -1), (2, 0)],
        lambda a, b, *axes: np.tensordot(a, b, axes),
    ),
    einsum("bhqd,bhkd->bqhk", (2, 3, 4, 5), (2, 3, 6, 5)),
    einsum("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
    einsum("ij, jk, kl -> li", (2, 3), (3, 4), (4, 5)),
    einsum("iji,k->kj", (3, 2, 3), (4,)),
    einsum("iii", (3, 3, 3)),
    einsum("bA,,b", (1, 3), (), (4,)),
    case("linalg.cross", [normal(2, 3), normal(3)], np.cross),
    case("math.cross", [normal(3, 2), normal(3, 2)], lambda a, b: np.cross(a, b, axis=0), axis=0),
    case("linalg.diag", [normal(4)], np.diag),
    case("math.diag", [normal(2, 3)], lambda x: np.diag(x.ravel()).reshape(2, 3, 2, 3)),
    case("linalg.diag_part", [normal(5, 3)], np.diag),
    case("math.diag_part", [normal(2, 3, 2, 3)], lambda x: np.einsum("ijij->ij", x)),
    case("math.set_diag", [normal(2, 3, 4), normal(2, 3)], with_diagonal),
    case("math.trace", [normal(2, 4, 3)], np.linalg.trace),
    case("linalg.triu", [normal(2, 3, 4), 1], np.triu),
    case("linalg.tril", [normal(4, 3), np.array(-1)], np.tril),
    case("linalg.matrix_band_part", [normal(4, 5), 1, 2], lambda x, *_: np.triu(np.tril(x, 2), -1)),
    case("linalg.matrix_band_part", [normal(4, 5), -1, 0], lambda x, *_: np.tril(x)),
    case("math.matrix_determinant", [well_conditioned(2)], scipy.linalg.det),
    case("math.matrix_determinant", [SINGULAR], lambda x: 0.0, derivatives=1, id="det-singular"),
    case(Cofactors(), [well_conditioned()], cofactors),
    case("math.matrix_inverse", [well_conditioned(2)], each(scipy.linalg.inv)),
    case("linalg.logdet", [positive_definite(2)], lambda x: np.log(scipy.linalg.det(x))),
    case("linalg.solve", [well_conditioned(2, 1), normal(3, 4, 2)], np.linalg.solve),
    case(
        "linalg.solve",
        [well_conditioned(), normal(4), True],
        lambda a, b, _: scipy.linalg.solve(a.T, b),
        id="linalg.solve-adjoint-vector",
    ),
    case(
        "linalg.triangular_solve",
        [positive_definite(2), normal(4, 3)],
        lambda a, b: np.linalg.solve(np.tril(a), b),
    ),
    case(
        "linalg.triangular_solve",
        [positive_definite() + normal(4, 4) / 9, normal(4, 3), False, True],
        lambda a, b, *_: np.linalg.solve(np.triu(a).T, b),
        id="linalg.triangular_solve-upper-adjoint",
    ),
    case("linalg.lstsq", [normal(7, 3), normal(7, 2)], lambda a, b: scipy.linalg.lstsq(a, b)[0]),
    case("linalg.lstsq", [normal(3, 7), normal(3)], lambda a, b: scipy.linalg.lstsq(a, b)[0]),
    case("linalg.lstsq", [normal(3, 5), normal(3, 2), 0.5], ridge, id="linalg.lstsq-ridge"),
    case(
        "linalg.cholesky",
        [positive_definite(2)],
        each(lambda x: scipy.linalg.cholesky(x, lower=True)),
    ),
    case("linalg.lu", [well_conditioned()], packed_lu),
    case(
        "linalg.lu",
        [well_conditioned(2)],
        lambda xs: tuple(map(np.array, zip(*map(packed_lu, xs)))),
        id="linalg.lu-batch",
    ),
    case("linalg.qr", [normal(2, 5, 3)], np.linalg.qr),
    case("linalg.qr", [normal(3, 5)], scipy.linalg.qr, id="linalg.qr-wide"),
    case("linalg.qr", [normal(5, 3)], scipy.linalg.qr, full_matrices=True, derivatives=0),
    case(
        lambda graph, x: [abs(y) for y in make_op("self_adjoint_eig")(x)],  # signs are arbitrary
        [normal(4, 4)],
        lambda x: [abs(y) for y in scipy.linalg.eigh(x, lower=True)],
        id="self_adjoint_eig",
    ),
    case("linalg.svd", [normal(2, 5, 3), False], np.linalg.svd),
    case("linalg.svd", [normal(3, 5), False], scipy.linalg.svd, id="linalg.svd-wide"),
    case("linalg.svd", [normal(4, 4), True], np.linalg.svd, id="linalg.svd-full-square"),
    case("linalg.svd", [normal(5, 3), True], scipy.linalg.svd, derivatives=0, id="linalg.svd-full"),
    case("linalg.svd", [normal(3, 5)], scipy.linalg.svdvals, compute_uv=False, id="svd-values"),
]
TestCases = checks(CASES)
