"""`variable[key]` against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from samediff import SameDiff, SameDiffError

s = np.s_
X = np.arange(60.0).reshape(3, 4, 5)
KEYS = [
    *(s[1], s[-1, 2, -5], s[::-1], s[1:, ::-2, 4:0:-3], s[None, ..., None], s[:, 9:], s[-9:9]),
    *(s[[2, 0, 2]], s[:, [1, 3], [0, -1]], s[[0, 1], :, [1, 2]], s[0, :, [1, 2]], s[[]]),
    *(s[[0, 1], None, [1, 2]], s[[[0], [2]], [1, 3]], s[X > 30], s[:, X[0] % 2 == 0], s[()]),
]


def check(x, key, sizes, backend="reference"):
    graph = SameDiff(backend=backend)
    shape = {"fixed": x.shape, "open": [None] * x.ndim, "unranked": None}[sizes]
    y = graph.placeholder("x", shape, x.dtype)[key]
    expected = np.asarray(x[key])
    cotangent = np.arange(1.0, expected.size + 1).reshape(expected.shape)
    adjoint = np.zeros_like(x)
    np.add.at(adjoint, key, cotangent)

    gradients, outputs = graph.calculate_gradients_and_outputs(
        {"x": x}, ["x"], [y], cotangents={y: cotangent}
    )

    np.testing.assert_array_equal(outputs[y.name], expected, strict=True)
    np.testing.assert_array_equal(gradients["x"], adjoint, strict=True)
    assert all(a == b for a, b in zip(y.shape or (), expected.shape) if isinstance(a, int))


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_table(key, backend):
    check(X, key, "open", backend)


@st.composite
def mixed_keys(draw, shape):
    key = []
    for size in shape[: draw(st.integers(0, len(shape)))]:
        index = st.integers(-size, size - 1) if size else st.nothing()
        vector = st.lists(index, min_size=2, max_size=2) if size else st.nothing()
        key += [None] * draw(st.integers(0, 1))
        key.append(draw(st.slices(size + 2) | index | vector))
    return tuple(key)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data(), arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4))
def test_any_key(data, shape):
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True) | mixed_keys(shape))
    x = np.arange(float(np.prod(shape))).reshape(shape)
    check(x, key, data.draw(st.sampled_from(["fixed", "open", "unranked"])))


@pytest.mark.parametrize(("start", "stop"), [(1, 3), (-2, 99), (3, 1), (-99, -1)])
def test_fed_bounds(start, stop, backend):
    graph = SameDiff(backend=backend)
    a, b = (graph.placeholder(name, [], "int32") for name in "ab")
    y = graph.constant("x", X)[-1, a:b, b:a:-1]
    np.testing.assert_array_equal(y.eval({a: start, b: stop}), X[-1, start:stop, stop:start:-1])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (s[3], "3"),
        (s[:, [0, -5]], "-5"),
        (s[0, 0, 0, 0], "4 axes"),
        (s[..., ...], "one ellipsis"),
        (s[::0], "step"),
        (s[1.5], "integers"),
        (s[0.5:], "integers"),
        (s[np.ones(4, bool)], "mask"),
        (s["a"], "integers"),
    ],
)
def test_bad_keys(key, message, backend):
    x = SameDiff(backend=backend).placeholder("x", [None, 4, 5], "float64")
    with pytest.raises(SameDiffError, match=message):
        x[key].eval({"x": X})


def test_a_fed_mask_must_fit(backend):
    graph = SameDiff(backend=backend)
    y = graph.placeholder("x", [None])[graph.placeholder("mask", [None], "bool")]
    with pytest.raises(SameDiffError, match=r"mask \[2\] must fit \[3\]"):
        y.eval({"x": [1, 2, 3], "mask": [True, False]})


@pytest.mark.parametrize(
    "method",
    [
        lambda x: x.astype("int32"),
        lambda x: x.transpose(),
        lambda x: x.transpose(1, -1, 0),
        lambda x: x.transpose((2, 0, 1)),
        lambda x: x.flatten(),
        lambda x: x[:0].flatten(),
    ],
)
def test_methods_that_numpy_has(method):
    y = method(SameDiff(backend="reference").placeholder("x", ("n", 4, 5), X.dtype))
    np.testing.assert_array_equal(y.eval({"x": X}), method(X), strict=True)
