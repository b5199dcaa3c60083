"""Strips: runs of neighbouring outputs of a depthwise convolution, which share their inputs.

A table gives the address of each pixel that a strip reads, or that of zeros if it is outside.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from samediff.compiler.cpu.images import Images
from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.llvm.target import CACHE_LINE
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.compiler.loops.axes import Axis, coordinates
from samediff.core.dtypes import FLOAT32
from samediff.core.sizes import Shape, Size, Symbol, ceildiv, product
from samediff.ops.primitives.windows import Sliding

# A row of the kernel is written out, so it must not be very long. The table lies on the stack.
MOST_ROW_TAPS, MOST_TAPS = 64, 512
# With so many taps and one input, a strip fills sixteen registers.
_LONGEST_STRIP, _TAPS_AT_ONCE = 8, 7
_ADDRESSES_AT_ONCE = 4
# How many rows of the next strip's inputs are fetched ahead.
_MOST_AHEAD = 2


@dataclass(frozen=True)
class Strips:
    """The strips that cover `counts` windows, for each of `batch` images."""

    windows: Sliding
    batch: Size
    before: Shape
    counts: Shape
    # The channels of a group, which all read each other. A vector holds whole groups.
    members: int

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return (*self.windows.kernel, self.members)

    @property
    def length(self) -> int:
        if not isinstance(count := self.counts[-1], int):
            return _LONGEST_STRIP
        return math.ceil(count / math.ceil(count / _LONGEST_STRIP)) if count else 1

    @property
    def is_even(self) -> bool:
        return self.counts[-1] % self.length == 0

    @property
    def grid(self) -> list[Size]:
        return [self.batch, *self.counts[:-1], ceildiv(self.counts[-1], self.length)]

    @property
    def count(self) -> Size:
        return product(self.grid)

    @property
    def multiply_adds(self) -> Size:
        """For one channel."""
        return product([self.batch, *self.counts, *self.filter_shape])


class StripWriter:
    """Reads the inputs of one strip at a time: the one that `start` was last given."""

    def __init__(self, k: KernelWriter, strips: Strips, images: Images) -> None:
        self._k, self._strips, self._images = k, strips, images
        *outer, across = strips.windows.kernel
        # Each member of a group has a tap of its own at each pixel.
        self.taps = across * strips.members
        self._rows = [Axis(Symbol(), taps) for taps in outer]
        self.rows = math.prod(outer)
        # For each pixel of a row that the strip reads: which outputs read it, through which tap.
        self._readers: dict[int, list[tuple[int, int]]] = {}
        for tap in range(self.taps):
            for output in range(strips.length):
                reach = tap // strips.members * strips.windows.dilations[-1]
                pixel = output * strips.windows.strides[-1] + reach
                self._readers.setdefault(pixel, []).append((output, tap))
        self._pixels = sorted(self._readers)
        self._width = -(-len(self._pixels) // _ADDRESSES_AT_ONCE) * _ADDRESSES_AT_ONCE
        self._table, self._zeros = k.array(POINTER, self.rows * self._width), images.zeros(k)
        self._ahead: list[Pointer] = []

    def start(self, strip: Value) -> tuple[list[Value], Value]:
        """Fill in the table. Gives the first output's batch entry and position, and how many."""
        k, strips, windows = self._k, self._strips, self._strips.windows
        axes = [Axis(Symbol(), size) for size in strips.grid]
        place = coordinates(strip, axes, list(map(k.size, strips.grid)))
        entry, *outputs = (place[axis.symbol] for axis in axes)
        outputs[-1] *= strips.length
        *starts, left = (
            output * stride - k.size(before)
            for output, stride, before in zip(outputs, windows.strides, strips.before)
        )
        pixels = self._pixels + self._pixels[:1] * _ADDRESSES_AT_ONCE
        with k.loop(self.rows) as row:
            taps = coordinates(row, self._rows, [k.size(axis.extent) for axis in self._rows])
            steps = zip(starts, self._rows, windows.dilations)
            line = [start + taps[axis.symbol] * dilation for start, axis, dilation in steps]
            for first in range(0, self._width, _ADDRESSES_AT_ONCE):
                across = left + k.indices(pixels[first : first + _ADDRESSES_AT_ONCE])
                addresses = self._images.address([k.index(0), entry, *line, across], self._zeros)
                (self._table + row * self._width + first).store(addresses)
        self._ahead = self._following(entry, starts, left + (self._pixels[-1] + 1))
        rest = (k.size(strips.counts[-1]) - outputs[-1]).min(strips.length)
        return [entry, *outputs], k.index(strips.length) if strips.is_even else rest

    def _following(self, entry: Value, starts: Sequence[Value], left: Value) -> list[Pointer]:
        """The rows that no line of outputs has read before, from the pixel at `left` on."""
        k, windows = self._k, self._strips.windows
        axes = zip(starts, windows.kernel, windows.dilations)
        lines = [last := [start + (taps - 1) * step for start, taps, step in axes]]
        if last:
            new_rows = min(windows.strides[-2], _MOST_AHEAD)
            lines += ([*last[:-1], last[-1] - row] for row in range(1, new_rows))
        return [self._images.pixel(k, [k.index(0), entry, *line, left]) for line in lines]

    def fetch(self, channel: Value, lanes: int) -> None:
        """Ask for a vector's share of the next strip's inputs. In order, they come sooner."""
        pixels = self._strips.length * self._strips.windows.strides[-1]
        for line in self._ahead:
            fetch_share(line, pixels, channel, lanes)

    def tap_groups(self) -> Iterator[range]:
        """As many taps of a row at a time as the registers hold, all of one member."""
        for member in range(self._strips.members):
            taps = range(member, self.taps, self._strips.members)
            for first in range(0, len(taps), _TAPS_AT_ONCE):
                self._k.forget_loads()
                yield taps[first : first + _TAPS_AT_ONCE]

    def products(
        self, row: Value, channel: Value, lanes: int, outputs: Sequence[int], taps: range
    ) -> Iterator[tuple[Value, int, int]]:
        """Each input that these outputs read through these taps, with the output and the tap."""
        addresses, dtype = self._table + row * self._width, self._images.element.dtype
        members = self._strips.members
        sources = [lane - lane % members + taps[0] % members for lane in range(lanes)]
        for column, pixel in enumerate(self._pixels):
            pairs = [(o, tap) for o, tap in self._readers[pixel] if o in outputs and tap in taps]
            if pairs:
                x = (Pointer(addresses[column], dtype) + channel).load(lanes)
                x = x if dtype.kind == "f" else x.convert(FLOAT32)
                x = x.shuffle(sources) if members > 1 else x
                yield from ((x, output, tap) for output, tap in pairs)


def fetch_share(start: Pointer, pixels: int, channel: Value, lanes: int) -> None:
    """Over all channels, the shares add up to so many pixels."""
    pixels = min(pixels, _MOST_AHEAD * _LONGEST_STRIP)
    for step in range(0, pixels * lanes, CACHE_LINE // start.dtype.itemsize):
        (start + channel * pixels + step).prefetch(level=1)
