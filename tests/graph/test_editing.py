"""Edits show in the next run, and refused ones change nothing."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import samediff
from samediff import SameDiff, SameDiffError, VariableType

X = np.float32([[1, 2], [3, -4], [0.5, 6]])
W = np.float32([[2, -1], [0.5, 3]])
FEEDS = {"x": X}


@pytest.fixture
def graph(backend):
    """y = (x w + b)^2 / 2, with its gradient for b, and both of them run once."""
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", ["batch", 2])
    h = x.mmul(graph.var("w", W), name="product").add(graph.constant("b", W[0]), name="h")
    h.mul(h, name="square").mul(0.5, name="y")
    graph.var("wide", np.ones((2, 5), "float32"))
    graph.constant("whole", [1, 2])
    graph.grad("y", "b")
    graph.output(FEEDS, ["y", "b-grad"])
    graph.calculate_gradients(FEEDS, "b", "y")
    return graph


def assert_computes(graph, h, b_gradient, feeds=FEEDS):
    results = graph.output(feeds, ["y", "b-grad"])
    np.testing.assert_allclose(results["y"], h * h / 2, 1e-6, strict=True)
    for found in (results["b-grad"], graph.calculate_gradients(feeds, "b", "y")["b"]):
        np.testing.assert_allclose(found, b_gradient, 1e-6, strict=True)


H = X @ W + W[0]
EDITS = {
    "assign-variable": (lambda g: g.assign_array("w", -W), W[0] - X @ W, None),
    "assign-constant": (lambda g: g.associate_array_with_variable(W[1], "b"), X @ W + W[1], None),
    "assign-shape": (lambda g: setattr(g["b"], "value", 3), X @ W + 3, (X @ W + 3).sum()),
    "rewire": (lambda g: g.replace_input(g["h"].producer, 0, "x"), X + W[0], None),
    "rewire-to-later": (lambda g: g.replace_arg_for(0, g["x"] * 3, "h"), 3 * X + W[0], None),
    "cut": (lambda g: g.replace_input("h", -1, "x"), X @ W + X, np.float32([0, 0])),
    "freeze": (lambda g: g.convert_to_constant("w"), H, None),
    "unfreeze": (lambda g: g.convert_to_variable("b"), H, None),
    "widen": (
        lambda g: g.convert_data_types(dict.fromkeys("xwb", "float64")),
        H.astype("float64"),
        None,
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_the_next_run_shows_the_edit(graph, name):
    edit, h, b_gradient = EDITS[name]
    edit(graph)
    assert_computes(graph, h, h.sum(0) if b_gradient is None else b_gradient)


def test_repeated_edits_leave_no_litter(graph):
    count = len(graph.nodes)
    for _ in range(3):
        graph.convert_to_variable("b")
        graph.convert_to_constant("b")
    assert len(graph.nodes) == count


def test_second_derivatives_follow_edits():
    graph = SameDiff(backend="reference")
    x = graph.placeholder("x", [])
    y = x.mul(x, name="square") * x
    (second,) = graph.grad(graph.grad(y, x), x)
    assert second.eval({x: 2}) == 12
    graph.replace_input(y.producer, 1, "square")
    assert second.eval({x: 2}) == 48


def test_renaming(graph):
    graph.set_outputs("y")
    graph.rename_variable("x", "input")
    graph["product"].rename("x")
    assert_computes(graph, H, H.sum(0), {"input": X})
    graph["y"].rename("z")
    assert list(graph.output({"input": X})) == ["z"]
    with pytest.raises(SameDiffError, match="no value is fed for 'input'"):
        graph.output(FEEDS, ["input"])


def test_an_assigned_shape_reaches_what_follows(backend):
    graph = SameDiff(backend=backend)
    y = graph.placeholder("x", [3, 2]).reshape(graph.constant("shape", [2, 3])).sum(0)
    assert y.eval(FEEDS).shape == y.shape == (3,)
    graph["shape"].value = [1, 6]
    assert y.eval(FEEDS).shape == y.shape == (6,)


REFUSED = [
    (lambda g: g.replace_input("product", 0, "square"), "cycle, .*'product'.*while_loop"),
    (lambda g: g.replace_input("h", 0, "h"), "cycle"),
    (lambda g: g.replace_input("h", 1, "b-grad"), "cycle"),
    (lambda g: g.replace_input("product", 1, "wide"), "add 'h'.*do not broadcast"),
    (lambda g: g.replace_input("h", 1, "whole"), "cast_to"),
    (lambda g: g.replace_input("h", 2, "x"), "has 2 inputs"),
    (lambda g: g.replace_input("nowhere", 0, "x"), "no node is named"),
    (lambda g: g.replace_input(g.dup()["h"].producer, 0, "x"), "another graph"),
    (lambda g: g.assign_array("w", np.ones((2, 3))), "do not broadcast"),
    (lambda g: g.assign_array("whole", [0.5, 1]), "cannot hold"),
    (lambda g: g.assign_array("h", X), "computed and stores no value"),
    (lambda g: g.rename_variable("h", "y"), "already named"),
    (lambda g: g.convert_to_variables(["b", "whole"]), "only floats"),
    (lambda g: g.convert_to_constants(["w", "x"]), "placeholder and stores no value"),
    (lambda g: g.convert_data_types({"x": "float64", "w": "float64"}), "add 'h'.*cast_to"),
    (lambda g: g.convert_data_types({"whole": "int8", "h": "float64"}), "is computed"),
    (lambda g: g.convert_data_types({"w": "int32"}), "must be a float"),
    (lambda g: g["product"].add_control_dependency("y"), "cycle"),
]


@pytest.mark.parametrize(("edit", "message"), REFUSED)
@pytest.mark.parametrize("backend", ["reference"])
@pytest.mark.parametrize("has_gradient", [True, False])
def test_refused_edits_change_nothing(graph, has_gradient, edit, message):
    if not has_gradient and message != "cycle":
        graph._differentiator.calls.clear()  # edits then roll back step by step, without a snapshot
    before = graph.summary()
    with pytest.raises(SameDiffError, match=message):
        edit(graph)
    assert _words(graph.summary()) == _words(before)
    assert_computes(graph.dup(), H, H.sum(0))


def _words(summary):
    return [sorted(line.replace(",", "").split()) for line in summary.splitlines()]


def test_conversion_reaches_into_loops_and_branches(backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", [])

    def body(i, total):
        return i + 1, graph.if_cond(i > 0, lambda: total * 0.5 + x, lambda: i.cast_to("float32"))

    _, y = graph.while_loop([0, 1.0], lambda i, total: i < 3, body)
    graph.convert_data_types({x: "float64"})
    np.testing.assert_array_equal(y.eval({x: 0.1}), np.float64(0.1 * 0.5 + 0.1), strict=True)


def test_control_dependency(backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", [])
    y = x * 2
    y.add_control_dependency(samediff.make_op("assert")(x > 0))
    assert y.eval({x: 1}) == 2
    with pytest.raises(SameDiffError, match="does not hold"):
        y.eval({x: -1})


@pytest.mark.parametrize(
    "duplicate", [SameDiff.dup, copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))]
)
def test_copies_are_whole_and_independent(graph, duplicate):
    graph["y"].mark_as_loss()
    twin = duplicate(graph)
    assert twin.summary() == graph.summary()
    assert twin.placeholder("z", ["batch", 2]).shape == twin["x"].shape
    twin["b"].value = 0
    twin.convert_to_constant("w")
    assert_computes(twin, X @ W, (X @ W).sum())
    assert_computes(graph, H, H.sum(0))
    assert graph["w"].variable_type is VariableType.VARIABLE


def test_handles_that_an_edit_removed_can_be_copied():
    graph = SameDiff()
    x = graph.var("x", 1.0)
    removed = graph.grad(x * x, x)[0].producer.inputs[0].producer
    graph.convert_to_constant(x)
    graph.metadata["classes"] = "cat dog"
    twin, node = copy.deepcopy([graph, removed])
    assert node.outputs[0] not in twin
    assert (node.op, twin.metadata) == (removed.op, {"classes": "cat dog"})


def test_a_copy_goes_on_training_where_the_original_stood(graph):
    graph.convert_to_constant("wide")
    graph.training_config = samediff.TrainingConfig(loss=graph["y"], updater=samediff.Adam(0.1))
    graph.fit_batch(FEEDS)
    twin = pickle.loads(pickle.dumps(graph))
    assert [twin.fit_batch(FEEDS) for _ in "123"] == [graph.fit_batch(FEEDS) for _ in "123"]


def test_a_pickled_variable_works_in_another_process():
    graph = SameDiff(backend="reference")
    x = graph.placeholder("x", ["n"])[::2]
    _, y = graph.while_loop([0, x], lambda i, y: i < 2, lambda i, y: (i + 1, y * x))
    program = "import pickle, sys; y = pickle.load(sys.stdin.buffer); z = y + y.graph['x'][::2]; "
    program += "print(z.shape == y.shape, z.eval({'x': [1, 5, 2]}).tolist())"
    result = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(y))
    assert result.decode().strip() == "True [2.0, 10.0]"
