import numpy as np
import pytest
from ops.nd4j_parity.running import run

from samediff import SameDiff
from samediff.core.errors import ShapeError
from samediff.ops import SizeAt


@pytest.mark.parametrize("dimension", range(-3, 3))
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "str"])
def test_it_is_a_scalar_int64_for_any_type(dimension, dtype, backend):
    x, expected = np.zeros((4, 0, 7), dtype), np.array([4, 0, 7])[dimension, ...]
    for found in SizeAt(dimension)(x), run(SizeAt(dimension), x, backend):
        assert isinstance(found, np.ndarray)
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("shape", [("batch", 3), None])
def test_it_reads_the_shape_of_each_run(shape, backend):
    graph = SameDiff(backend=backend)
    size = graph.size_at(graph.placeholder("x", shape), -2)
    assert [size.eval({"x": np.ones((n, 3))}) for n in (5, 1, 0)] == [5, 1, 0]


def test_an_axis_out_of_range_is_caught_at_run_time_if_the_rank_was_unknown(backend):
    graph = SameDiff(backend=backend)
    size = graph.size_at(graph.placeholder("x", None), 2)
    with pytest.raises(ShapeError, match="has no axis 2"):
        size.eval({"x": np.ones((5, 3))})


def test_its_gradient_is_zeros_shaped_like_the_input(backend):
    graph = SameDiff(backend=backend)
    size = graph.size_at(graph.placeholder("x", ("batch", 3)), 0)
    (gradient,) = size.producer.op.do_diff(size.producer, size)
    found = gradient.eval({"x": np.ones((2, 3))})
    np.testing.assert_array_equal(found, np.zeros((2, 3), np.float32), strict=True)


def test_both_derivatives_treat_it_as_a_constant(backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", ("batch",), "float64")
    (first,) = graph.grad((x**3).sum() / graph.size_at(x, 0).cast_to("float64"), [x])
    (second,) = graph.grad(first.sum(), [x])
    values = np.array([1.0, 2.0, 3.0])
    np.testing.assert_allclose(first.eval({x: values}), values**2)
    np.testing.assert_allclose(second.eval({x: values}), 2 * values)
