"""The loop generator: elementwise ops, views, reductions and windows, fused in one loop nest."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from samediff.compiler.buffers import estimate
from samediff.compiler.expressions import Apply, Expr, Indexed, Reduction, extent, walk
from samediff.compiler.kernels.axes import (
    Axis,
    coordinates,
    estimate_stride,
    index_expressions,
    main_load,
    merged,
    vectors,
)
from samediff.compiler.kernels.emission import Scope
from samediff.compiler.kernels.kernel import Kernel, KernelWriter
from samediff.compiler.kernels.operations import cost_of
from samediff.compiler.machine.target import Target
from samediff.compiler.machine.values import Value
from samediff.core.dtypes import FLOAT32
from samediff.core.sizes import Size, Symbol, ceildiv, minimum, product

# An item is about this much work: enough to hide finding its indices, and little enough to share.
_WORK_PER_ITEM = 8192


def loop_kernel(
    target: Target, symbols: Sequence[Symbol], statements: Sequence[Expr], in_order: bool = False
) -> Kernel:
    """Runs `statements` for every value of `symbols`, which go from the outermost to the innermost.

    Statements that may meet at one address must run `in_order`, on one thread.
    """
    k = KernelWriter(target)
    axes = merged(symbols, index_expressions(statements)) or [Axis(Symbol(extent=1), 1)]
    inner = axes[-1]
    reductions = [expr for expr in walk(statements) if isinstance(expr, Reduction)]
    per_row = [r for r in reductions if inner.symbol not in r.symbols and inner.extent != 1]
    per_element = [r for r in reductions if r not in per_row]
    widths = _widths(target, inner, statements, per_element, in_order)
    work = _work(statements, skipping=per_row) + 2 * len(per_row)
    split, chunk = _split(axes, max(estimate(work), 1), widths[0], whole_rows=bool(per_row))
    if in_order:
        split, chunk = 0, axes[0].extent
    outer, chunks = axes[:split], _chunk_count(axes[split].extent, chunk)

    def nest(scope: Scope, start: Value, stop: Value) -> None:
        with ExitStack() as loops:
            for axis, following in zip(axes[split:], axes[split + 1 :]):
                scope = scope.inside(axis.at(loops.enter_context(k.loop(start, stop))))
                start, stop = k.index(0), k.size(following.extent)
            scope.hoist(statements, [inner.symbol, *inner.absorbed])
            for position, lanes in vectors(k, start, stop, inner.extent, widths):
                scope.along(inner, position, lanes).run(statements)

    with k.loop(k.begin, k.end) as item:
        size, count = k.size(axes[split].extent), k.size(chunks)
        scope = Scope(k, coordinates(item // count, outer, [k.size(axis.extent) for axis in outer]))
        if chunk == axes[split].extent or chunks == 1:
            nest(scope, k.index(0), size)
        else:
            start = item % count * k.size(chunk)
            nest(scope, start, (start + k.size(chunk)).min(size))
    items = product(axis.extent for axis in outer) * chunks
    items *= product(minimum(axis.extent, 1) for axis in axes[split + 1 :])
    return k.kernel(
        "reduction" if reductions else "loop", items, work * product(a.extent for a in axes)
    )


def _chunk_count(size: Size, chunk: Size) -> Size:
    return minimum(size, 1) if chunk == size else ceildiv(size, chunk)


def _work(exprs: Sequence[Expr], skipping: Sequence[Expr] = ()) -> Size:
    """The work of one element, counting a reduction's body once for each of its terms."""
    total: Size = 0
    pending, seen = list(exprs), set(skipping)
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Reduction):
            total += product(map(extent, expr.axes)) * (_work([expr.body], skipping) + 1)
        else:
            total += cost_of(expr.op) if isinstance(expr, Apply) else 1
            pending += expr.operands
    return total


def _widths(
    target: Target,
    inner: Axis,
    statements: Sequence[Expr],
    reductions: Sequence[Reduction],
    in_order: bool,
) -> list[int]:
    """The vector widths for the innermost loop; just 1 if the reductions should have the lanes."""
    native = target.lanes(FLOAT32)
    if in_order and any(
        inner.symbol in x.index.symbols for x in walk(statements) if isinstance(x, Indexed)
    ):
        return [1]
    for reduction in reductions:
        load = main_load([reduction.body], [inner.symbol, *reduction.axes])
        if load and estimate_stride(load.offset, inner.symbol) != 1:
            runs = merged(reduction.axes, [load.offset])
            if any(
                estimate_stride(load.offset, a.symbol) == 1 and estimate(a.extent) >= native
                for a in runs
            ):
                return [1]
    # Several registers at once hide the latency of a running total, and share the index work.
    wide = [4 * native] if reductions else []
    return [*wide, native, *([4] if isinstance(inner.extent, int) and native > 4 else [])]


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
