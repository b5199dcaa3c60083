"""Each use of a composite, a function or a graph draws its own noise, and its gradient sees it."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import samediff

ONES = {"x": np.ones(128, "f4")}


def dropped(x, seed=None):
    return samediff.nn.dropout(x, 0.5, training=True, seed=seed)


@dataclass(frozen=True)
class Drop(samediff.CompositeOp):
    op_name = "own_noise_drop"
    onnx_name = "test.Drop"

    seed: int | None = None

    def decompose(self, x):
        return dropped(x, self.seed)


class Nested(samediff.CompositeOp):
    op_name = "own_noise_nested"

    def decompose(self, x):
        return Drop()(x) + 4 * Drop()(x)


class Waiting(samediff.CompositeOp):
    op_name = "own_noise_waiting"

    def decompose(self, x):
        return dropped(x.reshape(x.fixed_dim(0)))


class Particular(samediff.CompositeOp):
    """No guess at its size lets it be looked into."""

    op_name = "own_noise_particular"

    def decompose(self, x):
        return dropped(x.reshape(x.fixed_dim(0) // 64, 64)).reshape(-1)


class WithRule(samediff.CompositeOp):
    """Its parts pass no gradient, and its rule reads its result."""

    op_name = "own_noise_with_rule"

    def decompose(self, x):
        return x.graph.stop_gradient(dropped(x))

    def do_diff(self, node, grad):
        return [grad * node.outputs[0] / node.inputs[0]]


def by_function(graph, x, seed=None):
    if not graph.defined_function_names:
        graph.define_function("view", lambda _, h: dropped(h, seed), [x])
    return next(iter(graph.invoke_function_on("view", graph, [x]).values()))


def small_graph(build):
    graph = samediff.SameDiff()
    graph.outputs = [build(graph, graph.placeholder("h", ("n",)))]
    return graph


def invoking(source):
    return lambda graph, x: next(iter(source.invoke_graph_on(graph, [x]).values()))


def once_round(graph, x, use):
    return graph.while_loop([0, x], lambda i, v: i < 1, lambda i, v: (i + 1, use(v)))[1]


def parsed(text):
    header = '<ir_version: 10, opset_import: ["": 18, "test": 1]>'
    return onnx.parser.parse_model(f"{header} g (float[n] x) => (float[n] y) {{ {text} }}")


NOISY_FILE = parsed("r = RandomUniformLike(x) y = Mul(x, r)")
USES = {
    "composite": lambda graph, x: Drop()(x),
    "nested": lambda graph, x: Nested()(x),
    "waiting": lambda graph, x: Waiting()(x),
    "particular": lambda graph, x: Particular()(x),
    "with a rule": lambda graph, x: WithRule()(x),
    "function": by_function,
    "graph": invoking(small_graph(lambda _, h: dropped(h))),
    "graph of a composite": invoking(small_graph(lambda _, h: Drop()(h))),
    "graph of a loop": invoking(small_graph(lambda g, h: once_round(g, h, dropped))),
    "file": invoking(samediff.load(NOISY_FILE)),
}


def start(backend):
    graph = samediff.SameDiff(backend=backend)
    return graph, graph.placeholder("x", ("n",))


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_two_uses_differ_and_a_gradient_sees_its_own(use, backend):
    graph, x = start(backend)
    a, b = use(graph, x), use(graph, x)
    gradients, values = graph.calculate_gradients_and_outputs(ONES, x, [a, b], loss=a)
    assert (values[a.name] != values[b.name]).any()
    np.testing.assert_array_equal(gradients["x"], values[a.name])


@pytest.mark.parametrize("name", ["composite", "waiting", "with a rule", "function", "graph"])
def test_uses_and_steps_of_a_loop_all_differ(name, backend):
    graph, x = start(backend)

    def step(i, total):
        return i + 1, total * 4 + USES[name](graph, x) + USES[name](graph, x) / 2

    y = graph.while_loop([0, x * 0], lambda i, _: i < 2, step)[1]
    gradients, values = graph.calculate_gradients_and_outputs({x: np.ones(999)}, x, [y], loss=y)
    assert set(values[y.name]) == set(range(16))  # each of four masks is one binary digit
    np.testing.assert_array_equal(gradients["x"], values[y.name])


def test_uses_inside_a_composite_and_eager_calls_differ():
    first, second = (Nested()(ONES["x"]) for _ in range(2))
    assert set(first) == {0, 2, 8, 10}
    assert (first != second).any()


@pytest.mark.parametrize("use", [lambda graph, x, seed: Drop(seed)(x), by_function])
def test_a_given_seed_is_kept(use):
    graph, x = start("reference")
    for found in graph.output(ONES, [use(graph, x, 7), use(graph, x, 7)]).values():
        np.testing.assert_array_equal(found, dropped(ONES["x"], 7))


def test_a_use_keeps_its_name_and_its_noise_in_an_archive(tmp_path):
    graph, x = start("reference")
    graph.outputs = [y := Drop()(x), Drop()(x), *graph.grad(y, x)]
    graph.save(tmp_path / "m.samediff")
    expected = graph.output(ONES)
    assert list(expected) == ["own_noise_drop", "own_noise_drop_1", "x-grad"]
    np.testing.assert_equal(samediff.load(tmp_path / "m.samediff").output(ONES), expected)


def test_weights_before_a_noisy_op_with_a_rule_are_trained():
    graph, x = start("reference")
    w = graph.var("w", np.float32(1))
    graph.training_config = samediff.TrainingConfig(WithRule()(x * w).mean(), samediff.Sgd(0.5))
    graph.fit_batch(ONES)
    assert w.value == pytest.approx(0.5, abs=0.25)


def test_nodes_of_a_overriding_op_differ():
    graph = samediff.load(parsed("a = test.Drop(x) b = test.Drop(x) y = Sub(a, b)"))
    assert graph.output(ONES)["y"].any()


def test_loading_obeys_numpys_seed_without_using_up_its_numbers():
    def noise(seed):
        np.random.seed(seed)
        graph = samediff.load(NOISY_FILE, backend="reference")
        assert np.random.rand() == np.random.RandomState(seed).rand()
        return graph.output(ONES)["y"].tolist()

    assert noise(1) == noise(1) != noise(2)


def test_an_invoked_file_with_random_nodes_can_be_exported(tmp_path):
    graph, x = start("reference")
    graph.outputs = [USES["file"](graph, x) - USES["file"](graph, x)]
    graph.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert next(iter(samediff.load(tmp_path / "m.onnx").output(ONES).values())).any()
