"""Codes and their products, against NumPy by hand."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from ops.harness import case, checks, integers, normal, positive

from samediff.ops.nn.quantization import (
    Dequantize,
    FakeQuantize,
    IntegerConvolution,
    IntegerMatMul,
    Quantize,
    UnpackBits,
)
from samediff.ops.nn.requantization import PackedLayer, Requantize, Rescale
from samediff.ops.primitives.contraction import MatMul

INT8 = np.dtype("int8")


def codes(dtype, *shape):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)


def blocks(parameter):
    """Of 4, along the 7 columns."""
    return parameter.repeat(4, 1)[:, :7]


def convolved(x, w, x_zero, w_zero):
    images = np.pad(x.astype("int32") - x_zero, [(0, 0), (0, 0), (1, 1)])
    filters = w.astype("int32") - w_zero[:, None, None]
    return np.einsum("ncpk,ock->nop", sliding_window_view(images, 3, 2), filters)


def requantized(w, scale):
    """A weight may lie a quarter of a step beyond the last code."""
    scale = np.maximum(scale, np.abs(w).max(1) / 127.25)
    return np.rint(w / scale[:, None]).astype("int8"), scale, np.zeros(3, "int8")


CASES = [
    case(
        Quantize(),
        [100 * normal(3, 7), positive(), codes("uint8")],
        lambda x, scale, zero: np.clip(np.rint(x / scale) + zero, 0, 255).astype("uint8"),
    ),
    case(
        Quantize(INT8, 1, 4, (-7, 7)),
        [5 * normal(3, 7), positive(3, 2)],
        lambda x, scale: np.clip(np.rint(x / blocks(scale)), -7, 7).astype("int8"),
        id="quantize-blocks",
    ),
    case(
        Dequantize(0),
        [codes("int8", 3, 7), positive(3), codes("int8", 3)],
        lambda q, scale, zero: (q.astype(int) - zero[:, None]) * scale[:, None],
    ),
    case(
        Dequantize(1, 4),
        [codes("uint8", 3, 7), positive(3, 2), normal(3, 2)],
        lambda q, scale, zero: (q - blocks(zero)) * blocks(scale),
        id="dequantize-blocks-float-zero",
        tolerance=1e-4,
    ),
    case(
        FakeQuantize(INT8),
        [100 * normal(3, 7), positive(7)],
        lambda x, scale: np.clip(np.rint(x / scale), -128, 127) * scale,
        derivatives=0,  # its gradient is not the slope of its steps
    ),
    case(
        IntegerMatMul(),
        [codes("uint8", 2, 3, 7), codes("int8", 7, 5), codes("uint8"), codes("int8", 5)],
        lambda a, b, a_zero, b_zero: (a.astype("int32") - a_zero) @ (b.astype("int32") - b_zero),
    ),
    case(
        IntegerConvolution(pads=(1, 1)),
        [codes("uint8", 2, 3, 7), codes("int8", 5, 3, 3), codes("uint8"), codes("int8", 5)],
        convolved,
    ),
    case(
        UnpackBits(4),
        [codes("uint8", 3, 5)],
        lambda packed: np.stack([packed & 15, packed >> 4], -1).reshape(3, 10),
    ),
    case(
        Requantize(INT8, 0, limits=(-127, 127)),
        [normal(3, 7), np.array([0.5, 1e-3, 0])],
        requantized,
        derivatives=0,
    ),
    case(Rescale(), [positive(), positive(3)], np.multiply),
    case(
        PackedLayer(MatMul()),
        [normal(2, 3), normal(3, 4), normal(4, 3)],
        lambda x, rounded, w: x @ rounded,
        derivatives=0,
    ),
]
TestCases = checks(CASES)
