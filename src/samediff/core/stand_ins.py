"""Symbols that stand in for parts of sizes, so that what is worked out for them serves again."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from samediff.core.sizes import LONGEST_AXIS, Atom, Bounds, FunctionAtom, Symbol, atoms_in

# Sizes that meet in one op seldom lie further apart in a network than so many calls.
_MOST_OPENED = 16
# An upper bound above this says nothing useful, and would keep similar layers apart.
_LEAST_VAGUE = 2**24


def stand_ins_for(sizes: Iterable[object]) -> dict[Atom, Symbol]:
    """Symbols for the largest atoms that the sizes are made of, no two of which are related.

    Sizes of the same form get the same symbols. There are none if the relations lie too deep.
    """
    atoms = dict.fromkeys(atoms_in(*sizes))
    for _ in range(_MOST_OPENED):
        if (call := _latest_related(atoms)) is None:
            return {atom: _stand_in_for(atom, position) for position, atom in enumerate(atoms)}
        del atoms[call]
        atoms.update(dict.fromkeys(atoms_in(*call.arguments)))
    return {}


def _latest_related(atoms: Iterable[Atom]) -> FunctionAtom | None:
    """Of the calls that share a symbol with another atom, the one that no other lies around."""
    seen: set[Symbol] = set()
    shared: set[Symbol] = set()
    for atom in atoms:
        shared |= seen & atom.symbols
        seen |= atom.symbols
    calls = (atom for atom in atoms if isinstance(atom, FunctionAtom) and shared & atom.symbols)
    return max(calls, key=lambda call: call.serial, default=None)


def _stand_in_for(atom: Atom, position: int) -> Symbol:
    low, high = atom.bounds
    high = LONGEST_AXIS if _LEAST_VAGUE < high < LONGEST_AXIS else high
    name = atom.name if isinstance(atom, Symbol) else "?"
    return _stand_in(position, name, any(symbol.signed for symbol in atom.symbols), (low, high))


@functools.lru_cache(maxsize=4096)
def _stand_in(position: int, name: str, signed: bool, bounds: Bounds) -> Symbol:
    symbol = Symbol(name, signed)
    symbol.bounds = bounds
    return symbol
