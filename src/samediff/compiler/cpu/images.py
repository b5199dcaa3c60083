"""Channels-last images, as the kernels for windows read them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.buffers import flat_index
from samediff.compiler.ir.expressions import Expr, Load
from samediff.compiler.ir.indexing import loop_index, loop_symbols
from samediff.compiler.ir.specs import Operands
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.sizes import Shape, Size, Symbol, as_symbol, coefficient_of
from samediff.graph.variable import SDVariable


class Images(NamedTuple):
    """[group, batch, *sizes, channel] in memory, channels adjacent: the `element` at `place`."""

    element: Load
    place: Shape
    shape: Shape
    # For 8-bit codes, the one that stands for 0.
    zero: Expr | None = None

    @classmethod
    def of(cls, operands: Operands, x: SDVariable, zero: SDVariable | None = None) -> Images:
        index = loop_index(x.dims)
        element, channels = operands.element(x, index), loop_symbols(index[-1:])
        if not isinstance(element, Load) or any(
            coefficient_of(element.offset, channel) != 1 for channel in channels
        ):
            element = Load(x.dtype, operands.row_major(x), flat_index(index, x.dims))
        return cls(element, index, x.dims, None if zero is None else operands.element(zero, ()))

    @property
    def channels(self) -> int:
        return cast(int, self.shape[-1])

    @property
    def pixel_stride(self) -> Size:
        """From a pixel to the next along the last axis, or 0 where that is not even."""
        along = as_symbol(self.place[-2])
        stride = along and coefficient_of(self.element.offset, along)
        return stride if stride and not loop_symbols([stride]) else 0

    def zeros(self, k: KernelWriter) -> Pointer:
        """A pixel to stand for those outside the images."""
        pixel = k.scratch(self.element.dtype, self.channels)
        zero = 0 if self.zero is None else Scope(k).value(self.zero)
        with k.loop(self.channels) as channel:
            pixel[channel] = zero
        return pixel

    def pixel(self, k: KernelWriter, place: Sequence[Value]) -> Pointer:
        """Where the channels at [group, batch, *position] begin."""
        offset = k.size(self.element.offset, bindings_of(self.place, [*place, k.index(0)]))
        return k.pointer(self.element.buffer) + offset

    def address(self, pixel: Sequence[Value], zeros: Pointer) -> Value:
        """That of a pixel, or of `zeros` if it is outside."""
        k = cast(KernelWriter, zeros.k)
        margins = (at | (k.size(size - 1) - at) for at, size in zip(pixel[1:], self.shape[1:]))
        inside = self.pixel(k, pixel).address
        return (functools.reduce(Value.__or__, margins) < 0).select(zeros.address, inside)


def bindings_of(index: Sequence[Size], values: Sequence[Value]) -> dict[Symbol, Value]:
    """An axis of size 1 has no symbol."""
    return {s: value for s, value in zip(map(as_symbol, index), values) if s is not None}
