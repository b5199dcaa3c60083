"""Recognises a matrix that is stored narrow, and packs it."""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from samediff.compiler.cpu.gemm.lowering import in_panels
from samediff.compiler.cpu.packed.formats import CODE_FORMATS, FLOAT_FORMATS, Layout
from samediff.compiler.cpu.packed.packing import Pack
from samediff.compiler.ir.ops import RowMajor
from samediff.core.dtypes import FLOAT32, UINT8, extremes, is_half, is_integer
from samediff.graph.variable import SDVariable
from samediff.ops.nn.quantization import Dequantize, UnpackBits
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import Cast
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.shapes import Permute, Reshape, move_axis
from samediff.ops.primitives.slicing import Slice
from samediff.ops.tensors.creation import iota
from samediff.transforms.rewriting import composite_behind
from samediff.transforms.simplify import uniform_value

# Longer blocks, such as whole channels, are cut up, so that a few of them fit the cache.
_LONGEST_BLOCK = 256


class Packed(NamedTuple):
    """A [column, step] matrix as [panel, block, ...]. Zeros fill up the last block's steps."""

    layout: Layout
    panels: SDVariable


def unturned(x: SDVariable) -> tuple[SDVariable, bool]:
    """The matrix that `x` is or is the transpose of, and whether it is that."""
    if x.producer is not None and isinstance(x.producer.op, Permute):
        return x.producer.inputs[0], True
    return x, False


def stored_form(x: SDVariable) -> SDVariable:
    """The 16-bit floats that `x` is a float32 copy of, or else `x`."""
    source = x
    while source.producer is not None and isinstance(source.producer.op, Reshape):
        source = source.producer.inputs[0]
    if source.producer is not None and isinstance(source.producer.op, Cast):
        narrow = source.producer.inputs[0]
        if is_half(narrow.dtype) and x.dtype == FLOAT32:
            return narrow.reshape(x.sizes)
    return x


def packed_floats(matrix: SDVariable, axis: int, nr: int) -> Packed:
    """Its steps run along `axis`."""
    panels = move_axis(in_panels(move_axis(matrix, axis, 0), 1, nr), 1, 0)
    return Packed(Layout(FLOAT_FORMATS[matrix.dtype], nr), RowMajor()(panels))


class Quantized(NamedTuple):
    """A matrix that is the result of `Dequantize`."""

    op: Dequantize
    codes: SDVariable
    scale: SDVariable
    zero: SDVariable | None = None

    @classmethod
    def of(cls, matrix: SDVariable) -> Quantized | None:
        """None also if it has no format."""
        if (node := composite_behind(matrix, Dequantize)) is None:
            return None
        found = cls(
            cast(Dequantize, node.op),
            *node.inputs[:2],
            *(x for x in node.inputs[2:] if x.shape is not None),
        )
        if not is_integer(found.codes.dtype) or found._bits not in CODE_FORMATS:
            return None
        fits = all(x.shape in ((), (1,), found._parameter_shape) for x in found._parameters)
        return found if fits and found._block else None

    @property
    def axis(self) -> int | None:
        """That along which neighbours share a scale. None if all do."""
        if all(x.shape in ((), (1,)) for x in self._parameters):
            return None
        return self.op.axis % 2 if self.op.block_size else 1 - self.op.axis % 2

    def packed(self, axis: int, nr: int) -> Packed:
        """Its steps run along `axis`."""
        codes, (low, _), block = (
            move_axis(self.codes, axis, 1),
            extremes(self.codes.dtype),
            self._block_along(axis),
        )
        blocks = -(-cast(int, codes.dims[1]) // block)

        def per_block(x: SDVariable) -> SDVariable:
            x = move_axis(x, axis, 1) if x.ndim == 2 else x.reshape([-1, 1])
            if x.dims[1] != 1 and block != self.op.block_size:
                x = Gather(1)(x, iota(blocks, x) // (self.op.block_size // block))
            return x.broadcast_to([codes.sizes[0], blocks])

        parameters = [per_block(stored_form(self.scale.cast_to(FLOAT32)))]
        if (zero := 0 if self.zero is None else uniform_value(self.zero)) is None or zero % 1:
            given = cast(SDVariable, self.zero)
            is_code = given.dtype == self.codes.dtype
            parameters.append(
                per_block(_unsigned(given) if is_code else given.cast_to(FLOAT32) - low)
            )
        kind = parameters[1].dtype if parameters[1:] else int(cast(float, zero) - low)
        layout = Layout(CODE_FORMATS[self._bits], nr, block, parameters[0].dtype, kind)
        return Packed(layout, Pack(layout)(self._bytes(axis, blocks * block), *parameters))

    @property
    def _parameters(self) -> list[SDVariable]:
        return [self.scale] if self.zero is None else [self.scale, self.zero]

    @property
    def _parameter_shape(self) -> tuple[int, ...]:
        shape, axis = list(cast(tuple[int, int], self.codes.dims)), self.op.axis % 2
        if not self.op.block_size:
            return (shape[axis],)
        shape[axis] = -(-shape[axis] // self.op.block_size)
        return tuple(shape)

    @property
    def _stored(self) -> tuple[SDVariable, int] | None:
        """The bytes in which the codes lie already, with the bits of each."""
        codes = self.codes
        if codes.producer is not None and isinstance(op := codes.producer.op, Slice):
            whole, starts, _ = codes.producer.inputs
            is_start = starts.tensor_type.constant is not None and not np.any(starts.fixed_value)
            if is_start and set(op.steps) <= {1} and whole.dims[0] == codes.dims[0]:
                codes = whole
        node = composite_behind(codes, UnpackBits)
        return None if node is None else (node.inputs[0], cast(UnpackBits, node.op).bits)

    @property
    def _bits(self) -> int:
        low, high = extremes(self.codes.dtype)
        return fields[1] if (fields := self._stored) else int(high - low).bit_length()

    @property
    def _block(self) -> int | None:
        """A whole number of words that no block of the file ends within, if there is one."""
        size, unit = self.op.block_size, CODE_FORMATS[self._bits].per_word
        lengths = range(_LONGEST_BLOCK, 0, -unit)
        return next((length for length in lengths if size % length == 0), None)

    def _block_along(self, axis: int) -> int:
        if self.op.block_size and self.axis is not None:
            return cast(int, self._block)
        steps, unit = cast(int, self.codes.dims[axis]), 16
        exact = (n for n in range(_LONGEST_BLOCK, 63, -unit) if steps % n == 0)
        return next(exact, -(-steps // (unit * -(-steps // _LONGEST_BLOCK))) * unit)

    def _bytes(self, axis: int, steps: int) -> SDVariable:
        """The codes in rows of so many `steps`, with the first of each byte in its lowest bits."""
        bits, fields = self._bits, self._stored
        if fields and axis == 1 and fields[0].dims[1] == steps * bits // 8:
            return fields[0]
        codes = _unsigned(move_axis(self.codes, axis, 1))
        codes = pad_axis(codes, 1, 0, steps - codes.dim(1))
        if bits == 8:
            return codes
        shifts = np.arange(0, 8, bits, dtype=UINT8)
        return (codes.reshape([codes.sizes[0], -1, len(shifts)]) << shifts).sum(-1).cast_to(UINT8)


def _unsigned(codes: SDVariable) -> SDVariable:
    """How far each lies above the lowest of its type."""
    low, _ = extremes(codes.dtype)
    return codes.cast_to(UINT8) if low == 0 else (codes.cast_to(np.int16) - low).cast_to(UINT8)
