"""`saliency` and `convert --gradients`, on models whose gradients are known in closed form."""

import numpy as np
import onnx
import onnxruntime
import pytest
from cli.models import write_model
from PIL import Image
from training.tensorflow_models import frozen_classifier

RNG = np.random.default_rng(0)
PLAIN = ["--mean", 0, "--std", 1, "--backend", "reference"]
PIXELS = RNG.integers(0, 256, (4, 4, 3), np.uint8)
SQUARES = "f = Flatten({}) s = Mul(f, f) logits = MatMul(s, w)"
CAST, DEQUANTISED = "c = Cast<to=1>(x) ", "c = DequantizeLinear(x, step) "


@pytest.mark.parametrize(
    ("kind", "layout", "before", "last", "classes"),
    [
        ("float[n, 3, 4, 4]", "CHW", "", "Identity", 5),
        ("float[n, 4, 4, 3]", "HWC", "", "Softmax", 5),
        ("float[4, 3, h, w]", "CHW", "", "LogSoftmax", 5),
        ("float[1, 1, 4, 4]", "HW", "", "Sigmoid", 5),
        ("float[n, 4, 4]", "HW", "", "Sigmoid", 1),
        ("float[n, 16]", "HW", "", "Softmax", 5),
        ("uint8[n, 4, 4, 3]", "HWC", CAST, "Softmax", 5),
        ("uint8[1, 3, 4, 4]", "CHW", DEQUANTISED, "Softmax", 5),
    ],
)
def test_saliency_is_the_gradient_of_the_best_logit(kind, layout, before, last, classes, samediff):
    image = Image.fromarray(PIXELS).convert("RGB" if "C" in layout else "L")
    image.save("a.png")
    x = np.asarray(image) / (1 if before else 255)
    x = np.moveaxis(x, -1, 0) if layout == "CHW" else x
    w = 20 * RNG.standard_normal((x.size, classes), np.float32)  # so that a softmax saturates
    body = f"{before}{SQUARES.format('c' if before else 'x')} y = {last}(logits)"
    write_model("m.onnx", f"({kind} x) => (y) {{{body}}}", w=w, step=np.float32(1))
    options = PLAIN[4:] if before else PLAIN
    printed = samediff(
        "saliency", "m.onnx", "a.png", "-o", "s.npy", "--size", 4, "--smooth", 0, *options
    )

    best = (x.ravel() ** 2 @ w).argmax()
    gradients = np.abs(2 * x * w[:, best].reshape(x.shape))
    expected = gradients.max(layout.index("C")) if "C" in layout else gradients
    np.testing.assert_allclose(np.load("s.npy"), expected, rtol=1e-5)
    assert printed.out.splitlines()[-1].split()[:2] == ["Shown", str(best)]


def test_saliency_of_a_tensorflow_file_matches_finite_differences(samediff):
    Image.fromarray(pixels := RNG.integers(0, 256, (8, 8, 3), np.uint8)).save("a.png")
    model = frozen_classifier("m.pb", style="slim")
    samediff("saliency", model, "a.png", "-o", "s.npy", "--class", 2, "--smooth", 0, *PLAIN[:4])
    samediff("convert", model, "m.onnx", "--output", "logits")
    session = onnxruntime.InferenceSession("m.onnx")
    steps = 1e-3 * np.eye(192).reshape(-1, 8, 8, 3)
    up, down = (session.run(None, {"x": np.float32(pixels / 255 + s)})[0] for s in (steps, -steps))
    expected = np.abs((up - down)[:, 2] / 2e-3).reshape(8, 8, 3).max(axis=2)
    assert np.median(np.abs(np.load("s.npy") - expected)) < 0.02 * expected.mean()


@pytest.mark.parametrize("options", [[], ["--smooth", 0]])
@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.jpg"), ("CMYK", "a.jpg"), ("RGBA", "a.png"), ("P", "a.png"), ("I;16", "a.png")],
)
def test_the_glow_lies_where_the_model_looks(mode, name, options, samediff):
    w = np.zeros((1, 8, 8, 2), np.float32)
    w[0, :2, 6:, 1] = 1  # the top right corner of the crop
    text = "(float[n, 1, 8, 8] x) => (y) {f = Flatten(x) y = MatMul(f, w)}"
    write_model("m.onnx", text, w=w.reshape(64, 2))
    image = Image.new("L", (80, 160), 128)
    image = Image.new(mode, image.size, 128 * 257) if mode == "I;16" else image.convert(mode)
    image.getexif()[0x0112] = 6  # upright, it is 160 wide, and columns 40 to 120 are seen
    image.save(name, exif=image.getexif())
    samediff("saliency", "m.onnx", name, "-o", "s.png", *PLAIN, *options)
    with Image.open("s.png") as drawn:
        light = np.asarray(drawn.convert("L"))
    assert light.shape == (80, 160)
    assert light[:12, 108:118].min() > 200 and light[30:].max() == light[:, :90].max() == 76
    assert light[:, :40].max() == light[:, 120:].max() == 25


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("(float[n, 3, 4, 4] x) => (y) {y = Neg(x)}", [], "no score for each class"),
        ("(float[n, 3, 4, 4] x) => (y) {f = Flatten(x) y = Floor(f)}", [], "zero for every pixel"),
        ("(float[n, 3, 4, 4] x) => (y) {y = Flatten(x)}", ["--class", 48], "no class is named"),
        ("(float[n, 10] x) => (y) {y = Neg(x)}", [], "takes no pictures"),
        ("(float[n, 16] x, float k) => (y) {y = Mul(x, k)}", [], "--input NAME=FILE"),
    ],
)
def test_what_saliency_refuses(text, options, words, samediff, tmp_path):
    Image.fromarray(PIXELS).save("a.png")
    model = write_model("m.onnx", text)
    printed = samediff("saliency", model, "a.png", "-o", "s.png", *PLAIN, *options, status=1)
    assert words in printed.err and not (tmp_path / "s.png").exists()


X, W = RNG.standard_normal((3, 4), np.float32), RNG.standard_normal((4, 5), np.float32)
SEEDS = RNG.standard_normal((3, 5), np.float32)
GRADIENT = 1 - np.tanh(X @ W) ** 2
SHARES = np.exp(X @ W) / np.exp(X @ W).sum(axis=1, keepdims=True)
BEST = np.eye(5)[SHARES.argmax(axis=1)]
BEST_GRADIENTS = (SHARES.max(axis=1, keepdims=True) * (BEST - SHARES)) @ W.T


@pytest.mark.parametrize(
    ("last", "options", "expected"),
    [
        ("Tanh", [], {"x": GRADIENT @ W.T}),
        ("Tanh", ["--cotangents"], {"x": (GRADIENT * SEEDS) @ W.T}),
        ("Tanh", ["--wrt", "w*", "--wrt", "h"], {"w": X.T @ GRADIENT, "h": GRADIENT}),
        ("ReduceL1", [], {"x": np.sign(X @ W) @ W.T}),
        ("Softmax", [], {"x": BEST_GRADIENTS}),
        ("LogSoftmax", [], {"x": (BEST - SHARES) @ W.T}),
        ("ArgMax", ["--loss", "h"], {"x": np.ones((3, 5)) @ W.T}),
    ],
)
@pytest.mark.parametrize("opset", [11, 18])
def test_onnxruntime_computes_the_gradients(last, options, expected, opset, samediff):
    kind = "int64" if last == "ArgMax" else "float"
    text = f"(float[n, 4] x) => ({kind}[?, ?] y) {{h = MatMul(x, w) y = {last}(h)}}"
    samediff("convert", write_model("m.onnx", text, opset, w=W), "g.onnx", "--gradients", *options)
    onnx.checker.check_model("g.onnx", full_check=True)
    assert {node.domain for node in onnx.load("g.onnx").graph.node} == {""}
    session = onnxruntime.InferenceSession("g.onnx")
    feeds = {"x": X} | ({"y-cotangent": SEEDS} if "--cotangents" in options else {})
    y, *found = session.run(["y", *(f"{name}-grad" for name in expected)], feeds)
    np.testing.assert_allclose(y, onnxruntime.InferenceSession("m.onnx").run(None, {"x": X})[0])
    for actual, wanted in zip(found, expected.values()):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_a_softmax_that_is_spelled_out_is_recognised(samediff):
    body = "h = MatMul(x, w) e = Exp(h) s = ReduceSum<axes=[1]>(e) p = Div(e, s) y = Identity(p)"
    write_model("m.onnx", f"(float[n, 4] x) => (float[n, 5] y) {{{body}}}", 11, w=W)
    samediff("convert", "m.onnx", "g.onnx", "--gradients")
    (found,) = onnxruntime.InferenceSession("g.onnx").run(["x-grad"], {"x": X})
    np.testing.assert_allclose(found, BEST_GRADIENTS, atol=1e-5)


def test_without_a_float_input_the_gradients_are_the_weights(samediff):
    write_model("m.onnx", "(int64[n] ids) => (float[n, 5] y) {y = Gather(w, ids)}", w=W)
    samediff("convert", "m.onnx", "g.onnx", "--gradients")
    (found,) = onnxruntime.InferenceSession("g.onnx").run(["w-grad"], {"ids": [3, 0, 3]})
    assert found.tolist() == [[count] * 5 for count in (1, 0, 0, 2)]


@pytest.mark.parametrize(
    ("options", "words"),
    [("--gradients", "--loss"), ("--wrt x", "need --gradients"), ("--gradients --loss q", "'q'")],
)
def test_what_convert_refuses(options, words, samediff):
    write_model("m.onnx", "(float[n, 4] x) => (y) {y = ArgMax(x)}")
    assert words in samediff("convert", "m.onnx", "g.onnx", *options.split(), status=1).err
