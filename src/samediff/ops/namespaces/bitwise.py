"""Operations on the bits of integers."""

from __future__ import annotations

from samediff.graph.contract.calling import Operand
from samediff.ops.math import bits
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.primitives import logic


class Bitwise(Namespace[T]):
    """Operations on the bits of integers."""

    def and_(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x & y."""
        return self._apply(logic.And(), x, y, name=name)

    def or_(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x | y."""
        return self._apply(logic.Or(), x, y, name=name)

    def xor(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """x ^ y."""
        return self._apply(logic.Xor(), x, y, name=name)

    def left_shift(self, x: Operand, shift: Operand, *, name: str | None = None) -> T:
        """x << shift."""
        return self._apply(logic.ShiftLeft(), x, shift, name=name)

    def right_shift(self, x: Operand, shift: Operand, *, name: str | None = None) -> T:
        """x >> shift, which keeps the sign of a signed integer."""
        return self._apply(logic.ShiftRight(), x, shift, name=name)

    def left_shift_cyclic(self, x: Operand, shift: Operand, *, name: str | None = None) -> T:
        """x rotated left: the bits that leave come back on the right."""
        return self._apply(bits.RotateLeft(), x, shift, name=name)

    def right_shift_cyclic(self, x: Operand, shift: Operand, *, name: str | None = None) -> T:
        """x rotated right: the bits that leave come back on the left."""
        return self._apply(bits.RotateRight(), x, shift, name=name)

    bit_shift, bit_shift_right = left_shift, right_shift
    bit_rotl, bit_rotr = left_shift_cyclic, right_shift_cyclic

    def bits_hamming_distance(self, x: Operand, y: Operand, *, name: str | None = None) -> T:
        """How many bits differ, over all elements, as a rank-0 int64."""
        return self._apply(bits.BitsHammingDistance(), x, y, name=name)
