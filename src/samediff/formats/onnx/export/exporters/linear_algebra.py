"""Linear systems and determinants. ONNX has next to none, so they are loops over columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from samediff.core.dtypes import FLOAT32, working_type
from samediff.formats.onnx.export.native import Exported, Onnx, exporter, with_control_flow
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.loop import build_while
from samediff.ops.linalg.factorizations import LU, Cholesky
from samediff.ops.linalg.linear_systems import (
    Determinant,
    SignedLogDeterminant,
    SolveMatrices,
    identity_like,
)
from samediff.ops.linalg.matrices import transposed
from samediff.ops.primitives.arithmetic import Sign
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.transcendental import log, sqrt


@exporter(LU)
def lu(op: DynamicCustomOp, x: SDVariable) -> Exported:
    packed, order, _ = _factored(x)
    return [packed.cast_to(x.dtype), order]


@exporter(Determinant)
def determinant(op: DynamicCustomOp, x: SDVariable) -> Exported:
    if x.dtype == FLOAT32:
        return Onnx("Det", x)
    packed, _, sign = _factored(x)
    return (sign * _diagonal(packed).prod(-1)).cast_to(x.dtype)


@exporter(SignedLogDeterminant)
def signed_log_determinant(op: DynamicCustomOp, x: SDVariable) -> Exported:
    packed, _, sign = _factored(x)
    pivots = _diagonal(packed)
    return [y.cast_to(x.dtype) for y in (sign * Sign()(pivots).prod(-1), log(abs(pivots)).sum(-1))]


@exporter(SolveMatrices)
def solve(op: SolveMatrices, a: SDVariable, b: SDVariable) -> Exported:
    dtype = a.dtype
    a, b = _widened(a), _widened(b)
    b = b.broadcast_to((a.sum(-1, True) + b).sizes)
    if op.part != "whole":
        return _substituted(a, b, op.part == "lower").cast_to(dtype)
    packed, order, _ = _factored(a)
    b = Gather(-2, b.ndim - 2)(b, order.broadcast_to(b.sizes[:-1]))
    b = _substituted(where(identity_like(a) > 0, 1, packed), b, is_lower=True)
    return _substituted(packed, b, is_lower=False).cast_to(dtype)


@exporter(Cholesky)
def cholesky(op: DynamicCustomOp, x: SDVariable) -> Exported:
    def step(k: SDVariable, m: SDVariable) -> list[SDVariable]:
        rows, columns = positions_along(m, -2), positions_along(m, -1)
        pivot = _row(_column(m, k), k)
        column = where(rows < k, 0, _column(m, k) / sqrt(After()(pivot, Assert()(~(pivot <= 0)))))
        rest = where(columns > k, m - column @ transposed(column), m)
        return [where(columns.eq(k), column, rest)]

    return _for_each_column(step, _widened(x))[0].cast_to(x.dtype)


def _factored(x: SDVariable) -> list[SDVariable]:
    """What `LU` gives, by elimination with row pivoting, and the sign of its permutation."""

    def step(k: SDVariable, m: SDVariable, order: SDVariable, sign: SDVariable) -> list[SDVariable]:
        rows, columns = positions_along(m, -2), positions_along(m, -1)
        best = where(rows < k, -1, abs(_column(m, k))).argmax(-2)
        swap = where(columns.eq(k), best, where(columns.eq(best), k, columns))
        m, order = (Gather(m.ndim - 2, m.ndim - 2)(values, swap) for values in (m, order))
        pivot = _row(_column(m, k), k)
        factors = _column(m, k) / where(pivot.eq(0), 1, pivot)
        below = where(columns.eq(k), factors, where(columns > k, m - factors * _row(m, k), m))
        return [where(rows > k, below, m), order, where(best.squeeze(-1).eq(k), sign, -sign)]

    wide = _widened(x)
    order = positions_along(x, -1).broadcast_to(x.sizes[:-1])
    sign = x.graph.literal(1, wide.dtype).broadcast_to(x.sizes[:-2])
    return _for_each_column(step, wide, order, sign)


def _substituted(a: SDVariable, b: SDVariable, is_lower: bool) -> SDVariable:
    """The solution for one triangle of `a`."""

    def step(done: SDVariable, a: SDVariable, x: SDVariable) -> list[SDVariable]:
        k, rows = done if is_lower else a.dim(-1) - 1 - done, positions_along(a, -2)
        pivot = _row(_column(a, k), k)
        solved = _row(x, k) / After()(pivot, Assert()(pivot.neq(0)))
        rest = where(rows > k if is_lower else rows < k, x - _column(a, k) * solved, x)
        return [a, where(rows.eq(k), solved, rest)]

    return _for_each_column(step, a, b)[1]


def _for_each_column(
    step: Callable[..., Sequence[SDVariable]], *state: SDVariable
) -> list[SDVariable]:
    """Apply `step(k, *state)` for each column of the first value. Shapes stay as they are."""

    def loop(*start: SDVariable) -> list[SDVariable]:
        def shaped(values: Sequence[SDVariable]) -> list[SDVariable]:
            return [x.reshape(like.sizes) for x, like in zip(values, start)]

        def body(k: SDVariable, *values: SDVariable) -> list[SDVariable]:
            return [k + 1 < count, k + 1, *shaped(step(k, *values))]

        first, count = start[0].graph.literal(0), start[0].dim(-1)
        return shaped(build_while(first < count, [first, *start], body)[1:])

    return with_control_flow(loop, *state)


def _widened(x: SDVariable) -> SDVariable:
    return x.cast_to(working_type(x.dtype))


def _row(x: SDVariable, k: SDVariable) -> SDVariable:
    return Gather(-2)(x, k.reshape(1))


def _column(x: SDVariable, k: SDVariable) -> SDVariable:
    return Gather(-1)(x, k.reshape(1))


def _diagonal(x: SDVariable) -> SDVariable:
    return where(identity_like(x) > 0, x, 0).sum(-1)
