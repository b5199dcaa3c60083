"""Winograd's filtering of three taps in integers, where it is exact.

Transformed inputs and weights fit an int16. The products are summed modulo 2**32, and transform
back to a multiple of the true result, which is then divided out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from samediff.compiler.cpu.winograd.toom_cook import Filtering
from samediff.compiler.llvm.values import Value

# The points, as numerators and denominators, by the number of outputs. With two of them even, two
# odd and two the reciprocals of even numbers, the multiple has one factor of 2, and costs one bit.
_POINTS = {
    2: ((0, 1), (1, 1), (-1, 1), (1, 0)),
    4: ((0, 1), (1, 1), (-1, 1), (-2, 1), (1, 2), (1, 0)),
}


class Matrices(NamedTuple):
    # [point, input], [point, tap] and [output, point].
    inputs: list[list[int]]
    filters: list[list[int]]
    outputs: list[list[int]]
    multiple: int


@functools.cache
def matrices(filtering: Filtering) -> Matrices:
    if filtering.taps == 1:
        return Matrices([[1]], [[1]], [[1]], 1)
    points = _POINTS[filtering.outputs]

    def powers(count: int) -> list[list[int]]:
        return [[p**i * q ** (count - 1 - i) for i in range(count)] for p, q in points]

    # For each point, the polynomial that vanishes at all the others, and its value there.
    inputs = [
        functools.reduce(
            np.convolve, np.array([(-p, q) for p, q in points if (p, q) != point])
        ).tolist()
        for point in points
    ]
    values = [int(np.dot(row, at)) for row, at in zip(inputs, powers(len(points)))]
    multiple = math.lcm(*values)
    scaled = [[multiple // v * x for x in row] for v, row in zip(values, powers(filtering.outputs))]
    return Matrices(inputs, powers(filtering.taps), np.transpose(scaled).tolist(), multiple)


def is_exact(filterings: Sequence[Filtering], channels: int) -> bool:
    """Whether no codes and no zero points can make anything overflow."""
    rows = [np.array(matrices(filtering).inputs) for filtering in filterings]
    inputs = functools.reduce(np.kron, rows)
    filters = functools.reduce(np.kron, [np.array(matrices(f).filters) for f in filterings])
    # Codes span 255, so a row that sums to 0 grows them only by its positive half.
    growth = max(np.maximum(inputs, 0).sum(1).max(), -np.minimum(inputs, 0).sum(1).min())
    largest = channels * math.prod(filtering.taps for filtering in filterings) * 255**2
    fits = max(growth, abs(filters).sum(1).max()) * 255 < 2**15
    return bool(fits and largest << _lost_bits(filterings) < 2**31)


def _lost_bits(filterings: Sequence[Filtering]) -> int:
    return sum(filtering.taps > 1 for filtering in filterings)


def divided(filterings: Sequence[Filtering], result: Value) -> Value:
    """The true result. An odd factor has an inverse modulo 2**32."""
    bits = _lost_bits(filterings)
    odd = math.prod(matrices(filtering).multiple for filtering in filterings) >> bits
    return result * ((pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31) >> bits


def applied(matrix: Sequence[Sequence[int]], line: Sequence[Value]) -> list[Value]:
    """Terms with equal weights are added first, and the builder writes equal sums only once."""
    results = []
    for row in matrix:
        total = None
        for size in sorted({abs(weight) for weight in row} - {0}):
            (sign, first), *others = [(w // size, x) for w, x in zip(row, line) if abs(w) == size]
            for other_sign, x in others:
                first = first + x if other_sign == sign else first - x
            if total is None:
                total = first * (size * sign)
            else:
                total = total + first * size if sign > 0 else total - first * size
        results.append(cast(Value, total))
    return results
