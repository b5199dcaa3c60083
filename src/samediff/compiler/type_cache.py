"""The types of a file's nodes in the disk cache, so that loading it again needs no inference."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
from collections.abc import Sequence
from typing import TypeAlias

from samediff.compiler import pickling
from samediff.compiler.llvm import disk_cache
from samediff.compiler.source import is_source_as_imported, source_digest
from samediff.core.sizes import Atom, FunctionAtom, atoms_in
from samediff.core.types import ValueType, sizes_in

NodeTypes: TypeAlias = Sequence[Sequence[ValueType]]


class TypesEntry:
    """`description` holds all that inference can see of the model, and so decides its `inputs`."""

    def __init__(self, description: bytes, inputs: Sequence[ValueType]) -> None:
        self._outside: list[object] = [*_atoms_of(inputs)]
        self._key: str | None = None
        with contextlib.suppress(OSError):
            if (source := source_digest()) is not None:
                self._key = hashlib.sha256(b"types" + source + description).hexdigest()

    def read(self) -> NodeTypes | None:
        if self._key is None or (content := disk_cache.read(self._key)) is None:
            return None
        kinds: NodeTypes = pickling.loaded(content, self._outside)[1]
        return kinds

    def write(self, kinds: NodeTypes) -> None:
        if self._key is not None and is_source_as_imported():
            # The form of a size depends on which of its atoms is older, so they are made in order.
            atoms = _atoms_of([kind for outputs in kinds for kind in outputs])
            with contextlib.suppress(pickle.PicklingError):
                disk_cache.write(self._key, pickling.dumped((atoms, kinds), self._outside))


def _atoms_of(kinds: Sequence[ValueType]) -> list[Atom]:
    """At any depth, from the oldest."""
    found: set[Atom] = set()
    pending = atoms_in(*(size for kind in kinds for size in sizes_in(kind)))
    while pending:
        if (atom := pending.pop()) not in found:
            found.add(atom)
            pending += atoms_in(*atom.arguments) if isinstance(atom, FunctionAtom) else ()
    return sorted(found, key=lambda atom: atom.serial)
