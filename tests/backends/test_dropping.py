"""The memory of a graph goes when its user drops it, and not when Python next collects."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import samediff
from samediff.backends import workspace
from samediff.core import paging
from samediff.graph import handle

W = np.random.default_rng(0).standard_normal((64, 64), np.float32)
FEEDS = {"x": W[:3]}


@pytest.fixture(autouse=True)
def without_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def arenas(monkeypatch):
    """A weak reference to each piece of memory that a run has taken."""
    made, allocate = [], workspace.aligned_bytes

    def watched(count):
        made.append(weakref.ref((memory := allocate(count)).base))
        return memory

    monkeypatch.setattr(workspace, "aligned_bytes", watched)
    return made


def built():
    graph = samediff.SameDiff(threads=1)
    graph.outputs = [graph.placeholder("x", ("n", 64)).mmul(graph.var("w", W), name="y")]
    return graph


@pytest.fixture(params=["m.onnx", "m.samediff"])
def path(request, tmp_path, monkeypatch):
    built().save(path := tmp_path / request.param)
    monkeypatch.setattr(handle, "_LEAST_COLLECTED_BYTES", W.nbytes)
    monkeypatch.setattr(paging, "_LEAST_BYTES", 1)
    return path


def trained(graph):
    graph.make_trainable()
    graph.training_config = samediff.TrainingConfig(graph["y"].sum(), samediff.Adam())
    graph.fit({"x": W}, progress=False)


def refused(graph):
    row = graph["y"][graph.placeholder("i", (), "int64")]
    with contextlib.suppress(samediff.SameDiffError):
        row.eval(FEEDS | {"i": 3})


USES = {
    "run": lambda graph: graph.output(FEEDS),
    "differentiated": lambda graph: graph.calculate_gradients(FEEDS, "w", graph["y"].max(1)),
    "trained": trained,
    "refused": refused,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_large_weights_go_with_their_graph(path, use):
    use(graph := samediff.load(path))
    array = weakref.ref(graph["w"].weight.array)
    del graph
    assert array() is None


def test_large_weights_go_with_their_session(path):
    (session := samediff.InferenceSession(path)).run(None, FEEDS)
    array = weakref.ref(session._graph["w"].weight.array)
    del session
    assert array() is None


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_memory_of_runs_goes_with_a_small_graph_too(use, arenas):
    use(graph := built())
    assert any(memory() is not None for memory in arenas)
    del graph
    assert all(memory() is None for memory in arenas)


def test_a_variable_keeps_its_graph_usable(path):
    trained(graph := samediff.load(path))
    y, w = graph["y"], graph["w"].value
    del graph
    assert y.graph is y.producer.graph is y.graph["w"].graph
    np.testing.assert_allclose(y.graph.nn.relu(y).eval(FEEDS), (W[:3] @ w).clip(0), atol=1e-4)
    assert y.graph.fit_batch(FEEDS) == pytest.approx((W[:3] @ w).sum(), rel=1e-4)
