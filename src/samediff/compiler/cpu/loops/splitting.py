"""Splits a loop in two where its index is divided, as it is by a reshape that merges axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

from samediff.compiler.ir.expressions import Expr, Reduction, extent, walk
from samediff.compiler.ir.strides import LONGEST_PERIOD, divisions_in
from samediff.core.sizes import Size, SizeExpr, Substitution, Symbol, coefficient_of

_MOST_SPLITS = 4


def without_divisions(
    symbols: Sequence[Symbol], statements: Sequence[Expr]
) -> tuple[Sequence[Symbol], Sequence[Expr]]:
    """The same work in more loops, whose offsets step evenly and so can be vectors."""
    reductions = [x for x in walk(statements) if isinstance(x, Reduction)]
    # A reduction that serves a whole row would be done again for each part of the row.
    kept = [s for s in symbols[-1:] if any(s not in x.symbols for x in reductions)]
    for _ in range(_MOST_SPLITS):
        taps = (tap for x in walk(statements) if isinstance(x, Reduction) for tap in x.axes)
        if (found := _divided(statements, {*symbols, *taps}.difference(kept))) is None:
            break
        split = _Split(*found)
        symbols, statements = split(tuple(symbols)), split.of_statements(statements)
    return symbols, statements


def _divided(statements: Sequence[Expr], among: Container[Symbol]) -> tuple[Symbol, int] | None:
    """An index, and the number of steps along it that add one to some quotient."""
    for dividend, divisor in divisions_in(statements):
        if isinstance(dividend, SizeExpr) and isinstance(divisor, int):
            for symbol in sorted(dividend.symbols, key=lambda symbol: symbol.serial):
                slope = coefficient_of(dividend, symbol) if symbol in among else None
                if isinstance(slope, int) and slope > 0 and divisor % slope == 0:
                    steps, size = divisor // slope, extent(symbol)
                    if divisor > LONGEST_PERIOD and 1 < steps != size and size % steps == 0:
                        return symbol, steps
    return None


class _Split:
    """Copies expressions, with two indices in the place of one."""

    def __init__(self, symbol: Symbol, steps: int) -> None:
        self._symbol = symbol
        self._parts = Symbol("i", extent=extent(symbol) // steps), Symbol("i", extent=steps)
        index: Size = self._parts[0].size * steps + self._parts[1].size
        self._substitute = Substitution({symbol: index})
        self._copies: dict[Expr, Expr] = {}

    def __call__(self, x: Any) -> Any:
        """The counterpart of anything that an expression holds."""
        if isinstance(x, tuple):
            return tuple(y for z in x for y in (self._parts if z is self._symbol else [self(z)]))
        if isinstance(x, Expr):
            return self._copies[x]
        return self._substitute(x) if isinstance(x, SizeExpr) else x

    def of_statements(self, statements: Sequence[Expr]) -> list[Expr]:
        pending = list(statements)
        while pending:  # operands first, without a recursion as deep as the expression
            if missing := [x for x in pending[-1].operands if x not in self._copies]:
                pending += missing
            elif (expr := pending.pop()) not in self._copies:
                parts = (getattr(expr, field.name) for field in dataclasses.fields(expr))
                self._copies[expr] = type(expr)(*map(self, parts))
        return [self._copies[statement] for statement in statements]
