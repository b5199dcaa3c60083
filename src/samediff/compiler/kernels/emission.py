"""Writes the instructions of an expression, for a scalar or for a vector along one axis."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from samediff.compiler.expressions import (
    Apply,
    Constant,
    Expr,
    Guarded,
    Indexed,
    Load,
    Reduction,
    SizeValue,
    Store,
)
from samediff.compiler.kernels import operations
from samediff.compiler.kernels.axes import (
    Axis,
)
from samediff.compiler.kernels.kernel import KernelWriter
from samediff.compiler.kernels.reductions import reduced
from samediff.compiler.kernels.storage import from_memory, rounded, to_memory
from samediff.compiler.machine.values import Pointer, Value
from samediff.core.dtypes import BOOL, INT64, UINT64, working_type
from samediff.core.sizes import Size, Symbol, coefficient_of, symbols_in

# Up to this stride, a vector is picked out of whole vectors; beyond it, loaded lane by lane.
_WIDEST_SHUFFLED_STRIDE = 4


@dataclass(frozen=True)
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

    def inside(self, bindings: Mapping[Symbol, Value] | None = None) -> Scope:
        """The scope of a nested block."""
        both = {**self.bindings, **(bindings or {})}
        return replace(self, bindings=both, known=self.known.new_child())

    def along(self, axis: Axis, position: Value, lanes: int) -> Scope:
        lane = axis.symbol if lanes > 1 else None
        return replace(self.inside(axis.at(position)), lane=lane, lanes=lanes, mask=None)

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

    def value(self, expr: Expr) -> Value:
        if expr not in self.known:
            self.known[expr] = self._computed(expr)
        return self.known[expr]

    def _computed(self, expr: Expr) -> Value:
        match expr:
            case Constant(dtype, number):
                return self.k.constant(number, working_type(dtype))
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
            case Reduction():
                return rounded(reduced(self, expr), expr.dtype)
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
        if (
            isinstance(stride, int)
            and self.mask is None
            and -1 <= stride <= min(_WIDEST_SHUFFLED_STRIDE, lanes // 2)
        ):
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
            (memory + self.k.size(offset, self.bindings)).store(_interleaved(vectors))
        else:
            for step, value in enumerate(values):
                (memory + self._size(offset + step)).store(value)

    # Conditions

    def interior(self, margins: Iterable[Size], expr: Expr) -> tuple[Value, Scope]:
        """Whether margins within `expr` hold for all lanes and taps, and the scope if they do.

        Only those that are linear in the lanes and the taps are looked at.
        """
        lowest = {m: value for m in margins if (value := self._lowest(m, expr)) is not None}
        holds = (
            functools.reduce(operator.or_, lowest.values()) >= 0
            if lowest
            else self.k.constant(1, BOOL)
        )
        return holds, replace(self.inside(), cleared=self.cleared.union(lowest))

    def _lowest(self, margin: Size, expr: Expr) -> Value | None:
        bindings = dict(self.bindings)
        for symbol in sorted(symbols_in(margin), key=lambda symbol: symbol.serial):
            if symbol in expr.binds or symbol is self.lane:
                count = self.lanes if symbol is self.lane else symbol.extent
                slope = coefficient_of(margin, symbol)
                if not (isinstance(slope, int) and isinstance(count, int)):
                    return None
                first = bindings[symbol] if symbol is self.lane else self.k.index(0)
                bindings[symbol] = first + (count - 1 if slope < 0 else 0)
            elif symbol not in expr.symbols or self.lanes_of([symbol]) > 1:
                return None
        return self.k.size(margin, bindings)

    def _guarded(self, expr: Guarded, looks_for_interior: bool = True) -> Value:
        margins = [margin for margin in expr.margins if margin not in self.cleared]
        if not margins:
            return self.value(expr.value)
        otherwise, lanes = self.value(expr.otherwise), self.lanes_of(symbols_in(*margins))
        if lanes == 1 or not looks_for_interior or not isinstance(expr.value, Load):
            return self._where(
                [self._size(margin) >= 0 for margin in margins], expr.value, otherwise
            )
        # Masks are slow to make, and most vectors of a padded tensor lie wholly inside it.
        (is_inside, inside), result = (
            self.interior(margins, expr),
            self.k.variable(otherwise.splat(lanes)),
        )
        with self.k.when(is_inside):
            result.value = inside._guarded(expr, False)
        with self.k.when(~is_inside):
            result.value = self.seldom_taken()._guarded(expr, False)
        return result.value

    def seldom_taken(self) -> Scope:
        """A scope whose index arithmetic stays in the present block, for a path seldom taken."""
        if self.lane is None:
            return self.inside()
        return self.inside({self.lane: self.k.effect(f"freeze {self.bindings[self.lane]}", INT64)})

    def _where(self, conditions: Sequence[Value], expr: Expr, otherwise: Value) -> Value:
        """`expr` where all conditions hold, without touching memory where they do not."""
        per_lane = [condition for condition in conditions if condition.lanes > 1]
        gates = [condition for condition in conditions if condition.lanes == 1]
        mask = self.mask
        if per_lane:
            mask = functools.reduce(operator.and_, per_lane + ([mask] if mask else []))
            gates.append(mask.any())
        lanes = self.lanes if per_lane else max(self.lanes_of(expr.symbols), otherwise.lanes)
        result = self.k.variable(otherwise.splat(lanes))
        gates.sort(key=lambda gate: gate.depth)
        with self.k.when(functools.reduce(operator.and_, gates)):
            value = replace(self.inside(), mask=mask).value(expr)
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
        zero = self.k.constant(0, working_type(expr.dtype))
        return self.inside({expr.symbol: index})._where([inside], expr.body, zero)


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


def _interleaved(vectors: Sequence[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    lanes, parts = vectors[0].lanes, list(vectors)
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    order = [i * lanes + lane for lane in range(lanes) for i in range(len(vectors))]
    return parts[0].shuffle(order) if len(vectors) > 1 else parts[0]
