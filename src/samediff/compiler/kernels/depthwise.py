"""The depthwise generator: convolutions in which each channel has a filter of its own.

Vectors run along the channels. A strip of neighbouring outputs stays in registers, so that an input
is loaded once for all the taps that fall on it. A table gives the address of each pixel that a
strip reads, and that of a row of zeros for those outside the image.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from samediff.compiler.buffers import Buffer
from samediff.compiler.kernels.axes import Axis, coordinates
from samediff.compiler.kernels.emission import Scope
from samediff.compiler.kernels.epilogue import Epilogue
from samediff.compiler.kernels.images import Images, bindings_of
from samediff.compiler.kernels.kernel import Kernel, KernelWriter
from samediff.compiler.machine.builder import Variable
from samediff.compiler.machine.target import Target
from samediff.compiler.machine.values import POINTER, Pointer, Value
from samediff.core.sizes import Shape, Size, Symbol, as_symbol, ceildiv, product, symbols_in
from samediff.ops.windows import Sliding

# A row of the kernel is written out, so it must not be very long. The table lies on the stack.
MOST_ROW_TAPS, MOST_TAPS = 64, 512
# With these weights and one input, a strip fills sixteen registers.
_LONGEST_STRIP, _TAPS_AT_ONCE = 8, 7
_ADDRESSES_AT_ONCE = 4
_PRODUCTS_PER_ITEM = 2**15


@dataclass(frozen=True)
class DepthwiseConvolution:
    target: Target
    windows: Sliding
    before: Shape
    counts: Shape
    images: Images
    # Row-major [*kernel, channel].
    weights: Buffer
    epilogue: Epilogue


def depthwise_kernel(c: DepthwiseConvolution) -> Kernel:
    return _Writer(c).write()


def _strip_length(count: Size) -> int:
    if not isinstance(count, int):
        return _LONGEST_STRIP
    return math.ceil(count / math.ceil(count / _LONGEST_STRIP)) if count else 1


class _Writer:
    def __init__(self, c: DepthwiseConvolution) -> None:
        self.c, self.k, self.dtype = c, KernelWriter(c.target), c.weights.dtype
        self.lanes, self.length = c.target.lanes(self.dtype), _strip_length(c.counts[-1])
        *outer, self.taps = c.windows.kernel
        self.rows = [Axis(Symbol(), taps) for taps in outer]
        self.row_count = math.prod(outer)
        # For each pixel of a row that the strip reads: which outputs read it, through which tap.
        self.readers: dict[int, list[tuple[int, int]]] = {}
        for tap in range(self.taps):
            for output in range(self.length):
                pixel = output * c.windows.strides[-1] + tap * c.windows.dilations[-1]
                self.readers.setdefault(pixel, []).append((output, tap))
        self.pixels = sorted(self.readers)
        self.table_width = -(-len(self.pixels) // _ADDRESSES_AT_ONCE) * _ADDRESSES_AT_ONCE

    def write(self) -> Kernel:
        c, k, channels = self.c, self.k, self.c.images.channels
        self.table = k.array(POINTER, self.row_count * self.table_width)
        self.zeros = c.images.zeros(k)
        grid = [c.images.shape[1], *c.counts[:-1], ceildiv(c.counts[-1], self.length)]
        axes, strips = [Axis(Symbol(), size) for size in grid], product(grid)
        products = self.row_count * self.taps * channels
        per_item = max(_PRODUCTS_PER_ITEM // (products * self.length), 1)
        with k.loop(k.begin * per_item, (k.end * per_item).min(k.size(strips))) as strip:
            place = coordinates(strip, axes, list(map(k.size, grid)))
            *line, first = (place[axis.symbol] for axis in axes)
            self._locate(corner := [*line, first * self.length])
            with k.loop(0, channels, self.lanes) as start:
                # The last vector overlaps the one before it, rather than being shorter.
                channel = start.min(channels - self.lanes) if channels % self.lanes else start
                self._finish(corner, channel, self._multiply(channel))
        multiply_adds = product([*grid[:-1], c.counts[-1]]) * products
        return k.kernel("depthwise", ceildiv(strips, per_item), multiply_adds, multiply_adds)

    def _locate(self, corner: Sequence[Value]) -> None:
        c, k, (entry, *outputs) = self.c, self.k, corner
        starts = [
            output * stride - k.size(before)
            for output, stride, before in zip(outputs, c.windows.strides, c.before)
        ]
        pixels = (self.pixels + self.pixels[:1] * _ADDRESSES_AT_ONCE)[: self.table_width]
        with k.loop(self.row_count) as row:
            taps = coordinates(row, self.rows, [k.size(axis.extent) for axis in self.rows])
            place = [
                start + taps[axis.symbol] * dilation
                for start, axis, dilation in zip(starts, self.rows, c.windows.dilations)
            ]
            for first in range(0, self.table_width, _ADDRESSES_AT_ONCE):
                across = starts[-1] + k.indices(pixels[first : first + _ADDRESSES_AT_ONCE])
                addresses = c.images.address([k.index(0), entry, *place, across], self.zeros)
                (self.table + row * self.table_width + first).store(addresses)

    def _multiply(self, channel: Value) -> list[Variable]:
        c, k, channels = self.c, self.k, self.c.images.channels
        sums = [k.variable(k.constant(0, self.dtype).splat(self.lanes)) for _ in range(self.length)]
        with k.loop(self.row_count) as row:
            weights = k.pointer(c.weights) + channel + row * (self.taps * channels)
            addresses = self.table + row * self.table_width
            for first in range(0, self.taps, _TAPS_AT_ONCE):
                k.forget_loads()
                taps = range(first, min(first + _TAPS_AT_ONCE, self.taps))
                factors = {tap: (weights + tap * channels).load(self.lanes) for tap in taps}
                for column, pixel in enumerate(self.pixels):
                    if readers := [(o, tap) for o, tap in self.readers[pixel] if tap in taps]:
                        x = (Pointer(addresses[column], self.dtype) + channel).load(self.lanes)
                        for output, tap in readers:
                            sums[output].value = x.multiply_add(factors[tap], sums[output].value)
        return sums

    def _finish(self, corner: Sequence[Value], channel: Value, sums: Sequence[Variable]) -> None:
        c, k, count = self.c, self.k, self.c.counts[-1]
        *pixel, column = c.epilogue.result.index
        (axis,), along = symbols_in(column), as_symbol(pixel[-1])

        def scope_at(step: Value | int) -> Scope:
            scope = Scope(k, bindings_of(pixel, [*corner[:-1], corner[-1] + step]))
            return scope.along(Axis(axis, c.images.channels), channel, self.lanes)

        is_even = isinstance(count, int) and count % self.length == 0
        length = k.index(self.length) if is_even else (k.size(count) - corner[-1]).min(self.length)
        if along is None or not c.epilogue.is_short:
            staged = k.array(self.dtype, self.length * self.lanes)
            for output, total in enumerate(sums):
                (staged + output * self.lanes).store(total.value)
            with k.loop(length) as step:
                c.epilogue.run(scope_at(step), (staged + step * self.lanes).load(self.lanes))
            return
        scope = scope_at(0)
        scope.hoist([c.epilogue.statement], [along])
        for output, total in enumerate(sums):
            with k.when(length > output):
                c.epilogue.shifted(along, output).run(scope.inside(), total.value)
