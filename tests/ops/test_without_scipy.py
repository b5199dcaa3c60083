"""Ordinary models need no SciPy, and the ops that do say how to get it."""

import sys

import numpy as np
import onnxruntime
import pytest
import scipy.special

import samediff

X = np.linspace(-6, 6, 48).reshape(6, 8)
ERF, ERFC = scipy.special.erf(X), scipy.special.erfc(X)
GELU = X * scipy.special.ndtr(X)


@pytest.fixture(autouse=True)
def no_scipy(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "scipy"]:
        monkeypatch.setitem(sys.modules, name, None)


def test_a_layer_with_gelu_is_tuned_and_exported(backend, tmp_path):
    graph, feeds = samediff.SameDiff(backend=backend), {"x": X.astype("f")}
    h = graph.placeholder("x", X.shape) @ graph.var("w", np.eye(8, dtype="f"))
    y = (graph.nn.gelu(h) + graph.math.erfc(h)).rename("y")
    graph.outputs = [y]
    np.testing.assert_allclose(y.eval(feeds), GELU + ERFC, atol=1e-5)
    graph.training_config = samediff.TrainingConfig((y * y).mean(), updater=samediff.Sgd(1e-3))
    assert graph.fit_batch(feeds) > graph.fit_batch(feeds)
    graph.save(path := tmp_path / "tuned.onnx")
    (found,) = onnxruntime.InferenceSession(path).run(["y"], feeds)
    np.testing.assert_allclose(found, y.eval(feeds), atol=1e-5)


@pytest.mark.parametrize(("name", "expected"), [("erf", ERF), ("erfc", ERFC)])
def test_the_error_functions_are_exact(name, expected):
    np.testing.assert_allclose(getattr(samediff.math, name)(X.T), expected.T, rtol=1e-14)


def test_a_special_function_says_what_to_install(backend):
    graph = samediff.SameDiff(backend=backend)
    y = graph.math.digamma(graph.placeholder("x", X.shape, "float64"))
    with pytest.raises(samediff.SameDiffError, match=r"samediff\[scipy\]"):
        y.eval({"x": X})
