"""Conditions on sizes: refused if false, dropped if proved, and otherwise left for run time."""

from collections.abc import Sequence
from contextvars import ContextVar

from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape, Size, SizeExpr, bounds, broadcast, is_nonnegative, maximum

_pending: ContextVar[list[Size] | None] = ContextVar("pending checks", default=None)


class collecting_checks:
    """Append to `checks` each size that inference needs to be non-negative but cannot prove so."""

    def __init__(self, checks: list[Size] | None) -> None:
        self._checks = checks

    def __enter__(self) -> None:
        self._token = _pending.set(self._checks)

    def __exit__(self, *_: object) -> None:
        _pending.reset(self._token)


def may_be_nonnegative(size: Size) -> bool:
    """False if `size` is certainly negative. Where that is open, a run will check it."""
    if bounds(size)[1] < 0:
        return False
    if (checks := _pending.get()) is not None and not is_nonnegative(size):
        checks.append(size)
    return True


class Assumption(SizeExpr):
    """A check that inference relied on. Sizes that fail it are valid, but need another program."""


def assume_nonnegative(size: Size) -> None:
    """Go on as if `size >= 0`, as it is for all usual sizes, so that expressions stay simple."""
    checks = _pending.get()
    if checks is not None and isinstance(size, SizeExpr) and not is_nonnegative(size):
        checks.append(Assumption(size.terms))


def assume_nonzero(size: Size) -> None:
    assume_nonnegative((size if is_nonnegative(size) else maximum(size, -size)) - 1)


def may_be_equal(a: Size, b: Size) -> bool:
    """False if the sizes certainly differ. Where that is open, a run will check it."""
    return a == b or (may_be_nonnegative(a - b) and may_be_nonnegative(b - a))


def assumed_equal(a: Size, b: Size) -> bool:
    """False if the sizes certainly differ. Where that is open, go on as if they were equal."""
    if bounds(a - b)[1] < 0 or bounds(b - a)[1] < 0:
        return False
    assume_nonnegative(a - b)
    assume_nonnegative(b - a)
    return True


def may_stretch(size: Size, target: Size) -> bool:
    """False if `size` is certainly neither 1 nor `target`."""
    if size == 1 or size == target:
        return True
    if isinstance(size, int):
        return may_be_equal(size, target)
    return may_be_equal((size - 1) * (size - target), 0)


def simplest(*equal_sizes: Size) -> Size:
    """Of sizes that must be equal, the one that says most."""
    return next((size for size in equal_sizes if isinstance(size, int)), equal_sizes[0])


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting rule."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for axis, sizes in enumerate(zip(*((1,) * (rank - len(s)) + s for s in shapes))):
        result.append(broadcast(*sizes))
        if not all(may_stretch(size, result[-1]) for size in sizes):
            raise ShapeError(
                f"shapes {' and '.join(map(shape_text, shapes))} do not broadcast: axis "
                f"{axis - rank} has sizes {' and '.join(map(str, sizes))}, but needs one, or 1."
            )
    return tuple(result)


def shape_text(shape: Sequence[object] | None) -> str:
    """A shape as messages show it."""
    return (
        "[...]" if shape is None else f"[{', '.join('?' if s is None else str(s) for s in shape)}]"
    )
