import json
import re
import shutil
import signal
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps
from training.onnx_models import classifier, run_onnxruntime
from training.tensorflow_models import frozen_classifier

import samediff as sd
from samediff.training.classifiers.pictures import Preprocessing

COLOURS = {"blue": (30, 60, 220), "green": (40, 200, 60), "red": (220, 40, 30)}
QUICK = ["--epochs", 6, "--batch-size", 6, "--lr", 0.05]
X = np.random.default_rng(0).standard_normal((4, 3, 8, 8), np.float32)


@pytest.fixture
def photos(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "photos"
    for name, colour in COLOURS.items():
        (folder / name / "more").mkdir(parents=True)
        for i in range(8):
            pixels = (colour + rng.integers(-25, 25, (10 + i, 14, 3))).astype(np.uint8)
            file = [f"{i}.JPG", f"{i}.png", f"more/{i}.webp"][i % 3]
            Image.fromarray(pixels).save(folder / name / file)
    for stray in ("README.txt", "red/notes.txt", "red/empty.jpg", "red/._1.png", ".DS_Store"):
        (folder / stray).write_text("")
    return folder


def test_demo(samediff, tmp_path):
    printed = samediff("demo", "--keep", "models")
    accuracies = [float(x) for x in re.findall(r"([\d.]+)%", printed.out)]
    assert len(accuracies) == 2 and min(accuracies) >= 97
    assert "epoch 1/" in printed.err
    ops = {node.op_type for node in onnx.load(tmp_path / "models/parity.onnx").graph.node}
    assert {"Conv", "LRN", "MaxPool"} <= ops


def test_python_dash_m_gives_help_with_examples():
    command = [sys.executable, "-m", "samediff", "run", "--help"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "samediff run model.onnx --input x=batch.npy" in printed


def test_version(samediff):
    assert re.fullmatch(r"samediff \d+\.\d+\S*\n", samediff("--version").out)


@pytest.mark.parametrize("given", ["x=a.npy", "a.npy", "named.npz", "x=other.npz"])
def test_run_saves_the_outputs(given, samediff):
    np.save("a.npy", X)
    np.savez("named.npz", x=np.asfortranarray(X))
    np.savez_compressed("other.npz", anything=X)
    printed = samediff("run", classifier("m.onnx"), "--input", given, "--save", "out.npz")
    assert "y: float32[4, 6]" in printed.out
    np.testing.assert_allclose(np.load("out.npz")["y"], run_onnxruntime("m.onnx", X), atol=1e-5)


def test_inspect(samediff):
    printed = samediff("inspect", classifier("m.onnx"), "--weights", "--nodes").out
    assert "x  float32[batch, 3, 8, 8]" in printed
    assert "216 parameters in 5 tensors" in printed  # 162 + 6 + 6 + 36 + 6, and no statistics
    assert re.search(r"fc.weight +float32\[6, 6\]", printed)


def test_convert_there_and_back(samediff):
    samediff("convert", classifier("m.onnx", batch=1), "m.samediff", "--shape", "x=n,3,8,8")
    samediff("convert", "m.samediff", "back.onnx", "--output", "logits", "--shape", "x=n,3,8,8")
    expected = np.concatenate([run_onnxruntime("m.onnx", x[None]) for x in X])
    np.testing.assert_allclose(run_onnxruntime("back.onnx", X), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "options", "words", "batch"),
    [
        ({"softmax": True}, ["--backend", "compiled"], "3 classes in place of 6", "batch"),
        ({"head": "matmul", "batch": 1}, ["--head-only"], "Freed the model's fixed", "batch"),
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
    assert "as NHWC" in printed.err and ("Freed" in printed.err) == (batch == 1)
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
        patch.setattr(sd.ProgressBar, "iteration_done", press_ctrl_c)
        assert "--resume" in samediff(*command, "t.onnx", status=130).err
    assert not (tmp_path / "t.onnx").exists()
    assert "preprocessing" in samediff(*command, "t.onnx", "--resume", "--mean", 0, status=1).err
    assert "after 2 epochs and 1 step" in samediff(*command, "t.onnx", "--resume").err
    assert (tmp_path / "t.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()


def test_finetune_writes_an_archive_of_a_model_whose_batch_it_freed(samediff):
    np.savez("d.npz", x=X, y=[0, 1, 0, 1])
    options = ["-o", "t.samediff", "--epochs", 1, "--backend", "reference"]
    assert "Freed" in samediff("finetune", classifier("m.onnx", batch=1), "d.npz", *options).err
    assert sd.load("t.samediff", backend="reference").output_single({"x": X}).shape == (4, 2)


@pytest.mark.parametrize("command", ["bench", "view"])
def test_an_input_named_without_its_suffix_is_not_made_up_as_well(command, samediff):
    graph = sd.SameDiff()
    graph.outputs = [-graph.placeholder("x:0", (None,))]
    graph.save("m.samediff")
    np.save("x.npy", np.ones(3, np.float32))
    printed = samediff(command, "m.samediff", "--input", "x=x.npy").err
    assert "Feeding" not in printed and "Warning" not in printed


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


def rotated_by_exif():
    image = Image.fromarray(np.array([[0, 0], [255, 255]], np.uint8))
    image.getexif()[0x0112] = 6  # to be turned a quarter clockwise
    return image


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("L", (5, 3), 51), 0.2),
        (Image.new("I;16", (5, 3), 51 * 257), 0.2),
        (Image.new("RGBA", (5, 3), (0, 0, 0, 51)), 0.8),
        (Image.new("RGB", (5, 3), (51, 51, 51)).quantize(), 0.2),
        (rotated_by_exif(), [[1, 0], [1, 0]]),
        (Image.fromarray(np.array([[9, 51, 102, 9]] * 2, np.uint8)), [[0.2, 0.4]] * 2),
    ],
    ids=["grey", "16-bit", "alpha", "palette", "exif", "cropped"],
)
def test_pictures_as_people_keep_them(image, expected, tmp_path):
    image.save(tmp_path / "a.png", exif=image.getexif())
    batch = Preprocessing((2, 2), (0, 0, 0), (1, 1, 1), False).batch([tmp_path / "a.png"])
    np.testing.assert_allclose(batch, np.broadcast_to(expected, (1, 3, 2, 2)), atol=1e-6)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation, name, tmp_path):
    image = Image.fromarray(np.array([[0, 80], [160, 240]], np.uint8))
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / name, exif=image.getexif())
    with Image.open(path) as saved:
        expected = np.asarray(ImageOps.exif_transpose(saved).convert("L")) / 255
    found = Preprocessing((2, 2), (0,), (1,), False).batch([path])
    np.testing.assert_allclose(found[0, 0], expected, atol=1e-6)


# Orientation 3, and a resolution that is text in place of a fraction.
MISTYPED = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x112, 3, 1, 3, 0x11A, 2, 3, b"72", 0)


@pytest.mark.parametrize(("exif", "expected"), [(b"not a TIFF", [0, 1]), (MISTYPED, [1, 0])])
def test_damaged_exif_does_not_cost_the_picture(exif, expected, tmp_path):
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    batch = Preprocessing((1, 2), (0,), (1,), False).batch([tmp_path / "a.png"])
    assert batch.ravel().tolist() == expected


@pytest.mark.parametrize("mode", ["F", "I"])
def test_pixels_of_no_set_range_are_not_read_as_black(mode, tmp_path):
    Image.new(mode, (2, 2), 1).save(tmp_path / "a.tif")
    with pytest.raises(sd.SameDiffError, match="8 or 16"):
        Preprocessing((2, 2), (0,), (1,), False).batch([tmp_path / "a.tif"])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("inspect missing.onnx", "missing.onnx"),
        ("inspect a.npy", "a.npy"),
        ("run m.onnx", "no value is fed for 'x'"),
        ("run m.onnx -i z=a.npy", "no placeholder is named 'z'"),
        ("run m.onnx -i x=missing.npy", "missing.npy: it cannot be read"),
        ("run m.onnx -i x=m.onnx", "no .npy or .npz file"),
        ("run m.onnx -i x=small.npy", "Add a batch axis"),
        ("run m.onnx -i a.npy -i x=a.npy", "fed twice"),
        ("run m.onnx -i a.npy --save out.txt", "ends in .npz"),
        ("run m.onnx -i a.npy --shape x", "Write it as"),
        ("run m.onnx -i photos/red/empty.jpg", "cannot be read as an image"),
        ("convert m.onnx m.txt", "m.txt"),
        ("finetune m.onnx photos -o nowhere/t.onnx", "Create the folder"),
        ("finetune m.onnx photos/red/more -o t.onnx", "no subfolders with images"),
        ("finetune m.onnx photos/red -o t.onnx", "only the class 'more'"),
        ("finetune m.onnx a.npy -o t.onnx", "needs 'x' and 'labels'"),
        ("finetune m.onnx photos -o t.onnx --size 32", "--shape"),
        ("finetune m.onnx photos -o t.onnx --mean 1,2", "one number or 3"),
        ("finetune m.onnx photos -o t.onnx --std 0", "above 0"),
        ("finetune m.onnx photos -o t.onnx --scores relu", "--scores"),
        ("finetune m.onnx photos -o t.onnx --head norm.bias", "--head"),
        ("evaluate m.onnx photos", "the model has 6"),
    ],
)
def test_errors_are_one_message(command, words, samediff, photos):
    classifier("m.onnx")
    np.save("a.npy", X)
    np.save("small.npy", X[0])
    printed = samediff(*command.split(), status=1)
    assert words in printed.err.splitlines()[-1]
    assert printed.out == ""


@pytest.mark.parametrize(
    ("options", "rows"), [([], 1), (["--shape", "x=7,8"], 7), (["--input", "a.npy"], 3)]
)
def test_bench_runs_at_the_sizes_asked_for(samediff, tmp_path, options, rows):
    graph = sd.SameDiff()
    w = graph.constant("w", np.ones((8, 32), np.float32))
    graph.outputs = [graph.placeholder("x", ("batch", 8)) @ w]
    graph.save("model.onnx")
    np.save("a.npy", np.ones((3, 8), np.float32))
    printed = samediff("bench", "model.onnx", "--runs", 2, "--kernels", "--trace", "t", *options)
    assert "Median of 2 runs" in printed.out and "0 host steps" in printed.out
    assert ("Use --shape" in printed.err) == (not options)
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert sum(event["args"]["multiply_adds"] for event in events) == rows * 8 * 32


def test_bench_asks_for_an_input_that_it_cannot_make_up(samediff):
    graph = sd.SameDiff()
    graph.outputs = [graph.placeholder("x", None) * 2]
    graph.save("model.samediff")
    assert "--input x=FILE" in samediff("bench", "model.samediff", status=1).err
