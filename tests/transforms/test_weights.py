"""Which constants are weights, and which of those a gradient reaches."""

import numpy as np
import pytest
from formats.onnx.export.runtime import assert_same, op_types, run, saved
from onnx import numpy_helper, parser

import samediff
from samediff import SameDiff, make_op
from samediff.core.errors import UnknownNameError
from samediff.ops.control.conditional import build_if
from samediff.ops.control.loop import build_while
from samediff.ops.image.resizing import Resize
from samediff.ops.math.sorting import TopK
from samediff.ops.nn.activations import PRelu
from samediff.ops.nn.convolution import Convolution
from samediff.ops.nn.normalization import BatchNorm, LayerNorm, TrackingBatchNorm
from samediff.ops.nn.recurrent import Lstm
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import stop_gradient
from samediff.ops.primitives.slicing import concat
from samediff.ops.primitives.transcendental import sqrt
from samediff.transforms.reach import describe_unreached, reached_weights
from samediff.transforms.weights import find_weights


def folded_batch_norm(x, w, c):
    scale = w(3) * (1 / sqrt(c(3) + c()))
    return x * scale + (w(3) - c(3) * scale)


def loop(x, w, c):
    step = lambda i, h: [i < 2, i + 1, h @ w(3, 3) * c()]  # noqa: E731
    return build_while(x.sum() > 0, [x.graph.literal(0), x], step)


def waves(x):
    doubled = concat([x, x], 1)
    return make_op("sin")(doubled) + make_op("cos")(doubled)


ANGLES = np.outer(np.arange(3), 0.1 ** np.arange(3))

# Each builds on x [2, 3, 3], and makes its weights with `w` and its other constants with `c`.
USES = {
    "dense": lambda x, w, c: x @ w(3, 4) + w(4),
    "transposed-cast-scaled": lambda x, w, c: (
        x @ (w(4, 3).cast_to("float16").T.cast_to("f4") * c())
    ),
    "one-output": lambda x, w, c: (x @ w(3, 1) + w(1) + c(1)) * c(1),
    "convolution": lambda x, w, c: Convolution()(x, w(1, 3, 2), w(1)) + c(1),
    "embedding": lambda x, w, c: Gather()(w(9, 4), x.cast_to("int64")) + w(8, 4)[: x.dim(2)],
    "class-token": lambda x, w, c: concat([w(2, 1, 3), x, c(value=np.zeros((2, 1, 3)))], 1),
    "fresh-layer-norm": lambda x, w, c: LayerNorm()(x, w(value=np.ones(3)), w(value=np.zeros(3))),
    "batch-norm": lambda x, w, c: BatchNorm()(x, c(3), c(3), w(3), w(3)),
    "tracking-batch-norm": lambda x, w, c: TrackingBatchNorm()(x, c(3), c(3), w(3), w(3)),
    "folded-batch-norm": folded_batch_norm,
    "standardised-input": lambda x, w, c: (x - c(3, 1)) / c(3, 1),
    "subtracted-shift": lambda x, w, c: (x @ w(3, 3) - w(3, 1)) * make_op("exp")(w(3, 1)),
    "scaled-and-centred-input": lambda x, w, c: (x * c() - c(3)) @ w(3, 3),
    "spelled-out-batch-norm": lambda x, w, c: (x @ w(3, 3) - c(3)) / sqrt(c(3)) * w(3) + w(3),
    "half-folded-batch-norm": lambda x, w, c: (x @ w(3, 3) - c(3)) * (w(3) / sqrt(c(3) + c())),
    "additive-mask": lambda x, w, c: x + c(value=np.triu(np.full((3, 3), -1e9), 1)),
    "binary-mask": lambda x, w, c: x * c(value=np.tri(3)),
    "mask-as-condition": lambda x, w, c: where(c(3, 3) > 0.5, x, c()),
    "resize-scales": lambda x, w, c: Resize((1, 2))(x, None, c(value=[1.5, 2.5])),
    "bounds-and-powers": lambda x, w, c: make_op("maximum")(x, c(3)) ** c(3),
    "one-slope": lambda x, w, c: PRelu()(x, w(1)),
    "branches": lambda x, w, c: build_if(x.sum() > c(), lambda: [x * w(3)], lambda: [x + w(3)]),
    "loop": loop,
    "lstm": lambda x, w, c: Lstm()(x, w(3, 8), w(2, 8), w(8), None, c(value=np.zeros((3, 2)))),
    "loss-weights": lambda x, w, c: x.graph.loss.huber_loss(c(2, 3, 3), x * w(3), c(3)),
    "positive-weights": lambda x, w, c: x.graph.loss.weighted_cross_entropy_with_logits(x, x, c(3)),
    "class-weights": lambda x, w, c: x.graph.loss.log_loss(x, x, c(5)[x.cast_to("int64")]),
    "weighted-afterwards": lambda x, w, c: (
        x.graph.loss.sparse_softmax_cross_entropy(x * w(3), ids := x.argmax(2)) * c(3)[ids]
    ),
    "bias-of-each-item": lambda x, w, c: x * w(5)[x.cast_to("int64")],
    "rotary-tables": lambda x, w, c: x * c(value=np.cos(ANGLES)) + x * c(value=np.sin(ANGLES)),
    "rotary-frequencies": lambda x, w, c: waves(x[..., :1] @ c(value=ANGLES[1:2])) * w(3),
    "learned-frequencies": lambda x, w, c: waves(x * w(value=[0.3, 0.9, 0.1])),
    "sinusoidal-positions": lambda x, w, c: (
        x @ w(3, 6) + c(value=np.hstack([np.sin(ANGLES), np.cos(ANGLES)]))
    ),
    "window": lambda x, w, c: x @ w(3, 8) * c(value=np.hanning(9)[:-1]),
    "unused": lambda x, w, c: c(3, 3),
}


@pytest.mark.parametrize("build", USES.values(), ids=USES)
def test_weights_are_told_by_their_use(build):
    graph, weights = SameDiff(), []

    def constant(*shape, value=None):
        value = np.random.default_rng(0).uniform(size=shape) if value is None else value
        return graph.constant(None, np.asarray(value, np.float32))

    def weight(*shape, **value):
        weights.append(constant(*shape, **value))
        return weights[-1]

    build(graph.placeholder("x", (2, 3, 3)), weight, constant)
    assert find_weights(graph) == weights


SETTINGS = {
    "RotaryEmbedding <num_heads = 1> (h, c, d, ids)": (4, 2),
    "com.microsoft.RotaryEmbedding (h, ids, c, d)": (4, 2),
    "NegativeLogLikelihoodLoss (h, ids, c)": (4,),
    "SoftmaxCrossEntropyLoss (h, ids, c)": (4,),
    "DequantizeLinear (q, c)": (4,),
}


@pytest.mark.parametrize(("node", "shape"), SETTINGS.items())
def test_the_settings_of_an_onnx_op_are_neither_trained_nor_adapted(node, shape):
    model = parser.parse_model(f"""
    <ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
    g (float[1, 4, 4] x, int64[1, 4] ids, int8[1, 4] q) => (y) {{
        h = MatMul (x, w)
        y = {node}
    }}""")
    rng = np.random.default_rng(0)
    for name, size in (("w", (4, 4)), ("c", shape), ("d", shape)):
        model.graph.initializer.append(numpy_helper.from_array(rng.random(size, "f"), name))
    assert [x.name for x in samediff.load(model).make_trainable()] == ["w"]
    assert [x.name for x in samediff.load(model).add_lora()] == ["w.lora_a", "w.lora_b"]


@pytest.mark.parametrize("unfreeze", ["make_trainable", "convert_to_variables"])
def test_a_batch_norm_that_shares_its_statistics_trains(unfreeze, tmp_path):
    graph = samediff.load(
        parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]> g (float[2, 2] x) => (float[2, 2] y)
        <float[2] one = {1, 1}, float[2] zero = {0, 0}> {
            y = BatchNormalization <epsilon = 0.0> (x, one, zero, zero, one)
        }""")
    )
    getattr(graph, unfreeze)(["one", "zero"])
    graph.training_config = samediff.TrainingConfig(graph["y"].sum(), samediff.Sgd(0.1))
    graph.fit_batch({"x": (x := np.float32([[1, 2], [3, 4]]))})
    assert_same(run(saved(graph, tmp_path), {"x": x}), [x * np.float32([0.6, 0.4]) - 0.2], 1e-5)


def merged():
    """As PyTorch writes a fresh batch norm: ones and zeros are stored once."""
    return parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]> g (float[3, 2] x) => (float[3, 2] y)
    <float[2] gain = {1, 1}, float[2] bias = {0, 0}, float[2, 2] tied = {1, 2, 3, 4}> {
        variance = Identity(gain)
        mean = Identity(bias)
        offset = Identity(bias)
        a = BatchNormalization(x, gain, bias, mean, variance)
        b = Gemm(a, tied, offset)
        y = MatMul(b, tied)
    }""")


def test_each_identity_is_a_weight_of_its_own(tmp_path):
    graph = samediff.load(merged())
    weights = find_weights(graph)
    assert [x.name for x in weights] == ["gain", "bias", "tied", "offset"]
    for amount, x in enumerate(weights, 1):
        x.value = x.value + amount
    model = saved(graph, tmp_path)
    assert op_types(model) == ["BatchNormalization", "Gemm", "MatMul"]
    firsts = {t.name: numpy_helper.to_array(t).flat[0] for t in model.graph.initializer}
    assert firsts == {"gain": 2, "bias": 2, "tied": 4, "offset": 4, "mean": 0, "variance": 1}
    x, tied = np.arange(6, dtype=np.float32).reshape(3, 2), np.float32([[4, 5], [6, 7]])
    assert_same(run(model, {"x": x}), [((x * 2 + 2) @ tied + 4) @ tied], 1e-4)


@pytest.mark.parametrize(
    ("match", "names"), [("*i*", ["gain", "bias", "tied"]), (["off*", "gain"], ["gain", "offset"])]
)
def test_match(match, names):
    assert [x.name for x in find_weights(samediff.load(merged()), match)] == names


def test_a_match_that_fits_no_weight_changes_nothing():
    graph = samediff.load(merged())
    with pytest.raises(UnknownNameError, match=r"'mean'.*'gain'"):
        find_weights(graph, ["bias", "mean"])
    assert len(graph.nodes) == 6


def carried(y):
    step = lambda i, a, b: [i < 2, i + 1, b, stop_gradient(a)]  # noqa: E731
    return build_while(y.sum() > 0, [y.graph.literal(0), y.graph["x"], y], step)[1]


OBSTACLES = {
    None: [lambda y: y, lambda y: y + y.argmax(0).cast_to(y.dtype), carried],
    "argmax": [lambda y: (y * 2).argmax(0).cast_to(y.dtype) * y.dim(0).cast_to(y.dtype)],
    "floor": [lambda y: make_op("floor")(y) * 2],
    "ceil": [make_op("ceil")],
    "top_k": [lambda y: TopK()(y, 1)[1].cast_to(y.dtype)],
    "if": [lambda y: build_if(y.graph["x"].sum() > 0, *[lambda: [stop_gradient(y)]] * 2)[0]],
}


@pytest.mark.parametrize(("op_name", "head"), [(k, f) for k, fs in OBSTACLES.items() for f in fs])
def test_what_stops_a_gradient_is_named(op_name, head):
    graph = SameDiff()
    before, after, aside = (graph.var(name, np.ones(3, np.float32)) for name in "abc")
    loss = (head(graph.placeholder("x", (None, 3)) * before) + after).sum()
    reached = reached_weights([loss], [before, after, aside])
    assert reached == ([after] if op_name else [before, after])
    assert describe_unreached([loss], [aside]) == "'c' (not used by the loss)"
    if op_name:
        assert describe_unreached([loss], [before]).startswith(f"'a' (stopped by {op_name} '")


def test_training_names_each_obstacle_once():
    graph = samediff.load(
        parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y, float[2] side)
        <float[2] a = {1, 2}, float[2] b = {3, 4}, float[2] c = {5, 6}, float[2] d = {7, 8}> {
            xa = Mul(x, a)  whole = Floor(xa)
            xb = Mul(x, b)  signs = Sign(xb)
            side = Mul(x, c)
            both = Add(whole, signs)
            y = Mul(both, d)
        }""")
    )
    graph.make_trainable()
    feeds = {"x": np.float32([1, 2])}
    graph.training_config = samediff.TrainingConfig(loss=graph["y"].sum(), updater=samediff.Adam())
    with pytest.warns(UserWarning, match="no gradient") as caught:
        graph.fit_batch(feeds), graph.fit_batch(feeds)
    (message,) = (str(warning.message).lower() for warning in caught)
    assert "'a' (stopped by floor 'whole'); 'b' (stopped by sign 'signs'); 'c' (not used" in message

    graph.convert_to_constants(["d"])
    with pytest.raises(samediff.SameDiffError, match=r"(?i)'a' \(stopped by floor 'whole'"):
        graph.fit_batch(feeds)


def test_the_fillers_of_an_exported_group_norm_are_no_weights():
    model = parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]> g (float[n, 2, 3] x) => (float[n, 2, 3] y)
    <float[2] one = {1, 1}, float[2] zero = {0, 0},
     int64[3] pairs = {0, 2, -1}, float[2, 1] gain = {1, 1}, float[2] own = {1, 1}> {
        grouped = Reshape (x, pairs)
        normed = InstanceNormalization (grouped, one, zero)
        sizes = Shape (x)
        back = Reshape (normed, sizes)
        scaled = Mul (back, gain)
        y = InstanceNormalization (scaled, own, own)
    }""")
    assert [x.name for x in find_weights(samediff.load(model))] == ["gain", "own"]
