"""Convolutions to a few channels, such as a picture's three, which would not fill a vector.

As in a depthwise one, vectors run along the input's channels. Their lanes are added at the end.
"""

from __future__ import annotations

import operator
from typing import cast

from samediff.compiler.cpu.depthwise.emitter import DepthwiseSpec
from samediff.compiler.cpu.depthwise.strips import StripWriter
from samediff.compiler.cpu.images import bindings_of
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.epilogue import run_epilogue
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.llvm.target import Target
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, ceildiv


@frozen(eq=False)
class NarrowSpec(DepthwiseSpec):
    """Its weights have an axis of columns in front."""

    @property
    def columns(self) -> int:
        return cast(int, self.weights.shape[0])

    @property
    def multiply_adds(self) -> Size:
        return super().multiply_adds * self.columns


def emit_narrow(target: Target, c: NarrowSpec) -> Kernel:
    k, channels, dtype = KernelWriter(target), c.images.channels, c.weights.dtype
    writer, lanes = StripWriter(k, c.strips, c.images), target.lanes(dtype)
    per_item, results = c.strips.per_item(channels), k.array(dtype, c.strips.length)
    with k.loop(k.begin * per_item, (k.end * per_item).min(k.size(c.strips.count))) as strip:
        (*corner, left), count = writer.start(strip)
        with k.loop(0, channels, lanes) as channel:
            writer.fetch(channel, lanes)
        with k.loop(c.columns) as column:
            weights = k.pointer(c.weights) + column * (writer.rows * writer.taps * channels)
            sums = [k.variable(k.constant(0, dtype).splat(lanes)) for _ in range(c.strips.length)]
            with writer.each_row() as row, k.loop(0, channels, lanes) as channel:
                writer.add_row(sums, weights, row, channel, lanes)
            for output, total in enumerate(sums):
                results[output] = total.value.reduced(operator.add)
            with k.loop(count) as step:
                place = bindings_of(c.epilogue.result.index, [*corner, left + step, column])
                run_epilogue(c.epilogue, Scope(k, place), results[step])
    return k.kernel(c, ceildiv(c.strips.count, per_item))
