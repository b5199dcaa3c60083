"""Chooses among things by their names, as `match=` does."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from samediff.core.errors import ArgumentError, UnknownNameError

T = TypeVar("T")


def fits(name: str, glob: str) -> bool:
    """A name fits itself, whatever brackets it has."""
    return name == glob or fnmatch.fnmatchcase(name, glob)


def matching(
    names: Mapping[T, Sequence[str]], match: str | Iterable[str] | None, kind: str
) -> list[T]:
    """The things that have a name which is in `match`, or fits a glob in it. None fits all."""
    if match is None:
        return list(names)
    chosen: set[T] = set()
    for pattern in [match] if isinstance(match, str) or not isinstance(match, Iterable) else match:
        if not isinstance(pattern, str):
            raise ArgumentError(f"match takes globs, such as 'encoder.*', not {pattern!r}.")
        fitting = {thing for thing, own in names.items() if any(fits(x, pattern) for x in own)}
        if not fitting:
            known = dict.fromkeys(name for own in names.values() for name in own)
            raise UnknownNameError.among(kind, pattern, known)
        chosen |= fitting
    return [thing for thing in names if thing in chosen]
