"""Traces outputs that differ back to the first tensors that do.

Names need not match, and nor need nodes: one model may fuse what the other spells out. So a tensor
is *sound* if the other model holds its value anywhere, and the search runs from the outputs back to
the sound ones. What lies between is *astray*, and begins with the fault.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samediff.comparing.signatures import bare
from samediff.comparing.values import Gap, Tolerance, closest_gap, gap_between, kind_of, layouts_of
from samediff.core.dtypes import STRING, Array
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.variable import SDVariable

# How many tensors of each model are tried as a pair: enough for any one layer, spelled out.
_NEAREST = 40
_SAMPLE = 2048
_MUCH_CLOSER = 4


@dataclass(frozen=True)
class Pair:
    a: SDVariable
    b: SDVariable
    gap: Gap


class Trace:
    """One model's inputs and all that it computes from them, in order, with the values."""

    def __init__(self, graph: Graph, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        found = {graph[name]: None for name in feeds}
        for node in nodes_needed_for(graph.outputs):
            if any(x in found for x in node.inputs):
                found.update(dict.fromkeys(node.outputs))
        tensors = list(found | dict.fromkeys(graph.outputs))
        # A run that hands out every tensor fuses no kernels, so the outputs are the plain run's.
        results = {**graph.output(feeds, tensors), **outputs}
        self.values: dict[SDVariable, Any] = {x: results[x.name] for x in tensors}
        self.named = {bare(x.name): x for x in tensors}

    def namesake(self, x: SDVariable) -> SDVariable | None:
        return self.named.get(bare(x.name))

    def parents(self, x: SDVariable) -> list[SDVariable]:
        return [y for y in x.producer.inputs if y in self.values] if x.producer else []

    def holds(self, value: Any, tolerance: Tolerance) -> bool:
        if not isinstance(value, np.ndarray):
            others = (v for v in self.values.values() if not isinstance(v, np.ndarray))
            return any(gap_between(value, other, tolerance).agrees for other in others)
        norm = _norm(value)
        return any(
            gap_between(value, view, tolerance).agrees
            for other, other_norm in self._by_size.get(value.size, ())
            if abs(norm - other_norm) <= 2 * tolerance.relative * norm + tolerance.absolute
            for view in layouts_of(other, value)
        )

    @functools.cached_property
    def _by_size(self) -> dict[int, list[tuple[Array, float]]]:
        groups: dict[int, list[tuple[Array, float]]] = {}
        for value in self.values.values():
            if isinstance(value, np.ndarray):
                groups.setdefault(value.size, []).append((value, _norm(value)))
        return groups

    def astray(
        self, outputs: Iterable[SDVariable], other: Trace, tolerance: Tolerance
    ) -> list[SDVariable]:
        """These outputs, and what leads to them from sound tensors, in order."""
        found = set(outputs)
        seen, pending = set(found), list(found)
        while pending:
            for x in set(self.parents(pending.pop())) - seen:
                seen.add(x)
                if x.producer is not None and not other.holds(self.values[x], tolerance):
                    found.add(x)
                    pending.append(x)
        return [x for x in self.values if x in found]

    def leading_to(self, x: SDVariable, among: Sequence[SDVariable]) -> list[SDVariable]:
        found = {x}
        for y in reversed(among):
            if y in found:
                found.update(self.parents(y))
        return [y for y in among if y in found and y is not x]


@dataclass(frozen=True)
class Divergence:
    """The first pair that differs. `unpaired` leads up to it in A and in B, with no counterpart."""

    pair: Pair
    kinds: tuple[str, str]
    unpaired: tuple[Sequence[SDVariable], Sequence[SDVariable]]

    @classmethod
    def at(
        cls,
        pair: Pair,
        a: Trace,
        b: Trace,
        astray: tuple[Sequence[SDVariable], Sequence[SDVariable]] = ((), ()),
    ) -> Divergence:
        kinds = kind_of(a.values[pair.a]), kind_of(b.values[pair.b])
        return cls(pair, kinds, (a.leading_to(pair.a, astray[0]), b.leading_to(pair.b, astray[1])))


def first_divergence(
    a: Trace, b: Trace, outputs: Sequence[Pair], tolerance: Tolerance
) -> Divergence:
    """Where the `outputs`, which differ, began to."""
    ours = a.astray((pair.a for pair in outputs), b, tolerance)
    theirs = b.astray((pair.b for pair in outputs), a, tolerance)
    named = next(differing_namesakes(a, b, tolerance, {*ours, *theirs}), None)
    pairs = [named, next(_look_alikes(a, b, ours, theirs, tolerance), None), *outputs]
    order = {x: place for place, x in enumerate(a.values)}
    # Of pairs that share A's tensor, the first wins: a name is better evidence than a likeness.
    first = min(filter(None, pairs), key=lambda pair: order[pair.a])
    return Divergence.at(first, a, b, (ours, theirs))


def differing_namesakes(
    a: Trace, b: Trace, tolerance: Tolerance, among: set[SDVariable] | None = None
) -> Iterator[Pair]:
    """The pairs of one name that differ. With `among`, others count only if their shapes do."""
    for x in a.values:
        if x.producer is None or (y := b.namesake(x)) is None:
            continue
        ours, theirs = a.values[x], b.values[y]
        # Exporters number their tensors, so one node more or less gives a name another meaning.
        is_same_step = [(z, _shape(a.values[z])) for z in a.parents(x)] == [
            (a.namesake(z), _shape(b.values[z])) for z in b.parents(y)
        ]
        is_suspect = among is None or x in among or y in among
        if is_same_step and (is_suspect or _shape(ours) != _shape(theirs)):
            gap = gap_between(ours, theirs, tolerance)
        elif is_suspect and math.prod(_shape(ours)) == math.prod(_shape(theirs)):
            gap = closest_gap(ours, theirs, tolerance)
        else:
            continue
        if not gap.agrees:
            yield Pair(x, y, gap)


def _look_alikes(
    a: Trace,
    b: Trace,
    ours: Sequence[SDVariable],
    theirs: Sequence[SDVariable],
    tolerance: Tolerance,
) -> Iterator[Pair]:
    """Early tensors of one size, unless either is much closer to another."""
    errors: dict[tuple[SDVariable, SDVariable], float] = {}
    views = {}
    ours, theirs = _earliest(a, ours), _earliest(b, theirs)
    for x, y in itertools.product(ours, theirs):
        for view in layouts_of(b.values[y], a.values[x]):
            error = _distance(a.values[x], view)
            if error < errors.get((x, y), math.inf):
                errors[x, y], views[x, y] = error, view

    def rank(pair: tuple[SDVariable, SDVariable]) -> tuple[int, float]:
        """A's order; then closeness, helped by the same op and the same way from sound tensors."""
        x, y = pair
        is_same_op = x.producer and y.producer and x.producer.op == y.producer.op
        detour = abs(len(a.leading_to(x, ours)) - len(b.leading_to(y, theirs)))
        return ours.index(x), errors[pair] * (1 if is_same_op else 3) * (1 + detour)

    for x, y in sorted(errors, key=rank):
        rivals = (e for pair, e in errors.items() if x in pair or y in pair)
        if errors[x, y] <= _MUCH_CLOSER * min(rivals):
            gap = gap_between(a.values[x], views[x, y], tolerance)
            if not gap.agrees:
                yield Pair(x, y, gap)


def _earliest(trace: Trace, astray: Sequence[SDVariable]) -> list[SDVariable]:
    return [x for x in astray if _is_numeric(trace.values[x])][:_NEAREST]


def _distance(a: Array, b: Array) -> float:
    """From 0 to 1, and about 0.7 for arrays that have nothing in common."""
    x, y = (_finite(_sample(v)) for v in (a, b))
    return float(np.abs(x - y).sum() / (np.abs(x).sum() + np.abs(y).sum() or 1))


def _norm(value: Array) -> float:
    """The mean magnitude, which no change of layout alters."""
    return float(np.abs(_finite(value)).mean()) if _is_numeric(value) else 0


def _finite(value: Array) -> Array:
    return np.nan_to_num(value.real.astype(np.float64), nan=0, posinf=0, neginf=0)


def _sample(value: Array) -> Array:
    return value.flat[_positions(value.size)]


@functools.lru_cache(maxsize=64)
def _positions(size: int) -> Array:
    return np.random.default_rng(0).choice(size, min(size, _SAMPLE), replace=False)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != STRING and value.size > 0


def _shape(value: Any) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray) else ()
