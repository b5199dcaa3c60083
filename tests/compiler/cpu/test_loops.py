"""Loop kernels against the reference, at sizes that miss their vectors and tiles."""

import numpy as np
import pytest

import samediff
from samediff.ops import Im2col, LocalResponseNormalization, Upsampling3d
from samediff.ops.nn.normalization import InstanceNorm
from samediff.ops.nn.pooling import AveragePool, MaxPool, NormPool
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.reductions import CumProd, CumSum


def assert_agree(function, shape, *, is_open=False, dtype="float32", gradient=False):
    """With `is_open`, sizes are known only at run time, and the same code also meets small ones."""
    rng, graphs = np.random.default_rng(0), {}
    for backend in ("compiled", "reference"):
        graph = graphs[backend] = samediff.SameDiff(backend=backend, threads=2)
        x = graph.placeholder("x", tuple("abcde")[: len(shape)] if is_open else shape, dtype)
        y = function(x)
        graph.outputs = [y, *(graph.grad(y * y, [x]) if gradient else [])]
    for sizes in [shape, tuple(min(size, 5) for size in shape)][: 1 + is_open]:
        feeds = {"x": (3 * rng.standard_normal(sizes)).astype(dtype)}
        found, expected = (graph.output(feeds).values() for graph in graphs.values())
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(
                a, b, rtol=3e-5, atol=3e-6 * np.abs(b).max(initial=0), strict=True
            )


WINDOWS = {
    "max-overlapping": (MaxPool((3, 3), (2, 2), pads=(1, 1, 1, 1)), (2, 3, 9, 39)),
    "max-20-channels": (MaxPool((2, 2), (2, 2), channels_last=True), (2, 7, 6, 20)),
    "max-3-channels": (MaxPool((2, 2), channels_last=True), (2, 6, 13, 3)),
    "average-dilated": (AveragePool((2, 3), (1, 2), (2, 2), (1, 2, 0, 1)), (2, 2, 5, 37)),
    "average-wide": (AveragePool((7, 9), pads=(3, 4, 3, 4)), (1, 3, 8, 21)),
    "norm-padded": (NormPool((3,), (3,), pads=(2, 1)), (2, 3, 50)),
    "lrn": (LocalResponseNormalization(depth=2, beta=0.75), (5, 3, 19)),
    "im2col": (Im2col(3, 3, 1, 1, 1, 1, pad_value=7), (2, 2, 5, 11)),
    "im2col-turned": (Im2col(2, 3, 1, 2, 1, 1, data_format="NHWC"), (2, 5, 19, 11)),
    "upsampling": (Upsampling3d(1, 2, 3, ncdhw=True), (1, 2, 2, 3, 13)),
}


@pytest.mark.usefixtures("cpu_level")
@pytest.mark.parametrize("is_open", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("op", "shape"), WINDOWS.values(), ids=WINDOWS)
def test_windows_and_their_gradients(op, shape, is_open):
    assert_agree(op, shape, is_open=is_open, gradient=True)


@pytest.mark.usefixtures("cpu_level")
@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "is_open"),
    [
        ((67, 131), (1, 0), "float32", False),
        ((130, 70), (1, 0), "float32", True),
        ((2, 3, 1371), (0, 2, 1), "float32", False),
        ((7, 2, 19), (1, 2, 0), "float32", False),
        ((5, 3, 19), (2, 1, 0), "float32", False),
        ((0, 3, 19), (2, 1, 0), "float32", False),
        ((9, 2, 600), (2, 1, 0), "float64", False),
        ((13, 21), (1, 0), "float16", False),
        ((13, 21), (1, 0), "int8", True),
        ((13, 21), (1, 0), "bool", False),
    ],
)
def test_transposes(shape, axes, dtype, is_open):
    assert_agree(lambda x: x.permute(axes), shape, is_open=is_open, dtype=dtype)


@pytest.mark.usefixtures("cpu_level")
@pytest.mark.parametrize("size", [2, 3, 5, 9, 17, 50, 2731, 8195])
def test_rows_that_end_within_a_vector(size):
    assert_agree(lambda x: x.graph.math.tanh(x[1:] - x[:1]), (3, size))


@pytest.mark.parametrize("reduction", ["mean", "max"])
@pytest.mark.parametrize(
    ("shape", "axes", "is_open"),
    [
        ((9, 11, 13, 50), (0, 1, 2), False),
        ((9, 20, 35, 7), (0, 2, 3), True),
        ((1, 1155, 37), (0, 1), False),
        ((1031, 37), (0,), False),
        ((407, 29, 3), (0, 2), False),
    ],
)
def test_long_reductions_down_columns(reduction, shape, axes, is_open):
    assert_agree(lambda x: getattr(x, reduction)(axes), shape, is_open=is_open)


@pytest.mark.parametrize("groups", [2, 4, 5], ids=["even", "pairs", "across-channels"])
def test_a_group_norm_written_as_an_instance_norm(groups):
    def normalised(x):
        images, gain = x.permute(0, 3, 1, 2), x[0, 0, 0, :groups]
        y = InstanceNorm()(images.reshape(2, groups, -1), gain, gain * 2)
        return y.reshape(images.sizes) + images

    assert_agree(normalised, (2, 3, 5, 8), gradient=True)


@pytest.mark.usefixtures("cpu_level")
@pytest.mark.parametrize("shape", [(35, 1029), (2, 37, 19, 3), (69, 17, 3, 3)])
def test_one_operand_in_another_layout(shape):
    def turned(x):
        return x.reshape(shape[::-1]).permute(range(x.ndim)[::-1])

    assert_agree(lambda x: x + turned(x[::-1] if len(shape) == 2 else x), shape)


@pytest.mark.parametrize(
    ("function", "is_open"),
    [
        (lambda x: x.permute(1, 0, 2).reshape(x.dim(1), -1), False),
        (lambda x: x.permute(1, 0, 2).reshape(x.dim(1), -1).sum(1), False),
        (lambda x: x.permute(1, 0, 2).reshape(-1, 7)[:, 1:], False),
        (lambda x: x.graph.nn.softmax(x.permute(1, 0, 2).reshape(x.dim(1), -1)), False),
        (lambda x: x.permute(1, 0, 2), False),
        (lambda x: x.permute(1, 0, 2), True),
    ],
    ids=["heads", "summed", "regrouped", "softmax", "panels", "open-panels"],
)
def test_rows_that_are_put_together_from_runs(function, is_open):
    assert_agree(function, (37, 5, 21), is_open=is_open)


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "is_open"),
    [
        (CumSum(axis=0), (37, 1, 1013), "float32", False),
        (CumSum(True, True, axis=1), (5, 7, 19), "float32", True),
        (CumSum(True, axis=-1), (701, 37), "int64", False),
        (CumSum(reverse=True, axis=1), (37, 1), "int8", False),
        (CumProd(True, axis=2), (3, 11, 9), "float64", False),
        (CumSum(axis=1), (3, 500), "float16", False),
    ],
)
def test_running_totals(op, shape, dtype, is_open, cpu_level):
    assert_agree(lambda x: op(x + x), shape, is_open=is_open, dtype=dtype)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_gradient_of_a_gather_from_another_layout(axis, cpu_level):
    indices = np.random.default_rng(0).integers(-5, 5, 43)
    assert_agree(lambda x: Gather(axis)(x.permute(2, 0, 1), indices), (37, 29, 19), gradient=True)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("count", [None, 3])
def test_the_gradient_of_a_pick_from_each_row(count, is_open):
    def picked(x):
        best = x.argmax(1)
        indices = best if count is None else best.expand_dims(1).broadcast_to([x.dim(0), count])
        return Gather(1, batch_axes=1)(x, indices)

    assert_agree(picked, (37, 10), is_open=is_open, gradient=True)
