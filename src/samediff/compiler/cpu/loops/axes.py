"""Loop axes: which can run as one, which is contiguous, and how one is cut into vectors."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.ir.buffers import estimate, estimate_count
from samediff.compiler.ir.expressions import Expr, Indexed, Load, extent, walk
from samediff.compiler.llvm.builder import KernelBuilder
from samediff.compiler.llvm.values import Value
from samediff.core.sizes import (
    Call,
    Size,
    Substitution,
    Symbol,
    ceildiv,
    coefficient_of,
    maximum,
    minimum,
    symbols_in,
    terms_of,
)

# An index that is divided by up to this has each remainder computed apart, and is not split.
LONGEST_PERIOD = 4


class Axis(NamedTuple):
    """One loop. The `absorbed` symbols of outer axes stay 0, and `symbol` runs on through them."""

    symbol: Symbol
    extent: Size
    absorbed: tuple[Symbol, ...] = ()

    def at(self, position: Value) -> dict[Symbol, Value]:
        return dict.fromkeys(self.absorbed, position.k.index(0)) | {self.symbol: position}


class Region(enum.Enum):
    """What is known of where a vector lies in the tensors that it reads."""

    ANYWHERE = enum.auto()
    STRAYING = enum.auto()  # lanes may leave their rows, but not their buffers
    SELDOM = enum.auto()  # at an edge, where short code matters more than quick code


def index_expressions(exprs: Iterable[Expr]) -> set[Size]:
    return {size for expr in walk(exprs) for size in expr.sizes}


def merged(symbols: Sequence[Symbol], sizes: Iterable[Size]) -> list[Axis]:
    """The loops over `symbols`, joining neighbours that all `sizes` step through evenly."""
    sizes = list(sizes)
    axes: list[Axis] = []
    for symbol in symbols:
        if axes and all(_continues(size, axes[-1].symbol, symbol) for size in sizes):
            outer = axes.pop()
            absorbed = (*outer.absorbed, outer.symbol)
            axes.append(Axis(symbol, outer.extent * extent(symbol), absorbed))
        else:
            axes.append(Axis(symbol, extent(symbol)))
    return axes


def _continues(size: Size, outer: Symbol, inner: Symbol) -> bool:
    long, short = coefficient_of(size, outer), coefficient_of(size, inner)
    return long is not None and short is not None and long == short * extent(inner)


def coordinates(
    position: Value, axes: Sequence[Axis], extents: Sequence[Value]
) -> dict[Symbol, Value]:
    """The indices of `axes` at a row-major position among them."""
    bindings: dict[Symbol, Value] = {}
    for axis, size in zip(axes[:0:-1], extents[:0:-1]):
        bindings |= axis.at(position % size)
        position //= size
    return bindings | (axes[0].at(position) if axes else {})


def divisions_in(exprs: Iterable[Expr]) -> Iterator[tuple[Size, ...]]:
    """The dividend and the divisor of each quotient that an index expression is made of."""
    sizes = dict.fromkeys(size for expr in walk(exprs) for size in expr.sizes)
    for atom in (atom for size in sizes for term in terms_of(size) for atom in term):
        if isinstance(atom, Call) and atom.function == "floordiv":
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


def vectors(
    k: KernelBuilder, start: Value, stop: Value, total: Size, widths: Sequence[int]
) -> Iterator[tuple[Value, int]]:
    """Loops over a range in vectors of these widths, the widest first, and then in scalars.

    Each yields its position and width. `start` is a multiple of the first width and `stop` is
    one too or else is `total`, so loops that a fixed `total` never reaches are left out.
    """
    for width in dict.fromkeys([*widths, 1]):
        if isinstance(total, int) and total < width:
            continue
        if start.number is not None and stop.number is not None:
            end = k.index(stop.number - (stop.number - start.number) % width)
        else:
            end = stop if isinstance(total, int) and total % width == 0 else stop & -width
        with k.loop(start, end, width) as position:
            yield position, width
        start, total = end, total % width if isinstance(total, int) else total


def overlapping_vectors(
    k: KernelWriter, start: Value, stop: Value, total: Size, widths: Sequence[int]
) -> Iterator[tuple[Value, int]]:
    """As `vectors`, for work that may be done twice: the last vector steps back to end at `stop`.

    The range must hold one of the narrowest, unless `total` is not fixed and is less than that.
    """
    *wider, last = widths
    if not isinstance(total, int):
        is_short = k.size(total) < last
        with k.when(is_short), k.loop(start, stop) as position:
            yield position, 1
        stop = is_short.select(start, stop)
    for width in wider:
        end = stop if isinstance(total, int) and total % width == 0 else stop & -width
        with k.loop(start, end, width) as position:
            yield position, width
        if end is stop:
            return
        start = end
    with k.loop(start, stop, last) as position:
        is_even = isinstance(total, int) and total % last == 0
        yield position if is_even else position.min(stop - last), last


@dataclass(frozen=True)
class Pieces:
    """An axis cut into items of `length`. The last takes in a rest that is shorter than `least`."""

    size: Size
    length: Size
    least: int = 1

    @property
    def count(self) -> Size:
        if self.length == self.size:
            return minimum(self.size, 1)
        return maximum(ceildiv(self.size - (self.least - 1), self.length), minimum(self.size, 1))

    def range_of(self, k: KernelWriter, piece: Value) -> tuple[Value, Value]:
        if self.length == self.size or self.count == 1:
            return k.index(0), k.size(self.size)
        start, is_last = piece * k.size(self.length), piece.eq(k.size(self.count - 1))
        return start, is_last.select(k.size(self.size), start + k.size(self.length))
