"""Graphs on which a shortcut of the compiler's would give another answer than the plain way."""

import numpy as np
import pytest
from backends.support import Meanwhile

import samediff
from samediff.backends.executable import prepare
from samediff.backends.options import Options
from samediff.core.errors import IndexRangeError, ShapeError
from samediff.graph.task import Task
from samediff.ops.control.conditional import build_if
from samediff.ops.control.loop import build_while
from samediff.ops.nn.convolution import Convolution
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.tensors.selection import PutAlongAxis, TakeAlongAxis


@pytest.fixture
def graph(backend):
    return samediff.SameDiff(backend=backend)


@pytest.mark.parametrize(
    "guarded",
    [
        lambda flag, x, body: build_if(flag, lambda: [body()], lambda: [x]),
        lambda flag, x, body: build_while(flag, [x], lambda _: [~flag, body()]),
    ],
    ids=["branch", "loop"],
)
def test_a_wrong_stored_index_matters_only_where_it_is_reached(guarded, graph):
    table, indices = graph.var("table", np.ones(300, "f4")), graph.constant("i", np.full(200, 700))
    flag, x = graph.placeholder("flag", (), "bool"), graph.placeholder("x", ())
    (y,) = guarded(flag, x, lambda: Gather(0)(table, indices).sum())

    assert y.eval({"flag": False, "x": 3.0}) == 3
    with pytest.raises(IndexRangeError):
        y.eval({"flag": True, "x": 3.0})


def test_a_stored_image_may_hold_nan(graph):
    image = np.ones((1, 32, 16, 16), "f4")
    image[0, 0, 0, 0] = np.nan
    y = graph.cnn.conv2d(graph.var("image", image), graph.var("w", np.ones((3, 3, 32, 32), "f4")))

    corner = y.sum((0, 1))[:2, :2].eval()

    np.testing.assert_array_equal(corner, [[np.nan, 9 * 32 * 32], [9 * 32 * 32] * 2])


def test_a_value_assigned_during_an_update_is_used_by_the_next(backend):
    graph = samediff.SameDiff()
    total, step = graph.var("total", np.zeros(3, "f4")), graph.var("step", np.ones(3, "f4"))
    x = graph.placeholder("x", (3,))
    run = prepare(Task((), ({total: total + step + Meanwhile()(x)},)), Options(backend))
    Meanwhile.actions.append(lambda: graph.assign_array(step, np.full(3, 10, "f4")))

    for number in range(2):
        run([np.zeros(3, "f4")], number)

    np.testing.assert_array_equal(total.value, [11, 11, 11])


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_subtracting_zero_gives_the_right_sign(zero, graph):
    x = np.array([0.0, -0.0], "f4")
    y = (graph.placeholder("x", (2,)) - zero).eval({"x": x})
    np.testing.assert_array_equal(np.signbit(y), np.signbit(x - zero))


@pytest.mark.parametrize(
    ("count", "shape", "then"),
    [
        (6, [4, 4], lambda y: y.reshape(-1)),
        (0, [2**32, 2**32], lambda y: y[2**20, :3]),  # the product wraps around to 0
    ],
)
def test_a_fed_shape_that_does_not_fit_is_refused(count, shape, then, graph):
    y = then(graph.placeholder("x", (None,)).reshape(graph.placeholder("shape", (2,), "int64")))
    with pytest.raises(ShapeError, match="do not fill"):
        y.eval({"x": np.ones(count), "shape": shape})


@pytest.mark.parametrize(
    ("length", "link", "count"),
    [(24, lambda x: x.reshape(6, 4).T, 60), (205, lambda x: x[1:], 200)],
    ids=["shuffles", "slices"],
)
def test_a_long_chain_of_views(length, link, count):
    expected = x = np.arange(length, dtype="f4")
    y = samediff.SameDiff().placeholder("x", (None,))
    for _ in range(count):
        y, expected = link(y), link(expected)
    np.testing.assert_array_equal(y.eval({"x": x}), expected)


def test_a_pyramid_of_poolings():
    graph, x = samediff.SameDiff(), np.random.default_rng(0).random((1, 3, 64, 64), "f4")
    y = graph.placeholder("x", [None] * 4)
    for _ in range(6):
        y = graph.cnn.max_pooling2d(y, kernel=(2, 2), stride=(2, 2))
    np.testing.assert_array_equal(y.eval({"x": x}), x.max((2, 3), keepdims=True))


def test_a_weight_may_have_a_name_that_the_compiler_uses(graph):
    x, axes = graph.placeholder("x", None), graph.placeholder("axes", (1,), "int64")
    y = graph.var("literal", np.float32([3])) + x.reshape(graph.tile(axes, axes))
    np.testing.assert_array_equal(y.eval({x: [1], axes: [1]}), [4])


def test_nothing_is_taken_along_an_empty_axis(graph):
    x = graph.placeholder("x", shape := (3, 0, 2, 0, 8))
    indices = graph.constant("indices", np.zeros((3, 1, 2, 0, 8), int))
    y = PutAlongAxis(1)(x, indices, -TakeAlongAxis(1)(x, indices))
    assert y.eval({x: np.ones(shape)}).shape == shape


def test_a_sum_of_no_terms_reads_nothing(graph, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    x = graph.placeholder("x", shape := (2, 0, 2, 4))
    y = Convolution(padding="same", groups=2)(x, graph.var("w", np.ones((2, 0, 3, 1), "f4")))
    np.testing.assert_array_equal(y.eval({x: np.ones(shape)}), np.zeros((2, 2, 2, 4)))


@pytest.mark.parametrize(("dtype", "power"), [("f4", 100), ("f8", 900)])
@pytest.mark.parametrize("count", [2, 40])
def test_a_product_survives_a_part_that_overflows(dtype, power, count, graph):
    large, small = [2.0**power] * count, [2.0**-power] * count
    rows = [[*large, *small, -3], [*small, *large, 5], [*large, *large, 0], [*large, *large, -1]]
    y = graph.placeholder("x", (4, 2 * count + 1), dtype).prod(1)
    np.testing.assert_allclose(y.eval({"x": np.array(rows, dtype)}), [-3, 5, 0, -np.inf], 1e-10)
