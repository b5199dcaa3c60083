"""Weights that are packed several to a byte, in blocks that share a scale."""

from __future__ import annotations

import math

import numpy as np

from samediff.core.dtypes import FLOAT16, FLOAT32, INT32, UINT8, is_float
from samediff.core.errors import UnsupportedError, quoted
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import MICROSOFT, translation
from samediff.formats.onnx.translations.operands import require_unused
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.nn.quantization import Dequantize, UnpackBits
from samediff.ops.primitives.contraction import MatMul, RoundingMatMul
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import Bitcast
from samediff.ops.primitives.slicing import concat, narrow

# The `accuracy_level` that lets activations be rounded to int8.
_INT8_ACCURACY = 4


def _fields(packed: SDVariable, bits: int, count: Dim) -> SDVariable:
    """The first `count` along the last axis."""
    return narrow(UnpackBits(bits)(packed), -1, 0, count)


def _middle_code(bits: int, like: SDVariable) -> SDVariable:
    return like.graph.literal(2 ** (bits - 1), UINT8)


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
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> SDVariable:
    require_unused(weight_prepacked=weight_prepacked, bits=bits not in (2, 4, 8))
    codes, scales = _fields(w.reshape(N, -1), bits, K), scales.reshape(N, -1)
    if zeros is None:
        zeros = _middle_code(bits, x)
    elif not is_float((zeros := zeros.reshape(N, -1)).dtype):
        zeros = _fields(zeros, bits, scales.dim(1))
    if groups is not None:  # each weight names its block
        groups, block_size = narrow(groups, 0, 0, K), 1
        scales, zeros = (Gather(1)(p, groups) if p.ndim else p for p in (scales, zeros))
    weights = Dequantize(1, block_size)(codes, scales, zeros)
    product = RoundingMatMul if accuracy_level == _INT8_ACCURACY else MatMul
    y = product(transpose_b=True)(
        x, weights if weights.dtype == x.dtype else weights.cast_to(x.dtype)
    )
    return y if bias is None else y + bias


@translation("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    table: SDVariable,
    indices: SDVariable,
    scales: SDVariable,
    zeros: SDVariable | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> SDVariable:
    """A table of bytes is packed as the weights of `MatMulNBits` are, with which it may be tied."""
    if table.dtype == UINT8:
        require_unused(bits=bits not in (2, 4, 8))
        table = UnpackBits(bits)(table)
        zeros = _middle_code(bits, table) if zeros is None else _fields(zeros, bits, scales.dim(-1))
    return Gather(gather_axis)(Dequantize(quantize_axis, block_size)(table, scales, zeros), indices)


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
        codes |= UnpackBits(1)(blocks[:, -20:-16]).cast_to(INT32) << 4
    if name.endswith("_1"):
        return half(0) * codes.cast_to(FLOAT32) + half(2)
    return half(0) * (codes - (1 << (bits - 1))).cast_to(FLOAT32)
