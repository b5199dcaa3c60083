"""Makes up integer inputs that can show a difference. Ones would read one row of each table."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from samediff.core.dtypes import Array, is_integer
from samediff.graph.graph import sources_of
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.shapes import ShapeOf
from samediff.transforms.walking import steps_within

# For counts, lengths and indices whose limit the graph does not show, in the order they are tried.
_SMALL_RANGES = range(2, 10), range(3), range(2)


def is_all_ones(value: Array) -> bool:
    return (is_integer(value.dtype) or value.dtype == bool) and bool(
        value.size and (value == 1).all()
    )


def varied_integers(inputs: Sequence[SDVariable], ones: Array) -> Iterator[Array]:
    """Values like `ones` for what is one input of both models, the most telling first."""
    name = inputs[0].name
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if ones.dtype == bool or "mask" in name.lower():
        yield _padded(ones)
        yield ones  # a model may insist that nothing is masked
        return
    pools = [rng.permutation(values) for values in _SMALL_RANGES]
    if any(tables := [list(_tables_read_by(x)) for x in inputs]):
        count = min(len(table) for own in tables for table in own)
        ids = rng.permutation(min(count, np.iinfo(ones.dtype).max))
        pools.insert(0, ids[np.argsort(-_row_gaps(tables, count)[ids], kind="stable")])
    for pool in pools:
        yield np.resize(pool, ones.shape).astype(ones.dtype)


def _padded(ones: Array) -> Array:
    """A mask whose last example ends early, since fused attention may take no other kind."""
    mask = ones.copy()
    if mask.ndim:
        last = mask[-1] if mask.ndim > 1 else mask
        last[..., last.shape[-1] - last.shape[-1] // 4 :] = 0
    return mask


def _tables_read_by(ids: SDVariable) -> Iterator[Array]:
    """The stored tensors that `ids` index, with the indexed axis first."""
    derived = {ids}
    for node in ids.graph.nodes:
        if not derived.intersection(node.inputs):
            continue
        inner = steps_within(node.op, [x.type for x in node.inputs])
        table, ops = node.inputs[0], [node.op, *(step.op for step in inner)]
        lookup = next((op for op in ops if isinstance(op, Gather)), None)
        if lookup is not None and all(x.weight for x in sources_of([table])):
            if -(array := table.eval()).ndim <= lookup.axis < array.ndim:
                yield np.moveaxis(array, lookup.axis, 0)
        elif not any(isinstance(op, ShapeOf) for op in ops):
            derived.update(y for y in node.outputs if is_integer(y.dtype))


def _row_gaps(tables: Sequence[Sequence[Array]], count: int) -> Array:
    """How far the two models' tables differ in each row. A few random ids would miss a few rows."""
    gaps = np.zeros(count)
    for ours, theirs in zip(tables[0], tables[-1]):
        if ours is not theirs and ours.shape == theirs.shape and not ours.dtype.hasobject:
            apart = np.subtract(ours[:count], theirs[:count], dtype=np.float32, casting="unsafe")
            gaps += np.nan_to_num(np.abs(apart).reshape(count, -1).max(axis=1, initial=0), nan=1)
    return gaps
