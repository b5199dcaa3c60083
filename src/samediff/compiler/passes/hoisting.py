"""How often each value changes, so that it is computed no more often than that."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Set

from samediff.compiler.ir.ops import Commit, ReadSizes, Regional, Result
from samediff.compiler.passes.placement import is_list_step
from samediff.core.sizes import Symbol
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.gather_scatter import AtIndices
from samediff.ops.primitives.logic import WrapIndex

_UNMOVED = (Result, Commit, Regional, ReadSizes)


class Pace(enum.IntEnum):
    """How often a value changes, and so where its steps go."""

    WITH_WEIGHTS = 0  # to the preparation, as packing does
    PER_LOOP = 1  # before the loop whose body it is in
    ALWAYS = 2


class Paces(dict[SDVariable, Pace]):
    """In a loop's body, `steady` are the symbols that it leaves alone. Elsewhere there are none."""

    def __missing__(self, x: SDVariable) -> Pace:
        return Pace.ALWAYS

    def of(self, node: Node) -> Pace:
        return max((self[y] for y in node.outputs), default=Pace.ALWAYS)

    def share(self, outer: SDVariable, inner: SDVariable, steady: Set[Symbol]) -> None:
        """A region reads `outer` under the name of `inner`."""
        is_fixed = self[outer] is Pace.WITH_WEIGHTS
        self[inner] = Pace.WITH_WEIGHTS if is_fixed else _on_entry(steady)

    def propagate(
        self, nodes: Iterable[Node], on_host: Container[Node], steady: Set[Symbol], is_nested: bool
    ) -> None:
        """A result changes as often as its inputs and its sizes do."""
        for node in nodes:
            if node in on_host or isinstance(node.op, _UNMOVED) or is_list_step(node):
                continue
            (y,), paces = node.outputs, [self[x] for x in node.inputs]
            if is_nested and isinstance(node.op, AtIndices | WrapIndex):
                # A wrong index must not fail a run that never enters this region.
                paces.append(_on_entry(steady))
            if symbols := y.type.symbols:
                paces.append(Pace.PER_LOOP if symbols <= steady else Pace.ALWAYS)
            self[y] = max(paces, default=Pace.WITH_WEIGHTS)


def _on_entry(steady: Set[Symbol]) -> Pace:
    """The pace of what changes each time that a region is entered."""
    return Pace.PER_LOOP if steady else Pace.ALWAYS
