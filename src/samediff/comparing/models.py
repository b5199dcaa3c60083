"""Runs two models on the same inputs, and compares them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from samediff.comparing.divergence import (
    Divergence,
    Pair,
    Trace,
    differing_namesakes,
    first_divergence,
)
from samediff.comparing.signatures import Feeds, counterparts
from samediff.comparing.values import (
    Gap,
    Tolerance,
    closest_gap,
    gap_between,
    is_finite,
    kind_of,
)
from samediff.core.dtypes import is_float
from samediff.graph.graph import Graph, sources_of
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable


@dataclass(frozen=True)
class Comparison:
    """The outputs decide whether the models agree. If they do, `divergence` is one that dies out.

    `weights` are those that differ among the ones that the diverging nodes read. `not_finite`
    holds each model's first tensor with a NaN or an infinity, if an output differs by those.
    """

    outputs: list[Pair]
    lone_outputs: tuple[list[SDVariable], list[SDVariable]]
    divergence: Divergence | None
    weights: list[Pair]
    not_finite: tuple[SDVariable | None, SDVariable | None]

    @property
    def agrees(self) -> bool:
        return not any(self.lone_outputs) and all(pair.gap.agrees for pair in self.outputs)


def compare(
    a: Graph, b: Graph, feeds: tuple[Feeds, Feeds], tolerance: Tolerance, any_type: bool = False
) -> Comparison:
    """Outputs of different data types differ, unless `any_type`."""
    with located("running A"):
        ours = a.output(feeds[0])
        left = Trace(a, feeds[0], ours)
    with located("running B"):
        theirs = b.output(feeds[1])
        right = Trace(b, feeds[1], theirs)

    def gap(x: SDVariable, y: SDVariable) -> Gap:
        return _output_gap(ours[x.name], theirs[y.name], tolerance, any_type)

    partners = counterparts(a.outputs, b.outputs, lambda x, y: gap(x, y).agrees)
    outputs = [Pair(x, y, gap(x, y)) for x, y in partners.items()]
    lone = (
        [x for x in a.outputs if x not in partners],
        [y for y in b.outputs if y not in partners.values()],
    )
    divergence: Divergence | None
    if differing := [pair for pair in outputs if not pair.gap.agrees]:
        divergence = first_divergence(left, right, differing, tolerance)
    else:
        inner = differing_namesakes(left, right, tolerance)
        astray = (p for p in inner if not right.holds(left.values[p.a], tolerance))
        divergence = next((Divergence.at(pair, left, right) for pair in astray), None)
    first_a, first_b = (
        _first_not_finite(trace) if any(p.gap.not_finite[side] for p in outputs) else None
        for side, trace in enumerate((left, right))
    )
    weights = _differing_weights(divergence.pair, left, right, tolerance) if divergence else []
    return Comparison(outputs, lone, divergence, weights, (first_a, first_b))


def has_narrow_floats(graph: Graph) -> bool:
    return any(is_float(x.dtype) and x.dtype.itemsize < 4 for x in graph.variables)


def _output_gap(a: Any, b: Any, tolerance: Tolerance, any_type: bool) -> Gap:
    """Where the shapes differ, it still tells whether the values do."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return gap_between(a, b, tolerance)
    gap = (gap_between if a.shape == b.shape else closest_gap)(a, b, tolerance)
    if a.shape == b.shape and (any_type or a.dtype == b.dtype):
        return gap
    return dataclasses.replace(gap, mismatch=f"{kind_of(a)} against {kind_of(b)}")


def _first_not_finite(trace: Trace) -> SDVariable | None:
    """The first on the way to an output, and so not a mask's infinities, which a softmax ends."""
    spoilt = {x for x, value in trace.values.items() if not is_finite(value)}
    reached = {x for x in spoilt if x in x.graph.outputs}
    for x in reversed(trace.values):
        if x in reached:
            reached.update(spoilt.intersection(trace.parents(x)))
    return next((x for x in trace.values if x in reached), None)


def _differing_weights(pair: Pair, a: Trace, b: Trace, tolerance: Tolerance) -> list[Pair]:
    """Only of equal ops: others may lay the same weights out differently."""
    first, second = pair.a.producer, pair.b.producer
    if first is None or second is None or first.op != second.op:
        return []
    ours, theirs = (
        sources_of([x for x in node.inputs if x not in trace.values])
        for node, trace in ((first, a), (second, b))
    )
    pairs = (Pair(x, y, gap_between(x.value, y.value, tolerance)) for x, y in zip(ours, theirs))
    return [p for p in pairs if not p.gap.agrees] if len(ours) == len(theirs) else []
