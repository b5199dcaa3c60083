"""The ways in which a user can run one of these ops, and its gradient."""

import numpy as np

from samediff import SameDiff


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def run(op, x, backend):
    graph = SameDiff(backend=backend)
    return op(graph.placeholder("x", x.shape, x.dtype)).eval({"x": x})


def pulled_back(op, x, g, backend):
    """The gradient of the input, given the gradient `g` of the output."""
    graph = SameDiff(backend=backend)
    op(graph.placeholder("x", x.shape, x.dtype), name="y")
    return graph.calculate_gradients({"x": x}, ["x"], cotangents={"y": g})["x"]


def assert_close(found, expected):
    tolerance = 64 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)
