"""The Winograd emitter: convolution with a fraction of the multiplications.

An item takes a block of patches through all three stages while they are in cache: transform the
inputs, multiply by the transformed weights at each point, and transform back into the epilogue.
"""

from __future__ import annotations

import math

from samediff.compiler.cpu.gemm.inner_loop import Panel, RunsOfA, call_micro_kernel, micro_rows
from samediff.compiler.cpu.images import bindings_of
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.epilogue import finish_row, prefetch
from samediff.compiler.cpu.winograd.guard import Guard, window_product
from samediff.compiler.cpu.winograd.patches import OverPatches, PatchWriter, spaced_out
from samediff.compiler.ir.buffers import Buffer, evenly_shared, spare_threads
from samediff.compiler.ir.specs import Epilogue
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.frozen import frozen
from samediff.core.sizes import ceildiv, symbols_in

# The transformed inputs of a block are read once for each pair of panels, so they should stay in
# a second-level cache. But each block reads all the weights, so it must not be very small.
_LEAST_TILES, _MOST_TILES = 3, 6
# With so many columns, the weights take more of the cache than a block of the most tiles.
_MANY_COLUMNS, _LEAST_FOR_MANY = 64, 5
_COLUMNS_AT_ONCE = 32


@frozen(eq=False)
class WinogradSpec(OverPatches):
    # Row-major [group, point, panel, channel, micro.nr].
    weights: Buffer
    # Those before their transform: row-major [group, panel, channel, tap, micro.nr].
    taps: Buffer
    epilogue: Epilogue
    # Row-major [channel, tap], if some taps are no part of the convolution.
    is_real: Buffer | None = None


def emit_winograd(target: Target, spec: WinogradSpec) -> Kernel:
    return _Writer(spec).write()


class _Writer:
    def __init__(self, c: WinogradSpec) -> None:
        self.c, self.k, micro = c, KernelWriter(c.micro.target), c.micro
        self.groups, self.channels, self.points = (
            c.images.shape[0],
            c.images.channels,
            c.patches.points,
        )
        self.panels = -(-c.columns // micro.nr)

        fitting = (
            micro.target.l2_bytes
            // 2
            // (self.points * self.channels * micro.dtype.itemsize * micro.mr)
        )
        least = _LEAST_FOR_MANY if c.columns >= _MANY_COLUMNS else _LEAST_TILES
        self.block_patches = min(max(fitting, least), _MOST_TILES) * micro.mr
        # Threads share the blocks evenly or, where those are too few, each block's columns.
        self.blocks = evenly_shared(ceildiv(c.patches.count, self.block_patches))
        self.shares = spare_threads(self.blocks * self.groups, self.panels)
        self.panels_at_once = min(max(_COLUMNS_AT_ONCE // micro.nr, 1), self.panels)

        self.input_stride = spaced_out(self.block_patches * self.channels)
        self.panel_stride = self.block_patches * micro.nr
        self.product_stride = spaced_out(self.panels_at_once * self.panel_stride)

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.patches = PatchWriter(k, c.micro, c.patches, c.images, self.block_patches)
        self.window = k.array(POINTER, math.prod(c.patches.kernel))
        self.inputs = k.scratch(c.micro.dtype, self.points * self.input_stride)
        self.products = k.scratch(c.micro.dtype, self.points * self.product_stride)
        self.row_offsets, self.no_offset = k.array(INT64, self.block_patches), k.array(INT64, 1)
        self.no_offset[0] = 0
        with k.loop(self.block_patches) as row:
            self.row_offsets[row] = row * self.channels

        with k.loop(k.begin, k.end) as item:
            whole, share = divmod(item, size(self.shares))
            group, block = divmod(whole, size(self.blocks))
            first, end = (
                n * size(c.patches.count) // size(self.blocks) for n in (block, block + 1)
            )
            with k.loop(end - first) as row:
                target, stride = self.inputs + row * self.channels, k.index(self.input_stride)
                self.patches.transform_images(
                    "inputs", group, first + row, row, target.__add__, stride
                )
            start, stop = (n * self.panels // size(self.shares) for n in (share, share + 1))
            with k.loop(start, stop, self.panels_at_once) as panel:
                panels = (stop - panel).min(self.panels_at_once)
                self._multiply(group, panel, panels, end - first)
                with k.loop(end - first) as row, k.loop(panels) as j:
                    products = self.products + (j * self.panel_stride + row * c.micro.nr)
                    self._finish(group, first + row, row, panel + j, products)
        return k.kernel(c, self.groups * self.blocks * self.shares)

    def _multiply(self, group: Value, first_panel: Value, panels: Value, rows: Value) -> None:
        k, micro, one = self.k, self.c.micro, self.k.index(1)
        panel_size = self.channels * micro.nr
        point_size = self.panels * panel_size
        weights = k.pointer(self.c.weights) + group * (self.points * point_size)
        with k.loop(self.points) as point, k.loop(panels) as j, micro_rows(micro, rows) as part:
            a = self.inputs + point * self.input_stride
            b = weights + point * point_size + (first_panel + j) * panel_size
            next_b = b + (j + 1 < panels).select(panel_size, point_size - j * panel_size)
            sums = self.products + point * self.product_stride + j * self.panel_stride
            terms = RunsOfA(a, self.no_offset, one, k.index(self.channels), one)
            panel = Panel(b, next_b, first_panel + j, self.c.columns)
            call_micro_kernel(
                micro, part, terms, self.row_offsets, panel, sums + part.top * micro.nr
            )

    def _finish(
        self, group: Value, patch: Value, row: Value, panel: Value, products: Pointer
    ) -> None:
        c, k = self.c, self.k
        *pixel, column = c.epilogue.result.index
        streams = c.epilogue.streams(symbols_in(*pixel), *symbols_in(column))
        with self.patches.outputs(group, patch, c.epilogue.result.index) as (scope, _):
            prefetch(scope.inside(bindings_of([column], [panel * c.micro.nr])), streams, c.micro.nr)
        guard = self.patches.transform_back("outputs", products, self.product_stride)
        with self.patches.outputs(group, patch, c.epilogue.result.index) as (scope, point):
            result = self.patches.staged(point)
            found = result.load(c.micro.nr)
            with k.when(guard.is_dwarfed(found) | guard.may_be_noise(found).any()):
                pixels = self.patches.pixels(row) + point
                self._convolve_directly(result, pixels, group * self.panels + panel, guard)
            finish_row(c.epilogue, scope, result, panel, c.micro.nr)

    def _convolve_directly(
        self, result: Pointer, pixels: Pointer, panel: Value, guard: Guard
    ) -> None:
        c, k, taps = self.c, self.k, math.prod(self.c.patches.kernel)
        count = k.variable(0)
        with self.patches.positions(c.patches.kernel) as (_, point):
            self.window[count.value] = pixels[point]
            count.value += 1
        weights = k.pointer(c.taps) + panel * (self.channels * taps * c.micro.nr)
        sizes = taps, self.channels, guard.is_finite.convert(INT64)
        mask = [k.pointer(c.is_real)] if c.is_real else []
        function = window_product(k.target, c.micro.nr, bool(mask))
        k.call(function, [result, self.window, weights, *sizes, *mask])
