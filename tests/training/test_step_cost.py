"""What a training step leaves out: stored activations, dense gradients, work for frozen layers."""

import tracemalloc

import numpy as np
import pytest
from training.small_models import examples, regression

import samediff
from samediff.backends.cpu import CompiledExecutable


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tower(layer, depth, shape, weight_shape, backend="compiled", **config):
    graph = samediff.SameDiff(backend=backend, threads=2)
    h = graph.placeholder("x", shape)
    for i in range(depth):
        h = layer(graph, h, graph.var(f"w{i}", noise(*weight_shape, seed=i) / 8))
    graph.training_config = samediff.TrainingConfig((h * h).mean(), **config)
    return graph


def residual(graph, h, w):
    return h + graph.math.tanh(graph.nn.dropout(graph.math.tanh(h @ w), 0.1, seed=0) @ w)


def gated(graph, h, w):
    left, right = h[:, :16] @ w[:16, :16], h @ w[:, 16:]
    return graph.concat([graph.nn.softmax(left), graph.math.tanh(right)], 1)


def branching(graph, h, w):
    h = graph.math.tanh(h @ w)
    return graph.if_cond(h.sum() > 0, lambda: h @ w, lambda: h * 2)


def looping(graph, h, w):
    state = [graph.constant(None, np.int64(2)), graph.math.tanh(h @ w)]
    return graph.while_loop(state, lambda n, _: n > 0, lambda n, y: (n - 1, y @ w))[1]


def sorting(graph, h, w):
    return graph.top_k(graph.math.tanh(h @ w), 32)[0]


def stored_values(graph):
    return {x.name: x.value for x in graph.variables if x.weight is not None}


def step_bytes(graph, small, large):
    """What a step on the `large` batch allocates, once one on the `small` has compiled it."""
    graph.fit_batch(small)
    tracemalloc.start()
    try:
        graph.fit_batch(large)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def plan_of_step(monkeypatch):
    """The plan of the program that `fit_batch` runs."""

    def explain(graph, feeds):
        calls, call = [], CompiledExecutable.__call__
        with monkeypatch.context() as patch:
            patch.setattr(CompiledExecutable, "__call__", lambda *a: calls.append(a) or call(*a))
            graph.fit_batch(feeds)
        executable, values, number = calls[-1]
        return executable.explain(values, number)

    return explain


@pytest.mark.parametrize("layer", [residual, gated, branching, looping, sorting])
def test_recomputing_changes_no_bit(layer):
    plain, frugal = (tower(layer, 5, ("n", 32), (32, 32), recompute=r) for r in (False, True))
    for count in (37, 5):
        feeds = {"x": noise(count, 32)}
        assert frugal.fit_batch(feeds) == plain.fit_batch(feeds)
    np.testing.assert_equal(stored_values(frugal), stored_values(plain))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_recomputing_takes_under_half_the_memory(accumulation):
    graphs = (
        tower(residual, 16, ("n", 32), (32, 32), recompute=r, accumulation=accumulation)
        for r in (False, True)
    )
    small, large = {"x": noise(2, 32)}, {"x": noise(4000, 32)}
    sizes = []
    for graph in graphs:
        graph.fit_batch(small)  # with the next, it makes an update
        sizes.append(step_bytes(graph, small, large))
    assert sizes[1] < sizes[0] / 2


def test_memory_grows_no_faster_than_the_batch():
    graph = tower(residual, 3, ("n", 32), (32, 32))
    once, tenfold = (
        step_bytes(graph, {"x": noise(2, 32)}, {"x": noise(count, 32)}) for count in (1000, 10000)
    )
    assert tenfold <= 10 * once


def test_an_archive_keeps_the_choice_to_recompute(tmp_path):
    graph = regression(recompute=True)
    graph.fit_batch(examples())
    graph.save(tmp_path / "run.samediff")
    assert samediff.load(tmp_path / "run.samediff").training_config.recompute


def test_a_configuration_without_the_field_does_not_recompute():
    text = '{"class": "TrainingConfig", "loss": "loss"}'
    assert not samediff.TrainingConfig.from_json(text).recompute


def test_a_large_gradient_that_waits_is_that_of_the_old_weights():
    def layer(graph, h, w):
        return graph.math.tanh(h @ w / 4).sum(1, keepdims=True) / 64 + h

    ours, theirs = (
        tower(layer, 3, (3, 384), (384, 384), backend, updater=samediff.Sgd(1.0))
        for backend in ("compiled", "reference")
    )
    for graph in (ours, theirs) * 2:
        graph.fit_batch({"x": noise(3, 384)})
    for name, expected in stored_values(theirs).items():
        np.testing.assert_allclose(ours[name].value, expected, atol=1e-5)


ROWS, WIDTH = 3000, 40
IDS = np.array([[5, 2999, 5], [-1, 0, 17]])


def embedding(uses, backend="compiled", rows=ROWS, **config):
    graph = samediff.SameDiff(backend=backend)
    table, ids = graph.var("w", noise(rows, WIDTH)), graph.placeholder("ids", (None, None), "int32")
    loss = uses(graph, table, ids)
    graph.training_config = samediff.TrainingConfig((loss * loss).sum(), **config)
    return graph


def looked_up(graph, table, ids):
    return graph.gather(table, ids)


USES = {
    "once": looked_up,
    "by indexing": lambda graph, table, ids: table[ids],
    "twice": lambda graph, table, ids: table[ids] * graph.gather(table, ids[0] // 2),
    "tied": lambda graph, table, ids: (table[ids] @ table.permute([1, 0])) / 100,
}


@pytest.mark.parametrize("backend", ["reference", "compiled"])
@pytest.mark.parametrize("config", [{}, {"clip_norm": 0.5}, {"accumulation": 2}], ids=str)
@pytest.mark.parametrize("uses", USES)
def test_an_embedding_moves_by_its_dense_gradient(uses, config, backend):
    graph = embedding(USES[uses], backend, updater=samediff.Sgd(0.1), loss_is_sum=True, **config)
    dense = embedding(USES[uses], "reference").calculate_gradients({"ids": IDS}, ["w"])["w"]
    if "clip_norm" in config:
        dense *= 0.5 / np.linalg.norm(dense)
    for _ in range(count := config.get("accumulation", 1)):
        graph.fit_batch({"ids": IDS})
    expected = noise(ROWS, WIDTH) - 0.1 * count * dense
    np.testing.assert_allclose(graph["w"].value, expected, rtol=1e-4, atol=1e-5)


def test_momentum_moves_the_rows_that_a_batch_leaves_out():
    graph = embedding(looked_up, updater=samediff.Sgd(0.1, momentum=0.5))
    for ids in ([[7]], [[8]], np.zeros((1, 0), np.int32)):
        graph.fit_batch({"ids": ids})
    expected = noise(ROWS, WIDTH)
    expected[7] *= 1 - 0.2 * (1 + 0.5 + 0.25)
    expected[8] *= 1 - 0.2 * (1 + 0.5)
    np.testing.assert_allclose(graph["w"].value, expected, rtol=1e-5)


def test_a_bad_id_leaves_the_table_as_it_was():
    graph = embedding(looked_up)
    with pytest.raises(samediff.SameDiffError, match="3000"):
        graph.fit_batch({"ids": [[1, ROWS]]})
    np.testing.assert_array_equal(graph["w"].value, noise(ROWS, WIDTH))


def test_only_the_lookup_and_the_update_touch_the_table(plan_of_step):
    plan = plan_of_step(embedding(looked_up, clip_norm=1.0), {"ids": IDS})
    large = [step for step in plan.kernels if step.bytes >= 4 * ROWS * WIDTH]
    assert ["gather" in step.ops for step in large] == [True, False]
    assert "update" in large[-1].ops


@pytest.mark.parametrize(
    ("trained", "products"),
    [
        # Four forward; one for each trained weight; one back through each layer above the lowest.
        ([0, 1, 2, 3], 4 + 4 + 3),
        ([3], 4 + 1),
        ([1], 4 + 1 + 2),
    ],
)
def test_frozen_layers_cost_no_gradient_work(trained, products, plan_of_step):
    graph = tower(lambda graph, h, w: graph.math.tanh(h @ w), 4, ("n", 32), (32, 32))
    graph.convert_to_constants([f"w{i}" for i in range(4) if i not in trained])
    plan = plan_of_step(graph, {"x": noise(9, 32)})
    assert sum(step.multiply_adds for step in plan.kernels) == products * 9 * 32 * 32
    assert {step.node for step in plan.kernels if "update" in step.ops} == {
        f"w{i}" for i in trained
    }
