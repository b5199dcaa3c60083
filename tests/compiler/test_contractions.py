import itertools

import numpy as np
import pytest

import samediff
from samediff.ops.convolution import Convolution

rng = np.random.default_rng(0)


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("transposed", [False, True])
def test_one_matmul_serves_sizes_that_miss_the_tile(dtype, transposed, cpu_level):
    graph = samediff.SameDiff(threads=2)
    a, b = (graph.placeholder(name, (None, None), dtype) for name in "ab")
    y = (a.T if transposed else a) @ b
    for rows, depth, columns in itertools.product([0, 1, 7, 73, 150], [0, 1, 3, 1100], [1, 17, 70]):
        left = (rng.standard_normal((rows, depth)) * 4).astype(dtype)
        right = (rng.standard_normal((depth, columns)) * 4).astype(dtype)
        actual = y.eval({"a": left.T if transposed else left, "b": right})
        assert_close(actual, left.astype(np.float64) @ right)


def convolved(x, w, strides, dilations, pads, groups):
    """A convolution in float64, tap by tap."""
    rank = x.ndim - 2
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
    reach = [(k - 1) * d for k, d in zip(w.shape[2:], dilations)]
    total = 0
    for tap in np.ndindex(w.shape[2:]):
        spans = zip(tap, dilations, x.shape[2:], reach, strides)
        part = x[(..., *(slice(t * d, t * d + n - r, s) for t, d, n, r, s in spans))]
        pieces = zip(np.split(part, groups, 1), np.split(w[(..., *tap)], groups))
        total = total + np.concatenate([np.einsum("nc...,kc->nk...", *p) for p in pieces], 1)
    return total


# The input, the weights, the stride, the dilation, the padding, and the generator that must run.
CONVOLUTIONS = [
    pytest.param((2, 3, 19, 23), (20, 3, 7, 5), 2, 1, 3, "contraction", id="first-layer"),
    pytest.param((3, 70, 5, 7), (41, 70, 1, 1), 1, 1, 0, "contraction", id="pointwise"),
    pytest.param((1, 200, 9, 9), (17, 200, 3, 3), 2, 1, 1, "contraction", id="several-chunks"),
    pytest.param((2, 12, 30), (18, 4, 3), 1, 3, 2, "contraction", id="grouped-dilated-1d"),
    pytest.param((2, 43, 9, 10), (43, 1, 3, 3), 2, 1, 1, "depthwise", id="depthwise"),
    pytest.param((2, 50, 22, 27), (44, 50, 3, 3), 1, 1, 1, "winograd", id="winograd"),
    pytest.param((1, 96, 21, 18), (80, 48, 5, 5), 1, 1, 1, "winograd", id="winograd-grouped-5x5"),
    pytest.param((5, 140, 15, 16), (104, 140, 3, 3), 1, 1, 1, "winograd", id="winograd-gradient"),
    pytest.param((1, 64, 203), (72, 64, 3), 1, 1, 2, "winograd", id="winograd-1d"),
    pytest.param((1, 16, 15, 12, 14), (19, 16, 3, 3, 3), 1, 1, 1, "winograd", id="winograd-3d"),
]


@pytest.mark.parametrize(("shape", "filters", "stride", "dilation", "pad", "kind"), CONVOLUTIONS)
def test_convolution_and_its_gradients(shape, filters, stride, dilation, pad, kind, cpu_level):
    rank = len(shape) - 2
    geometry = [stride] * rank, [dilation] * rank, [pad] * rank + [max(pad - 1, 0)] * rank
    groups = shape[1] // filters[1]
    x, w = (rng.standard_normal(s, dtype=np.float32) for s in (shape, filters))
    graph = samediff.SameDiff(threads=3)
    op = Convolution(*geometry, groups=groups)
    y = op(graph.placeholder("x", shape), graph.var("w", w), name="y")

    expected = convolved(x, w, *geometry, groups)
    assert_close(y.eval({"x": x}), expected)
    plan = graph.explain({"x": x})
    assert kind in {step.kind for step in plan.kernels}
    assert not plan.host_steps

    # A convolution is linear in each operand, so a gradient's product with any direction is known.
    cotangent = rng.standard_normal(expected.shape)
    found = graph.calculate_gradients({"x": x}, ["x", "w"], cotangents={y: cotangent})
    dx, dw = rng.standard_normal(shape), rng.standard_normal(filters)
    for name, direction, moved in (("x", dx, (dx, w)), ("w", dw, (x, dw))):
        wanted = (convolved(*moved, *geometry, groups) * cotangent).sum()
        assert abs((found[name] * direction).sum() - wanted) < 2e-5 * np.linalg.norm(found[name])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_input_reaches_only_the_outputs_that_read_it(poison):
    x, w = (rng.random(s, dtype=np.float32) for s in ((1, 64, 24, 24), (64, 64, 3, 3)))
    graph = samediff.SameDiff()
    y = Convolution(pads=(1,) * 4)(graph.placeholder("x", x.shape), graph.constant("w", w))
    assert "winograd" in {step.kind for step in graph.explain({"x": x}).kernels}
    x[0, 5, 9, 10] = poison

    expected = convolved(x, w, (1, 1), (1, 1), (1,) * 4, 1)
    np.testing.assert_allclose(y.eval({"x": x}), expected, rtol=1e-5)


def test_the_thread_count_changes_no_bit():
    x, w = (rng.standard_normal(s, dtype=np.float32) for s in ((3, 64, 14, 14), (96, 64, 3, 3)))
    results = []
    for threads in (1, 2, 5):
        graph = samediff.SameDiff(threads=threads)
        y = Convolution()(graph.placeholder("x", x.shape), graph.var("w", w))
        results.append(graph.calculate_gradients({"x": x}, ["x", "w"], loss=(y * y).mean()))
    for result in results[1:]:
        np.testing.assert_equal(result, results[0])
