"""Writes the instructions of an expression, for a scalar or for a vector along one axis."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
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
    extent,
)
from samediff.compiler.kernels import operations
from samediff.compiler.kernels.axes import (
    Axis,
    in_memory_order,
    index_expressions,
    main_load,
    merged,
    vectors,
)
from samediff.compiler.kernels.kernel import KernelWriter
from samediff.compiler.kernels.storage import from_memory, rounded, to_memory
from samediff.compiler.machine.builder import Variable
from samediff.compiler.machine.values import Pointer, Value
from samediff.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64, working_type
from samediff.core.sizes import Size, Symbol, coefficient_of, product, symbols_in
from samediff.ops.arithmetic import Multiply
from samediff.ops.reductions import ReduceMax, ReduceMin, ReduceProd, ReduceSum

_COMBINE: dict[type, Callable[[Value, Value], Value]] = {
    ReduceSum: operator.add,
    ReduceProd: operator.mul,
    ReduceMax: operations.larger,
    ReduceMin: operations.smaller,
}
# A float32 sum of more terms than this, or of an unknown number, is carried in float64.
_LONGEST_FLOAT32_SUM = 4096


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
            if isinstance(statement, Store):
                self.value(statement.value)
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
            case Store(dtype, buffer, offset, value):
                stored = to_memory(self.value(value), dtype)
                self._store(self.k.pointer(buffer), offset, stored)
                return stored
            case Load(dtype, buffer, offset):
                return from_memory(self._load(self.k.pointer(buffer), offset), dtype)
            case Apply(dtype, op, arguments):
                operands = [self.value(argument) for argument in arguments]
                return operations.apply(op, operands, arguments[0].dtype, dtype)
            case Guarded(_, margins, value, otherwise):
                conditions = [self._size(margin) >= 0 for margin in margins]
                return self._where(conditions, value, self.value(otherwise))
            case Indexed():
                return self._indexed(expr)
            case Reduction():
                return rounded(self._reduced(expr), expr.dtype)
        raise AssertionError(f"{expr} has no value here")

    # Addresses

    def _lanes_of(self, symbols: Iterable[Symbol]) -> int:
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
        if self.lane is None or self._lanes_of(symbols_in(offset) - {self.lane}) > 1:
            return None
        return coefficient_of(offset, self.lane)

    def _load(self, memory: Pointer, offset: Size) -> Value:
        k, lanes = self.k, self._lanes_of(symbols_in(offset))
        if lanes == 1:
            return memory[self._size(offset)]
        stride = self._stride(offset)
        if stride is None:
            return (memory + self._size(offset)).load(lanes, self.mask)
        first = memory + k.size(offset, self.bindings)
        step = k.size(stride, self.bindings)
        if stride == 1:
            return first.load(lanes, self.mask)
        if isinstance(stride, int):
            return (first + step * k.lane_numbers(lanes)).load(lanes, self.mask)
        # A stride that is known only now is nearly always 1: an axis that might have broadcast.
        result = k.variable(k.constant(0, memory.dtype).splat(lanes))
        with k.when(step.eq(1)):
            result.value = first.load(lanes, self.mask)
        with k.when(step.ne(1)):
            result.value = (first + step * k.lane_numbers(lanes)).load(lanes, self.mask)
        return result.value

    def _store(self, memory: Pointer, offset: Size, value: Value) -> None:
        assert self.mask is None, "a statement is guarded only as a whole"
        if self._stride(offset) == 1:
            (memory + self.k.size(offset, self.bindings)).store(value.splat(self.lanes))
        else:
            (memory + self._size(offset)).store(value)

    # Conditions

    def _where(self, conditions: Sequence[Value], expr: Expr, otherwise: Value) -> Value:
        """`expr` where all conditions hold, without touching memory where they do not."""
        per_lane = [condition for condition in conditions if condition.lanes > 1]
        gates = [condition for condition in conditions if condition.lanes == 1]
        mask = self.mask
        if per_lane:
            mask = functools.reduce(operator.and_, per_lane + ([mask] if mask else []))
            gates.append(mask.any())
        lanes = self.lanes if per_lane else max(self._lanes_of(expr.symbols), otherwise.lanes)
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

    # Reductions

    def _reduced(self, expr: Reduction) -> Value:
        k, dtype = self.k, working_type(expr.dtype)
        count = product(map(extent, expr.axes))
        is_long = not isinstance(count, int) or count > _LONGEST_FLOAT32_SUM
        carried = (
            FLOAT64 if dtype == FLOAT32 and isinstance(expr.op, ReduceSum) and is_long else dtype
        )
        identity, combine = k.constant(expr.op.identity(carried), carried), _COMBINE[type(expr.op)]
        load = main_load([expr.body], expr.axes)
        symbols = in_memory_order(expr.axes, load.offset) if load else expr.axes
        *outer, inner = merged(symbols, index_expressions([expr.body]))

        def accumulate(scope: Scope, total: Variable) -> None:
            body = expr.body
            is_dot = isinstance(expr.op, ReduceSum) and carried == expr.dtype
            if is_dot and isinstance(body, Apply) and isinstance(body.op, Multiply):
                a, b = map(scope.value, body.arguments)
                total.value = a.multiply_add(b, total.value)
            else:
                total.value = combine(total.value, scope.value(body).convert(carried))

        # Where the results lie along the lanes, each lane sums its own. Otherwise the terms do.
        lanes, native = self._lanes_of(expr.symbols), k.target.lanes(carried)
        widths = [lanes] if lanes > 1 else [4 * native, native, 1]
        totals = {width: k.variable(identity.splat(width)) for width in widths}
        self.hoist([expr.body], expr.axes)
        scope, used = self, []
        with ExitStack() as loops:
            for axis in outer:
                scope = scope.inside(axis.at(loops.enter_context(k.loop(k.size(axis.extent)))))
            if lanes > 1:
                with k.loop(k.size(inner.extent)) as position:
                    accumulate(scope.inside(inner.at(position)), totals[lanes])
            else:
                for position, width in vectors(
                    k, k.index(0), k.size(inner.extent), inner.extent, widths
                ):
                    accumulate(scope.along(inner, position, width), totals[width])
                    used.append(width)
        if lanes > 1:
            return totals[lanes].value.convert(dtype)
        parts = [_across_lanes(totals[width].value, combine) for width in used]
        return functools.reduce(combine, parts or [identity]).convert(dtype)


def _across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := vector.lanes // 2) > 0:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector
