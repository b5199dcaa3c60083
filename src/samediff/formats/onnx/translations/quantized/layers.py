"""ONNX Runtime's fused layers with 8-bit weights. Each is the float layer on their values."""

from __future__ import annotations

from typing import Any

from samediff.core.dtypes import INT32
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.nn.attention import attend_to_projections
from samediff.formats.onnx.translations.nn.fusions import embed_layer_normalization
from samediff.formats.onnx.translations.nn.recurrent import lstm_translator
from samediff.formats.onnx.translations.operands import require_unused
from samediff.formats.onnx.translations.quantized.quantization import integer_matmul_to_float
from samediff.graph.variable import SDVariable
from samediff.ops.nn.quantization import Dequantize, rounded_to_8_bits
from samediff.ops.primitives.shapes import move_axis

LSTM_ATTRIBUTES = [
    *("activation_alpha", "activation_beta", "activations"),
    *("clip", "direction", "hidden_size", "input_forget"),
]


@translation(
    "QAttention",
    domain=MICROSOFT,
    attributes=["mask_filter_value", "scale", "unidirectional"],
)
def attention(
    x: SDVariable,
    w: SDVariable,
    bias: SDVariable,
    x_scale: SDVariable,
    w_scale: SDVariable,
    mask: SDVariable | None = None,
    x_zero: SDVariable | None = None,
    w_zero: SDVariable | None = None,
    past: SDVariable | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **settings: Any,
) -> list[SDVariable]:
    require_unused(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = integer_matmul_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return attend_to_projections(projected, (), mask, past, None, num_heads=num_heads, **settings)


@translation("DynamicQuantizeLSTM", domain=MICROSOFT, attributes=LSTM_ATTRIBUTES)
def dynamic_lstm(
    x: SDVariable,
    w: SDVariable,
    r: SDVariable,
    bias: SDVariable | None,
    lengths: SDVariable | None,
    h0: SDVariable | None,
    c0: SDVariable | None,
    peepholes: SDVariable | None,
    w_scale: SDVariable,
    w_zero: SDVariable,
    r_scale: SDVariable,
    r_zero: SDVariable,
    **settings: Any,
) -> list[SDVariable]:
    """The whole sequence is rounded in one range, and each step's state in one of its own."""
    w, r = _gate_weights(w, w_scale, w_zero), _gate_weights(r, r_scale, r_zero)
    lstm = lstm_translator(rounds_state=True)
    return lstm(rounded_to_8_bits(x), w, r, bias, lengths, h0, c0, peepholes, **settings)


def _gate_weights(codes: SDVariable, scale: SDVariable, zero: SDVariable) -> SDVariable:
    """From [directions, in, gates], with a scale for each direction or for each of its columns."""
    scale, zero = (v.reshape(codes.dim(0), 1, -1) for v in (scale, zero))
    return move_axis(Dequantize()(codes, scale, zero), 1, 2)


@translation("QEmbedLayerNormalization", domain=MICROSOFT, attributes=["epsilon"])
def embedding(
    ids: SDVariable, segments: SDVariable | None, *inputs: SDVariable | None, **settings: Any
) -> list[SDVariable]:
    """The inputs are three tables, a gain and a shift; a mask; their scales; their zero points."""
    triples = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    floats: list[Any] = [None if each[0] is None else Dequantize()(*each) for each in triples]
    return embed_layer_normalization(ids, segments, *floats, *inputs[5:6], **settings)[:2]


@translation("MatMulInteger16", domain=MICROSOFT)
def matmul_of_16_bits(a: SDVariable, b: SDVariable) -> SDVariable:
    total = a.cast_to(INT32) @ b.cast_to(INT32)
    return total.cast_to("uint32") if a.dtype.kind == b.dtype.kind == "u" else total
