"""Matrix products and activations."""

from __future__ import annotations

from collections.abc import Callable

from samediff.core.dtypes import FLOAT64, is_float, working_type
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.onnx.translations.shapes import flatten
from samediff.formats.operands import axis_of, chosen
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.linalg.einsum import Einsum
from samediff.ops.linalg.linear_systems import Determinant
from samediff.ops.nn import activations
from samediff.ops.nn.activations import Gelu, LogSoftmax, Softmax
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.shapes import shape_of


@translation("Gemm")
def gemm(
    a: SDVariable,
    b: SDVariable,
    c: SDVariable | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> SDVariable:
    """A product that would overflow a narrow float may fit once it is scaled."""
    dtype = MatMul().require_same_type(*(x.dtype for x in (a, b, c) if x is not None))
    wide = dtype if alpha == 1 else working_type(dtype)
    y = MatMul(bool(transA), bool(transB))(a.cast_to(wide), b.cast_to(wide))
    if not is_float(y.dtype) and (alpha, beta) != (1, 1):
        y = y.cast_to(FLOAT64)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y += _scaled(c.cast_to(y.dtype), beta)
    return y.cast_to(dtype)


def _scaled(x: SDVariable, factor: float) -> SDVariable:
    return x if factor == 1 else x * factor


@equivalent("Einsum")
def einsum(*, equation: str) -> DynamicCustomOp:
    return Einsum(equation)


equivalent("Det")(lambda: Determinant())


@equivalent("Softmax", since=13)
def softmax(*, axis: int = -1) -> DynamicCustomOp:
    return Softmax(axis)


@equivalent("LogSoftmax", since=13)
def log_softmax(*, axis: int = -1) -> DynamicCustomOp:
    return LogSoftmax(axis)


@translation("Softmax")
def flat_softmax(x: SDVariable, *, axis: int = 1) -> SDVariable:
    return _across_trailing_axes(Softmax(), x, axis)


@translation("LogSoftmax")
def flat_log_softmax(x: SDVariable, *, axis: int = 1) -> SDVariable:
    return _across_trailing_axes(LogSoftmax(), x, axis)


def _across_trailing_axes(
    op: Callable[[SDVariable], SDVariable], x: SDVariable, axis: int
) -> SDVariable:
    """Before opset 13, the softmax family takes all axes from `axis` on as one."""
    if axis == -1 or axis_of(x, axis) == x.ndim - 1:
        return op(x)
    return op(flatten(x, axis=axis)).reshape(shape_of(x))


@equivalent("Gelu")
def gelu(*, approximate: str = "none") -> DynamicCustomOp:
    return Gelu(chosen("approximate", approximate, {"none": False, "tanh": True}))


@translation("Hardmax", since=13)
def hardmax(x: SDVariable, *, axis: int = -1) -> SDVariable:
    if x.dims[axis_of(x, axis)] == 0:
        return x
    return positions_along(x, axis).eq(x.argmax(axis, keepdims=True)).cast_to(x.dtype)


@translation("Hardmax")
def flat_hardmax(x: SDVariable, *, axis: int = 1) -> SDVariable:
    return _across_trailing_axes(hardmax, x, axis)


@equivalent("LeakyRelu")
def leaky_relu(*, alpha: float = 0.01) -> DynamicCustomOp:
    return activations.LeakyRelu(alpha)


@equivalent("Elu")
def elu(*, alpha: float = 1.0) -> DynamicCustomOp:
    return activations.Elu(alpha)


@equivalent("Celu")
def celu(*, alpha: float = 1.0) -> DynamicCustomOp:
    return activations.Celu(alpha)


@equivalent("Selu")
def selu(
    *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> DynamicCustomOp:
    return activations.Selu(alpha=alpha, scale=gamma)


@equivalent("HardSigmoid")
def hard_sigmoid(*, alpha: float = 0.2, beta: float = 0.5) -> DynamicCustomOp:
    return activations.HardSigmoid(alpha, beta)


@equivalent("ThresholdedRelu")
def thresholded_relu(*, alpha: float = 1.0) -> DynamicCustomOp:
    return activations.ThresholdedRelu(alpha)


@translation("Shrink")
def shrink(x: SDVariable, *, bias: float = 0.0, lambd: float = 0.5) -> SDVariable:
    """Its function body would round both attributes for an integer `x`."""
    wide = x.cast_to(working_type(x.dtype) if is_float(x.dtype) else FLOAT64)
    return where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)).cast_to(x.dtype)


@equivalent("Swish")
def swish(*, alpha: float = 1.0) -> DynamicCustomOp:
    return activations.Swish(alpha)


equivalent("PRelu", since=7)(lambda: activations.PRelu())
equivalent("HardSwish")(lambda: activations.HardSwish())
equivalent("Mish")(lambda: activations.Mish())
equivalent("Softplus")(lambda: activations.Softplus())
equivalent("Softsign")(lambda: activations.Softsign())
