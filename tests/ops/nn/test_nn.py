"""Activations, dense layers, normalisation, padding, attention and dropout."""

import numpy as np
import pytest
from ops.harness import (
    booleans,
    case,
    checks,
    integers,
    normal,
    positive,
    refusal,
    refusals,
    uniform,
)
from scipy import special

import samediff
from samediff import SameDiff
from samediff.ops.nn import activations, normalization
from samediff.ops.nn.dropout import Dropout
from samediff.ops.tensors.pad_modes import Pad


def wide():
    """Values on both sides of every activation's corners."""
    return uniform(-8, 8, 3, 11)


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def standardized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def softmax_jacobian_product(x, grad):
    rows = special.softmax(x.T, -1)
    return np.array([(np.diag(y) - np.outer(y, y)) @ g for y, g in zip(rows, grad.T)]).T


def tracking(x, mean, variance, gain, bias, training):
    centre, spread = (x.mean((0, 2)), x.var((0, 2))) if training else (mean, variance)
    y = (x - centre[:, None]) / np.sqrt(spread[:, None] + 1e-5) * gain[:, None] + bias[:, None]
    if not training:
        return y, mean, variance
    return y, 0.8 * mean + 0.2 * centre, 0.8 * variance + 0.2 * x.var((0, 2), ddof=1)


def attention(q, k, v, mask=0.0, scale=None):
    mask = np.where(mask, 0, -np.inf) if np.asarray(mask).dtype == bool else mask
    scores = np.einsum("...qf,...kf->...qk", q, k) * (scale or q.shape[-1] ** -0.5)
    return np.nan_to_num(special.softmax(scores + mask, -1)) @ v


def nd4j_attention(q, k, v, mask=None, scale=None):
    mask = True if mask is None else mask.reshape(len(q), *[1] * (q.ndim - 2), -1) != 0
    return attention(q.mT, k.mT, v.mT, mask, scale).mT


def multi_head(q, k, v, wq, wk, wv, wo, mask):
    heads = [nd4j_attention(a @ q, b @ k, c @ v, mask) for a, b, c in zip(wq, wk, wv)]
    return np.einsum("npt,po->not", np.concatenate(heads, 1), wo)


def statistics(*shape):
    return [normal(*shape), positive(*shape), normal(*shape), normal(*shape)]


def padding_case(mode, amounts):
    inputs = [normal(3, 1, 4), amounts]
    return case("nn.pad", inputs, lambda x, a: np.pad(x, a, mode), mode=mode, id=f"pad-{mode}")


TRACKING = normalization.TrackingBatchNorm(momentum=0.8)
KEY_MASK = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]])
BLIND_FIRST_QUERY = booleans(4, 5) & (np.arange(4) > 0)[:, None]
CASES = [
    case(
        "nn.rms_norm",
        [normal(3, 5), normal(5)],
        lambda x, g: g * x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5),
        epsilon=0.5,
    ),
    case("nn.relu", [wide()], lambda x: np.maximum(x, 0)),
    case("nn.relu", [wide(), 1.5], lambda x, cutoff: x * (x > cutoff), id="relu-cutoff"),
    case("nn.relu6", [wide()], lambda x: np.clip(x, 0, 6)),
    case("nn.crelu", [wide()], lambda x: np.hstack([x, -x]).clip(0)),
    case("nn.leaky_relu", [wide(), 0.3], lambda x, alpha: np.maximum(x, alpha * x)),
    case("nn.prelu", [wide(), normal(11)], lambda x, a: np.where(x > 0, x, a * x)),
    case(
        "nn.prelu",
        [normal(2, 3, 4, 5), normal(3), (2, 3)],
        lambda x, a, _: np.where(x > 0, x, a[:, None, None] * x),
        id="prelu-shared",
    ),
    case("nn.elu", [wide(), 0.7], elu),
    case("nn.selu", [wide()], lambda x: 1.05070098735548 * elu(x, 1.67326324235438)),
    case(activations.Celu(0.7), [wide()], lambda x: 0.7 * elu(x / 0.7)),
    case("nn.gelu", [wide()], lambda x: x * special.ndtr(x)),
    case(
        "nn.precise_gelu",
        [wide()],
        lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    ),
    case("nn.sigmoid", [wide()], special.expit),
    case("nn.log_sigmoid", [30 * wide()], special.log_expit),
    case("nn.hard_sigmoid", [wide()], lambda x: np.interp(x, [-2.5, 2.5], [0, 1])),
    case("nn.tanh", [wide()], np.tanh),
    case("nn.hard_tanh", [normal(3, 11)], lambda x: np.clip(x, -1, 1)),
    case("nn.softplus", [30 * wide()], lambda x: np.logaddexp(0, x)),
    case("nn.softsign", [wide()], lambda x: x / (1 + abs(x))),
    case("nn.swish", [wide()], lambda x: x * special.expit(x)),
    case(activations.HardSwish(), [wide()], lambda x: x * np.clip(x + 3, 0, 6) / 6),
    case(activations.Mish(), [wide()], lambda x: x * np.tanh(np.logaddexp(0, x))),
    case("nn.softmax", [normal(3, 17, 5) + 100, 1], special.softmax),
    case("nn.log_softmax", [20 * wide(), 0], special.log_softmax),
    case("nn.hard_tanh_derivative", [normal(3, 11)], lambda x: 1.0 * (abs(x) < 1)),
    case("nn.leaky_relu_derivative", [wide(), 0.25], lambda x, a: np.where(x > 0, 1, a)),
    case("nn.softsign_derivative", [wide()], lambda x: (1 + abs(x)) ** -2),
    case("nn.sigmoid_derivative", [wide(), wide()], lambda x, g: g / (2 + 2 * np.cosh(x))),
    case("nn.softmax_derivative", [wide(), wide()], softmax_jacobian_product, axis=0),
    case("nn.linear", [normal(2, 3, 5), normal(5, 7), normal(7)], lambda x, w, b: x @ w + b),
    case("nn.linear", [normal(3, 5), normal(5, 7)], np.matmul, id="linear-no-bias"),
    case("nn.relu_layer", [wide(), normal(11, 7), normal(7)], lambda x, w, b: (x @ w + b).clip(0)),
    case("nn.bias_add", [normal(2, 3, 3), normal(3), True], lambda x, b, _: x + b[:, None]),
    *(
        padding_case(mode, [(1, 8), (2, 0), (9, 0)])
        for mode in ("constant", "reflect", "symmetric", "edge", "wrap")
    ),
    case(
        "nn.pad",
        [normal(3, 4), np.array([[1, 0], [2, 3]]), "constant", normal()],
        lambda x, amounts, _, fill: np.pad(x, amounts, constant_values=fill),
        id="pad-fed-amounts-and-fill",
    ),
    case(
        Pad("reflect"),
        [normal(3, 5), np.array([0, -2]), np.array([-1, 3])],
        lambda x, *_: np.pad(x[:-1, 2:], [(0, 0), (0, 3)], "reflect"),
        id="pad-crops-first",
    ),
    case(
        "nn.batch_norm",
        [normal(2, 3, 5), *statistics(3), 0.1],
        lambda x, m, v, g, b, e: ((x.mT - m) / np.sqrt(v + e) * g + b).mT,
    ),
    case(
        "nn.batch_norm",
        [normal(2, 3, 5), *statistics(3, 5)[:2]],
        lambda x, m, v: (x - m) / np.sqrt(v + 1e-5),
        axis=(1, 2),
        id="batch_norm-two-axes",
    ),
    *(
        case(TRACKING, [normal(4, 3, 5), *statistics(3), np.array(mode)], tracking, derivatives=0)
        for mode in (True, False)
    ),
    case(
        lambda g, *inputs: TRACKING(*inputs)[0],
        [normal(4, 3, 5), *statistics(3), np.array(True)],
        lambda *inputs: tracking(*inputs)[0],
        id="tracking_batchnorm-gradient",
    ),
    case(
        "nn.layer_norm",
        [normal(2, 3, 19) + 5, normal(19), normal(19)],
        lambda x, g, b: standardized(x, -1) * g + b,
    ),
    case(
        "nn.layer_norm",
        [normal(2, 3, 4), normal(3), None, (1, 2)],
        lambda x, g, _, axes: standardized(x, axes) * g[:, None],
        channels_first=True,
        id="layer_norm-channels-first",
    ),
    case(
        normalization.RmsNorm(epsilon=0.1),
        [wide(), normal(11)],
        lambda x, g: g * x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1),
    ),
    case(
        "nn.group_norm",
        [normal(2, 6, 5), 2, normal(6), normal(6)],
        lambda x, _, g, b: (standardized(x.reshape(2, 2, -1), 2).reshape(x.shape).mT * g + b).mT,
    ),
    case(
        "nn.group_norm",
        [normal(2, 5, 6), 2],
        lambda x, _: np.dstack([standardized(half, (1, 2)) for half in np.dsplit(x, 2)]),
        channels_last=True,
        id="group_norm-channels-last",
    ),
    case(
        normalization.InstanceNorm(),
        [normal(2, 3, 4, 5), normal(3)],
        lambda x, g: standardized(x, (2, 3)) * g[:, None, None],
    ),
    case("nn.attention", [normal(2, 4, 3), normal(2, 5, 3), normal(5, 6), normal(4, 5)], attention),
    case(
        "nn.attention",
        [normal(2, 4, 3), normal(2, 5, 3), normal(2, 5, 6), BLIND_FIRST_QUERY],
        lambda q, k, v, mask: attention(q, k, v, mask & np.tri(4, 5, dtype=bool), 0.3),
        scale=0.3,
        causal=True,
        id="attention-causal-masked",
    ),
    case(
        "nn.dot_product_attention",
        [normal(2, 3, 4), normal(2, 3, 5), normal(2, 6, 5), KEY_MASK, False],
        lambda q, k, v, mask, _: nd4j_attention(q, k, v, mask, 1),
    ),
    case(
        "nn.multi_head_dot_product_attention",
        [
            *(normal(2, 3, 4), normal(2, 6, 5), normal(2, 7, 5)),
            *(normal(3, 2, 3), normal(3, 2, 6), normal(3, 4, 7), normal(12, 5) / 4, KEY_MASK),
        ],
        multi_head,
    ),
    case("nn.dropout", [wide(), 0.5], lambda x, _: x, id="dropout-outside-training"),
]
TestCases = checks(CASES)


def test_dropout_keeps_its_share_and_its_gradient_sees_the_same_mask(backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", (20_000,))
    y, kept = Dropout(seed=1)(x, 0.25, True)
    (slope,) = graph.grad(y.sum(), [x])
    values = np.arange(1, 20_001, dtype=np.float32)

    first, second = (graph.output({x: values}, [y, kept, slope]) for _ in range(2))

    assert first[kept.name].mean() == pytest.approx(0.75, abs=0.015)  # five deviations
    np.testing.assert_allclose(first[y.name], first[kept.name] * values / 0.75, 1e-6)
    np.testing.assert_allclose(first[slope.name], first[kept.name] / 0.75, 1e-6)
    assert (first[kept.name] == second[kept.name]).mean() == pytest.approx(0.625, abs=0.02)


def test_a_seed_fixes_dropout_and_two_layers_without_one_differ():
    def dropped(seed):
        graph = SameDiff()
        return graph.nn.dropout(np.ones(200), 0.5, training=True, seed=seed).eval()

    np.testing.assert_array_equal(dropped(3), dropped(3))
    assert (dropped(None) != dropped(None)).any()


def test_a_training_step_switches_dropout_and_batch_statistics_on(backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", (400, 1))
    mean, variance = (graph.constant(name, np.ones(1, "float32")) for name in ("mean", "variance"))
    y = graph.nn.batch_norm(x, mean, variance, epsilon=0, momentum=0.75)
    y = graph.nn.dropout(y * y * graph.var("w", np.float32(1)), 0.5, seed=0)
    loss = (y * y).mean()
    graph.training_config = samediff.TrainingConfig(loss=loss, updater=samediff.Adam(1e-9))
    feeds = {"x": np.tile([[3], [7]], (200, 1))}

    assert loss.eval(feeds) == pytest.approx((2**4 + 6**4) / 2)
    assert graph.fit_batch(feeds) == pytest.approx(2, abs=0.5)  # half of the squares are 4
    assert mean.value == pytest.approx(0.75 + 0.25 * 5)
    assert variance.value == pytest.approx(0.75 + 0.25 * 4 * 400 / 399)


def test_float16_images_may_come_with_float32_statistics():
    x, statistics = np.full((2, 1), 300, "float16"), np.array([[100], [70_000]], "float32")
    y = samediff.nn.batch_norm(x, *statistics)
    np.testing.assert_allclose(y, np.full((2, 1), 200 / 70_000**0.5, "float16"), 1e-3, strict=True)
    _, _, variance = TRACKING(x, *statistics, None, None, np.array(True))
    np.testing.assert_allclose(variance, np.float32([56_000]), 1e-6, strict=True)


@pytest.mark.parametrize(
    ("name", "gradients"),
    [
        ("sigmoid", [0, 0.25, 0]),
        ("log_sigmoid", [1, 0.5, 0]),
        ("softplus", [0, 0.5, 1]),
        ("elu", [0, 1, 1]),
        ("swish", [0, 0.5, 1]),
        ("gelu", [0, 0.5, 1]),
        ("precise_gelu", [0, 0.5, 1]),
        ("relu", [0, 0, 1]),
    ],
)
def test_gradients_hold_at_zero_and_far_out(name, gradients, backend):
    graph = SameDiff(backend=backend)
    y = getattr(graph.nn, name)(graph.placeholder("x", (3,)))
    found = graph.calculate_gradients({"x": [-1e4, 0, 1e4]}, ["x"], y)["x"]
    np.testing.assert_allclose(found, gradients, atol=1e-7)
    assert np.isnan(y.eval({"x": [np.nan, 0, 0]})).tolist() == [True, False, False]


def test_log_softmax_keeps_the_digits_of_a_confident_class(backend):
    graph = SameDiff(backend=backend)
    y = graph.nn.log_softmax(graph.placeholder("x", (3,))).eval({"x": [0, -18, -18]})
    assert y[0] == pytest.approx(-2 * np.exp(-18), rel=1e-5)


REFUSALS = [
    refusal("nn.sigmoid", [integers(0, 2, 3)], "needs floats, not int64"),
    refusal("nn.linear", [normal(2, 3), normal(5, 3)], r"weights must be \[3, 3\] \(\[in, out\]\)"),
    refusal("nn.linear", [normal(2, 3), normal(3, 4), normal(3)], r"bias must be \[4\]"),
    refusal("nn.batch_norm", [normal(2, 3, 4), normal(4), positive(3)], r"mean must be \[3\]"),
    refusal("nn.layer_norm", [normal(2, 3), normal(4, 2, 3)], "must broadcast to the input"),
    refusal("nn.group_norm", [normal(2, 5, 4), 2], "5 channels cannot be split into 2 groups"),
    refusal(
        "nn.attention", [normal(4, 3), normal(5, 2), normal(5, 3)], "3 features and the keys 2"
    ),
    refusal("nn.dropout", [normal(3), 1.0], "at least 0 and below 1"),
    refusal("nn.pad", [normal(3), [1, 2]], r"a \(before, after\) pair per axis"),
    refusal("nn.pad", [normal(3, 2), [(1, 2)]], "needs 2 amounts"),
    refusal("nn.pad", [normal(3), [(1, 2)], "mirror"], "the choices are 'constant', 'reflect'"),
    refusal("nn.pad", [normal(0), [(1, 2)], "edge"], "axis 0 is empty"),
]
test_bad_input_is_refused = refusals(REFUSALS)
