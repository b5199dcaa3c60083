"""Weights that are packed several to a byte, in blocks that share a scale."""

from __future__ import annotations

import math

import numpy as np

from samediff.core.dtypes import FLOAT16, FLOAT32, INT32, is_float
from samediff.core.errors import UnsupportedError, quoted
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.operands import require_unused
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import Bitcast
from samediff.ops.primitives.slicing import concat, narrow
from samediff.ops.tensors.creation import iota


def _unpacked(rows: SDVariable, bits: int) -> SDVariable:
    """The fields of each row of bytes, lowest bits first."""
    fields = (rows.cast_to(INT32).expand_dims(-1) >> np.arange(0, 8, bits)) & ((1 << bits) - 1)
    return fields.reshape(rows.dim(0), rows.dim(1) * (8 // bits))


@translation("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    x: SDVariable,
    w: SDVariable,
    scales: SDVariable,
    zeros: SDVariable | None = None,
    groups: SDVariable | None = None,
    bias: SDVariable | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # only permits a coarser product
    weight_prepacked: int = 0,
) -> SDVariable:
    require_unused(weight_prepacked=weight_prepacked, bits=bits not in (2, 4, 8))
    blocks = iota(K, x) // block_size if groups is None else narrow(groups, 0, 0, K)
    steps = narrow(_unpacked(w.reshape(N, -1), bits), 1, 0, K).cast_to(FLOAT32)
    if zeros is None:
        steps -= 2 ** (bits - 1)
    else:
        zeros = zeros.reshape(N, -1)
        zeros = zeros if is_float(zeros.dtype) else _unpacked(zeros, bits)
        steps -= Gather(1)(zeros.cast_to(FLOAT32), blocks)
    weights = steps * Gather(1)(scales.reshape(N, -1).cast_to(FLOAT32), blocks)
    y = MatMul(transpose_b=True)(x, weights.cast_to(x.dtype))
    return y if bias is None else y + bias


# GGML's formats whose blocks hold 32 numbers, with the bytes in each block.
BLOCK_BYTES = {
    "q4_0": 18,
    "q4_1": 20,
    "q5_0": 22,
    "q5_1": 24,
    "q8_0": 34,
    "iq4_nl": 18,
    "mxfp4": 17,
}
IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
FLOAT4_LEVELS = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


@translation("DequantizePacked")
def dequantize_packed(
    x: SDVariable, *, format: str, shape: tuple[int, ...], output_dtype: int = 1
) -> SDVariable:
    name = format.removeprefix("gguf:")
    if name not in BLOCK_BYTES:
        raise UnsupportedError(f"format {format!r} is not supported, only {quoted(BLOCK_BYTES)}.")
    blocks = x.reshape(math.prod(shape) // 32, BLOCK_BYTES[name])
    return _decoded(blocks, name).reshape(shape).cast_to(dtype_from_onnx(output_dtype))


def _decoded(blocks: SDVariable, name: str) -> SDVariable:
    def half(at: int) -> SDVariable:
        low, high = (narrow(blocks, 1, at + i, 1).cast_to(np.uint16) for i in (0, 1))
        return Bitcast(FLOAT16)(low | (high << 8)).cast_to(FLOAT32)

    if name == "q8_0":
        return half(0) * Bitcast(np.dtype(np.int8))(blocks[:, 2:]).cast_to(FLOAT32)
    nibbles = blocks[:, -16:].cast_to(INT32)
    codes = concat([nibbles & 15, nibbles >> 4], 1)
    if name == "iq4_nl":
        return half(0) * Gather()(np.array(IQ4_LEVELS, FLOAT32), codes)
    if name == "mxfp4":  # the largest exponent fits a float32 only once it is halved
        scale = Gather()(np.ldexp(np.float32(0.5), np.arange(256) - 127), blocks[:, :1])
        return scale * Gather()(2 * np.array(FLOAT4_LEVELS, FLOAT32), codes)
    bits = int(name[1])
    if bits == 5:
        codes |= _unpacked(blocks[:, -20:-16], 1) << 4
    if name.endswith("_1"):
        return half(0) * codes.cast_to(FLOAT32) + half(2)
    return half(0) * (codes - (1 << (bits - 1))).cast_to(FLOAT32)
