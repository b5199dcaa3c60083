"""What ND4J gets wrong in these ops, and samediff must not."""

import numpy as np
import pytest
from ops.nd4j_parity import oracles
from ops.nd4j_parity.oracles import Geometry
from ops.nd4j_parity.running import assert_close, draw, pulled_back, run

import samediff
from samediff import SameDiff, make_op
from samediff.graph.contract.foreign import Attributes
from samediff.ops import Im2col, LegacyPooling2D, LocalResponseNormalization, Upsampling3d


def image(*rows):
    return np.array([[rows]], np.float32)


def test_the_lrn_gradient_mixes_the_gradients_of_neighbouring_channels(backend):
    x = np.arange(1.0, 6.0).reshape(1, 1, 1, 5)
    found = pulled_back(make_op("lrn", [2], [1, 2, 0.5]), x, x + 1, backend)
    expected = [0.300068, 0.171165, -0.117088, -0.080969, 0.023107]
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-6)


@pytest.mark.parametrize(("size", "below", "above"), [(1, 0, 0), (3, 1, 1), (4, 1, 2), (5, 2, 2)])
def test_lrn_from_onnx_converts_the_size_the_alpha_and_the_layout(size, below, above):
    op = LocalResponseNormalization.init_from_onnx(Attributes("LRN", {"size": size, "alpha": 6.0}))
    x = draw(2, 3, 2, 7)
    expected = oracles.lrn(x, below, above, 1, 6 / size, 0.75)
    assert_close(op(np.moveaxis(x, 3, 1)), np.moveaxis(expected, 3, 1))


@pytest.mark.parametrize(
    ("attributes", "constants"),
    [
        ({}, (5, 5, 1, 1, 0.5)),
        ({"depth_radius": 2, "bias": 3.0, "alpha": 0.5, "beta": 0.75}, (2, 2, 3, 0.5, 0.75)),
    ],
)
def test_lrn_from_tensorflow_keeps_its_attributes(attributes, constants):
    op = LocalResponseNormalization.init_from_tensorflow(Attributes("LRN", attributes))
    x = draw(1, 2, 2, 13)
    assert_close(op(x), oracles.lrn(x, *constants))


@pytest.mark.parametrize("i_args", [[2, 3, 4], [2, 3, 4, 0], [2, 3, 4, 2, 0]])
def test_upsampling_takes_its_layout_from_the_last_argument(i_args, backend):
    op, x = make_op("upsampling3d", i_args), draw(1, 2, 1, 2, 3)
    y = run(op, x, backend)
    assert_close(y, x.repeat(2, 1).repeat(3, 2).repeat(4, 3))
    assert_close(pulled_back(op, x, y, backend), 24 * x)
    assert make_op("upsampling3d", [2, 3, 4, 2, 1]) == Upsampling3d(2, 3, 4, ncdhw=True)


def test_the_eager_namespace_scales_depth_height_and_width_in_that_order():
    assert samediff.cnn.upsampling3d(np.ones((1, 5, 1, 1, 1)), (2, 3, 4)).shape == (1, 5, 2, 3, 4)


@pytest.mark.parametrize("given", [0, 5])
def test_same_mode_works_out_its_own_padding(given, backend):
    geometry, x = Geometry(3, 4, ph=given, pw=given, same=True), draw(1, 1, 4, 5)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 2)])
    columns = oracles.im2col(padded, Geometry(3, 4))
    assert_close(run(Im2col(*geometry), x, backend), columns)
    folded = oracles.col2im(columns, padded.shape, Geometry(3, 4))
    assert_close(pulled_back(Im2col(*geometry), x, columns, backend), folded[..., 1:-1, 1:-2])

    norms = np.sqrt((columns**2).sum((2, 3)))
    assert_close(run(LegacyPooling2D(*geometry, "PNORM", 2), x, backend), norms)
    # With the norms as the gradient, each window hands every pixel its own value.
    found = pulled_back(make_op("pnormpool2d", [*geometry, 2]), x, norms, backend)
    assert_close(found, folded[..., 1:-1, 1:-2])


@pytest.mark.parametrize("shape", [(1, 1, 10, 10), (1, 1, None, None)])
def test_a_stride_beyond_the_kernel_does_not_shift_same_mode_windows(shape, backend):
    graph, x = SameDiff(backend=backend), draw(1, 1, 10, 10)
    y = Im2col(1, 1, 5, 5, is_same_mode=True)(graph.placeholder("x", shape, "float64"))
    assert_close(y.eval({"x": x})[:, :, 0, 0], x[..., ::5, ::5])


def test_im2col_follows_its_data_format(backend):
    x = draw(2, 3, 4, 5)
    found = run(Im2col(2, 3, data_format="NHWC"), np.moveaxis(x, 1, 3), backend)
    assert_close(found, oracles.im2col(x, Geometry(2, 3)))


def test_im2col_is_attached_to_its_input():
    x = SameDiff().placeholder("x", (1, 1, 3, 3))
    node = Im2col(2, 2)(x).producer
    assert node.inputs == (x,)
    assert node in x.consumers


def test_max_pooling_keeps_nan_and_minus_infinity(backend):
    x = image([1, np.nan, -np.inf, -np.inf, 5, 2])
    op = LegacyPooling2D(1, 2, 1, 2)
    assert_close(run(op, x, backend), image([np.nan, -np.inf, 5]))
    assert_close(pulled_back(op, x, image([1, 2, 3]), backend), image([0, 1, 2, 0, 3, 0]))


def test_padding_never_wins_a_maximum_even_against_minus_infinity(backend):
    x, op = image([-np.inf, -3]), LegacyPooling2D(1, 2, 1, 2, pw=1)
    assert_close(run(op, x, backend), x)
    assert_close(pulled_back(op, x, image([1, 2]), backend), image([1, 2]))


def test_the_first_of_tied_maxima_takes_the_whole_gradient(backend):
    found = pulled_back(LegacyPooling2D(2, 2), image([0, 7], [7, 7]), image([4]), backend)
    assert_close(found, image([0, 4], [0, 0]))


@pytest.mark.parametrize("p", [0.5, 1, 2, 3])
def test_a_window_of_zeros_has_a_zero_p_norm_gradient(p, backend):
    op = LegacyPooling2D(1, 2, 1, 2, type="PNORM", extra=p)
    found = pulled_back(op, image([0, 0, 0, -3]), image([1, 2]), backend)
    assert_close(found, image([0, 0, 0, -2]))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_p_norm_neither_overflows_nor_vanishes(scale, backend):
    found = run(
        LegacyPooling2D(1, 2, type="PNORM", extra=2), image([3 * scale, 4 * scale]), backend
    )
    np.testing.assert_allclose(found, image([5 * scale]), 1e-6)


@pytest.mark.parametrize(("extra", "expected"), [(0, 8), (1, 2)])
def test_every_average_follows_the_one_divisor_it_is_given(extra, expected):
    x, geometry = image([8]), Geometry(2, 2, 2, 2, 1, 1)
    assert LegacyPooling2D(*geometry, "AVG", extra)(x) == expected
    assert make_op("avgpool2d", [*geometry, extra])(x) == expected
    assert samediff.cnn.avg_pooling2d(x, 2, stride=2, padding=1, count_padding=extra) == expected


@pytest.mark.parametrize(
    ("kind", "extra", "name"),
    [("MAX", 0, "maxpool2d"), ("AVG", 1, "avgpool2d"), ("PNORM", 3, "pnormpool2d")],
)
def test_legacy_pooling_becomes_its_successor(kind, extra, name):
    geometry = Geometry(3, 2, 2, 1, 1, 0, 1, 2)
    found = LegacyPooling2D(*geometry, kind, extra).to_custom_op()
    assert found == make_op(name, [*geometry, extra])


def test_any_input_may_be_the_placeholder():
    graph = SameDiff()
    total = graph.constant("c", np.float32(1)) + graph.placeholder("x", ())
    assert total.producer.has_placeholder_inputs
