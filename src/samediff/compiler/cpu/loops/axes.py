"""Loop axes: which can run as one, and how one is cut into vectors."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.ir.expressions import extent
from samediff.compiler.llvm.builder import KernelBuilder
from samediff.compiler.llvm.values import Value
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, Symbol, ceildiv, coefficient_of, maximum, minimum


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


@frozen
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
