"""Each result of a Winograd kernel is as right as the terms of its own sum allow."""

import functools

import numpy as np
import pytest
from compiler.oracles import convolved

import samediff
from samediff.ops.nn.convolution import Convolution

# The input and the filters. Their sizes miss the patches and the panels.
LAYERS = {
    "1d": ((2, 64, 203), (72, 64, 3)),
    "2d": ((2, 50, 22, 27), (44, 50, 3, 3)),
    "5x5": ((2, 48, 21, 18), (40, 48, 5, 5)),
    "3d": ((1, 16, 15, 12, 14), (19, 16, 3, 3, 3)),
}


@functools.cache
def layer(name):
    shape, filters = LAYERS[name]
    graph = samediff.SameDiff(threads=2)
    x, w = graph.placeholder("x", shape), graph.placeholder("w", filters)
    y = Convolution(pads=(1,) * 2 * (len(shape) - 2))(x, w)
    grad = graph.placeholder("grad", y.shape)
    outputs = [y, *graph.grad((y * grad).sum(), [x, w])]
    feeds = {v.name: np.ones(v.shape, np.float32) for v in (x, w, grad)}
    assert [step.kind for step in graph.explain(feeds, outputs).kernels].count("winograd") == 3
    return graph, outputs


def ordinary(name):
    """No value is near zero, so a product is as large as the value in its window."""
    rng = np.random.default_rng(0)
    drawn = {x.name: rng.standard_normal(x.shape, np.float32) for x in layer(name)[0].inputs}
    return {key: x + np.sign(x) for key, x in drawn.items()}


@np.errstate(invalid="ignore")
def directly(x, w, grad):
    """The output and both gradients, in float64."""
    ones, rank = (1,) * (x.ndim - 2), x.ndim - 2
    turned = np.flip(w, tuple(range(2, w.ndim))).swapaxes(0, 1)
    return [
        convolved(x, w, ones, ones, ones * 2, 1),
        convolved(grad, turned, ones, ones, (w.shape[-1] - 2,) * 2 * rank, 1),
        weight_gradient(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * rank), grad.astype(float), w.shape),
    ]


def weight_gradient(padded, grad, shape):
    result, axes = np.empty(shape), (0, *range(2, grad.ndim))
    for tap in np.ndindex(shape[2:]):
        part = padded[(..., *(slice(t, t + n) for t, n in zip(tap, grad.shape[2:])))]
        result[(..., *tap)] = np.tensordot(grad, part, (axes, axes))
    return result


def assert_right(name, feeds):
    graph, outputs = layer(name)
    terms = directly(**{key: np.abs(np.nan_to_num(x, posinf=0)) for key, x in feeds.items()})
    for found, expected, size in zip(
        graph.output(feeds, outputs).values(), directly(**feeds), terms
    ):
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(found[~finite], expected[~finite])
        assert (np.abs(found[finite] - expected[finite]) <= 1e-4 * size[finite]).all()


def region(x, start, stop):
    return x[(..., *[slice(start, stop)] * (x.ndim - 2))]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("size", [1e4, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("operand", ["x", "grad"])
def test_an_outlier_reaches_only_the_results_that_read_it(name, size, operand):
    feeds = ordinary(name)
    region(feeds[operand], 6, 7)[0, 5] = size
    region(feeds[operand], 0, 1)[0, -1] = size
    assert_right(name, feeds)


@pytest.mark.parametrize("name", LAYERS)
def test_outliers_in_neighbouring_columns_of_a_gradient_do_not_hide_each_other(name):
    feeds = ordinary(name)
    region(feeds["grad"], 6, 7)[0, 5] = region(feeds["grad"], 0, 1)[0, 3] = 1e12
    assert_right(name, feeds)


@pytest.mark.parametrize("name", LAYERS)
def test_an_outlier_that_the_loss_masks_stays_out_of_the_weights_gradient(name):
    feeds = ordinary(name)
    region(feeds["x"], 6, 7)[...] = 1e9
    region(feeds["grad"], 3, 8)[...] = 0
    assert_right(name, feeds)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("size", [1e4, 1e6, 1e9])
def test_an_outlier_stays_out_of_the_filters_whose_relu_masks_it(name, size):
    feeds = ordinary(name)
    region(feeds["x"], 6, 7)[0] = size
    feeds["grad"] *= np.random.default_rng(1).random(feeds["grad"].shape) < 0.5
    assert_right(name, feeds)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("scale", [0, 1e-6])
def test_a_masked_or_faint_region_keeps_its_own_precision(name, scale):
    feeds = ordinary(name)
    region(feeds["x"], 2, 11)[...] *= scale
    region(feeds["grad"], 1, 10)[...] *= scale
    assert_right(name, feeds)


@pytest.mark.parametrize("name", LAYERS)
def test_a_causal_filter_gives_the_future_no_gradient(name):
    feeds = ordinary(name)
    feeds["w"][..., -1] = 0
    region(feeds["grad"], 0, None)[...] = 0
    region(feeds["grad"], 6, 7)[...] = 1
    assert_right(name, feeds)


def test_a_blur_of_each_channel_keeps_each_channels_zeros():
    feeds = ordinary("2d")
    feeds["w"] = np.broadcast_to(np.eye(44, 50, dtype=np.float32)[..., None, None], (44, 50, 3, 3))
    feeds["x"] = feeds["x"] ** 2
    feeds["x"][:, ::3, 5:14, 6:17] = 0
    graph, (y, *_) = layer("2d")
    assert (graph.output(feeds, [y])[y.name][:, ::3, 6:13, 7:16] == 0).all()


@pytest.mark.parametrize("size", [1e30, np.inf, np.nan])
def test_the_zeros_that_fill_up_a_strided_kernel_read_nothing(size, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    rng, geometry = np.random.default_rng(0), ((2, 3), (1, 1), (3, 0, 2, 4))
    w = rng.standard_normal((64, 3, 7, 8), np.float32)
    graph = samediff.SameDiff(threads=2)
    y = Convolution(*geometry)(graph.placeholder("x", ("n", 3, "h", "w")), w)
    for batch, *sizes in [(0, 9, 9), (1, 2, 4), (2, 27, 35)]:
        x = rng.standard_normal((batch, 3, *sizes), np.float32)
        x[:1, 0, -1, -1] = x[1:, 1, 10:11, 14:15] = size
        expected = convolved(x, w, *geometry, 1)
        np.testing.assert_allclose(y.eval({"x": x}), expected, rtol=1e-4, atol=1e-3)
    assert "winograd" in [step.kind for step in graph.explain({"x": x}).kernels]
