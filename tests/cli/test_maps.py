"""Models that take or give maps, as scikit-learn's do."""

import numpy as np
import onnx
from formats.onnx.models import ml_node
from formats.onnx.test_ml import VECTORIZER, X


def saved(path, labels):
    onnx.save(ml_node("ZipMap", [X], {"classlabels_strings": list(labels)})[0], path)


def test_run_shows_some_maps_and_saves_them_as_a_table(samediff, tmp_path):
    saved(tmp_path / "model.onnx", "dcba")
    np.save(tmp_path / "x.npy", X)

    printed = samediff("run", "model.onnx", "--input", "x.npy", "--save", "y.npy").out

    assert "y0: list of maps from string to float32\n{'a': " in printed and "and 7 more" in printed
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy")["d"], X[:, 0], strict=True)


def test_run_reads_a_map_from_json(samediff, tmp_path):
    onnx.save(VECTORIZER, tmp_path / "model.onnx")
    (tmp_path / "row.json").write_text('{"a": 1.5, "c": 2}', encoding="utf-8-sig")

    samediff("run", "model.onnx", "--input", "row.json", "--save", "y.npy")

    assert np.load(tmp_path / "y.npy").tolist() == [[0, 1.5, 2]]


def test_diff_compares_maps_by_key(samediff, tmp_path):
    for labels in ("abcd", "bacd", "abce"):
        saved(tmp_path / f"{labels}.onnx", labels)

    samediff("diff", "abcd.onnx", "abcd.onnx")
    samediff("diff", "abcd.onnx", "bacd.onnx", status=1)
    assert "a map from" in samediff("diff", "abcd.onnx", "abce.onnx", status=1).out
