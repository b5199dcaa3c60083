"""The tree kernel. Its code is the same for any forest, whose `Tables` it reads as data.

A block of rows goes through one tree after another, several rows at once, so that the tree stays in
the cache. The few rows that are left each go through several trees at once. Either way a row's
leaves are combined in the order of the trees, so its result does not depend on the batch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import cast

import numpy as np

from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.trees.tables import WALKS, Tables
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.specs import KernelSpec
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import INT64
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, ceildiv
from samediff.ops.ml.trees import NEUTRAL, Combine

# A block's keys stay in the first-level cache. A forest that the second cannot hold is fetched
# again for each block, so its blocks are larger.
_KEY_BYTES, _LARGE_FOREST_KEY_BYTES, _LARGE_FOREST_BYTES = 2**14, 2**17, 2**18
_MOST_BLOCK_ROWS = 512
# Deep trees have few deep leaves, so after some steps it pays to look whether all walks have ended.
_FIRST_STEPS, _LATER_STEPS = 12, 3
_WORK_PER_STEP = 8

_COMBINING = {"add": operator.add, "minimum": Value.min, "maximum": Value.max}


@frozen(eq=False)
class TreesSpec(KernelSpec):
    """All its buffers are row-major."""

    kind = "trees"

    combine: Combine
    steps: int
    rows: Buffer
    tables: Tables[Buffer]
    result: Buffer

    @property
    def work(self) -> Size:
        return self.rows.shape[0] * (self.steps + self.tables.columns.shape[0]) * _WORK_PER_STEP


def emit_trees(target: Target, c: TreesSpec) -> Kernel:
    k = KernelWriter(target)
    forest, key = _Forest(k, c), c.tables.nodes.dtype
    stride = max(forest.column_count, 1)  # a leaf reads column 0, and ignores it
    is_large = cast(int, c.tables.nodes.bytes) > _LARGE_FOREST_BYTES
    room = _LARGE_FOREST_KEY_BYTES if is_large else _KEY_BYTES
    block = max(min(room // (stride * key.itemsize), _MOST_BLOCK_ROWS) // WALKS, 1) * WALKS
    keys, last = k.scratch(key, block * stride), (k.end * WALKS).min(k.size(c.rows.shape[0]))
    with k.loop(k.begin * WALKS, last, block) as first:
        count = (last - first).min(block)
        grouped = count & -WALKS
        with k.loop(count) as row:
            forest.start(first + row, keys + row * stride)
        with k.when(grouped > 0), k.loop(forest.tree_count) as tree:
            root, depth = forest.root_and_depth(tree)
            with k.loop(0, grouped, WALKS) as row:
                group = keys + row * stride
                ends = forest.walk(
                    [root] * WALKS, [group + i * stride for i in range(WALKS)], depth
                )
                for i, node in enumerate(ends):
                    forest.collect(first + row + i, node)
        with k.loop(grouped, count) as row, k.loop(0, forest.tree_count, WALKS) as tree:
            roots, depths = zip(*(forest.root_and_depth(tree + i) for i in range(WALKS)))
            deepest = functools.reduce(Value.max, depths)
            for node in forest.walk(roots, [keys + row * stride] * WALKS, deepest):
                forest.collect(first + row, node)
    return k.kernel(c, ceildiv(c.rows.shape[0], WALKS))


class _Forest:
    """Writes the steps of a row's way through the tables."""

    def __init__(self, k: KernelWriter, c: TreesSpec) -> None:
        self._k, self._spec = k, c
        self._tables = Tables(*map(k.pointer, c.tables))
        self.column_count = cast(int, c.tables.columns.shape[0])
        self.tree_count = cast(int, c.tables.trees.shape[0])
        self._target_count = cast(int, c.result.shape[1])

    def root_and_depth(self, tree: Value) -> tuple[Value, Value]:
        entry = self._tables.trees + tree * 2
        return entry[0].convert(INT64), entry[1].convert(INT64)

    def start(self, row: Value, keys: Pointer) -> None:
        """Write the row's keys, and the totals that it begins with."""
        k, rows = self._k, self._spec.rows
        features = k.pointer(rows) + row * k.size(rows.shape[1])
        sign = 1 << (8 * keys.dtype.itemsize - 1)
        with k.loop(self.column_count) as column:
            entry = self._tables.columns + column * 2
            x = features[entry[0].convert(INT64)]
            bits = x.bits_as(keys.dtype)
            keys[column] = x.eq(x).select((bits >= sign).select(-bits, bits | sign), entry[1])
        with k.loop(self._target_count) as target:
            self._totals(row)[target] = NEUTRAL[self._spec.combine]

    def walk(self, roots: Sequence[Value], keys: Sequence[Pointer], depth: Value) -> list[Value]:
        """The node at which each walk ends."""
        k = self._k
        nodes, left = [k.variable(root) for root in roots], k.variable(depth)
        steps = k.variable(_FIRST_STEPS)
        with k.repeat() as done:
            with k.loop(steps.value.min(left.value)):
                for node, row_keys in zip(nodes, keys):
                    node.value = self._next(node.value, row_keys)
            left.value -= steps.value
            steps.value = _LATER_STEPS
            done.when(left.value <= 0)
            jumps = (self._halves(node.value)[3] for node in nodes)
            done.when(functools.reduce(operator.or_, jumps).eq(0))
        return [node.value for node in nodes]

    def _next(self, node: Value, keys: Pointer) -> Value:
        column, jump = (self._halves(node)[half].convert(INT64) for half in (2, 3))
        return node + jump + (self._tables.nodes[node * 2] < keys[column]).convert(INT64)

    def _halves(self, node: Value) -> Pointer:
        nodes = self._tables.nodes
        return (nodes + node * 2).of(np.dtype(f"i{nodes.dtype.itemsize // 2}"))

    def collect(self, row: Value, node: Value) -> None:
        """Combine the weights of the leaf at `node` with the row's totals."""
        k, tables, combine = self._k, self._tables, _COMBINING[self._spec.combine]
        leaf, width = (
            tables.leaves[node].convert(INT64),
            cast(int, self._spec.tables.weights.shape[1]),
        )
        totals, weights = self._totals(row), tables.weights + leaf * width
        if width < self._target_count:
            totals += tables.first_targets[leaf].convert(INT64)
        start, lanes = 0, k.target.lanes(totals.dtype)
        while start < width:  # whole vectors, and then ever shorter ones
            end = start + (width - start) // lanes * lanes
            if end > start:
                with k.loop(start, end, lanes) as at:
                    more = (weights + at).load(lanes).convert(totals.dtype)
                    (totals + at).store(combine((totals + at).load(lanes), more))
            start, lanes = end, lanes // 2

    def _totals(self, row: Value) -> Pointer:
        return self._k.pointer(self._spec.result) + row * self._target_count
