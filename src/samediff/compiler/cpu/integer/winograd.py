"""Winograd's convolution of 8-bit codes: int16 at the points, and exact sums in int32.

An item takes a block of patches through all three stages while they are in cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.cpu.gemm.inner_loop import Panel, RunsOfA, call_micro_kernel, micro_rows
from samediff.compiler.cpu.gemm.micro_kernels import INT16
from samediff.compiler.cpu.integer import toom_cook
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.epilogue import finish_row
from samediff.compiler.cpu.winograd.patches import OverPatches, PatchWalker, spaced_out
from samediff.compiler.cpu.winograd.toom_cook import Filtering
from samediff.compiler.ir.buffers import Buffer, evenly_shared, spare_threads
from samediff.compiler.ir.specs import Epilogue
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT32, INT64
from samediff.core.frozen import frozen
from samediff.core.sizes import ceildiv

_LEAST_TILES, _MOST_TILES = 3, 6


@frozen(eq=False)
class IntegerWinogradSpec(OverPatches):
    kind = "integer winograd"

    # Row-major int16: [group, panel, point, channel / 2, NR, 2].
    weights: Buffer
    epilogue: Epilogue


def emit_integer_winograd(target: Target, spec: IntegerWinogradSpec) -> Kernel:
    return _Writer(spec).write()


class _Writer:
    def __init__(self, c: IntegerWinogradSpec) -> None:
        self.c, self.k, micro = c, KernelWriter(c.micro.target), c.micro
        self.groups, self.points = c.images.shape[0], c.patches.points
        self.pairs, self.panels = c.images.channels // 2, -(-c.columns // micro.nr)
        self.sides = [filtering.products for filtering in c.patches.filterings]
        fitting = micro.target.l2_bytes // 2 // (self.points * self.pairs * 4 * micro.mr)
        self.block_patches = min(max(fitting, _LEAST_TILES), _MOST_TILES) * micro.mr
        self.blocks = evenly_shared(ceildiv(c.patches.count, self.block_patches))
        self.shares = spare_threads(self.blocks * self.groups, self.panels)
        self.input_stride = spaced_out(self.block_patches * self.pairs)
        self.product_stride = spaced_out(self.block_patches * micro.nr)

    def write(self) -> Kernel:
        c, k, size = self.c, self.k, self.k.size
        self.walker, self.pixels = (
            PatchWalker(k, c.patches, c.images),
            k.array(POINTER, self.points),
        )
        self.stage = k.scratch(INT32, self.points * c.micro.nr)
        self.inputs = k.scratch(INT32, self.points * self.input_stride)
        self.products = k.scratch(INT32, self.points * self.product_stride)
        self.row_offsets, self.no_offset = k.array(INT64, self.block_patches), k.array(INT64, 1)
        self.no_offset[0] = 0
        with k.loop(self.block_patches) as row:
            self.row_offsets[row] = row * self.pairs
        with k.loop(k.begin, k.end) as item:
            whole, share = divmod(item, size(self.shares))
            group, block = divmod(whole, size(self.blocks))
            count, blocks = size(c.patches.count), size(self.blocks)
            first, end = block * count // blocks, (block + 1) * count // blocks
            with k.loop(end - first) as row:
                self._transform(group, first + row, row)
            start, stop = (n * self.panels // size(self.shares) for n in (share, share + 1))
            with k.loop(start, stop) as panel:
                self._multiply(group, panel, end - first)
                with k.loop(end - first) as row:
                    self._finish(group, first + row, row, panel)
        return k.kernel(c, self.groups * self.blocks * self.shares)

    def _transform(self, group: Value, patch: Value, row: Value) -> None:
        c, k, channels = self.c, self.k, self.c.images.channels
        dtype, lanes = c.images.element.dtype, min(2 * c.micro.lanes, channels)
        zero = self.walker.zeros.load().convert(INT16)
        self.walker.locate("inputs", group, patch, self.pixels)
        with k.loop(0, channels, lanes) as start:
            channel = start.min(channels - lanes) if channels % lanes else start
            target = (self.inputs + row * self.pairs).of(INT16) + channel

            def read(start: Value, step: int, part: range) -> Value:
                pixel = Pointer((self.pixels + start)[step], dtype)
                return (pixel + channel + part.start).load(len(part)).convert(INT16) - zero

            def write(start: Value, step: int, part: range) -> Pointer:
                stride = 2 * self.input_stride
                return target + start * stride + (step * stride + part.start)

            def apply(filtering: Filtering, line: Sequence[Value]) -> list[Value]:
                return toom_cook.applied(toom_cook.matrices(filtering).inputs, line)

            self.walker.along_each_axis(self.sides, apply, read, write, self.stage.of(INT16), lanes)

    def _multiply(self, group: Value, panel: Value, rows: Value) -> None:
        k, micro, one = self.k, self.c.micro, self.k.index(1)
        point_size = self.pairs * micro.nr
        weights = k.pointer(self.c.weights).of(INT32)
        weights += (group * self.panels + panel) * (self.points * point_size)
        with k.loop(self.points) as point, micro_rows(micro, rows) as part:
            a, b = self.inputs + point * self.input_stride, weights + point * point_size
            runs = RunsOfA(a, self.no_offset, one, k.index(self.pairs), one)
            results = self.products + point * self.product_stride + part.top * micro.nr
            following = Panel(b, b + point_size, panel, self.c.columns)
            call_micro_kernel(micro, part, runs, self.row_offsets, following, results)

    def _finish(self, group: Value, patch: Value, row: Value, panel: Value) -> None:
        c, nr, stride = self.c, self.c.micro.nr, self.product_stride

        def read(start: Value, step: int, part: range) -> Value:
            point = self.products + row * nr + start * stride
            return (point + (step * stride + part.start)).load(len(part))

        def staged(start: Value, step: int = 0, part: range = range(nr)) -> Pointer:
            return self.stage + start * nr + (step * nr + part.start)

        def apply(filtering: Filtering, line: Sequence[Value]) -> list[Value]:
            return toom_cook.applied(toom_cook.matrices(filtering).outputs, line)

        self.walker.along_each_axis(self.sides, apply, read, staged, self.stage, nr)
        with self.walker.outputs(group, patch, c.epilogue.result.index) as (scope, point):
            staged(point).store(toom_cook.divided(c.patches.filterings, staged(point).load(nr)))
            finish_row(c.epilogue, scope, staged(point), panel, nr)
