"""Adapters and batch statistics, on imported models and built ones."""

import numpy as np
import onnx
import pytest
from training.onnx_models import classifier, run_onnxruntime

import samediff as sd

X = np.random.default_rng(0).normal(1, 2, (5, 3, 8, 8)).astype(np.float32)


def pull_towards_one(graph, **config):
    loss = ((graph["y"] - 1) * (graph["y"] - 1)).mean()
    graph.training_config = sd.TrainingConfig(loss, sd.Adam(0.01), **config)


@pytest.mark.parametrize(
    ("head", "match", "shapes"),
    [
        ("gemm", None, {"conv.weight": [(6, 2), (2, 27)], "fc.weight": [(4, 2), (2, 6)]}),
        ("matmul", "/fc/*", {"fc.weight": [(6, 2), (2, 4)]}),
        ("conv", ["conv.*"], {"conv.weight": [(6, 2), (2, 27)]}),
    ],
)
def test_adapters_train_alone_and_are_merged_on_export(head, match, shapes, backend, tmp_path):
    source, tuned = classifier(tmp_path / "a.onnx", head=head, classes=4), tmp_path / "b.onnx"
    graph = sd.load(source, backend=backend)
    adapters = graph.add_lora(match, rank=2, alpha=4)
    assert [x.shape for x in adapters] == [shape for pair in shapes.values() for shape in pair]
    np.testing.assert_allclose(graph["y"].eval({"x": X}), run_onnxruntime(source, X), atol=1e-5)
    frozen = {name: graph[name].value for name in shapes}

    pull_towards_one(graph)
    losses = graph.fit([{"x": X}], 5)["loss"]
    graph.save(tuned)

    assert losses[-1] < losses[0]
    np.testing.assert_equal({name: graph[name].value for name in shapes}, frozen)
    np.testing.assert_allclose(graph["y"].eval({"x": X}), run_onnxruntime(tuned, X), atol=1e-5)
    before, after = (onnx.load(path).graph for path in (source, tuned))
    assert sorted(n.op_type for n in after.node if n.op_type != "Identity") == sorted(
        n.op_type for n in before.node if n.op_type != "Identity"
    )
    for tensor in (tensor for tensor in after.initializer if tensor.name in shapes):
        change = onnx.numpy_helper.to_array(tensor) - frozen[tensor.name]
        assert np.linalg.matrix_rank(change.reshape(len(change), -1), tol=1e-6) == 2


def test_adapters_survive_an_archive_and_merge_for_good(tmp_path):
    graph = sd.load(classifier(tmp_path / "a.onnx"), backend="reference")
    graph.add_lora(rank=2)
    pull_towards_one(graph)
    graph.fit([{"x": X}], 2)
    graph.save(tmp_path / "run.samediff")
    loaded = sd.load(tmp_path / "run.samediff", backend="reference")
    assert "fc.weight.lora_a" in loaded
    loaded.merge_lora()
    assert "fc.weight.lora_a" not in loaded
    np.testing.assert_allclose(loaded["y"].eval({"x": X}), graph["y"].eval({"x": X}), atol=1e-6)
    with pytest.raises(sd.SameDiffError, match=r"no matmul or convolution .* 'norm.*'"):
        loaded.add_lora("norm.*")
    with pytest.raises(sd.SameDiffError, match="match takes globs"):
        loaded.add_lora(8)  # meant as the rank


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_batch_norm_with_momentum_tracks_its_statistics(accumulation, backend):
    graph = sd.SameDiff(backend=backend)
    mean, variance = graph.constant("mean", np.zeros(3, "f")), graph.var("var", np.ones(3, "f"))
    x, gain = graph.placeholder("x", ("n", 3, 8, 8)), graph.var("gain", np.ones(3, "f"))
    y = graph.nn.batch_norm(x, mean, variance, gain, epsilon=0, momentum=0.75)
    graph.training_config = sd.TrainingConfig((y * y).mean(), sd.Sgd(0), accumulation=accumulation)
    y.eval({"x": X})

    assert graph.fit_batch({"x": X}) == pytest.approx(1, rel=1e-5)

    axes = (0, 2, 3)
    centre, spread = 0.25 * X.mean(axes), 0.75 + 0.25 * X.var(axes, ddof=1)
    np.testing.assert_allclose([mean.value, variance.value], [centre, spread], rtol=1e-5)
    expected = (X - centre[:, None, None]) / np.sqrt(spread[:, None, None])
    np.testing.assert_allclose(y.eval({"x": X}), expected, atol=1e-5)


@pytest.mark.parametrize("asked", [False, True])
def test_imported_statistics_are_frozen_unless_asked(asked, backend, tmp_path):
    graph = sd.load(classifier(tmp_path / "a.onnx"), backend=backend)
    graph.make_trainable("fc.*")
    mean, seen = graph["norm.mean"].value, graph["conv"].eval({"x": X})
    pull_towards_one(graph, batch_statistics=asked)

    graph.fit_batch({"x": X})
    graph.save(tmp_path / "b.onnx")

    share, axes = 0.1 * asked, (0, 2, 3)
    saved = sd.load(tmp_path / "b.onnx", backend="reference")
    nodes = onnx.load(tmp_path / "b.onnx").graph.node
    (norm,) = (node for node in nodes if node.op_type == "BatchNormalization")
    gain, _, *statistics = (saved[name].eval() for name in norm.input[1:])
    expected = [mean + share * (seen.mean(axes) - mean), 1 + share * (seen.var(axes, ddof=1) - 1)]
    np.testing.assert_allclose(statistics, expected, rtol=1e-4)
    assert gain.tolist() == [1] * 6
    found = run_onnxruntime(tmp_path / "b.onnx", X)
    np.testing.assert_allclose(graph["y"].eval({"x": X}), found, atol=1e-5)


@pytest.mark.parametrize("inside", ["branch", "composite"])
def test_statistics_that_cannot_be_tracked_are_refused(inside):
    class Block(sd.CompositeOp):
        op_name = f"block_in_{inside}"

        def decompose(self, x, mean, variance):
            return x.graph.nn.batch_norm(x, mean, variance, momentum=0.9)

    graph = sd.SameDiff(backend="reference")
    x = graph.placeholder("x", (None, 2)) * graph.var("w", 1.0)
    stored = x, graph.zero("mean", 2), graph.one("variance", 2)
    if inside == "branch":
        y = graph.if_cond(x.sum() > 0, lambda: Block().decompose(*stored), lambda: x)
    else:
        y = Block()(*stored)
    graph.training_config = sd.TrainingConfig(y.sum())
    with pytest.raises(sd.SameDiffError, match="cannot track"):
        graph.fit_batch({"x": np.eye(2)})
