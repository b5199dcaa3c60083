"""One kernel that calls several in turn, for each slab, and gives them room for its values."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.cpu.kernel import Kernel, KernelWriter, first_argument
from samediff.compiler.cpu.loops.axes import Axis, coordinates
from samediff.compiler.cpu.runtime.frame import ARGUMENTS, STATUS
from samediff.compiler.cpu.target import Target
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.tiles import Slab, SlabBuffer
from samediff.compiler.llvm.builder import KernelBuilder
from samediff.core.dtypes import INT64
from samediff.core.sizes import Size, Substitution, floordiv, product


def pipeline_kernel(target: Target, slab: Slab, stages: Sequence[Kernel]) -> Kernel:
    k, first = KernelWriter(target), first_argument(target)
    # The stages' frame. They read it as they would the run's, which is never checked.
    frame = KernelBuilder.array(k, INT64, first + max(len(stage.arguments) for stage in stages))
    reports = [STATUS, *range(ARGUMENTS, first)]
    for cell in reports:
        frame[cell] = 0
    buffers = dict.fromkeys(x for stage in stages for x in stage.arguments if isinstance(x, Buffer))
    memory = {
        x: k.scratch(x.dtype, product(x.shape)) if isinstance(x, SlabBuffer) else k.pointer(x)
        for x in buffers
    }
    axes = [Axis(symbol, count) for symbol, count in slab.grid.items()]
    with k.loop(k.begin, k.end) as item:
        place = coordinates(item, axes, [k.size(axis.extent) for axis in axes])
        for stage in stages:
            for cell, x in enumerate(stage.arguments, first):
                frame[cell] = memory[x].address if isinstance(x, Buffer) else k.size(x.size, place)
            with k.when((items := k.size(stage.items, place)) > 0):
                k.call(stage.function, [frame, 0, items, k.thread])
    for cell in reports:
        with k.when(frame[cell].ne(0)):
            k.report(cell, frame[cell])

    def total(each: Size) -> Size:
        """From the first slab's share."""
        whole = Substitution(dict.fromkeys(slab.grid, 0))
        return floordiv(whole(each) * product(slab.axes), whole(slab.extents[-1]))

    work = sum(stage.work for stage in stages)
    multiply_adds = sum(stage.multiply_adds for stage in stages)
    return k.kernel("pipeline", slab.count, total(work), total(multiply_adds))
