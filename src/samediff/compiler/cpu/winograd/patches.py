"""Winograd's patches: where they lie on an image, and their transforms along all axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import cast

import numpy as np

from samediff.compiler.cpu.gemm.micro_kernels import MicroTile
from samediff.compiler.cpu.images import Images, bindings_of
from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.cpu.winograd.guard import Guard, magnitude
from samediff.compiler.cpu.winograd.toom_cook import Filtering, Stage
from samediff.compiler.ir.indexing import Index
from samediff.compiler.ir.specs import KernelSpec
from samediff.compiler.llvm.target import CACHE_LINE
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT32, INT64
from samediff.core.frozen import frozen
from samediff.core.sizes import Shape, Size, ceildiv, product


@frozen
class Patches:
    """The patches that cover a convolution's `counts` outputs, for each of `batch` images."""

    filterings: tuple[Filtering, ...]
    batch: Size
    counts: Shape
    before: Shape
    # Outputs this far apart read the same inputs, so each remainder has patches of its own.
    dilations: tuple[int, ...]

    @property
    def grid(self) -> list[Size]:
        axes = zip(self.counts, self.filterings, self.dilations)
        return [ceildiv(count, f.outputs * step) * step for count, f, step in axes]

    @property
    def count(self) -> Size:
        return self.batch * product(self.grid)

    @property
    def kernel(self) -> list[int]:
        return [filtering.taps for filtering in self.filterings]

    @property
    def points(self) -> int:
        return math.prod(filtering.products for filtering in self.filterings)


@frozen(eq=False)
class OverPatches(KernelSpec):
    """A kernel that multiplies the channels of `images` with `columns`, at each point."""

    kind = "winograd"

    micro: MicroTile
    patches: Patches
    images: Images
    columns: int

    @property
    def multiply_adds(self) -> Size:
        return self._points * self.images.channels * self.columns

    @property
    def work(self) -> Size:
        return self._points * ((self.images.channels + 16) * (self.columns + 16) // 2)

    @property
    def _points(self) -> Size:
        return self.images.shape[0] * self.patches.count * self.patches.points


class PatchWalker:
    """Goes over patches and their points, which are numbered row-major."""

    def __init__(self, k: KernelWriter, patches: Patches, images: Images) -> None:
        self.k, self._patches, self._images = k, patches, images
        self._sides = [filtering.products for filtering in patches.filterings]
        self.zeros = images.zeros(k)

    def corner(self, patch: Value) -> list[Value]:
        """The batch entry of a patch, and its first output's position."""
        corner, p = [], self._patches
        for count, filtering, step in list(zip(p.grid, p.filterings, p.dilations))[::-1]:
            patch, place = divmod(patch, self.k.size(count))
            corner.append(place // step * (filtering.outputs * step) + place % step)
        return [patch, *corner[::-1]]

    @contextmanager
    def positions(self, extents: Sequence[Value | int]) -> Iterator[tuple[list[Value], Value]]:
        """Loops over part of a patch, giving the coordinates and the point's number."""
        with ExitStack() as loops:
            coordinates = [loops.enter_context(self.k.loop(extent)) for extent in extents]
            strides = (math.prod(self._sides[axis + 1 :]) for axis in range(len(extents)))
            yield coordinates, sum(map(Value.__mul__, coordinates, strides), self.k.index(0))

    def locate(self, stage: Stage, group: Value, patch: Value, pixels: Pointer) -> None:
        """For each point of a patch, note the address of its pixel, or of `zeros`."""
        entry, *corner = self.corner(patch)
        before = self._patches.before if stage == "inputs" else [0] * len(corner)
        extents = [filtering.inputs_of(stage) for filtering in self._patches.filterings]
        across = self.k.lane_numbers(extents[-1]) if extents[-1] > 1 else self.k.index(0)
        with self.positions(extents[:-1]) as (steps, point):
            axes = zip(corner, before, [*steps, across], self._patches.dilations)
            place = [entry, *(at - self.k.size(b) + step * apart for at, b, step, apart in axes)]
            pixels[point] = self._images.address([group, *place], self.zeros)

    @contextmanager
    def outputs(self, group: Value, patch: Value, index: Index) -> Iterator[tuple[Scope, Value]]:
        """Loops over a patch's outputs: the scope of each one's `index`, and its point."""
        p, (entry, *corner) = self._patches, self.corner(patch)
        extents = [
            ((self.k.size(count + step - 1) - at).max(0) // step).min(filtering.outputs)
            for count, at, filtering, step in zip(p.counts, corner, p.filterings, p.dilations)
        ]
        with self.positions(extents) as (steps, point):
            strides = map(Value.__mul__, steps, p.dilations)
            place = [group, entry, *map(Value.__add__, corner, strides)]
            yield Scope(self.k, bindings_of(index[:-1], place)), point

    def along_each_axis(
        self,
        extents: Sequence[int],
        apply: Callable[[Filtering, Sequence[Value]], Sequence[Value]],
        read: Callable[[Value, int, range], Value],
        write: Callable[[Value, int, range], Pointer],
        stage: Pointer,
        lanes: int,
    ) -> None:
        """Transforms lines of these `extents` along one axis after another, through `stage`.

        `read` and `write` get a point's number in two parts, the second fixed, and some lanes.
        """

        def staged(start: Value, step: int, part: range) -> Pointer:
            return stage + start * lanes + (step * lanes + part.start)

        def read_staged(start: Value, step: int, part: range) -> Value:
            return staged(start, step, part).load(len(part))

        # A line of wider vectors would not fit the registers.
        native = self.k.target.vector_bytes // stage.dtype.itemsize
        parts = [range(lanes)[first : first + native] for first in range(0, lanes, native)]
        filterings, extents = self._patches.filterings, list(extents)
        for axis, filtering in enumerate(filterings):
            stride, is_last = math.prod(self._sides[axis + 1 :]), axis == len(filterings) - 1
            steps, extents[axis] = range(0, extents[axis] * stride, stride), 1
            source, target = read_staged if axis else read, write if is_last else staged
            with self.positions(extents) as (_, start):
                for part in parts:
                    self.k.forget_loads()
                    results = apply(filtering, [source(start, i, part) for i in steps])
                    for i, result in enumerate(results):
                        target(start, i * stride, part).store(result)
            extents[axis] = len(results)


class PatchWriter(PatchWalker):
    """The transforms of float32 patches."""

    def __init__(
        self, k: KernelWriter, micro: MicroTile, patches: Patches, images: Images, block: int
    ) -> None:
        """It remembers where the pixels of the last `block` patches lie."""
        super().__init__(k, patches, images)
        self._micro = micro
        self._stage = k.scratch(micro.dtype, patches.points * micro.nr)
        self._addresses = k.scratch(INT64, block * patches.points).of(POINTER)

    def pixels(self, row: Value) -> Pointer:
        """For each point of a patch of the block, the address of its pixel, or of `zeros`."""
        return self._addresses + row * self._patches.points

    def staged(self, start: Value, step: int = 0) -> Pointer:
        """Room for a tile's width at each point, where a transform may leave its results."""
        return self._stage + start * self._micro.nr + step * self._micro.nr

    def transform_back(self, stage: Stage, products: Pointer, stride: int) -> Guard:
        """From a tile's width at each point to `staged`. The guard says which results hold."""
        lanes, filterings = self._micro.nr, self._patches.filterings
        line = CACHE_LINE // products.dtype.itemsize

        def read(start: Value, step: int, part: range = range(lanes)) -> Value:
            place = products + start * stride + (step * stride + part.start)
            if part.start % line == 0 and start.number is None:
                (place + lanes).prefetch(level=1)  # the next patch's
            return place.load(len(part))

        def write(start: Value, step: int, part: range) -> Pointer:
            return self.staged(start, step) + part.start

        watched = itertools.product(*(filtering.telling_points for filtering in filterings))
        points = (int(np.ravel_multi_index(point, self._sides)) for point in watched)
        guard = Guard(filterings, stage, (read(self.k.index(0), point) for point in points))
        self._transform(stage, lanes, read, write)
        return guard

    def _transform(
        self,
        stage: Stage,
        lanes: int,
        read: Callable[[Value, int, range], Value],
        write: Callable[[Value, int, range], Pointer],
    ) -> None:
        extents = [filtering.inputs_of(stage) for filtering in self._patches.filterings]
        self.along_each_axis(
            extents, lambda f, line: f.apply(stage, line), read, write, self._stage, lanes
        )

    def transform_images(
        self,
        stage: Stage,
        group: Value,
        patch: Value,
        row: Value,
        target: Callable[[Value], Pointer],
        point_stride: Value,
        span: tuple[Value, Value] | None = None,
        peaks: Pointer | None = None,
    ) -> None:
        """One patch, which is that `row` of the block, with zeros beyond the images.

        `target` locates a channel's first point. A `span` limits it to the channels of some panels.
        For each channel, `peaks` gets the `magnitude` of the patch's largest value.
        """
        k, micro, pixels = self.k, self._micro, self.pixels(row)
        self.locate(stage, group, patch, pixels)
        # The next patch lies further along the last axis, and has some pixels of this one.
        last, dilation = self._patches.filterings[-1], self._patches.dilations[-1]
        ahead = k.size(self._images.pixel_stride * (last.outputs if dilation == 1 else 1))

        def transform(channel: Value, lanes: int) -> None:
            zero, width = k.constant(0, INT32), min(lanes, micro.lanes)
            bits = {lane: k.variable(zero.splat(width)) for lane in range(0, lanes, width)}

            def pixel(start: Value, step: int) -> Pointer:
                return Pointer((pixels + start)[step], micro.dtype) + channel

            def read(start: Value, step: int, part: range) -> Value:
                value = (pixel(start, step) + part.start).load(len(part))
                if peaks is not None:
                    bits[part.start].value = bits[part.start].value.max(magnitude(value))
                return value

            def write(start: Value, step: int, part: range) -> Pointer:
                if stage == "inputs" and step >= last.taps - 1 and not part.start:
                    (pixel(start, step) + ahead).prefetch()
                return target(channel) + start * point_stride + point_stride * step + part.start

            self._transform(stage, lanes, read, write)
            for lane, largest in bits.items() if peaks is not None else ():
                (cast(Pointer, peaks) + channel + lane).store(largest.value)

        channels, done = self._images.channels, 0
        start, stop = span or (k.index(0), k.index(channels))
        # Wide vectors first. What is left at the end is one vector, of whatever width.
        for lanes in [2 * micro.lanes] * (micro.vectors % 2 == 0) + [micro.lanes]:
            first, done = done, channels - channels % lanes
            if first < done:
                with k.loop(start.max(first), stop.min(done), lanes) as channel:
                    transform(channel, lanes)
        if done < channels:
            with k.when(stop > done):
                transform(k.index(done), channels - done)


def spaced_out(count: int) -> int:
    """Room for so many float32 in an odd number of cache lines, so that points share no set."""
    line = CACHE_LINE // 4
    return (-(-count // line) | 1) * line
