"""The adjoint of a Winograd convolution in its weights.

A block of patches of the images and of the gradient is transformed. At each point their product is
a sum over those patches, and the points are transformed to taps while they are in cache.
"""

from __future__ import annotations

import functools
import math
import operator

from samediff.compiler.cpu.gemm.inner_loop import Panel, RunsOfA, call_micro_kernel, micro_rows
from samediff.compiler.cpu.images import Images
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.winograd.guard import Guard, has_outlier
from samediff.compiler.cpu.winograd.patches import OverPatches, Patches, PatchWriter, spaced_out
from samediff.compiler.ir.buffers import Buffer, spare_threads
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import INT32, INT64
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, ceildiv, floordiv, maximum, minimum

# Each block is transformed back, so a long one is quicker even if it overflows the second cache.
_BLOCK_BYTES = 4 * 2**20
_LEAST_PATCHES, _MOST_PATCHES = 64, 128
# The images' channels lie in bands of this many, so that a tile's terms are close together.
_BAND = 64
# Threads sum separate parts of the patches. Their number depends only on sizes, as the order of a
# sum must.
_MOST_PARTS, _MOST_PARTIAL_SUMS = 16, 2**21


def part_count(patches: Patches, channels: int, columns: int) -> Size:
    weights = math.prod(patches.kernel) * channels * columns
    most = min(max(_MOST_PARTIAL_SUMS // weights, 1), _MOST_PARTS)
    blocks = ceildiv(patches.count, _block_length(patches, channels, columns))
    # One, or an even number that leaves each part a few blocks of nearly full length.
    return minimum(maximum(2 * floordiv(blocks + 2, 4), 1), 2 ** (most.bit_length() - 1))


def _block_length(patches: Patches, channels: int, columns: int) -> int:
    fitting = _BLOCK_BYTES // (patches.points * (channels + columns) * 4)
    length = min(max(fitting, _LEAST_PATCHES), _MOST_PATCHES)
    return min(length, max(patches.count, 1)) if isinstance(patches.count, int) else length


@frozen(eq=False)
class WinogradGradientSpec(OverPatches):
    gradients: Images
    # Row-major [group, part, *kernel, channel, column], with whole panels of columns.
    sums: Buffer


def emit_winograd_gradient(target: Target, spec: WinogradGradientSpec) -> Kernel:
    return _Writer(spec).write()


class _Writer:
    def __init__(self, c: WinogradGradientSpec) -> None:
        self.c, self.k, self.width = c, KernelWriter(c.micro.target), c.micro.nr
        self.channels, self.columns = c.images.channels, c.columns
        self.points, self.panels = c.patches.points, -(-self.columns // self.width)
        self.block = _block_length(c.patches, self.channels, self.columns)
        self.band = min(self.channels, _BAND)
        # From one point to the next in each of the three scratch areas.
        self.input_stride = spaced_out(self.block * self.band)
        self.gradient_stride = spaced_out(self.block * self.width)
        self.product_stride = spaced_out(self.band * self.width)

    def write(self) -> Kernel:
        c, k, size, dtype = self.c, self.k, self.k.size, self.c.micro.dtype
        (groups, parts), lanes = c.sums.shape[:2], c.micro.lanes
        # Where parts are too few, threads share each one's columns.
        shares = spare_threads(groups * parts, self.panels)
        self.readers = [
            PatchWriter(k, c.micro, c.patches, x, self.block) for x in (c.images, c.gradients)
        ]
        self.inputs = k.scratch(dtype, -(-self.channels // _BAND) * self.points * self.input_stride)
        self.gradients = k.scratch(dtype, self.panels * self.points * self.gradient_stride)
        self.products = k.scratch(dtype, self.points * self.product_stride)
        self.peaks = k.scratch(INT32, self.block * self.channels + lanes)
        self.has_outlier = k.scratch(INT32, self.channels + lanes)
        self.row_offsets = k.array(INT64, self.band)
        with k.loop(self.band) as row:
            self.row_offsets[row] = row
        if self.columns % self.width:  # no transform writes the end of the last panel
            last = self.gradients + (self.panels - 1) * self.points * self.gradient_stride
            with k.loop(0, self.points * self.gradient_stride, 16) as position:
                (last + position).store(k.constant(0, dtype).splat(16))

        with k.loop(k.begin, k.end) as item:
            whole, share = divmod(item, size(shares))
            group, part = divmod(whole, size(parts))
            start, stop = (n * size(c.patches.count) // size(parts) for n in (part, part + 1))
            left, right = (n * self.panels // size(shares) for n in (share, share + 1))
            blocks = ((stop - start + (self.block - 1)) // self.block).max(1)
            with k.loop(blocks) as block:
                first, end = (start + n * (stop - start) // blocks for n in (block, block + 1))
                with k.loop(end - first) as row:
                    self._transform(group, first + row, row, left, right)
                with k.loop(0, self.channels, lanes) as channel:
                    found = has_outlier(k, self.peaks + channel, self.channels, end - first, lanes)
                    (self.has_outlier + channel).store(found)
                with k.loop(0, self.channels, _BAND) as top, k.loop(left, right) as panel:
                    rows = (self.channels - top).min(_BAND)
                    self._multiply(top // _BAND, rows, panel, end - first)
                    with k.loop(rows) as row:
                        self._add_taps(whole, top + row, panel, row, end - first, block.eq(0))
        return k.kernel(c, groups * parts * shares)

    def _transform(self, group: Value, patch: Value, row: Value, left: Value, right: Value) -> None:
        k, (images, gradients) = self.k, self.readers

        def input_at(channel: Value) -> Pointer:
            band, step = divmod(channel, _BAND)
            return self.inputs + band * (self.points * self.input_stride) + row * self.band + step

        def gradient_at(column: Value) -> Pointer:
            panel, step = divmod(column, self.width)
            start = self.gradients + panel * (self.points * self.gradient_stride)
            return start + row * self.width + step

        stride, peaks = k.index(self.input_stride), self.peaks + row * self.channels
        images.transform_images("inputs", group, patch, row, input_at, stride, peaks=peaks)
        stride, span = k.index(self.gradient_stride), (left * self.width, right * self.width)
        gradients.transform_images("gradients", group, patch, row, gradient_at, stride, span)

    def _multiply(self, band: Value, rows: Value, panel: Value, patches: Value) -> None:
        k, micro = self.k, self.c.micro
        with k.loop(self.points) as point, micro_rows(micro, rows) as part:
            a = self.inputs + (band * self.points + point) * self.input_stride
            b = self.gradients + (panel * self.points + point) * self.gradient_stride
            terms = RunsOfA(a, self.row_offsets, k.index(1), patches, k.index(self.band))
            weights = Panel(b, b + self.gradient_stride, panel, self.columns)
            sums = self.products + point * self.product_stride + part.top * self.width
            call_micro_kernel(micro, part, terms, self.row_offsets, weights, sums)

    def _add_taps(
        self, part: Value, channel: Value, panel: Value, row: Value, patches: Value, is_first: Value
    ) -> None:
        c, k, writer, width = self.c, self.k, self.readers[0], self.width
        kernel, columns = c.patches.kernel, self.panels * width
        guard = writer.transform_back("filters", self.products + row * width, self.product_stride)
        # An outlier in the images swamps the columns that have no gradient beside it.
        is_swamped, outliers = self.has_outlier[channel].ne(0), guard.outliers
        is_unusual = is_swamped | outliers.any() | ~guard.is_finite
        with writer.positions(kernel) as (taps, point):
            position = part
            for tap, count in zip([*taps, channel], [*kernel, self.channels]):
                position = position * count + tap
            target = k.pointer(c.sums) + position * columns + panel * width
            found = writer.staged(point).load(width)
            # After a ReLU, true zeros are too many to compute again. Beside products of an
            # ordinary size, nothing is lost by taking noise for one.
            is_noise = guard.may_be_noise(found)
            total = k.variable(is_noise.select(0.0, found))
            is_dwarfed = guard.is_dwarfed(found)
            with k.when(is_dwarfed | is_unusual):
                is_lost = (is_noise & outliers).any() | (guard.is_small(found).any() & is_swamped)
                with k.when(is_lost | is_dwarfed | ~guard.is_finite):
                    total.value = self._summed_directly(point, channel, panel, patches, guard)
            with k.when(~is_first):
                total.value += target.load(width)
            target.store(total.value)

    def _summed_directly(
        self, tap: Value, channel: Value, panel: Value, patches: Value, guard: Guard
    ) -> Value:
        """One tap's gradient over the block. `tap` is the number of its point."""
        k, (images, gradients), dtype = self.k, self.readers, self.c.micro.dtype
        left, outputs = panel * self.width, [f.outputs for f in self.c.patches.filterings]
        mask = k.lane_numbers(self.width) < self.columns - left
        # One for each output along the last axis, so that no multiply-add waits for another.
        totals = [k.variable(k.constant(0, dtype).splat(self.width)) for _ in range(outputs[-1])]
        with (
            k.loop(patches) as row,
            k.when(self.peaks[row * self.channels + channel].ne(0) | ~guard.is_finite),
            images.positions([*outputs[:-1], 1]) as (_, first),
        ):
            for step, total in enumerate(totals):
                address = gradients.pixels(row)[first + step]
                x = Pointer(images.pixels(row)[first + step + tap], dtype)[channel]
                is_output = address.ne(gradients.zeros.address)
                grad = (Pointer(address, dtype) + left).load(
                    self.width, mask if self.columns % self.width else None
                )
                total.value = grad.multiply_add(is_output.select(x, 0.0), total.value)
        return functools.reduce(operator.add, (total.value for total in totals))
