"""Sizes at which what inference assumes is not so."""

import numpy as np
import onnx.parser
import pytest

import samediff


@pytest.fixture
def graph(backend):
    return samediff.SameDiff(backend=backend)


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("int32", lambda n: n * 16777619 // 1000),
        ("int32", lambda n: (n * n * n * n) % 97),
        ("int32", lambda n: (-n - 2147483600) < 0),
        ("int16", lambda n: n * 1000 // 7),
        ("uint8", lambda n: (n - 5) // 2),
        ("int64", lambda n: (n * n * n * n * n * n * 1000003) % 97),
        ("int64", lambda n: n // n),
        ("int32", lambda n: (n * n + 3 * n + 1) // n),
    ],
)
def test_arithmetic_on_a_size_is_that_of_its_type(dtype, formula, graph):
    y = formula(graph.placeholder("x", ("n",)).dim(0).cast_to(dtype))
    for length in (3, 0, 250, 1001, 4):
        with np.errstate(all="ignore"):
            expected = formula(np.array([length]).astype(dtype))[0]
        assert y.eval({"x": np.zeros(length, "f4")}) == expected


def test_a_number_beside_a_size_wraps_too(graph):
    sizes = graph.placeholder("x", ("n", 2**16)).shape_of().cast_to("int32")
    y = sizes * sizes // 2
    assert y.eval({"x": np.zeros((2, 2**16), "f4")}).tolist() == [2, 0]


def test_int32_shapes_still_infer():
    x = samediff.SameDiff().placeholder("x", ("b", "s", 8))
    b, s = (x.dim(axis).cast_to("int32") for axis in (0, 1))
    assert x.reshape(b * s, -1).reshape(b, b * s // b, -1).shape == ("b", "s", 8)


@pytest.mark.parametrize("target", [lambda n: n - 3, lambda n: -(n // n), lambda n: -n // 2])
def test_a_computed_minus_one_takes_the_rest(target, graph):
    x = graph.placeholder("x", ("n", 4))
    array = np.arange(8, dtype="f4").reshape(2, 4)
    found = (x.reshape(target(x.dim(0)), 2) + 1).eval({x: array})
    np.testing.assert_array_equal(found, array.reshape(4, 2) + 1)


def test_zeros_cancel_beside_a_minus_one(graph):
    x, other = graph.placeholder("x", ("n", 6)), graph.placeholder("other", ("m",))
    y = x.reshape(other.dim(0), -1)
    assert y.eval({x: np.zeros((0, 6), "f4"), other: np.zeros(0, "f4")}).shape == (0, 6)


@pytest.mark.parametrize(
    "rows", ["rows = Shape(other)", "at = NonZero(other)\nrows = Shape<start = 1>(at)"]
)
def test_a_computed_zero_copies_a_size_in_onnx(rows, backend):
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[n,6] x, float[m] other) => (float[a,b] y) <int64[1] rest = {{-1}}> {{
            {rows}
            shape = Concat<axis = 0>(rows, rest)
            y = Reshape(x, shape)
        }}"""
    )
    graph, x = samediff.load(model, backend=backend), np.arange(12, dtype="f4").reshape(2, 6)
    for length, expected in [(3, 3), (0, 2), (4, 4)]:
        found = graph.output_single({"x": x, "other": np.ones(length, "f4")})
        np.testing.assert_array_equal(found, x.reshape(expected, -1))


def test_a_training_step_at_an_unusual_size_is_made_once(graph):
    x, w = graph.placeholder("x", ("n",)), graph.var("w", np.float32(0))
    slope = (x.dim(0).cast_to("int32") * 2**30 // 2**30).cast_to("float32")  # 1 for a length of 5
    graph.training_config = samediff.TrainingConfig(loss=w * slope, updater=samediff.Sgd(1.0))
    graph.fit_batch({"x": np.zeros(5, "f4")})
    assert w.value == -1


SQUEEZES = {
    "all": ("s = Squeeze(x)", np.squeeze),
    # As PyTorch exports x.squeeze(1).
    "axis": (
        """size = Shape<start = 1, end = 2>(x)
        is_one = Equal(size, one)
        s = If(is_one) <
            then_branch = t () => (float a) { a = Squeeze(x, one) },
            else_branch = e () => (float b) { b = Identity(x) }
        >""",
        lambda x: x[:, 0] if x.shape[1] == 1 else x,
    ),
    "computed": (
        "rest = Slice(x, one, end, one)\ns = Squeeze(rest)",
        lambda x: np.squeeze(x[:, 1:]),
    ),
}


@pytest.mark.parametrize(("text", "squeeze"), SQUEEZES.values(), ids=SQUEEZES)
def test_what_follows_a_squeeze_of_dynamic_sizes_is_compiled(text, squeeze):
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[n,c,4] x, float[4,4] w) => (float y)
        <int64[1] one = {{1}}, int64[1] end = {{9}}> {{
            {text}
            product = MatMul(s, w)
            y = Tanh(product)
        }}"""
    )
    for branch in (a.g for node in model.graph.node for a in node.attribute if a.g.node):
        branch.output[0].type.tensor_type.ClearField("shape")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    graph, rng = samediff.load(model), np.random.default_rng(0)
    for n, c in [(3, 4), (3, 1), (5, 1), (1, 1), (2, 2), (0, 3), (5, 3)]:
        feeds = {"x": rng.standard_normal((n, c, 4), "f4"), "w": rng.standard_normal((4, 4), "f4")}
        expected = np.tanh(squeeze(feeds["x"]) @ feeds["w"])
        np.testing.assert_allclose(graph.output_single(feeds), expected, atol=1e-5, strict=True)
    for shape in (3, 1, 4), (3, 4, 4):
        assert not graph.explain(feeds | {"x": np.ones(shape, "f4")}).host_steps


def test_a_computed_size_of_one_may_be_what_the_graph_needs_squeezed(graph):
    x = graph.placeholder("x", ("n", 4))
    y = x[2:].squeeze() * 2
    y = graph.concat([y, graph.constant("seven", np.float32([7]))], 0)
    found = y.eval({x: np.ones((3, 4), "f4")})
    assert found.tolist() == [2, 2, 2, 2, 7]
