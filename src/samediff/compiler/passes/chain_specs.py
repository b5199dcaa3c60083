"""Turns a chain of tiled fusion into kernel specs.

Attention's backward pass has products that sum over the rows of the scores. Each tile adds its
share of those to a running total, so that a tile can be a few rows there too.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from typing import cast

from samediff.compiler.ir.buffers import Buffer, flat_index
from samediff.compiler.ir.expressions import (
    Accumulated,
    Apply,
    Constant,
    Expr,
    Load,
    Reduction,
    Store,
)
from samediff.compiler.ir.indexing import Index, loop_index, loop_symbols
from samediff.compiler.ir.ops import Gemm
from samediff.compiler.ir.specs import Epilogue, KernelSpec, LoopSpec, TiledSpec
from samediff.compiler.ir.tiles import OutsideTileError, Tile, TileBuffer
from samediff.compiler.passes.fusion import Group
from samediff.compiler.passes.group_specs import GroupSpecBuilder
from samediff.compiler.passes.spec_builder import SpecBuilder
from samediff.compiler.passes.tiled_fusion import Chain
from samediff.core.sizes import Shape, Size, ceildiv, floordiv, maximum, product
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import Add
from samediff.ops.primitives.reductions import ReduceSum

# With fewer batch entries, each has several totals, to which different threads can add.
_LEAST_TOTALS = 16


def chain_specs(
    chain: Chain, groups: Mapping[Node, Group], buffers: MutableMapping[SDVariable, Buffer]
) -> list[KernelSpec] | None:
    """The stages that have no `buffers` yet as one kernel, if some way to cut the values holds.

    Those before and after it begin and finish its running totals.
    """
    for tile in chain.tiles(groups):
        inner = ChainMap({}, buffers)
        with contextlib.suppress(OutsideTileError):
            specs = _cut(chain, tile, groups, inner)
            buffers.update((y, inner[y]) for end in chain.ends for y in end.outputs)
            return specs
    return None


def _cut(
    chain: Chain,
    tile: Tile,
    groups: Mapping[Node, Group],
    buffers: MutableMapping[SDVariable, Buffer],
) -> list[KernelSpec]:
    stages = [node for node in chain.stages if node.outputs[0] not in buffers]
    may_sum = tile.axes != chain.batch and chain.is_long(groups)
    # Panels run along all rows, so a product that sums over those packs its own part of them.
    packing = {
        anchor.inputs[1].producer for node in stages if may_sum and (anchor := groups[node].anchor)
    }.intersection(stages)
    before, specs, after = SpecBuilder(buffers), list[KernelSpec](), GroupSpecBuilder(buffers)
    for node in (node for node in stages if node not in packing):
        group, is_end = groups[node], node in chain.ends
        builder: SpecBuilder
        try:
            if group.anchor is not None and group.anchor.inputs[1].producer in packing:
                raise OutsideTileError
            builder = GroupSpecBuilder(buffers, tile, stores=is_end)
            buffers[node.outputs[0]] = builder.result_of(node, group)
        except OutsideTileError:
            if not (may_sum and is_end and group.anchor):
                raise
            builder = _RunningTotals(buffers, tile, group.anchor)
            builder.start(before)
            buffers[node.outputs[0]] = builder.finish(after, node, group)
        specs += builder.specs
    tiled = TiledSpec(tile, specs, _tiles_per_total(tile) if before.specs else 1)
    return [*before.specs, tiled, *after.specs]


def _tiles_per_total(tile: Tile) -> Size:
    totals = ceildiv(_LEAST_TOTALS, maximum(product(tile.axes[:-1]), 1))
    return maximum(ceildiv(ceildiv(tile.axes[-1], tile.rows), totals), 1)


class _RunningTotals(SpecBuilder):
    """The stage that adds one tile's terms of a GEMM to their total."""

    def __init__(self, buffers: Mapping[SDVariable, Buffer], tile: Tile, anchor: Node) -> None:
        super().__init__(buffers, tile)
        (a, self._panels), y = anchor.inputs[:2], anchor.outputs[0]
        op, self._entry = cast(Gemm, anchor.op), Tile(tile.axes[:-1])
        if y.dtype.kind != "f" or a.dims[a.ndim - op.summed_axes :] != tile.axes[-1:]:
            raise OutsideTileError
        rows = _tiles_per_total(tile) * tile.rows
        self._totals = Buffer.row_major(y.dtype, (ceildiv(tile.axes[-1], rows), *y.dims))
        index = self._entry.index(y.dims)
        offset = self._totals.offset([floordiv(tile.corner[-1], rows), *index])
        share = Accumulated(y.dtype, index)
        total = Apply(y.dtype, Add(), (Load(y.dtype, self._totals, offset), share))
        epilogue = Epilogue(share, Store(y.dtype, self._totals, offset, (total,)))
        self.specs.append(op.spec(self, epilogue, *anchor.inputs))

    def start(self, builder: SpecBuilder) -> None:
        totals = self._totals
        builder.fill(totals, loop_index(totals.shape), lambda _: Constant(totals.dtype, 0))

    def finish(self, builder: GroupSpecBuilder, node: Node, group: Group) -> Buffer:
        """The result of `node`, which is elementwise in the sum of the totals."""
        totals, dtype = self._totals, self._totals.dtype
        part, *index = every = loop_index(totals.shape)
        total: Expr = Load(dtype, totals, totals.offset(every))
        if part != 0:
            total = Reduction(dtype, ReduceSum(), tuple(loop_symbols([part])), total)
        buffer, store = builder.after_anchor(node, group, tuple(index), total)
        builder.specs.append(LoopSpec(loop_symbols(index), [store]))
        return buffer

    def terms(self, sizes: Shape) -> Index:
        return self.tile.index(self.tile.axes)[-1:]

    def element(self, x: SDVariable, index: Index) -> Expr:
        if x is not self._panels:
            return super().element(x, index)
        *_, panels, _, width = x.dims
        shape = panels, self.tile.extents[-1], width
        part = TileBuffer(x.dtype, (panels, self.tile.rows, width), (0, 1, 2))
        panel, term, lane = steps = loop_index(shape)
        value = super().element(x, (*self._entry.corner, panel, self.tile.corner[-1] + term, lane))
        store = Store(x.dtype, part, flat_index(steps, shape), (value,))
        self.specs.append(LoopSpec(loop_symbols(steps), [store]))
        return Load(x.dtype, part, 0)

    def copied(self, x: SDVariable) -> Buffer:
        raise OutsideTileError
