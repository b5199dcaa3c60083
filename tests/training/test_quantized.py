"""Tuning the files that ONNX Runtime's quantisers write."""

import logging

import numpy as np
import onnx
import pytest
from formats.onnx.models import normal, parsed, run_onnxruntime
from onnx import numpy_helper
from onnxruntime import quantization

import samediff
from samediff.cli import main

X = normal(96, 2, 4, 4)
NETWORK = """(float[N, 2, 4, 4] x) => (float[N, 6] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, filters, shift)
    r = Relu(c)
    f = Flatten(r)
    %s
}"""
HEADS = {
    "gemm": "y = Gemm<transB = 1>(f, rows, bias)",
    "matmul": "m = MatMul(f, matrix)  y = Add(m, bias)",
    "softmax": "m = Gemm<transB = 1>(f, rows, bias)  y = Softmax(m)",
}
WEIGHTS = {
    "filters": normal(3, 2, 3, 3) / 4,
    "shift": normal(3) / 4,
    "rows": normal(6, 48) / 8,
    "matrix": normal(48, 6) / 8,
    "bias": normal(6) / 4,
}
U8, QOPERATOR = quantization.QuantType.QUInt8, quantization.QuantFormat.QOperator
FORMS = {
    "qdq": ("gemm", {"per_channel": True}),
    "qdq-7-bit": ("gemm", {"per_channel": True, "reduce_range": True, "activation_type": U8}),
    "qdq-unsigned": ("matmul", {"activation_type": U8, "weight_type": U8}),
    "fake": ("gemm", {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True}}),
    "qoperator": ("gemm", {"per_channel": True, "quant_format": QOPERATOR}),
    "qoperator-matmul": ("matmul", {"activation_type": U8, "quant_format": QOPERATOR}),
    "dynamic": ("matmul", {"weight_type": U8}),
    "dynamic-per-channel": ("matmul", {"per_channel": True, "op_types_to_quantize": ["MatMul"]}),
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": 4 * X}]  # which leaves the activations room to grow

    def get_next(self):
        return self.left.pop() if self.left else None


def quantized(folder, form, head=None):
    usual, options = FORMS[form]
    text, path = NETWORK % HEADS[head or usual], folder / "small.onnx"
    onnx.save(parsed(text, **{k: w for k, w in WEIGHTS.items() if k in text}), folder / "f.onnx")
    logging.disable(logging.WARNING)
    try:
        if form.startswith("dynamic"):
            quantization.quantize_dynamic(folder / "f.onnx", path, **options)
        else:
            quantization.quantize_static(folder / "f.onnx", path, Samples(), **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def saved(graph, folder):
    graph.save(folder / "saved.onnx")
    return onnx.load(folder / "saved.onnx")


def tensors(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def assert_same_structure(found, original):
    def outline(model):
        nodes = sorted((node.op_type, *node.input, *node.output) for node in model.graph.node)
        return nodes, {name: (x.dtype, x.shape) for name, x in tensors(model).items()}

    assert outline(found) == outline(original)


def tune(graph, feeds, wanted, rate, steps):
    error = graph["y"] - graph.placeholder("wanted", wanted.shape)
    graph.training_config = samediff.TrainingConfig((error * error).mean(), samediff.Adam(rate))
    return [graph.fit_batch(feeds | {"wanted": wanted}) for _ in range(steps)]


@pytest.mark.parametrize("form", FORMS)
def test_an_untrained_file_is_written_as_it_came(form, tmp_path):
    original = onnx.load(path := quantized(tmp_path, form))
    graph = samediff.load(path, backend="reference")
    before = graph.output({"x": X})["y"]

    weights = graph.make_trainable()

    assert sorted(w.value.size for w in weights) == [3, 6, 54, 288]
    assert all(w.dtype == np.float32 for w in weights)
    np.testing.assert_array_equal(graph.output({"x": X})["y"], before)
    assert_same_structure(written := saved(graph, tmp_path), original)
    np.testing.assert_equal(tensors(written), tensors(original))


@pytest.mark.parametrize("form", FORMS)
def test_ranges_follow_the_weights(form, tmp_path):
    """A change by a known factor must reach the result, whose bias shares the weight's scale."""
    original = onnx.load(path := quantized(tmp_path, form))
    graph = samediff.load(path, backend="reference")
    weights = {w.value.size: w for w in graph.make_trainable()}
    before, bias = graph.output({"x": X})["y"], weights[6].value

    weights[288].value = -2 * weights[288].value

    assert_same_structure(written := saved(graph, tmp_path), original)
    (found,) = run_onnxruntime(written, {"x": X})
    assert np.abs(found - (bias - 2 * (before - bias))).mean() < 0.1
    assert np.abs(found - graph.output({"x": X})["y"]).mean() < 1e-3
    if form == "qdq-7-bit":
        assert np.abs(tensors(written)["rows_quantized"]).max() == 64


@pytest.mark.parametrize(
    "form",
    [
        "qdq",
        *(pytest.param(form, marks=pytest.mark.slow) for form in ("fake", "qoperator", "dynamic")),
    ],
)
def test_a_tuned_file_is_as_good_in_onnxruntime(form, tmp_path):
    original = onnx.load(path := quantized(tmp_path, form))
    graph, wanted = samediff.load(path), X.reshape(96, -1)[:, :6]
    before = {w: w.value for w in graph.make_trainable()}

    losses = tune(graph, {"x": X}, wanted, 0.03, 80)

    graph.save(tmp_path / "paused.samediff")
    written = saved(samediff.load(tmp_path / "paused.samediff"), tmp_path)
    assert_same_structure(written, original)
    assert all((w.value != old).any() for w, old in before.items())
    assert np.mean((run_onnxruntime(written, {"x": X})[0] - wanted) ** 2) < 0.15 * losses[0]


def test_a_pattern_leaves_the_other_layers_as_they_are(tmp_path):
    graph = samediff.load(quantized(tmp_path, "qdq"))

    assert [w.name for w in graph.make_trainable("rows*")] == ["rows_quantized"]
    assert graph["filters_quantized"].dtype == np.int8
    assert graph["bias_quantized"].variable_type is samediff.VariableType.CONSTANT


@pytest.mark.parametrize("zeros", ["", ", zeros"])
def test_a_packed_matrix_is_tuned(zeros, tmp_path):
    rng, x = np.random.default_rng(0), normal(128, 40)
    stored = {"w": rng.integers(0, 256, (5, 3, 8), np.uint8), "scales": normal(15) / 200}
    stored |= {"zeros": rng.integers(0, 256, 10, np.uint8)} if zeros else {}
    original = parsed(
        f"""(float[128, 40] x) => (float[128, 5] y) {{
        y = com.microsoft.MatMulNBits<K = 40, N = 5, bits = 4, block_size = 16>(x, w, scales{zeros})
        }}""",
        **stored,
    )
    graph, wanted = samediff.load(original), x @ normal(40, 5) / 4

    (w,) = graph.make_trainable()
    np.testing.assert_allclose(x @ w.value.T, run_onnxruntime(original, {"x": x})[0], atol=1e-5)
    tune(graph, {"x": x}, wanted, 0.02, 100)

    assert_same_structure(written := saved(graph, tmp_path), original)
    (found,) = run_onnxruntime(written, {"x": x})
    np.testing.assert_allclose(found, graph.output({"x": x})["y"], atol=1e-4)
    assert np.mean((found - wanted) ** 2) < 0.03 * wanted.var()


@pytest.mark.parametrize(
    ("dtype", "scales", "attributes", "floats"),
    [
        ("int4", (3, 4), "axis = 0, block_size = 2", "float32"),
        ("float8_e4m3fn", (), "axis = 0", "float32"),
        ("int8", (4,), "axis = 1", "float16"),
    ],
)
def test_codes_of_other_types_follow_their_weight(dtype, scales, attributes, floats, tmp_path):
    kind = "float" if floats == "float32" else floats
    original = parsed(
        f"""({kind}[5, 5] x) => ({kind}[5, 4] y) {{
            matrix = DequantizeLinear<{attributes}>(w, scale)  y = MatMul(x, matrix) }}""",
        opset=21,
        w=(2 * normal(5, 4)).astype(dtype),
        scale=np.full(scales, 1e-3, floats),
    )
    graph, feeds = samediff.load(original, backend="reference"), {"x": np.eye(5, dtype=floats)}

    (w,) = graph.make_trainable()
    w.value = wanted = normal(5, 4, seed=1)

    np.testing.assert_array_equal(graph.calculate_gradients(feeds, [w], loss="y")["w"].round(2), 1)
    assert_same_structure(written := saved(graph, tmp_path), original)
    np.testing.assert_allclose(
        run_onnxruntime(written, feeds)[0], wanted, atol=0.07 * abs(wanted).max()
    )


def test_a_quantized_lstm_keeps_a_scale_for_each_column(tmp_path):
    codes = np.random.default_rng(0).integers(-64, 65, (2, 1, 2, 8), np.int8)
    original = parsed(
        """(float[3, 1, 2] x) => (float[3, 1, 1, 2] y) {
            y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 2>(x, w, r, "", "", "", "", "",
                w_scale, zero, r_scale, zero) }""",
        w=codes[0],
        r=codes[1],
        zero=np.zeros((1, 8), np.int8),
        **{name: np.full((1, 8), 1e-3, np.float32) for name in ("w_scale", "r_scale")},
    )
    graph, feeds = samediff.load(original, backend="reference"), {"x": normal(3, 1, 2)}

    w, _ = graph.make_trainable()
    w.value = wanted = normal(1, 2, 8)

    assert_same_structure(written := saved(graph, tmp_path), original)
    np.testing.assert_allclose(
        tensors(written)["w"] * tensors(written)["w_scale"], wanted, atol=0.03
    )
    np.testing.assert_allclose(
        run_onnxruntime(written, feeds)[0], graph.output(feeds)["y"], atol=1e-5
    )


@pytest.mark.parametrize(
    "first",
    [
        "q, s, z = DynamicQuantizeLinear(x)",
        """p = QuantizeLinear(x, step, zero)  s = Identity(wide)  z = Identity(zero)
        q = QLinearConv(p, step, zero, w, w_scale, w_zero, wide, zero, bias)""",
    ],
    ids=["dynamic-scale", "shared"],
)
def test_a_bias_that_stands_for_no_one_float_stays_frozen(first, tmp_path):
    original = parsed(
        f"""(float[96, 2, 4, 4] x) => (float[96, 2, 4, 4] y) {{
            {first}
            r = QLinearConv(q, s, z, w, w_scale, w_zero, wide, zero, bias)
            y = DequantizeLinear(r, wide, zero) }}""",
        w=np.int8([[60, -20], [10, 40]]).reshape(2, 2, 1, 1),
        w_zero=np.array(0, np.int8),
        bias=np.int32([900, -400]),
        zero=np.array(128, np.uint8),
        **{k: np.array(v, "f") for k, v in {"w_scale": 0.01, "step": 0.03, "wide": 0.05}.items()},
    )
    graph = samediff.load(original, backend="reference")

    (w,) = graph.make_trainable()
    w.value = -w.value

    written = tensors(saved(graph, tmp_path))
    np.testing.assert_array_equal(written["w"], -tensors(original)["w"])
    np.testing.assert_array_equal(written["bias"], [900, -400])


def test_weights_are_found_behind_a_lookup_and_inside_a_branch(tmp_path):
    codes = np.random.default_rng(0).integers(-64, 65, (2, 4, 4), np.int8)
    codes[1, 0, 0] = 64  # at 8 bits, ONNX Runtime's sums may saturate
    original = parsed(
        """(int64[4] ids, bool flag) => (float[4, 4] y) {
            found = Gather(table, ids)
            h = DequantizeLinear(found, table_scale)
            y = If(flag) <else_branch = b () => (float[4, 4] v) { v = Identity(h) },
                          then_branch = a () => (float[4, 4] u) {
                q, q_scale, q_zero = DynamicQuantizeLinear(h)
                total = MatMulInteger(q, w, q_zero)
                steps = Cast<to = 1>(total)
                both = Mul(q_scale, w_scale)
                u = Mul(steps, both)
            }>
        }""",
        table=codes[0],
        w=codes[1],
        table_scale=np.array(0.001, np.float32),
        w_scale=np.full(4, 0.002, np.float32),
    )
    graph = samediff.load(original, backend="reference")
    feeds = {"ids": np.arange(4), "flag": np.array(True)}
    wanted = 100 * run_onnxruntime(original, feeds)[0]  # far beyond the ranges in the file

    assert {w.name for w in graph.make_trainable()} == {"table", "w"}
    tune(graph, feeds, wanted, 0.02, 60)

    assert_same_structure(written := saved(graph, tmp_path), original)
    assert np.mean((run_onnxruntime(written, feeds)[0] - wanted) ** 2) < 0.02 * wanted.var()


@pytest.mark.parametrize(
    ("form", "head", "options"),
    [
        ("qdq", "softmax", []),
        pytest.param("qoperator", "softmax", ["--head-only"], marks=pytest.mark.slow),
        pytest.param("qdq", "gemm", ["--lora", "2"], marks=pytest.mark.slow),
        *(pytest.param(form, None, [], marks=pytest.mark.slow) for form in FORMS),
    ],
)
def test_finetune_gives_a_quantized_classifier_a_new_head(form, head, options, tmp_path):
    path, labels = quantized(tmp_path, form, head), np.arange(96) % 3
    x = X + normal(3, 2, 4, 4)[labels]
    np.savez(tmp_path / "data.npz", x=x, labels=labels)
    arguments = [path, tmp_path / "data.npz", "-o", tmp_path / "tuned.onnx", "--lr", 0.02, *options]

    with pytest.raises(SystemExit, match="0"):
        main(["finetune", *map(str, arguments)])

    original, tuned = onnx.load(path), onnx.load(tmp_path / "tuned.onnx")
    (scores,) = run_onnxruntime(tuned, {"x": x})
    assert scores.shape == (96, 3)
    assert np.mean(scores.argmax(1) == labels) > 0.9
    for outline in (
        lambda m: [n.op_type for n in m.graph.node],
        lambda m: [t.data_type for t in m.graph.initializer],
    ):
        assert sorted(outline(tuned)) == sorted(outline(original))
