"""Finds the blocks that a graph repeats, from its ops and wires alone.

The nodes are put in an order that structure decides, and a block is a stretch of that order.
"""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

# A graph of this many nodes is taken in at a glance.
FEW = 16
# Folding fewer nodes than this saves no room, and a block of fewer is drawn as its nodes.
_SMALLEST_FOLD, _SMALLEST_BLOCK = 6, 4
_LONGEST_BLOCK = 600
# Layers hand on a residual stream, and perhaps a running sum or a cache.
_MOST_EXITS = 3
# More boxes than this in one drawing are slow to lay out, and nobody follows them.
_MOST_BOXES = 120


class Vertex(NamedTuple):
    """A node, as far as folding cares. `reads` are the positions of earlier vertices."""

    op: Hashable
    reads: Sequence[int]
    has_weights: bool = False


@dataclass(frozen=True)
class Fold:
    """A "block" has twins of the same `pattern`; a "stack" is `count` of them in a row.

    A "part" is only a stretch of a graph that is too long to draw at once.
    """

    kind: Literal["block", "stack", "part"]
    items: Sequence[Item]
    pattern: int = 0
    count: int = 1


Item: TypeAlias = int | Fold


def folded(vertices: Sequence[Vertex], ends: Sequence[int]) -> list[Item]:
    """The positions of all the vertices, gathered in folds. `ends` give the graph's outputs."""
    if len(vertices) <= FEW:
        return list(range(len(vertices)))
    return _Folder(vertices, _structural_order(vertices, ends)).items(0, len(vertices))


def leaves(item: Item) -> Iterator[int]:
    if isinstance(item, int):
        yield item
    else:
        for inner in item.items:
            yield from leaves(inner)


def _structural_order(vertices: Sequence[Vertex], ends: Sequence[int]) -> list[int]:
    """Depth first from the outputs, so that the order of the file does not matter.

    Two things would set one layer apart from its twins. What is made early for many readers, as a
    mask is, would fall within the first layer, so it goes before. Side results, such as caches,
    would gather at the end, so each follows what it is made from.
    """
    depths: list[int] = []
    readers = defaultdict[int, list[int]](list)
    for at, vertex in enumerate(vertices):
        depths.append(1 + max((depths[i] for i in vertex.reads), default=0))
        for i in set(vertex.reads):
            readers[i].append(at)
    main = {max(ends or range(len(vertices)), key=depths.__getitem__)}
    for at in reversed(range(len(vertices))):
        if at in main:
            main.update(vertices[at].reads)
    shared = [
        i
        for i, found in readers.items()
        if len(found) > 1 and min(depths[at] for at in found) > depths[i] + 1
    ]
    order: dict[int, None] = {}
    pending = [*range(len(vertices)), *ends, max(main), *sorted(shared, key=lambda i: -depths[i])]
    while pending:
        if (at := pending.pop()) in order:
            continue
        if waiting := [i for i in vertices[at].reads if i not in order]:
            pending += [at, *reversed(waiting)]
            continue
        order[at] = None
        sides = (i for i in readers[at] if i not in main)
        pending += [i for i in sides if all(j in order for j in vertices[i].reads)]
    return list(order)


class _Repeat(NamedTuple):
    length: int
    starts: list[int]
    exits: int


class _Folder:
    """Here a vertex goes by its place in `order`."""

    def __init__(self, vertices: Sequence[Vertex], order: list[int]) -> None:
        self.order = order
        self.place = {vertex: at for at, vertex in enumerate(order)}
        self.vertices = [
            vertices[i]._replace(reads=[self.place[j] for j in vertices[i].reads]) for i in order
        ]
        self.last_read = list(range(len(order)))
        for at, vertex in enumerate(self.vertices):
            for i in vertex.reads:
                self.last_read[i] = at
        change = [0] * (len(order) + 1)
        for at, last in enumerate(self.last_read):
            change[at + 1] += 1
            change[last + 1] -= 1
        # How many values cross the boundary before each vertex.
        self.cut = list(itertools.accumulate(change))
        self.patterns: dict[Hashable, int] = {}
        self.chosen: dict[Hashable, list[_Repeat]] = {}

    def items(self, start: int, end: int) -> list[Item]:
        if (key := self._signature(start, end)) not in self.chosen:
            self.chosen[key] = self._choose(start, end)
        folds: dict[int, tuple[int, Item]] = {}
        for length, offsets, _ in self.chosen[key]:
            run = [start + offset for offset in offsets]
            folds[run[0]] = length * len(run), self._fold(run, length)
        items, at = [], start
        while at < end:
            length, item = folds.get(at, (1, self.order[at]))
            items.append(item)
            at += length
        return self._in_parts(items)

    def _fold(self, run: list[int], length: int) -> Fold:
        signature = self._signature(run[0], run[0] + length)
        pattern = self.patterns.setdefault(signature, len(self.patterns))
        items: list[Item] = [*self.order[run[0] : run[-1] + length]]
        if length >= _SMALLEST_BLOCK:
            blocks = [Fold("block", self.items(at, at + length), pattern) for at in run]
            if len(blocks) == 1:
                return blocks[0]
            items = [*blocks]
        return Fold("stack", self._in_parts(items), pattern, len(run))

    def _token(self, at: int, start: int) -> Hashable:
        """A vertex, as a member of a block that begins at `start`."""
        vertex = self.vertices[at]
        return vertex.op, tuple(at - i for i in vertex.reads if i >= start)

    def _signature(self, start: int, end: int) -> Hashable:
        return tuple(self._token(at, start) for at in range(start, end))

    def _repeats(self, start: int, end: int) -> Iterator[_Repeat]:
        """Stretches that occur more than once, found by growing all equal ones together."""
        groups = [list(range(start, end))]
        for length in range(1, min(_LONGEST_BLOCK, (end - start) // 2) + 1):
            grown = []
            for starts in groups:
                alike = defaultdict[Hashable, list[int]](list)
                for at in starts:
                    if at + length <= end:
                        alike[self._token(at + length - 1, at)].append(at)
                for twins in alike.values():
                    # Once all of them overlap, they are only multiples of a shorter one.
                    if any(b - a >= length for a, b in itertools.pairwise(twins)):
                        grown.append(twins)
                        after = twins[0] + length
                        exits = sum(last >= after for last in self.last_read[twins[0] : after])
                        if exits <= _MOST_EXITS:
                            yield _Repeat(length, twins, exits)
            groups = grown

    def _choose(self, start: int, end: int) -> list[_Repeat]:
        """The runs of the best repeats, with their starts counted from `start`.

        None cuts into a run of a better one, though blocks in a row may swallow such runs whole.
        """
        # The boundaries that lie within a run, and the run that begins at each other one.
        closed, chosen = bytearray(end + 1), dict[int, _Repeat]()
        narrowest = min(self.cut[start + 1 : end], default=0)

        def still_free(repeat: _Repeat) -> _Repeat:
            length, starts = repeat.length, list[int]()
            for at in repeat.starts:
                if not (closed[at] or closed[at + length] or (starts and at < starts[-1] + length)):
                    starts.append(at)
            kept = []
            for run in _runs(starts, length):
                is_clear = repeat.exits <= 1 and 1 not in closed[run[0] : run[0] + length]
                if len(run) * length >= _SMALLEST_FOLD and (len(run) > 1 or is_clear):
                    kept += run
            return repeat._replace(starts=kept)

        repeats = (r for r in map(still_free, self._repeats(start, end)) if len(r.starts) > 1)
        queue = sorted((self._merit(repeat, narrowest), repeat) for repeat in repeats)
        while queue:
            _, repeat = queue.pop()
            if (left := still_free(repeat)) == repeat:
                for run in _runs(repeat.starts, repeat.length):
                    first, last = run[0], run[-1] + repeat.length
                    closed[first + 1 : last] = b"\1" * (last - first - 1)
                    chosen[first] = repeat._replace(starts=[at - start for at in run])
            elif len(left.starts) > 1:
                bisect.insort(queue, (self._merit(left, narrowest), left))
        return [run for first, run in chosen.items() if not closed[first]]

    def _merit(self, repeat: _Repeat, narrowest: int) -> tuple[float, ...]:
        """Layers in a row come first. A layer could begin anywhere within itself, and a person
        would begin it where few values cross, with an op that has weights."""
        length, starts, exits = repeat
        cuts = (max(self.cut[at], self.cut[at + length]) for at in starts)
        tangle = max(exits, 1) * max(1, 1 + statistics.fmean(cuts) - narrowest)
        stacked = length * (len(starts) - len(_runs(starts, length))) / tangle
        saved = length * (len(starts) - 1) / tangle
        has_weights = self.vertices[starts[0]].has_weights
        return length >= _SMALLEST_BLOCK, stacked, saved, has_weights, starts[0]

    def _in_parts(self, items: list[Item]) -> list[Item]:
        """Cuts a long row of items where the fewest values cross."""
        if len(items) <= _MOST_BOXES:
            return items
        widths = [self.cut[self.place[next(leaves(item))]] for item in items]
        parts: list[Item] = []
        at, least = 0, _MOST_BOXES // 3
        while len(items) - at > _MOST_BOXES:
            choices = range(min(at + _MOST_BOXES, len(items) - least), at + least, -1)
            end = min(choices, key=widths.__getitem__)
            parts.append(Fold("part", items[at:end]))
            at = end
        return self._in_parts([*parts, Fold("part", items[at:])])


def _runs(starts: Sequence[int], length: int) -> list[list[int]]:
    """`starts`, split wherever one block does not follow straight on the last."""
    runs: list[list[int]] = []
    for at in starts:
        if runs and runs[-1][-1] + length == at:
            runs[-1].append(at)
        else:
            runs.append([at])
    return runs
