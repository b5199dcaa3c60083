"""Random ops: their distributions, their independence, and what a seed promises."""

import numpy as np
import pytest
from ops.harness import check_round_trip
from scipy import stats

import samediff
from samediff.ops.math.randomness import RandomCategorical

COUNT = 20_000
# Seeds are fixed, so this is how unlikely a draw must be to count as wrong, and never flaky.
IMPLAUSIBLE = 1e-3

CONTINUOUS = [
    ("uniform", (-2, 5), stats.uniform(-2, 7)),
    ("normal", (1, 3), stats.norm(1, 3)),
    ("normal_truncated", (1, 3), stats.truncnorm(-2, 2, 1, 3)),
    ("log_normal", (0.5, 0.25), stats.lognorm(0.25, scale=np.exp(0.5))),
    ("exponential", (4,), stats.expon(scale=0.25)),
]
DISCRETE = [
    ("uniform", (-3, 4), stats.randint(-3, 4)),
    ("bernoulli", (0.2,), stats.bernoulli(0.2)),
    ("binomial", (6, 0.4), stats.binom(6, 0.4)),
]
LOGITS = np.array([[0, 1, -np.inf, 2], [900, 900, 900, 901]], np.float32)


def draws(backend, function, *arguments, dtype="float32", seed=1):
    graph = samediff.SameDiff(backend=backend)
    shape = [graph.placeholder("rows", (), "int64"), 4]
    y = getattr(graph.random, function)(*arguments, shape, dtype, seed=seed)
    check_round_trip(y.producer.op)
    return lambda: y.eval({"rows": COUNT // 4}).ravel()


def ops_checked():
    """For test_coverage.py: the graph that holds every op that this file checks."""
    graph = samediff.SameDiff()
    for function, arguments, _ in CONTINUOUS + DISCRETE:
        getattr(graph.random, function)(*arguments, (3,))
    RandomCategorical()(graph.literal(LOGITS), 2)
    return graph


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("function", "arguments", "distribution"), CONTINUOUS)
def test_continuous_distributions(function, arguments, distribution, dtype, backend):
    values = draws(backend, function, *arguments, dtype=dtype)()

    assert values.dtype == dtype
    assert stats.kstest(values, distribution.cdf).pvalue > IMPLAUSIBLE
    eager = getattr(samediff.random, function)(*arguments, COUNT, dtype, seed=1)
    np.testing.assert_allclose(values, eager, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("function", "arguments", "distribution"), DISCRETE)
def test_discrete_distributions(function, arguments, distribution, backend):
    drawn = draws(backend, function, *arguments, dtype="int16")()
    values, counts = np.unique(drawn, return_counts=True)

    assert (values[0], values[-1]) == distribution.support()
    assert stats.chisquare(counts, COUNT * distribution.pmf(values)).pvalue > IMPLAUSIBLE


def test_categorical_distribution(backend):
    graph = samediff.SameDiff(backend=backend)
    y = RandomCategorical(seed=1)(graph.placeholder("logits", (None, 4)), COUNT)

    for logits, classes in zip(LOGITS.astype(float), y.eval({"logits": LOGITS})):
        weights = np.exp(logits - logits.max())
        counts, possible = np.bincount(classes), weights > 0
        expected = COUNT * weights[possible] / weights.sum()
        assert stats.chisquare(counts[possible], expected).pvalue > IMPLAUSIBLE


def test_truncated_normal_is_the_exact_quantile_of_the_uniform_draw():
    fractions = samediff.random.uniform(0, 1, COUNT, "float64", seed=3)
    values = samediff.random.normal_truncated(0, 1, COUNT, "float64", seed=3)

    np.testing.assert_allclose(values, stats.truncnorm(-2, 2).ppf(fractions), atol=1e-12)


def test_runs_seeds_and_neighbours_are_uncorrelated(backend):
    first, second = (draws(backend, "uniform", 0, 1, seed=seed) for seed in (0, 1))
    series = [first(), first(), second(), second()]
    series.append(np.roll(series[0], 1))

    assert abs(np.corrcoef(series) - np.eye(5)).max() < 4 / np.sqrt(COUNT)


def test_a_seed_repeats_the_whole_series_on_any_back_end(backend):
    one, other = draws(backend, "uniform", 0, 1), draws("reference", "uniform", 0, 1)

    for _ in range(3):
        np.testing.assert_array_equal(one(), other())


def test_ops_without_a_seed_differ():
    assert (samediff.random.uniform(shape=9) != samediff.random.uniform(shape=9)).any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (3, 4)])
def test_rounding_never_reaches_the_upper_bound(low, high, dtype):
    values = samediff.random.uniform(low, high, COUNT, dtype, seed=0).astype(float)

    assert low == values.min() < high - 0.02 < values.max() < high


def test_the_gradient_sees_the_values_of_its_forward_pass(backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.var("x", np.ones(9, np.float32))
    y = x * graph.random.normal(shape=graph.shape(x))

    noise, gradient = graph.output({}, [y, *graph.grad(y, [x])]).values()

    np.testing.assert_array_equal(gradient, noise)


@pytest.mark.parametrize(("function", "arguments", "distribution"), CONTINUOUS + DISCRETE[1:])
def test_tensors_as_parameters_draw_what_numbers_do(function, arguments, distribution, backend):
    expected = draws("reference", function, *arguments, dtype="float64")().reshape(-1, 4)[:50]
    for position, number in enumerate(arguments):
        graph, mixed = samediff.SameDiff(backend=backend), list(arguments)
        mixed[position] = graph.placeholder("p", ("n", 1), "float64")
        y = getattr(graph.random, function)(*mixed, [4], seed=1)
        found = y.eval({"p": np.full((50, 1), number, float)})
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-12, strict=True)


def test_each_element_has_its_own_parameters_and_gives_them_gradients(backend):
    graph = samediff.SameDiff(backend=backend)
    mean, stddev = graph.var("mean", [[-50.0], [50.0]]), graph.var("stddev", [1.0, 2.0, 3.0])
    y = graph.random.normal(mean, stddev, name="y")
    gradients, outputs = graph.calculate_gradients_and_outputs({}, [mean, stddev], [y], y)
    noise = (outputs["y"] - mean.value) / stddev.value
    assert abs(noise).max() < 6 and len(np.unique(noise)) == 6
    np.testing.assert_allclose(gradients["mean"], 3)
    np.testing.assert_allclose(gradients["stddev"], noise.sum(0), atol=1e-4)

    assert samediff.random.bernoulli([0.0, 1.0]).tolist() == [0, 1]
    assert samediff.random.uniform([3, 7], [4, 8], dtype="int32").tolist() == [3, 7]


def test_categorical_draws_one_class_or_several():
    logits = np.where(np.eye(3), 0, -np.inf)
    assert samediff.random.categorical(logits).tolist() == [0, 1, 2]
    assert samediff.random.categorical(logits, 2).tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("draw", "good", "bad", "rule"),
    [
        (lambda g, x: g.random.exponential(x), 1, -1, "rate must be above 0"),
        (lambda g, x: g.random.bernoulli(x), 1, 1.5, "p must be from 0 to 1"),
        (lambda g, x: g.random.bernoulli(x), 0, np.nan, "p must be from 0 to 1"),
        (lambda g, x: g.random.binomial(3, x), 1, -0.5, "p must be from 0 to 1"),
        (lambda g, x: g.random.binomial(x, 0.5), 0, 2.5, "n must be a whole number"),
        (lambda g, x: g.random.binomial(x, 0.5, dtype="int8"), 127, 128, "from 0 to 127"),
        (lambda g, x: g.random.log_normal(0.0, x), 0, -1, "stddev must be at least 0"),
        (lambda g, x: g.random.uniform(2.0, x), 2, 1, "high must be at least low"),
        (lambda g, x: g.random.uniform(x, 2.0), 0, -np.inf, "must be finite"),
        (lambda g, x: g.random.uniform(2, x, dtype="int32"), 3, 2, "room for an integer"),
        (lambda g, x: g.random.uniform(0, x, dtype="uint8"), 256, 257, "must fit uint8"),
        (lambda g, x: g.random.categorical(x[:, None]), 0, -np.inf, "logit of a row"),
        (lambda g, x: g.nn.dropout(x, x[-1]), 0, 1, "at least 0 and below 1"),
    ],
)
def test_tensors_as_parameters_are_checked(draw, good, bad, rule, backend):
    graph = samediff.SameDiff(backend=backend)
    y = draw(graph, graph.placeholder("x", ("n",)))

    assert np.isfinite(graph.output({"x": [good, good]}, [y], training=True)[y.name]).all()
    with pytest.raises(samediff.SameDiffError, match=f"{rule}.*, not {bad:g}"):
        graph.output({"x": [good, bad]}, [y], training=True)
