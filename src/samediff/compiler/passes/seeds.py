"""A seed that was drawn is data, so that one program serves every process."""

from __future__ import annotations

from typing import Any

from samediff.graph.variable import Weight
from samediff.ops.primitives.sources import DrawnSeed


class SeedWeight(Weight):
    """A stored value that belongs to a program, and not to the user's graph."""

    def __init__(self, op: DrawnSeed) -> None:
        super().__init__(op.array.copy())
        self._op = op

    def __reduce__(self) -> tuple[Any, ...]:
        return SeedWeight, (self._op,)
