"""Each op against the loops of its formula: values, gradients and second derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.nd4j_parity import oracles
from ops.nd4j_parity.oracles import Geometry
from ops.nd4j_parity.running import assert_close, draw, pulled_back, run

from samediff import DynamicCustomOp, SameDiff, make_op
from samediff.ops import Col2im, Im2col, LegacyPooling2D, LocalResponseNormalization, Upsampling3d

# No two of an argument's values are equal, so that a swap of height and width shows.
GEOMETRIES = {
    "plain": Geometry(2, 3),
    "everything": Geometry(3, 2, 2, 3, 2, 1, 1, 2),
    "same-odd-padding": Geometry(2, 4, 1, 2, same=True),
    "same-dilated": Geometry(3, 2, 2, 1, dh=2, dw=3, same=True),
    "gaps-between-windows": Geometry(1, 2, 3, 4),
}
POOLINGS = [("MAX", 0), ("AVG", 0), ("AVG", 1), ("PNORM", 1), ("PNORM", 2), ("PNORM", 3)]
SUCCESSORS = {"MAX": "maxpool2d", "AVG": "avgpool2d", "PNORM": "pnormpool2d"}
IMAGES = (2, 3, 7, 9)


class Row(NamedTuple):
    op: DynamicCustomOp
    shape: tuple
    value: Callable
    gradient: Callable
    open_axes: tuple = (0, 1, 2, 3)

    def laid_out(self, op, order):
        """The same row for an op whose input and output have their axes in this order."""
        back = np.argsort(order)
        return Row(
            op,
            tuple(self.shape[axis] for axis in order),
            lambda x: self.value(x.transpose(back)).transpose(order),
            lambda x, g: self.gradient(x.transpose(back), g.transpose(back)).transpose(order),
            tuple(range(len(order))),
        )


def im2col(geometry, pad_value=0.0, shape=IMAGES):
    return Row(
        Im2col(*geometry, pad_value=pad_value),
        shape,
        lambda x: oracles.im2col(x, geometry, pad_value),
        lambda x, g: oracles.col2im(g, x.shape, geometry),
    )


def col2im(geometry):
    return Row(
        Col2im(*IMAGES[2:], *geometry[2:]),
        oracles.im2col(np.zeros(IMAGES), geometry).shape,
        lambda x: oracles.col2im(x, x.shape[:2] + IMAGES[2:], geometry),
        lambda x, g: oracles.im2col(g, geometry),
        open_axes=(0, 1),
    )


def pooling(geometry, kind, extra, shape=IMAGES):
    return Row(
        LegacyPooling2D(*geometry, kind, extra),
        shape,
        lambda x: oracles.pool(x, geometry, kind, extra),
        lambda x, g: oracles.pool_gradient(x, g, geometry, kind, extra),
    )


def successor(geometry, kind, extra, nhwc):
    op = make_op(SUCCESSORS[kind], [*geometry, extra, nhwc])
    return pooling(geometry, kind, extra).laid_out(op, (0, 2, 3, 1) if nhwc else (0, 1, 2, 3))


def lrn(depth, channels, beta, even=False):
    # A large alpha, since near the identity a wrong window could pass.
    constants = (depth, depth + even, 1.5, 2.0, beta)
    return Row(
        LocalResponseNormalization(depth=depth, bias=1.5, alpha=2.0, beta=beta, even=even),
        (2, 3, 2, channels),
        lambda x: oracles.lrn(x, *constants),
        lambda x, g: oracles.lrn_gradient(x, g, *constants),
    )


def upsampling(*scales):
    return Row(
        Upsampling3d(*scales, ncdhw=True),
        (2, 3, 2, 3, 4),
        lambda x: oracles.upsample(x, scales),
        lambda x, g: oracles.upsample_gradient(x, g, scales),
        open_axes=(0, 1, 2, 3, 4),
    )


EVERYTHING, SAME = GEOMETRIES["everything"], GEOMETRIES["same-odd-padding"]
ROWS = {
    **{f"im2col-{name}": im2col(geometry) for name, geometry in GEOMETRIES.items()},
    "im2col-pad-value": im2col(EVERYTHING, -7.5),
    "col2im-plain": col2im(GEOMETRIES["plain"]),
    "col2im-everything": col2im(EVERYTHING),
    **{f"{k}{extra}-everything": pooling(EVERYTHING, k, extra) for k, extra in POOLINGS},
    **{f"{k}{extra}-same": pooling(SAME, k, extra) for k, extra in POOLINGS[:3]},
    "PNORM2.5-same": pooling(SAME, "PNORM", 2.5),
    "maxpool2d-nhwc": successor(GEOMETRIES["same-dilated"], "MAX", 0, nhwc=True),
    "maxpool2d-gaps": successor(GEOMETRIES["gaps-between-windows"], "MAX", 0, nhwc=False),
    "avgpool2d-nhwc": successor(EVERYTHING, "AVG", 0, nhwc=True),
    "avgpool2d-counting-padding": successor(SAME, "AVG", 1, nhwc=False),
    "pnormpool2d-nhwc": successor(SAME, "PNORM", 4, nhwc=True),
    "lrn": lrn(2, 19, 0.75),
    "lrn-depth-0": lrn(0, 3, 0.5),
    "lrn-window-exceeds-channels": lrn(5, 3, 1.3),
    "lrn-even-window": lrn(1, 7, 0.5, even=True),
    "lrn-channels-first": (row := lrn(1, 6, 1)).laid_out(row.op.replace(axis=1), (0, 3, 1, 2)),
    "upsampling3d-ncdhw": upsampling(2, 1, 3),
    "upsampling3d-ndhwc": upsampling(1, 3, 2).laid_out(Upsampling3d(1, 3, 2), (0, 2, 3, 4, 1)),
}
every_row = pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)


@every_row
def test_eagerly(row):
    x = draw(*row.shape)
    expected = row.value(x)
    assert_close(row.op(x), expected)
    assert row.op.calculate_output_shape(x.shape) == [expected.shape]
    assert row.op.calculate_output_data_types(x.dtype) == [x.dtype]

    result = np.empty_like(expected)
    assert row.op(x, out=result) is result
    assert_close(result, expected)


@every_row
def test_value_and_gradient_in_float32(row, backend):
    x = draw(*row.shape).astype(np.float32)
    y = row.value(x.astype(float))
    g = draw(*y.shape, seed=1).astype(np.float32)
    graph = SameDiff(backend=backend)
    source = graph.placeholder("x", x.shape, x.dtype)
    result = row.op(source)
    (gradient,) = graph.grad((result * g).sum(), [source])

    found = graph.output({"x": x}, [result, gradient])

    assert result.shape == y.shape
    assert_close(found[result.name], y.astype(np.float32))
    expected = row.gradient(x.astype(float), g.astype(float))
    assert_close(found[gradient.name], expected.astype(np.float32))


@pytest.mark.parametrize("backend", ["reference", pytest.param("compiled", marks=pytest.mark.slow)])
@every_row
def test_two_derivatives_at_sizes_known_only_at_run_time(row, backend):
    """The loss is half the sum of squares, so that the linear ops have a curvature too."""
    graph = SameDiff(backend=backend)
    shape = [None if axis in row.open_axes else n for axis, n in enumerate(row.shape)]
    source, direction = (graph.placeholder(name, shape, "float64") for name in "xv")
    result = row.op(source)
    (first,) = graph.grad((result * result).sum() / 2, [source])
    (second,) = graph.grad((first * direction).sum(), [source])

    def gradient(x):
        return row.gradient(x, row.value(x))

    for growth in 0, -1:
        sizes = [n + growth * (axis in row.open_axes) for axis, n in enumerate(row.shape)]
        x, v, step = draw(*sizes), draw(*sizes, seed=1), 1e-6
        found = graph.output({"x": x, "v": v}, [result, first, second])

        assert_close(found[result.name], row.value(x))
        assert_close(found[first.name], gradient(x))
        curvature = (gradient(x + step * v) - gradient(x - step * v)) / (2 * step)
        np.testing.assert_allclose(found[second.name], curvature, 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("name", ["im2col-everything", "MAX0-same", "lrn", "upsampling3d-ndhwc"])
def test_an_empty_batch(name, backend):
    row = ROWS[name]
    x = np.zeros((0, *row.shape[1:]))
    assert_close(run(row.op, x, backend), row.value(x))
    assert_close(pulled_back(row.op, x, row.value(x), backend), x)


@pytest.mark.parametrize("name", ["AVG0-everything", "PNORM3-everything", "lrn"])
def test_float16_is_computed_in_float32(name, backend):
    row = ROWS[name]
    x = (draw(*row.shape) * 1e4).astype(np.float16)  # whose sums and squares overflow float16
    expected = row.value(x.astype(float)).astype(np.float16)
    np.testing.assert_allclose(run(row.op, x, backend), expected, 1e-3, 1e-3, strict=True)


@pytest.mark.parametrize("name", ["im2col-everything", "upsampling3d-ncdhw"])
@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool"])
def test_ops_that_only_copy_keep_any_type(name, dtype, backend):
    row = ROWS[name]
    x = (
        np.random.default_rng(0)
        .integers(0, 2 if dtype == "bool" else 2**62, row.shape)
        .astype(dtype)
    )
    np.testing.assert_array_equal(run(row.op, x, backend), row.value(x), strict=True)


def _geometries():
    kernel, stride, padding, dilation = (st.integers(*r) for r in ((1, 4), (1, 5), (0, 2), (1, 3)))
    pairs = [kernel, kernel, stride, stride, padding, padding, dilation, dilation]
    return st.builds(Geometry, *pairs, st.booleans())


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(_geometries(), st.integers(1, 9), st.integers(1, 9), st.sampled_from(POOLINGS))
def test_any_geometry(geometry, height, width, kind):
    shape = (1, 2, height, width)
    assume(min(geometry.pooled_shape(shape)) > 0)
    rows = [im2col(geometry, 3.0, shape)]
    if all(taps for _, taps in geometry.windows(shape)):
        rows.append(pooling(geometry, *kind, shape))
    x = draw(*shape)
    for row in rows:
        y = row.value(x)
        g = draw(*y.shape, seed=1)
        for backend in "reference", "compiled":
            assert_close(run(row.op, x, backend), y)
            assert_close(pulled_back(row.op, x, g, backend), row.gradient(x, g))


def test_im2col_is_torch_unfold():
    torch = pytest.importorskip("torch")
    x = draw(*IMAGES)
    expected = torch.nn.functional.unfold(torch.tensor(x), (3, 2), (1, 2), (2, 1), (2, 3)).numpy()
    assert_close(Im2col(*EVERYTHING)(x).reshape(expected.shape), expected)
