"""Sizes as a reader wants them: one name is one size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from samediff.core.sizes import (
    FunctionAtom,
    Size,
    SizeExpr,
    Substitution,
    Symbol,
    as_symbol,
    broadcast,
    product,
    terms_of,
)
from samediff.core.types import TensorType, ValueType
from samediff.graph.graph import Graph

_LONGEST_FORMULA = 120


class PlainSizes(Substitution):
    """Takes the inputs' sizes that share a name to be equal, which inference may not.

    With `feeds`, they are those of the feeds. If `names_all`, one without a name is `x.shape[0]`.
    """

    def __init__(
        self, graph: Graph, feeds: Mapping[str, Any] | None = None, names_all: bool = False
    ) -> None:
        named: dict[str, Size] = {}
        values: dict[Symbol, Size] = {}
        for x in graph.inputs:
            fed = np.shape(feeds[x.name]) if feeds and x.shape and x.name in feeds else None
            for axis, symbol in enumerate(map(as_symbol, x.shape or ())):
                if symbol and fed:
                    values[symbol] = fed[axis]
                elif symbol and symbol.name != "?":
                    values[symbol] = named.setdefault(symbol.name, symbol.size)
                elif symbol and names_all:
                    values[symbol] = Symbol(f"{x.name}.shape[{axis}]").size
        super().__init__(values)

    def type(self, kind: ValueType) -> ValueType:
        if not isinstance(kind, TensorType) or kind.shape is None:
            return kind
        sizes = [None if readable(size) is None else size for size in map(self, kind.shape)]
        return TensorType.with_dynamic_dims(kind.dtype, sizes)

    def __call__(self, size: Size) -> Size:
        terms = terms_of(super().__call__(size)).items()
        return sum(n * product(_plain(atom.size) for atom in atoms) for atoms, n in terms)


def _plain(size: Size) -> Size:
    """`n` and `min(512, n)`, as a slice of a table of positions has, broadcast to `n`."""
    if sizes := _arguments(size, "broadcast"):
        return broadcast(*(s for s in sizes if set(sizes).isdisjoint(_arguments(s, "min"))))
    return size


def readable(size: Size) -> int | str | None:
    """A number, a formula over named sizes, or None where no formula would help a reader."""
    if isinstance(size, int):
        return size
    return None if "?" in (text := str(size)) or len(text) > _LONGEST_FORMULA else text


def _arguments(size: Size, function: str) -> tuple[Size, ...]:
    call = size.atom if isinstance(size, SizeExpr) else None
    return call.arguments if isinstance(call, FunctionAtom) and call.function == function else ()
