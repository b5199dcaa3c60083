"""Checks a gradient against central differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, GradientError
from samediff.graph.variable import SDVariable


@dataclass(frozen=True)
class Tolerance:
    """How far to step, what counts as a mismatch, and how many elements to try."""

    step: float
    max_relative_error: float
    min_absolute_error: float
    max_elements: int | None

    def __post_init__(self) -> None:
        if not self.step > 0 or (self.max_elements is not None and self.max_elements < 1):
            raise ArgumentError(f"step and max_elements must be positive, but found {self}.")

    def accepts(self, a: float, b: float) -> bool:
        limit = max(self.min_absolute_error, self.max_relative_error * (abs(a) + abs(b)))
        return abs(a - b) <= limit < np.inf


def require_close_gradients(
    x: SDVariable,
    gradient: Array,
    losses: Sequence[SDVariable],
    feeds: Mapping[str, Any],
    tolerance: Tolerance,
) -> None:
    """`x` is a placeholder or a stored value, which is changed meanwhile and then put back."""
    if x.producer is not None:
        raise GradientError(f"{x.name!r} is computed, so it cannot be nudged. Check its inputs.")
    start = x.eval(feeds)

    def loss_at(value: Array) -> float:
        if x.weight is not None:
            x.value = value
        results = x.graph.output(feeds if x.weight else {**feeds, x.name: value}, losses)
        return float(sum(results[loss.name].sum() for loss in losses))

    count = min(start.size, tolerance.max_elements or start.size)
    for element in np.sort(np.random.default_rng(0).choice(start.size, count, replace=False)):
        nudge = np.zeros_like(start)
        nudge.flat[element] = tolerance.step
        derivative = (loss_at(start + nudge) - loss_at(start - nudge)) / (2 * tolerance.step)
        if not tolerance.accepts(found := float(gradient.flat[element]), derivative):
            index = list(map(int, np.unravel_index(element, start.shape)))
            raise GradientError(
                f"the gradient of {x.name!r} at {index} is {found:.9g}, but central differences "
                f"give {derivative:.9g}. Look at `do_diff`, or for a kink within a step of there."
            )
    if x.weight is not None:
        x.value = start
