"""Constants that come from a formula, known by their values, where no op declares them settings."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from samediff.core.dtypes import FLOAT32, Array
from samediff.graph.variable import SDVariable
from samediff.ops.widening import float_limits


def computed_tables(arrays: Mapping[SDVariable, Array]) -> set[SDVariable]:
    """Windows, and sines with their cosines: rotary and positional tables, and Fourier bases."""
    found = {x for x, array in arrays.items() if _is_window(array.squeeze())}
    squeezed = ((x, array.squeeze()) for x, array in arrays.items())
    tables = {x: array.reshape(len(array), -1) for x, array in squeezed if array.ndim > 1}
    for x, table in tables.items():
        half = table.shape[1] // 2
        halves = (table[:, ::2], table[:, 1::2]), (table[:, :half], table[:, half:])
        if any(_are_waves(a, b) or _are_waves(b, a) for a, b in halves):
            found.add(x)
        elif not table[0].any():
            found.update(*((x, y) for y, other in tables.items() if _are_waves(table, other)))
    return found


def is_ladder(array: Array) -> bool:
    """Whether it only rises or only falls, as fixed frequencies do. Repeats do not count."""
    steps = np.diff([*dict.fromkeys(array.astype(FLOAT32).flat)])
    return steps.size > 0 and bool((steps > 0).all() or (steps < 0).all())


def _are_waves(sines: Array, cosines: Array) -> bool:
    """The sines start at 0, and each column keeps its amplitude from row to row."""
    if sines.shape != cosines.shape or sines[0].any() or not cosines[0].any():
        return False
    first = np.square(cosines[0].astype(FLOAT32))

    def keep_amplitude(rows: int) -> bool:
        power = np.square(sines[:rows].astype(FLOAT32)) + np.square(cosines[:rows].astype(FLOAT32))
        return np.allclose(power, first, 0, _tolerance(sines) * first.max())

    return keep_amplitude(2) and keep_amplitude(len(sines)) and bool(sines.any())


def _is_window(array: Array) -> bool:
    """Hann's and its kin rise to 1 and fall in a mirror image, which may lack its last element."""
    if array.ndim != 1 or array.size < 8:
        return False
    values, tolerance = array.astype(FLOAT32), _tolerance(array)
    rises = (np.diff(values[: array.size // 2]) > -tolerance).all() and abs(values[0]) < 0.5
    mirrors = any(np.allclose(x, x[::-1], 0, tolerance) for x in (values, values[1:]))
    return bool(rises and mirrors and 0.5 < values.max() <= 1 + tolerance)


def _tolerance(array: Array) -> float:
    return max(1e-4, 4 * float(float_limits(array.dtype).eps))
