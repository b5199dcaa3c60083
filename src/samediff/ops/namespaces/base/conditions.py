"""Comparing and choosing. A `condition` is a function, such as `lambda x: x > 0`."""

from __future__ import annotations

from typing import NoReturn

from samediff.core.errors import UnsupportedError
from samediff.graph.contract.calling import Operand
from samediff.graph.variable import Axes
from samediff.ops.math import statistics
from samediff.ops.namespaces.arguments import Condition, axes_of, mask_of
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.primitives import arithmetic, logic, shapes

_USE_SUBGRAPHS = (
    "branches and loops are subgraphs here, so no value is ever switched or merged. "
    "Use if_cond(condition, true_body, false_body), or while_loop."
)


class Conditions(Namespace[T]):
    """Comparing and choosing. A `condition` is a function, such as `lambda x: x > 0`."""

    def eq(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x == y."""
        return self._apply(logic.Equal(), x, y, name=name)

    def neq(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x != y."""
        return self._apply(logic.NotEqual(), x, y, name=name)

    def lt(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x < y."""
        return self._apply(logic.Less(), x, y, name=name)

    def lte(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x <= y."""
        return self._apply(logic.LessEqual(), x, y, name=name)

    def gt(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x > y."""
        return self._apply(logic.Less(), y, x, name=name)

    def gte(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x >= y."""
        return self._apply(logic.LessEqual(), y, x, name=name)

    def scalar_max(self, x: Operand, value: Operand, *, name: str | None = None) -> T:
        """The larger of each element and `value`."""
        return self._apply(arithmetic.Maximum(), x, value, name=name)

    def scalar_min(self, x: Operand, value: Operand, *, name: str | None = None) -> T:
        """The smaller of each element and `value`."""
        return self._apply(arithmetic.Minimum(), x, value, name=name)

    def scalar_floor_mod(self, x: Operand, value: Operand, *, name: str | None = None) -> T:
        """x % value, which has the sign of `value`."""
        return self._apply(arithmetic.FloorMod(), x, value, name=name)

    def where(self, mask: Operand, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x where `mask` is true, and y elsewhere."""
        return self._apply(logic.Where(), mask, x, y, name=name)

    def match_condition(self, x: Operand, condition: Condition, *, name: str | None = None) -> T:
        """Whether each element meets the condition."""
        return self._apply_after(mask_of(condition), shapes.Identity(), x, name=name)

    def match_condition_count(
        self,
        x: Operand,
        condition: Condition,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> T:
        """How many elements meet the condition, as int64."""
        op = statistics.CountNonZero(axes_of(axis), keepdims)
        return self._apply_after(mask_of(condition), op, x, name=name)

    def replace_where(
        self, x: Operand, replacement: Operand, condition: Condition, *, name: str | None = None
    ) -> T:
        """`replacement` where x meets the condition, and x elsewhere."""
        mask = mask_of(condition)
        return self._apply_after(lambda x: (mask(x), replacement, x), logic.Where(), x, name=name)

    def switch_op(self, x: Operand, predicate: Operand, *, name: str | None = None) -> NoReturn:
        """Not offered, since a branch here is a subgraph. Use `if_cond`."""
        raise UnsupportedError(_USE_SUBGRAPHS, "switch_op")

    def merge(self, x: Operand, y: Operand, *, name: str | None = None) -> NoReturn:
        """Not offered, since a branch here is a subgraph. Use `if_cond`."""
        raise UnsupportedError(_USE_SUBGRAPHS, "merge")
