"""Winograd's minimal filtering along one axis: m outputs of r taps from m + r - 1 products.

Data and filter are evaluated at 0, at pairs of opposite points and at infinity, multiplied there,
and interpolated back (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from samediff.compiler.llvm.values import Value
from samediff.core.dtypes import Array
from samediff.core.frozen import frozen

# What is transformed: inputs and output gradients go to the points. Outputs, and the gradients of
# filters, come from there.
Stage: TypeAlias = Literal["inputs", "outputs", "gradients", "filters"]

# The positive points, by the number of products. Of those that are exact in binary, these lose the
# fewest digits.
_POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
# The numbers of the points whose products tell how large a patch is. Each input reaches an end, or
# else all inner points. So one of those does for all, unless it is a simple number at which even
# images and simple filters vanish. The outer ones would exaggerate.
_TELLING_POINTS = {1: (0,), 4: (0, 1, 2, 3), 6: (0, 1, 5), 8: (0, 1, 3, 4, 7)}
# Eight products lose a bit more along each axis than six, which only a long filter repays.
_LONG_FILTER = 4


@frozen
class Filtering:
    outputs: int
    taps: int

    @classmethod
    def longest(cls, taps: int, most_products: int) -> Filtering | None:
        """The form with the most outputs, if there is one. A single tap needs no transform."""
        if taps == 1:
            return cls(1, 1)
        most_products = most_products if taps >= _LONG_FILTER else min(most_products, 6)
        return cls(most_products + 1 - taps, taps) if taps < most_products else None

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def _points(self) -> list[float]:
        return [0.0, *(sign * point for point in _POINTS[self.products] for sign in (1, -1))]

    @property
    def telling_points(self) -> Sequence[int]:
        return _TELLING_POINTS[self.products]

    def filter_matrix(self) -> Array:
        """[products, taps]: the filter at each point, over that point's Lagrange denominator."""
        if self.taps == 1:
            return np.ones((1, 1))
        points = np.array(self._points)
        denominators = [np.prod(point - points[points != point]) for point in points]
        finite = np.vander(points, self.taps, increasing=True) / np.array(denominators)[:, None]
        return np.vstack([finite, np.eye(self.taps)[-1]])

    def _input_matrix(self) -> Array:
        """[products, products]: the polynomial that vanishes at all the other points."""
        if self.taps == 1:
            return np.ones((1, 1))
        rows = [[p for p in self._points if p != point] for point in (*self._points, None)]
        return np.array([np.append(np.poly(roots)[::-1], 0)[: self.products] for roots in rows])

    def _output_matrix(self) -> Array:
        """[products, outputs]: the powers of each point."""
        if self.taps == 1:
            return np.ones((1, 1))
        powers = np.vander(self._points, self.outputs, increasing=True)
        return np.vstack([powers, np.eye(self.outputs)[-1]])

    def _gains(self, stage: Stage) -> Array:
        other = self.filter_matrix() if stage == "outputs" else self._output_matrix()
        norms = np.linalg.norm(self._input_matrix(), axis=1) * np.linalg.norm(other, axis=1)
        return np.asarray(norms / np.sqrt(other.shape[1]))

    def gain(self, stage: Stage) -> float:
        """On white noise, how much larger than the results of `stage` the telling products are."""
        return float(self._gains(stage)[[*self.telling_points]].max())

    def error_growth(self, stage: Stage) -> float:
        """Likewise, how much larger a result's rounding error is than that of a direct sum."""
        back = self._output_matrix() if stage == "outputs" else self.filter_matrix()
        return float(np.linalg.norm(back * self._gains(stage)[:, None], axis=0).max())

    def inputs_of(self, stage: Stage) -> int:
        return self.outputs if stage == "gradients" else self.products

    def apply(self, stage: Stage, line: Sequence[Value]) -> list[Value]:
        if self.taps == 1:
            return list(line)
        if stage == "filters":
            rows = (zip(weights.tolist(), line) for weights in self.filter_matrix().T)
            return [_combination([term for term in row if term[0]]) for row in rows]
        forms = {"inputs": self._spread, "outputs": self._collect, "gradients": self._evaluate}
        return forms[stage](line)

    def _evaluate(self, gradients: Sequence[Value]) -> list[Value]:
        """The adjoint of `_collect`."""
        results = [gradients[0]]
        for point in _POINTS[self.products]:
            terms = [(point**power, x) for power, x in enumerate(gradients)]
            even, odd = _combination(terms[::2]), _combination(terms[1::2])
            results += [even + odd, even - odd]
        return [*results, gradients[-1]]

    def _spread(self, data: Sequence[Value]) -> list[Value]:
        """What to multiply the transformed filter by, from `products` neighbouring inputs."""
        results = []
        for row in self._input_matrix().tolist():
            # Opposite points share the even and the odd part, which the builder writes only once.
            weights = list(zip(row, data))
            parts = [[term for term in weights[start::2] if term[0]][::-1] for start in (0, 1)]
            sums = [(p[0][0], _combination([(w / p[0][0], x) for w, x in p])) for p in parts if p]
            results.append(_combination(sums))
        return results

    def _collect(self, products: Sequence[Value]) -> list[Value]:
        """The outputs, from the products."""
        at_zero, *paired, at_infinity = products
        results = []
        for power in range(self.outputs):
            join = operator.sub if power % 2 else operator.add
            pairs = map(join, paired[::2], paired[1::2])
            terms = [(point**power, pair) for point, pair in zip(_POINTS[self.products], pairs)]
            ends = [at_zero] * (power == 0) + [at_infinity] * (power == self.outputs - 1)
            results.append(_combination([(1.0, end) for end in ends] + terms))
        return results


def _combination(terms: Sequence[tuple[float, Value]]) -> Value:
    def add(total: Value, term: tuple[float, Value]) -> Value:
        weight, x = term
        return total + x if weight == 1 else x.multiply_add(weight, total)

    (weight, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    return functools.reduce(add, others, first * weight)
