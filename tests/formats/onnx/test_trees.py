"""Random tree ensembles, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from formats.onnx.models import assert_matches, assert_same, ml_node, run_onnxruntime

import samediff

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
# Features and thresholds are drawn from the same few numbers, so that they often meet.
NUMBERS = [-np.inf, -1.5, -0.0, 0.0, 1e-45, 0.1, 1.0, 2.0, np.inf, np.nan]
FEATURES = 5


def rows(count, dtype="f4"):
    numbers = NUMBERS if np.dtype(dtype).kind == "f" else [-1, 0, 1, 2]
    return np.random.default_rng(count).choice(numbers, (count, FEATURES)).astype(dtype)


def forest(prefix, targets_of, trees=11, depth=6, modes=MODES, least=-1, chance=0.8):
    """`targets_of(rng, tree)` says what a leaf votes for."""
    rng, nodes, votes = np.random.default_rng(trees), [], []

    def grow(tree, ids, left):
        own, node = next(ids), []
        nodes.append(node)
        if not left or rng.random() > chance:
            node += tree, own, 0, "LEAF", 0.0, 0, 0, 0
            votes.extend(
                (tree, own, int(t), rng.uniform(least, 1) / 8) for t in targets_of(rng, tree)
            )
        else:
            test = int(rng.integers(FEATURES)), f"BRANCH_{rng.choice(modes)}", rng.choice(NUMBERS)
            node += tree, own, *test, grow(tree, ids, left - 1), grow(tree, ids, left - 1)
            node.append(int(rng.integers(2)))
        return own

    for tree in range(trees):
        grow(tree, itertools.count(), depth)
    names = "treeids nodeids featureids modes values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, (*zip(*nodes), *zip(*votes)))))


def first(rng, tree):
    return [0]


def all_of(count):
    return lambda rng, tree: range(count)


def some_of(count):
    return lambda rng, tree: rng.choice(count, rng.integers(1, 3), replace=False)


def regressor(count=1, targets_of=first, shape=None, **more):
    return "TreeEnsembleRegressor", forest("target", targets_of, **shape or {}) | more | {
        "n_targets": count
    }


def classifier(labels, targets_of=first, least=-1, **more):
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    more[f"classlabels_{kind}"] = labels
    return "TreeEnsembleClassifier", forest("class", targets_of, least=least) | more


def with_doubles(op_type, attributes):
    lists = ("nodes_values", "target_weights", "class_weights", "base_values")
    tensors = {f"{n}_as_tensor": np.float64(attributes.pop(n)) for n in lists if n in attributes}
    return op_type, attributes | tensors


CASES = {
    "sum": (*regressor(base_values=[0.5]), "f4"),
    "a-target-repeated-in-each-leaf": (*regressor(1, lambda *_: [0, 0, 0]), "f4"),
    "targets-repeated-in-each-leaf": (*regressor(2, lambda *_: [0, 1, 0]), "f4"),
    "deep": (*regressor(shape={"trees": 9, "depth": 30, "chance": 0.55}), "f4"),
    "lone-leaves": (*regressor(shape={"trees": 3, "depth": 0}), "f4"),
    "float-thresholds-on-doubles": (*regressor(), "f8"),
    "doubles": (*with_doubles(*regressor(3, all_of(3), base_values=[1, 2, 3])), "f8"),
    "average": (*regressor(11, all_of(11), aggregate_function="AVERAGE"), "f4"),
    "min": (*regressor(20, some_of(20), aggregate_function="MIN"), "f4"),
    "max": (*regressor(aggregate_function="MAX", base_values=[2.0]), "f4"),
    "votes": (*classifier(["c", "a", "b"], all_of(3), least=0), "f4"),
    "a-class-to-a-tree": (
        *classifier(
            [5, 6, 7],
            lambda _, tree: [tree % 3],
            post_transform="SOFTMAX",
            base_values=[0.1, 0.0, 0.2],
        ),
        "i8",
    ),
    "a-class-without-trees": (*classifier([5, 6, 7], lambda _, tree: [tree % 2]), "f4"),
    "binary-shares": (*classifier(["no", "yes"], least=0), "f4"),
    "binary-margins": (*classifier([3, 4], post_transform="LOGISTIC", base_values=[0.1]), "f4"),
    "binary-raw": (*classifier([3, 4]), "i4"),
    "binary-second": (*classifier([3, 4], lambda *_: [1], post_transform="SOFTMAX"), "f4"),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name, backend):
    op_type, attributes, dtype = CASES[name]
    model, _ = ml_node(op_type, [rows(1, dtype)], attributes)
    graph = samediff.load(model, backend=backend)
    for count in (1, 7, 8, 531):
        feeds = {"x0": rows(count, dtype)}
        assert_same(list(graph.output(feeds).values()), run_onnxruntime(model, feeds), 1e-5)
    assert not any(map(len, graph.output({"x0": rows(0, dtype)}).values()))


def test_a_row_gets_the_same_bits_alone_and_on_any_number_of_threads():
    op_type, attributes = regressor(shape={"trees": 60})
    model, feeds = ml_node(op_type, [x := rows(3001)], attributes)
    one, two = (samediff.load(model, threads=threads) for threads in (1, 2))
    expected = samediff.load(model, backend="reference").output_single(feeds)

    np.testing.assert_array_equal(two.output_single(feeds), expected)
    np.testing.assert_array_equal(one.output_single(feeds), expected)
    np.testing.assert_array_equal(two.output_single({"x0": x[5:6]}), expected[5:6])


def numbered_trees(dtype, **more):
    """Opset 5's form: four trees of three levels, in which some nodes test membership."""
    rng, count = np.random.default_rng(0), 4 * 7
    modes = rng.choice([0, 1, 2, 3, 4, 5, 6, 6], count).astype("u1")
    members = (rng.choice([0, 1, 2, 7, 40], rng.integers(1, 5), False) for _ in modes[modes == 6])
    is_last = np.tile([0, 0, 1, 1, 0, 1, 1], 4)
    for side, steps in (("true", [1] * 7), ("false", [4, 2, 0, 0, 2, 0, 0])):
        ids = np.where(is_last, rng.integers(9, size=count), np.arange(count) + np.tile(steps, 4))
        more |= {f"nodes_{side}leafs": is_last.tolist(), f"nodes_{side}nodeids": ids.tolist()}
    return more | {
        "tree_roots": [0, 7, 14, 21],
        "n_targets": 3,
        "nodes_modes": modes,
        "nodes_featureids": rng.integers(FEATURES, size=count).tolist(),
        "nodes_splits": rng.choice(NUMBERS[:-1], count).astype(dtype),
        "nodes_missing_value_tracks_true": rng.integers(2, size=count).tolist(),
        "membership_values": np.concatenate([[*one, np.nan] for one in members]).astype(dtype),
        "leaf_targetids": [0, 1, 2] * 3,
        "leaf_weights": rng.standard_normal(9).astype(dtype),
    }


@pytest.mark.parametrize(
    ("dtype", "settings"), [("f4", {}), ("f8", {"aggregate_function": 3, "post_transform": 3})]
)
def test_opset_5_matches_onnxruntime(dtype, settings, backend):
    attributes = numbered_trees(dtype, **settings)
    x = rows(300, dtype).clip(-2, 7).round()  # ONNX Runtime tests only integers for membership
    assert_matches(*ml_node("TreeEnsemble", [x], attributes, 5), backend)


def test_a_tree_too_large_for_short_jumps():
    """Its leaves count up from left to right, and it searches for the feature among them."""
    count = 2**16 - 1
    splits = np.arange(1, count + 1)
    level = np.log2(splits).astype(int)
    children = {"true": 2 * splits - 1, "false": 2 * splits}
    attributes = {
        "tree_roots": [0],
        "n_targets": 1,
        "nodes_modes": np.ones(count, "u1"),
        "nodes_featureids": [0] * count,
        "nodes_splits": np.float32((2 * (splits - 2**level) + 1) * 2 ** (15 - level)),
        "leaf_targetids": [0] * (count + 1),
        "leaf_weights": np.arange(count + 1, dtype="f4"),
    }
    for side, ids in children.items():
        attributes[f"nodes_{side}leafs"] = (ids // count).clip(max=1).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(ids < count, ids, ids - count).tolist()
    x = np.random.default_rng(0).uniform(0, count, (101, 1)).astype("f4")
    model, feeds = ml_node("TreeEnsemble", [x], attributes, 5)

    np.testing.assert_array_equal(
        samediff.load(model).output_single(feeds), np.floor(x), strict=True
    )


def stump(**changes):
    return changes | {
        name: value
        for name, value in {
            "nodes_treeids": [0, 0, 0],
            "nodes_nodeids": [0, 1, 2],
            "nodes_featureids": [0, 0, 0],
            "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
            "nodes_values": [0.5, 0.0, 0.0],
            "nodes_truenodeids": [1, 0, 0],
            "nodes_falsenodeids": [2, 0, 0],
            "class_treeids": [0, 0, 0, 0],
            "class_nodeids": [1, 1, 2, 2],
            "class_ids": [0, 1, 0, 1],
            "class_weights": [0.7, 0.3, 0.1, 0.9],
            "classlabels_int64s": [10, 20],
        }.items()
        if name not in changes
    }


@pytest.mark.parametrize("trees", [6, 20, 100])
def test_a_tie_goes_to_the_first_class(trees, backend):
    """As in scikit-learn. Ten votes of 0.05 come to more than a half in float32."""
    attributes = forest("class", first, trees, depth=0) | {"classlabels_int64s": [10, 20]}
    attributes["class_weights"] = [0.0, 1 / trees] * (trees // 2)
    model, feeds = ml_node("TreeEnsembleClassifier", [rows(1)], attributes)

    assert samediff.load(model, backend=backend).output(feeds)["y0"].tolist() == [10]


def test_of_two_scored_classes_the_higher_wins():
    model, feeds = ml_node("TreeEnsembleClassifier", [np.float32([[0], [1]])], stump())

    assert samediff.load(model).output(feeds)["y0"].tolist() == [10, 20]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
        ({"nodes_nodeids": [0, 1, 1]}, "different ids"),
        ({"nodes_featureids": [5, 0, 0]}, "read 6 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "no feature -1"),
        ({"nodes_values": [0.5]}, "equally long"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "mode cannot be 'BRANCH'"),
        ({"class_ids": [0, 1, 0, 2]}, "no target 2"),
        ({"base_values": [1.0, 2.0, 3.0]}, "base values"),
    ],
)
def test_a_damaged_ensemble_is_refused(changes, message):
    model, _ = ml_node("TreeEnsembleClassifier", [rows(2)], stump(**changes))
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(model)


def test_too_few_features_are_refused_when_they_are_fed():
    model, _ = ml_node("TreeEnsembleClassifier", [rows(2)], stump(nodes_featureids=[4, 0, 0]))
    graph = samediff.load(model, shapes={"x0": (None, None)}, trust_shapes=True)

    assert graph.output({"x0": np.ones((9, 6), "f4")})["y0"].tolist() == [20] * 9
    with pytest.raises(samediff.SameDiffError, match="read 5 features"):
        graph.output({"x0": np.ones((9, 4), "f4")})


def test_trees_are_written_back_as_they_came_through_an_archive(tmp_path):
    op_type, attributes, _ = CASES["votes"]
    model, feeds = ml_node(op_type, [rows(9)], attributes)
    samediff.load(model).save(tmp_path / "model.samediff")
    graph = samediff.load(tmp_path / "model.samediff")
    graph.save(tmp_path / "model.onnx")

    assert_same(list(graph.output(feeds).values()), run_onnxruntime(model, feeds))
    assert model.graph.node[0].SerializeToString() in (tmp_path / "model.onnx").read_bytes()
