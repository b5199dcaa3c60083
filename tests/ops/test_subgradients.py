"""Gradients at ties, bounds and zeros, where finite differences cannot judge them."""

import numpy as np
import pytest

import samediff

KINKS = {
    "abs": (lambda g, x: abs(x), [0, -2], [0, -1]),
    "maximum": (lambda g, x: g.math.max(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "reduce_max": (lambda g, x: x.max(), [3, 1, 3], [0.5, 0, 0.5]),
    "clip": (lambda g, x: g.math.clip_by_value(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "norm2": (lambda g, x: g.norm2(x), [0, 0], [0, 0]),
    "standard_deviation": (lambda g, x: g.standard_deviation(x), [2, 2], [0, 0]),
    "euclidean_distance": (lambda g, x: g.math.euclidean_distance(x, [1, 2]), [1, 2], [0, 0]),
    "standardize": (lambda g, x: g.math.standardize(x), [2, 2], [0, 0]),
    "clip_by_norm": (lambda g, x: g.math.clip_by_norm(x, 1), [0, 0], [1, 1]),
    "atan2": (lambda g, x: g.math.atan2(x[0], x[1]), [0, 0], [0, 0]),
    "pow": (lambda g, x: x**0 + x**2, [0], [0]),
    "asinh": (lambda g, x: g.math.asinh(x), [0, 1e30], [1, 1e-30]),
    "sinh": (lambda g, x: g.math.sinh(x), [0], [1]),
    "log_sum_exp": (lambda g, x: g.math.log_sum_exp(x), [-np.inf, 1e4, 1e4], [0, 0.5, 0.5]),
    "stop_gradient": (lambda g, x: x * g.stop_gradient(x), [3], [3]),
    "tied_singular_values": (lambda g, x: g.linalg.svd(x)[1], np.eye(2), np.eye(2)),
}


@pytest.mark.parametrize(("function", "point", "expected"), KINKS.values(), ids=KINKS)
def test_gradient(function, point, expected, backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", np.shape(point))

    found = graph.calculate_gradients({x: point}, ["x"], function(graph, x))["x"]

    np.testing.assert_allclose(found, expected, rtol=1e-6)
