"""Writes the instructions of an expression, for a scalar or for a vector along one axis."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import field, replace
from typing import cast

from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.cpu.loops import operations
from samediff.compiler.cpu.loops.axes import Axis, Region
from samediff.compiler.ir.expressions import (
    Apply,
    Constant,
    Expr,
    Guarded,
    Indexed,
    Load,
    SizeValue,
    Store,
    extent,
    walk,
)
from samediff.compiler.llvm.storage import from_memory, register_type, to_memory
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import INT32, INT64, UINT64
from samediff.core.frozen import frozen
from samediff.core.sizes import (
    Size,
    Substitution,
    Symbol,
    bounds,
    coefficient_of,
    is_nonnegative,
    minimum,
    product,
    symbols_in,
    terms_of,
)

# Up to this stride, a vector is picked out of whole vectors; beyond it, loaded lane by lane.
WIDEST_SHUFFLED_STRIDE = 4
# A margin beyond this holds, or fails, in every lane.
_FAR = 2**30


@frozen
class Scope:
    """A place in a kernel: the loop indices, and the values that are at hand there."""

    k: KernelWriter
    bindings: Mapping[Symbol, Value] = field(default_factory=dict)
    known: ChainMap[Expr, Value] = field(default_factory=ChainMap)
    # The index that goes up by one from lane to lane. Its binding is that of the first lane.
    lane: Symbol | None = None
    lanes: int = 1
    # The lanes that count, of which there is at least one. The others must not touch memory.
    mask: Value | None = None
    # Margins that have been found not to be negative anywhere in this scope.
    cleared: frozenset[Size] = frozenset()
    # The indices of a window that is being written out tap by tap.
    taps: Mapping[Symbol, int] = field(default_factory=dict)
    region: Region = Region.ANYWHERE

    def inside(self, bindings: Mapping[Symbol, Value] | None = None) -> Scope:
        """The scope of a nested block."""
        both = {**self.bindings, **(bindings or {})}
        return replace(self, bindings=both, known=self.known.new_child())

    def along(self, axis: Axis, position: Value, lanes: int) -> Scope:
        lane = axis.symbol if lanes > 1 else None
        return replace(self.inside(axis.at(position)), lane=lane, lanes=lanes, mask=None)

    def at_tap(self, axes: Sequence[Axis], tap: Sequence[int]) -> Scope:
        taps = dict(self.taps)
        for axis, position in zip(axes, tap):
            taps |= dict.fromkeys(axis.absorbed, 0) | {axis.symbol: position}
        return replace(self.inside({s: self.k.index(i) for s, i in taps.items()}), taps=taps)

    def run(self, statements: Sequence[Expr]) -> None:
        """Nothing is stored until all is read, so a statement may overwrite what another reads."""
        for statement in statements:
            for value in statement.values if isinstance(statement, Store) else ():
                self.value(value)
        for statement in statements:
            self.value(statement)

    def hoist(self, exprs: Iterable[Expr], inner: Iterable[Symbol]) -> None:
        """Compute now whatever within `exprs` stays the same along the `inner` loops."""
        changing, pending, seen = set(inner), list(exprs), set()
        while pending:
            if (expr := pending.pop()) in seen:
                continue
            seen.add(expr)
            if not isinstance(expr, Store | Indexed) and expr.symbols.isdisjoint(changing):
                self.value(expr)
            elif isinstance(expr, Apply | Store):
                pending += expr.operands
            elif isinstance(expr, Indexed):
                pending += [expr.index, expr.size]

    def value(self, expr: Expr) -> Value:
        if expr not in self.known:
            self.known[expr] = self._computed(expr)
        return self.known[expr]

    def _computed(self, expr: Expr) -> Value:
        match expr:
            case Constant(dtype, number):
                return self.k.constant(number, register_type(dtype))
            case SizeValue(dtype, size):
                return self._size(size).convert(dtype)
            case Store(dtype, buffer, offset, values):
                stored = [to_memory(self.value(value), dtype) for value in values]
                self._store(self.k.pointer(buffer), offset, stored)
                return stored[0]
            case Load(dtype, buffer, offset):
                return from_memory(self._load(self.k.pointer(buffer), offset), dtype)
            case Apply(dtype, op, arguments):
                operands = [self.value(argument) for argument in arguments]
                return operations.apply(op, operands, arguments[0].dtype, dtype)
            case Guarded():
                return self._guarded(expr)
            case Indexed():
                return self._indexed(expr)
        raise AssertionError(f"{expr} has no value here")

    # Addresses

    def lanes_of(self, symbols: Iterable[Symbol]) -> int:
        def varies(symbol: Symbol) -> bool:
            return symbol is self.lane or (
                symbol in self.bindings and self.bindings[symbol].lanes > 1
            )

        return self.lanes if any(map(varies, symbols)) else 1

    def _size(self, size: Size) -> Value:
        """An index expression, for each lane."""
        if self.lane is None or self.lane not in symbols_in(size):
            return self.k.size(size, self.bindings)
        if (stride := self._stride(size)) is not None:
            return self.k.size(size, self.bindings) + self.k.size(
                stride, self.bindings
            ) * self.k.lane_numbers(self.lanes)
        positions = self.bindings[self.lane] + self.k.lane_numbers(self.lanes)
        return self.k.size(size, {**self.bindings, self.lane: positions})

    def _stride(self, offset: Size) -> Size | None:
        """The step of `offset` from lane to lane, if it is even."""
        if self.lane is None or self.lanes_of(symbols_in(offset) - {self.lane}) > 1:
            return None
        return coefficient_of(offset, self.lane)

    def gathers(self, offset: Size) -> bool:
        """Whether a load from there has to go lane by lane."""
        stride, lanes = self._stride(offset), self.lanes_of(symbols_in(offset))
        if not isinstance(stride, int):
            return lanes > 1 and stride is None
        widest = min(WIDEST_SHUFFLED_STRIDE, lanes // 2)
        return lanes > 1 and stride != 1 and (self.mask is not None or not -1 <= stride <= widest)

    def _load(self, memory: Pointer, offset: Size) -> Value:
        k, lanes = self.k, self.lanes_of(symbols_in(offset))
        if lanes == 1:
            return memory[self._size(offset)]
        stride = self._stride(offset)
        if stride is None:
            return (memory + self._size(offset)).load(lanes, self.mask)
        first = memory + k.size(offset, self.bindings)
        step = k.size(stride, self.bindings)
        if stride == 1:
            return first.load(lanes, self.mask)
        if isinstance(stride, int) and not self.gathers(offset):
            return _load_spaced(first, stride, lanes)
        if isinstance(stride, int):
            return (first + step * k.lane_numbers(lanes)).load(lanes, self.mask)
        # A stride that is known only now is nearly always 1: an axis that might have broadcast.
        result = k.variable(k.constant(0, memory.dtype).splat(lanes))
        with k.when(step.eq(1)):
            result.value = first.load(lanes, self.mask)
        with k.when(step.ne(1)):
            result.value = (first + step * k.lane_numbers(lanes)).load(lanes, self.mask)
        return result.value

    def _store(self, memory: Pointer, offset: Size, values: Sequence[Value]) -> None:
        assert self.mask is None, "a statement is guarded only as a whole"
        if self._stride(offset) == len(values):
            vectors = [value.splat(self.lanes) for value in values]
            (memory + self.k.size(offset, self.bindings)).store(interleaved(vectors))
        else:
            for step, value in enumerate(values):
                (memory + self._size(offset + step)).store(value)

    # Conditions

    def regions(self, expr: Expr) -> Iterator[Scope]:
        """Branches on where the lanes and taps of `expr` lie, and yields the scope of each case.

        Well inside a tensor no margin is looked at. Along its edges, lanes that stray into the next
        row are loaded and then discarded, since masked loads are slow. Only at the two ends of a
        buffer is there nothing to stray into.
        """
        k, guards = self.k, [x for x in walk([expr]) if isinstance(x, Guarded)]
        margins = dict.fromkeys(m for guard in guards for m in guard.margins)
        lowest = {m: self._lowest(m, expr) for m in margins if _is_edge(m, expr)}
        edges = {m: low for m, low in lowest.items() if low is not None and m not in self.cleared}
        if not edges:
            yield self.inside()
            return
        is_inside = self._all_hold(edges.values())
        with k.when(is_inside):
            yield replace(self.inside(), cleared=self.cleared.union(edges))
        with k.when(~is_inside):
            edge = self._pinned()
            if self.lane not in symbols_in(*edges) or not (room := self._room(guards, expr)):
                yield replace(edge, region=Region.SELDOM)
                return
            has_room = edge._all_hold(room)
            with k.when(has_room):
                yield replace(edge._pinned(), region=Region.STRAYING)
            with k.when(~has_room):
                yield replace(edge._pinned(), region=Region.SELDOM)

    def _all_hold(self, margins: Iterable[Size]) -> Value:
        values = (self.k.size(margin, self.bindings) for margin in margins)
        return functools.reduce(operator.or_, sorted(values, key=lambda value: value.depth)) >= 0

    def _room(self, guards: Sequence[Guarded], expr: Expr) -> list[Size]:
        """Margins that keep every guarded load within its buffer, or none if they are not known."""
        guarded = list(walk(guards))
        room = [
            self._lowest(margin, expr)
            for x in guarded
            if isinstance(x, Load)
            for margin in (x.offset, product(x.buffer.shape) - 1 - x.offset)
        ]
        if None in room or any(isinstance(x, Indexed | Store) for x in guarded):
            return []
        return cast(list[Size], room) or [0]

    def _lowest(self, margin: Size, expr: Expr) -> Size | None:
        """The least of a margin over the lanes and the taps of `expr`, if it is linear there."""
        counts: dict[Symbol, Size] = {tap: extent(tap) for tap in expr.binds}
        lowest = Substitution(dict.fromkeys(counts, 0))(margin)
        if self.lane is not None:
            counts[self.lane] = self.lanes
        for symbol, count in counts.items():
            slope = coefficient_of(margin, symbol)
            if slope is None or not symbols_in(slope).isdisjoint(counts):
                return None
            lowest += minimum(slope * (count - 1), 0)
        others = symbols_in(margin).difference(counts)
        return lowest if others <= expr.symbols and self.lanes_of(others) == 1 else None

    def _pinned(self) -> Scope:
        """A scope whose index arithmetic stays in the present block, for a path seldom taken."""
        if self.lane is None:
            return self.inside()
        return self.inside({self.lane: self.k.effect(f"freeze {self.bindings[self.lane]}", INT64)})

    def _guarded(self, expr: Guarded) -> Value:
        is_lone = self.region is Region.ANYWHERE and isinstance(expr.value, Load)
        if not is_lone or self.lanes_of(symbols_in(*set(expr.margins) - self.cleared)) == 1:
            return self._chosen(expr)
        result = self.k.variable(self.value(expr.otherwise).splat(self.lanes))
        for scope in self.regions(expr):
            result.value = scope._chosen(expr)
        return result.value

    def _chosen(self, expr: Guarded) -> Value:
        at_tap = Substitution(self.taps)
        margins = [at_tap(margin) for margin in expr.margins if margin not in self.cleared]
        if any(bounds(margin)[1] < 0 for margin in margins):
            return self.value(expr.otherwise)
        conditions = [self._holds(margin) for margin in margins if not is_nonnegative(margin)]
        if not conditions:
            return self.value(expr.value)
        return self._where(conditions, expr.value, self.value(expr.otherwise))

    def _holds(self, margin: Size) -> Value:
        slope = self._stride(margin)
        if not isinstance(slope, int) or not 0 < abs(slope) * self.lanes < _FAR:
            return self._size(margin) >= 0
        # A mask of 32-bit lanes fills as many registers as the floats that it chooses between.
        first = self.k.size(margin, self.bindings).max(-_FAR).min(_FAR).convert(INT32)
        return first >= (self.k.lane_numbers(self.lanes) * -slope).convert(INT32)

    def _where(self, conditions: Sequence[Value], expr: Expr, otherwise: Value) -> Value:
        """`expr` where all conditions hold, without touching memory where they do not."""
        per_lane = [condition for condition in conditions if condition.lanes > 1]
        gates = [condition for condition in conditions if condition.lanes == 1]
        mask = inner_mask = self.mask
        if per_lane:
            mask = functools.reduce(operator.and_, per_lane + ([mask] if mask else []))
            if self.region is not Region.STRAYING:
                gates.append((inner_mask := mask).any())
        lanes = self.lanes if per_lane else max(self.lanes_of(expr.symbols), otherwise.lanes)
        result = self.k.variable(otherwise.splat(lanes))
        gates.sort(key=lambda gate: gate.depth)
        with self.k.when(functools.reduce(operator.and_, gates)) if gates else nullcontext():
            value = replace(self.inside(), mask=inner_mask).value(expr)
            if not isinstance(expr, Store):
                result.value = mask.select(value, otherwise) if mask and per_lane else value
        return result.value

    def _indexed(self, expr: Indexed) -> Value:
        given, size = self.value(expr.index), self.value(expr.size).convert(INT64)
        if given.dtype == UINT64:
            given = given.min(2**63 - 1)
        index = given.convert(INT64)
        index = (index < 0).select(index + size, index)
        inside = (index >= 0) & (index < size)
        with self.k.when((~inside & self.mask if self.mask else ~inside).any()):
            self.k.fail()
        zero = self.k.constant(0, register_type(expr.dtype))
        return self.inside({expr.symbol: index})._where([inside], expr.body, zero)


def _is_edge(margin: Size, expr: Expr) -> bool:
    """Whether it fails only near the edges of a tensor, and not for every other tap or index."""
    indices = [symbol for symbol in symbols_in(margin) & expr.symbols if symbol.extent is not None]
    return any(
        coefficient_of(margin, index) is not None or (index,) not in terms_of(margin)
        for index in indices
    )


def _load_spaced(first: Pointer, stride: int, lanes: int) -> Value:
    """Elements a small stride apart. Nothing is read beyond the first of them or the last."""
    if stride <= 0:
        lowest = (first + stride * (lanes - 1)).load(lanes if stride else 1)
        return lowest.shuffle(range(lanes)[::-1]) if stride else lowest
    span = stride * (lanes - 1) + 1
    half = lanes * -(-stride // 2)
    low, high = first.load(half), (first + (span - half)).load(half)
    return low.shuffle(
        [i if i < half else i + 2 * half - span for i in range(0, span, stride)], high
    )


def interleaved(vectors: Sequence[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    lanes, parts = vectors[0].lanes, list(vectors)
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    order = [i * lanes + lane for lane in range(lanes) for i in range(len(vectors))]
    return parts[0].shuffle(order) if len(vectors) > 1 else parts[0]
