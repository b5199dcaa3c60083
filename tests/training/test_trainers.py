"""Several trainers on one graph, groups of weights, and runs as in training."""

import copy
import pickle

import numpy as np
import onnx
import pytest

import samediff
from samediff import Adam, SameDiff, SameDiffError, Sgd, TrainingConfig

RNG = np.random.default_rng(0)
SHAPES = {"maker/w": (3, 4), "maker/b": (4,), "critic/w": (4, 5), "critic/v": (5, 1)}
START = {name: RNG.normal(size=shape) for name, shape in SHAPES.items()}
FEEDS = {"z": RNG.normal(size=(6, 3)), "real": RNG.normal(size=(6, 4)), "mix": RNG.random((6, 1))}


def wgan(backend="reference"):
    graph = SameDiff(backend=backend)
    w, b, cw, cv = (graph.var(name, array) for name, array in START.items())
    z, real, mix = (graph.placeholder(k, ("n", x.shape[1]), "float64") for k, x in FEEDS.items())
    fake = z @ w + b
    between = mix * real + (1 - mix) * fake
    scores = [graph.math.tanh(x @ cw) @ cv for x in (real, fake, between)]
    (slope,) = graph.grad(scores[2].sum(), [between])
    penalty = ((graph.math.sqrt((slope * slope).sum(1)) - 1) ** 2).mean()
    (scores[1].mean() - scores[0].mean() + 10 * penalty).rename("critic_loss")
    (-scores[1].mean()).rename("maker_loss")
    return graph


def trainers_of(graph):
    return [
        graph.trainer(TrainingConfig(f"{side}_loss", Adam(0.05)), [f"{side}/*"])
        for side in ("critic", "maker")
    ]


def take_turns(trainers, rounds=2):
    critic, maker = trainers
    return [each.fit_batch(FEEDS) for _ in range(rounds) for each in (critic, critic, maker)]


def assert_same_weights(graph, expected):
    for name in START:
        np.testing.assert_allclose(graph[name].value, expected[name], rtol=1e-8, err_msg=name)


def test_a_wgan_with_a_gradient_penalty_takes_the_steps_of_pytorch(backend):
    torch = pytest.importorskip("torch")
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in START.items()}
    (w, b, cw, cv), (z, real, mix) = weights.values(), map(torch.tensor, FEEDS.values())
    optimizers, expected = [torch.optim.Adam(pair, 0.05) for pair in ([cw, cv], [w, b])], []
    for side in (0, 0, 1) * 2:
        fake = z @ w + b
        between = mix * real + (1 - mix) * fake
        scores = [torch.tanh(x @ cw) @ cv for x in (real, fake, between)]
        (slope,) = torch.autograd.grad(scores[2].sum(), between, create_graph=True)
        penalty = ((slope.norm(dim=1) - 1) ** 2).mean()
        loss = -scores[1].mean() if side else (scores[1] - scores[0]).mean() + 10 * penalty
        optimizers[side].zero_grad()
        loss.backward()
        optimizers[side].step()
        expected.append(loss.item())

    graph = wgan(backend)
    trainers, version = trainers_of(graph), graph.version
    np.testing.assert_allclose(take_turns(trainers), expected, rtol=1e-8)
    assert_same_weights(graph, {name: x.detach().numpy() for name, x in weights.items()})
    assert [each.state.iteration for each in trainers] == [4, 2]
    assert graph.version == version, "an edit would compile everything again"


def through_a_file(graph, folder):
    graph.save(folder / "gan.samediff")
    return samediff.load(folder / "gan.samediff", backend="reference")


def through_a_checkpoint(graph, folder):
    idle = graph.trainer(TrainingConfig("maker_loss", Sgd(0.0)), "maker/b", name="idle")
    listener = samediff.CheckpointListener(folder, trained_only=True)
    idle.fit([FEEDS], listeners=listener)
    fresh = wgan()
    fresh.resume_from(samediff.load(listener.latest))
    return fresh


@pytest.mark.parametrize("is_made_again", [False, True])
@pytest.mark.parametrize(
    "carry",
    [
        through_a_file,
        through_a_checkpoint,
        lambda graph, _: graph.dup(),
        lambda graph, _: pickle.loads(pickle.dumps(graph)),
    ],
    ids=["file", "checkpoint", "dup", "pickle"],
)
def test_every_trainer_goes_on_in_a_saved_graph(carry, is_made_again, tmp_path):
    graph = wgan()
    take_turns(trainers := trainers_of(graph))
    other = carry(graph, tmp_path)
    found = [other.trainers[name] for name in ("critic/*", "maker/*")]

    assert take_turns(trainers_of(other) if is_made_again else found) == take_turns(trainers)
    assert_same_weights(other, {name: graph[name].value for name in START})


def test_two_trainers_of_the_same_weights_share_no_state():
    graph, config = wgan(), TrainingConfig("maker_loss", Sgd(0.1, momentum=0.9))
    first, second = (graph.trainer(config, "maker/*") for _ in range(2))
    first.fit_batch(FEEDS)
    before = graph["maker/b"].value
    gradient = graph.calculate_gradients(FEEDS, ["maker/b"], "maker_loss")["maker/b"]
    second.fit_batch(FEEDS)

    np.testing.assert_allclose(graph["maker/b"].value, before - 0.1 * gradient)
    del graph.trainers[first.name]
    assert list(graph.trainers) == ["maker/* (2)"]
    assert graph.trainers.get(first.name) is None
    assert copy.deepcopy(second).state.iteration == 1


def test_trainers_draw_different_random_numbers():
    graph = SameDiff(backend="reference")
    loss = graph.var("w", 1.0) * graph.random.normal(seed=1)
    first, second = (graph.trainer(TrainingConfig(loss, Sgd(0.0))) for _ in range(2))
    assert len({each.fit_batch({}) for each in (first, second) * 3}) == 6


def test_a_trainer_follows_renaming_and_freezing(tmp_path):
    graph = wgan()
    _, maker = trainers_of(graph)
    maker.fit_batch(FEEDS)
    graph.rename_variable("maker/w", "kernel")
    graph.rename_variable("maker_loss", "fooling")
    graph.convert_to_constants("maker/b")
    maker = through_a_file(graph, tmp_path).trainers[maker.name]

    assert [x.name for x in maker.weights] == ["kernel"]
    assert maker.fit_batch(FEEDS) == pytest.approx(graph["fooling"].eval(FEEDS))


@pytest.mark.parametrize(
    ("match", "message"),
    [("critc/*", "no weight is named"), ("maker/b", "make_trainable"), ([], "empty"), (3, "not 3")],
)
def test_a_trainer_of_nothing_is_refused(match, message):
    graph = wgan()
    graph.convert_to_constants("maker/b")
    with pytest.raises(SameDiffError, match=message):
        graph.trainer(TrainingConfig("maker_loss"), match)
    assert not graph.trainers


@pytest.mark.parametrize("accumulation", [1, 2])
def test_each_group_of_weights_has_its_own_updater_and_decay(accumulation, backend, tmp_path):
    graph = wgan(backend)
    graph.training_config = TrainingConfig(
        "maker_loss",
        {"*/w": Sgd(0.5), "*": Adam(0.01)},
        regularization=samediff.WeightDecay(0.1),
        accumulation=accumulation,
    )
    config = through_a_file(graph, tmp_path).training_config
    assert list(config.updater.items()) == [("*/w", Sgd(0.5)), ("*", Adam(0.01))]
    gradients = graph.calculate_gradients(FEEDS, list(START))
    graph.fit([FEEDS] * accumulation)

    expected = {}
    for name, g in gradients.items():
        rate, step = (0.5, g) if name.endswith("w") else (0.01, g / (abs(g) + 1e-8))
        decay = 0.1 * START[name] * (g.ndim >= samediff.WeightDecay(0.1).least_rank)
        expected[name] = START[name] - rate * (step + decay)
    assert_same_weights(graph, expected)


@pytest.mark.parametrize(
    ("globs", "message"),
    [
        (["maker/*"], "no glob fits 'critic/w'"),
        (["*", "maker/*"], "Put it before"),
        (["makr/*", "*"], "no weight is named 'makr"),
        ([], "dict of them"),
    ],
)
def test_groups_that_cannot_be_meant_are_refused(globs, message):
    with pytest.raises(SameDiffError, match=message):
        wgan().trainer(TrainingConfig("maker_loss", dict.fromkeys(globs, Sgd()))).fit_batch(FEEDS)


@pytest.mark.parametrize("glob", ["maker/w", "m*w", "*/w"])
def test_a_weight_keeps_its_updater_when_it_is_renamed(glob):
    graph = wgan()
    graph.training_config = TrainingConfig("maker_loss", {glob: Sgd(0.5), "*": Adam(0.01)})
    graph.fit_batch(FEEDS)
    w = graph["maker/w"].rename("first[0]")
    expected = w.value - 0.5 * graph.calculate_gradients(FEEDS, w)["first[0]"]
    graph.fit_batch(FEEDS)
    np.testing.assert_allclose(w.value, expected)


def test_a_whole_group_may_be_frozen():
    graph = wgan()
    graph.training_config = TrainingConfig("maker_loss", {"critic/*": Adam(), "*": Sgd(0.5)})
    graph.convert_to_constants(["critic/w", "critic/v"])
    expected = START["maker/b"] - 0.5 * graph.calculate_gradients(FEEDS, "maker/b")["maker/b"]
    graph.fit_batch(FEEDS)
    np.testing.assert_allclose(graph["maker/b"].value, expected)


def normed_gan(momentum=None):
    """The critic applies one batch norm three times, and has a gradient penalty."""
    graph = SameDiff(backend="reference")
    w, b, cw, cv = (graph.var(name, array) for name, array in START.items())
    z, real, mix = (graph.placeholder(k, ("n", x.shape[1]), "float64") for k, x in FEEDS.items())
    stored = graph.constant("critic/mean", np.zeros(5)), graph.constant("critic/var", np.ones(5))
    fake = z @ w + b
    between = mix * real + (1 - mix) * fake
    scores = [
        graph.math.tanh(graph.nn.batch_norm(x @ cw, *stored, momentum=momentum)) @ cv
        for x in (real, fake, between)
    ]
    (slope,) = graph.grad((scores[2] ** 2).sum(), [between])
    (scores[1].mean() - scores[0].mean() + (slope * slope).mean()).rename("critic_loss")
    (-scores[1].mean()).rename("maker_loss")
    return graph


def normed_trainers(graph):
    return [
        graph.trainer(TrainingConfig(f"{side}_loss", batch_statistics=True), f"{side}/*")
        for side in ("critic", "maker")
    ]


def test_trainers_share_a_batch_norm_and_a_gradient_sees_the_batchs_statistics():
    asked, graph = normed_gan(momentum=0.9), normed_gan()
    expected = take_turns(normed_trainers(asked))
    np.testing.assert_allclose(take_turns(normed_trainers(graph)), expected)
    assert_same_weights(graph, {name: asked[name].value for name in START})
    for each in (graph, asked):
        assert {x.name for x in each.variables if x.weight} == {*START, "critic/mean", "critic/var"}
    np.testing.assert_allclose(graph["critic/mean"].value, asked["critic/mean"].value)
    np.testing.assert_allclose(
        *(each.output_single(FEEDS, "critic_loss", training=True) for each in (graph, asked))
    )


def test_trainers_that_track_statistics_go_on_from_a_file(tmp_path):
    graph, rebuilt = normed_gan(), normed_gan()
    take_turns(trainers := normed_trainers(graph), rounds=1)
    loaded, waiting = through_a_file(graph, tmp_path), normed_trainers(rebuilt)
    rebuilt.resume_from(loaded)
    expected = take_turns(trainers)
    np.testing.assert_allclose(take_turns(normed_trainers(loaded)), expected)
    np.testing.assert_allclose(take_turns(waiting), expected)
    assert list(loaded.trainers) == ["critic/*", "maker/*"]


def test_a_jacobian_is_refused_rather_than_given_the_stored_statistics():
    graph = normed_gan()
    jacobian = graph.jacobian("maker_loss", "z")
    normed_trainers(graph)
    with pytest.raises(SameDiffError, match="cannot track statistics"):
        graph.output(FEEDS, jacobian, training=True)


def test_a_run_as_in_training_drops_and_differentiates_the_same_elements(backend):
    graph, feeds = SameDiff(backend=backend), {"x": np.ones(400, "float32")}
    graph.nn.dropout(graph.placeholder("x", ("n",)), 0.5, seed=1, name="y")
    assert (graph.output(feeds)["y"] == 1).all()
    first, second = (graph.output_single(feeds, "y", training=True) for _ in range(2))
    assert set(first) == {0, 2} and (first != second).any()
    assert (graph.output(feeds)["y"] == 1).all()

    gradients, outputs = graph.calculate_gradients_and_outputs(feeds, "x", loss="y", training=True)
    assert set(outputs["y"]) == {0, 2} and (gradients["x"] == outputs["y"]).all()
    assert (graph.calculate_gradients(feeds, "x", "y")["x"] == 1).all()


def test_a_run_as_in_training_gives_batch_norm_what_a_step_would(backend, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        norm (float[n, 2] x) => (float[n, 2] y)
        <float[2] g = {2, 3}, float[2] b = {1, 0}, float[2] m = {0, 0}, float[2] v = {1, 1}>
        { y = BatchNormalization <epsilon = 0.0> (x, g, b, m, v) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "norm.onnx")
    graph = samediff.load(tmp_path / "norm.onnx", backend=backend)
    x = FEEDS["real"][:, :2].astype("float32")

    for batch_statistics, standard in ((False, x), (True, (x - x.mean(0)) / x.std(0))):
        graph.training_config = TrainingConfig(batch_statistics=batch_statistics)
        found = graph.output_single({"x": x}, training=True)
        np.testing.assert_allclose(found, standard * [2, 3] + [1, 0], atol=1e-5)
        found = graph.calculate_gradients({"x": x}, "g", training=True)["g"]
        np.testing.assert_allclose(found, standard.sum(0), atol=1e-5)
    loss = (graph["y"] ** 3).sum()
    np.testing.assert_allclose(
        graph.output_single({"x": x}, graph.grad(loss, "x")[0], training=True),
        graph.calculate_gradients({"x": x}, "x", loss, training=True)["x"],
        atol=1e-4,
    )
    np.testing.assert_allclose(graph.output_single({"x": x}, "y"), x * [2, 3] + [1, 0], atol=1e-5)


def test_accumulated_batches_count_by_their_labels_that_are_not_ignored():
    found, labels = [], np.array([0, -100, -100, 3, 1, 2])
    for batch_size, accumulation in ((6, 1), (3, 2)):
        graph = wgan()
        loss = graph.loss.sparse_softmax_cross_entropy(
            graph["z"] @ graph["maker/w"],
            graph.placeholder("labels", ("n",), "int64"),
            ignore_index=-100,
            reduction="mean",
        )
        trainer = graph.trainer(TrainingConfig(loss, Sgd(1), accumulation=accumulation), "maker/w")
        trainer.fit({"z": FEEDS["z"], "labels": labels}, batch_size=batch_size, shuffle=False)
        found.append(graph["maker/w"].value)
    np.testing.assert_allclose(*found)
