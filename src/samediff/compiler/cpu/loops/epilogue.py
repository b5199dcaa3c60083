"""The epilogue: what is elementwise in a kernel's results, applied before they leave the core."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from samediff.compiler.cpu.gemm.inner_loop import CACHE_LINE, Tile
from samediff.compiler.cpu.loops.axes import Axis, vectors
from samediff.compiler.cpu.loops.operations import cost_of
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.expressions import Accumulated, Apply, Expr, Load, extent, walk
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.sizes import SizeExpr, Substitution, Symbol, coefficient_of, symbols_in

# A longer epilogue is not written out for each register: it would spill them, and compile slowly.
_LONGEST_UNROLLED = 12


class Epilogue(NamedTuple):
    """`statement` stores something that it computes from `result`."""

    result: Accumulated
    statement: Expr

    @property
    def is_short(self) -> bool:
        costs = (
            cost_of(x.op) if isinstance(x, Apply) else len(x.sizes) for x in walk([self.statement])
        )
        return sum(costs) <= _LONGEST_UNROLLED

    def run(self, scope: Scope, value: Value) -> None:
        scope.known[self.result] = value
        scope.run([self.statement])

    def shifted(self, symbol: Symbol, steps: int) -> Epilogue:
        """The same further along an index. A fixed distance can be part of each instruction."""
        substitute, copies = Substitution({symbol: symbol.size + steps}), dict[Expr, Expr]()

        def moved(x: Any) -> Any:
            if isinstance(x, tuple):
                return tuple(map(moved, x))
            if not (isinstance(x, Expr) and symbol in x.symbols):
                return substitute(x) if isinstance(x, SizeExpr) else x
            if x not in copies:
                copies[x] = type(x)(*(moved(getattr(x, f.name)) for f in dataclasses.fields(x)))
            return copies[x]

        return Epilogue(*moved(self)) if steps else self

    def streams(self, rows: Iterable[Symbol], column: Symbol) -> list[Load]:
        """The memory that it reads or writes as it does the results: a run for each row."""
        own = self.result.symbols
        return [
            x
            for x in walk([self.statement])
            if isinstance(x, Load)
            and coefficient_of(x.offset, column) == 1
            and not symbols_in(x.offset).isdisjoint(rows)
            and all(s in own or s.extent is None for s in symbols_in(x.offset))
        ]

    def finish_row(self, scope: Scope, tile: Tile, sums: Pointer, panel: Value) -> None:
        """For one row of one panel of results, which lie in `sums`."""
        k, (column,) = scope.k, symbols_in(self.result.index[-1])
        total, left = extent(column), panel * tile.columns
        is_even = isinstance(total, int) and total % tile.columns == 0
        width = k.index(tile.columns) if is_even else (k.size(total) - left).min(tile.columns)
        widths = [tile.lanes, min(4, tile.lanes)]
        if is_even and tile.vectors in (1, 2, 4):
            widths = [tile.columns]
        scope.hoist([self.statement], [column])
        for position, lanes in vectors(k, k.index(0), width, total, widths):
            element = scope.along(Axis(column, total), left + position, lanes)
            self.run(element, (sums + position).load(lanes))


def prefetch(scope: Scope, streams: Sequence[Load], columns: int) -> None:
    """Ask for this many elements of each stream, to arrive while a tile is multiplied."""
    for x in streams:
        start = scope.k.pointer(x.buffer) + scope.k.size(x.offset, scope.bindings)
        for line in range(0, columns, CACHE_LINE // start.dtype.itemsize):
            (start + line).prefetch(level=1)
