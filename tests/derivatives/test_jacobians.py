"""Jacobians, Hessians, forward mode, cotangents and per-example gradients."""

import numpy as np
import onnxruntime
import pytest
from derivatives.models import (
    DEQUANTISED,
    HIDDEN,
    MODELS,
    WEIGHTS,
    X,
    assert_close,
    normal,
    quantised_graph,
)

import samediff
from samediff.backends.executable import prepare
from samediff.backends.options import Options
from samediff.cli import main
from samediff.core.errors import ShapeError
from samediff.graph.task import Task

W = normal(3, 2)
ROWS = normal(4, 3, seed=1)


def dense(w=W, dtype="float32", shape=("batch", 3), **options):
    graph = samediff.SameDiff(**options)
    x = graph.placeholder("x", shape, dtype)
    return graph, x, graph.math.tanh(x @ graph.var("w", w, dtype=dtype), name="y")


def slopes(x, w=W):
    """The Jacobian of `dense` for each example."""
    return (1 - np.tanh(x @ w) ** 2)[:, :, None] * w.T


def whole(blocks):
    return np.einsum("ab,aij->aibj", np.eye(len(blocks), dtype=blocks.dtype), blocks)


@pytest.mark.parametrize(
    ("name", "backend"),
    [pytest.param("recurrent", "reference", marks=pytest.mark.slow), ("loop", "compiled")],
)
def test_each_derivative_matches_pytorch_here_and_exported(name, backend, tmp_path):
    torch = pytest.importorskip("torch")
    build, formula = MODELS[name]
    graph, x = build(backend=backend), torch.tensor(X)
    weights = [torch.tensor(w) for w in WEIGHTS[name].values()]
    dx, dy = normal(*X.shape, seed=7), normal(len(X), HIDDEN, seed=8)
    loss = (graph["y"] ** 2).sum()

    def model(x):
        return formula(torch, x, *weights)

    def example_loss(weights, example):
        return (formula(torch, example[None], *weights) ** 2).sum()

    func = torch.func
    by_example = func.vmap(func.grad(example_loss), (None, 0))(weights, x)
    expected = {
        graph.jacobian("y", "x"): func.jacrev(model)(x),
        graph.jacobian("y", "x", per_example=True): func.jacrev(model)(x).sum(2),
        graph.hessian(loss, "x"): func.jacrev(func.grad(lambda x: (model(x) ** 2).sum()))(x),
        graph.jvp(["y"], ["x"], [dx])[0]: (func.jacrev(model)(x) * torch.tensor(dx)).sum((2, 3, 4)),
        graph.grad("y", ["x"], cotangents=[dy])[0]: func.vjp(model, x)[1](torch.tensor(dy))[0],
        **dict(zip(graph.grad(loss, list(WEIGHTS[name]), per_example=True), by_example)),
    }
    graph.outputs = list(expected)
    graph.save(tmp_path / "derivatives.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "derivatives.onnx").run(None, {"x": X})

    for here, there, wanted in zip(graph.output({"x": X}).values(), exported, expected.values()):
        assert_close(here, wanted)
        assert_close(there, wanted)


@pytest.mark.parametrize("backend", ["reference", "compiled"])
@pytest.mark.parametrize("shape", [("batch", 3), None], ids=["dynamic", "unranked"])
@pytest.mark.parametrize("w", [W, normal(3, 20)], ids=["by-rows", "by-columns"])
def test_a_jacobian_serves_any_batch(w, shape, backend):
    graph, x, y = dense(w, shape=shape, backend=backend)
    both = [graph.jacobian(y, x), graph.jacobian(y, x, per_example=True)]

    for rows in (ROWS, ROWS[:1], ROWS[:0]):
        found, by_example = graph.output({"x": rows}, both).values()
        assert_close(found, whole(slopes(rows, w)))
        assert_close(by_example, slopes(rows, w))


def test_a_jacobian_has_its_shape_and_does_not_grow_with_its_rows():
    counts = []
    for batch in (2, 2000):
        graph, x, y = dense(shape=(batch, 3))
        assert graph.jacobian(y, x).shape == (batch, 2, batch, 3)
        assert graph.outputs == [y]
        counts.append(len(graph.nodes))
    assert counts[0] == counts[1]


def test_a_jacobian_can_be_differentiated():
    graph, x, y = dense(dtype="float64", backend="reference")
    assert graph.check_gradients({"x": ROWS}, loss=(graph.jacobian(y, x) ** 2).sum())


def test_a_half_precision_jacobian_is_rounded_once():
    graph, x, y = dense(dtype="float16")
    rows, w = (a.astype(np.float16).astype(np.float32) for a in (ROWS, W))
    found = graph.jacobian(y, x, per_example=True).eval({"x": rows})
    assert_close(found, slopes(rows, w).astype(np.float16), 1e-3)


def test_derivatives_cross_a_quantised_layer():
    graph = quantised_graph()
    both = [graph.jacobian("y", "x", per_example=True), *graph.jvp(["y"], ["x"], [ROWS])]
    found, moved = graph.output({"x": ROWS}, both).values()
    assert_close(found, np.broadcast_to(DEQUANTISED.T, (4, 16, 3)))
    assert_close(moved, ROWS @ DEQUANTISED)


@pytest.mark.parametrize("backend", ["reference", "compiled"])
def test_every_row_sees_the_mask_of_the_forward_pass(backend):
    graph = samediff.SameDiff()
    x = graph.placeholder("x", (32,))
    y = graph.nn.dropout(x, 0.5)
    task = Task((y, graph.jacobian(y, x), *graph.jvp([y], [x], [x])), training=True)

    mask, found, moved = prepare(task, Options(backend))([np.ones(32, np.float32)], 5)

    assert set(mask) == {0, 2}
    assert_close(found, np.diag(mask))
    assert_close(moved, mask)


def test_cotangents_may_be_fed_and_add_to_a_loss():
    graph, x, y = dense()
    (grad,) = graph.grad(x.sum(), [x], cotangents={y: graph.placeholder("dy", (None, 2))})
    dy = normal(4, 2)
    assert_close(grad.eval({"x": ROWS, "dy": dy}), 1 + np.einsum("bi,bij->bj", dy, slopes(ROWS)))
    with pytest.raises(ShapeError):
        grad.eval({"x": ROWS, "dy": dy[:1]})


def test_each_example_has_its_own_loss_and_labels():
    graph, x, y = dense()
    labels, scale = graph.placeholder("labels", (None, 2)), graph.placeholder("scale", (2,))
    grads = graph.grad((y * labels * scale).mean(), ["w", x], per_example=[x, labels])
    feeds = {"x": ROWS, "labels": normal(4, 2), "scale": np.float32([2, 2])}

    dw, dx = graph.output(feeds, grads).values()

    inner = (1 - np.tanh(ROWS @ W) ** 2) * feeds["labels"]
    assert_close(dw, ROWS[:, :, None] * inner[:, None])
    assert_close(dx, inner @ W.T)
    with pytest.raises(ShapeError):
        graph.output(feeds | {"labels": normal(5, 2)}, grads)


def test_derivatives_follow_an_edit_after_saving(tmp_path):
    graph, x, y = dense()
    graph.jacobian(y, x, per_example=True).sum(2, name="sums")
    graph.jvp([y], [x], [x])
    graph.grad(y, ["w"], per_example=True)
    graph.hessian(y, x)
    graph.save(tmp_path / "graph.samediff")
    graph, wider = samediff.load(tmp_path / "graph.samediff", backend="reference"), normal(3, 5)
    count = len(graph.nodes)

    graph["w"].value = wider

    sums, moved, dw = graph.output({"x": ROWS}, ["sums", "y-jvp", "w-grad"]).values()
    assert_close(sums, slopes(ROWS, wider).sum(2))
    assert_close(moved, np.einsum("bij,bj->bi", slopes(ROWS, wider), ROWS))
    assert_close(dw, ROWS[:, :, None] * (1 - np.tanh(ROWS @ wider) ** 2)[:, None])
    assert len(graph.nodes) == count


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.jacobian(g["y"].argmax(1), "x"), "only floats"),
        (lambda g: g.jacobian("y", "w", per_example=True), "no axis of examples"),
        (lambda g: g.jvp(["y"], ["x", "w"], [ROWS]), "one is needed for each"),
        (lambda g: g.jvp(["y"], ["w"], [W.T]), r"float32\[2, 3\]"),
        (lambda g: g.grad("y", "x", cotangents=[np.ones(2)]), r"float32\[2\]"),
    ],
)
def test_refusals_say_why(call, message):
    graph, *_ = dense()
    with pytest.raises(samediff.SameDiffError, match=message):
        call(graph)
    assert [x.name for x in graph.inputs] == ["x"]


@pytest.mark.parametrize("flags", [[], ["--per-example"]])
def test_convert_writes_a_jacobian(flags, tmp_path):
    source, target = tmp_path / "model.onnx", tmp_path / "jacobian.onnx"
    dense()[0].save(source)
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(source), str(target), "--jacobian", *flags])
    (found,) = onnxruntime.InferenceSession(target).run(["y-x-jacobian"], {"x": ROWS})
    assert_close(found, slopes(ROWS) if flags else whole(slopes(ROWS)))
