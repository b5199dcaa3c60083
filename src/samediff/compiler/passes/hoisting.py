"""Loop-invariant hoisting: each value is computed no more often than it changes.

What depends on weights alone, as their packing does, is hoisted out of the run altogether.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Set

from samediff.compiler.passes.primitives import primitive_of
from samediff.core.sizes import Symbol
from samediff.graph.variable import Node, SDVariable


class Level(enum.IntEnum):
    """How often a value changes, and so where its steps go."""

    WITH_WEIGHTS = 0  # to the preparation, as packing does
    PER_LOOP = 1  # before the loop whose body it is in
    ALWAYS = 2


class Levels(dict[SDVariable, Level]):
    """`invariant` are the symbols that a loop's body leaves alone. Outside one there are none."""

    def __missing__(self, x: SDVariable) -> Level:
        return Level.ALWAYS

    def of(self, node: Node) -> Level:
        return max((self[y] for y in node.outputs), default=Level.ALWAYS)

    def share(self, outer: SDVariable, inner: SDVariable, invariant: Set[Symbol]) -> None:
        """A region reads `outer` under the name of `inner`."""
        is_fixed = self[outer] is Level.WITH_WEIGHTS
        self[inner] = Level.WITH_WEIGHTS if is_fixed else _on_entry(invariant)

    def propagate(
        self,
        nodes: Iterable[Node],
        on_host: Container[Node],
        invariant: Set[Symbol],
        is_nested: bool,
    ) -> None:
        """A result changes as often as its inputs and its sizes do."""
        for node in nodes:
            if node in on_host or primitive_of(node.op).is_pinned:
                continue
            (y,), levels = node.outputs, [self[x] for x in node.inputs]
            if is_nested and primitive_of(node.op).can_fail:
                # A wrong index must not fail a run that never enters this region.
                levels.append(_on_entry(invariant))
            if symbols := y.type.symbols:
                levels.append(Level.PER_LOOP if symbols <= invariant else Level.ALWAYS)
            self[y] = max(levels, default=Level.WITH_WEIGHTS)


def _on_entry(invariant: Set[Symbol]) -> Level:
    """The level of what changes each time that a region is entered."""
    return Level.PER_LOOP if invariant else Level.ALWAYS
