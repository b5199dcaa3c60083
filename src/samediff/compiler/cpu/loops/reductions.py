"""Writes a reduction within a kernel: a sum along a row, or over the window of each lane."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import cast

from samediff.compiler.cpu.loops import operations
from samediff.compiler.cpu.loops.axes import Axis, Region, merged, vectors
from samediff.compiler.cpu.loops.scope import Scope
from samediff.compiler.ir.expressions import Apply, Expr, Load, Reduction, extent, walk
from samediff.compiler.ir.strides import in_memory_order, index_expressions, main_load
from samediff.compiler.llvm.builder import Variable
from samediff.compiler.llvm.storage import register_type, rounded
from samediff.compiler.llvm.values import Value
from samediff.core.dtypes import FLOAT32, FLOAT64
from samediff.core.sizes import product
from samediff.ops.primitives.arithmetic import Multiply
from samediff.ops.primitives.reductions import ReduceMax, ReduceMin, ReduceProd, ReduceSum
from samediff.ops.primitives.spread import WideSquare

_COMBINE: dict[type, Callable[[Value, Value], Value]] = {
    ReduceSum: operator.add,
    ReduceProd: operator.mul,
    ReduceMax: operations.larger,
    ReduceMin: operations.smaller,
}
# A float32 sum of more terms than this, or of an unknown number, is carried in float64.
_LONGEST_FLOAT32_SUM = 4096
# Below this, squares that underflowed could have counted in a float32 sum.
_LEAST_FLOAT32_SQUARES = 2.0**-80
# A window is written out tap by tap if that takes no more expressions than this.
_MOST_UNROLLED = 256
# Along a longer axis a loop is as quick, and takes far less time to compile.
_LONGEST_UNROLLED = 11


class ReducingScope(Scope):
    """A scope whose expressions may hold reductions, as an epilogue's never do."""

    def _computed(self, expr: Expr) -> Value:
        if not isinstance(expr, Reduction):
            return super()._computed(expr)
        return rounded(_result(self, expr), expr.dtype)


def _result(scope: Scope, expr: Reduction) -> Value:
    if (narrow := _in_float32(expr)) is None:
        return _reduced(scope, expr)
    # Float64 is there for its range, which is seldom needed.
    quick = _reduced(scope, narrow)
    is_out_of_range = (quick < _LEAST_FLOAT32_SQUARES) | quick.eq(math.inf)
    total = scope.k.variable(quick.convert(FLOAT64))
    with scope.k.when(is_out_of_range.any()):
        total.value = is_out_of_range.select(_reduced(scope.inside(), expr), total.value)
    return total.value


def _in_float32(expr: Reduction) -> Reduction | None:
    """The same in float32, if it is a sum of `WideSquare`s."""
    match expr:
        case Reduction(op=ReduceSum(), body=Apply(op=WideSquare(), arguments=[x])):
            return replace(expr, dtype=FLOAT32, body=Apply(FLOAT32, Multiply(), (x, x)))
    return None


def _reduced(scope: Scope, expr: Reduction) -> Value:
    writer = _Writer(scope, expr)
    scope.hoist([expr.body], expr.axes)
    lanes = scope.lanes_of(expr.symbols)
    total = writer.in_each_lane(lanes) if lanes > 1 else writer.across_lanes()
    return total.convert(register_type(expr.dtype))


class _Writer:
    def __init__(self, scope: Scope, expr: Reduction) -> None:
        self.scope, self.k, self.expr = scope, scope.k, expr
        self.count, dtype = product(map(extent, expr.axes)), register_type(expr.dtype)
        is_long = not isinstance(self.count, int) or self.count > _LONGEST_FLOAT32_SUM
        self.is_sum = isinstance(expr.op, ReduceSum)
        self.dtype = FLOAT64 if dtype == FLOAT32 and self.is_sum and is_long else dtype
        self.identity = self.k.constant(expr.op.identity(self.dtype), self.dtype)
        self.combine = _COMBINE[type(expr.op)]
        load = main_load([expr.body], expr.axes)
        symbols = in_memory_order(expr.axes, load.offset) if load else expr.axes
        self.axes = merged(symbols, index_expressions([expr.body]))

    def across_lanes(self) -> Value:
        """One result, whose terms lie along the lanes."""
        k, (*outer, inner), native = self.k, self.axes, self.k.target.lanes(self.dtype)
        # Several registers at once hide the latency of a running total.
        totals = {
            width: k.variable(self.identity.splat(width)) for width in (4 * native, native, 1)
        }
        used = []
        with self._loops(self.scope, outer) as scope:
            for position, width in vectors(
                k, k.index(0), k.size(inner.extent), inner.extent, [*totals]
            ):
                self._add(scope.along(inner, position, width), totals[width])
                used.append(width)
        parts = [totals[width].value.reduced(self.combine) for width in used]
        return functools.reduce(self.combine, parts or [self.identity])

    def in_each_lane(self, lanes: int) -> Value:
        """A result for each lane. A small window is written out tap by tap."""
        total = self.k.variable(self.identity.splat(lanes))
        size = sum(map(self._code_size, walk([self.expr.body])))
        is_short = all(axis.extent in range(_LONGEST_UNROLLED + 1) for axis in self.axes)
        is_small = is_short and cast(int, self.count) * size <= _MOST_UNROLLED
        for start in self.scope.regions(self.expr):
            if is_small and start.region is not Region.SELDOM:
                for tap in itertools.product(*(range(cast(int, a.extent)) for a in self.axes)):
                    self._add(start.at_tap(self.axes, tap), total)
            else:
                with self._loops(start, self.axes) as scope:
                    self._add(scope, total)
        return total.value

    def _code_size(self, expr: Expr) -> int:
        """LLVM takes long over a load that goes lane by lane, and over windows within windows."""
        if isinstance(expr, Reduction):
            return _MOST_UNROLLED
        is_gather = isinstance(expr, Load) and self.scope.gathers(expr.offset)
        return 2 * self.scope.lanes if is_gather else 1

    @contextmanager
    def _loops(self, scope: Scope, axes: Sequence[Axis]) -> Iterator[Scope]:
        with ExitStack() as loops:
            for axis in axes:
                scope = scope.inside(
                    axis.at(loops.enter_context(self.k.loop(self.k.size(axis.extent))))
                )
            yield scope

    def _add(self, scope: Scope, total: Variable) -> None:
        body: Expr = self.expr.body
        is_product = isinstance(body, Apply) and isinstance(body.op, Multiply)
        if self.is_sum and is_product and self.dtype == body.dtype:
            a, b = map(scope.value, body.operands)
            total.value = a.multiply_add(b, total.value)
        else:
            total.value = self.combine(total.value, scope.value(body).convert(self.dtype))
