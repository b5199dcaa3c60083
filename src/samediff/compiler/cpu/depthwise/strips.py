"""Strips: runs of neighbouring outputs of a depthwise convolution, which share their inputs.

A table gives the address of each pixel that a strip reads, or that of zeros if it is outside.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from samediff.compiler.cpu.images import Images
from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.cpu.loops.axes import Axis, coordinates
from samediff.compiler.llvm.builder import Variable
from samediff.compiler.llvm.target import CACHE_LINE
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import FLOAT32, INT64
from samediff.core.frozen import frozen
from samediff.core.sizes import Shape, Size, Symbol, ceildiv, floordiv, product
from samediff.ops.primitives.windows import Fold, Sliding

# A row of the kernel is written out, so it must not be very long. The table lies on the stack.
_MOST_ROW_TAPS, _MOST_TAPS = 64, 512
# With so many taps and one input, a strip fills sixteen registers.
LONGEST_STRIP, _TAPS_AT_ONCE = 8, 7
_ADDRESSES_AT_ONCE = 4
# How many rows of the next strip's inputs are fetched ahead.
_MOST_AHEAD = 2
# Images count as small if they fit the second-level caches of so many cores.
_MOST_CACHES = 2
_PRODUCTS_PER_ITEM = 2**15


@frozen
class Strips:
    """The strips that cover `counts` windows, for each of `batch` images.

    If the windows are a `Fold`, the strips cover its result, whose sizes are `counts`.
    """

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
    def has_room(self) -> bool:
        kernel = self.windows.kernel
        return kernel[-1] * self.members <= _MOST_ROW_TAPS and math.prod(kernel) <= _MOST_TAPS

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.windows, Fold)

    @property
    def length(self) -> int:
        """Transposed strips are whole strides long, so that all meet the taps in the same way."""
        unit = self.windows.strides[-1] if self.is_transposed else 1
        count, most = ceildiv(self.counts[-1], unit), LONGEST_STRIP // unit
        if not isinstance(count, int):
            return most * unit
        return (math.ceil(count / math.ceil(count / most)) if count else 1) * unit

    def pixel(self, output: int, tap: int) -> int | None:
        """What an output reads through a tap of a row, counted from its strip's own place."""
        stride, reach = self.windows.strides[-1], tap * self.windows.dilations[-1]
        if not self.is_transposed:
            return output * stride + reach
        pixel, rest = divmod(output + cast(int, self.before[-1]) - reach, stride)
        return None if rest else pixel

    @property
    def is_even(self) -> bool:
        return self.counts[-1] % self.length == 0

    @property
    def grid(self) -> list[Size]:
        return [self.batch, *self.counts[:-1], ceildiv(self.counts[-1], self.length)]

    @property
    def count(self) -> Size:
        return product(self.grid)

    def per_item(self, channels: int) -> int:
        return max(_PRODUCTS_PER_ITEM // (math.prod(self.filter_shape) * channels * self.length), 1)

    @property
    def multiply_adds(self) -> Size:
        """For one channel."""
        every = product([self.batch, *self.counts, *self.filter_shape])
        return floordiv(every, math.prod(self.windows.strides)) if self.is_transposed else every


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
                if (pixel := strips.pixel(output, tap // strips.members)) is not None:
                    self._readers.setdefault(pixel, []).append((output, tap))
        self._pixels = sorted(self._readers)
        self._width = -(-len(self._pixels) // _ADDRESSES_AT_ONCE) * _ADDRESSES_AT_ONCE
        self._table, self._zeros = k.array(POINTER, self.rows * self._width), images.zeros(k)
        # Small images are in a near cache already, where fetching ahead only gets in the way.
        size = product(images.shape) * images.element.dtype.itemsize
        self.fetches = not isinstance(size, int) or size > _MOST_CACHES * k.target.l2_bytes
        self._ahead: list[Pointer] = []
        # Of a transposed kernel's rows, only some fall on pixels. These are the strip's.
        self._used_rows, self._used_count = k.array(INT64, self.rows), k.variable(0)

    def start(self, strip: Value) -> tuple[list[Value], Value]:
        """Fill in the table. Gives the first output's batch entry and position, and how many."""
        k, strips = self._k, self._strips
        axes = [Axis(Symbol(), size) for size in strips.grid]
        place = coordinates(strip, axes, list(map(k.size, strips.grid)))
        entry, *outputs = (place[axis.symbol] for axis in axes)
        outputs[-1] *= strips.length
        (self._locate_transposed if strips.is_transposed else self._locate)(entry, outputs)
        rest = (k.size(strips.counts[-1]) - outputs[-1]).min(strips.length)
        return [entry, *outputs], k.index(strips.length) if strips.is_even else rest

    def _locate(self, entry: Value, outputs: Sequence[Value]) -> None:
        k, windows = self._k, self._strips.windows
        *starts, left = (
            output * stride - k.size(before)
            for output, stride, before in zip(outputs, windows.strides, self._strips.before)
        )
        with k.loop(self.rows) as row:
            self._note(row, [entry, *map(Value.__add__, starts, self._reaches(row))], left)
        self._ahead = self._following(entry, starts, left + (self._pixels[-1] + 1))

    def _locate_transposed(self, entry: Value, outputs: Sequence[Value]) -> None:
        k, strips, strides = self._k, self._strips, self._strips.windows.strides
        count = self._used_count
        count.value = 0
        with k.loop(self.rows) as row:
            line, misses = [entry], k.index(0)
            for at, before, reach, stride in zip(
                outputs, strips.before, self._reaches(row), strides
            ):
                position = at + k.size(before) - reach
                pixel, rest = divmod(position.max(0), stride)
                line.append(pixel)
                misses |= rest | position.min(0)
            with k.when(misses.eq(0)):
                self._note(row, line, outputs[-1] // strides[-1])
                self._used_rows[count.value] = row
                count.value += 1

    def _reaches(self, row: Value) -> list[Value]:
        """How far a row of the kernel lies from its first, along each axis but the last."""
        taps = coordinates(row, self._rows, [self._k.size(axis.extent) for axis in self._rows])
        return [
            taps[a.symbol] * step for a, step in zip(self._rows, self._strips.windows.dilations)
        ]

    def _note(self, row: Value, line: Sequence[Value], left: Value) -> None:
        k, pixels = self._k, self._pixels + self._pixels[:1] * _ADDRESSES_AT_ONCE
        for first in range(0, self._width, _ADDRESSES_AT_ONCE):
            across = left + k.indices(pixels[first : first + _ADDRESSES_AT_ONCE])
            addresses = self._images.address([k.index(0), *line, across], self._zeros)
            (self._table + row * self._width + first).store(addresses)

    @contextmanager
    def each_row(self) -> Iterator[Value]:
        """Loops over the rows of the kernel that the strip reads through."""
        is_transposed = self._strips.is_transposed
        with self._k.loop(self._used_count.value if is_transposed else self.rows) as row:
            yield self._used_rows[row] if is_transposed else row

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
        for line in self._ahead if self.fetches else ():
            fetch_share(line, pixels, channel, lanes)

    def tap_groups(self) -> Iterator[range]:
        """As many taps of a row at a time as the registers hold, all of one member."""
        for member in range(self._strips.members):
            taps = range(member, self.taps, self._strips.members)
            for first in range(0, len(taps), _TAPS_AT_ONCE):
                self._k.forget_loads()
                yield taps[first : first + _TAPS_AT_ONCE]

    def add_row(
        self, sums: Sequence[Variable], weights: Pointer, row: Value, channel: Value, lanes: int
    ) -> None:
        """Add to each output its products with one row of [*kernel, member, channel] weights."""
        channels = self._images.channels
        weights += channel + row * (self.taps * channels)
        for taps in self.tap_groups():
            factors = {tap: (weights + tap * channels).load(lanes) for tap in taps}
            for x, output, tap in self.products(row, channel, lanes, range(len(sums)), taps):
                sums[output].value = x.multiply_add(factors[tap], sums[output].value)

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
    pixels = min(pixels, _MOST_AHEAD * LONGEST_STRIP)
    for step in range(0, pixels * lanes, CACHE_LINE // start.dtype.itemsize):
        (start + channel * pixels + step).prefetch(level=1)
