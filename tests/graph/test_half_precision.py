"""Between nodes, 16-bit floats are float32. Expected values are worked out in float64."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import samediff

F16, BF16 = np.float16, ml_dtypes.bfloat16
X = F16([300, -400, 1, 0.25])


def parsed(text, functions="", **stored):
    header = '<ir_version: 10, opset_import: ["": 18, "my": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in stored.items())
    return model


def assert_rounded_once(found, expected, dtype=F16):
    assert found.dtype == dtype
    step = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(found.astype(float), expected, rtol=step)


@dataclass(frozen=True)
class Magnitude(samediff.CompositeOp):
    op_name = "halves_magnitude"

    def decompose(self, x):
        return samediff.math.sqrt(x * x * x.graph.literal(F16(1)))


def in_branch(graph, x):
    square = x * x
    return graph.if_cond(x.sum() < 0, lambda: samediff.math.sqrt(square * 1), lambda: x)


def in_loop(graph, x):
    start = [graph.literal(0), x]
    power = graph.while_loop(start, lambda i, v: i < 2, lambda i, v: (i + 1, v * v * 1))[1]
    return power**0.25


MAGNITUDES = {
    "nodes": lambda graph, x: samediff.math.sqrt(x * x),
    "product": lambda graph, x: (x.reshape(4, 1, 1) @ x.reshape(4, 1, 1)).reshape(4) ** 0.5,
    "composite": lambda graph, x: Magnitude()(x),
    "branch": in_branch,
    "loop": in_loop,
    "large number": lambda graph, x: abs(x) * 1e6 / 1000000,
    "small number": lambda graph, x: abs(x) * 1e-9 * 1e9,
}


@pytest.mark.parametrize("shape", [(4,), None], ids=["fixed", "any rank"])
@pytest.mark.parametrize("magnitude", MAGNITUDES.values(), ids=MAGNITUDES)
def test_values_and_gradients_do_not_overflow(magnitude, shape, backend):
    graph = samediff.SameDiff(backend=backend)
    y = magnitude(graph, graph.placeholder("x", shape, F16))
    gradients, values = graph.calculate_gradients_and_outputs({"x": X}, "x", [y], loss=y)
    assert_rounded_once(values[y.name], abs(X))
    assert_rounded_once(gradients["x"], np.sign(X))


def test_bfloat16_keeps_its_digits_between_nodes(backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", (2,), BF16)
    assert_rounded_once((x + 1024 - 1024).eval({x: np.array([1, 3], BF16)}), [1, 3], BF16)


def test_an_eager_composite_does_not_overflow():
    assert_rounded_once(Magnitude()(X), abs(X))


def test_a_result_rounds_without_rounding_what_reads_it(backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", (4,), F16)
    square = x * x
    first, second = graph.output({x: X}, [square, square / x]).values()
    assert_rounded_once(first, [np.inf, np.inf, 1, 0.0625])
    assert_rounded_once(second, X)


SQUARE_ROOT = "s = Mul(h, h) r = Sqrt(s)"
FILES = {
    "function": parsed(
        "(float[4] x) => (float[4] y) { y = my.F(x) }",
        f'<domain: "my", opset_import: ["": 18]> F (x) => (y)'
        f"{{ h = Cast<to=10>(x) {SQUARE_ROOT} y = Cast<to=1>(r) }}",
    ),
    "branch": parsed(
        f"""(float[4] x) => (float[4] y) {{ t = ReduceSum<keepdims=0>(x) c = Less(t, zero)
        y = If(c) <then_branch = a () => (float[4] p)
            {{ h = Cast<to=10>(x) {SQUARE_ROOT} p = Cast<to=1>(r) }},
            else_branch = b () => (float[4] q) {{ q = Identity(x) }}> }}""",
        zero=np.float32(0),
    ),
    "loop": parsed(
        """(float16[4] x) => (float16[4] y) { v, all = Loop(two, , x)
        <body = b (int64 i, bool c, float16[4] u) => (bool d, float16[4] w, float16[4] z)
            { d = Identity(c) s = Mul(u, u) w = Mul(s, one) z = Identity(w) }>
        first = Gather(all, nought) q = Div(v, first) y = Sqrt(q) }""",
        two=np.int64(2),
        nought=np.int64(0),
        one=F16(1),
    ),
}


@pytest.mark.parametrize("model", FILES.values(), ids=FILES)
def test_subgraphs_of_a_file_do_not_overflow(model, backend):
    graph = samediff.load(model, backend=backend)
    dtype = graph["x"].dtype
    gradients, values = graph.calculate_gradients_and_outputs({"x": X.astype(dtype)}, "x", loss="y")
    assert_rounded_once(values["y"], abs(X), dtype)
    np.testing.assert_allclose(gradients["x"], np.sign(X), rtol=1e-3)


@pytest.mark.parametrize("cast", ["Cast<to=10>(x)", "CastLike(x, like)"])
def test_a_written_cast_rounds_but_its_gradient_does_not(cast, backend):
    text = f"(float[2] x) => (float[2] y) {{ h = {cast} y = Cast<to=1>(h) }}"
    graph = samediff.load(parsed(text, like=F16(0)), backend=backend)
    x = np.float32([2049, 1e6])
    np.testing.assert_array_equal(graph.output({"x": x})["y"], [2048, np.inf])
    gradients = graph.calculate_gradients({"x": x}, "x", cotangents={"y": np.float32([1e-10, 1e6])})
    np.testing.assert_array_equal(gradients["x"], np.float32([1e-10, 1e6]))


def test_a_cast_to_the_type_that_a_value_is_declared_to_have_rounds(backend):
    text = "(float16[1] x) => (float16[1] y) { s = Add(x, k) h = Cast<to=10>(s) y = Sub(h, k) }"
    graph = samediff.load(parsed(text, k=F16(2048)), backend=backend)
    assert_rounded_once(graph.output({"x": F16([1])})["y"], [0])


def test_a_sequence_enters_and_leaves_in_its_own_type(backend):
    text = """(seq(float16[4]) xs) => (seq(float16[4]) ys) { h = SequenceAt(xs, nought)
        s = Mul(h, h) r = Sqrt(s) ys = SequenceInsert(xs, r) }"""
    graph = samediff.load(parsed(text, nought=np.int64(0)), backend=backend)
    assert_rounded_once(np.stack(list(graph.output({"xs": [X]})["ys"])), [X, abs(X)])


def test_an_empty_segment_gets_the_extreme_of_the_declared_type(backend):
    graph = samediff.SameDiff(backend=backend)
    y = graph.unsorted_segment_max(graph.placeholder("x", (4,), F16), [0, 0, 0, 0], 2)
    assert_rounded_once(y.eval({"x": X}), [300, -65504])


def mean_of_many(backend):
    """Each element's share of the gradient is 0 in float16, and their sum is 2e-4."""
    graph = samediff.SameDiff(backend=backend)
    x, w = graph.placeholder("x", ("n",), F16), graph.var("w", F16([1]))
    loss = samediff.math.rsqrt(x * w).cast_to("float32").mean() * -4e-4
    return graph, loss, {"x": np.ones(2**17, F16)}


def test_training_keeps_small_gradients(backend):
    graph, loss, feeds = mean_of_many(backend)
    graph.training_config = samediff.TrainingConfig(loss, updater=samediff.Sgd(1000))
    graph.fit_batch(feeds)
    assert_rounded_once(graph["w"].value, [0.8])


@pytest.mark.parametrize("suffix", ["onnx", "samediff"])
def test_a_saved_gradient_keeps_small_values(suffix, tmp_path):
    graph, loss, feeds = mean_of_many("reference")
    graph.outputs = graph.grad(loss, "w")
    graph.save(path := tmp_path / f"m.{suffix}")
    engine = pytest.importorskip("onnxruntime") if suffix == "onnx" else None
    if engine:
        (found,) = engine.InferenceSession(path).run(None, feeds)
    else:
        (found,) = samediff.load(path).output(feeds).values()
    assert_rounded_once(found, [2e-4])


def test_the_gradient_of_a_maximum_is_shared_among_many_ties(backend):
    graph = samediff.SameDiff(backend=backend)
    x, w = graph.placeholder("x", ("n",), F16), graph.var("w", F16(1))
    gradients = graph.calculate_gradients({x: np.ones(2**17, F16)}, w, (x * w).max())
    assert_rounded_once(gradients["w"], 1)


def test_an_embedding_table_is_not_widened_whole():
    graph = samediff.SameDiff()
    table = graph.constant("table", np.ones((2**16, 16), F16))
    y = graph.gather(table, graph.placeholder("ids", ("n",), "int64")) * 2
    assert_rounded_once(y.eval({"ids": [3, 5]}), np.full((2, 16), 2))
    (kernel,) = graph.explain({"ids": [3, 5]}, [y]).kernels
    assert kernel.bytes < 2 * table.value.nbytes
