"""`samediff finetune`, and `evaluate` and `run` on what it writes."""

import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.models import COLOURS, X
from PIL import Image
from tensorboard.compat.proto import graph_pb2
from training.onnx_models import classifier, run_onnxruntime
from training.tensorflow_models import frozen_classifier

import samediff as sd

QUICK = ["--epochs", 6, "--batch-size", 6, "--lr", 0.05]


@pytest.mark.parametrize(
    ("model", "options", "words", "batch"),
    [
        ({"softmax": True}, ["--backend", "compiled"], "3 classes in place of 6", "batch"),
        ({"head": "matmul", "batch": 1}, ["--head-only"], "Made the model's fixed", "batch"),
        ({"head": "conv", "classes": 5}, ["--lora", 2], "3 classes in place of 5", "batch"),
        ({"head": "stuck", "batch": 4}, [], "gradients are accumulated", 4),
        ({"classes": 3}, ["--batch-statistics"], "is kept", "batch"),
    ],
)
def test_finetune_on_photos(model, options, words, batch, samediff, photos):
    options = [*QUICK, "--backend", "reference", "--mean", 0.5, "--std", "0.2,0.25,0.5", *options]
    printed = samediff("finetune", classifier("m.onnx", **model), photos, "-o", "t.onnx", *options)

    assert words in printed.err and "Skipped 3 files" in printed.err
    assert "mean 0.5,0.5,0.5 and std 0.2,0.25,0.5" in printed.err
    assert re.search(r"On 6 held-out examples.*accuracy +\S+ +1.0000", printed.out, re.DOTALL)
    tuned = onnx.load("t.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    first = tuned.graph.input[0].type.tensor_type.shape.dim[0]
    assert (first.dim_param or first.dim_value) == batch
    pure = (np.array([*COLOURS.values(), COLOURS["red"]]) / 255 - 0.5) / [0.2, 0.25, 0.5]
    pictures = np.tile(pure[:, :, None, None], (8, 8)).astype(np.float32)
    assert run_onnxruntime("t.onnx", pictures).argmax(axis=1).tolist() == [0, 1, 2, 2]

    measured = json.loads(samediff("evaluate", "t.onnx", photos, "--json").out)
    assert (measured["examples"], measured["accuracy"]) == (24, 1)
    printed = samediff("run", "t.onnx", "--input", photos / "green/0.JPG")
    assert "std 0.2,0.25,0.5" in printed.err and re.search(r"\n  0  green \d", printed.out)


@pytest.mark.parametrize("batch", [-1, 1])
@pytest.mark.parametrize("style", ["keras", "slim"])
def test_finetune_a_tensorflow_file(style, batch, samediff, photos):
    options = [*QUICK, "--backend", "reference", "--mean", 0.5, "--std", 0.25]
    model = frozen_classifier("m.pb", batch, style)
    printed = samediff("finetune", model, photos, "-o", "t.onnx", *options)
    assert "as NHWC" in printed.err and ("Made the model's fixed" in printed.err) == (batch == 1)
    pure = (np.array(list(COLOURS.values()), np.float32) / 255 - 0.5) / 0.25
    scores = run_onnxruntime("t.onnx", np.tile(pure[:, None, None], (8, 8, 1)))
    assert scores.argmax(axis=1).tolist() == [0, 1, 2]
    np.testing.assert_allclose(scores.sum(axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"x": X, "y": [0, 1, 0, 1]}, ["0", "1"]),
        ({"features": X, "labels": ["b", "a", "b", "a"]}, ["a", "b"]),
        ({"x": X, "kind": np.eye(2)[[0, 1, 0, 1]], "classes": ["no", "yes"]}, ["no", "yes"]),
        ({"images": np.zeros((4, 20, 20), np.uint8), "labels": [0, 2, 0, 2]}, ["0", "1", "2"]),
    ],
)
def test_finetune_on_arrays(arrays, classes, samediff):
    np.savez("d.npz", **arrays)
    options = ["--epochs", 1, "--backend", "reference", "--curves", "c.png"]
    samediff("finetune", classifier("m.onnx"), "d.npz", "-o", "t.onnx", *options)
    metadata = {entry.key: entry.value for entry in onnx.load("t.onnx").metadata_props}
    assert json.loads(metadata["samediff.classes"]) == classes
    assert run_onnxruntime("t.onnx", X).shape == (4, len(classes))
    assert "accuracy" in samediff("evaluate", "t.onnx", "d.npz", "--backend", "reference").out


def test_finetune_resumes_to_the_same_file(samediff, photos, tmp_path, monkeypatch):
    model = classifier("m.onnx", batch=1, head="matmul")
    command = ["finetune", model, photos, *QUICK, "--batch-statistics", "-o"]
    samediff(*command, "whole.onnx")

    def press_ctrl_c(_, at):
        if at.state.iteration == 7:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(sd.CheckpointListener, "iteration_done", press_ctrl_c)
        assert "--resume" in samediff(*command, "t.onnx", status=130).err
    assert not (tmp_path / "t.onnx").exists()
    assert "preprocessing" in samediff(*command, "t.onnx", "--resume", "--mean", 0, status=1).err
    assert "after 2 epochs and 1 step" in samediff(*command, "t.onnx", "--resume").err
    assert not list(tmp_path.glob("*.checkpoint.*"))
    assert (tmp_path / "t.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()


def test_finetune_writes_an_archive_of_a_model_whose_batch_it_freed(samediff):
    np.savez("d.npz", x=X, y=[0, 1, 0, 1])
    options = ["-o", "t.samediff", "--epochs", 1, "--backend", "reference"]
    assert (
        "Made the model's fixed"
        in samediff("finetune", classifier("m.onnx", batch=1), "d.npz", *options).err
    )
    np.save("x.npy", X)  # the archive also has an input for labels, which its output does not need
    assert "y: float32[4, 2]" in samediff("run", "t.samediff", "-i", "x.npy", *options[-2:]).out


def test_numbered_folders_keep_their_numbers(samediff, tmp_path):
    for number in range(11):
        (tmp_path / f"d/{number}").mkdir(parents=True)
        Image.new("L", (8, 8), number).save(f"d/{number}/a.png")
    options = ["--epochs", 1, "--backend", "reference"]
    samediff("finetune", classifier("m.onnx", classes=11), "d", "-o", "t.onnx", *options)
    assert json.loads(sd.load("t.onnx").metadata["samediff.classes"]) == list(map(str, range(11)))


def test_the_parts_of_a_data_set_are_not_taken_for_classes(samediff, photos):
    for part in ("test", "train"):
        shutil.copytree(photos, f"set/{part}")
    printed = samediff("finetune", classifier("m.onnx"), "set", "-o", "t.onnx", status=1)
    assert re.search("not classes.*such as set.train", printed.err)


def test_finetune_can_stay_out_of_a_job(samediff, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    np.savez("d.npz", x=X, y=[0, 1, 0, 1])
    options = ["--epochs", 1, "--backend", "reference", "--no-data-parallel"]
    samediff("finetune", classifier("m.onnx"), "d.npz", "-o", "t.onnx", *options)
    assert run_onnxruntime("t.onnx", X).shape == (4, 2)


def test_scores_vouch_for_the_end_of_a_graph_def_without_a_version(samediff, photos):
    model = frozen_classifier("m.pb", -1, "slim", classes=3)
    graph = graph_pb2.GraphDef.FromString(Path(model).read_bytes())
    graph.node.add(op="Neg", name="other", input=["logits"])
    Path(model).write_bytes(graph.SerializeToString())
    options = ["--backend", "reference", "--mean", 0.5, "--std", 0.25]

    assert "--scores" in samediff("evaluate", model, photos, *options, status=1).err
    assert "accuracy" in samediff("evaluate", model, photos, *options, "--scores", "logits").out
    samediff("finetune", model, photos, "-o", "t.onnx", "--epochs", 1, *options, "--scores", "y")
    assert [y.name for y in onnx.load("t.onnx").graph.output] == ["y"]
