"""Tiled fusion: finds the runs of kernels whose intermediate values need never exist as a whole.

This is what makes flash attention. A batched GEMM makes the scores, they are much larger than its
operands, and further GEMMs make them small again. One tile of such values goes through all those
kernels while it is in cache. Whatever lies between (masks, dropout, biases) goes along, since
nothing here looks for a softmax. The backward pass is another chain, which makes the scores again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from samediff.compiler.ir.buffers import TILE_NUMBERS, estimate_count
from samediff.compiler.ir.ops import Gemm, Result
from samediff.compiler.ir.tiles import Tile
from samediff.compiler.passes.fusion import Group, is_long
from samediff.compiler.passes.primitives import primitive_of
from samediff.core.dtypes import BOOL
from samediff.core.sizes import Shape, Size, product
from samediff.graph.variable import Node

# Fewer tiles than this would leave threads idle.
_LEAST_TILES = 8
# How many times longer than the sum both sides of the product must be.
_LEAST_GROWTH = 1.5


@dataclass(eq=False)
class Chain:
    """The roots of groups, in order. Only the values of the `ends` are stored."""

    batch: Shape
    stages: list[Node]
    ends: list[Node]

    def tiles(self, groups: Mapping[Node, Group]) -> Iterator[Tile]:
        """The ways to cut it that are worth a try, the best first."""
        rows = _domain(self.stages[0], groups)[: len(self.batch) + 1]
        products = (node for node in self.stages if groups[node].anchor is not None)
        # A GEMM's columns lie in panels, which cannot be cut.
        most_axes = min((len(_domain(node, groups)) - 1 for node in products), default=len(rows))
        for tile in (Tile.of_rows(rows), Tile(self.batch)):
            count = estimate_count(list(tile.grid.values()))
            if len(tile.axes) <= most_axes and count >= _LEAST_TILES:
                yield tile

    def is_long(self, groups: Mapping[Node, Group]) -> bool:
        """Whether the values of one batch entry may be too large for the cache."""
        return is_long(product(_domain(self.stages[0], groups)[len(self.batch) :]))


def find_chains(
    groups: Mapping[Node, Group], is_eligible: Callable[[Node], bool]
) -> dict[Node, Chain]:
    """For each group that is a stage, the last chain that it is in. `groups` are in order."""
    grown = {_domain(node, groups) for node, group in groups.items() if _grown_batch(group.anchor)}
    if not grown:
        return {}
    sources, readers = _links(groups)

    def masked_batch(node: Node) -> Shape:
        """The batch axes of a mask with the shape of long scores, as dropout's has."""
        is_mask = groups[node].anchor is None and primitive_of(node.op).element is not None
        if not is_mask or (y := node.outputs[0]).dtype != BOOL or y.shape not in grown:
            return ()
        return y.dims[:-2] if is_long(product(y.dims[-2:])) else ()

    def fits(node: Node, batch: Shape) -> bool:
        anchor = groups[node].anchor
        if anchor is not None:
            can_cut = isinstance(anchor.op, Gemm) and anchor.op.batch_axes == len(batch)
        else:
            can_cut = primitive_of(node.op).element is not None
        return can_cut and is_eligible(node) and _domain(node, groups)[: len(batch)] == batch

    # The values that are never stored, with their batch axes and the stages that lead to them.
    inner: dict[Node, tuple[Shape, set[Node]]] = {}
    times = {node: time for time, node in enumerate(groups)}
    chains: list[Chain] = []
    for node, group in groups.items():
        earlier = [inner[source] for source in sources[node] if source in inner]
        batch = earlier[0][0] if earlier else _grown_batch(group.anchor) or masked_batch(node)
        if not batch or not fits(node, batch):
            continue
        stages = {node}.union(*(stages for _, stages in earlier))
        if (
            (group.anchor is None or _grown_batch(group.anchor))
            and not isinstance(node.op, Result)
            and node.outputs[0].dims[: len(batch)] == batch
            and readers[node]
            and all(fits(reader, batch) for reader in readers[node])
        ):
            inner[node] = batch, stages
        elif earlier:
            # A chain runs at its last end, so nothing before that may need its other ends.
            last, ends = chains[-1] if chains else None, [node]
            if (
                last is not None
                and not stages.isdisjoint(last.stages)
                and all(times[r] > times[node] for end in last.ends for r in readers[end])
            ):
                stages, ends = stages.union(chains.pop().stages), [*last.ends, node]
            chains.append(Chain(batch, sorted(stages, key=times.__getitem__), ends))
    return {stage: chain for chain in chains for stage in chain.stages}


def _links(groups: Mapping[Node, Group]) -> tuple[dict[Node, list[Node]], dict[Node, list[Node]]]:
    """For each group, those that it reads, and those that read it."""
    sources, readers = dict[Node, list[Node]](), defaultdict[Node, list[Node]](list)
    for node in groups:
        found, pending = dict[Node, None](), list(node.inputs)
        while pending:
            if (source := pending.pop().producer) is not None and source not in found:
                found[source] = None
                pending += () if source in groups else source.inputs
        sources[node] = [source for source in found if source in groups]
        for source in sources[node]:
            readers[source].append(node)
    return sources, readers


def _domain(node: Node, groups: Mapping[Node, Group]) -> Shape:
    """What a group's kernel loops over."""
    return (groups[node].anchor or node).outputs[0].dims


def _grown_batch(anchor: Node | None) -> Shape:
    """The batch axes of a GEMM whose result is much larger than its operands, if this is one."""
    if anchor is None or not isinstance(op := anchor.op, Gemm):
        return ()

    def length(size: Size) -> float:
        return size if isinstance(size, int) else math.inf

    *dims, columns = anchor.outputs[0].dims
    batch, rows, depth = dims[: op.batch_axes], dims[op.batch_axes :], anchor.inputs[0].dims[-1]
    grows = min(length(product(rows)), length(columns)) > _LEAST_GROWTH * length(depth)
    is_plain = len(rows) == op.summed_axes == 1 and len(batch) < len(TILE_NUMBERS)
    return tuple(batch) if grows and is_plain else ()
