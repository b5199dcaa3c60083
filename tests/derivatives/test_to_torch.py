"""`graph.to_torch()`, judged by the same models written in PyTorch."""

import copy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from derivatives.models import (
    DEQUANTISED,
    MODELS,
    WEIGHTS,
    X,
    assert_close,
    normal,
    quantised_graph,
)

import samediff
from samediff.compiler.cpu.backend import CpuBackend
from samediff.compiler.cpu.target import current_target
from samediff.compiler.ir.ops import Loop
from samediff.compiler.passes.lowering import lower
from samediff.graph.graph import nodes_needed_for

torch = pytest.importorskip("torch")

ROWS, W = normal(4, 3, seed=1), normal(3, 2)


def leaf(array):
    return torch.tensor(array, requires_grad=True)


def dense(name="fc.weight", dtype="float32", **options):
    graph = samediff.SameDiff(**options)
    x = graph.placeholder("x", ("batch", 3), dtype)
    graph.math.tanh(x @ graph.var(name, W, dtype=dtype), name="y")
    graph.outputs = ["y"]
    return graph


@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_pytorch_at_any_length(name):
    build, formula = MODELS[name]
    module = build().to_torch()
    assert [key for key, _ in module.named_parameters()] == list(WEIGHTS[name])

    for batch in (X, X[:2, :1]):
        x, weights = leaf(batch), list(map(leaf, WEIGHTS[name].values()))
        found, expected = module(x), formula(torch, x, *weights)
        assert_close(found, expected)
        ours = torch.autograd.grad((found**2).sum(), [x, *module.parameters()])
        for a, b in zip(ours, torch.autograd.grad((expected**2).sum(), [x, *weights])):
            assert_close(a, b)


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_penalty_matches_pytorch(name):
    build, formula = MODELS[name]
    module = build(backend="reference").to_torch()
    x, weights = leaf(X), list(map(leaf, WEIGHTS[name].values()))

    def penalty(y):
        return (torch.autograd.grad((y**2).sum(), x, create_graph=True)[0] ** 2).sum()

    ours = torch.autograd.grad(penalty(module(x)), list(module.parameters()))
    for a, b in zip(ours, torch.autograd.grad(penalty(formula(torch, x, *weights)), weights)):
        assert_close(a, b)


def test_the_backward_pass_runs_no_loop_of_the_forward_pass_again():
    y = MODELS["loop"][0]().to_torch()(leaf(X))
    backward = y.grad_fn.call.passes.backward
    task = backward._program[0].task
    region = lower(task, {x: x.type for x in task.inputs}, CpuBackend(current_target()))
    assert sum(isinstance(node.op, Loop) for node in nodes_needed_for(region.results)) == 1


def test_an_optimizer_trains_the_graph_itself(tmp_path):
    graph, x, w = dense(), torch.tensor(ROWS), leaf(W)
    graph.output({"x": ROWS})  # which packs the weight
    module = graph.to_torch()
    for model, parameter in [(module, module.fc.weight), (lambda x: torch.tanh(x @ w), w)]:
        optimizer = torch.optim.Adam([parameter], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    graph.save(tmp_path / "tuned.onnx")

    expected = torch.tanh(x @ w)
    assert_close(graph.output({"x": ROWS})["y"], expected)
    session = onnxruntime.InferenceSession(tmp_path / "tuned.onnx")
    assert_close(session.run(None, {"x": ROWS})[0], expected)


def test_each_side_sees_every_change_by_the_other():
    graph = dense()
    module, x = graph.to_torch(), torch.tensor(ROWS)
    twin = copy.deepcopy(module)

    def assert_both_have(w):
        assert_close(graph.output({"x": ROWS})["y"], np.tanh(ROWS @ w))
        assert_close(module(x), np.tanh(ROWS @ w))

    assert_both_have(W)
    module.fc.weight.data.mul_(2)
    assert_both_have(W * 2)
    torch.nn.utils.vector_to_parameters(torch.tensor(W * 3).reshape(-1), module.parameters())
    assert_both_have(W * 3)
    graph["fc.weight"].value = W * 4
    assert_both_have(W * 4)
    graph.training_config = samediff.TrainingConfig(graph["y"].sum(), samediff.Sgd(0.5))
    graph.fit_batch({"x": ROWS})
    assert_both_have(W * 4 - ROWS.T @ (1 - np.tanh(ROWS @ W * 4) ** 2) / 2)
    assert_close(twin(x), np.tanh(ROWS @ W))
    twin.load_state_dict(module.state_dict())
    assert_close(twin.graph["fc.weight"].value, graph["fc.weight"].value)


def test_dropout_follows_the_mode_and_each_backward_pass_has_its_own_mask():
    graph = samediff.SameDiff()
    graph.nn.dropout(graph.placeholder("x", (64,)), 0.5, name="y")
    module, x = graph.to_torch("y"), torch.ones(64, requires_grad=True)
    first, second = module(x), module(x)

    assert not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert_close(torch.autograd.grad(second.sum(), x, create_graph=True)[0], second)
    assert_close(module.eval()(x), x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_repeats_what_dropout_drew(use_reentrant):
    from torch.utils.checkpoint import checkpoint

    graph = samediff.SameDiff(backend="reference")
    graph.nn.dropout(graph.placeholder("x", (64,)), 0.5, name="y")
    module, x = graph.to_torch("y"), torch.ones(64, requires_grad=True)
    y = checkpoint(lambda x: module(x) * x, x, use_reentrant=use_reentrant)
    y.sum().backward()

    assert set(y.tolist()) == {0, 2}
    assert_close(x.grad, 2 * y)
    assert_close(torch.vmap(module.eval())(x.expand(2, 64)), x.expand(2, 64))


def test_a_weight_of_another_size_starts_its_gradient_afresh():
    graph = samediff.SameDiff(backend="reference")
    graph.placeholder("x", (1, 2)) @ graph.var("w", np.ones((2, 3), "f"))
    module = graph.to_torch()
    for columns in (3, 5):
        graph["w"].value = np.ones((2, columns), "f")
        module(torch.ones(1, 2)).sum().backward()
        assert_close(module.w.grad, torch.ones(2, columns))


def test_batch_norm_tracks_statistics_as_pytorch_does():
    graph, theirs = samediff.SameDiff(), torch.nn.BatchNorm1d(3)
    mean, variance = (
        graph.constant("mean", np.zeros(3, "f")),
        graph.constant("var", np.ones(3, "f")),
    )
    gain, bias = graph.var("gain", np.ones(3, "f")), graph.var("bias", np.zeros(3, "f"))
    graph.nn.batch_norm(graph.placeholder("x", (None, 3)), mean, variance, gain, bias)
    graph.training_config = samediff.TrainingConfig(batch_statistics=True)
    module, x = graph.to_torch(), leaf(ROWS)

    ours, expected = (torch.autograd.grad((m(x) ** 3).sum(), x)[0] for m in (module, theirs))

    assert_close(ours, expected, 1e-3)
    assert list(dict(module.named_parameters())) == ["gain", "bias"]
    assert_close(variance.value, theirs.running_var)
    assert_close(module.eval()(x), theirs.eval()(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_rounded_once(dtype):
    module = dense(dtype=dtype).to_torch()
    x, w = torch.tensor(ROWS).to(getattr(torch, dtype)), module.fc.weight
    module(x).sum().backward()
    (expected,) = torch.autograd.grad(torch.tanh(x.float() @ w.float()).sum(), w)
    torch.testing.assert_close(w.grad, expected)


def test_a_gradient_crosses_a_quantised_model():
    graph, x = quantised_graph(), leaf(ROWS)
    y = graph.to_torch()(x)
    y.sum().backward()
    assert_close(y, graph.output({"x": ROWS})["y"])
    assert_close(x.grad, np.broadcast_to(DEQUANTISED.sum(1), (4, 3)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_function_transforms_work():
    module, x, func = dense(backend="reference").to_torch(), torch.tensor(ROWS), torch.func

    def ours(w, x):
        return func.functional_call(module, {"fc.weight": w}, x[None]).sum()

    def theirs(w, x):
        return torch.tanh(x @ w).sum()

    w = torch.tensor(W * 2)
    assert_close(*(func.vmap(func.grad(f), (None, 0))(w, x) for f in (ours, theirs)))
    assert_close(*(func.hessian(f, 1)(w, x[0]) for f in (ours, theirs)))


def test_several_inputs_and_outputs():
    graph = dense("training.0.forward")
    scaled = graph["y"] * graph.placeholder("scale", ())
    graph.outputs = [scaled, scaled.argmax(1), graph["y"]]
    module, x = graph.to_torch(), leaf(ROWS)

    found, classes, _ = module(x, scale=2.0)
    found.sum().backward()

    assert_close(classes, np.tanh(ROWS @ W).argmax(1))
    assert_close(x.grad, 2 * (1 - np.tanh(ROWS @ W) ** 2) @ W.T)
    with pytest.raises(samediff.SameDiffError, match="takes 'x', 'scale'"):
        module(x)
    with pytest.raises(samediff.SameDiffError, match="feed 'x'"):
        module(x.T, 2.0)


@pytest.mark.slow
def test_the_example_trains_a_filter_through_silero():
    if find_spec("silero_vad") is None:
        pytest.skip("silero_vad is not installed")
    script = Path(__file__).parents[2] / "examples" / "silero_in_a_loss.py"
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    first, *_, last = (float(line.split()[-1]) for line in run.stdout.splitlines())
    assert first < 0.2 < 0.6 < last
