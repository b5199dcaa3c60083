"""`graph.quantize`, judged by ONNX Runtime on data that it has not seen."""

import itertools
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from formats.onnx.export.runtime import op_types, saved
from formats.onnx.models import parsed
from onnx import numpy_helper
from onnxruntime import quantization as peer
from quantizing.small_models import (
    correlated,
    dense,
    encoder,
    error,
    mobile,
    normal,
    outputs,
    quantized,
    rows,
    weights,
)

import samediff

PICTURES = {"x": normal(40, 3, 12, 10)}
IDS = {"ids": np.random.default_rng(0).integers(0, 200, (40, 24))}


def halves(data):
    """A data set to quantise with, and batches to judge on."""
    return {name: x[:-8] for name, x in data.items()}, rows(data, -8)


def test_a_convolutional_network_loses_half_as_much_as_onnxruntimes(tmp_path):
    (seen, unseen), model = halves(PICTURES), mobile()
    model.metadata_props.add(key="classes", value="ten")
    ours, samples = quantized(model, seen, tmp_path), iter(rows(seen))
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    options = {"per_channel": True, "reduce_range": True, "activation_type": peer.QuantType.QUInt8}
    peer.quantize_static(mobile(), tmp_path / "theirs.onnx", reader, **options)

    theirs = error(onnx.load(tmp_path / "theirs.onnx"), model, unseen)
    assert error(ours, model, unseen) < min(theirs / 2, 0.03)
    assert op_types(ours).count("QLinearConv") >= 3 and "BatchNormalization" not in op_types(ours)
    assert (ours.graph.input, ours.graph.output) == (model.graph.input, model.graph.output)
    assert ours.metadata_props == model.metadata_props


def test_loud_channels_cost_a_transformer_half_as_much_as_in_onnxruntimes(tmp_path, backend):
    (seen, unseen), model = halves(IDS), encoder()
    ours = quantized(model, seen, tmp_path, backend=backend)
    peer.quantize_dynamic(encoder(), tmp_path / "theirs.onnx", per_channel=True, reduce_range=True)

    theirs = error(onnx.load(tmp_path / "theirs.onnx"), model, unseen)
    assert error(ours, model, unseen) < min(theirs / 2, 0.03)
    assert op_types(ours).count("MatMulInteger") >= 4
    assert ours.ByteSize() < 0.32 * model.ByteSize()


def test_four_bits_lose_half_as_much_as_rounding_to_the_nearest(tmp_path):
    (seen, unseen), model, nearest = halves({"x": correlated(400)}), dense(), dense()
    for tensor in nearest.graph.initializer:
        blocks = numpy_helper.to_array(tensor).reshape(-1, 32, tensor.dims[1])
        step = np.ptp(blocks, axis=1, keepdims=True) / 15
        values = (np.rint(blocks / step) * step).reshape(tensor.dims)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    ours = quantized(model, seen, tmp_path, bits=4)

    assert error(ours, model, unseen) < error(nearest, model, unseen) / 2
    assert op_types(ours).count("MatMulNBits") == 2
    assert ours.ByteSize() < 0.19 * model.ByteSize()


@pytest.mark.parametrize(
    ("op_type", "x", "w", "y"),
    [
        ("Conv", (5, 6, 6), (8, 5, 3, 3), (8, 4, 4)),
        ("MatMul", (64,), (64, 8), (8,)),
        ("MatMul", (1001,), (1001, 8), (8,)),
    ],
)
def test_no_pair_of_weights_can_saturate_a_16_bit_sum(op_type, x, w, y, tmp_path):
    """Weights of one sign and inputs at the top of their range are the worst case."""
    signature = f"(float{['n', *x]} x) => (float{['n', *y]} y)".replace("'", "")
    model = parsed(f"{signature} {{ y = {op_type}(x, w) }}", w=1 + normal(*w) / 10)
    seen, unseen = halves({"x": 1 + normal(40, *x) / 20})
    ours = quantized(model, seen, tmp_path)

    (codes,) = (numpy_helper.to_array(t) for t in ours.graph.initializer if t.name == "w_quantized")
    in_order = np.moveaxis(codes, 1, -1).reshape(8, -1) if op_type == "Conv" else codes.T
    pairs = in_order[:, :-1:2].astype(int) + in_order[:, 1::2]
    assert 2**14 < 255 * pairs.max() < 2**15
    assert error(ours, model, unseen) < 0.005


def case(name, x, body, y="y", opset=17, bits=8, has=None, **shapes):
    return pytest.param(x, body, opset, bits, has, shapes, id=name)


LOOP = """
    count = Constant <value = int64 {3}> ()
    y = Loop(count, , x) <body = step (int64 i, bool go, float[1, 64] h)
    => (bool on, float[1, 64] new) {
        on = Identity(go) product = MatMul(h, w) new = Tanh(product)
    }>"""
BRANCH = """
    h = MatMul(x, w)
    total = ReduceSum <keepdims = 0> (x)
    zero = Constant <value = float {0}> ()
    is_up = Greater(total, zero)
    z = If(is_up) <
        then_branch = up () => (float[1, 64] a) <float gain = {3}> { a = Mul(h, gain) },
        else_branch = down () => (float[1, 64] b) <float shift = {-1}> { b = Add(h, shift) }>
    y = MatMul(z, v)"""
CASES = [
    case("branch", (64,), BRANCH, has="MatMulInteger", w=(64, 64), v=(64, 64)),
    case("conv-1d", (4, 30), "y = Conv <dilations = [3], strides = [2], pads = [4, 1]> (x, w, b)",
         has="QLinearConv", w=(8, 4, 3), b=(8,)),
    case("conv-3d", (2, 5, 6, 4), 'y = Conv <auto_pad = "SAME_LOWER"> (x, w)',
         has="QLinearConv", w=(8, 2, 2, 3, 2)),
    case("conv-groups", (8, 7, 6),
         'y = Conv <auto_pad = "SAME_UPPER", group = 2, strides = [2, 2]> (x, w)',
         has="QLinearConv", w=(6, 4, 2, 3)),
    case("conv-old-opset", (4, 6, 6), "h = Conv(x, w) a = Relu(h) y = Conv(a, v)", opset=9,
         has="QLinearConv", w=(8, 4, 3, 3), v=(8, 8, 1, 1)),
    case("conv-4-bits", (32, 5, 5), "y = Conv <pads = [1, 1, 1, 1]> (x, w)", bits=4,
         has="GatherBlockQuantized", w=(16, 32, 3, 3)),
    case("conv-shared", (8, 6, 6), "a = Conv(x, w) h = Mul(a, c) r = Relu(h) y = Conv(r, w)",
         has="QLinearConv", w=(8, 8, 1, 1), c=(8, 1, 1)),
    case("conv-transposed", (32, 4, 4), "y = ConvTranspose <strides = [2, 2]> (x, w)",
         has="Cast", w=(32, 32, 2, 2)),
    case("conv-read-twice", (4, 6, 6), "h = Conv(x, w) a = Conv(h, v) s = Sigmoid(h) y = Mul(a, s)",
         has="QLinearConv", w=(8, 4, 3, 3), v=(8, 8, 1, 1)),
    case("not-a-bias", (6, 6, 6), "h = Conv(x, w) y = Add(h, b)",
         has="Add", w=(6, 6, 1, 1), b=(6,)),
    case("bias-taken-from", (32,), "h = MatMul(x, w) d = Sub(b, h) y = Div(d, c)",
         has="MatMulInteger", w=(32, 16), b=(16,), c=(1,)),
    case("product-shared", (5, 64), "h = MatMul(x, w) a = Tanh(h) y = MatMul(a, w)", bits=4,
         has="MatMulNBits", w=(64, 64)),
    case("product-transposed", (64,), "t = Transpose(w) h = MatMul(x, t) y = Gemm(h, w)",
         has="MatMulInteger", w=(64, 64)),
    case("far-more-inputs-than-examples", (1024,), "y = MatMul(x, w)",
         has="MatMulInteger", w=(1024, 16)),
    case("no-whole-blocks", (70,), "y = MatMul(x, w)", bits=4, has="Cast", w=(70, 40)),
    case("float16", (64,),
         "a = Cast <to = 10> (x) v = Cast <to = 10> (w) h = MatMul(a, v) y = Cast <to = 1> (h)",
         has="MatMulInteger", w=(64, 32)),
    case("lstm", (1, 32), "y = LSTM <hidden_size = 32> (x, w, r)",
         has="Cast", w=(1, 128, 32), r=(1, 128, 32)),
    case("loop", (64,), LOOP, has="Cast", w=(64, 64)),
    case("loop-4-bits", (64,), LOOP, bits=4, has="MatMulNBits", w=(64, 64)),
]  # fmt: skip


@pytest.mark.parametrize(("shape", "body", "opset", "bits", "has", "shapes"), CASES)
def test_each_kind_of_layer_follows_its_original(shape, body, opset, bits, has, shapes, tmp_path):
    stored = weights(**shapes)
    if "LSTM" in body:
        stored = {name: 12 * w for name, w in stored.items()}
    model = parsed(f"(float{[1, *shape]} x) => (y) {{ {body} }}", opset, **stored)
    model = onnx.shape_inference.infer_shapes(model)
    if not model.graph.output[0].type.tensor_type.shape.dim:
        model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    seen, unseen = halves({"x": normal(32, *shape)})
    ours = quantized(model, seen, tmp_path, bits)

    assert error(ours, model, unseen) < (0.035 if bits == 8 else 0.17)
    assert f'op_type: "{has}"' in str(ours.graph.node)
    floats = [
        t for t in ours.graph.initializer if t.data_type == t.FLOAT and np.prod(t.dims) > 1024
    ]
    assert not floats
    # samediff reads the file as ONNX Runtime does.
    found = samediff.load(ours, backend="reference").output_single(unseen[0]).ravel()
    expected = outputs(ours, unseen[:1])[0]
    assert np.linalg.norm(found - expected) < 0.015 * np.linalg.norm(expected)


@pytest.mark.parametrize(("bits", "share", "tolerance"), [(8, 0.29, 0.02), (4, 0.2, 0.15)])
def test_a_table_and_its_tied_head_are_stored_once(bits, share, tolerance, tmp_path):
    model = parsed(
        """(int64[n, t] ids) => (float[n, t, 200] y) {
            words = Gather(table, ids)
            head = Transpose(table)
            y = MatMul(words, head)
        }""",
        table=normal(200, 96) * np.geomspace(0.2, 1, 200, dtype="f")[:, None],
    )
    seen, unseen = halves(IDS)
    ours = quantized(model, seen, tmp_path, bits)
    assert error(ours, model, unseen) < tolerance
    assert ours.ByteSize() < (share + 0.02) * model.ByteSize()


def test_the_layer_that_matters_most_is_left_wider(tmp_path):
    parts = [f"h{i} = MatMul(x, w{i}) a{i} = Tanh(h{i}) y{i} = Mul(a{i}, c{i})" for i in range(8)]
    total = f"y = Sum({', '.join(f'y{i}' for i in range(8))})"
    stored = weights(**{f"w{i}": (64, 64) for i in range(8)})
    stored |= {f"c{i}": np.float32(20 if i == 5 else 1) for i in range(8)}
    model = parsed(
        f"(float[n, 64] x) => (float[n, 64] y) {{ {' '.join(parts)} {total} }}", **stored
    )
    ours = quantized(model, {"x": normal(32, 64)}, tmp_path, bits=4)

    products = [node for node in ours.graph.node if node.op_type == "MatMulNBits"]
    widths = {n.input[1]: onnx.helper.get_node_attr_value(n, "bits") for n in products}
    assert [name for name, bits in widths.items() if bits == 8] == ["w5_quantized"]


def test_the_extremes_that_a_max_pool_takes_are_not_cut_off(tmp_path):
    body = "h = Conv(x, w) y = GlobalMaxPool(h)"
    signature = "(float[n, 2, 20000] x) => (float[n, 8, 1] y)"
    model = parsed(f"{signature} {{ {body} }}", **weights(w=(8, 2, 3)))
    x = np.random.default_rng(0).laplace(size=(70, 2, 20000)).astype("f")
    assert error(quantized(model, {"x": x[:10]}, tmp_path), model, [{"x": x[10:]}]) < 0.015


def test_a_table_that_is_only_made_smaller_is_stored_so(tmp_path):
    stored = weights(w=(32, 32)) | {"places": normal(512, 32), "ends": np.int64([4])}
    body = "some = Slice(places, start, ends) h = Add(x, some) y = MatMul(h, w)"
    signature = "(float[n, 4, 32] x) => (float[n, 4, 32] y) <int64[1] start = {0}>"
    model, (seen, unseen) = (
        parsed(f"{signature} {{ {body} }}", **stored),
        halves({"x": normal(24, 4, 32)}),
    )
    ours = quantized(model, seen, tmp_path)
    assert error(ours, model, unseen) < 0.02 and ours.ByteSize() < 4000


def test_an_output_may_be_masked_with_infinities(tmp_path):
    stored = weights(w=(32, 4)) | {"mask": np.float32([0, 0, -np.inf, 0])}
    body = "h = MatMul(x, w) y = Add(h, mask)"
    model = parsed(f"(float[n, 32] x) => (float[n, 4] y) {{ {body} }}", **stored)
    ours, unseen = quantized(model, {"x": normal(16, 32)}, tmp_path), [{"x": normal(9, 32, seed=5)}]
    np.testing.assert_allclose(outputs(ours, unseen), outputs(model, unseen), atol=0.05)


def test_a_model_that_gives_only_labels_keeps_them(tmp_path):
    body = "scores = MatMul(x, w) y = ArgMax <axis = 1, keepdims = 0> (scores)"
    model = parsed(f"(float[n, 32] x) => (int64[n] y) {{ {body} }}", **weights(w=(32, 5)))
    ours, unseen = (
        quantized(model, {"x": normal(32, 32)}, tmp_path),
        [{"x": normal(200, 32, seed=5)}],
    )
    assert np.mean(outputs(ours, unseen)[0] == outputs(model, unseen)[0]) > 0.95


def test_batches_may_differ_in_size_and_come_only_once(tmp_path):
    batches = [{"x": normal(1 + i % 2, 3, 8 + i % 3, 10, seed=i), "labels": 0} for i in range(16)]
    ours = quantized(model := mobile(), iter(batches), tmp_path)
    assert error(ours, model, rows(PICTURES, -8)) < 0.04


def test_only_a_sample_of_endless_data_is_read(tmp_path):
    numbers = itertools.count()
    ours = quantized(dense(32), ({"x": normal(4, 32, seed=i)} for i in numbers), tmp_path)
    assert next(numbers) <= 128
    assert error(ours, dense(32), [{"x": normal(20, 32, seed=999)}]) < 0.02


def test_an_array_with_one_more_axis_has_a_batch_in_each_row(tmp_path):
    signature = "(float[2, n, 32] x, float gain) => (float[2, n, 8] y)"
    model = parsed(f"{signature} {{ h = Mul(x, gain) y = MatMul(h, w) }}", **weights(w=(32, 8)))
    data = {"x": normal(12, 2, 3, 32), "gain": np.full(12, 3, "f")}
    unseen = [{"x": normal(2, 5, 32, seed=9), "gain": np.array(3, "f")}]
    assert error(quantized(model, data, tmp_path), model, unseen) < 0.02


def test_a_built_graph_is_left_as_it_was_and_shares_nothing(tmp_path):
    graph, stored = samediff.SameDiff(backend="reference"), weights(w=(3, 3, 4, 8), gain=(8,))
    x = graph.placeholder("x", (None, 4, 6, 6))
    maps = graph.math.tanh(graph.cnn.conv2d(x, graph.var("w", stored["w"])))
    graph.outputs = [(maps.mean([2, 3]) * graph.var("gain", stored["gain"])).rename("y")]
    (seen, unseen), before = halves({"x": normal(72, 4, 6, 6)}), saved(graph, tmp_path)
    small = graph.quantize(seen)

    assert saved(graph, tmp_path) == before
    graph["gain"].value[:] = 0
    assert error(saved(small, tmp_path), before, unseen) < 0.03
    small.save(tmp_path / "small.samediff")
    again = samediff.load(tmp_path / "small.samediff", backend="reference")
    np.testing.assert_array_equal(again.output_single(unseen[0]), small.output_single(unseen[0]))


@pytest.mark.parametrize(
    ("model", "data", "bits"),
    [
        pytest.param(mobile(), PICTURES, 8, marks=pytest.mark.slow),
        (encoder(), IDS, 8),
        (dense(70), {"x": correlated(8, 70)}, 4),
    ],
    ids=["integer-convolutions", "integer-products", "cast-weights"],
)
def test_the_result_can_be_tuned_and_stays_small(model, data, bits, tmp_path):
    data = {name: x[:8] for name, x in data.items()}
    small = samediff.load(model, backend="reference").quantize(data, bits)
    before = saved(small, tmp_path)
    names = {w.name for w in small.make_trainable()}
    small.training_config = samediff.TrainingConfig((small["y"] ** 2).mean(), samediff.Adam(3e-3))
    small.fit(data, epochs=3)
    after = saved(small, tmp_path)

    assert not any(name.endswith("_scale") and "table" not in name for name in names)
    assert op_types(after) == op_types(before) and after.ByteSize() < 1.05 * before.ByteSize()
    old, new = (np.square(outputs(model, [data])[0]).mean() for model in (before, after))
    assert new < 0.9 * old


def test_the_same_data_gives_the_same_file(tmp_path):
    first, second = (quantized(dense(), {"x": correlated(16)}, tmp_path) for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("data", "bits", "words"),
    [
        ({"x": normal(7, 128)}, 8, "too few examples: 7"),
        ([{"x": normal(20, 128)}] * 2, 8, "in 2 batches"),
        ([], 8, "too few examples: 0"),
        ({"y": normal(20, 128)}, 8, "has 'y', but the model needs 'x'"),
        ({"x": normal(20, 127)}, 8, "feed 'x'.*127"),
        ({"x": np.full((20, 128), np.nan, "f")}, 8, "not finite"),
        ({"x": np.zeros((20, 128), "f")}, 8, "examples are all the same"),
        (normal(20, 128), 8, "a dict of arrays"),
        ({"x": normal(20, 128)}, 3, "bits cannot be 3"),
    ],
)
def test_bad_arguments_are_explained(data, bits, words):
    with pytest.raises(samediff.SameDiffError, match=words):
        samediff.load(dense(), backend="reference").quantize(data, bits)


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_bad_number_among_the_held_out_examples_is_blamed_on_the_data(number):
    batches = rows({"x": normal(8, 128)})
    batches[-1]["x"][0, 3] = number
    with pytest.raises(samediff.SameDiffError, match="Check the data for NaN"):
        samediff.load(dense(), backend="reference").quantize(batches)


def test_a_detectors_boxes_are_judged_beside_its_logits():
    signature = "(float[n, 3, 32] x) => (float[n, 3, 32] logits, float[n, 3, 32] boxes)"
    body = "logits = MatMul(x, v) [touchy] h = MatMul(x, w) boxes = Sin(h)"
    stored = {"v": normal(32, 32) / 6, "w": 1000 * normal(32, 32, seed=2)}
    graph = samediff.load(parsed(f"{signature} {{ {body} }}", **stored), backend="reference")
    with pytest.raises(samediff.SameDiffError, match=r"does not follow.*'touchy'"):
        graph.quantize({"x": normal(16, 3, 32)})


def test_a_single_logit_for_each_position_is_judged_by_its_value():
    signature = "(float[n, 3, 32] x) => (float[n, 3, 1] logits)"
    body = "h = MatMul(x, w) s = Sin(h) logits = MatMul(s, v)"
    model = parsed(f"{signature} {{ {body} }}", **weights(w=(32, 32), v=(32, 1)))
    with pytest.raises(samediff.SameDiffError, match="does not follow"):
        samediff.load(model, backend="reference").quantize({"x": 1000 * normal(16, 3, 32)})


@pytest.mark.parametrize(("model", "bits"), [(dense(), 8), (dense(), 4), (dense(70), 4)])
def test_a_quantised_model_is_refused(model, bits):
    data = {"x": normal(8, model.graph.initializer[0].dims[0])}
    small = samediff.load(model, backend="reference").quantize(data, bits)
    with pytest.raises(samediff.SameDiffError, match="already quantised"):
        small.quantize(data)


def test_labels_may_come_from_weights_that_are_not_fitted(tmp_path):
    body = "t = Transpose(x) scores = MatMul(w, t) y = ArgMax <axis = 0> (scores)"
    model = parsed(f"(float[n, 64] x) => (int64[1, n] y) {{ {body} }}", w=(w := normal(64, 64)))
    ours = quantized(model, {"x": normal(8, 64)}, tmp_path)

    assert outputs(ours, [{"x": w}])[0].tolist() == (w @ w.T).argmax(0).tolist()
    assert ours.ByteSize() < 0.3 * model.ByteSize()


@pytest.mark.parametrize(
    "result", ["(float[n, 4] y) { y = Relu(x) }", "(int64[n, 1] y) { y = ArgMax <axis = 1> (x) }"]
)
def test_a_model_without_weights_is_refused(result):
    graph = samediff.load(parsed(f"(float[n, 4] x) => {result}"))
    with pytest.raises(samediff.SameDiffError, match="no weights to quantise"):
        graph.quantize({"x": normal(8, 4)})


def test_a_useless_result_is_an_error_that_names_the_layer():
    body = "[touchy] h = MatMul(x, w) s = Sin(h) y = MatMul(s, v)"
    stored = weights(w=(32, 32), v=(32, 32))
    model = parsed(f"(float[n, 32] x) => (float[n, 32] y) {{ {body} }}", **stored)
    with pytest.raises(samediff.SameDiffError, match=r"does not follow.*'touchy'"):
        samediff.load(model, backend="reference").quantize({"x": 1000 * normal(16, 32)})
