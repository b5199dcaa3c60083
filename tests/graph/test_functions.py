"""One graph inside another."""

import re
import zipfile

import numpy as np
import pytest

from samediff import SameDiff, SameDiffError, load

X = np.float32([[1, 2], [3, -4], [0.5, 6]])
W = np.float32([[2, -1], [0.5, 3]])


@pytest.fixture
def layer():
    graph = SameDiff()
    product = graph.placeholder("x", ["batch", 2]).mmul(graph.var("w", W), name="product")
    product.add(graph.placeholder("shift", ["batch", 1]), name="y")
    return graph


def test_two_models_are_joined(layer, backend):
    joined = SameDiff(backend=backend)
    first = layer.invoke_graph_on(joined, outputs="product", scope="a")["product"]
    y = layer.invoke_graph_on(joined, {"x": first}, scope="a")["y"]
    layer["w"].value = 0 * W
    feeds = {"a/x": X, "a_1/shift": X[:, :1]}

    gradients, outputs = joined.calculate_gradients_and_outputs(feeds, ["a/w", "a_1/w"])

    assert y.shape == joined["a/x"].shape
    np.testing.assert_allclose(outputs["a_1/y"], X @ W @ W + X[:, :1])
    np.testing.assert_allclose(gradients["a/w"], X.T @ np.ones((3, 2)) @ W.T)
    np.testing.assert_allclose(gradients["a_1/w"], (X @ W).T @ np.ones((3, 2)))


def test_uses_of_a_function_share_weights(backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", [None, 2])
    graph.define_function("dense", lambda function, x: x @ function.var("w", W), [x])

    def dense(x):
        return graph.invoke_function_on("dense", graph, [x]).popitem()[1]

    with graph.name_scope("first"):
        h = dense(x)
    _, y = graph.while_loop([0, h], lambda i, h: i < 2, lambda i, h: (i + 1, dense(h)))

    assert [w.name for w in graph.variables if w.weight] == ["dense/w"]
    assert graph.defined_function_names == ["dense"]
    np.testing.assert_allclose(y.eval({x: X}), X @ W @ W @ W)


def test_a_graph_in_itself(layer):
    y = layer.invoke_graph_on(layer, {"x": "y", "w": "w", "shift": "shift"})["y"]
    np.testing.assert_allclose(y.eval({"x": X, "shift": np.ones((3, 1))}), (X @ W + 1) @ W + 1)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": "whole"}, r"'whole' is int64\[3, 2\], but it stands for 'x'.*cast_to"),
        ({"x": "column"}, "stands for 'x'.*reshape"),
        ({"z": "column"}, "no variable is named 'z'"),
        (["matrix", "column"], "do not broadcast"),
        (["matrix"] * 3, "found 3 inputs"),
    ],
)
def test_inputs_that_do_not_fit(layer, inputs, message):
    target = SameDiff()
    target.placeholder("whole", [3, 2], "int64")
    target.placeholder("matrix", [3, 2])
    target.placeholder("column", [4, 1])
    before = target.summary()
    with pytest.raises(SameDiffError, match=message):
        layer.invoke_graph_on(target, inputs)
    assert target.summary() == before


def test_names_of_functions(layer):
    graph = SameDiff()
    graph.put_sub_function("layer", layer)
    assert graph.get_function("layer") is layer
    with pytest.raises(SameDiffError, match="is taken"):
        graph.put_sub_function("layer", SameDiff())
    with pytest.raises(SameDiffError, match="The choices are 'layer'"):
        graph.get_function("other")


def with_dense(graph, name):
    if "x" not in graph:
        graph.placeholder("x", (1, 3))
    graph.define_function(name, lambda f, h: h @ f.var("w", shape=(3, 3), init="xavier"), ["x"])
    return graph


def test_functions_start_from_weights_of_their_own():
    graph = with_dense(with_dense(SameDiff(), "a"), "b")
    again = with_dense(SameDiff(), "a")
    a, b, a_again = (g.get_function(n)["w"].value for g, n in zip((graph, graph, again), "aba"))
    assert (a != b).all()
    np.testing.assert_array_equal(a, a_again)


def test_a_function_takes_another_weight_of_its_name_only_when_told_to():
    graph = with_dense(SameDiff(), "dense")
    graph.var("dense/w", 2 * np.eye(3, dtype="f4"))
    with pytest.raises(SameDiffError, match=r"pass inputs=.*dense/w"):
        graph.invoke_function_on("dense", graph, ["x"])
    (y,) = graph.invoke_function_on("dense", graph, {"input": "x", "w": "dense/w"}).values()
    np.testing.assert_array_equal(y.eval({"x": [[1, 2, 3]]}), [[2, 4, 6]])


def test_functions_of_one_name_from_two_graphs_are_not_mistaken():
    graph, other = (with_dense(SameDiff(), "dense") for _ in range(2))
    graph.invoke_function_on("dense", graph, ["x"])
    with pytest.raises(SameDiffError, match="from elsewhere"):
        other.invoke_function_on("dense", graph, ["x"])


@pytest.mark.parametrize("carried", ["copied", "saved"])
def test_a_function_finds_its_weight_again_under_another_name(carried, tmp_path):
    graph = with_dense(SameDiff(), "dense")
    graph.invoke_function_on("dense", graph, ["x"])
    graph["dense/w"].rename("kernel")
    graph.save(path := tmp_path / "m.samediff")
    graph = graph.dup() if carried == "copied" else with_dense(load(path), "dense")
    (y,) = graph.invoke_function_on("dense", graph, ["x"]).values()
    assert y.producer.inputs[1] is graph["kernel"]


def reloaded_without_a_record(graph, suffix, folder):
    """ONNX has no place to say which weights are a function's, and older archives do not say it."""
    graph.function_weights.clear()
    graph.save(path := folder / f"m{suffix}")
    if suffix == ".samediff":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, re.sub(rb'"function_weights": ?\{\},', b"", data))
    return with_dense(load(path), "dense")


@pytest.mark.parametrize("suffix", [".onnx", ".samediff"])
def test_a_function_knows_its_weight_in_a_file_by_the_nodes_that_read_it(suffix, tmp_path):
    graph = with_dense(SameDiff(), "dense")
    graph.invoke_function_on("dense", graph, ["x"])
    graph["dense/w"].value = 2 * np.eye(3)
    graph = reloaded_without_a_record(graph, suffix, tmp_path)
    (y,) = graph.invoke_function_on("dense", graph, ["x"]).values()
    np.testing.assert_array_equal(y.eval({"x": [[1, 2, 3]]}), [[2, 4, 6]])


@pytest.mark.parametrize("suffix", [".onnx", ".samediff"])
def test_a_function_leaves_a_files_other_weight_of_its_name(suffix, tmp_path):
    graph = with_dense(SameDiff(), "dense")
    with graph.name_scope("dense"):
        graph.outputs = [graph["x"] + graph.var("w", np.eye(3, dtype="f4"))]
    graph = reloaded_without_a_record(graph, suffix, tmp_path)
    with pytest.raises(SameDiffError, match="from elsewhere"):
        graph.invoke_function_on("dense", graph, ["x"])
