"""Gradients that a file replaces: each is honoured, or refused."""

import numpy as np
import pytest
from formats.tensorflow.graphs import (
    call,
    const,
    function,
    graph_def,
    load,
    node,
    placeholder,
    write_saved_model,
)
from numpy.testing import assert_allclose

import samediff

X = np.float32([0.3, 1.6, -2.2])
CUSTOM = {"_gradient_op_type": "CustomGradient-7"}


def gradient(graph):
    return graph.calculate_gradients({"x": X}, ["x"])["x"]


def frozen(folder, nodes):
    return load(folder, [placeholder("x", [3]), *nodes], outputs=["y"])


def test_an_override_by_identity_passes_the_gradient_straight_through(tmp_path):
    nodes = [node("r", "Round", "x", _gradient_op_type="Identity"), node("y", "Mul", "r", "x")]
    assert_allclose(gradient(frozen(tmp_path, nodes)), X + X.round())


def test_tensorflows_swish_has_its_true_gradient(tmp_path):
    nodes = [const("beta", 2.0), node("z", "Mul", "beta", "x"), node("s", "Sigmoid", "z")]
    nodes += [node("m", "Mul", "x", "s"), node("y", "IdentityN", "m", "x", "beta", **CUSTOM)]
    s = 1 / (1 + np.exp(-2 * X))
    assert_allclose(gradient(frozen(tmp_path, nodes)), s + 2 * X * s * (1 - s), rtol=1e-5)


UNKNOWN = {
    "custom": [node("m", "Neg", "x"), node("y", "IdentityN", "m", "x", **CUSTOM)],
    "through-integers": [
        node("i", "Cast", "x", DstT=np.int32),
        node("m", "Cast", "i", DstT=np.float32),
        node("y", "IdentityN", "m", "x", **CUSTOM),
    ],
    "like-swish": [
        node("s", "Sigmoid", "x"),
        node("m", "Mul", "x", "s"),
        node("y", "IdentityN", "m", "x", **CUSTOM),
    ],
    "reversal": [node("y", "Identity", "x", _gradient_op_type="FlipGradient")],
    "prevented": [node("y", "PreventGradient", "x", message="not this way")],
}


@pytest.mark.parametrize("nodes", UNKNOWN.values(), ids=UNKNOWN)
def test_a_gradient_that_the_file_does_not_hold_is_refused(tmp_path, nodes):
    graph = frozen(tmp_path, nodes)
    assert graph.output({"x": X})["y"].shape == X.shape
    with pytest.raises(samediff.SameDiffError, match=r"replaces the gradient of 'y'|not this way"):
        gradient(graph)


def test_what_comes_after_such_a_node_is_differentiated(tmp_path):
    nodes = [node("p", "PreventGradient", "x"), const("w", 2.0), node("y", "Mul", "p", "w")]
    found = frozen(tmp_path, nodes).calculate_gradients({"x": X}, ["w"])
    assert_allclose(found["w"], X.sum(), rtol=1e-6)


def test_a_function_that_is_paired_with_a_gradient_is_refused(tmp_path):
    library = [function("f", "a", [node("b", "Neg", "a")], ["b:y:0"])]
    nodes = [placeholder("x", [3]), node("y", "PartitionedCall", "x", f=call("f"))]
    paired = graph_def(nodes, library, gradient=[{"function_name": "f", "gradient_func": "g"}])
    (path := tmp_path / "graph.pb").write_bytes(paired.SerializeToString())
    with pytest.raises(samediff.SameDiffError, match="replaces the gradient"):
        gradient(samediff.load(path))


def test_the_gradient_function_of_a_saved_model_is_used_and_archived(tmp_path):
    """The function gives no gradient for the result, and cotangent * exp(x) for x."""
    forward = [node("e", "Exp", "x"), node("m", "Log1p", "e:y:0")]
    forward += [node("wrapped", "IdentityN", "m:y:0", "x", **CUSTOM)]
    functions = [function("f", "x", forward, ["wrapped:output:0"])]
    functions += [function("g", "dy dx e", [node("r", "Mul", "dy", "e")], ["r:z:0"])]
    results = {"list_value": {"values": [{"none_value": {}}, {"tensor_spec_value": {}}]}}
    registered = [{"gradient_func": "g", "registered_op_type": "CustomGradient-7"}]
    nodes = [placeholder("x", [3]), node("h", "PartitionedCall", "x", f=call("f"))]
    folder = write_saved_model(
        tmp_path / "model",
        [*nodes, node("y", "Square", "h")],
        {"unused": np.float32([0])},
        [],
        {"serving_default": ({"x": "x:0"}, {"y": "y:0"})},
        library={"functions": functions, "registered_gradients": registered},
        object_graph_def={
            "nodes": [{"captured_tensor": {"name": "e:0"}}],
            "concrete_functions": {"g": {"bound_inputs": [0], "output_signature": results}},
        },
    )
    samediff.load(folder).save(archive := tmp_path / "model.samediff")
    for path in (folder, archive):
        expected = 2 * np.log1p(np.exp(X)) * np.exp(X)
        assert_allclose(gradient(samediff.load(path)), expected, rtol=1e-5)
