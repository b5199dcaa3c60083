"""Kernel specs: what each kernel computes and how, decided down to layouts but without its code.

A family of kernels adds its own subclass of `KernelSpec`, which its back end knows how to emit.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.expressions import (
    Accumulated,
    Expr,
    Load,
    extent,
    reductions_in,
    walk,
    work_of,
)
from samediff.compiler.ir.indexing import Index
from samediff.compiler.ir.tiles import Tile, TileBuffer
from samediff.core.frozen import frozen
from samediff.core.lazy import lazy
from samediff.core.sizes import (
    Atom,
    FunctionAtom,
    Shape,
    Size,
    SizeExpr,
    Substitution,
    Symbol,
    bounds,
    coefficient_of,
    is_less,
    product,
    symbols_in,
)
from samediff.graph.variable import SDVariable

_KNOWN_BY_IDENTITY = (Buffer, Expr, Atom)


@frozen(eq=False)
class KernelSpec:
    """Its fields are all that its code depends on. They hold no node and no variable."""

    @property
    def kind(self) -> str:
        """What `explain` calls it."""
        raise NotImplementedError

    @property
    def work(self) -> Size:
        """About how many simple operations on single elements it takes in all."""
        raise NotImplementedError

    @property
    def multiply_adds(self) -> Size:
        """Those of its matrix products, without any that only fill a register."""
        return 0

    @lazy
    def outline(self) -> tuple[Hashable, list[Buffer]]:
        """A key, equal for specs that differ only in buffers and loop symbols, and the buffers."""
        return _outline(self)

    @lazy
    def buffers(self) -> tuple[Buffer, ...]:
        """The memory that it reads and writes."""
        return tuple(buffer for buffer in self.outline[1] if buffer.base is None)


@frozen(eq=False)
class LoopSpec(KernelSpec):
    """Runs `statements` for every value of `symbols`, which go from the outermost to the innermost.

    Along some, statements may meet at one address. Those loops run `in_order`, on one thread.
    """

    symbols: Sequence[Symbol]
    statements: Sequence[Expr]
    in_order: Sequence[Symbol] = ()

    @property
    def kind(self) -> str:
        return "reduction" if reductions_in(self.statements) else "loop"

    @lazy
    def work(self) -> Size:
        inner = set(self.symbols[-1:])
        per_row = [r for r in reductions_in(self.statements) if inner - r.symbols]
        each = work_of(self.statements, skipping=per_row) + 2 * len(per_row)
        return each * product(map(extent, self.symbols))


@frozen(eq=False)
class Variants(KernelSpec):
    """Two ways to the same result. A run takes `small` if `size` is at most `limit`."""

    size: Size
    limit: int
    small: KernelSpec
    large: KernelSpec

    @property
    def choices(self) -> list[tuple[KernelSpec, Size]]:
        """Each variant, with a size that is 1 if a run takes it, and otherwise 0."""
        is_large = is_less(self.limit, self.size)
        return [(self.small, 1 - is_large), (self.large, is_large)]

    @property
    def kind(self) -> str:
        return self.large.kind

    @property
    def work(self) -> Size:
        return self.large.work

    @property
    def multiply_adds(self) -> Size:
        return self.large.multiply_adds


def by_size(size: Size, limit: int, small: KernelSpec, large: KernelSpec) -> KernelSpec:
    """`Variants`, unless the choice can be made now."""
    low, high = bounds(size)
    return small if high <= limit else large if low > limit else Variants(size, limit, small, large)


@frozen(eq=False)
class InTurn(KernelSpec):
    """Several kernels, each of which is done before the next begins. The first is the chief one."""

    stages: Sequence[KernelSpec]

    @property
    def kind(self) -> str:
        return self.stages[0].kind

    @property
    def work(self) -> Size:
        return sum(stage.work for stage in self.stages)

    @property
    def multiply_adds(self) -> Size:
        return sum(stage.multiply_adds for stage in self.stages)


@frozen(eq=False)
class TiledSpec(KernelSpec):
    """Takes one `tile` at a time through all the `stages`."""

    kind = "tiled"

    tile: Tile
    stages: Sequence[KernelSpec]
    # So many neighbours along the last axis add to the same memory, and so go in order.
    in_order: Size = 1

    @lazy
    def buffers(self) -> tuple[Buffer, ...]:
        every = dict.fromkeys(buffer for stage in self.stages for buffer in stage.buffers)
        return tuple(buffer for buffer in every if not isinstance(buffer, TileBuffer))

    @lazy
    def work(self) -> Size:
        return self.tile.total(sum(stage.work for stage in self.stages))

    @lazy
    def multiply_adds(self) -> Size:
        return self.tile.total(sum(stage.multiply_adds for stage in self.stages))


class Epilogue(NamedTuple):
    """What is elementwise in a kernel's results: `statement` stores a function of `result`."""

    result: Accumulated
    statement: Expr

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


class Operands(Protocol):
    """How a kernel finds its inputs. A copy that it asks for is made by a kernel before it."""

    def element(self, x: SDVariable, index: Index) -> Expr:
        """An element of `x`: a `Load`, if `x` is in memory or a plain view of what is."""

    def terms(self, sizes: Shape) -> Index:
        """An index over as much of a GEMM's summed axes as this kernel adds up."""

    def copied(self, x: SDVariable) -> Buffer:
        """A row-major copy of as much of `x` as this kernel's tile covers."""

    def row_major(self, x: SDVariable) -> Buffer:
        """All of `x` as one row-major block, which is a copy only if it has to be."""


def _outline(root: object) -> tuple[Hashable, list[Buffer]]:
    """All that `root` holds, as a flat key, and its buffers in the order in which that has them.

    What compares by identity is spelled out when first met, and from then on is given by number.
    """
    key: list[object] = []
    numbers: dict[object, int] = {}
    pending: list[Any] = [root]
    while pending:
        x = pending.pop()
        if (kind := type(x)) is int:
            key.append((int, x))
            continue
        if isinstance(x, _KNOWN_BY_IDENTITY):
            if x in numbers:
                key.append(numbers[x])
                continue
            numbers[x] = len(numbers)
        if (parts := _parts(x)) is None:  # as text, 0.0 is not -0.0
            key.append((kind, repr(x) if isinstance(x, (float, np.floating)) else x))
        else:
            key.append((kind, len(parts)))
            pending += parts
    return tuple(key), [x for x in numbers if isinstance(x, Buffer)]


def _parts(x: Any) -> Sequence[Any] | None:
    """None for what stands for itself, as does a size that comes from outside the kernel."""
    if isinstance(x, (tuple, list)):
        return x
    if isinstance(x, SizeExpr):
        return [part for atoms, factor in x.terms.items() for part in (*atoms, factor)]
    if isinstance(x, Symbol):
        return None if x.extent is None else [x.extent, x.signed]
    if isinstance(x, FunctionAtom):
        return [x.function, *x.arguments] if _has_indices(x) else None
    kind: type = type(x)
    names = _field_names(kind)
    return None if names is None else [getattr(x, name) for name in names]


def _has_indices(call: FunctionAtom) -> bool:
    return any(symbol.extent is not None for symbol in call.symbols)


@functools.cache
def _field_names(kind: type) -> list[str] | None:
    return [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
