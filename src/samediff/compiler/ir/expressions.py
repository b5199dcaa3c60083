"""What a kernel computes for one element: a graph of loads and arithmetic over loop indices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from samediff.compiler.ir.buffers import Buffer
from samediff.core.dtypes import DataType
from samediff.core.sizes import Size, Symbol, symbols_in
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.reductions import Reduce


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: DataType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @property
    def sizes(self) -> tuple[Size, ...]:
        """The index expressions that it evaluates itself."""
        return ()

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return ()

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that its value depends on."""
        inner = symbols_in(*self.sizes).union(*(operand.symbols for operand in self.operands))
        return inner.difference(self.binds)


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    number: float


@dataclass(frozen=True, eq=False)
class SizeValue(Expr):
    size: Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.size,)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    buffer: Buffer
    offset: Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.offset,)


@dataclass(frozen=True, eq=False)
class Store(Load):
    """Writes `values` to consecutive elements."""

    values: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.values


@dataclass(frozen=True, eq=False)
class Accumulated(Expr):
    """The result of the kernel's own contraction at these indices, which its generator supplies."""

    index: tuple[Size, ...]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(*self.index)


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    op: Elementwise
    arguments: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Guarded(Expr):
    """`value` where no margin is negative. Elsewhere it is `otherwise`, and `value` is not read."""

    margins: tuple[Size, ...]
    value: Expr
    otherwise: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.value, self.otherwise

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.margins


@dataclass(frozen=True, eq=False)
class Reduction(Expr):
    op: Reduce
    axes: tuple[Symbol, ...]
    body: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.axes


@dataclass(frozen=True, eq=False)
class Indexed(Expr):
    """`body`, with `symbol` set to an index from data. One outside `size` fails the run."""

    symbol: Symbol
    index: Expr
    size: Expr
    body: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.index, self.size, self.body

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each expression within `roots`, once."""
    seen: set[Expr] = set()
    pending = list(roots)[::-1]
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            pending += expr.operands[::-1]
            yield expr


def extent(axis: Symbol) -> Size:
    assert axis.extent is not None
    return axis.extent
