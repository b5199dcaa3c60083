"""What a program is compiled for: types, ranks, and which sizes of the inputs are equal."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from samediff.core.sizes import Size, Symbol, as_symbol
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.variable import SDVariable

if TYPE_CHECKING:
    from samediff.compiler.ir.ops import Region

# More elements than this are data, and not a list of axes or sizes.
_MOST_PINNED = 16


class Specialisation(NamedTuple):
    # Equal for all feeds that one program serves.
    key: Hashable
    kinds: list[ValueType]
    sizes: dict[Symbol, int]


def specialise(
    inputs: Sequence[SDVariable],
    values: Sequence[Any],
    pinned: Collection[int],
    fixes_sizes: bool,
    fixes_ones: bool,
) -> Specialisation:
    """Sizes stay dynamic, unless declared or `fixes_sizes`. The `pinned` inputs become constants.

    With `fixes_ones`, so does each size that is 1.

    A name in a file does not prove that two sizes are equal, but when they also are, they share
    a symbol here. A run in which they differ gets a program of its own.
    """
    symbols: dict[Hashable, tuple[int, Symbol]] = {}
    sizes: dict[Symbol, int] = {}
    kinds: list[ValueType] = []
    key: list[Hashable] = []
    for position, (x, value) in enumerate(zip(inputs, values)):
        if position in pinned or not isinstance(x.type, TensorType):
            kinds.append(TensorType.of(value.copy()) if position in pinned else x.type)
            key.append(kinds[-1])
            continue
        if fixes_sizes:
            kinds.append(TensorType(x.dtype, value.shape))
            key.append(kinds[-1])
            continue
        shape: list[Size] = []
        for axis, found in enumerate(value.shape):
            declared = None if x.shape is None else x.shape[axis]
            if isinstance(declared, int):
                shape.append(declared)
                continue
            if fixes_ones and found == 1:
                shape.append(1)
                key.append(None)
                continue
            symbol = as_symbol(declared)
            name = symbol.name if symbol else "?"
            identity = (name, found) if name != "?" else symbol or (position, axis)
            number, symbol = symbols.setdefault(identity, (len(symbols), Symbol(name)))
            sizes[symbol] = found
            shape.append(symbol.size)
            key.append(number)
        kinds.append(TensorType(x.dtype, tuple(shape)))
        key.append((value.ndim,))
    return Specialisation(tuple(key), kinds, sizes)


class SizePattern:
    """Finds the sizes of other feeds with the same specialisation, far sooner than `specialise`.

    A decoder's cache gives it new sizes on every run.
    """

    def __init__(self, specialisation: Specialisation) -> None:
        shapes = [cast(TensorType, kind).dims for kind in specialisation.kinds]
        flat = [as_symbol(size) or size for shape in shapes for size in shape]
        symbols, self._ranks = list(specialisation.sizes), list(map(len, shapes))
        self._fixed = [size for size in flat if isinstance(size, int)]
        self._firsts = list(map(flat.index, symbols))
        self._sources = list(map([*symbols, *self._fixed].index, flat))
        self._names = [symbol if symbol.name == "?" else symbol.name for symbol in symbols]

    def sizes_of(self, shapes: Sequence[tuple[int, ...]]) -> list[int] | None:
        """A number for each symbol, if the shapes fit."""
        if list(map(len, shapes)) != self._ranks:
            return None
        flat = list(itertools.chain.from_iterable(shapes))
        sizes = [flat[first] for first in self._firsts]
        fits = flat == list(map((sizes + self._fixed).__getitem__, self._sources))
        # Sizes of one name that have become equal share a symbol in another program.
        return sizes if fits and len(set(zip(self._names, sizes))) == len(sizes) else None


class Pinnable(frozenset[int]):
    """The fed integers, such as axes, that keep ranks unknown or composites in one piece."""

    def among(self, values: Sequence[Any]) -> set[int]:
        """Those that are small enough to pin."""
        return {i for i in self if values[i].ndim <= 1 and values[i].size <= _MOST_PINNED}


def pinnable_inputs(region: Region) -> Pinnable:
    stuck = [
        node
        for node in region.graph.nodes
        if isinstance(node.op, CompositeOp)
        or any(isinstance(y.type, TensorType) and y.shape is None for y in node.outputs)
    ]
    pending, seen = [x for node in stuck for x in node.inputs], set()
    while pending:
        x = pending.pop()
        if x not in seen and isinstance(x.type, TensorType) and x.dtype.kind in "iub":
            seen.add(x)
            pending += (
                x.producer.inputs if x.producer and not hasattr(x.producer.op, "regions") else ()
            )
    return Pinnable(position for position, x in enumerate(region.parameters) if x in seen)
