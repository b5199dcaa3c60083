"""Feeding a computed tensor, and replacing several weights at once."""

import numpy as np
import onnx
import onnxruntime
import pytest

import samediff
from samediff import SameDiffError

MODEL = """<ir_version: 8, opset_import: ["": 17]>
    net (float[n, 2] x) => (float[n, 2] y)
    <float[2, 3] u = {1, -2, 3, 4, 5, -6}, float[3, 2] w = {1, 2, 3, 4, 5, 6}, float[2] b = {7, 8}>
    { p = MatMul(x, u)  h = Relu(p)  y = Gemm(h, w, b) }"""
X = np.array([[1, 2], [-3, 1]], "float32")
H = np.arange(-6, 6, dtype="float32").reshape(4, 3)


@pytest.fixture
def graph(backend, tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "net.onnx")
    return samediff.load(tmp_path / "net.onnx", backend=backend)


def test_a_fed_inner_tensor_stands_for_what_would_compute_it(graph):
    u, w, b = (graph[name].value for name in "uwb")
    for h in (H, H[:1]):
        np.testing.assert_allclose(graph.output({"h": h})["y"], h @ w + b)
    found = graph.output({graph["h"]: H, "x": X}, ["p", "h", "y"])
    for name, expected in {"p": X @ u, "h": H, "y": H @ w + b}.items():
        np.testing.assert_allclose(found[name], expected)
    np.testing.assert_allclose(graph.output({"x": X})["y"], np.maximum(X @ u, 0) @ w + b)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_stop_at_a_fed_inner_tensor(graph, training):
    found = graph.calculate_gradients({"h": H}, ["h", "w", "u"], "y", training=training)
    np.testing.assert_allclose(found["h"], np.ones((4, 2)) @ graph["w"].value.T)
    np.testing.assert_allclose(found["w"], H.T @ np.ones((4, 2)))
    assert not found["u"].any()


@pytest.mark.parametrize(
    ("feeds", "message"),
    [({"h": X}, r"feed 'h'.*\[2, 2\]"), ({"h": H, "h:0": H}, "twice"), ({"y": X}, "fed for 'x'")],
)
def test_bad_inner_feeds_are_refused(graph, feeds, message):
    with pytest.raises(SameDiffError, match=message):
        graph.output(feeds, ["h"])


def test_a_weight_and_its_bias_change_size_together(graph, tmp_path):
    hidden = np.maximum(X @ graph["u"].value, 0)
    graph.make_trainable()
    graph.training_config = samediff.TrainingConfig("y", samediff.Adam(0.0))
    graph.fit_batch({"x": X})
    graph.assign_arrays({"w": H.T, graph["b"]: [1, 2, 3, 4]})
    expected = hidden @ H.T + [1, 2, 3, 4]

    assert graph.fit_batch({"x": X}) == pytest.approx(expected.sum())
    graph.save(tmp_path / "wider.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "wider.onnx")
    assert session.get_outputs()[0].shape[1] == 4
    np.testing.assert_allclose(session.run(None, {"x": X})[0], expected)


@pytest.mark.parametrize("arrays", [{"w": H.T, "b": [1, 2, 3]}, {"b": [0, 0], "h": H}, [H]])
def test_arrays_that_do_not_fit_change_nothing(graph, arrays):
    before = graph.output({"x": X})["y"]
    with pytest.raises(SameDiffError):
        graph.assign_arrays(arrays)
    np.testing.assert_array_equal(graph.output({"x": X})["y"], before)


def test_a_session_refuses_them_as_onnx_runtime_does():
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    with pytest.raises(Exception, match="h") as theirs:
        onnxruntime.InferenceSession(model).run(None, {"x": X, "h": H})
    with pytest.raises(theirs.type, match="'h' is no placeholder"):
        samediff.InferenceSession(model).run(None, {"x": X, "h": H})
