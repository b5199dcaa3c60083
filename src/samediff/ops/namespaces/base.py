"""The ops that are methods of the graph itself."""

from __future__ import annotations

from samediff.graph.calling import Operand
from samediff.ops import shapes
from samediff.ops.namespaces.namespace import Namespace, T


class Base(Namespace[T]):
    """The ops that are methods of the graph itself."""

    def size_at(self, x: Operand, dimension: int, *, name: str | None = None) -> T:
        """The run-time size of one axis, as a rank-0 int64."""
        return self._apply(shapes.SizeAt(dimension), x, name=name)
