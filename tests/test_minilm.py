"""The whole path on a published model: load, run, tune and write back."""

import numpy as np
import onnxruntime
import pytest

import samediff

pytestmark = pytest.mark.slow


def tokens(lengths):
    mask = np.int64(np.arange(max(lengths)) < np.array(lengths)[:, None])
    ids = np.random.default_rng(0).integers(2000, 12000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}


def assert_matches_onnxruntime(graph, path):
    session = onnxruntime.InferenceSession(path)
    for feeds in (tokens([9]), tokens([37, 20, 5])):
        (actual,), (expected,) = graph.output(feeds).values(), session.run(None, feeds)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_minilm_runs_trains_and_is_written_back(hub_file, tmp_path):
    path = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph, feeds = samediff.load(path), tokens([12, 7])
    assert_matches_onnxruntime(graph, path)
    assert not graph.explain(feeds).host_steps

    graph.make_trainable()
    loss = ((graph.outputs[0] - 0.3) ** 2).mean()
    graph.training_config = samediff.TrainingConfig(loss=loss, updater=samediff.Adam(1e-4))
    losses = [graph.fit_batch(feeds) for _ in range(4)]
    assert losses[-1] < 0.99 * losses[0]

    graph.save(tmp_path / "tuned.onnx")
    assert_matches_onnxruntime(graph, tmp_path / "tuned.onnx")
