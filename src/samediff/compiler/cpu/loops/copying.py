"""A plain copy whose sizes are arguments, so that one function packs all small weights."""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from typing import cast

from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import merged
from samediff.compiler.cpu.loops.splitting import without_divisions
from samediff.compiler.ir.expressions import Load, Store
from samediff.compiler.ir.specs import KernelSpec, LoopSpec
from samediff.compiler.llvm.target import Target
from samediff.core.sizes import Substitution, coefficient_of


def emit_plain_copy(target: Target, spec: KernelSpec) -> Kernel | None:
    """None unless `spec` only moves elements, by fixed strides."""
    if not isinstance(spec, LoopSpec) or spec.in_order:
        return None
    symbols, statements = without_divisions(spec.symbols, spec.statements)
    match statements:
        case [Store(values=[Load() as load]) as store] if load.dtype == store.dtype:
            offsets = store.offset, load.offset
        case _:
            return None
    axes = merged(symbols, offsets)
    starts = list(map(Substitution(dict.fromkeys(symbols, 0)), offsets))
    steps = [[axis.extent, *(coefficient_of(x, axis.symbol) for x in offsets)] for axis in axes]
    if not all(isinstance(n, int) for n in itertools.chain(starts, *steps)):
        return None

    k = KernelWriter(target)
    written, read = (
        k.pointer(x.buffer) + k.given(cast(int, n)) for x, n in zip((store, load), starts)
    )
    with k.loop(k.begin, k.end), ExitStack() as loops:
        for count, written_step, read_step in cast(list[list[int]], steps):
            position = loops.enter_context(k.loop(k.given(count)))
            written += position * k.given(written_step)
            read += position * k.given(read_step)
        written.store(read.load())
    return k.kernel(spec, items=1)
