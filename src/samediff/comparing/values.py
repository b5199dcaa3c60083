"""How far apart two results are."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from samediff.core.dtypes import STRING, Array, as_array, is_float
from samediff.core.text import printable
from samediff.core.types import type_of

# Attention masks add -10,000 or less to scores, and would pass for the tensor's scale.
_MASK = 9e3


@dataclass(frozen=True)
class Tolerance:
    """Floats agree within `absolute + relative * (|a| + typical)`. Other values must be equal.

    `typical` is the mean magnitude in `a`. It spares elements that are small only because larger
    terms cancelled.
    """

    relative: float
    absolute: float


@dataclass(frozen=True)
class Gap:
    """`count` elements of `size` disagree. The `worst` is at an index, with A's and B's values.

    The errors are over the elements that are finite in both. `relative` is that of the L2 norms.
    """

    mismatch: str = ""  # in shape or type
    count: int = 0
    size: int = 0
    largest: float = 0
    relative: float = 0
    not_finite: tuple[int, int] = (0, 0)  # in A and in B, and not the same in the other
    shared_nans: int = 0
    worst: tuple[tuple[int, ...], Any, Any] | None = None

    @property
    def agrees(self) -> bool:
        return not (self.mismatch or self.count)

    @property
    def badness(self) -> tuple[bool, float]:
        return not self.agrees, self.relative


def gap_between(a: Any, b: Any, tolerance: Tolerance) -> Gap:
    """Of arrays, maps, lists of those or None. Numbers of different types are compared by value."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        gaps = [gap_between(x, y, tolerance) for x, y in zip(a, b)]
        return max(gaps, key=lambda gap: gap.badness, default=Gap())
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return gap_between(as_array([*a.values()]), as_array([b[key] for key in a]), tolerance)
    if a is None and b is None:
        return Gap()
    are_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    if not are_arrays or a.shape != b.shape or (a.dtype == STRING) != (b.dtype == STRING):
        return Gap(f"{kind_of(a)} against {kind_of(b)}", relative=math.inf)
    if a.dtype == STRING:
        wrong = np.asarray(a != b)
        return Gap(count=int(wrong.sum()), size=a.size, worst=_worst(wrong, a, b))
    with np.errstate(all="ignore"):
        return _numeric_gap(a, b, tolerance)


def is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return is_finite(as_array([*value.values()]))
    if isinstance(value, list):
        return all(map(is_finite, value))
    return value is None or not is_float(value.dtype) or bool(np.isfinite(value).all())


def kind_of(value: Any) -> str:
    if isinstance(value, dict):
        return f"a map from {printable([*value]):.60}"
    return f"a list of {len(value)}" if isinstance(value, list) else str(type_of(value, 0))


def layouts_of(b: Any, a: Any) -> Iterator[Any]:
    """`b` in each way that gives it the shape of `a`: reshaped, or with its channels moved."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        yield b
    elif a.size == b.size:
        yield b.reshape(a.shape)
        # Where the shapes are equal, a matrix that is transposed is more likely a fault.
        if b.ndim > 3 or (b.ndim == 3 and a.shape != b.shape):
            moved = np.moveaxis(b, 1, -1), np.moveaxis(b, -1, 1)
            yield from (view for view in moved if view.shape == a.shape)


def closest_gap(a: Any, b: Any, tolerance: Tolerance) -> Gap:
    """With `b` in the layout that is most like `a`."""
    gaps = [gap_between(a, view, tolerance) for view in layouts_of(b, a)]
    return min(gaps, key=lambda gap: gap.badness) if gaps else gap_between(a, b, tolerance)


def _numeric_gap(a: Array, b: Array, tolerance: Tolerance) -> Gap:
    x, y = (v.astype(np.complex128 if v.dtype.kind == "c" else np.float64).ravel() for v in (a, b))
    finite = np.isfinite(x) & np.isfinite(y)
    nans = np.isnan(x) & np.isnan(y)
    odd = ~(finite | nans | (x == y))
    errors, sizes = np.where(finite, np.abs(x - y), 0), np.where(finite, np.abs(x), 0)
    usual = sizes[(sizes > 0) & (sizes < _MASK)]
    if any(is_float(v.dtype) or v.dtype.kind == "c" for v in (a, b)):
        typical = usual.mean() if usual.size else 0
        wrong = odd | (errors > tolerance.absolute + tolerance.relative * (sizes + typical))
    else:
        wrong = (a != b).ravel()  # float64 does not hold every int64
    largest = float(errors.max(initial=0))
    scale = max(largest, sizes.max(initial=0))  # so that no square overflows
    ranks = np.where(odd, np.inf, np.where(wrong, 1 + errors / (largest or 1), 0))
    return Gap(
        count=int(wrong.sum()),
        size=a.size,
        largest=largest,
        relative=largest and float(np.linalg.norm(errors / scale) / np.linalg.norm(sizes / scale)),
        not_finite=(int((odd & ~np.isfinite(x)).sum()), int((odd & ~np.isfinite(y)).sum())),
        shared_nans=int(nans.sum()),
        worst=_worst(ranks.reshape(a.shape), a, b),
    )


def _worst(ranks: Array, a: Array, b: Array) -> tuple[tuple[int, ...], Any, Any] | None:
    if not ranks.any():
        return None
    index = tuple(map(int, np.unravel_index(ranks.argmax(), ranks.shape)))
    return index, a[index], b[index]
