"""The tree ensembles of ai.onnx.ml. Their attributes become tables as the file is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.dtypes import BOOL, FLOAT64, INT64, STRING, Array, DataType
from samediff.core.errors import ArgumentError
from samediff.formats.onnx.table import ML, equivalent
from samediff.formats.onnx.translations.ml.features import one_of
from samediff.formats.onnx.translations.ml.models import TRANSFORMS
from samediff.formats.onnx.translations.sources import literal_op
from samediff.formats.operands import Floats, Ints, Strings, chosen, require_among
from samediff.ops.ml.tree_building import Mode, Tests, Votes, ensemble_of
from samediff.ops.ml.tree_models import TreeClassifier, TreeRegressor
from samediff.ops.ml.trees import Combine, TreeEnsemble
from samediff.ops.primitives.sources import Literal

# In the order of their numbers.
_AGGREGATES: dict[str, Combine] = {
    "AVERAGE": "add",
    "SUM": "add",
    "MIN": "minimum",
    "MAX": "maximum",
}
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{mode.name}": mode for mode in Mode if mode != Mode.MEMBER}

_NODES = [
    f"nodes_{name}"
    for name in (
        *("treeids", "nodeids", "featureids", "modes", "values", "values_as_tensor"),
        *("truenodeids", "falsenodeids", "missing_value_tracks_true"),
        *("hitrates", "hitrates_as_tensor"),  # they only say how often each is reached
    )
]


def _columns(prefix: str, **columns: tuple[Any, DataType]) -> list[Array]:
    """Lists or tensors that must be equally long, as vectors."""
    arrays = [_vector(values, dtype) for values, dtype in columns.values()]
    if len({len(array) for array in arrays}) > 1:
        found = ", ".join(f"{prefix}_{name} {len(x)}" for name, x in zip(columns, arrays))
        raise ArgumentError(f"these must be equally long: {found}.")
    return arrays


def _vector(values: Literal | Sequence[float], dtype: DataType) -> Array:
    if isinstance(values, Literal):
        return values.array.astype(dtype).ravel()
    if not isinstance(values, Sequence):
        raise ArgumentError(f"a tree's attributes hold numbers, not {values!r:.60}.")
    return np.fromiter(values, dtype, len(values))


def _listed_trees(
    voters: Sequence[Array],
    target_count: int,
    combine: Combine,
    *,
    nodes_treeids: Ints = (),
    nodes_nodeids: Ints = (),
    nodes_featureids: Ints = (),
    nodes_modes: Strings = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Literal | None = None,
    nodes_truenodeids: Ints = (),
    nodes_falsenodeids: Ints = (),
    nodes_missing_value_tracks_true: Ints = (),
    **hit_rates: Any,
) -> TreeEnsemble:
    """Before opset 5, a node goes by its tree's id and its own. A tree's first is its root."""
    for mode in set(nodes_modes):
        require_among("a node's mode", mode, _MODES)
    trees, ids, features, modes, values, true_ids, false_ids, tracks_true = _columns(
        "nodes",
        treeids=(nodes_treeids, INT64),
        nodeids=(nodes_nodeids, INT64),
        featureids=(nodes_featureids, INT64),
        modes=([*map(_MODES.get, nodes_modes)], INT64),
        values=(nodes_values_as_tensor or nodes_values, FLOAT64),
        truenodeids=(nodes_truenodeids, INT64),
        falsenodeids=(nodes_falsenodeids, INT64),
        missing_value_tracks_true=(nodes_missing_value_tracks_true or [0] * len(nodes_modes), BOOL),
    )
    is_split = modes != _LEAF
    numbers = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum())
    keys, firsts = np.unique(_keys(trees, ids), return_index=True)
    if not 0 < len(keys) == len(ids):
        raise ArgumentError("it needs nodes, and those of one tree need different ids.")

    def numbered(tree: Array, node: Array) -> Array:
        places = np.minimum(keys.searchsorted(wanted := _keys(tree, node)), len(keys) - 1)
        for at in np.flatnonzero(keys[places] != wanted):
            raise ArgumentError(f"tree {tree[at]} has no node {node[at]}.")
        return np.asarray(numbers[firsts[places]])

    children = (numbered(trees[is_split], side[is_split]) for side in (true_ids, false_ids))
    tests = Tests(*(x[is_split] for x in (features, modes, values, tracks_true)), *children)
    roots = numbers[np.sort(np.unique(trees, return_index=True)[1])]
    leaves, targets, weights = ~numbered(*voters[:2]), *voters[2:]
    votes = Votes(*(x[leaves >= 0] for x in (leaves, targets, weights)))  # old files weigh splits
    return ensemble_of(roots, tests, votes, int((~is_split).sum()), target_count, combine)


def _keys(trees: Array, nodes: Array) -> Array:
    for ids in (trees, nodes):
        for wrong in ids[(ids < -(2**31)) | (ids >= 2**31)]:
            raise ArgumentError(f"the id of a tree or a node must fit in 32 bits, unlike {wrong}.")
    return np.asarray(trees * 2**32 + nodes)


def _voters(prefix: str, trees: Ints, nodes: Ints, ids: Ints, weights: Any) -> list[Array]:
    integers = {"treeids": (trees, INT64), "nodeids": (nodes, INT64), "ids": (ids, INT64)}
    return _columns(prefix, **integers, weights=(weights, FLOAT64))


@equivalent("TreeEnsembleRegressor", domain=ML, attributes=_NODES)
def regressor(
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Literal | None = None,
    post_transform: str = "NONE",
    target_ids: Ints = (),
    target_nodeids: Ints = (),
    target_treeids: Ints = (),
    target_weights: Floats = (),
    target_weights_as_tensor: Literal | None = None,
    **nodes: Any,
) -> TreeRegressor:
    weights = target_weights_as_tensor or target_weights
    voters = _voters("target", target_treeids, target_nodeids, target_ids, weights)
    if n_targets == 1:
        # ONNX Runtime reads only a leaf's first weight then, and skl2onnx's decision paths rely on
        # it: they repeat the leaf's number for each class.
        firsts = np.unique(_keys(*voters[:2]), return_index=True)[1]
        voters = [column[firsts] for column in voters]
    combine = chosen("aggregate_function", aggregate_function, _AGGREGATES)
    return TreeRegressor(
        _listed_trees(voters, n_targets, combine, **nodes),
        chosen("post_transform", post_transform, TRANSFORMS),
        tuple(_vector(base_values_as_tensor or base_values, FLOAT64)),
        averages=aggregate_function == "AVERAGE",
    )


@equivalent("TreeEnsembleClassifier", domain=ML, attributes=_NODES)
def classifier(
    *,
    base_values: Floats = (),
    base_values_as_tensor: Literal | None = None,
    class_ids: Ints = (),
    class_nodeids: Ints = (),
    class_treeids: Ints = (),
    class_weights: Floats = (),
    class_weights_as_tensor: Literal | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> TreeClassifier:
    """Of two classes, converters score only the first, and mean the second by it."""
    labels = one_of("labels", (classlabels_int64s, INT64), (classlabels_strings, STRING))
    weights = class_weights_as_tensor or class_weights
    voters = _voters("class", class_treeids, class_nodeids, class_ids, weights)
    base = tuple(_vector(base_values_as_tensor or base_values, FLOAT64))
    scored = tuple(range(len(labels)) if len(base) == len(labels) > 2 else np.unique(voters[2]))
    has_one_score = len(labels) == 2 and scored == (0,) and len(base) < 2
    return TreeClassifier(
        _listed_trees(voters, 1 if has_one_score else len(labels), "add", **nodes),
        chosen("post_transform", post_transform, TRANSFORMS),
        base,
        literal_op(labels),
        scored,
    )


@equivalent("TreeEnsemble", domain=ML, since=5)
def ensemble(
    *,
    leaf_targetids: Ints,
    leaf_weights: Literal,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Literal,
    nodes_splits: Literal,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: Literal | None = None,
    nodes_hitrates: Literal | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
) -> TreeRegressor:
    require_among("aggregate_function", aggregate_function, range(len(_AGGREGATES)))
    require_among("post_transform", post_transform, range(len(TRANSFORMS)))
    tracks_true = nodes_missing_value_tracks_true or [0] * len(nodes_featureids)
    features, modes, values, is_nan_true, true_ids, true_leaves, false_ids, false_leaves = _columns(
        "nodes",
        featureids=(nodes_featureids, INT64),
        modes=(nodes_modes, INT64),
        splits=(nodes_splits, FLOAT64),
        missing_value_tracks_true=(tracks_true, BOOL),
        truenodeids=(nodes_truenodeids, INT64),
        trueleafs=(nodes_trueleafs, BOOL),
        falsenodeids=(nodes_falsenodeids, INT64),
        falseleafs=(nodes_falseleafs, BOOL),
    )
    if (least := min([*tree_roots, true_ids.min(initial=0), false_ids.min(initial=0)])) < 0:
        raise ArgumentError(f"it has no node or leaf {least}.")
    children = (
        np.where(true_leaves, ~true_ids, true_ids),
        np.where(false_leaves, ~false_ids, false_ids),
    )
    members = _vector(membership_values or (), FLOAT64)
    sets = [part[~np.isnan(part)] for part in np.split(members, np.flatnonzero(np.isnan(members)))]
    tests = Tests(features, modes, values, is_nan_true, *children, sets)
    targets, weights = _columns(
        "leaf", targetids=(leaf_targetids, INT64), weights=(leaf_weights, FLOAT64)
    )
    votes = Votes(np.arange(len(targets)), targets, weights)
    aggregate, combine = list(_AGGREGATES.items())[aggregate_function]
    trees = ensemble_of(_vector(tree_roots, INT64), tests, votes, len(targets), n_targets, combine)
    transform = list(TRANSFORMS.values())[post_transform]
    return TreeRegressor(trees, transform, (), averages=aggregate == "AVERAGE", keeps_type=True)
