"""Rewrites that keep a quantised network in 8-bit codes from layer to layer.

A product of two dequantised tensors becomes a product of their codes, which is then scaled.
"""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import numpy as np

from samediff.compiler.ir.ops import MultiplyAdd, WholeToInt
from samediff.compiler.passes.lookup_tables import tabulated
from samediff.core.dtypes import FLOAT32, INT32, UINT8, DataType
from samediff.core.sizes import Size, bounds, product
from samediff.core.types import ABSENT
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.convolution import Convolution
from samediff.ops.nn.pooling import MaxPool
from samediff.ops.nn.quantization import (
    Dequantize,
    IntegerConvolution,
    IntegerMatMul,
    Quantize,
    spread,
)
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import Bitcast, Cast, where
from samediff.ops.primitives.shapes import BroadcastTo, Permute, Reshape
from samediff.ops.primitives.slicing import Concat, Slice
from samediff.transforms.rewriting import Replacement, composite_behind, rewrite
from samediff.transforms.simplify import uniform_value

_CODES = (np.dtype(np.int8), UINT8)
# Adding this leaves a float32's nearest integer in its low bits.
_ROUNDER = np.float32(1.5 * 2**23)


class _Coded(NamedTuple):
    """A dequantised tensor. Its scale and zero point are scalars, or vectors along `axis`."""

    codes: SDVariable
    scale: SDVariable
    zero: SDVariable
    axis: int | None


def _coded(x: SDVariable) -> _Coded | None:
    """What `x` was dequantised from, also if its elements have since been moved."""
    if (node := composite_behind(x, Dequantize)) is not None:
        op, (codes, scale, zero) = cast(Dequantize, node.op), _with_zero(*node.inputs)
        is_plain = not op.block_size and scale.dtype == FLOAT32 and max(scale.ndim, zero.ndim) < 2
        if not is_plain or codes.dtype not in _CODES or zero.dtype != codes.dtype:
            return None
        if all(parameter.shape in ((), (1,)) for parameter in (scale, zero)):
            return _Coded(codes, scale.reshape(()), zero.reshape(()), None)
        return _Coded(codes, scale, zero, op.axis % codes.ndim)
    match x.producer:
        case Node(
            op=Permute() | Reshape() | Slice() | BroadcastTo() | Gather() as view,
            inputs=[source, *others],
        ):
            if (found := _coded(source)) is None:
                return None
            if isinstance(view, Permute) and found.axis is not None:
                found = found._replace(axis=view.axes.index(found.axis))
            elif found.axis is not None:
                return None
            return found._replace(codes=view(found.codes, *others))
    return None


def _with_zero(
    x: SDVariable, scale: SDVariable, *zero: SDVariable, dtype: DataType | None = None
) -> tuple[SDVariable, SDVariable, SDVariable]:
    is_given = zero and zero[0].type != ABSENT
    return x, scale, zero[0] if is_given else x.graph.literal(0, dtype or x.dtype)


@rewrite(MatMul)
def multiply_codes(op: MatMul, a: SDVariable, b: SDVariable) -> Replacement:
    """A batch of products stays in floats: packing B for each would cost more than it saves."""
    if a.ndim < 2 or b.ndim != 2 or op.transpose_a or op.transpose_result:
        return None
    left, right = _coded(a), _coded(b.T if op.transpose_b else b)
    if left is None or right is None or left.axis is not None or right.axis == 0:
        return None
    if not _cannot_overflow(right.codes.dims[0]):
        return None
    sums = IntegerMatMul()(left.codes, right.codes, left.zero, right.zero)
    return sums.cast_to(FLOAT32) * (left.scale * right.scale)


@rewrite(Convolution)
def convolve_codes(
    op: Convolution, x: SDVariable, w: SDVariable, *bias: SDVariable, unit: SDVariable | None = None
) -> Replacement:
    """The result is counted in `unit`s, if those are given."""
    images, filters, axis = _coded(x), _coded(w), w.ndim - 1 if op.kernel_first else 0
    if images is None or filters is None or images.axis is not None:
        return None
    shape = [size for position, size in enumerate(w.dims) if position != axis]
    biases = [b for b in bias if b.type != ABSENT]
    fits = all(b.shape == (w.dims[axis],) for b in biases) and _cannot_overflow(product(shape))
    if filters.axis not in (None, axis) or not fits:
        return None
    integer = IntegerConvolution(**op.properties_for_function())
    sums = integer(images.codes, filters.codes, images.zero, filters.zero).cast_to(FLOAT32)
    factors = [images.scale * filters.scale, *biases]
    scale, *shift = (
        spread(factor if unit is None else factor / unit, sums, -1 if op.channels_last else 1)
        for factor in factors
    )
    return MultiplyAdd()(sums, scale, *shift) if shift else sums * scale


def _cannot_overflow(k_size: Size) -> bool:
    """The file asks for a sum of floats, which an int32 must then be able to hold."""
    return bounds(k_size)[1] * 255**2 < 2**31


@rewrite(MaxPool)
def pool_codes(op: MaxPool, x: SDVariable) -> Replacement:
    if (found := _coded(x)) is None or found.axis is not None:
        return None
    if not (uniform_value(found.scale) or 0) > 0:
        return None
    return Dequantize()(op(found.codes), found.scale, found.zero)


@rewrite(Quantize)
def quantize_quickly(op: Quantize, *inputs: SDVariable) -> Replacement:
    x, scale, zero = _with_zero(*inputs, dtype=op.dtype)
    is_scalar = all(parameter.shape in ((), (1,)) for parameter in (scale, zero))
    if not is_scalar or op.dtype not in _CODES or not x.dtype == scale.dtype == FLOAT32:
        return None
    scale, zero = scale.reshape(()), zero.reshape(())
    found = _coded(x)
    if found and not op.limits and _are_same(found.scale, scale) and _are_same(found.zero, zero):
        return found.codes
    match x.producer:
        case Node(op=Concat() as join, inputs=parts):
            return join(*(op(part, scale, zero) for part in parts))
    steps: Replacement = None
    if (node := composite_behind(x, Convolution)) is not None:
        steps = convolve_codes.function(node.op, *node.inputs, unit=scale)
    steps = steps if isinstance(steps, SDVariable) else x / scale
    # A NaN, like whatever else is too low for the rounder, becomes the lowest code.
    bits = Bitcast(INT32)(where(steps > -(2.0**21), steps, -(2.0**21)) + _ROUNDER)
    codes = bits - (int(_ROUNDER.view(INT32)) - zero.cast_to(INT32))
    low, high = map(int, op.ends)
    return tabulated(minimum(maximum(codes, low), high).cast_to(op.dtype))


@rewrite(Cast)
def keep_whole_floats(op: Cast, x: SDVariable) -> Replacement:
    match x.producer:
        case Node(op=WholeToInt(), inputs=[whole]) if op.dtype == FLOAT32:
            return whole
    return None


def _are_same(a: SDVariable, b: SDVariable) -> bool:
    """Whether they are one finite number, which if it is a scale is not 0."""
    value = uniform_value(a)
    is_usable = value is not None and math.isfinite(value) and (value != 0 or a.dtype != FLOAT32)
    return is_usable and a.dtype == b.dtype and value == uniform_value(b)


QUANTIZATION_RULES = (
    multiply_codes,
    convolve_codes,
    pool_codes,
    quantize_quickly,
    keep_whole_floats,
)
