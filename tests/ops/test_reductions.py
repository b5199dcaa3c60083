"""Reductions, running totals, statistics and distances."""

import functools

import numpy as np
import pytest
from ops.harness import booleans, case, checks, integers, normal, positive
from scipy import special, stats
from scipy.spatial import distance

import samediff

norm = np.linalg.vector_norm


def by_rows(function):
    return lambda x, y: np.array([function(*rows) for rows in zip(*np.broadcast_arrays(x, y))])


def entropy(x, **keywords):
    return special.entr(x).sum(**keywords)


def positive_at(end):
    return lambda x, f: np.array(
        [[*np.flatnonzero(f(row))][end] if f(row).any() else -1 for row in x]
    )


def running_products(x):
    return np.array([[row[i + 1 :].prod() for i in range(len(row))] for row in x])


REDUCTIONS = {
    "sum": np.sum,
    "prod": np.prod,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "variance": np.var,
    "standard_deviation": np.std,
    "norm1": functools.partial(norm, ord=1),
    "norm2": norm,
    "normmax": functools.partial(norm, ord=np.inf),
    "squared_norm": lambda x, **k: np.sum(x**2, **k),
    "math.amax": lambda x, **k: abs(x).max(**k),
    "math.amin": lambda x, **k: abs(x).min(**k),
    "math.amean": lambda x, **k: abs(x).mean(**k),
    "math.asum": lambda x, **k: abs(x).sum(**k),
    "math.log_sum_exp": special.logsumexp,
    "math.moments": lambda x, **k: (x.mean(**k), x.var(**k)),
}
OF_CHANCES = {
    "math.entropy": entropy,
    "math.shannon_entropy": lambda x, **k: entropy(x, **k) / np.log(2),
    "math.log_entropy": lambda x, **k: np.log(entropy(x, **k)),
}
COUNTS = {
    "all": np.all,
    "any": np.any,
    "math.count_non_zero": np.count_nonzero,
    "math.count_zero": lambda x, **k: np.sum(x == 0, **k),
}
INDICES = {
    "argmax": np.argmax,
    "argmin": np.argmin,
    "math.iamax": lambda x, **k: abs(x).argmax(**k),
    "math.iamin": lambda x, **k: abs(x).argmin(**k),
}
DISTANCES = {
    "dot": np.dot,
    "math.cosine_distance": distance.cosine,
    "math.cosine_similarity": lambda x, y: 1 - distance.cosine(x, y),
    "math.euclidean_distance": distance.euclidean,
    "math.manhattan_distance": distance.cityblock,
}


def reducing(table, make_input, **keywords):
    return [
        case(name, [make_input()], functools.partial(oracle, **keywords), **keywords)
        for name, oracle in table.items()
    ]


WITH_ZEROS = np.array([[2.0, 0, 3, 1.5], [0, 0.5, 4, 0], [1, 2, -3, 0.5]])
SIGNS = np.array([[-1.0, 2, 3, -4], [-1, -2, -3, -4], [1, -2, -3, 4]])

CASES = [
    *reducing(REDUCTIONS, lambda: normal(3, 4, 5), axis=(0, -1)),
    *reducing(OF_CHANCES, lambda: positive(3, 5) / 3, axis=1, keepdims=True),
    *reducing(COUNTS, lambda: integers(0, 2, 9, 2), axis=1),
    *reducing(INDICES, lambda: integers(-3, 4, 3, 9, 2), axis=1, keepdims=True),
    *(case(name, [normal(3, 7), normal(7)], by_rows(f), axis=-1) for name, f in DISTANCES.items()),
    case("sum", [normal(3, 5)], np.sum, id="sum-all"),
    case("sum", [normal(3, 0)], lambda x: x.sum(1), axis=1, id="sum-empty"),
    case(
        "max",
        [normal(3, 5)],
        lambda x: x.max(1, keepdims=True),
        axis=1,
        keepdims=True,
        id="max-keepdims",
    ),
    case("prod", [WITH_ZEROS], lambda x: x.prod(1), axis=1, id="prod-zeros"),
    case("mean", [np.array([-7, 2], np.int8)], lambda x: np.int8(-2), id="mean-truncates"),
    case("argmax", [normal(3, 5)], np.argmax, id="argmax-flat"),
    case("variance", [normal(3, 5)], lambda x: x.var(ddof=1), ddof=1, id="variance-ddof"),
    case(
        "math.log_sum_exp",
        [np.array([[1000, 1001], [-np.inf, -np.inf], [np.inf, 0]])],
        lambda x: special.logsumexp(x, 1),
        axis=1,
        derivatives=0,
        id="log_sum_exp-extremes",
    ),
    case("math.entropy", [np.array([0, 0.25, 0.75])], entropy, derivatives=0, id="entropy-zero"),
    case("cumsum", [normal(3, 5)], np.cumsum),
    case(
        "cumsum",
        [normal(3, 5), 1, True, True],
        lambda x, *_: x.sum(1, keepdims=True) - x.cumsum(1),
        id="cumsum-exclusive-reverse",
    ),
    case("cumprod", [normal(5, 3), 0], np.cumprod),
    case("cumprod", [WITH_ZEROS[::2], 1], np.cumprod, id="cumprod-zero"),
    case(
        "cumprod",
        [WITH_ZEROS, 1, True, True],
        lambda x, *_: running_products(x),
        derivatives=1,
        id="cumprod-zeros-exclusive-reverse",
    ),
    case("match_condition_count", [SIGNS, lambda x: x > 0], lambda x, f: f(x).sum(1), axis=1),
    case("math.first_index", [SIGNS, lambda x: x > 0], positive_at(0), axis=1),
    case("math.last_index", [SIGNS, lambda x: x > 0], positive_at(-1), axis=1),
    case("math.zero_fraction", [WITH_ZEROS], lambda x: 0.25, derivatives=0),
    case("math.is_max", [normal(3, 5)], lambda x: x == x.max(0), axis=0),
    case("math.is_non_decreasing", [np.array([[1, 2], [2, 3]])], lambda x: True),
    case("math.is_non_decreasing", [np.array([[1, 3], [2, 4]])], lambda x: False),
    case("math.is_strictly_increasing", [np.array([[1, 2], [2, 3]])], lambda x: False),
    case("math.is_strictly_increasing", [np.array([[1, 2], [3, 4]])], lambda x: True),
    case("math.standardize", [normal(3, 5)], lambda x: stats.zscore(x, 1), axis=1),
    case(
        "math.standardize", [np.full(7, 0.1)], np.zeros_like, derivatives=0, id="standardize-flat"
    ),
    case(
        "math.normalize_moments",
        [np.array(3.0), np.array([(1 + 2 + 6) - 3.0]), np.array([0 + 1 + 25.0])],
        lambda *_: (np.mean([[1], [2], [6]], 0), np.var([[1], [2], [6]], 0)),
        shift=1,
    ),
    case(
        "math.clip_by_norm",
        [np.array([[3.0, 4], [0.3, 0.4], [0, 0]]), 2],
        lambda *_: np.array([[1.2, 1.6], [0.3, 0.4], [0, 0]]),
        axis=1,
    ),
    case("math.clip_by_avg_norm", [np.array([3.0, 4]), 2], lambda *_: np.array([2.4, 3.2])),
    case(
        "math.hamming_distance",
        [booleans(3, 8), booleans(3, 8)],
        by_rows(lambda x, y: int(8 * distance.hamming(x, y))),
        axis=1,
    ),
    case(
        "math.jaccard_distance",
        [np.array([1, 0.5, 0, 2]), np.array([0.5, 1, 3, 1.5])],
        lambda *_: 1 - 2.5 / 7,
    ),
    case(
        "math.manhattan_distance",
        [np.uint8([1, 9]), np.uint8([4, 2])],
        lambda *_: np.uint8(10),
        id="manhattan-unsigned",
    ),
    case(
        "argmax",
        [normal(3, 4, 5)],
        lambda x: np.array([x[:, j].argmax() for j in range(4)]),
        axis=(-1, 0),
        id="argmax-two-axes",
    ),
    case(
        lambda g, x: x.argmin([1, 2], keepdims=True),
        [normal(3, 4, 5)],
        lambda x: x.reshape(3, 20).argmin(1).reshape(3, 1, 1),
        id="argmin-two-axes-kept",
    ),
    case(
        "math.last_index",
        [SIGNS.reshape(3, 2, 2), lambda x: x > 0],
        lambda *_: np.array([2, -1, 3]),
        axis=(1, 2),
        id="last_index-two-axes",
    ),
]
TestCases = checks(CASES)


SCALED = {  # each with the power of a factor on its input that the result grows by
    "norm2": (lambda g, x: g.norm2(x, 1), 1),
    "standard_deviation": (lambda g, x: g.standard_deviation(x, 1), 1),
    "euclidean_distance": (lambda g, x: g.math.euclidean_distance(x, x[:, ::-1], 1), 1),
    "standardize": (lambda g, x: g.math.standardize(x, 1), 0),
    "cosine_similarity": (lambda g, x: g.math.cosine_similarity(x, x[:, ::-1], 1), 0),
}


@pytest.mark.parametrize(("dtype", "extreme"), [("float32", 1e30), ("float64", 1e300)])
@pytest.mark.parametrize("name", SCALED)
def test_squares_neither_overflow_nor_vanish(name, dtype, extreme, backend):
    (function, power), graph = SCALED[name], samediff.SameDiff(backend=backend)
    factors = np.array([[1], [extreme], [1 / extreme]])
    x = graph.placeholder("x", (3, 4), dtype)
    y = function(graph, x).reshape(3, -1)
    outputs = [y, *graph.grad(y[:, 0], [x])]

    values, gradients = graph.output({x: factors * [1, -2, 7, 5]}, outputs).values()

    for rows in (values / factors**power, gradients / factors ** (power - 1)):
        np.testing.assert_allclose(rows, rows[[0, 0, 0]], rtol=1e-5, equal_nan=False)
