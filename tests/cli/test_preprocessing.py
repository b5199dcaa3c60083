"""How commands find what a model wants done to its pictures."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.models import write_model
from PIL import Image

QUICK = ["--backend", "reference"]
RNG = np.random.default_rng(0)
LABELS = np.arange(40) % 2
# Class 1 is a little redder, and the green and blue are noise.
PIXELS = RNG.integers(60, 200, (40, 1, 1, 3)).repeat(4, 1).repeat(4, 2).astype(np.uint8)
PIXELS[..., 0] = (190 + 20 * LABELS + RNG.integers(0, 10, 40))[:, None, None]
BORDER = 205


def redness_model(red, channel=0, before="s = Identity(x)", gain=1, **constants):
    """Splits the classes if its first layer is fed `red(pixel)` in `channel`."""
    w = np.zeros((4, 4, 3, 2), np.float32)
    slope = gain * 16 / (red(255) - red(0))
    w[:, :, channel, 1] = slope / 16
    text = f"(float[n, 4, 4, 3] x) => (float[n, 2] y) {{{before} f = Flatten(s) y = Gemm(f, w, b)}}"
    constants = {name: np.float32(value) for name, value in constants.items()}
    bias = np.float32([slope * red(BORDER), 0])
    return write_model("m.onnx", text, w=w.reshape(48, 2), b=bias, **constants)


def with_record(path, **record):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"samediff.preprocessing": json.dumps(record)})
    onnx.save(model, path)
    return path


def record_of(path):
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    return json.loads(metadata["samediff.preprocessing"])


@pytest.fixture
def accuracy(samediff):
    def evaluate(model, *options, labels=LABELS):
        np.savez("d.npz", x=PIXELS, labels=labels)
        printed = samediff("evaluate", model, "d.npz", "--json", *QUICK, *options)
        return json.loads(printed.out)["accuracy"]

    return evaluate


@pytest.mark.parametrize(
    ("red", "channel"),
    [
        (lambda p: (p / 255 - 0.485) / 0.229, 0),
        (lambda p: p / 255, 0),
        (lambda p: p / 127.5 - 1, 0),
        (lambda p: p, 0),
        (lambda p: p - 123.68, 2),
    ],
    ids=["imagenet", "unit", "signed", "bytes", "caffe"],
)
def test_a_usual_convention_is_found_by_trial(red, channel, accuracy, samediff):
    assert accuracy(redness_model(red, channel)) == 1
    samediff("finetune", "m.onnx", "d.npz", "-o", "t.onnx", "--epochs", 1, *QUICK)
    record = record_of("t.onnx")
    assert record["channel_order"].index("R") == channel
    fed = (200 * record["scale"] - record["mean"][channel]) / record["std"][channel]
    assert fed == pytest.approx(red(200))
    assert (record["size"], record["crop"], record["filter"]) == ([4, 4], "center", "bilinear")


@pytest.mark.parametrize(
    ("before", "constants", "red"),
    [
        ("s = Div(x, a)", {"a": 255}, lambda p: p / 255),
        ("t = Mul(x, a) s = Sub(t, c)", {"a": 1 / 127.5, "c": 1}, lambda p: p / 127.5 - 1),
        ("s = Sub(x, c)", {"c": [124, 117, 104]}, lambda p: p - 124),
        ("t = Sub(x, c) s = Div(t, a)", {"c": 0.4, "a": 0.25}, lambda p: (p / 255 - 0.4) * 4),
        ("s = Mul(x, a)", {"a": 255}, lambda p: p),
    ],
)
def test_a_model_that_scales_its_own_pixels_needs_no_labels(before, constants, red, samediff):
    Image.fromarray(PIXELS[0]).save("a.png")
    model = redness_model(red, before=before, **constants)
    samediff("run", model, "-i", "a.png", "-o", "y.npy", *QUICK)
    margin = 16 * (int(PIXELS[0, 0, 0, 0]) - BORDER) / 255
    assert np.diff(np.load("y.npy")).item() == pytest.approx(margin, rel=1e-3)


def test_new_classes_are_tuned_in_the_range_that_the_model_responds_to(samediff):
    np.savez("d.npz", x=PIXELS, labels=np.arange(40) % 4)
    samediff("finetune", redness_model(lambda p: p), "d.npz", "-o", "t.onnx", "--epochs", 1, *QUICK)
    assert record_of("t.onnx")["std"] == [1 / 255] * 3


@pytest.mark.parametrize("command", [["evaluate"], ["finetune", "-o", "t.onnx"]])
def test_an_unusual_convention_is_asked_for(command, accuracy, samediff):
    model = redness_model(lambda p: p * 257)
    assert accuracy(model, "--mean", 0, "--std", "1/65535") == 1
    assert re.search("--mean.*--std", samediff(*command, model, "d.npz", *QUICK, status=1).err)
    assert not list(Path().glob("t.*"))


@pytest.mark.parametrize("command", [["run", "-i"], ["saliency", "-o", "s.png"]])
def test_one_picture_shows_that_a_guess_is_far_out(command, samediff):
    Image.fromarray(PIXELS[0]).save("a.png")
    model = redness_model(lambda p: p)
    assert "--std 1/255" in samediff(command[0], model, *command[1:], "a.png", status=1).err


@pytest.mark.parametrize("command", [["run", "-i"], ["saliency", "-o", "s.png", "--class", 1]])
def test_a_guess_stands_only_if_the_class_does_not_depend_on_it(command, samediff):
    # A red of 215 is above this model's border from 0 to 1, and below it from -1 to 1.
    arguments = command[0], redness_model(lambda p: p / 255), *command[1:], "a.png", *QUICK
    Image.new("RGB", (4, 4), (215, 0, 0)).save("a.png")
    assert re.search("answer differs.*--mean.*--std", samediff(*arguments, status=1).err)
    samediff(*arguments, "--mean", 0, "--std", 1)

    Image.new("RGB", (4, 4), (20, 0, 0)).save("a.png")
    assert "0.485" in samediff(*arguments).err


def test_the_only_convention_that_a_model_responds_to_is_taken(samediff):
    text = "(float[n, 1, 2, 2] x) => (float[n, 2] y) {f = Flatten(x) y = MatMul(f, w)}"
    model = write_model("m.onnx", text, w=np.float32([[0.01, -0.01]] * 4))
    Image.new("L", (2, 2), 200).save("a.png")
    samediff("run", model, "-i", "a.png", "-o", "y.npy", *QUICK)
    np.testing.assert_allclose(np.load("y.npy"), [[8, -8]], rtol=1e-6)


@pytest.mark.parametrize("options", [[], ["--std", "1/255"], ["--bgr"]])
def test_a_model_that_is_no_classifier_is_not_run_on_a_guess(options, samediff):
    model = write_model("m.onnx", "(float[n, 4, 4, 3] x) => (y) {y = Identity(x)}")
    Image.fromarray(PIXELS[0]).save("a.png")
    printed = samediff("run", model, "-i", "a.png", "-o", "y.npy", *options, status=1)
    assert re.search("--mean.*--std", printed.err) and not Path("y.npy").exists()
    samediff("diff", model, model, "-i", "a.png")


@pytest.mark.parametrize("options", [[], ["--mean", 0.485, "--std", 0.229]])
def test_a_bad_model_is_scored(options, accuracy):
    model = redness_model(lambda p: (p / 255 - 0.485) / 0.229)
    assert accuracy(model, *options, labels=np.arange(40) // 2 % 2) == 0.5


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "HWC"])
@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        (None, ["--mean", 0, "--std", 2], lambda p: p / 510),
        ({"mean": [0.5], "std": [0.5], "channels_last": True}, [], lambda p: p / 127.5 - 1),
        ({"mean": [0], "std": [1]}, ["--bgr"], lambda p: p[..., ::-1] / 255),
        (
            {"mean": [1, 2, 3], "std": [1], "scale": 1, "channel_order": "BGR"},
            [],
            lambda p: p[..., ::-1] - [1, 2, 3],
        ),
    ],
)
def test_run_preprocesses_arrays_of_bytes(record, options, expected, layout, samediff):
    model = write_model("m.onnx", "(float[n, 4, 4, 3] x) => (y) {y = Identity(x)}")
    if record:
        with_record(model, size=[4, 4], **record)
    pixels = RNG.integers(0, 256, (1, 4, 4, 3), np.uint8)
    np.save("x.npy", {"NHWC": pixels, "NCHW": np.moveaxis(pixels, 3, 1), "HWC": pixels[0]}[layout])
    samediff("run", model, "-i", "x.npy", "-o", "y.npy", *options, *QUICK)
    np.testing.assert_allclose(np.load("y.npy"), expected(pixels), atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 16), (2, 4, 4), (2, 1, 4, 4)])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_bytes_are_pictures_only_if_something_says_so(shape, is_recorded, samediff):
    model = write_model("m.onnx", f"(float{list(shape)} x) => (y) {{y = Identity(x)}}")
    if is_recorded:
        with_record(model, size=[4, 4], mean=[0], std=[1])
    np.savez("x.npz", x=(pixels := RNG.integers(0, 256, shape, np.uint8)))
    samediff("run", model, "-i", "x.npz", "-o", "y.npy", *QUICK)
    np.testing.assert_allclose(np.load("y.npy"), pixels / (255 if is_recorded else 1), rtol=1e-6)


def test_run_does_not_drop_options_that_apply_to_nothing(samediff):
    np.save("x.npy", PIXELS.astype(np.float32))
    printed = samediff("run", redness_model(lambda p: p), "-i", "x.npy", "--std", 2, status=1)
    assert "fed as they are" in printed.err


@pytest.mark.parametrize("entry", [{"crop": "random"}, {"filter": "x"}, {"channel_order": "YUV"}])
def test_a_record_that_cannot_be_followed_is_refused(entry, samediff):
    Image.fromarray(PIXELS[0]).save("a.png")
    model = with_record(redness_model(lambda p: p), size=[4], mean=[0], std=[1], **entry)
    assert "samediff.preprocessing" in samediff("run", model, "-i", "a.png", status=1).err
