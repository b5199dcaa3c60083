"""Gradients and norms where a value on the way is zero, infinite, NaN or out of range."""

import itertools

import numpy as np
import pytest
from ops.harness import case, checks, normal, positive

import samediff
from samediff.ops.nn import normalization
from samediff.ops.nn.lrn import LocalResponseNormalization
from samediff.ops.primitives.chain_rule import ChainDivide, ChainMultiply
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.spread import Spread

CASES = [
    case(ChainMultiply(), [normal(3, 4), normal(4)], np.multiply),
    case(ChainDivide(), [normal(3, 4), positive(4)], np.divide),
    case(
        lambda g, x: Spread((1,), 0.1).outputs(x)[0],
        [normal(3, 4)],
        lambda x: ((x * x).mean(1, keepdims=True) + 0.1) ** -0.5,
        id="spread",
    ),
]
TestCases = checks(CASES)


def ops_checked():
    """Cases are built in float64, where the squares of a `Spread` are not widened.

    Nor do their graphs hold the ops of a gradient.
    """
    graph = samediff.SameDiff()
    Spread((0,), 0.0).outputs(graph.placeholder("x", (2,)))
    graph.grad(graph["x"].prod(), ["x"])
    return graph


FUNCTIONS = {
    **{
        name: lambda g, x, name=name: getattr(g.math, name)(x)
        for name in [
            "sqrt",
            "rsqrt",
            "log",
            "log1p",
            "exp",
            "expm1",
            "reciprocal",
            "square",
            "asin",
            "acos",
            "acosh",
            "atanh",
            "tan",
            "sin",
            "cosh",
            "tanh",
            "erf",
            "abs",
        ]
    },
    **{
        name: lambda g, x, name=name: getattr(g.nn, name)(x)
        for name in ["softmax", "log_softmax", "sigmoid", "softplus", "gelu", "swish", "elu"]
    },
    "divide": lambda g, x: x / (x * x),
    "pow": lambda g, x: x**0.3 + x**x,
    "atan2": lambda g, x: g.math.atan2(x, x + 1),
    "prod": lambda g, x: x.prod(1, keepdims=True),
    "cumprod": lambda g, x: g.cumprod(x, axis=1),
    "log_sum_exp": lambda g, x: g.math.log_sum_exp(x, 1).expand_dims(1),
    "layer_norm": lambda g, x: normalization.LayerNorm()(x),
    "rms_norm": lambda g, x: normalization.RmsNorm()(x),
    "group_norm": lambda g, x: normalization.GroupNorm(groups=1)(x.expand_dims(2)).squeeze(2),
}
AWKWARD = np.float32([[0, -1, 1], [np.inf, 1e30, -2], [-np.inf] * 3, [np.nan, 0, 2]])


def discarding_graph(backend):
    graph = samediff.SameDiff(backend=backend)
    x, kept = graph.placeholder("x", AWKWARD.shape), graph.placeholder("kept", (4, 1), "bool")
    losses = [graph.where(kept, function(graph, x), 0).sum() for function in FUNCTIONS.values()]
    gradients = [graph.grad(loss, [x])[0] for loss in losses]
    return graph, {"x": AWKWARD, "kept": np.zeros((4, 1), bool)}, gradients


def test_what_is_discarded_gives_no_gradient(backend):
    graph, feeds, gradients = discarding_graph(backend)

    found = graph.output(feeds, gradients)

    assert [name for name, y in zip(FUNCTIONS, gradients) if found[y.name].any()] == []


def test_what_is_discarded_gives_no_second_derivative():
    graph, feeds, gradients = discarding_graph("reference")
    seconds = [graph.grad((first * first + first).sum(), ["x"])[0] for first in gradients]

    found = graph.output(feeds, seconds)

    assert [name for name, y in zip(FUNCTIONS, seconds) if found[y.name].any()] == []


def test_what_is_discarded_gives_no_gradient_in_an_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    graph, feeds, gradients = discarding_graph("reference")
    gradients = dict(zip(FUNCTIONS, gradients))
    del gradients["cumprod"]  # which ONNX has only lately
    graph.outputs = list(gradients.values())
    graph.save(tmp_path / "gradients.onnx")

    found = onnxruntime.InferenceSession(tmp_path / "gradients.onnx").run(None, feeds)

    assert [name for name, y in zip(gradients, found) if y.any()] == []


def test_second_derivative_where_the_cotangent_passes_zero(backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", ())
    inner = [graph.math.log(x), graph.math.sqrt(x) - 1, graph.math.exp(x - 1) - 1, 1 / x - 1]
    seconds = [graph.grad(graph.grad(y * y, [x])[0], [x])[0] for y in inner]

    found = graph.output({x: 1}, seconds)

    np.testing.assert_allclose(list(found.values()), [2, 0.5, 2, 2], rtol=1e-6)


def test_a_derivative_that_is_infinite_stays_so(backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", (2,))

    found = graph.calculate_gradients({x: [0, -1]}, [x], graph.math.sqrt(x))["x"]

    np.testing.assert_array_equal(found, [np.inf, np.nan])


PRODUCTS = {
    "prod": lambda g, x: x.prod(),
    "cumprod": lambda g, x: g.cumprod(x, axis=0)[3],
    "reversed": lambda g, x: g.cumprod(x, axis=0, reverse=True)[0],
    "scatter": lambda g, x: Scatter(mode="multiply")(x[:1], np.zeros(3, np.int64), x[1:]).sum(),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_second_derivatives_of_a_product_at_zeros(product, backend):
    graph = samediff.SameDiff(backend=backend)
    x, direction = graph.placeholder("x", (4,)), graph.placeholder("direction", (4,))
    (row,) = graph.grad((graph.grad(product(graph, x), [x])[0] * direction).sum(), [x])

    for zeros, i in itertools.product(itertools.product([0, 1], repeat=4), range(4)):
        point = np.float32([2, 3, 5, 7]) * zeros
        expected = [np.delete(point, [i, j]).prod() * (i != j) for j in range(4)]
        found = row.eval({x: point, direction: np.eye(4)[i]})
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_higher_derivatives_of_a_product_at_zeros(product, backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", (4,))
    derivative = product(graph, x)
    for i in (3, 1):
        derivative = graph.grad(derivative, [x])[0][i]
    (third,) = graph.grad(derivative, [x])

    for zeros in itertools.product([0, 1], repeat=4):
        point = np.float32([2, 3, 5, 7]) * zeros
        np.testing.assert_allclose(third.eval({x: point}), [point[2], 0, point[0], 0], atol=1e-5)


def test_the_last_derivative_of_a_product_of_zeros_is_one():
    graph = samediff.SameDiff(backend="reference")
    x = graph.placeholder("x", (4,))
    derivative = x.prod()
    for i in (2, 0, 3, 1):
        derivative = graph.grad(derivative, [x])[0][i]

    assert derivative.eval({x: np.zeros(4)}) == 1


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


def batch_norm(x, epsilon):
    start = np.ones(4, x.dtype)
    op = normalization.TrackingBatchNorm(epsilon=epsilon)
    return op.outputs(x, start, start, start, 0 * start, x.graph.literal(True))[0]


NORMS = {
    "layer": (lambda x, e: normalization.LayerNorm(e)(x), lambda x: standardized(x, -1)),
    "rms": (
        lambda x, e: normalization.RmsNorm(e)(x),
        lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True)),
    ),
    "instance": (
        lambda x, e: normalization.InstanceNorm(e, channels_last=True)(x),
        lambda x: standardized(x, 1),
    ),
    "group": (
        lambda x, e: normalization.GroupNorm(e, groups=2)(x),
        lambda x: standardized(x.reshape(2, 2, -1), -1).reshape(x.shape),
    ),
    "batch": (batch_norm, lambda x: standardized(x, (0, 2))),
}
SCALES = {"float32": [1e20, 1e35, 1e-30], "float64": [1e200, 1e-200]}


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize(("norm", "oracle"), NORMS.values(), ids=NORMS)
def test_a_norm_ignores_the_scale_of_its_input(norm, oracle, dtype, backend):
    point, worth, direction = np.random.default_rng(0).standard_normal((3, 2, 4, 19))
    ends = [(oracle(point + step * direction) * worth).sum() for step in (1e-6, -1e-6)]
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", point.shape, dtype)
    y = norm(x, 0.0)
    (gradient,) = graph.grad((y * worth.astype(dtype)).sum(), [x])

    for scale in SCALES[dtype]:
        found = graph.output({x: (point * scale).astype(dtype)}, [y, gradient])
        np.testing.assert_allclose(found[y.name], oracle(point), atol=1e-5)
        derivative = (found[gradient.name] * direction).sum() * scale
        assert derivative == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-4)


def test_an_exported_norm_keeps_its_range_without_float64(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    point = np.float32([[[1, -1], [-1, 1]]])
    graph = samediff.SameDiff()
    graph.outputs = [normalization.GroupNorm(groups=1)(graph.placeholder("x", point.shape))]
    graph.save(tmp_path / "norm.onnx")

    (found,) = onnxruntime.InferenceSession(tmp_path / "norm.onnx").run(None, {"x": point * 1e30})

    np.testing.assert_allclose(found, point, rtol=1e-6)
    assert {x.dtype.name for x in samediff.load(tmp_path / "norm.onnx").variables} <= {
        "float32",
        "int64",
        "bool",
    }


@pytest.mark.parametrize(
    ("dtype", "size", "limit"),
    [("float32", 1e20, 1), ("float32", 3e38, 1e-6), ("float64", 1e200, 1)],
)
def test_a_huge_gradient_is_clipped_to_the_limit(dtype, size, limit, backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", (2,), dtype)
    a, b = (graph.var(name, np.zeros(2, dtype)) for name in "ab")
    loss = (a * x).sum() - (b * x).sum()
    graph.training_config = samediff.TrainingConfig(loss, samediff.Sgd(1.0), clip_norm=limit)

    graph.fit_batch({"x": np.full(2, size, dtype)})

    np.testing.assert_allclose([a.value, -b.value], np.full((2, 2), -limit / 2), rtol=1e-6)


def test_clip_by_norm_where_the_norm_is_out_of_range():
    x = np.float32([[3e38] * 4, [1e-30] * 4, [0] * 4])

    found = samediff.math.clip_by_norm(x, 1e-6, axis=1)

    np.testing.assert_allclose(found, [[5e-7] * 4, x[1], x[2]], 1e-6)


@pytest.mark.parametrize("beta", [0.5, 0.75])
def test_local_response_normalization_takes_huge_inputs(beta, backend):
    point = np.random.default_rng(0).uniform(1, 2, 7) * np.logspace(0, 38, 39)[:, None]
    energy = np.array([np.convolve(row**2, np.ones(5), "same") for row in point])
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", point.shape)
    y = LocalResponseNormalization(depth=2, alpha=0.1, beta=beta)(x)
    np.testing.assert_allclose(y.eval({x: point}), point / (1 + 0.1 * energy) ** beta, rtol=1e-5)
