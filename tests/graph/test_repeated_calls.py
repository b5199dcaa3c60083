"""Calls that differ a little from earlier ones compile nothing, and leave nothing behind."""

import tracemalloc
import weakref

import numpy as np
import pytest

import samediff
from samediff.backends import cpu
from samediff.facade import programs

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((2, 4, 4), np.float32)
FEEDS = {"x": X}


@pytest.fixture
def loaded(monkeypatch):
    """A weak reference to each program that is loaded."""
    made, load = [], cpu.Loaded

    def counted(*arguments):
        made.append(weakref.ref(program := load(*arguments)))
        return program

    monkeypatch.setattr(cpu, "Loaded", counted)
    return made


@pytest.fixture
def graph():
    graph = samediff.SameDiff(threads=1)
    graph.placeholder("x", ("n", 4)).mmul(graph.var("w", W), name="y")
    return graph


def gradient(graph, loss):
    return graph.calculate_gradients(FEEDS, ["x"], loss=loss)["x"]


def test_a_loss_written_in_each_call_is_compiled_once_and_does_not_pile_up(graph, loaded):
    counts = []
    for _ in range(30):
        found = gradient(graph, graph["y"].max(1))
        np.testing.assert_allclose(found, W.T[(X @ W).argmax(1)], rtol=1e-6)
        counts.append(len(graph.nodes))
    assert len(loaded) == 1
    assert counts[-1] == counts[15]


def test_the_numbers_in_such_a_loss_may_change(graph, loaded):
    for step in range(12):
        column, target = step % 4, RNG.standard_normal(4, np.float32)
        found = gradient(graph, (graph["y"][:, column] - target) ** 2)
        expected = np.outer(2 * (X @ W[:, column] - target), W[:, column])
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert len(loaded) == 2


def test_numbers_that_decide_shapes_are_not_mixed_up(graph):
    for rows in (2, 8, 2):
        found = gradient(graph, graph["y"].reshape(rows, -1)[0])
        np.testing.assert_allclose(found, (np.arange(16) < 16 // rows).reshape(4, 4) @ W.T, 1e-5)


def test_an_old_loss_can_still_be_used(graph):
    losses = []
    for factor in range(20):
        losses.append((graph["y"] * factor).sum(name="named" if factor == 3 else None))
        gradient(graph, losses[-1])
    for factor, loss in enumerate(losses):
        np.testing.assert_allclose((loss + 1).eval(FEEDS), factor * (X @ W).sum() + 1, 1e-5)
        assert graph.dup()[loss.name].type == loss.type
    assert graph["named"] is losses[3]


def test_only_the_latest_programs_are_kept(graph, loaded, monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 3)
    for count in range(2, 8):
        graph.output(FEEDS, ["y"])
        graph.output(FEEDS, ["y"] * count)
    assert [program() is not None for program in loaded] == [True, *[False] * 4, True, True]


@pytest.mark.parametrize(
    ("first", "build", "expected"),
    [
        pytest.param(X[0], lambda y, c: y + c, lambda y, c: y + c, id="bias"),
        pytest.param(
            np.float32(0), lambda y, c: y * (c + 1), lambda y, c: y * (c + 1), id="folded"
        ),
        pytest.param(np.float32(1), lambda y, c: y**c, lambda y, c: y**c, id="exponent"),
        pytest.param(np.int64(0), lambda y, c: y[:, c], lambda y, c: y[:, c], id="index"),
    ],
)
def test_new_values_of_a_small_constant_share_a_program(graph, loaded, first, build, expected):
    y = build(graph["y"], constant := graph.constant("c", first))
    for step in range(4):
        constant.value = value = first + step
        np.testing.assert_allclose(y.eval(FEEDS), expected(X @ W, value), rtol=1e-5)
    assert len(loaded) == 2


def test_gradients_and_saved_files_follow_a_small_constant(graph, tmp_path):
    graph.outputs = [graph["y"].pow(power := graph.constant("c", 1.0, "float32"), name="z")]
    (symbolic,) = graph.grad("z", ["x"])
    for value in (1, 2, 3, 2):
        power.value, expected = value, (value * (X @ W) ** (value - 1)) @ W.T
        for found in (gradient(graph, "z"), symbolic.eval(FEEDS)):
            np.testing.assert_allclose(found, expected, rtol=1e-4)
    for name in ("m.onnx", "m.samediff"):
        graph.save(tmp_path / name)
        found = samediff.load(tmp_path / name).output(FEEDS)["z"]
        np.testing.assert_allclose(found, (X @ W) ** 2, rtol=1e-5)


def test_a_constant_that_is_a_shape_stays_known(graph):
    y = graph["w"].reshape(sizes := graph.constant("sizes", [2, 8]))
    for shape in ((2, 8), (8, 2), (16, 1)):
        sizes.value = shape
        assert y.shape == y.eval().shape == shape


def test_few_programs_keep_large_working_memory(graph):
    wide = graph["y"] @ graph.var("wide", np.ones((4, 1024), np.float32))
    y = wide @ graph.var("narrow", np.ones((1024, 4), np.float32))
    feeds, wide_bytes = {"x": np.ones((4096, 4), np.float32)}, 2**24
    y.eval(feeds)
    tracemalloc.start()
    try:
        for count in range(2, 9):
            found = graph.output(feeds, [y] * count)[y.name]
            np.testing.assert_allclose(found, 1024 * W.sum(), rtol=1e-4)
        assert 3 * wide_bytes < tracemalloc.get_traced_memory()[0] < 4 * wide_bytes
    finally:
        tracemalloc.stop()


def test_feeds_of_new_sizes_are_checked_as_the_first_were():
    graph = samediff.SameDiff()
    x, y = graph.placeholder("x", ("n", 2)), graph.placeholder("y", ("n", "m"))
    graph.outputs = [total := x.sum(1, keepdims=True) * y]
    kept = []
    for n, m in [(3, 4), (5, 1), (200, 200), (201, 200), (202, 200), (0, 2)]:
        feeds = {"x": np.ones((n, 2), "f4"), "y": np.full((n, m), n, "f4")}
        kept.append((graph.output(feeds)[total.name], 2 * feeds["y"]))
    for found, expected in kept:
        np.testing.assert_array_equal(found, expected, strict=True)
    for shapes in [((6, 2), (7, 4)), ((6, 3), (6, 4)), ((6, 2, 6), (4,))]:
        with pytest.raises(samediff.SameDiffError, match="feed"):
            graph.output({name: np.ones(shape, "f4") for name, shape in zip("xy", shapes)})
