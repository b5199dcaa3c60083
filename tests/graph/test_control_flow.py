"""Each program is written once, and run both as plain Python on arrays and as a graph."""

import tracemalloc

import numpy as np
import onnxruntime
import pytest

from samediff import SameDiff, SameDiffError, SDVariable
from samediff.ops.control.conditional import build_if
from samediff.ops.primitives.contraction import Contract


class Python:
    """Control flow that runs at once."""

    concat = staticmethod(lambda parts, axis: np.concatenate(parts, axis))
    math = np

    def if_cond(self, condition, true_body, false_body):
        return true_body() if condition else false_body()

    def while_loop(self, state, cond, body):
        while cond(*state):
            state = body(*state)
        return state


def branch(g, x, w):
    a, b = g.if_cond(x.sum() > 0, lambda: (x * w, w), lambda: (g.math.sin(x), w * w))
    return a * b


def branches_of_two_shapes(g, x, w):
    return g.if_cond(x.sum() > 0, lambda: x[1:] * w[:-1], lambda: x * x)


def counted(g, x, w):
    return g.while_loop([0, x], lambda i, y: i < 4, lambda i, y: (i + 1, g.math.sin(y * w) + x))[1]


def until_large(g, x, w):
    def body(y, total):
        return y * (1.5 + w * w), total + y.sum()

    y, total = g.while_loop([x, x[0]], lambda y, _: (y * y).sum() < 30, body)
    return y * total


def never(g, x, w):
    return g.while_loop([x * w], lambda y: y.sum() > 1e9, lambda y: [y * y])[0]


def swapping(g, x, w):
    _, a, b, c = g.while_loop(
        [0, x, 0 * x, w], lambda i, *_: i < 3, lambda i, a, b, c: (i + 1, c * b + 1, a, w)
    )
    return a * b * c


def growing(g, x, w):
    def body(i, y):
        return i + 1, g.concat([y * w[0], g.math.sin(y[-2:])], 0)

    return g.while_loop([0, x], lambda i, y: i < 3, body)[1]


def nested(g, x, w):
    def inner(j, y):
        return j + 1, g.if_cond(y[j] > 0, lambda: g.math.cos(y * w), lambda: y * x + w)

    def outer(i, y):
        return i + 1, g.while_loop([0, y], lambda j, _: j <= i, inner)[1]

    return g.while_loop([0, x], lambda i, _: i < 3, outer)[1]


def loop_in_branch(g, x, w):
    return g.if_cond(x.sum() > 0, lambda: counted(g, x, w), lambda: until_large(g, w, x))


PROGRAMS = [branch, branches_of_two_shapes, counted, until_large, never, swapping, growing]
PROGRAMS += [nested, loop_in_branch]
W = np.array([0.7, -0.4, 0.9])
POINTS = [np.array([0.3, -0.2, 1.1]), np.array([-1.3, 0.6, -2.2])]


def differences(function, point, step):
    nudges = np.eye(len(point)) * step
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h in nudges])


@pytest.mark.parametrize("size", [3, pytest.param("n", marks=pytest.mark.slow)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_two_derivatives(program, size, backend):
    graph = SameDiff(backend=backend)
    x, w = graph.placeholder("x", [size], "float64"), graph.var("w", W)
    y = program(graph, x, w)
    dx, dw = graph.grad((y * y).sum(), [x, w])
    ddx, ddw = graph.grad((dx * W).sum(), [x, w])

    def loss(both):
        return np.square(program(Python(), both[:3], both[3:])).sum()

    for point in POINTS:
        value, *found = graph.output({x: point}, [y, dx, dw, ddx, ddw]).values()
        both = np.concatenate([point, W])
        second = differences(lambda p: differences(loss, p, 1e-4)[:3] @ W, both, 1e-4)
        np.testing.assert_allclose(value, program(Python(), point, W), 1e-12, strict=True)
        np.testing.assert_allclose(
            np.concatenate(found[:2]), differences(loss, both, 1e-6), 1e-6, 1e-6
        )
        np.testing.assert_allclose(np.concatenate(found[2:]), second, 1e-4, 1e-4)


def test_only_the_chosen_branch_runs(backend):
    graph = SameDiff(backend=backend)
    i, x = graph.placeholder("i", [], "int64"), graph.var("x", W)
    y = graph.if_cond(i < 3, lambda: graph.math.log(x[i] - 0.8), lambda: -1)
    assert y.eval({i: 7}) == -1
    assert graph.calculate_gradients({i: 7}, x, y)["x"].tolist() == [0, 0, 0]


def test_an_assigned_condition_turns_the_gradient_too(backend):
    graph = SameDiff(backend=backend)
    x, flag = graph.var("x", 3.0), graph.constant("flag", True)
    (slope,) = graph.grad(graph.if_cond(flag, lambda: x * x, lambda: -x), x)
    assert slope.eval() == 6
    flag.value = False
    assert slope.eval() == -1


def test_a_loop_of_constants_is_not_run_while_building(tmp_path):
    graph = SameDiff()
    graph.while_loop([graph.constant("start", 0.0)], lambda v: v < 3, lambda v: v + 1)
    graph.save(tmp_path / "loop.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "loop.onnx").run(None, {}) == [3]
    (endless,) = graph.while_loop([0], lambda i: i >= 0, lambda i: i)
    assert endless.shape == ()


def test_a_body_that_is_built_twice_makes_its_weights_once():
    graph = SameDiff(backend="reference")

    def body(y):
        return graph.concat([y, y[-1:].mul(graph.var("w", 2.0), name="last")], 0)

    (y,) = graph.while_loop([[1.0]], lambda y: y.dim(0) < graph.constant("limit", 4), body)
    assert [x.name for x in graph.variables if x.weight] == ["w", "limit"]
    assert y.eval().tolist() == [1, 2, 4, 8]
    assert graph.calculate_gradients({}, "w", y)["w"] == 1 + 4 + 12


def recurrence(graph):
    """The states of a recurrent layer over a fed sequence."""
    xs, w = graph.placeholder("xs", [None, 3], "float64"), graph.var("w", np.diag(W))

    def body(i, h, states):
        h = graph.math.tanh(h @ w + xs[i])
        return i + 1, h, states.write(i, h)

    start = [0, np.zeros(3), graph.tensor_array("float64", element_shape=[3])]
    return graph.while_loop(start, lambda i, *_: i < xs.dim(0), body)[2].stack()


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_loop_fills_a_tensor_array(steps, backend):
    graph = SameDiff(backend=backend)
    states, xs = recurrence(graph), np.sin(np.arange(3.0 * steps)).reshape(steps, 3)
    expected = np.zeros((steps + 1, 3))
    for i in range(steps):
        expected[i + 1] = np.tanh(expected[i] * W + xs[i])
    np.testing.assert_allclose(states.eval({"xs": xs}), expected[1:], strict=True)
    assert graph.check_gradients({"xs": xs}, loss=states)


def test_a_loops_gradient_is_linear_in_its_steps(count_calls):
    graph = SameDiff(backend="reference")
    (gradient,) = graph.grad(recurrence(graph), "w")

    def run(steps):
        gradient.eval({"xs": np.ones((steps, 3))})

    def peak_memory(steps):
        tracemalloc.start()
        run(steps)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    run(50), run(200)
    assert count_calls(run, 200) < 4.1 * count_calls(run, 50)
    assert peak_memory(200) < 4.5 * peak_memory(50)


ROWS = np.arange(6.0).reshape(3, 2)
ARRAYS = {
    "read": (lambda t, x: t.unstack(x).read(-1), ROWS[2]),
    "gather": (lambda t, x: t.unstack(x).gather([2, 0, 2]), ROWS[[2, 0, 2]]),
    "concat": (lambda t, x: t.unstack(x).concat(), ROWS.ravel()),
    "gap": (lambda t, x: t.write(2, x[1]).write(0, [1, 1]).stack(), [[1, 1], [0, 0], [2, 3]]),
    "overwrite": (lambda t, x: t.unstack(x).write(0, x[1] * x[2]).read(0), [8, 15]),
    "append": (lambda t, x: t.unstack(x).write(3, x[0]).stack(), ROWS[[0, 1, 2, 0]]),
    "scatter": (lambda t, x: t.scatter([3, 0, 1], x).stack(), [[2, 3], [4, 5], [0, 0], [0, 1]]),
    "from-the-end": (lambda t, x: t.write(0, x[0]).write(-1, x[1]).write(1, x[2]).read(0), [2, 3]),
    "size": (lambda t, x: t.write(4, x).size().cast_to("float64") * x[0, 1], 5),
    "branch": (
        lambda t, x: x.graph.if_cond(
            x.sum() > 0, lambda: t.write(1, x[2]), lambda: t.unstack(x)
        ).stack(),
        [[0, 0], [4, 5]],
    ),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_tensor_arrays(name, backend):
    graph, (build, expected) = SameDiff(backend=backend), ARRAYS[name]
    y = build(graph.tensor_array("float64"), graph.placeholder("x", [None, 2], "float64"))
    np.testing.assert_array_equal(y.eval({"x": ROWS}), expected)
    assert graph.check_gradients({"x": ROWS}, loss=y * y)


def leak(g, x):
    inside = []
    g.if_cond(x[0] > 0, lambda: inside.append(x * 2) or x, lambda: x)
    return inside[0] + x


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.if_cond(x > 0, lambda: x, lambda: x), r"one boolean, not \[3\]"),
        (lambda g, x: g.if_cond(x[0], lambda: x, lambda: x), "booleans, not float32"),
        (lambda g, x: g.if_cond(True, lambda: x, lambda: (x, x)), "has 1 values, but .* gives 2"),
        (lambda g, x: g.if_cond(True, lambda: x, lambda: x > 0), "if_cond: value 0.*cast_to"),
        (lambda g, x: g.if_cond(True, lambda: x, lambda: None), "`return` missing"),
        (lambda g, x: g.if_cond(True, x, x), "function"),
        (lambda g, x: g.while_loop([x], lambda y: y, lambda y: y), "booleans"),
        (lambda g, x: g.while_loop([x], lambda y: None, lambda y: y), "`return` missing"),
        (lambda g, x: g.while_loop([0], lambda i: i < 2, lambda i: i + 0.5, "L"), "'L': value 0"),
        (lambda g, x: g.while_loop([0, x], lambda *_: True, lambda i, y: y), "has 2 values"),
        (lambda g, x: g.while_loop([], lambda: True, lambda: ()), "at least one"),
        (lambda g, x: g.tensor_array("int32").write(0, x), "holds int32, but 'x'"),
        (lambda g, x: g.tensor_array().write([0, 1], x), "one index"),
        (lambda g, x: g.tensor_array().stack(), "nothing was written"),
        (lambda g, x: g.tensor_array(size=2).write(2, x).stack().eval({x: W}), "2"),
        (lambda g, x: g.tensor_array(size=2).write(2, x).read(2).eval({x: W}), "2"),
        (leak, "inside of a branch"),
    ],
)
def test_mistakes(mistake, message):
    graph = SameDiff(backend="reference")
    x = graph.placeholder("x", [3])
    with pytest.raises(SameDiffError, match=message):
        mistake(graph, x)
    assert graph.inputs == [x]
    assert isinstance(x + 1, SDVariable)


def test_the_gradient_of_branches_whose_shapes_differ(backend):
    graph = SameDiff(backend=backend)
    x, wide = graph.placeholder("x", (2,)), graph.placeholder("wide", (), "bool")
    column = x.reshape(2, 1)
    (y,) = build_if(wide, lambda: [column * np.ones(3, "f")], lambda: [column * x])
    weights = np.arange(12, dtype=np.float32).reshape(3, 4)

    found = graph.calculate_gradients(
        {"x": [1, 2], "wide": True}, ["x"], loss=Contract()(y, weights)
    )

    np.testing.assert_array_equal(found["x"], [weights.sum()] * 2)
