"""The epilogue: what is elementwise in a kernel's results, applied before they leave the core."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.cpu.loops.axes import Axis, vectors
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.expressions import Apply, Load, Store, cost_of, extent, walk
from samediff.compiler.ir.specs import Epilogue
from samediff.compiler.llvm.target import CACHE_LINE
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.sizes import symbols_in

# A longer epilogue is not written out for each register: it would spill them, and compile slowly.
_LONGEST_UNROLLED = 12


def is_short(epilogue: Epilogue, times: int = 1) -> bool:
    parts = walk([epilogue.statement])
    costs = (cost_of(x.op) if isinstance(x, Apply) else len(x.sizes) for x in parts)
    return sum(costs) <= times * _LONGEST_UNROLLED


def run_epilogue(epilogue: Epilogue, scope: Scope, value: Value) -> None:
    scope.known[epilogue.result] = value
    scope.run([epilogue.statement])


def finish_row(epilogue: Epilogue, scope: Scope, results: Pointer, panel: Value, nr: int) -> None:
    """Run it on one row of `results`, which are those of a panel of `nr` columns."""
    k, (column,) = scope.k, symbols_in(epilogue.result.index[-1])
    total, left, native = extent(column), panel * nr, k.target.lanes(results.dtype)
    is_even = isinstance(total, int) and total % nr == 0
    width = k.index(nr) if is_even else (k.size(total) - left).min(nr)
    widths = [nr] if is_even and nr // native in (1, 2, 3, 4) else [native, min(4, native)]
    scope.hoist([epilogue.statement], [column])
    for position, lanes in vectors(k, k.index(0), width, total, widths):
        element = scope.along(Axis(column, total), left + position, lanes)
        run_epilogue(epilogue, element, (results + position).load(lanes))


def prefetch(scope: Scope, streams: Sequence[Load], columns: int) -> None:
    """Ask for this many elements of each stream, to arrive while a micro-kernel runs."""
    for x in streams:
        start = scope.k.pointer(x.buffer) + scope.k.size(x.offset, scope.bindings)
        for line in range(0, columns, CACHE_LINE // start.dtype.itemsize):
            (start + line).prefetch(level=1, to_write=isinstance(x, Store))
