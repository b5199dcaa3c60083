"""Finds the runs of kernels whose intermediate values need never exist as a whole.

Attention's scores are the model: a batched product makes them, they are much larger than its
operands, and further products make them small again. A pipeline takes one slab of such values
through all those kernels while it is in cache. Whatever lies between (masks, dropout, biases) goes
along, since nothing here looks for a softmax. The backward pass is another pipeline, which computes
the scores again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from samediff.compiler.ir.buffers import SLAB_NUMBERS, estimate_count
from samediff.compiler.ir.ops import Commit, Result, TiledContract
from samediff.compiler.ir.tiles import Slab
from samediff.compiler.passes.fusion import LOOPED, Group
from samediff.core.sizes import Shape, Size, product
from samediff.graph.variable import Node
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.reductions import Cumulative
from samediff.ops.primitives.slicing import Concat

# Fewer slabs than this would leave threads idle.
_LEAST_SLABS = 8
# How many times longer than the sum both sides of the product must be.
_LEAST_GROWTH = 1.5
# These do not loop over their results.
_UNCUT = (Scatter, Concat, Cumulative, Commit)


@dataclass(eq=False)
class Pipeline:
    """The roots of groups, in order. Only the values of the `ends` are stored."""

    batch: Shape
    stages: list[Node]
    ends: list[Node]

    def slabs(self, groups: Mapping[Node, Group]) -> Iterator[Slab]:
        """The ways to cut it that are worth a try, the best first."""
        rows = _domain(self.stages[0], groups)[: len(self.batch) + 1]
        products = (node for node in self.stages if groups[node].anchor is not None)
        # A product's columns lie in panels, which cannot be cut.
        most_axes = min(len(_domain(node, groups)) - 1 for node in products)
        for slab in (Slab.of_rows(rows), Slab(self.batch)):
            count = estimate_count(list(slab.grid.values()))
            if len(slab.axes) <= most_axes and count >= _LEAST_SLABS:
                yield slab


def find_pipelines(
    groups: Mapping[Node, Group], is_eligible: Callable[[Node], bool]
) -> dict[Node, Pipeline]:
    """For each group that is a stage, the last pipeline that it is in. `groups` are in order."""
    if not any(_grown_batch(group.anchor) for group in groups.values()):
        return {}
    sources, readers = _links(groups)

    def fits(node: Node, batch: Shape) -> bool:
        anchor = groups[node].anchor
        if anchor is not None:
            can_cut = isinstance(anchor.op, TiledContract) and anchor.op.batch_axes == len(batch)
        else:
            can_cut = isinstance(node.op, LOOPED) and not isinstance(node.op, _UNCUT)
        return can_cut and is_eligible(node) and _domain(node, groups)[: len(batch)] == batch

    # The values that are never stored, with their batch axes and the stages that lead to them.
    inner: dict[Node, tuple[Shape, set[Node]]] = {}
    times = {node: time for time, node in enumerate(groups)}
    pipelines: list[Pipeline] = []
    for node, group in groups.items():
        earlier = [inner[source] for source in sources[node] if source in inner]
        batch = earlier[0][0] if earlier else _grown_batch(group.anchor)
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
            # A pipeline runs at its last end, so nothing before that may need its other ends.
            last, ends = pipelines[-1] if pipelines else None, [node]
            if (
                last is not None
                and not stages.isdisjoint(last.stages)
                and all(times[r] > times[node] for end in last.ends for r in readers[end])
            ):
                stages, ends = stages.union(pipelines.pop().stages), [*last.ends, node]
            pipelines.append(Pipeline(batch, sorted(stages, key=times.__getitem__), ends))
    return {stage: pipeline for pipeline in pipelines for stage in pipeline.stages}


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
    """The batch axes of a product whose result is much larger than its operands, if this is one."""
    if anchor is None or not isinstance(op := anchor.op, TiledContract):
        return ()

    def length(size: Size) -> float:
        return size if isinstance(size, int) else math.inf

    *dims, columns = anchor.outputs[0].dims
    batch, rows, depth = dims[: op.batch_axes], dims[op.batch_axes :], anchor.inputs[0].dims[-1]
    grows = min(length(product(rows)), length(columns)) > _LEAST_GROWTH * length(depth)
    is_plain = len(rows) == op.summed_axes == 1 and len(batch) < len(SLAB_NUMBERS)
    return tuple(batch) if grows and is_plain else ()
