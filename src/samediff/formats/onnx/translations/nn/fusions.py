"""The fused ops that ONNX Runtime's optimisers leave in a file, apart from attention."""

from __future__ import annotations

from typing import Any

from samediff.core.dtypes import INT32
from samediff.core.errors import ArgumentError
from samediff.formats.onnx.table import MICROSOFT, equivalent, translation
from samediff.formats.onnx.translations.nn.layers import gemm, selu
from samediff.formats.onnx.translations.nn.normalization import (
    layer_normalization,
    rms_normalization,
)
from samediff.formats.onnx.translations.nn.windows import CONVOLUTION_ATTRIBUTES, convolution
from samediff.formats.operands import chosen
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.math.functions import ClipByValue
from samediff.ops.nn.activations import (
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Relu,
    Sigmoid,
    Softplus,
    Softsign,
    Swish,
    ThresholdedRelu,
)
from samediff.ops.nn.normalization import LayerNorm
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.shapes import full_like, move_axis
from samediff.ops.primitives.transcendental import tanh
from samediff.ops.tensors.creation import iota


def _plus(x: SDVariable, bias: SDVariable | None) -> SDVariable:
    return x if bias is None else x + bias


equivalent("Gelu", domain=MICROSOFT)(lambda: Gelu())


@equivalent("QuickGelu", domain=MICROSOFT)
def quick_gelu(*, alpha: float = 1.702) -> DynamicCustomOp:
    return Swish(alpha)


@translation("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: SDVariable, bias: SDVariable) -> SDVariable:
    return Gelu()(x + bias)


@translation("FastGelu", domain=MICROSOFT)
def fast_gelu(x: SDVariable, bias: SDVariable | None = None) -> SDVariable:
    return Gelu(approximate=True)(_plus(x, bias))


@translation("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: SDVariable,
    skip: SDVariable,
    gain: SDVariable,
    shift: SDVariable | None = None,
    bias: SDVariable | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[SDVariable]:
    total = _plus(x + skip, bias)
    return [*layer_normalization(total, gain, shift, epsilon=epsilon), total]


@translation("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: SDVariable,
    skip: SDVariable,
    gain: SDVariable,
    bias: SDVariable | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[SDVariable]:
    total = _plus(x + skip, bias)
    y, inverse = rms_normalization(total, gain, epsilon=epsilon)
    return [y, full_like(inverse, 0), inverse, total]


@translation("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: SDVariable,
    segments: SDVariable | None,
    words: SDVariable,
    places: SDVariable,
    segment_table: SDVariable | None,
    gain: SDVariable,
    shift: SDVariable,
    mask: SDVariable | None = None,
    positions: SDVariable | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only says whether the lengths are read
) -> list[SDVariable]:
    positions = iota(ids.dim(1), ids) if positions is None else positions
    total = Gather()(words, ids) + Gather()(places, positions)
    total = total if segments is None else total + Gather()(segment_table, segments)
    present = full_like(ids, 0) if mask is None else mask.eq(1)
    return [LayerNorm(epsilon=epsilon)(total, gain, shift), present.cast_to(INT32).sum(1), total]


@translation("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: SDVariable,
    b: SDVariable,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> SDVariable:
    a, b = (
        move_axis(x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB))
    )
    return gemm(a, b, alpha=alpha, transA=transA, transB=transB)


def _activated(x: SDVariable, name: str, *parameters: float) -> SDVariable:
    functions = {
        "": lambda: x,
        "Relu": lambda: Relu()(x),
        "Tanh": lambda: tanh(x),
        "Sigmoid": lambda: Sigmoid()(x),
        "HardSwish": lambda: HardSwish()(x),
        "Softplus": lambda: Softplus()(x),
        "Softsign": lambda: Softsign()(x),
        "Elu": lambda: Elu(*parameters[:1])(x),
        "Selu": lambda: selu(**dict(zip(("alpha", "gamma"), parameters)))(x),
        "ThresholdedRelu": lambda: ThresholdedRelu(*parameters[:1])(x),
        "LeakyRelu": lambda: LeakyRelu(*parameters[:1])(x),
        "HardSigmoid": lambda: HardSigmoid(*parameters[:2])(x),
        "Clip": lambda: ClipByValue()(x, *parameters[:2]),
    }
    return chosen("activation", name, functions)()


@translation("FusedConv", domain=MICROSOFT, attributes=CONVOLUTION_ATTRIBUTES)
def fused_convolution(
    x: SDVariable,
    w: SDVariable,
    bias: SDVariable | None = None,
    residual: SDVariable | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **placement: Any,
) -> SDVariable:
    y = _plus(convolution(**placement)(x, w, bias), residual)
    return _activated(y, activation, *activation_params)


@translation("FusedGemm", domain=MICROSOFT, attributes=["alpha", "beta", "transA", "transB"])
def fused_gemm(
    a: SDVariable,
    b: SDVariable,
    c: SDVariable | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> SDVariable:
    given = activation_alpha, activation_beta, activation_gamma
    parameters = [value for value in given if value is not None]
    if parameters and activation_alpha is None:
        raise ArgumentError("its activation needs an activation_alpha too.")
    return _activated(gemm(a, b, c, **attributes), activation, *parameters)
