"""One kernel that calls several in turn, for each tile, and gives them room for its values."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from samediff.compiler.cpu.kernel import Kernel, KernelWriter, first_argument
from samediff.compiler.cpu.loops.axes import Axis, coordinates
from samediff.compiler.cpu.runtime.frame import ARGUMENTS, STATUS
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.specs import TiledSpec
from samediff.compiler.ir.tiles import TileBuffer
from samediff.compiler.llvm.builder import KernelBuilder
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import INT64
from samediff.core.sizes import ceildiv, product


def emit_tiled(target: Target, spec: TiledSpec, stages: Sequence[Kernel]) -> Kernel:
    k, first = KernelWriter(target), first_argument(target)
    # The stages' frame. They read it as they would the run's, which is never checked.
    frame = KernelBuilder.array(k, INT64, first + max(len(stage.arguments) for stage in stages))
    reports = [STATUS, *range(ARGUMENTS, first)]
    for cell in reports:
        frame[cell] = 0
    buffers = dict.fromkeys(x for stage in stages for x in stage.arguments if isinstance(x, Buffer))
    memory = {
        x: k.scratch(x.dtype, product(x.shape)) if isinstance(x, TileBuffer) else k.pointer(x)
        for x in buffers
    }
    *axes, last = (Axis(symbol, count) for symbol, count in spec.tile.grid.items())
    in_order = spec.in_order
    axes.append(Axis(last.symbol, ceildiv(last.extent, in_order)))
    with k.loop(k.begin, k.end) as item, ExitStack() as loops:
        place = coordinates(item, axes, [k.size(axis.extent) for axis in axes])
        if in_order != 1:
            start = place[last.symbol] * k.size(in_order)
            end = (start + k.size(in_order)).min(k.size(last.extent))
            place[last.symbol] = loops.enter_context(k.loop(start, end))
        for stage in stages:
            for cell, x in enumerate(stage.arguments, first):
                frame[cell] = memory[x].address if isinstance(x, Buffer) else k.size(x.size, place)
            with k.when((items := k.size(stage.items, place)) > 0):
                k.call(stage.function, [frame, 0, items, k.thread])
    for cell in reports:
        with k.when(frame[cell].ne(0)):
            k.report(cell, frame[cell])
    return k.kernel(spec, product(axis.extent for axis in axes))
