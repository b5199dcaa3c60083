"""Linear systems, inverses and determinants of the matrices in the last two axes, by LAPACK."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from samediff.core.checks import broadcast_shapes, may_be_equal
from samediff.core.dtypes import INT64, Array, DataType, working_type
from samediff.core.errors import ArgumentError, ShapeError
from samediff.core.sizes import Shape
from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.linalg.matrices import transposed, tril, triu
from samediff.ops.primitives.elementwise import sum_like
from samediff.ops.primitives.slicing import concat, narrow
from samediff.ops.primitives.transcendental import log
from samediff.ops.scipy_extra import scipy_function
from samediff.ops.shape_checks import require_matrices, side_of_squares
from samediff.ops.tensors.creation import diagonal_numbers

# Which part of a matrix is read.
Part: TypeAlias = Literal["whole", "lower", "upper"]


def identity_like(x: SDVariable) -> SDVariable:
    """The identity matrix that fits the columns of `x`."""
    return diagonal_numbers(x.dim(-1), x.dim(-1), x).eq(0).cast_to(x.dtype)


class MatrixRoutine(DynamicCustomOp):
    """A primitive on float matrices, which are computed in float32 at least."""

    # What it means if LAPACK gives up.
    failure: ClassVar[str] = "a matrix holds NaN or infinity. It needs finite numbers."

    def calculate_output_data_types(self, *inputs: Any, **_: Any) -> list[DataType]:
        return [self.require_float(*inputs)]

    def compute(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        raise NotImplementedError

    def reference(self, x: Array) -> list[Array]:
        return self.computed(x)

    def computed(self, *inputs: Array) -> list[Array]:
        dtype = inputs[0].dtype
        try:
            results = self.compute(*(x.astype(working_type(dtype), copy=False) for x in inputs))
        except np.linalg.LinAlgError:
            raise ArgumentError(self.failure) from None
        return [y if y.dtype == INT64 else y.astype(dtype) for y in map(np.asarray, results)]


@op_dataclass
class SolveMatrices(MatrixRoutine):
    """The x for which a @ x is b, where only `part` of a counts. Batch axes broadcast."""

    op_name = "solve_matrices"
    failure = "a matrix is singular, so it has no inverse. For the closest fit, use lstsq."

    part: Part = i_arg(0, default="whole")

    def calculate_output_shape(self, a: Shape, b: Shape) -> list[Shape]:
        require_matrices(b)
        if not may_be_equal(side := side_of_squares(a), b[-2]):
            raise ShapeError(f"the right-hand side needs {side} rows, but has {b[-2]}.")
        return [(*broadcast_shapes(tuple(a[:-2]), tuple(b[:-2])), *b[-2:])]

    def reference(self, a: Array, b: Array) -> list[Array]:  # type: ignore[override]
        return self.computed(a, b)

    def compute(self, a: Array, b: Array) -> list[Array]:
        if self.part == "whole":
            return [np.linalg.solve(a, b)]
        solve_triangular = scipy_function("linalg", "solve_triangular")
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, x = (np.broadcast_to(m, batch + m.shape[-2:]) for m in (a, b))
        x = x.copy()
        for i in np.ndindex(batch) if x.size else ():
            x[i] = solve_triangular(a[i], x[i], lower=self.part == "lower", check_finite=False)
        return [x]

    def adjoint(self, a: SDVariable, b: SDVariable) -> SDVariable:
        """The solution for the transpose of `a`."""
        mirrored: dict[Part, Part] = {"whole": "whole", "lower": "upper", "upper": "lower"}
        return SolveMatrices(mirrored[self.part])(transposed(a), b)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (a, b), (x,) = node.inputs, node.outputs
        for_b = self.adjoint(a, grad)
        for_a = -(for_b @ transposed(x))
        if self.part != "whole":
            for_a = tril(for_a) if self.part == "lower" else triu(for_a)
        return [sum_like(for_a, a), sum_like(for_b, b)]


@op_dataclass
class Solve(CompositeOp):
    """The x for which a @ x, or with `adjoint` its transpose's, is b: matrices, or one vector."""

    op_name = "solve"

    part: Part = i_arg(0, default="whole")
    adjoint: bool = b_arg(0, default=False)

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        if b.ndim == 1:
            return self(a, b.expand_dims(1)).squeeze(-1)
        require_matrices(a.dims)
        solve = SolveMatrices(self.part)
        return solve.adjoint(a, b) if self.adjoint else solve(a, b)


class Inverse(CompositeOp):
    """The inverse."""

    op_name = "matrix_inverse"

    def decompose(self, x: SDVariable) -> SDVariable:
        return SolveMatrices()(x, identity_like(x))


class PseudoInverse(MatrixRoutine):
    """The Moore-Penrose inverse. Singular values that are lost in rounding count as zero."""

    op_name = "pinv"

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        require_matrices(x)
        return [(*x[:-2], x[-1], x[-2])]

    def compute(self, x: Array) -> list[Array]:
        return [np.linalg.pinv(finite(x), max(x.shape[-2:]) * np.finfo(x.dtype).eps)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        # Golub and Pereyra's derivative, which holds while the rank does not change.
        (x,), (y,) = node.inputs, node.outputs
        left, right = transposed(grad) @ y @ transposed(y), transposed(y) @ y @ transposed(grad)
        inside = transposed(y) @ grad @ transposed(y)
        return [left - x @ (y @ left) + right - right @ y @ x - inside]


def finite(x: Array) -> Array:
    """LAPACK's iterations may never end on an infinity, so they must not meet one."""
    if not np.isfinite(x).all():
        raise np.linalg.LinAlgError
    return x


@op_dataclass
class LeastSquares(CompositeOp):
    """The shortest x that minimises |a @ x - b| ** 2 + l2_regularizer * |x| ** 2."""

    op_name = "lstsq"

    l2_regularizer: float = t_arg(0, default=0.0)

    def validate(self) -> None:
        self.require_at_least(0, "l2_regularizer")

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        require_matrices(a.dims)
        if not self.l2_regularizer:
            return PseudoInverse()(a) @ b
        # The penalty is that of further equations, which ask for each unknown to be 0.
        penalty = identity_like(a) * self.l2_regularizer**0.5
        penalty = penalty.broadcast_to([*a.sizes[:-2], *penalty.sizes])
        return narrow(PseudoInverse()(concat([a, penalty], -2)), -1, 0, a.dim(-2)) @ b


class Determinant(MatrixRoutine):
    """The determinant."""

    op_name = "matrix_determinant"

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        side_of_squares(x)
        return [tuple(x[:-2])]

    def compute(self, x: Array) -> list[Array]:
        return [np.linalg.det(x)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad.expand_dims((-2, -1)) * Cofactors()(node.inputs[0])]


class Cofactors(MatrixRoutine):
    """The gradient of the determinant, which singular matrices have too."""

    op_name = "cofactors"

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        side_of_squares(x)
        return [tuple(x)]

    def compute(self, x: Array) -> list[Array]:
        is_finite = np.isfinite(x).all((-2, -1), keepdims=True)
        u, s, vh = np.linalg.svd(np.where(is_finite, x, 0))
        others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
        sign = np.sign(np.linalg.det(u @ vh))[..., None, None]
        return [np.where(is_finite, sign * (u * others[..., None, :]) @ vh, np.nan)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (x,), (y,) = node.inputs, node.outputs
        inverse = transposed(Inverse()(x))
        return [(grad * y).sum((-2, -1), True) * inverse - y @ transposed(grad) @ inverse]


class SignedLogDeterminant(MatrixRoutine):
    """The determinant's sign, and the logarithm of its magnitude."""

    op_name = "slogdet"

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_float(x)] * 2

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        return Determinant().calculate_output_shape(x) * 2

    def compute(self, x: Array) -> list[Array]:
        return list(np.linalg.slogdet(x))

    def do_diff(self, node: Node, for_sign: SDVariable, grad: SDVariable) -> Gradients:
        return [grad.expand_dims((-2, -1)) * transposed(Inverse()(node.inputs[0]))]


class LogDeterminant(CompositeOp):
    """The logarithm of the determinant, without overflow. It is NaN where that is negative."""

    op_name = "logdet"

    def decompose(self, x: SDVariable) -> SDVariable:
        sign, magnitude = SignedLogDeterminant().outputs(x)
        return magnitude + log(sign)
