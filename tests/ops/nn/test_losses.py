"""Loss functions, their weights and their reductions."""

import itertools

import numpy as np
import pytest
import scipy.special
from ops.harness import case, checks, integers, normal, positive, refusal, refusals, uniform
from scipy import special, stats

from samediff import SameDiff, SameDiffError


def pairwise(labels, predictions):
    errors = (predictions - labels).reshape(len(labels), -1)
    pairs = [[(a - b) ** 2 for a, b in itertools.combinations(row, 2)] for row in errors]
    return np.mean(pairs, 1).reshape(-1, 1, 1)


def binary_entropy(labels, p, epsilon=0.0):
    return -special.xlogy(labels, p + epsilon) - special.xlogy(1 - labels, 1 - p + epsilon)


def stirling(k):
    return np.where(k > 1, np.log(np.sqrt(2 * np.pi * k) * (k / np.e) ** k), 0)


def unreduced(name, labels, predictions, oracle, **keywords):
    return case(f"loss.{name}", [labels, predictions], oracle, reduction="none", **keywords)


def reduced(reduction, weights, oracle):
    inputs = [normal(4, 3), normal(4, 3), weights]
    return case(
        "loss.mean_squared_error",
        inputs,
        lambda y, p, w: oracle((y - p) ** 2, w),
        reduction=reduction,
        id=f"{reduction}-{np.shape(weights)}",
    )


def weighted_by_example(graph, labels, logits):
    weights = graph.constant("weights", np.array([2, 0, 1, 3], logits.dtype))
    return graph.loss.softmax_cross_entropy(labels, logits, weights)


CASES = [
    *(
        case(
            "loss.sparse_softmax_cross_entropy",
            [normal(4, 3), np.array([2, ignored, 1, ignored])],
            lambda x, _, reduce=reduce: reduce(
                -scipy.special.log_softmax(x, 1)[range(4), [2, 0, 1, 0]] * [1, 0, 1, 0]
            ),
            ignore_index=ignored,
            reduction=reduction,
            id=f"ignore_index-{reduction}",
        )
        for ignored, reduction, reduce in [
            (-100, "none", np.asarray),
            (0, "mean", lambda x: x.sum() / 2),
            (255, "sum", np.sum),
        ]
    ),
    unreduced("absolute_difference", normal(4, 3), normal(4, 3), lambda y, p: abs(y - p)),
    unreduced("mean_pairwise_squared_error", normal(4, 2, 3), normal(4, 2, 3), pairwise),
    unreduced(
        "huber_loss", normal(4, 5), normal(4, 5), lambda y, p: special.huber(0.8, y - p), delta=0.8
    ),
    unreduced(
        "hinge_loss",
        integers(0, 2, 4, 5),
        2 * normal(4, 5),
        lambda y, p: np.where(y, 1 - p, 1 + p).clip(0),
    ),
    unreduced(
        "cosine_distance",
        normal(4, 3),
        normal(4, 3),
        lambda y, p: 1 - np.vecdot(y, p, axis=0)[None],
        axis=0,
    ),
    unreduced(
        "log_loss",
        uniform(0, 1, 4, 3),
        uniform(0.1, 0.9, 4, 3),
        lambda y, p: binary_entropy(y, p, 0.01),
        epsilon=0.01,
    ),
    unreduced(
        "log_poisson",
        integers(0, 6, 4, 3),
        normal(4, 3),
        lambda k, p: -stats.poisson.logpmf(k, np.exp(p)) - special.gammaln(k + 1) + stirling(k),
        full=True,
    ),
    unreduced(
        "sigmoid_cross_entropy",
        uniform(0, 1, 4, 3),
        3 * normal(4, 3),
        lambda y, z: binary_entropy(0.8 * y + 0.1, special.expit(z)),
        label_smoothing=0.2,
    ),
    unreduced(
        "softmax_cross_entropy",
        uniform(0, 1, 2, 4, 5),
        3 * normal(2, 4, 5),
        lambda y, z: -np.vecdot(0.8 * y + 0.04, special.log_softmax(z, -1)),
        label_smoothing=0.2,
    ),
    case(
        weighted_by_example,
        [np.eye(5)[[1, 0, 4, 2]], normal(4, 5)],
        lambda y, z: -np.vecdot(y, special.log_softmax(z, -1)) @ [2, 0, 1, 3] / 3,
        id="zero-weights-do-not-count",
    ),
    case(
        "loss.sparse_softmax_cross_entropy",
        [3 * normal(2, 4, 5), integers(0, 5, 2, 4, dtype="uint8")],
        lambda z, k: -np.vecdot(np.eye(5)[k], special.log_softmax(z, -1)),
    ),
    case(
        "loss.weighted_cross_entropy_with_logits",
        [uniform(0, 1, 4, 3), 3 * normal(4, 3), positive(3)],
        lambda y, z, w: -w * y * special.log_expit(z) - (1 - y) * special.log_expit(-z),
    ),
    case("loss.l2_loss", [normal(4, 3)], lambda x: np.linalg.norm(x) ** 2 / 2),
    reduced("none", positive(3), np.multiply),
    reduced("sum", positive(4, 1), lambda losses, w: (losses * w).sum()),
    reduced("mean_by_weight", positive(4, 1), lambda losses, w: (losses * w).sum() / (3 * w.sum())),
    reduced("mean_by_nonzero_weight_count", positive(), lambda losses, w: losses.mean() * w),
    reduced("mean_by_nonzero_weight_count", None, lambda losses, _: losses.mean()),
    case(
        "loss.mean_pairwise_squared_error",
        [normal(4, 3), normal(4, 3), positive(4)],
        lambda y, p, w: (pairwise(y, p).ravel() * w).mean(),
        id="pairwise-weights-by-example",
    ),
]
TestCases = checks(CASES)


@pytest.mark.parametrize("reduction", ["mean_by_weight", "mean_by_nonzero_weight_count"])
@pytest.mark.parametrize(("rows", "weights"), [(3, 0.0), (0, 1.0), (0, None)])
def test_a_mean_of_nothing_is_zero_and_so_is_its_gradient(reduction, rows, weights, backend):
    graph, x = SameDiff(backend=backend), np.ones((rows, 2), "float32")
    predictions = graph.placeholder("x", (None, 2))
    loss = graph.loss.mean_squared_error(2 * x, predictions, weights, reduction=reduction)
    assert loss.eval({"x": x}) == 0
    np.testing.assert_array_equal(graph.calculate_gradients({"x": x}, ["x"], loss)["x"], 0 * x)


def test_a_class_ruled_out_by_minus_infinity_costs_nothing(backend):
    graph, feeds = SameDiff(backend=backend), {"z": [[0, 0, -np.inf]]}
    loss = graph.loss.softmax_cross_entropy([[1, 0, 0]], graph.placeholder("z", (1, 3)))
    assert loss.eval(feeds) == pytest.approx(np.log(2))
    np.testing.assert_allclose(graph.calculate_gradients(feeds, ["z"], loss)["z"], [[-0.5, 0.5, 0]])


def test_losses_mark_themselves():
    graph = SameDiff()
    x = graph.placeholder("x", (2, 3))
    losses = [
        graph.loss.l2_loss(x),
        graph.loss.huber_loss(x, 2 * x),
        graph.loss.sparse_softmax_cross_entropy(x, [0, 2]),
        graph.loss.weighted_cross_entropy_with_logits(x, x, 2),
    ]
    assert list(graph.loss_variables) == losses


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_is_an_error(label, backend):
    graph = SameDiff(backend=backend)
    labels = graph.placeholder("labels", (2,), "int64")
    with pytest.raises(SameDiffError, match=f"label {label} is no index.*Use 0 to 2"):
        graph.loss.sparse_softmax_cross_entropy(np.ones((2, 3)), labels).eval({labels: [0, label]})


REFUSALS = [
    refusal("loss.mean_squared_error", [normal(4), normal(4, 1)], r"labels must be \[4, 1\]"),
    refusal("loss.log_loss", [normal(4, 3), normal(4, 3), normal(4)], "add axes of size 1"),
    refusal("loss.hinge_loss", [normal(4), normal(4)], "the choices are 'NONE'", reduction="max"),
    refusal(
        "loss.softmax_cross_entropy", [normal(4), normal(4)], "between 0 and", label_smoothing=2
    ),
    refusal("loss.sparse_softmax_cross_entropy", [normal(4, 3), normal(4)], "needs integers"),
    refusal("loss.sparse_softmax_cross_entropy", [normal(4, 3), [0, 1]], r"labels must be \[4\]"),
]
test_bad_input_is_refused = refusals(REFUSALS)
