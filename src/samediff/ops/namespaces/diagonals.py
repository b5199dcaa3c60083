"""The functions that both `math` and `linalg` offer."""

from __future__ import annotations

from samediff.graph.contract.calling import Operand
from samediff.ops.linalg import matrices
from samediff.ops.namespaces.namespace import Namespace, T


class Diagonals(Namespace[T]):
    """The functions that both `math` and `linalg` offer."""

    def diag(self, x: Operand, *, name: str | None = None) -> T:
        """The matrix with x on its diagonal. In general, y[i, j, ..., i, j, ...] = x[i, j, ...]."""
        return self._apply(matrices.Diag(), x, name=name)

    def diag_part(self, x: Operand, *, name: str | None = None) -> T:
        """The diagonal of a matrix. In general, y[i, j, ...] = x[i, j, ..., i, j, ...]."""
        return self._apply(matrices.DiagPart(), x, name=name)

    def cross(self, a: Operand, b: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """The cross product of the 3-vectors along an axis."""
        return self._apply(matrices.Cross(axis), a, b, name=name)
