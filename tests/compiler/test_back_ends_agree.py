"""Cases on which the back ends once differed. Most were found by the random graphs."""

import numpy as np
import pytest

import samediff
from samediff.compiler.llvm.linking import compiled_count
from samediff.core.errors import ShapeError
from samediff.ops.control.lists import StackList, UnstackList
from samediff.ops.nn.convolution import Convolution
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.padding import PadConstant

INF = np.float32("inf")
# Just beyond halfway between two float16, by less than a float32 can hold.
PAST_HALFWAY = np.array([1 + 2**-11 + 2**-40, -1 - 3 * 2**-11 + 2**-40, 2**-25 + 2**-60])

CASES = {
    "float64-to-float16": (
        lambda g, x: x.cast_to("float16"),
        [PAST_HALFWAY],
        np.float16([1 + 2**-10, -1 - 2**-10, 2**-24]),
    ),
    "square-root-as-a-power": (
        lambda g, x: 1 / x**0.5,
        [np.float32([-INF, -0.0, 4])],
        np.float32([0, INF, 0.5]),
    ),
    "scatter-of-one-element-a-row": (
        lambda g, x: Scatter(1, 1, "multiply")(x.reshape([5, 2]), np.int32([0, 1, 1, 0, 1]), x[:5]),
        [np.arange(10, dtype="f4")],
        np.float32([[0, 1], [2, 3], [4, 10], [18, 7], [8, 36]]),
    ),
    "pads-with-either-zero": (
        lambda g, x: 1 / g.concat([PadConstant(fill)(x, [1], [0]) for fill in (0.0, -0.0)]),
        [np.float32([2])],
        np.float32([INF, 0.5, -INF, 0.5]),
    ),
}


def evaluated(build, arrays, backend):
    graph = samediff.SameDiff(backend=backend)
    inputs = [graph.placeholder(f"x{i}", [None] * x.ndim, x.dtype) for i, x in enumerate(arrays)]
    return build(graph, *inputs).eval(dict(zip(inputs, arrays)))


@pytest.mark.parametrize(("build", "arrays", "expected"), CASES.values(), ids=CASES)
def test_value(build, arrays, expected, backend):
    np.testing.assert_array_equal(evaluated(build, arrays, backend), expected, strict=True)


def test_an_empty_list_cannot_be_stacked_without_a_shape(backend):
    graph = samediff.SameDiff(backend=backend)
    y = StackList()(UnstackList()(graph.placeholder("x", (None, 3))))
    with pytest.raises(ShapeError, match="found none"):
        y.eval({"x": np.ones((0, 3))})


@pytest.mark.parametrize("shape", [(2, 3), (None, None)])
def test_a_long_concat_shares_its_kernels(shape):
    graph, arrays = samediff.SameDiff(), np.arange(900, dtype="f4").reshape(150, 2, 3)
    feeds = {graph.placeholder(f"x{i}", shape): array for i, array in enumerate(arrays)}
    before = compiled_count()
    found = graph.concat(list(feeds), axis=1).eval(feeds)
    np.testing.assert_array_equal(found, np.concatenate(arrays, axis=1))
    assert compiled_count() - before < 50


@pytest.mark.parametrize("fed", ["sizes", "vectors"])
def test_a_view_whose_count_of_elements_wraps_around_is_refused(fed, backend):
    def first_few(g, x, sizes):
        spread = x[0].broadcast_to(sizes[:4].reshape(4) if fed == "sizes" else [x.dim(0)] * 4)
        return spread.reshape(-1)[:3]

    with pytest.raises(samediff.SameDiffError):
        evaluated(first_few, [np.ones(2**16, "f4"), np.full(4, 2**16)], backend)


def test_a_depthwise_convolution_may_have_no_filters(backend):
    def convolve(g, x):
        return Convolution(groups=17)(x.reshape([2, 17, 5, 11]), np.ones((0, 1, 3, 3), "f4"))

    assert evaluated(convolve, [np.ones(1870, "f4")], backend).shape == (2, 0, 3, 9)


def test_a_transposed_tensor_may_have_an_axis_of_fixed_size_zero(backend):
    x = samediff.SameDiff(backend=backend).placeholder("x", (None, 3, 13, 0))
    y = x.permute([1, 3, 0, 2])
    (gradient,) = x.graph.grad((y * y).sum(), [x])
    assert gradient.eval({"x": np.ones((2, 3, 13, 0))}).shape == (2, 3, 13, 0)
