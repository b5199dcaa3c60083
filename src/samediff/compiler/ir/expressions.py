"""What a kernel computes for one element: a graph of loads and arithmetic over loop indices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from samediff.compiler.ir.buffers import Buffer
from samediff.core.dtypes import DataType
from samediff.core.frozen import frozen
from samediff.core.lazy import lazy
from samediff.core.sizes import Size, Symbol, product, symbols_in
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.reductions import Reduce

# The functions of the C library that have a vector form, for float32.
VECTOR_FUNCTIONS = ("exp", "expm1", "log", "log1p", "pow", "tanh", "erf", "sin", "cos")


@frozen(eq=False)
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

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that its value depends on."""
        inner = symbols_in(*self.sizes).union(*(operand.symbols for operand in self.operands))
        return inner.difference(self.binds)


@frozen(eq=False)
class Constant(Expr):
    number: float


@frozen(eq=False)
class SizeValue(Expr):
    size: Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.size,)


@frozen(eq=False)
class Load(Expr):
    buffer: Buffer
    offset: Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.offset,)


@frozen(eq=False)
class Store(Load):
    """Writes `values` to consecutive elements."""

    values: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.values


@frozen(eq=False)
class Accumulated(Expr):
    """The result of the kernel's own GEMM or convolution at these indices."""

    index: tuple[Size, ...]

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(*self.index)


@frozen(eq=False)
class Apply(Expr):
    op: Elementwise
    arguments: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments


@frozen(eq=False)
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


@frozen(eq=False)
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


@frozen(eq=False)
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


def reductions_in(exprs: Sequence[Expr]) -> list[Reduction]:
    return [expr for expr in walk(exprs) if isinstance(expr, Reduction)]


def cost_of(op: Elementwise) -> int:
    """Roughly how many simple instructions it takes, for one element."""
    return 1 if op.c_function is None else 16 if op.c_function in VECTOR_FUNCTIONS else 200


def work_of(exprs: Sequence[Expr], skipping: Sequence[Expr] = ()) -> Size:
    """The work of one element, counting a reduction's body once for each of its terms."""
    total: Size = 0
    pending, seen = list(exprs), set(skipping)
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Reduction):
            total += product(map(extent, expr.axes)) * (work_of([expr.body], skipping) + 1)
        else:
            total += cost_of(expr.op) if isinstance(expr, Apply) else 1
            pending += expr.operands
    return total
