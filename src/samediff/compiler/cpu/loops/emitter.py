"""The loop emitter: elementwise ops, views, reductions and windows, fused in one loop nest."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.loops.axes import (
    Axis,
    Pieces,
    coordinates,
    merged,
    overlapping_vectors,
    vectors,
)
from samediff.compiler.cpu.loops.reductions import ReducingScope
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.cpu.loops.splitting import without_divisions
from samediff.compiler.cpu.loops.transposing import Staging, Tiling
from samediff.compiler.ir.buffers import estimate
from samediff.compiler.ir.expressions import (
    Apply,
    Expr,
    Guarded,
    Indexed,
    Load,
    Reduction,
    Store,
    reductions_in,
    walk,
    work_of,
)
from samediff.compiler.ir.specs import LoopSpec
from samediff.compiler.ir.strides import estimate_stride, index_expressions, main_load
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import BOOL, FLOAT32
from samediff.core.sizes import Size, Symbol, coefficient_of, minimum, product, symbols_in

# An item is about this much work: enough to hide finding its indices, and little enough to share.
_WORK_PER_ITEM = 8192
# A formula of this much work is a chain too long for the CPU to overlap with the next vector's.
_LONG_FORMULA = 16
# A run of up to this many elements ends before the CPU sees that it could fetch ahead.
_LONGEST_SHORT_RUN = 64
# How many rows it can fetch ahead in at once.
_STREAMS = 16


def emit_loops(target: Target, spec: LoopSpec) -> Kernel:
    k, symbols, statements, in_order = (
        KernelWriter(target),
        spec.symbols,
        spec.statements,
        spec.in_order,
    )
    if not in_order:
        symbols, statements = without_divisions(symbols, statements)
    axes = merged(symbols, index_expressions(statements)) or [Axis(Symbol(extent=1), 1)]
    inner = axes[-1]
    reductions = reductions_in(statements)
    per_row = [r for r in reductions if inner.symbol not in r.symbols and inner.extent != 1]
    per_element = [r for r in reductions if r not in per_row]
    work = work_of(statements, skipping=per_row) + 2 * len(per_row)
    may_repeat = not in_order and _may_repeat(statements)
    if may_repeat and not per_row and (tiling := Tiling.of(target, axes, statements)):
        return k.kernel(spec, tiling.write(k))
    if not in_order and (staging := Staging.of(target, symbols, statements)):
        return k.kernel(spec, staging.write(k))
    ordered = [axis for axis in axes if {axis.symbol, *axis.absorbed}.intersection(in_order)]
    # A store cannot be masked, so its lanes must share one checked index.
    scatters = any(isinstance(x, Indexed) and inner.symbol in x.index.symbols for x in statements)
    widths = (
        [1] if inner in ordered or scatters else _widths(target, inner, statements, per_element)
    )
    overlaps = may_repeat and widths != [1]
    if overlaps:
        widths = _fewest(widths, inner.extent, target.lanes(FLOAT32))
    split, length = _split(axes, max(estimate(work), 1), widths[0], whole_rows=bool(per_row))
    across = None
    if ordered and axes.index(ordered[0]) <= split:
        split, length = axes.index(ordered[0]), ordered[0].extent
    elif not (in_order or per_row) and (across := _next_in_memory(axes, statements)):
        split, length = len(axes) - 2, _STREAMS
    pieces = Pieces(axes[split].extent, length, widths[-1] if axes[split] is inner else 1)
    piece = Axis(Symbol("piece", extent=pieces.count), pieces.count)
    outer = sorted([*axes[:split], piece], key=lambda axis: axis is across)
    cut = overlapping_vectors if overlaps else vectors

    with k.loop(k.begin, k.end) as item, ExitStack() as loops:
        scope: Scope = ReducingScope(
            k, coordinates(item, outer, [k.size(axis.extent) for axis in outer])
        )
        start, stop = pieces.range_of(k, scope.bindings[piece.symbol])
        for axis, following in zip(axes[split:], axes[split + 1 :]):
            scope = scope.inside(axis.at(loops.enter_context(k.loop(start, stop))))
            start, stop = k.index(0), k.size(following.extent)
        scope.hoist(statements, [inner.symbol, *inner.absorbed])
        for position, lanes in cut(k, start, stop, inner.extent, widths):
            scope.along(inner, position, lanes).run(statements)
    items = product(axis.extent for axis in outer)
    items *= product(minimum(axis.extent, 1) for axis in axes[split + 1 :])
    return k.kernel(spec, items)


def _may_repeat(statements: Sequence[Expr]) -> bool:
    """Whether running them twice does no harm, because they read nothing that they write."""
    exprs = list(walk(statements))
    written = {x.buffer.owner for x in exprs if isinstance(x, Store)}
    return written.isdisjoint(x.buffer.owner for x in exprs if type(x) is Load)


def _next_in_memory(axes: Sequence[Axis], statements: Sequence[Expr]) -> Axis | None:
    """Where short runs are read from far apart, as in packing, the outer axis that continues them.

    Items that follow it read a few rows in order, which the CPU can fetch ahead.
    """
    load = main_load(statements, [axis.symbol for axis in axes])
    run = axes[-1].extent
    if load is None or len(axes) < 3 or not isinstance(run, int) or run > _LONGEST_SHORT_RUN:
        return None
    *strides, apart, step = (coefficient_of(load.offset, axis.symbol) for axis in axes)
    if step != 1 or apart is None or estimate(apart) <= _LONGEST_SHORT_RUN:
        return None
    return next((axis for axis, stride in zip(axes, strides) if stride == run), None)


def _widths(
    target: Target, inner: Axis, statements: Sequence[Expr], reductions: Sequence[Reduction]
) -> list[int]:
    """The vector widths for the innermost loop; just 1 if the reductions should have the lanes."""
    native = target.lanes(FLOAT32)
    for reduction in reductions:
        load = main_load([reduction.body], [inner.symbol, *reduction.axes])
        if load and estimate_stride(load.offset, inner.symbol) != 1:
            runs = merged(reduction.axes, [load.offset])
            if any(
                estimate_stride(load.offset, a.symbol) == 1 and estimate(a.extent) >= native
                for a in runs
            ):
                return [1]
    narrow = [4] if isinstance(inner.extent, int) and native > 4 else []
    return list(
        dict.fromkeys([_registers(inner, statements, bool(reductions)) * native, native, *narrow])
    )


def _registers(inner: Axis, statements: Sequence[Expr], has_windows: bool) -> int:
    """Several at once hide the latency of a running total or of a long formula."""
    exprs = list(walk(statements))
    if any(isinstance(x, Apply) and x.dtype == x.arguments[0].dtype == BOOL for x in exprs):
        return 1  # LLVM combines wider masks as bytes, packing and unpacking each
    margins = (margin for x in exprs if isinstance(x, Guarded) for margin in x.margins)
    if has_windows and inner.symbol not in symbols_in(*margins):
        return 4  # but the wider a vector is, the more often it meets an edge
    return 2 if estimate(work_of(statements, reductions_in(statements))) >= _LONG_FORMULA else 1


def _fewest(widths: Sequence[int], size: Size, native: int) -> list[int]:
    """The widths that are worth their code if vectors may overlap."""
    if not isinstance(size, int):
        return list(widths)
    widest, *others = [width for width in widths if width <= size] or [max(size, 1)]
    # An overlap of an eighth costs less than another copy of the loop's body.
    is_enough = widest <= native or -size % widest * 8 <= size
    return [widest] if is_enough else [widest, others[0]]


def _split(axes: Sequence[Axis], work: int, lanes: int, whole_rows: bool) -> tuple[int, Size]:
    """The axis that is cut into items, and the length of each. Those within it stay whole."""
    split = len(axes) - 1
    if whole_rows:
        if split == 0:
            return 0, axes[0].extent
        work, split = work * max(estimate(axes[split].extent), 1), split - 1
    while (
        split > 0 and isinstance(size := axes[split].extent, int) and work * size <= _WORK_PER_ITEM
    ):
        work, split = work * max(size, 1), split - 1
    multiple = lanes if split == len(axes) - 1 else 1
    return split, max(_WORK_PER_ITEM // work // multiple, 1) * multiple
