"""How large and how deep a model may be. docs/safety.md states these limits to users."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from samediff.core.errors import FileError, ShapeError, UnsupportedError
from samediff.core.sizes import LONGEST_AXIS, Shape, SizeExpr

MOST_AXES = 64  # NumPy's own limit
MOST_ELEMENTS = 2**56  # so that a count of bytes fits in 64 bits
MOST_OUTPUTS = 2**17  # of one node

# A symbolic size is a sum of products. Each node may square it, or add a symbol to it.
MOST_FACTORS = 64
MOST_SUMMANDS = 1024

# Inference computes only tensors this small: enough for the pads of the highest rank.
MOST_KNOWN_ELEMENTS = 2 * MOST_AXES
MOST_FOLDED_CHARACTERS = 4096

# Of branches, loops and calls in a file. Passes recurse once for each level.
DEEPEST_NESTING = 32
# Inference goes through a loop's body several times, and through an inner one as often each time.
DEEPEST_LOOPS = 4
# Of a decision tree. Reading one takes a pass over its splits for each level.
DEEPEST_TREE = 2**13

# Weights hardly compress and functions are called once a layer, so no real model grows this many
# times over as it is unpacked. Small files are let off.
MOST_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 2**28
ALWAYS_ALLOWED_NODES = 2**17


def require_possible(shape: Shape) -> None:
    """Refuse a shape that no tensor can have."""
    if len(shape) > MOST_AXES:
        raise ShapeError(f"a tensor would have {len(shape)} axes, and the limit is {MOST_AXES}.")
    fixed = [size for size in shape if not isinstance(size, SizeExpr)]
    if fixed and (max(fixed) > LONGEST_AXIS or math.prod(filter(None, fixed)) > MOST_ELEMENTS):
        raise ShapeError(
            f"a tensor would have the sizes {fixed}, and the limits are {LONGEST_AXIS:,} for an "
            f"axis and {MOST_ELEMENTS:,} in all."
        )
    for terms in (size.terms for size in shape if isinstance(size, SizeExpr)):
        if len(terms) > MOST_SUMMANDS or max(map(len, terms)) > MOST_FACTORS:
            raise ShapeError(
                f"a size would pass the limit of {MOST_SUMMANDS} terms with {MOST_FACTORS} "
                "dynamic dimensions in each. Give the inputs fixed sizes."
            )


def require_output_count(count: int) -> int:
    if not 0 <= count <= MOST_OUTPUTS:
        raise UnsupportedError(f"it has {count:,} outputs, and the limit is {MOST_OUTPUTS:,}.")
    return count


def require_shallow(depth: int, loops: int = 0) -> None:
    """Refuse what lies within `depth` branches, loops and calls, of which `loops` are loops."""
    if depth > DEEPEST_NESTING:
        raise UnsupportedError(
            f"its branches, loops and calls nest more than {DEEPEST_NESTING} deep, which is the "
            "limit. Export it with its functions inlined."
        )
    if loops > DEEPEST_LOOPS:
        raise UnsupportedError(
            f"its loops nest more than {DEEPEST_LOOPS} deep, which is the limit."
        )


def require_modest_inlining(written: int, inlined: int) -> None:
    """Refuse functions that turn a file of `written` nodes into too many."""
    if inlined > (limit := max(ALWAYS_ALLOWED_NODES, MOST_EXPANSION * written)):
        raise UnsupportedError(
            f"calls of its functions turn its {written:,} nodes into more than {limit:,}, which is "
            "the limit. Export it with its functions inlined, or with a loop."
        )


@dataclass
class _Unpacking:
    files: set[Path] = field(default_factory=set)
    stored: int = 0
    unpacked: int = 0


_unpacking: ContextVar[_Unpacking | None] = ContextVar("unpacking", default=None)


@contextmanager
def unpacking() -> Iterator[None]:
    """Within this block, what is unpacked must stay in proportion to the files that are read."""
    token = _unpacking.set(_Unpacking())
    try:
        yield
    finally:
        _unpacking.reset(token)


def count_file(path: Path) -> None:
    if (account := _unpacking.get()) is not None and path not in account.files:
        account.files.add(path)
        account.stored += path.stat().st_size


def count_unpacked(size: int, what: str) -> None:
    """Call this before making `size` bytes that need not take as many in a file."""
    account = _unpacking.get() or _Unpacking()
    account.unpacked += size
    if account.unpacked > (limit := max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * account.stored)):
        raise FileError(
            f"{what} would unpack to {size:,} bytes, and the limit for all of a model of this size "
            f"is {limit:,}. If you trust it, store it in full and without compression."
        )
