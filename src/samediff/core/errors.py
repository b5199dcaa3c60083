"""Every error that samediff raises on purpose."""

import difflib
from collections.abc import Iterable

from samediff.core.text import printable_lines

# Comparing two names takes time in the product of their lengths.
_LONGEST_COMPARED = 200

EDITED = "the graph was edited while this call was under way. Make the call again."


class SameDiffError(Exception):
    """Base of every error raised on purpose.

    The code that finds a fault gives the `reason`; the code that knows the user's names adds
    `where` as the error passes through it.
    """

    def __init__(self, reason: str, where: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.where = where

    def __str__(self) -> str:
        return printable_lines(f"{self.where}: {self.reason}" if self.where else self.reason)


class ArgumentError(SameDiffError, ValueError):
    """An argument or an op's property has a value that makes no sense."""


class ShapeError(SameDiffError, ValueError):
    """Shapes do not fit the op, or each other."""


class DataTypeError(SameDiffError, TypeError):
    """Data types do not fit the op, or each other."""


class UnknownNameError(SameDiffError, LookupError):
    """Nothing has the name that was asked for."""

    @classmethod
    def among(cls, kind: str, name: object, known: Iterable[str]) -> "UnknownNameError":
        """The error for a missing `kind` of thing, offering the names that do exist."""
        names = list(known)
        if len(names) <= 8:
            advice = f"The choices are {quoted(names)}." if names else "There are none."
        elif close := difflib.get_close_matches(str(name)[:_LONGEST_COMPARED], names):
            advice = f"The closest are {quoted(close)}."
        else:
            advice = f"The first of {len(names)} are {quoted(names[:5])}."
        return cls(f"no {kind} is named {name!r}. {advice}")


class FeedError(SameDiffError, ValueError):
    """A feed is missing, or is no array."""


class IndexRangeError(SameDiffError, IndexError):
    """An index lies outside its axis."""


class GraphError(SameDiffError):
    """A change would leave the graph malformed."""


class GradientError(SameDiffError):
    """A gradient was asked for that does not exist."""


class FileError(SameDiffError):
    """A file is missing, damaged, or not what its name says."""


class UnsupportedError(SameDiffError):
    """The request is well formed, but samediff cannot do it."""


class OutOfMemoryError(SameDiffError, MemoryError):
    """A tensor is larger than the memory that can be had."""


class NotKnownYetError(SameDiffError):
    """An op needs a rank, a size or a value that will be known only when the graph runs.

    Inference, differentiation and lowering catch this and put the work off until then.
    """


def quoted(names: Iterable[str]) -> str:
    """Names as a message lists them."""
    return ", ".join(map(repr, names))


def some_quoted(names: Iterable[str], most: int = 8) -> str:
    """The first of names that may be many, with the number of the others."""
    names = list(names)
    return quoted(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")
