"""Elementwise functions of several tensors, which broadcast."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.dtypes import BOOL
from samediff.graph.contract.calling import Operand
from samediff.graph.variable import SDVariable
from samediff.ops.math import bits, functions, merging
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.primitives import arithmetic, logic, transcendental


class Operators(Namespace[T]):
    """Elementwise functions of several tensors, which broadcast."""

    def add(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x + y."""
        return self._apply(arithmetic.Add(), x, y, name=name)

    def sub(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x - y."""
        return self._apply(arithmetic.Subtract(), x, y, name=name)

    def rsub(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """y - x."""
        return self._apply(arithmetic.Subtract(), y, x, name=name)

    def mul(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x * y."""
        return self._apply(arithmetic.Multiply(), x, y, name=name)

    def div(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x / y. Integers give float64."""
        return self._apply(arithmetic.TrueDivide(), x, y, name=name)

    def rdiv(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """y / x. Integers give float64."""
        return self._apply(arithmetic.TrueDivide(), y, x, name=name)

    def floor_div(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x // y, rounded down. An integer divided by zero gives 0."""
        return self._apply(arithmetic.FloorDivide(), x, y, name=name)

    def floor_mod(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x % y, which has the sign of y."""
        return self._apply(arithmetic.FloorMod(), x, y, name=name)

    mod = floor_mod

    def pow(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x ** y."""
        return self._apply(arithmetic.Power(), x, y, name=name)

    def max(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """The larger of x and y. NaN wins over any number."""
        return self._apply(arithmetic.Maximum(), x, y, name=name)

    def min(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """The smaller of x and y. NaN wins over any number."""
        return self._apply(arithmetic.Minimum(), x, y, name=name)

    def squared_difference(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """(x - y) ** 2."""
        return self._apply(functions.SquaredDifference(), x, y, name=name)

    def atan2(self, y: Operand, x: Operand, *, name: str | None = None) -> T:
        """The angle of the point (x, y), from -pi to pi."""
        return self._apply(transcendental.Atan2(), y, x, name=name)

    def clip_by_value(
        self, x: Operand, low: Operand = None, high: Operand = None, *, name: str | None = None
    ) -> T:
        """min(max(x, low), high). An element that lies on a bound keeps its gradient."""
        return self._apply(functions.ClipByValue(), x, low, high, name=name)

    def and_(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """Whether both x and y are true, as anything but zero is."""
        return self._apply_after(_truths, logic.And(), x, y, name=name)

    def or_(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """Whether x or y is true, as anything but zero is."""
        return self._apply_after(_truths, logic.Or(), x, y, name=name)

    def xor(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """Whether just one of x and y is true, as anything but zero is."""
        return self._apply_after(_truths, logic.Xor(), x, y, name=name)

    def bit_shift(self, x: Operand, shift: Operand, *, name: str | None = None) -> T:
        """x << shift."""
        return self._apply(logic.ShiftLeft(), x, shift, name=name)

    def bit_shift_right(self, x: Operand, shift: Operand, *, name: str | None = None) -> T:
        """x >> shift, which keeps the sign of a signed integer."""
        return self._apply(logic.ShiftRight(), x, shift, name=name)

    def bit_shift_rotl(self, x: Operand, shift: Operand, *, name: str | None = None) -> T:
        """x rotated left: the bits that leave come back on the right."""
        return self._apply(bits.RotateLeft(), x, shift, name=name)

    def bit_shift_rotr(self, x: Operand, shift: Operand, *, name: str | None = None) -> T:
        """x rotated right: the bits that leave come back on the left."""
        return self._apply(bits.RotateRight(), x, shift, name=name)

    def merge_add(self, inputs: Sequence[Operand], *, name: str | None = None) -> T:
        """The sum of the inputs."""
        return self._apply(merging.MergeAdd(), *inputs, name=name)

    def merge_avg(self, inputs: Sequence[Operand], *, name: str | None = None) -> T:
        """The mean of the inputs."""
        return self._apply(merging.MergeAverage(), *inputs, name=name)

    def merge_max(self, inputs: Sequence[Operand], *, name: str | None = None) -> T:
        """The largest of the inputs, element by element."""
        return self._apply(merging.MergeMax(), *inputs, name=name)

    def merge_max_index(self, inputs: Sequence[Operand], *, name: str | None = None) -> T:
        """Which input is the largest, element by element, as int64. Of ties, the first."""
        return self._apply(merging.MergeMaxIndex(), *inputs, name=name)


def _truths(x: SDVariable, y: SDVariable) -> list[SDVariable]:
    return [x.cast_to(BOOL), y.cast_to(BOOL)]
