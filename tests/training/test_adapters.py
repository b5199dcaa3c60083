"""Adapters on float and quantised weights: their numbers, their cost, and their files."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import samediff as sd
from samediff.ops.nn.convolution import Convolution
from samediff.ops.primitives.contraction import Contract

RNG = np.random.default_rng(0)
K, N = 32, 24
W = RNG.normal(size=(K, N)).astype("f") / 4
CODES = RNG.integers(-60, 60, (K, N), np.int8)
STORED = {
    "w": W,
    "wt": W.T.copy(),
    "half": W.astype(np.float16),
    "bias": RNG.normal(size=N).astype("f"),
    "codes": CODES,
    "codes_t": CODES.T.copy(),
    "scale": np.float32(0.01),
    "packed": RNG.integers(0, 256, (N, 2, 8), np.uint8),
    "scales": RNG.random((N, 2), "f") / 16,
    "filters": RNG.normal(size=(N, K, 3)).astype("f") / 8,
    "filter_codes": RNG.integers(-60, 60, (N, K, 3), np.int8),
    "once": np.int64(1),
}
N_BITS = f"com.microsoft.MatMulNBits <K={K}, N={N}, bits=4, block_size=16> (x, packed, scales)"
INTEGERS = """q, step, zero = DynamicQuantizeLinear(x)
    sums = {}
    floats = Cast <to=1> (sums)
    both = Mul(step, scale)
    y = Mul(floats, both)"""


def branches(product):
    one, other = (f"{name} () => (float[2, {N}] {name}) {{ {name} = {product} }}" for name in "st")
    return f"""total = ReduceSum <keepdims=0> (x)
        is_more = Greater(total, scale)
        y = If(is_more) <then_branch = {one}, else_branch = {other}>"""


def loop(product):
    return f"""steps = Loop(once, ) <body = b (int64 i, bool go) => (bool on, float[2, {N}] s) {{
            on = Identity(go)
            s = {product}
        }}>
        y = ReduceMax <axes=[0], keepdims=0> (steps)""".replace("once, )", 'once, "")')


LAYERS = {
    "matmul": "y = MatMul(x, w)",
    "gemm": "y = Gemm <transB=1> (x, wt, bias)",
    "transposed": "t = Transpose(wt)\n y = MatMul(x, t)",
    "float16": "h = Cast <to=10> (x)\n p = MatMul(h, half)\n y = Cast <to=1> (p)",
    "branches": branches("MatMul(x, w)"),
    "loop": loop("MatMul(x, w)"),
    "conv": "y = Conv <pads=[1, 1], strides=[2]> (x, filters, bias)",
    "quantised-4-bit": f"y = {N_BITS}",
    "quantised-branches": branches(N_BITS),
    "quantised-loop": loop(N_BITS),
    "quantised-integers": INTEGERS.format("MatMulInteger(q, codes, zero)"),
    "quantised-gemm": "d = DequantizeLinear(codes_t, scale)\n y = Gemm <transB=1> (x, d, bias)",
    "quantised-conv": """d = DequantizeLinear(filter_codes, scale)
        y = Conv <pads=[1, 1], strides=[2]> (x, d)""",
    "quantised-conv-integers": INTEGERS.format(
        "ConvInteger <pads=[1, 1], strides=[2]> (q, filter_codes, zero)"
    ),
}


def layer(name):
    shape = (2, K, 5) if "conv" in name else (2, K)
    model = parser.parse_model(f"""
    <ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]>
    g (float{list(shape)} x) => (float{[2, N, 3][: len(shape)]} y) {{ {LAYERS[name]} }}""")
    words = LAYERS[name].replace("(", " ").replace(")", " ").replace(",", " ").split()
    for key in (key for key in STORED if key in words):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(STORED[key]), key))
    return model, np.random.default_rng(1).normal(size=shape).astype("f")


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def randomise(factors):
    rng = np.random.default_rng(2)
    for factor in factors:
        factor.value = rng.normal(size=factor.shape) / 4


def change_of(x, a, b):
    """What the adapter adds to the layer's result."""
    if x.ndim == 2:
        return x @ (a @ b if len(a) == K else (a @ b).T)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3, 2)[:, :, ::2]
    return np.einsum("ncpk,ock->nop", windows, (a @ b).reshape(N, K, 3))


@pytest.mark.parametrize("name", LAYERS)
def test_an_adapter_adds_its_product_and_has_that_gradient(name, backend, tmp_path):
    model, x = layer(name)
    graph, tolerance = sd.load(model, backend=backend), 5e-3 if name == "float16" else 2e-5
    randomise(factors := graph.add_lora(rank=2, alpha=6))
    a, b = (factor.value.astype("f8") for factor in factors)
    expected = run(model, x) + 3 * change_of(x, a, b)
    np.testing.assert_allclose(graph.output({"x": x})["y"], expected, atol=tolerance)

    # The change is linear in each factor, so its gradient times a direction is a change too.
    weights = np.random.default_rng(3).normal(size=expected.shape).astype("f")
    of_a, of_b = graph.calculate_gradients({"x": x}, factors, cotangents={"y": weights}).values()
    found = [(of_a * np.cos(a)).sum(), (of_b * np.cos(b)).sum()]
    changes = change_of(x, np.cos(a), b), change_of(x, a, np.cos(b))
    np.testing.assert_allclose(found, [3 * (weights * y).sum() for y in changes], tolerance * 10)

    graph.save(tmp_path / "m.samediff")
    sd.load(tmp_path / "m.samediff").save(tmp_path / "m.onnx")
    np.testing.assert_allclose(run(onnx.load(tmp_path / "m.onnx"), x), expected, atol=tolerance)
    with pytest.raises(sd.SameDiffError, match="without an adapter"):
        graph.add_lora()


def op_types(graph):
    inner = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return [node.op_type for node in graph.node] + [name for g in inner for name in op_types(g)]


@pytest.mark.parametrize("name", LAYERS)
def test_saving_merges_float_weights_and_keeps_quantised_layers(name, tmp_path):
    model, _ = layer(name)
    graph = sd.load(model)
    randomise(graph.add_lora(rank=2))
    graph.save(tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx").graph
    if name.startswith("quantised"):
        assert {t.SerializeToString() for t in model.graph.initializer} <= {
            t.SerializeToString() for t in saved.initializer
        }
        for kind in ("MatMulNBits", "MatMulInteger", "ConvInteger", "DequantizeLinear"):
            assert op_types(saved).count(kind) == op_types(model.graph).count(kind)
    else:
        assert op_types(saved) == op_types(model.graph)


@pytest.mark.parametrize("name", ["matmul", "gemm", "transposed", "float16", "branches", "conv"])
def test_no_step_computes_a_value_of_the_weights_size(name, monkeypatch):
    model, x = layer(name)
    graph, sizes, product = sd.load(model, backend="reference"), [], Contract.reference

    def watched(op, a, b):
        sizes.append((result := product(op, a, b))[0].size)
        return result

    monkeypatch.setattr(Contract, "reference", watched)
    graph.add_lora(rank=2)
    graph.training_config = sd.TrainingConfig((graph["y"] * graph["y"]).sum(), sd.Sgd(0.1))
    graph.fit_batch({"x": x})
    assert 0 < max(sizes) < K * N


def test_a_tied_table_is_adapted_for_both_of_its_readers(backend):
    graph, ids = sd.SameDiff(backend=backend), np.array([3, 0, 3])
    table = graph.var("table", W)
    graph.outputs = [(table[graph.placeholder("ids", (3,), "int64")] @ table.T).rename("y")]
    randomise(factors := graph.add_lora(rank=2))
    merged = W + factors[0].value @ factors[1].value
    np.testing.assert_allclose(graph.output({"ids": ids})["y"], merged[ids] @ merged.T, atol=1e-5)
    assert graph.check_gradients({"ids": ids}, factors, "y")


def test_filters_that_are_stored_last_take_an_adapter():
    graph, x = sd.SameDiff(backend="reference"), RNG.normal(size=(2, 5, 5, 3)).astype("f")
    w = graph.var("w", RNG.normal(size=(3, 2, 3, 4)).astype("f"))
    op = Convolution(channels_last=True, kernel_first=True)
    graph.outputs = [op(graph.placeholder("x", x.shape), w)]
    randomise(factors := graph.add_lora(rank=2))
    merged = w.value + (factors[0].value @ factors[1].value).reshape(w.shape)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 2), (1, 2))
    expected = np.einsum("nhwcij,ijco->nhwo", windows, merged)
    np.testing.assert_allclose(graph.output_single({"x": x}), expected, atol=1e-5)


def test_an_archive_of_version_1_with_adapters_trains_on(backend):
    """It holds y = x @ (w + 2 a @ b) after one step of Sgd(0.1) on mean(y ** 2)."""
    graph = sd.load(Path(__file__).with_name("adapters_version1.samediff"), backend=backend)
    w, a, b = (graph[name].value for name in ("w", "w.lora_a", "w.lora_b"))
    assert b.any()
    x = RNG.normal(size=(5, 4)).astype("f")
    y = x @ (w + 2 * a @ b)
    assert graph.fit_batch({"x": x}) == pytest.approx((y * y).mean(), rel=1e-5)
    of_change = 2 * x.T @ (2 * y / y.size)
    np.testing.assert_allclose(graph["w.lora_a"].value, a - 0.1 * of_change @ b.T, atol=1e-6)
    np.testing.assert_allclose(graph["w.lora_b"].value, b - 0.1 * a.T @ of_change, atol=1e-6)
    assert graph.training_state.iteration == 2
