"""How expressions step through memory, which decides layouts and the order of loops."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from samediff.compiler.ir.buffers import estimate, estimate_count
from samediff.compiler.ir.expressions import Expr, Indexed, Load, extent, walk
from samediff.core.sizes import (
    FunctionAtom,
    Size,
    Substitution,
    Symbol,
    coefficient_of,
    symbols_in,
    terms_of,
)

# An index that is divided by up to this has each remainder computed apart, and is not split.
LONGEST_PERIOD = 4


def index_expressions(exprs: Iterable[Expr]) -> set[Size]:
    return {size for expr in walk(exprs) for size in expr.sizes}


def divisions_in(exprs: Iterable[Expr]) -> Iterator[tuple[Size, ...]]:
    """The dividend and the divisor of each quotient that an index expression is made of."""
    sizes = dict.fromkeys(size for expr in walk(exprs) for size in expr.sizes)
    for atom in (atom for size in sizes for term in terms_of(size) for atom in term):
        if isinstance(atom, FunctionAtom) and atom.function == "floordiv":
            yield atom.arguments


def period_along(exprs: Iterable[Expr], symbol: Symbol) -> int:
    """The small number that index expressions divide `symbol` by, or 1 if there is none."""
    divisors = [b for a, b in divisions_in(exprs) if symbol in symbols_in(a, b)]
    period = math.lcm(*(d if isinstance(d, int) else 0 for d in divisors))
    is_short = 1 <= period <= LONGEST_PERIOD
    return period if is_short and estimate(extent(symbol)) >= 4 * period else 1


def estimate_stride(offset: Size, symbol: Symbol) -> float:
    """About how far `offset` moves for a step along `symbol`."""
    if (slope := coefficient_of(offset, symbol)) is not None:
        return abs(estimate(slope)) if isinstance(slope, int) else max(abs(estimate(slope)), 1.5)
    origin = {index: 0 for index in symbols_in(offset) if index.extent is not None}
    last = max(estimate(extent(symbol)) - 1, 1)
    start, after_one, after_all = (
        estimate(Substitution(origin | {symbol: steps})(offset)) for steps in (0, 1, last)
    )
    return abs(after_one - start) or abs(after_all - start) / last


def main_load(exprs: Iterable[Expr], symbols: Sequence[Symbol]) -> Load | None:
    """The load that sweeps the most memory along `symbols`, and so should set their order.

    Its offset is that which it would have if indices from data went up one by one.
    """
    found = list(walk(exprs))
    lookups = [x for x in found if isinstance(x, Indexed)]

    def in_order(load: Load) -> Load:
        unused = [symbol for symbol in symbols if symbol not in load.symbols]
        steps = {x.symbol: sum(s.size for s in unused if s in x.index.symbols) for x in lookups}
        return replace(load, offset=Substitution(steps)(load.offset)) if lookups else load

    def reach(load: Load) -> tuple[int, bool]:
        swept = [extent(symbol) for symbol in symbols if symbol in load.symbols]
        # Between equals, another layout than row-major was chosen for a reason.
        return estimate_count(swept), not load.buffer.is_row_major

    return max((in_order(x) for x in found if type(x) is Load), key=reach, default=None)


def in_memory_order(symbols: Sequence[Symbol], offset: Size) -> list[Symbol]:
    """`symbols` from the longest stride to the shortest. One that has none keeps its place."""
    strides = {symbol: estimate_stride(offset, symbol) for symbol in symbols}
    moving = iter(sorted((s for s in symbols if strides[s]), key=lambda s: -strides[s]))
    return [next(moving) if strides[symbol] else symbol for symbol in symbols]
