import itertools
import math

import numpy as np
import pytest
import scipy.special
from compiler.levels import LEVELS, use_level
from compiler.oracles import convolved

import samediff
from samediff.compiler.llvm.linking import compiled_count
from samediff.ops.nn.convolution import Convolution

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


def test_a_tile_three_vectors_wide_with_a_long_epilogue(cpu_level):
    graph = samediff.SameDiff(threads=2)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(16, 20), (20, 48)])
    y = graph.math.tanh(graph.placeholder("x", x.shape) @ graph.var("w", w))
    assert_close(y.eval({"x": x}), np.tanh(x.astype(np.float64) @ w))


# The input, the weights, the stride, the dilation, the padding, and the generator that must run,
# if that is the same at every width of vector.
CONVOLUTIONS = [
    pytest.param((2, 3, 19, 23), (20, 3, 7, 5), 2, 1, 3, "contraction", id="first-layer"),
    pytest.param((3, 70, 5, 7), (41, 70, 1, 1), 1, 1, 0, "contraction", id="pointwise"),
    pytest.param((1, 200, 9, 9), (17, 200, 3, 3), 2, 1, 1, "contraction", id="several-chunks"),
    pytest.param((2, 12, 30), (18, 4, 3), 1, 3, 2, "contraction", id="grouped-dilated-1d"),
    pytest.param((2, 43, 9, 10), (43, 1, 3, 3), 2, 1, 1, "depthwise", id="depthwise"),
    pytest.param((3, 19, 7, 21), (38, 1, 3, 9), 1, 2, 4, "depthwise", id="depthwise-multiplied"),
    pytest.param((2, 17, 301), (17, 1, 31), 3, 1, 15, "depthwise", id="depthwise-1d"),
    pytest.param((1, 16, 4, 5, 6), (16, 1, 3, 3, 3), 1, 1, 1, "depthwise", id="depthwise-3d"),
    pytest.param((2, 16, 14, 23), (16, 1, 5, 5), 2, 2, 3, "depthwise", id="depthwise-gaps"),
    pytest.param((1, 16, 7, 8, 20), (16, 1, 2, 3, 2), 3, 1, 0, "depthwise", id="depthwise-skips"),
    pytest.param((2, 32, 9, 19), (2, 32, 3, 9), 2, 1, 1, "depthwise", id="narrow-strided"),
    pytest.param((2, 48, 11, 21), (1, 48, 3, 3), 1, 2, 2, "depthwise", id="narrow-to-one"),
    pytest.param((2, 19, 7, 9), (2, 19, 1, 1), 1, 1, 0, "contraction", id="narrow-pointwise"),
    pytest.param((2, 22, 9, 19), (22, 2, 3, 9), 1, 2, 4, "depthwise", id="groups-of-two"),
    pytest.param((2, 20, 11, 21), (20, 4, 3, 3), 2, 1, 1, None, id="groups-of-four"),
    pytest.param((2, 24, 9, 23), (4, 12, 3, 5), 1, 2, 3, "contraction", id="to-two-channels"),
    pytest.param((3, 33, 41), (3, 33, 7), 1, 1, 0, "contraction", id="to-three-channels-1d"),
    pytest.param((6, 1, 29, 30), (20, 1, 5, 5), 1, 1, 0, "contraction", id="long-sum-in-parts"),
    pytest.param((2, 70, 31, 29), (67, 70, 3, 3), 1, 3, 3, "winograd", id="winograd-dilated"),
    pytest.param((9, 70, 29, 30), (50, 70, 3, 3), 1, 1, 1, "winograd", id="winograd-in-parts"),
    pytest.param((2, 40, 23, 26), (41, 40, 7, 4), 1, 1, 3, "winograd", id="winograd-long-filter"),
    pytest.param((2, 50, 22, 27), (44, 50, 3, 3), 1, 1, 1, "winograd", id="winograd"),
    pytest.param((1, 96, 21, 18), (80, 48, 5, 5), 1, 1, 1, "winograd", id="winograd-grouped-5x5"),
    pytest.param((5, 140, 15, 16), (104, 140, 3, 3), 1, 1, 1, "winograd", id="winograd-gradient"),
    pytest.param((2, 3, 95, 90), (70, 3, 11, 11), 4, 1, 2, "winograd", id="winograd-strided"),
    pytest.param((2, 20, 301), (80, 10, 15), 3, 1, 0, "winograd", id="winograd-strided-1d"),
    pytest.param((2, 32, 41, 43), (64, 32, 4, 4), 2, 1, 1, "winograd", id="winograd-strided-4x4"),
    pytest.param((1, 64, 203), (72, 64, 3), 1, 1, 2, "winograd", id="winograd-1d"),
    pytest.param((1, 16, 15, 12, 14), (19, 16, 3, 3, 3), 1, 1, 1, "winograd", id="winograd-3d"),
]


@pytest.mark.parametrize(("shape", "filters", "stride", "dilation", "pad", "kind"), CONVOLUTIONS)
def test_convolution_and_its_gradients(
    shape, filters, stride, dilation, pad, kind, cpu_level, monkeypatch
):
    monkeypatch.setenv("SAMEDIFF_CHECK", str(int(math.prod(shape) < 30_000)))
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
    assert kind in {None, *(step.kind for step in plan.kernels)}
    assert not plan.host_steps

    # A convolution is linear in each operand, so a gradient's product with any direction is known.
    cotangent = rng.standard_normal(expected.shape)
    found = graph.calculate_gradients({"x": x}, ["x", "w"], cotangents={y: cotangent})
    dx, dw = rng.standard_normal(shape), rng.standard_normal(filters)
    for name, direction, moved in (("x", dx, (dx, w)), ("w", dw, (x, dw))):
        wanted = (convolved(*moved, *geometry, groups) * cotangent).sum()
        assert abs((found[name] * direction).sum() - wanted) < 2e-5 * np.linalg.norm(found[name])


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("channels", "filters"),
    [
        (24, (24, 8, 2, 3)),
        (18, (18, 2, 2, 3)),
        (17, (7, 17, 2, 3)),
        (17, (2, 17, 2, 3)),
        (16, (2, 16, 2, 3)),
    ],
    ids=[
        "groups-of-eight",
        "groups-of-two",
        "to-seven-channels",
        "to-two-channels",
        "whole-vectors",
    ],
)
def test_one_program_convolves_few_channels_at_any_size(channels, filters, level, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    use_level(level, monkeypatch)
    geometry, groups = ((1, 1), (1, 2), (0, 3, 1, 1)), channels // filters[1]
    w = rng.standard_normal(filters, dtype=np.float32)
    graph = samediff.SameDiff(threads=2)
    y = Convolution(*geometry, groups=groups)(graph.placeholder("x", ("n", channels, "h", "w")), w)
    counts = set()
    for batch, *sizes in [(2, 3, 19), (1, 1, 1), (0, 2, 5), (1, 2, 8)]:
        x = rng.standard_normal((batch, channels, *sizes), dtype=np.float32)
        x[:1, 5, -1, -1], x[1:, 9, 0, 0] = np.nan, np.inf
        np.testing.assert_allclose(y.eval({"x": x}), convolved(x, w, *geometry, groups), atol=1e-4)
        counts.add(compiled_count())
    assert len(counts) == 1


@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 4, 3, 0)])
def test_one_program_gives_a_strided_depthwise_gradient_at_any_size(pads, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    w, graphs, gradients = rng.standard_normal((17, 1, 3, 3), dtype=np.float32), [], []
    for backend in "reference", "compiled":
        graph = samediff.SameDiff(backend=backend, threads=2)
        x = graph.placeholder("x", ("n", 17, "h", "w"))
        y = Convolution((2, 2), pads=pads, groups=17)(x, w)
        gradients += graph.grad((y * y).sum(), [x])
        graphs.append(graph)
    for batch, *sizes in [(1, 1, 1), (0, 2, 5), (1, 4, 8), (2, 7, 19)]:
        feeds = {"x": rng.standard_normal((batch, 17, *sizes), dtype=np.float32)}
        feeds["x"][:1, 5, -1, -1] = np.nan
        expected, found = (dx.eval(feeds) for dx in gradients)
        np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)
    assert [step.kind for step in graph.explain(feeds, gradients[1:]).kernels].count(
        "depthwise"
    ) == 2


def test_a_wide_dilation_to_few_channels_takes_no_extra_products():
    x, w = np.ones((1, 32, 9, 9), np.float32), np.ones((2, 32, 3, 3), np.float32)
    graph = samediff.SameDiff()
    Convolution(dilations=(24, 24), pads=(24,) * 4)(graph.placeholder("x", x.shape), w)
    assert sum(step.multiply_adds for step in graph.explain({"x": x}).kernels) == 81 * w.size


def test_products_of_bytes_are_exact(cpu_level, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    graph = samediff.SameDiff(threads=2)
    a, b = graph.placeholder("a", (None, None), "uint8"), graph.placeholder("b", (None, 37), "int8")
    y = (a.cast_to("int32") - 131) @ b.cast_to("int32")
    for rows, depth in itertools.product([1, 7, 73], [0, 1, 2, 1101]):
        left = rng.integers(256, size=(rows, depth), dtype=np.uint8)
        right = rng.integers(-128, 128, (depth, 37), np.int8)
        expected = (left.astype(np.int64) - 131) @ right
        np.testing.assert_array_equal(y.eval({"a": left, "b": right}), expected)


@pytest.mark.parametrize("precision", ["bfloat16_3x", "bfloat16"])
def test_without_matrix_units_every_precision_is_float32(precision):
    x, w = (rng.standard_normal(shape, dtype=np.float32) for shape in ((33, 70), (70, 41)))
    graphs = samediff.SameDiff(precision=precision), samediff.SameDiff()
    asked, usual = ((graph.placeholder("x", x.shape) @ w).eval({"x": x}) for graph in graphs)
    np.testing.assert_array_equal(asked, usual)


def test_the_thread_count_changes_no_bit():
    x, w = (rng.standard_normal(s, dtype=np.float32) for s in ((3, 64, 14, 14), (96, 64, 3, 3)))
    results = []
    for threads in (1, 2, 5):
        graph = samediff.SameDiff(threads=threads)
        y = Convolution()(graph.placeholder("x", x.shape), graph.var("w", w))
        results.append(graph.calculate_gradients({"x": x}, ["x", "w"], loss=(y * y).mean()))
    for result in results[1:]:
        np.testing.assert_equal(result, results[0])


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("columns", [5, 20, 50, 96])
def test_a_short_sum_with_any_number_of_rows(activation, columns, cpu_level, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    w, bias = (rng.standard_normal(shape, dtype=np.float32) for shape in ((27, columns), columns))
    graph = samediff.SameDiff(threads=2)
    x, skip = graph.placeholder("x", ("rows", 27)), graph.placeholder("skip", ("rows", columns))
    y = getattr(graph.nn, activation)(x @ w + bias + skip)
    for rows in (0, 1, 5, 6, 7, 200):
        a, b = (rng.standard_normal((rows, n), dtype=np.float32) for n in (27, columns))
        z = a.astype(np.float64) @ w + bias + b
        expected = z * (z > 0 if activation == "relu" else scipy.special.ndtr(z))
        assert_close(y.eval({"x": a, "skip": b}), expected)


@pytest.mark.parametrize("open_sizes", [False, True])
def test_a_nan_reaches_only_the_depthwise_taps_that_read_it(open_sizes):
    x, dy = np.ones((1, 16, 5, 13), np.float32), np.ones((1, 16, 3, 11), np.float32)
    x[0, 3, 2, 12] = np.nan
    graph = samediff.SameDiff()
    images = graph.placeholder("x", (None, 16, None, None) if open_sizes else x.shape)
    y = Convolution(groups=16)(images, graph.var("w", np.ones((16, 1, 3, 3), np.float32)))

    found = graph.calculate_gradients({"x": x}, ["w"], cotangents={y: dy})["w"]

    expected = np.full((16, 1, 3, 3), 33.0)
    expected[3, 0, :, 2] = np.nan
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("length", [1_000_000, "length"])
@pytest.mark.parametrize("rows", [3, 12])
def test_a_sum_of_a_million_products_keeps_its_digits(rows, length):
    graph = samediff.SameDiff()
    x = graph.placeholder("x", (1, rows, length))
    gram = (x @ x.permute([0, 2, 1])).eval({"x": np.full((1, rows, 1_000_000), 0.1, np.float32)})
    np.testing.assert_allclose(gram, 1e4, rtol=1e-4)


def test_a_depthwise_gradient_over_millions_of_pixels_keeps_its_digits():
    x = np.full((1, 2_000_000, 16), 0.1, np.float32)
    graph = samediff.SameDiff()
    w = graph.var("w", np.ones((16, 1, 2), np.float32))
    y = Convolution(groups=16, channels_last=True)(graph.placeholder("x", x.shape), w)
    np.testing.assert_allclose(graph.calculate_gradients({"x": x}, ["w"], y)["w"], 2e5, rtol=1e-4)
