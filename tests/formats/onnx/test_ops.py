"""Old opsets, Microsoft's fusions and other things that ONNX's node tests leave out."""

import numpy as np
import pytest
from formats.onnx.models import (
    assert_matches,
    assert_same,
    normal,
    parsed,
    run_onnxruntime,
    single_node,
)

import samediff


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def octets(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def case(name, op_type, inputs, attributes=None, **options):
    return pytest.param(op_type, inputs, attributes or {}, options, id=name)


X = normal(2, 3, 5, 7)
C = [normal(3, seed=i) for i in range(3)]
SEQUENCE, LENGTHS = normal(5, 3, 4), np.int32([5, 2, 3])


def recurrent(gates, directions=2):
    width = gates * 6
    weights = [normal(directions, width, 4), normal(directions, width, 6)]
    return [SEQUENCE, *weights, normal(directions, 2 * width), LENGTHS, normal(directions, 3, 6)]


STANDARD = [
    *(
        case(f"{op}-flattens", op, [X], {"axis": 1}, opset=11)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
    ),
    case("clip-attributes", "Clip", [X], {"min": -0.5}, opset=7),
    case("pad-attributes", "Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 2, -1], "value": 1.5}, opset=7),
    case("pad-axes", "Pad", [X, ints(2, 1), None, ints(-1)], {"mode": "reflect"}),
    case("slice-attributes", "Slice", [X], {"starts": [1], "ends": [-1], "axes": [3]}, opset=9),
    case("split-attribute", "Split", [X], {"axis": 3, "split": [2, 5]}, opset=11, outputs=2),
    case("split-in-many", "Split", [normal(130), np.ones(130, int)], outputs=130),
    case("squeeze-attribute", "Squeeze", [normal(1, 3, 1)], {"axes": [-1]}, opset=11),
    case("unsqueeze-attribute", "Unsqueeze", [X], {"axes": [0, -1]}, opset=11),
    case("top-k-attribute", "TopK", [X], {"k": 2, "axis": 2}, opset=9, outputs=2),
    case("reduce-attribute", "ReduceLogSumExp", [X], {"axes": [1, -1], "keepdims": 0}, opset=11),
    case("reduce-nothing", "ReduceSumSquare", [X], {"noop_with_empty_axes": 1}),
    case("upsample-attribute", "Upsample", [X], {"scales": [1.0, 1.0, 2.0, 1.5]}, opset=7),
    case("resize-10-nearest", "Resize", [X, floats(1, 1, 0.6, 1.7)], opset=10),
    case("resize-10-linear", "Resize", [X, floats(1, 1, 0.6, 1.7)], {"mode": "linear"}, opset=10),
    case("resize-11-sizes", "Resize", [X, floats(), floats(), ints(2, 3, 8, 4)], opset=11),
    case(
        "batch-norm-per-element",
        "BatchNormalization",
        [X, *(abs(normal(3, 5, 7, seed=i)) for i in range(4))],
        {"spatial": 0},
        opset=7,
    ),
    case(
        "batch-norm-of-a-vector", "BatchNormalization", [normal(5), *floats([2], [1], [0.5], [3])]
    ),
    case("layer-norm-wider-scale", "LayerNormalization", [X.astype("f2"), normal(7)], opset=14),
    case("variance-beside-a-mean", "MeanVarianceNormalization", [X + 10], opset=9),
    case("power-odd-exponent", "Pow", [floats(-1, -1), ints(2**24 + 1, 2)]),
    case("power-wider-exponent", "Pow", [np.float16([1000, -1]), floats(1.3, 2049)], fed=2),
    case("gemm-scaled-into-range", "Gemm", [np.full((8, 8), 128, "f2")] * 2, {"alpha": 0.125}),
    case("mean-near-overflow", "Mean", [np.float16([6e4])] * 2),
    case("shrink-integers", "Shrink", [np.uint8([0, 1, 4])], {"lambd": 1.5, "bias": 1.5}),
    case("range-count", "Range", [*floats(0, 0.3, 0.1)]),
    case("triangle-far-diagonal", "Trilu", [X, np.int64(2**63 - 1)]),
    case("hardmax-of-nothing", "Hardmax", [normal(3, 0)]),
    *(
        case(
            f"resize-lands-on-a-pixel-{scale}",
            "Resize",
            [normal(1, 20), None, floats(1, scale)],
            {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        )
        for scale in (0.3, 1.1)
    ),
    case("split-text", "StringSplit", [np.array([" a  b c "], object)], {"maxsplit": 1}, outputs=2),
    case(
        "weights-follow-the-pool",
        "TfIdfVectorizer",
        [ints(1, 2, 2, 3)],
        {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TFIDF"}
        | {"ngram_counts": [0], "ngram_indexes": [2, 0, 1], "pool_int64s": [1, 2, 3]}
        | {"weights": [1.0, 10.0, 100.0]},
    ),
    case("dropout-7", "Dropout", [X], {"ratio": 0.3}, opset=7),
    case("dft-17", "DFT", [normal(2, 6, 1), np.int64(9)], {"onesided": 1}, opset=17),
    case("reshape-fed-zero", "Reshape", [X, ints(0, -1, 0)], fed=2),
    case("text-to-int", "Cast", [np.array(["12", "-3"], object)], {"to": 7}),
    case("int-to-text", "Cast", [ints(12, -3)], {"to": 8}),
    case(
        "roi-align-10",
        "RoiAlign",
        [X, floats([0, 1, 6, 4], [2, 2, 2.5, 9]), ints(1, 0)],
        {"output_height": 2, "output_width": 3},
        opset=10,
    ),
    case(
        "max-roi-pool",
        "MaxRoiPool",
        [X, floats([1, 0, 1, 12, 7], [0, 4, 4, 5, 20])],
        {"pooled_shape": [2, 3], "spatial_scale": 0.5},
    ),
    case("rnn", "RNN", recurrent(1), {"hidden_size": 6, "direction": "bidirectional"}, outputs=2),
    *(
        case(
            f"gru-{reset}",
            "GRU",
            recurrent(3),
            {"hidden_size": 6, "direction": "bidirectional", "linear_before_reset": reset},
            outputs=2,
        )
        for reset in (0, 1)
    ),
    case(
        "lstm-peepholes",
        "LSTM",
        [*recurrent(4, 1), normal(1, 3, 6, seed=1), normal(1, 18)],
        {"hidden_size": 6, "direction": "reverse", "input_forget": 1},
        outputs=["", "h", "c"],
    ),
    case(
        "lstm-activations",
        "LSTM",
        recurrent(4, 1),
        {
            "hidden_size": 6,
            "clip": 0.7,
            "activations": ["HardSigmoid", "Tanh", "LeakyRelu"],
            "activation_alpha": [0.3, 0.1],
            "activation_beta": [0.4],
        },
    ),
    case(
        "conv-integer",
        "ConvInteger",
        [octets(1, 2, 5, 5), octets(3, 2, 2, 2), np.uint8(7), np.uint8(120)],
        {"pads": [1, 0, 0, 1]},
    ),
]

H = normal(2, 5, 32)
GAIN, SHIFT, BIAS = (normal(32, seed=i) for i in range(3))
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
QKV = [H, normal(32, 96) / 6, normal(96)]
KEYS = [normal(2, 5, 16, seed=i) for i in (1, 2)]
CACHE = [normal(2, 1, 4, 16, seed=i) for i in (1, 2)]
ANGLES = [np.cos(normal(12, 8)), np.sin(normal(12, 8))]
GROUPS = {"num_heads": 2, "kv_num_heads": 1}
NBITS = {"K": 32, "N": 3, "block_size": 16}
STEPS = [octets(2, 3, 4, 4), np.float32(0.0313), np.uint8(120)]
RESULT = [np.float32(0.0471), np.uint8(99)]
COLUMNS = [octets(5, 4), abs(normal(5)) / 99, octets(5), np.int32([900, 0, -900, 1, 2])]
ZEROS = [np.uint8(120), np.uint8(131)]

FUSED = [
    *(
        case(op, op, STEPS + RESULT)
        for op in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool")
    ),
    *(case(op, op, [*STEPS, octets(4), *RESULT, *RESULT]) for op in ("QLinearAdd", "QLinearMul")),
    *(
        case(
            f"QLinearSoftmax-{opset}",
            "QLinearSoftmax",
            [*STEPS, np.float32(1 / 256), np.uint8(0)],
            {"axis": 2, "opset": opset},
        )
        for opset in (11, 13)
    ),
    case("QLinearAveragePool", "QLinearAveragePool", STEPS + RESULT, {"kernel_shape": [2, 3]}),
    case("QLinearConcat", "QLinearConcat", [*RESULT, *STEPS, STEPS[0], *RESULT], {"axis": 1}),
    case("QGemm", "QGemm", [octets(3, 4), *STEPS[1:], *COLUMNS, *RESULT], {"transB": 1}),
    case("QLinearWhere", "QLinearWhere", [normal(4) > 0, *STEPS, octets(4), *RESULT, *STEPS[1:]]),
    case(
        "QLinearConv-channels-last",
        "QLinearConv",
        [*STEPS, octets(5, 4, 2, 2), COLUMNS[1], np.uint8(128), *RESULT, COLUMNS[3]],
        {"channels_last": 1},
    ),
    case(
        "QAttention",
        "QAttention",
        [octets(2, 5, 8), octets(8, 24), normal(24), STEPS[1], abs(normal(24)) / 999, MASK, *ZEROS],
        {"num_heads": 2, "unidirectional": 1},
    ),
    case(
        "QEmbedLayerNormalization",
        "QEmbedLayerNormalization",
        [
            *(MASK * 3, MASK, octets(4, 8), octets(6, 8), octets(2, 8), octets(8), octets(8) // 2),
            *(MASK, *abs(normal(5)) / 99, *octets(5)),
        ],
        {"epsilon": 1e-5},
        outputs=2,
    ),
    case(
        "MatMulInteger16",
        "MatMulInteger16",
        [octets(3, 4, dtype="i2") * -99, octets(4, 2, dtype="i2")],
    ),
    case("gelu", "Gelu", [H]),
    case("quick-gelu", "QuickGelu", [H], {"alpha": 1.5}),
    case("bias-gelu", "BiasGelu", [H, BIAS]),
    case("fast-gelu", "FastGelu", [H, BIAS]),
    case(
        "skip-layer-norm",
        "SkipLayerNormalization",
        [H, H[::-1], GAIN, SHIFT, BIAS],
        outputs=["y", "", "", "sum"],
    ),
    case(
        "skip-rms-norm",
        "SkipSimplifiedLayerNormalization",
        [H, H[::-1], GAIN],
        {"epsilon": 0.1},
        outputs=["y", "", "", "sum"],
    ),
    case(
        "embed",
        "EmbedLayerNormalization",
        [MASK * 3, MASK, normal(4, 32), normal(9, 32), normal(2, 32), GAIN, SHIFT, MASK],
        outputs=3,
    ),
    case(
        "matmul",
        "FusedMatMul",
        [normal(5, 2, 3), normal(2, 4, 3)],
        {"alpha": 0.5, "transB": 1, "transBatchA": 1},
    ),
    case(
        "conv",
        "FusedConv",
        [X, normal(4, 3, 2, 2), normal(4), normal(2, 4, 4, 6)],
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
    ),
    case(
        "gemm",
        "FusedGemm",
        [H[0], H[1]],
        {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2},
    ),
    case(
        "gemm-selu",
        "FusedGemm",
        [H[0], H[1].T],
        {"activation": "Selu", "activation_alpha": 0.5, "activation_gamma": 2.0},
    ),
    case(
        "attention-offsets",
        "Attention",
        [*QKV, np.int32([5, 2, 0, 5, 10, 0, 5, 10])],
        {"num_heads": 4},
    ),
    *(
        case(
            f"multi-head-{count}-queries",
            "MultiHeadAttention",
            [H[:, :count], H, H],
            {"num_heads": 4, "unidirectional": 1},
        )
        for count in (1, 3)
    ),
    case("attention-mask", "Attention", [*QKV, MASK], {"num_heads": 4}),
    case(
        "attention-lengths", "Attention", [*QKV, np.int32([5, 2])], {"num_heads": 4, "scale": 0.3}
    ),
    case("attention-left-padding", "Attention", [*QKV, np.int32([5, 4, 2, 1])], {"num_heads": 4}),
    case(
        "attention-past",
        "Attention",
        [*QKV, None, normal(2, 2, 4, 3, 8)],
        {"num_heads": 4, "unidirectional": 1},
        outputs=2,
    ),
    case(
        "attention-bias",
        "Attention",
        [*QKV, None, None, normal(1, 4, 5, 5)],
        {"num_heads": 4, "qkv_hidden_sizes": [24, 24, 48]},
    ),
    case(
        "multi-head",
        "MultiHeadAttention",
        [normal(2, 3, 32), H, H[::-1], normal(96), MASK],
        {"num_heads": 4},
    ),
    case(
        "multi-head-past",
        "MultiHeadAttention",
        [H, H, H, None, None, None, normal(2, 4, 3, 8), normal(2, 4, 3, 8, seed=1)],
        {"num_heads": 4, "unidirectional": 1},
        outputs=3,
    ),
    case("rotary", "RotaryEmbedding", [H, MASK.astype(np.int64) * 4, *ANGLES]),
    case(
        "rotary-partial",
        "RotaryEmbedding",
        [H, ints(2), *ANGLES],
        {"interleaved": 1, "num_heads": 1, "rotary_embedding_dim": 16},
    ),
    case(
        "group-query-prompt",
        "GroupQueryAttention",
        [H, *KEYS, None, None, np.int32([4, 4]), np.int32(5), *ANGLES],
        GROUPS | {"do_rotary": 1, "local_window_size": 2, "softcap": 2.0},
        outputs=3,
    ),
    case(
        "group-query-step",
        "GroupQueryAttention",
        [normal(2, 1, 64), None, None, *CACHE, np.int32([4, 2]), np.int32(5), *ANGLES],
        # ONNX Runtime writes out the defaults of a model that it saves.
        GROUPS | {"do_rotary": 1, "causal": 1, "k_quant_type": "NONE", "qk_output": 0},
        outputs=3,
    ),
    case("4-bits", "MatMulNBits", [H, octets(3, 2, 8), normal(6)], NBITS),
    case(
        "4-bits-zeros",
        "MatMulNBits",
        [H, octets(3, 2, 8), normal(3, 2), octets(3, 1), None, normal(3)],
        NBITS,
    ),
    case(
        "8-bits",
        "MatMulNBits",
        [H / 50, octets(3, 2, 16), normal(6), octets(6)],
        NBITS | {"bits": 8},
    ),
    case(
        "dynamic-quantize",
        "DynamicQuantizeMatMul",
        [H, octets(32, 3), abs(normal(3)), octets(3), normal(3)],
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "options"), STANDARD)
def test_standard_op_matches_onnxruntime(op_type, inputs, attributes, options, backend):
    assert_matches(*single_node(op_type, inputs, attributes, **options), backend)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "options"), FUSED)
def test_fusion_matches_onnxruntime(op_type, inputs, attributes, options, backend):
    assert_matches(*single_node(f"com.microsoft.{op_type}", inputs, attributes, **options), backend)


# ONNX Runtime cannot run these, so the values are those of the schema's text.
BY_THE_SCHEMA = [
    ("STFT", [floats(1, 2, 4).reshape(1, 3, 1), np.int64(2)], {}, floats([[[7, 0], [-2, 3**0.5]]])),
    ("Gemm", [np.int32([[3]])] * 3, {"alpha": 0.5, "beta": 0.5}, np.int32([[6]])),
    ("MeanVarianceNormalization", [np.float64([1, 5])], {"axes": [0]}, np.float64([-1, 1])),
    (
        "Cast",
        [floats(0, 1e-40, 3, 3e38)],
        {"to": 24, "saturate": 0, "round_mode": "down"},
        floats(np.nan, np.nan, 2, np.nan),
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "expected"), BY_THE_SCHEMA)
def test_op_matches_its_schema(op_type, inputs, attributes, expected, backend):
    model, feeds = single_node(op_type, inputs, attributes, 24)
    y = samediff.load(model, backend=backend).output(feeds)["y0"]
    assert_same([y.astype(expected.dtype)], [expected])


def test_unseeded_random_nodes_draw_apart_and_afresh(backend):
    text = """(float[4000] x) => (float[4000] a, float[4000] b) {
        a = RandomNormalLike <mean = 3.0, scale = 2.0> (x)
        b = RandomNormal <mean = 3.0, scale = 2.0, shape = [4000]> ()
    }"""
    graph, feeds = samediff.load(parsed(text), backend=backend), {"x": normal(4000)}
    draws = np.array([y for _ in range(2) for y in graph.output(feeds).values()])
    np.testing.assert_allclose([draws.mean(1), draws.std(1)], [[3] * 4, [2] * 4], atol=0.2)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(4), atol=0.1)


def test_dropout_in_training_mode_keeps_the_mean(backend):
    inputs = [np.ones(4000, np.float32), np.float32(0.75), True]
    model, feeds = single_node("Dropout", inputs, {"seed": 1}, outputs=2)
    y, kept = samediff.load(model, backend=backend).output(feeds).values()
    np.testing.assert_array_equal(y, 4 * kept)
    assert kept.mean() == pytest.approx(0.25, abs=0.03)


def test_bernoulli_follows_its_probabilities(backend):
    model, feeds = single_node("Bernoulli", [np.tile(floats(0, 0.2, 1), (4000, 1))], {"seed": 1.0})
    y = samediff.load(model, backend=backend).output(feeds)["y0"]
    np.testing.assert_allclose(y.mean(0), [0, 0.2, 1], atol=0.03)


@pytest.mark.parametrize("scales", [(2,), (2, 12)], ids=["per-direction", "per-column"])
@pytest.mark.parametrize(
    ("lengths", "atol"), [(None, 1e-5), (LENGTHS, 5e-3)], ids=["even", "uneven"]
)
def test_quantized_lstm_rounds_its_inputs_and_its_state(scales, lengths, atol, backend):
    """The state of an example that has ended is a runtime's own, yet counts towards the range."""
    grid = [abs(normal(*scales)) / 200, np.full(scales, 128, np.uint8)]
    inputs = [SEQUENCE, octets(2, 4, 12), octets(2, 3, 12), normal(2, 24), lengths, *[None] * 3]
    attributes = {"hidden_size": 3, "direction": "bidirectional"}
    model, feeds = single_node(
        "com.microsoft.DynamicQuantizeLSTM", inputs + grid + grid, attributes, outputs=3
    )

    found = samediff.load(model, backend=backend).output(feeds).values()

    for ours, theirs in zip(found, run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=atol)


@pytest.mark.parametrize("zero", [", zero", ""])
def test_gradient_passes_straight_through_a_quantized_pair(zero, backend):
    text = f"""(float[2, 3] x) => (float[2, 3] y) {{
        q = QuantizeLinear (w, scale{zero})
        rounded = DequantizeLinear (q, scale{zero})
        y = Mul (x, rounded)
    }}"""
    model = parsed(text, w=normal(3), scale=np.array(0.25, "f"), zero=np.array(9, "u1"))
    feeds = {"x": normal(2, 3)}
    assert_matches(model, feeds, backend)
    gradient = samediff.load(model, backend=backend).calculate_gradients(feeds, ["w"])["w"]
    is_inside = normal(3) / 0.25 + (9 if zero else 0) >= -0.5
    np.testing.assert_allclose(gradient, feeds["x"].sum(0) * is_inside, 1e-6)
