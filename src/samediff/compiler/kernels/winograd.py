"""The Winograd generator: convolution with a fraction of the multiplications.

An item takes a block of patches through all three stages while they are in cache: transform the
inputs, multiply by the transformed weights at each point, and transform back into the epilogue.

The transforms would smear a NaN or an infinity over its whole patch. So a kernel that meets one
asks for the run to be made again without Winograd.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from samediff.compiler.buffers import THREADS, Buffer
from samediff.compiler.expressions import Accumulated, Expr, Load
from samediff.compiler.kernels.axes import vectors
from samediff.compiler.kernels.contraction import finish_row
from samediff.compiler.kernels.emission import Scope
from samediff.compiler.kernels.kernel import Kernel, KernelWriter
from samediff.compiler.kernels.tile import CACHE_LINE, Terms, Tile, multiply_tile, tile_rows
from samediff.compiler.kernels.toom_cook import Filtering
from samediff.compiler.machine.frame import NOT_FINITE
from samediff.compiler.machine.values import POINTER, Pointer, Value
from samediff.core.dtypes import BOOL, INT64
from samediff.core.sizes import (
    Shape,
    Symbol,
    as_symbol,
    ceildiv,
    floordiv,
    maximum,
    minimum,
    product,
)

# The transformed inputs of a block are read once for each pair of panels, so they should stay in
# a second-level cache. But each block reads all the weights, so it must not be very small.
_BLOCK_BYTES = 256 * 1024
_TILES_PER_BLOCK = range(3, 7)
_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True)
class WinogradConvolution:
    tile: Tile
    filterings: Sequence[Filtering]
    before: Shape
    # An element of the images [group, batch, *sizes, channel], at `image_index`.
    image: Load
    image_index: Shape
    image_shape: Shape
    # Row-major [group, point, panel, channel, tile.columns].
    weights: Buffer
    result: Accumulated
    result_shape: Shape
    statement: Expr


def winograd_kernel(c: WinogradConvolution) -> Kernel:
    return _Writer(c).write()


class _Writer:
    def __init__(self, c: WinogradConvolution) -> None:
        self.c, self.k, tile = c, KernelWriter(c.tile.target), c.tile
        groups, batch, *counts, columns = c.result_shape
        channels = c.image_shape[-1]
        assert isinstance(channels, int) and isinstance(columns, int)
        self.channels, self.columns, self.panels = channels, columns, -(-columns // tile.columns)
        self.sides = [filtering.products for filtering in c.filterings]
        self.points = math.prod(self.sides)
        self.grid = [batch, *(ceildiv(n, f.outputs) for n, f in zip(counts, c.filterings))]
        self.patches = product(self.grid)

        fitting = _BLOCK_BYTES // (self.points * channels * tile.dtype.itemsize * tile.rows)
        self.block_patches = (
            min(max(fitting, _TILES_PER_BLOCK[0]), _TILES_PER_BLOCK[-1]) * tile.rows
        )
        # Threads share the blocks evenly or, where those are too few, each block's columns.
        threads, least = THREADS.size, ceildiv(self.patches, self.block_patches)
        self.blocks = least + minimum(floordiv(least, threads), 1) * (-least % threads)
        self.shares = minimum(maximum(floordiv(threads, self.blocks * groups), 1), self.panels)
        self.panels_at_once = min(max(_COLUMNS_AT_ONCE // tile.columns, 1), self.panels)

        # An odd number of cache lines from point to point keeps them from sharing a cache set.
        line = CACHE_LINE // tile.dtype.itemsize
        self.input_stride = (-(-self.block_patches * channels // line) | 1) * line
        self.panel_stride = self.block_patches * tile.columns
        self.product_stride = (-(-self.panels_at_once * self.panel_stride // line) | 1) * line

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.inputs = k.scratch(c.tile.dtype, self.points * self.input_stride)
        self.products = k.scratch(c.tile.dtype, self.points * self.product_stride)
        self.zeros = k.scratch(c.tile.dtype, self.channels)
        self.stage = k.array(c.tile.dtype, self.points * max(c.tile.columns, 2 * c.tile.lanes))
        self.addresses = k.array(POINTER, self.points)
        self.row_offsets, self.no_offset = k.array(INT64, self.block_patches), k.array(INT64, 1)
        self.no_offset[0] = 0
        with k.loop(self.block_patches) as row:
            self.row_offsets[row] = row * self.channels
        with k.loop(self.channels) as channel:
            self.zeros[channel] = 0

        with k.loop(k.begin, k.end) as item:
            share, block = item % size(self.shares), item // size(self.shares) % size(self.blocks)
            group = item // size(self.shares) // size(self.blocks)
            first = block * size(self.patches) // size(self.blocks)
            count = (block + 1) * size(self.patches) // size(self.blocks) - first
            with k.loop(count) as row:
                self._transform_input(group, first + row, self.inputs + row * self.channels)
            start, stop = (n * self.panels // size(self.shares) for n in (share, share + 1))
            with k.loop(start, stop, self.panels_at_once) as panel:
                panels = (stop - panel).min(self.panels_at_once)
                self._multiply(group, panel, panels, count)
                with k.loop(count) as row, k.loop(panels) as j:
                    products = self.products + (j * self.panel_stride + row * c.tile.columns)
                    self._transform_output(group, first + row, panel + j, products)
        groups = c.result_shape[0]
        work = (
            groups * self.patches * (self.points * (self.channels + 16) * (self.columns + 16) // 2)
        )
        multiply_adds = groups * self.patches * self.points * self.channels * self.columns
        return k.kernel("winograd", groups * self.blocks * self.shares, work, multiply_adds)

    def _corner(self, patch: Value) -> list[Value]:
        """The batch entry of a patch, and its first output's position."""
        corner = []
        for count, filtering in zip(self.grid[:0:-1], self.c.filterings[::-1]):
            corner.append(patch % self.k.size(count) * filtering.outputs)
            patch //= self.k.size(count)
        return [patch, *corner[::-1]]

    @contextmanager
    def _positions(self, extents: Sequence[Value | int]) -> Iterator[tuple[list[Value], Value]]:
        """Loops over part of a patch, giving the coordinates and their row-major number."""
        with ExitStack() as loops:
            coordinates = [loops.enter_context(self.k.loop(extent)) for extent in extents]
            number = self.k.index(0)
            for axis, coordinate in enumerate(coordinates):
                number += coordinate * math.prod(self.sides[axis + 1 :])
            yield coordinates, number

    def _transform(
        self,
        inward: bool,
        lanes: int,
        read: Callable[[Value, int], Value],
        write: Callable[[Value, int, Value], None],
    ) -> None:
        """One axis after another. `read` and `write` get a point's number in two parts."""

        def read_stage(start: Value, step: int) -> Value:
            return (self.stage + start * lanes + step * lanes).load(lanes)

        def write_stage(start: Value, step: int, value: Value) -> None:
            (self.stage + start * lanes + step * lanes).store(value)

        extents, last = list(self.sides), len(self.sides) - 1
        for axis, filtering in enumerate(self.c.filterings):
            stride, extents[axis] = math.prod(self.sides[axis + 1 :]), 1
            with self._positions(extents) as (_, start):
                line = [
                    (read_stage if axis else read)(start, i * stride)
                    for i in range(filtering.products)
                ]
                results = filtering.spread(line) if inward else filtering.collect(line)
                for i, result in enumerate(results):
                    (write if axis == last else write_stage)(start, i * stride, result)
            extents[axis] = len(results)

    def _transform_input(self, group: Value, patch: Value, target: Pointer) -> None:
        c, k = self.c, self.k
        entry, *corner = self._corner(patch)
        with self._positions(self.sides) as (steps, point):
            position = [
                at - k.size(before) + step for at, before, step in zip(corner, c.before, steps)
            ]
            inside = k.constant(1, BOOL)
            for at, size in zip(position, c.image_shape[2:]):
                inside &= (at >= 0) & (at < k.size(size))
            bindings = _bindings(c.image_index, [group, entry, *position, k.index(0)])
            pixel = k.pointer(c.image.buffer) + k.size(c.image.offset, bindings)
            self.addresses[point] = inside.select(pixel.address, self.zeros.address)
        widths = [2 * c.tile.lanes, c.tile.lanes]
        for channel, lanes in vectors(k, k.index(0), k.index(self.channels), self.channels, widths):

            def read(
                start: Value, step: int, channel: Value = channel, lanes: int = lanes
            ) -> Value:
                return (Pointer((self.addresses + start)[step], c.tile.dtype) + channel).load(lanes)

            def write(start: Value, step: int, value: Value, channel: Value = channel) -> None:
                (target + channel + start * self.input_stride + step * self.input_stride).store(
                    value
                )

            self._transform(True, lanes, read, write)

    def _multiply(self, group: Value, first_panel: Value, panels: Value, rows: Value) -> None:
        k, tile = self.k, self.c.tile
        panel_size = self.channels * tile.columns
        point_size = self.panels * panel_size
        weights = k.pointer(self.c.weights) + (
            group * self.points * point_size + first_panel * panel_size
        )
        with k.loop(self.points) as point, k.loop(panels) as j:
            b = weights + (point * point_size + j * panel_size)
            terms = Terms(
                self.inputs + point * self.input_stride,
                self.no_offset,
                k.index(1),
                k.index(self.channels),
                k.index(1),
            )
            sums = self.products + (point * self.product_stride + j * self.panel_stride)
            next_b = b + (j + 1 < panels).select(panel_size, point_size - j * panel_size)
            with tile_rows(tile, rows) as part:
                multiply_tile(
                    tile, part, terms, self.row_offsets, b, next_b, sums + part.top * tile.columns
                )

    def _transform_output(
        self, group: Value, patch: Value, panel: Value, products: Pointer
    ) -> None:
        c, k, width = self.c, self.k, self.c.tile.columns
        poison = k.variable(k.constant(0, c.tile.dtype).splat(width))

        def read(start: Value, step: int) -> Value:
            return (products + start * self.product_stride + step * self.product_stride).load(width)

        def write(start: Value, step: int, value: Value) -> None:
            poison.value += value
            (self.stage + start * width + step * width).store(value)

        self._transform(False, width, read, write)
        with k.when((poison.value * 0.0).ne(0.0).any()):
            k.fail(NOT_FINITE)
        entry, *corner = self._corner(patch)
        sizes = zip(c.result_shape[2:], corner, c.filterings)
        with self._positions([(k.size(n) - at).min(f.outputs) for n, at, f in sizes]) as (
            steps,
            point,
        ):
            position = [at + step for at, step in zip(corner, steps)]
            scope = Scope(k, _bindings(c.result.index[:-1], [group, entry, *position]))
            finish_row(scope, c.tile, c.result, c.statement, self.stage + point * width, panel)


def _bindings(index: Shape, values: Sequence[Value]) -> dict[Symbol, Value]:
    """An axis of size 1 has no symbol."""
    return {s: value for s, value in zip(map(as_symbol, index), values) if s is not None}
