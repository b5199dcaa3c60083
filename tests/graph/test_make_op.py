"""`make_op` reads argument lists as ND4J's kernels do."""

import numpy as np
import pytest

import samediff
from samediff import make_op

X = np.random.default_rng(0).standard_normal((2, 3, 4))


@pytest.mark.parametrize(
    ("name", "lists", "expected"),
    [
        ("reduce_sum", {}, X.sum()),
        ("reduce_sum", {"i_args": [1]}, X.sum(1)),
        ("reduce_sum", {"i_args": [2**31 - 1]}, X.sum()),
        ("reduce_min", {"i_args": [0, -1], "b_args": [True]}, X.min((0, 2), keepdims=True)),
        ("reduce_norm1", {"i_args": [1, 2]}, abs(X).sum((1, 2))),
        ("reduce_variance", {"i_args": [1, 2]}, X.var((1, 2))),
        ("reduce_stdev", {"i_args": [1], "b_args": [False, True]}, X.std(1, ddof=1)),
        ("reduce_variance", {"i_args": [0], "t_args": [1, 1]}, X.var(0, ddof=1, keepdims=True)),
        ("argmin", {"i_args": [1]}, X.argmin(1)),
        ("argmax", {}, X.argmax()),
        ("standardize", {"i_args": [1]}, (X - X.mean(1)[:, None]) / X.std(1)[:, None]),
        ("unstack", {"i_args": [1, 3]}, X.swapaxes(0, 1)),
    ],
)
def test_axes(name, lists, expected):
    op = make_op(name, **lists)
    np.testing.assert_allclose(np.asarray(op(X)), expected, strict=True)
    assert make_op(name, op.i_args, op.t_args, op.b_args) == op


def test_squeeze_removes_only_its_axis():
    assert make_op("squeeze", [0])(np.ones((1, 2, 1))).shape == (2, 1)


def test_no_axes_are_not_all_of_them():
    op = make_op("reduce_sum").replace(axes=())
    assert make_op("reduce_sum", op.i_args)(X).shape == X.shape


def test_batchnorm_takes_two_flags_before_its_axes():
    mean, variance, gain = np.arange(3.0), np.full(3, 4.0), np.full(3, 3.0)
    found = make_op("batchnorm", [1, 0, 1], [0])(X, mean, variance, gain)
    np.testing.assert_allclose(found, (X - mean[:, None]) * 1.5)
    with pytest.raises(samediff.SameDiffError, match="needs a gain"):
        make_op("batchnorm", [0, 1, 2])
