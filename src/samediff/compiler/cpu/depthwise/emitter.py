"""The depthwise emitter: convolutions in which each channel reads only itself, or a small group.

Vectors run along the channels. A strip of outputs, or of their gradients, stays in registers, so
that an input is loaded once for all the taps that fall on it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from samediff.compiler.cpu.depthwise.strips import Strips, StripWriter, fetch_share
from samediff.compiler.cpu.images import Images, bindings_of
from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import Axis
from samediff.compiler.cpu.loops.epilogue import is_short, run_epilogue
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.specs import Epilogue, KernelSpec
from samediff.compiler.llvm.builder import Variable
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, as_symbol, ceildiv, symbols_in


@frozen(eq=False)
class OverStrips(KernelSpec):
    kind = "depthwise"

    strips: Strips
    images: Images

    @property
    def multiply_adds(self) -> Size:
        return self.strips.multiply_adds * self.images.channels

    @property
    def work(self) -> Size:
        return self.multiply_adds


@frozen(eq=False)
class DepthwiseSpec(OverStrips):
    # Row-major [*kernel, member, channel].
    weights: Buffer
    epilogue: Epilogue


@frozen(eq=False)
class DepthwiseGradientSpec(OverStrips):
    """If `gradients` has fewer channels than `images`, each of them is multiplied with all."""

    gradients: Images
    sums: Buffer

    @property
    def columns(self) -> int:
        return cast(int, self.sums.shape[1])

    @property
    def multiply_adds(self) -> Size:
        return super().multiply_adds * self.columns


def emit_depthwise(target: Target, c: DepthwiseSpec) -> Kernel:
    k, channels, dtype = KernelWriter(target), c.images.channels, c.weights.dtype
    writer = StripWriter(k, c.strips, c.images)
    lanes, length = k.target.lanes(dtype), c.strips.length
    per_item = c.strips.per_item(channels)
    index = c.epilogue.result.index
    loads = c.epilogue.streams(symbols_in(*index[:-1]), *symbols_in(index[-1]))
    with k.loop(k.begin * per_item, (k.end * per_item).min(k.size(c.strips.count))) as strip:
        corner, count = writer.start(strip)
        following = bindings_of(index, [*corner[:-1], corner[-1] + length, k.index(0)])
        streams = [k.pointer(x.buffer) + k.size(x.offset, following) for x in loads]
        with k.loop(0, channels, lanes) as start:
            # The last vector overlaps the one before it, rather than being shorter.
            channel = start.min(channels - lanes) if channels % lanes else start
            writer.fetch(start, lanes)
            for stream in streams if writer.fetches else ():
                fetch_share(stream, length, start, lanes)
            sums = [k.variable(k.constant(0, dtype).splat(lanes)) for _ in range(length)]
            with writer.each_row() as row:
                writer.add_row(sums, k.pointer(c.weights), row, channel, lanes)
            _finish(k, c, corner, count, channel, sums)
    return k.kernel(c, ceildiv(c.strips.count, per_item))


def _finish(
    k: KernelWriter,
    c: DepthwiseSpec,
    corner: Sequence[Value],
    count: Value,
    channel: Value,
    sums: Sequence[Variable],
) -> None:
    """Run the epilogue on the first `count` sums of the strip at `corner`."""
    *pixel, column = c.epilogue.result.index
    (axis,), along = symbols_in(column), as_symbol(pixel[-1])
    lanes = k.target.lanes(c.weights.dtype)

    def scope_at(step: Value | int) -> Scope:
        scope = Scope(k, bindings_of(pixel, [*corner[:-1], corner[-1] + step]))
        return scope.along(Axis(axis, c.images.channels), channel, lanes)

    if along is None or not is_short(c.epilogue):
        staged = k.array(c.weights.dtype, len(sums) * lanes)
        for output, total in enumerate(sums):
            (staged + output * lanes).store(total.value)
        with k.loop(count) as step:
            run_epilogue(c.epilogue, scope_at(step), (staged + step * lanes).load(lanes))
        return
    scope = scope_at(0)
    scope.hoist([c.epilogue.statement], [along])
    for output, total in enumerate(sums):
        with k.when(count > output):
            run_epilogue(c.epilogue.shifted(along, output), scope.inside(), total.value)


def emit_depthwise_gradient(target: Target, c: DepthwiseGradientSpec) -> Kernel:
    """The weights' gradient. An item adds up a part of the strips, in its own row of `sums`."""
    strips, images, gradients, sums = c.strips, c.images, c.gradients, c.sums
    k, channels, lanes = KernelWriter(target), images.channels, target.lanes(sums.dtype)
    writer, parts = StripWriter(k, strips, images), sums.shape[0]
    filter_size, whole = writer.rows * writer.taps * channels, channels - channels % lanes
    part_size, is_narrow = c.columns * filter_size, gradients.channels < channels

    def add(totals: Pointer, corner: Sequence[Value], outputs: range) -> None:
        grads = [gradients.pixel(k, [k.index(0), *corner[:-1], corner[-1] + o]) for o in outputs]
        for start, width in [(0, lanes)] + [(whole, channels - whole)] * (whole < channels):
            with k.loop(start, channels - width + 1, width) as channel, k.loop(c.columns) as column:
                writer.fetch(channel, width)
                if is_narrow:
                    factors = {o: grad[column].splat(width) for o, grad in zip(outputs, grads)}
                else:
                    fetch_share(grads[-1] + channels, len(outputs), channel, width)
                    factors = {o: (grad + channel).load(width) for o, grad in zip(outputs, grads)}
                with k.loop(writer.rows) as row:
                    line = totals + column * filter_size + channel + row * (writer.taps * channels)
                    for taps in writer.tap_groups():
                        new = {tap: (line + tap * channels).load(width) for tap in taps}
                        for x, output, tap in writer.products(row, channel, width, outputs, taps):
                            new[tap] = x.multiply_add(factors[output], new[tap])
                        for tap, total in new.items():
                            (line + tap * channels).store(total)

    with k.loop(k.begin, k.end) as part:
        totals = k.pointer(sums) + part * part_size
        with k.loop(part_size) as position:
            totals[position] = 0
        first, end = (n * k.size(strips.count) // k.size(parts) for n in (part, part + 1))
        with k.loop(first, end) as strip:
            corner, count = writer.start(strip)
            with k.when(count.eq(strips.length)):
                add(totals, corner, range(strips.length))
            # A short strip goes output by output: zeros in place of the others would spread a NaN.
            for output in range(0 if strips.is_even else strips.length - 1):
                with k.when((count > output) & (count < strips.length)):
                    add(totals, corner, range(output, output + 1))
    return k.kernel(c, parts)
