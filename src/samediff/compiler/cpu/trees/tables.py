"""A forest as the tables that its kernel walks.

Floats become unsigned *keys* in the same order, so that a step is integer arithmetic:

    node += jump[node] + (keys[column[node]] > threshold[node])

A split's children lie side by side. A leaf jumps by 0 and has the greatest threshold, so a walk
that has reached one stays there. A *column* is a feature together with a key for NaN, the least or
the greatest, which sends it the way that the split wants.
"""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from samediff.core.dtypes import FLOAT32, FLOAT64, INT32, Array, DataType
from samediff.ops.ml.trees import NEUTRAL, TreeEnsemble

T = TypeVar("T")

# The walks that are under way at once. A step waits about 12 cycles for its two dependent loads and
# takes little more than one to issue. More than 8 would not stay in x86's registers.
WALKS = 8


class Tables(NamedTuple, Generic[T]):
    # [column, 2]: its feature, and its key for NaN.
    columns: T
    # [node, 2] keys: the threshold, and then the column and the signed jump in half a key each.
    nodes: T
    # [tree, 2]: the root and the depth. Trees that do nothing make up a multiple of `WALKS`.
    trees: T
    # [node]: the number of the leaf that it is.
    leaves: T
    # For each leaf.
    first_targets: T
    weights: T


def tables_of(op: TreeEnsemble, dtype: DataType) -> tuple[Tables[Array], DataType]:
    """The tables, and the type in which features are compared. float64's keys have more room."""
    idle_count, leaf_count = -len(op.depths) % WALKS, op.weights.shape[0]
    roots = np.append(op.roots.array, np.full(idle_count, ~leaf_count))
    contents, root_places, pair_places = _arranged(roots, op.children.array)
    (places,) = np.nonzero(contents >= 0)
    splits = contents[places]
    codes = 2 * op.features.array.astype(np.int64) + ~op.nan_goes_first.array
    codes, columns = np.unique(codes, return_inverse=True)
    jumps = pair_places[splits] - places
    is_narrow = dtype == FLOAT32 and max(len(codes), np.abs(jumps).max(initial=0)) < 2**15
    compared = FLOAT32 if is_narrow else FLOAT64
    key, half = np.dtype(f"u{compared.itemsize}"), np.dtype(f"i{compared.itemsize // 2}")

    nodes = np.zeros((len(contents), 2), key)
    nodes[:, 0] = greatest = np.iinfo(key).max
    nodes[places, 0] = _keys(op.thresholds.array, compared)[splits]
    nodes.view(half)[places, 2:] = np.stack([columns[splits], jumps], 1)
    weights = np.vstack([op.weights.array, np.full(op.weights.shape[1], NEUTRAL[op.combine])])
    with np.errstate(over="ignore"):
        tables = Tables(
            np.stack([codes.astype(key) // 2, codes.astype(key) % 2 * key.type(greatest)], 1),
            nodes,
            np.stack([root_places, np.pad(op.depths, (0, idle_count))], 1).astype(INT32),
            np.maximum(~contents, 0).astype(INT32),
            np.pad(op.first_targets.array, (0, 1)),
            weights.astype(dtype),
        )
    return tables, compared


def _arranged(roots: Array, children: Array) -> tuple[Array, Array, Array]:
    """The split or `~leaf` at each place, and the places of the roots and of the first children.

    A split with several parents is repeated under each. A root comes just before its children.
    """
    parents = np.concatenate([np.maximum(roots, 0), np.arange(len(children)).repeat(2)])
    order = parents.argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return np.append(roots, children)[order], places[: len(roots)], places[len(roots) :: 2]


def _keys(thresholds: Array, dtype: DataType) -> Array:
    """Of the greatest number of `dtype` that is at most each threshold. Both zeros get one key."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(dtype)
        rounded = np.where(rounded > thresholds, np.nextafter(rounded, -np.inf), rounded)
    bits = rounded.view(f"u{dtype.itemsize}")
    sign = bits.dtype.type(1 << (8 * dtype.itemsize - 1))
    return np.where(np.isnan(rounded), 0, np.where(bits >= sign, -bits, bits | sign))
