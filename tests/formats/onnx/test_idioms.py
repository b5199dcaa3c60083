"""Functions that exporters spell out, where their parts overflow or have no derivative."""

import numpy as np
import onnx.parser
import pytest
from scipy.special import expit, log_expit, log_softmax, logsumexp, softmax

import samediff

LOGITS = np.float32([[200, -200, 95, 0], [-95, 20, 20, -1e4]])
FLAT = np.float32([[0, 0, 0, 0], [1, -2, 2, 0]])
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "third": 1 / 3, "no": -np.inf}


def norm(x, p):
    return np.linalg.norm(x, p, 1, keepdims=True)


def norm_derivative(x, p):
    return np.sign(x) * (abs(x) / np.maximum(norm(x, p), 1e-30)) ** (p - 1)


# The nodes from x to y; a point; y; and the gradient of the sum of y.
IDIOMS = {
    "log_sigmoid": ("p = Sigmoid(x) y = Log(p)", LOGITS, log_expit, lambda x: expit(-x)),
    "log_of_one_less_sigmoid": (
        "p = Sigmoid(x) q = Sub(one, p) y = Log(q)",
        LOGITS,
        lambda x: log_expit(-x),
        lambda x: -expit(x),
    ),
    "log_softmax": (
        "p = Softmax(x) q = Cast<to = 1>(p) y = Log(q)",
        LOGITS,
        lambda x: log_softmax(x, 1),
        lambda x: 1 - 4 * softmax(x, 1),
    ),
    "softplus": ("e = Exp(x) s = Add(one, e) y = Log(s)", LOGITS, lambda x: -log_expit(-x), expit),
    "log_sum_exp": (
        "e = Exp(x) s = ReduceSum(e, last) y = Log(s)",
        LOGITS,
        lambda x: logsumexp(x, 1, keepdims=True),
        lambda x: softmax(x, 1),
    ),
    "log_add_exp": (
        "n = Neg(x) a = Exp(x) b = Exp(n) s = Add(a, b) y = Log(s)",
        LOGITS,
        lambda x: np.logaddexp(x, -x),
        np.tanh,
    ),
    "log_add_exp2": (
        "n = Neg(x) a = Pow(two, x) b = Pow(two, n) s = Add(a, b) y = Log(s)",
        LOGITS,
        lambda x: np.logaddexp2(x, -x) * np.log(2),
        lambda x: np.tanh(x * np.log(2)) * np.log(2),
    ),
    "log_cosh": (
        "c = Cosh(x) y = Log(c)",
        LOGITS,
        lambda x: np.logaddexp(x, -x) - np.log(2),
        np.tanh,
    ),
    "atan2": (
        "q = Div(one, x) y = Atan(q)",
        abs(FLAT),
        lambda x: np.arctan2(1, x),
        lambda x: -1 / (1 + x * x),
    ),
    "std": (
        "m = ReduceMean(x, last) c = Sub(x, m) s = Mul(c, c) v = ReduceMean(s, last) "
        "t = Mul(v, two) u = Div(t, two) y = Sqrt(u)",
        FLAT + 3,
        lambda x: x.std(1, keepdims=True),
        lambda x: norm_derivative(x - x.mean(1, keepdims=True), 2) / 2,
    ),
    "distance": (
        "s = Pow(x, two) t = ReduceSum(s, last) y = Pow(t, half)",
        FLAT,
        lambda x: norm(x, 2),
        lambda x: norm_derivative(x, 2),
    ),
    "floored_distance": (
        's = Einsum<equation = "ij,ij->i">(x, x) t = Clip(s, zero) y = Sqrt(t)',
        FLAT,
        lambda x: norm(x, 2)[:, 0],
        lambda x: norm_derivative(x, 2),
    ),
    "3_norm": (
        "a = Abs(x) s = Pow(a, three) t = ReduceSum(s, last) y = Pow(t, third)",
        FLAT,
        lambda x: norm(x, 3),
        lambda x: norm_derivative(x, 3),
    ),
    "masked_softmax": (
        "s = Add(x, no) p = Softmax(s) n = IsNaN(p) y = Where(n, zero, p)",
        FLAT,
        np.zeros_like,
        np.zeros_like,
    ),
}


def loaded(nodes, backend, functions=""):
    text = f"g (float[2, 4] x) => (float[] y) {{ {nodes} }} {functions}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18, "own" : 1]> {text}')
    arrays = {name: np.float32(number) for name, number in NUMBERS.items()}
    for name, array in {**arrays, "last": np.int64([1])}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return samediff.load(model, backend=backend)


@pytest.mark.parametrize(("nodes", "x", "value", "derivative"), IDIOMS.values(), ids=IDIOMS)
def test_the_whole_gives_the_value_and_the_gradient(nodes, x, value, derivative, backend):
    graph = loaded(nodes, backend)

    y, gradient = graph.output({"x": x})["y"], graph.calculate_gradients({"x": x}, "x", "y")["x"]

    np.testing.assert_allclose(y, value(x.astype(float)), 1e-5, 1e-6)
    np.testing.assert_allclose(gradient, derivative(x.astype(float)), 1e-5, 1e-6)


# Ways to apply the nodes INNER, from v to w, to x. The square makes a gradient read their value.
INNER = "p = Sigmoid(v) l = Log(p) w = Mul(l, l)"
FUNCTION = f'<domain: "own", opset_import: ["" : 18]> f (v) => (w) {{ {INNER} }}'
BRANCH = f"""m = ReduceMax<keepdims = 0>(x) c = Greater(m, zero) y = If(c) <
    then_branch = t () => (float[] w) {{ v = Identity(x) {INNER} }},
    else_branch = e () => (float[] u) {{ u = Neg(x) }}>"""
LOOP = """n = Constant<value_int = 1>() y = Loop(n, , x) <
    body = b (int64 i, bool go, float[] v) => (bool on, float[] w) {{ on = Identity(go) {} }}>"""
BODIES = {
    "branch": BRANCH,
    "loop": LOOP.format(INNER),
    "scan": f"y = Scan(x) <num_scan_inputs = 1, body = b (float[] v) => (float[] w) {{ {INNER} }}>",
    "function": "y = own.f(x)",
    "function_in_loop": LOOP.format("w = own.f(v)"),
}


@pytest.mark.parametrize("nodes", BODIES.values(), ids=BODIES)
def test_the_whole_is_taken_inside_other_ops(nodes, backend):
    graph, x = loaded(nodes, backend, FUNCTION), LOGITS.astype(float)

    gradients, outputs = graph.calculate_gradients_and_outputs({"x": LOGITS}, ["x"], ["y"], "y")

    np.testing.assert_allclose(outputs["y"], log_expit(x) ** 2, 1e-5, 1e-6)
    np.testing.assert_allclose(gradients["x"], 2 * log_expit(x) * expit(-x), 1e-5, 1e-6)


class SquaredLogSigmoid(samediff.CompositeOp):
    op_name = "squared_log_sigmoid"

    def decompose(self, x):
        return x.graph.math.log(x.graph.nn.sigmoid(x)).reshape(x.sizes) ** 2


@pytest.mark.parametrize("shape", [(2, 4), None])
def test_the_whole_is_taken_inside_a_composite(shape, backend):
    graph, expected = samediff.SameDiff(backend=backend), log_expit(LOGITS.astype(float))
    x = graph.placeholder("x", shape)
    y = SquaredLogSigmoid()(x)

    found, gradient = graph.output({x: LOGITS}, [y, *graph.grad(y, [x])]).values()

    np.testing.assert_allclose(found, expected**2, 1e-5, 1e-6)
    np.testing.assert_allclose(gradient, 2 * expected * expit(-LOGITS), 1e-5, 1e-6)


def test_a_part_keeps_its_value_and_its_gradient(backend):
    graph = loaded(IDIOMS["log_sigmoid"][0], backend)

    part = graph.output({"x": FLAT}, ["y", "p"])["p"]
    found = graph.calculate_gradients({"x": FLAT}, ["x", "p"], "y")

    np.testing.assert_allclose(part, expit(FLAT), 1e-6)
    np.testing.assert_allclose([found["p"], found["x"]], [1 / expit(FLAT), expit(-FLAT)], 1e-5)


def test_asking_for_the_gradient_of_a_part_spoils_no_other(backend):
    graph = loaded(IDIOMS["log_sigmoid"][0], backend)

    found = graph.calculate_gradients({"x": LOGITS}, ["x", "p"], "y")

    np.testing.assert_allclose(found["x"], expit(-LOGITS), 1e-5, 1e-6)


def test_a_stopped_gradient_is_not_passed_over():
    graph = samediff.SameDiff(backend="reference")
    x = graph.placeholder("x", (2,))
    y = graph.math.log(graph.stop_gradient(graph.nn.sigmoid(x))) + x

    assert graph.calculate_gradients({x: [0, 1]}, [x], y)["x"].tolist() == [1, 1]


def test_the_parts_are_written_back(tmp_path):
    loaded(IDIOMS["log_sigmoid"][0], "reference").save(tmp_path / "model.onnx")

    nodes = onnx.load(tmp_path / "model.onnx").graph.node

    assert [node.op_type for node in nodes] == ["Sigmoid", "Log"]


@pytest.mark.parametrize(
    ("node", "size", "expected"),
    [
        ("MeanVarianceNormalization<axes = [1]>", 1e30, 1),
        ("LpNormalization<p = 1>", 3e38, 0.25),
        ("LpNormalization<p = 2>", 3e38, 0.5),
    ],
)
def test_normalisation_of_huge_values(node, size, expected, backend):
    x = np.float32([[1, -1, 1, -1], [-1, -1, 1, 1]])

    found = loaded(f"y = {node}(x)", backend).output({"x": x * size})["y"]

    np.testing.assert_allclose(found, x * expected, 1e-6)


def test_looking_for_idioms_accepts_an_input_that_only_a_cast_makes_fit(backend):
    graph = samediff.SameDiff(backend=backend)
    y = graph.image.image_resize(
        graph.placeholder("mask", (2, 2, 1), bool), [3, 5], method="bicubic"
    )
    np.testing.assert_allclose(y.eval({"mask": np.ones((2, 2, 1), bool)}), np.ones((3, 5, 1)), 1e-6)
