"""Weights that have left memory are still there for whatever asks for them."""

import gc
import pickle
import tempfile
import tracemalloc

import numpy as np
import onnx
import pytest

import samediff
from samediff.core import paging

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 300, 300), np.float32) / 16
X = RNG.standard_normal((5, 300), np.float32)

pytestmark = pytest.mark.skipif(not hasattr(paging.mmap, "MADV_DONTNEED"), reason="needs madvise")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "_LEAST_BYTES", 1)
    graph = samediff.SameDiff()
    x = graph.placeholder("x", ("n", 300))
    graph.outputs = [(x @ graph.constant("a", A)).mmul(graph.constant("b", B), name="y")]
    graph.save(tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def check(graph, a=A, b=B):
    np.testing.assert_allclose(graph.output({"x": X})["y"], X @ a @ b, atol=1e-4)
    np.testing.assert_array_equal(graph["a"].value, a)


def test_the_originals_leave_memory(path):
    tracemalloc.start()
    try:
        graph = samediff.load(path)
        check(graph)
        gc.collect()
        sizes = [trace.size for trace in tracemalloc.take_snapshot().traces]
    finally:
        tracemalloc.stop()
    assert sum(A.nbytes <= size < 1.1 * A.nbytes for size in sizes) == 2  # the packed forms


@pytest.fixture(params=["inside", "beside"])
def either_path(path, request):
    if request.param == "beside":
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.data")
    return path


def test_loading_reads_no_weight_into_memory(either_path):
    samediff.load(either_path)  # for the imports
    tracemalloc.start()
    try:
        graph = samediff.load(either_path)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < A.nbytes
    check(graph)


def test_the_files_may_be_cut_short_before_the_first_run(either_path):
    graph = samediff.load(either_path)
    for file in either_path.parent.glob("model.*"):
        file.write_bytes(b"")
    check(graph)


def test_weights_that_were_never_in_a_file_leave_memory_too(path):
    check(graph := samediff.load(onnx.load(path)))
    assert paging.paged_file_of(graph["a"].weight.array) is not None


def test_the_file_may_be_overwritten_or_deleted(path):
    check(graph := samediff.load(path))
    path.write_bytes(bytes(path.stat().st_size))
    graph["b"].value = 2 * B
    check(graph, b=2 * B)
    path.unlink()
    graph.save(path)
    for copy in (samediff.load(path), graph.dup(), pickle.loads(pickle.dumps(graph))):
        check(copy, b=2 * B)


def test_they_can_be_trained_afterwards(path):
    check(graph := samediff.load(path))
    graph.make_trainable("a")
    graph.training_config = samediff.TrainingConfig(graph["y"].sum(), samediff.Sgd(1e-3))
    graph.fit_batch({"x": X})
    np.testing.assert_allclose(graph["a"].value, A - 1e-3 * np.outer(X.sum(0), B.sum(1)), atol=1e-6)
    check(graph, a=graph["a"].value)


def test_without_a_temporary_folder_they_stay_in_memory(path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "missing"))
    check(samediff.load(path))
