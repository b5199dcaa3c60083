import math

import numpy as np
import pytest
from training.small_models import examples, regression, weights

import samediff as sd
from samediff.core.errors import ArgumentError

GRADIENTS = np.random.default_rng(0).standard_normal((6, 5)) * [1, 1, 1e-3, 1e-7, 30]
START = np.array([1.0, -2.0, 0.5, 0.25, -3.0])


def trained(updater, backend="reference", **config):
    """A weight after steps whose gradients are the rows of GRADIENTS."""
    graph = sd.SameDiff(backend=backend)
    w = graph.var("w", START)
    loss = (w * graph.placeholder("g", (5,), "float64")).sum()
    graph.training_config = sd.TrainingConfig(loss, updater, **config)
    for g in GRADIENTS:
        graph.fit_batch({"g": g})
    return w.value


PYTORCH = [
    (sd.Sgd(), {}, "SGD", {}),
    (sd.Sgd(0.1, momentum=0.8), {}, "SGD", {"lr": 0.1, "momentum": 0.8}),
    (sd.Nesterovs(), {}, "SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    (sd.NoOp(), {}, "SGD", {"lr": 1}),
    (sd.Adam(), {}, "Adam", {}),
    (sd.Adam(0.1, 0.5, 0.6, 1e-3), {}, "Adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 1e-3}),
    (sd.AdamW(), {}, "AdamW", {}),
    (sd.AMSGrad(beta2=0.5), {}, "Adam", {"amsgrad": True, "betas": (0.9, 0.5)}),
    (sd.AdaMax(), {}, "Adamax", {}),
    (sd.Nadam(), {}, "NAdam", {}),
    (sd.AdaGrad(), {}, "Adagrad", {}),
    (sd.AdaDelta(), {}, "Adadelta", {}),
    (sd.RmsProp(), {}, "RMSprop", {}),
    (sd.Adam(), {"regularization": sd.L2Regularization(0.3)}, "Adam", {"weight_decay": 0.3}),
    (sd.Adam(), {"regularization": sd.WeightDecay(0.3)}, "AdamW", {"weight_decay": 0.3}),
    (
        sd.Adam(),
        {"minimize": False, "regularization": sd.L2Regularization(0.3)},
        "Adam",
        {"maximize": True, "weight_decay": 0.3},
    ),
    (sd.Sgd(0.1), {"clip_norm": 10.0}, "SGD", {"lr": 0.1}),
]


@pytest.mark.parametrize(("updater", "config", "name", "options"), PYTORCH)
def test_matches_pytorch(updater, config, name, options, backend):
    torch = pytest.importorskip("torch")
    w = torch.tensor(START, requires_grad=True)
    optimizer = getattr(torch.optim, name)([w], **options)
    for g in GRADIENTS:
        w.grad = torch.tensor(g)
        torch.nn.utils.clip_grad_norm_([w], config.get("clip_norm", math.inf))
        optimizer.step()

    change = trained(updater, backend, **config) - START

    # PyTorch keeps NAdam's product of momenta in float32.
    np.testing.assert_allclose(change, w.detach().numpy() - START, rtol=1e-6, atol=1e-15)


def nd4j_updates(name):
    """ND4J's formulas, at a learning rate of 0.1 and an epsilon of 1e-4."""
    rate, eps, m, v, top, d = 0.1, 1e-4, 0, 0, 0, 0
    h, s = 1e-6, eps
    for t, g in enumerate(GRADIENTS, 1):
        m, a = 0.9 * m + 0.1 * g, rate * math.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        if name == "Nesterovs":
            before, v = v, 0.9 * v - rate * g
            yield 0.9 * before - 1.9 * v
        elif name == "AdaMax":
            v = np.maximum(0.999 * v, abs(g)) + 1e-32
            yield rate * m / ((1 - 0.9**t) * v)
        elif name == "AdaGrad":
            h = h + g * g
            yield rate * g / (np.sqrt(h) + eps)
        elif name == "RmsProp":
            s = 0.99 * s + 0.01 * g * g
            yield rate * g / (np.sqrt(s) + eps)
        elif name == "AdaDelta":
            v = 0.9 * v + 0.1 * g * g
            u = g * np.sqrt(d + eps) / np.sqrt(v + eps)
            d = 0.9 * d + 0.1 * u * u
            yield u
        else:
            v = 0.999 * v + 0.001 * g * g
            top = np.maximum(top, v)
            yield {
                "Adam": a * m / (np.sqrt(v) + eps),
                "AMSGrad": a * m / (np.sqrt(top) + eps),
                "Nadam": rate * (0.9 * m + 0.1 * g) / ((1 - 0.9**t) * (np.sqrt(v) + eps)),
            }[name]


@pytest.mark.parametrize(
    "name", ["Nesterovs", "Adam", "AdaMax", "Nadam", "AMSGrad", "AdaGrad", "AdaDelta", "RmsProp"]
)
def test_nd4j_variant_matches_its_formula(name):
    options = {} if name == "Nesterovs" else {"epsilon": 1e-4}
    updater = getattr(sd, name)(1.0 if name == "AdaDelta" else 0.1, nd4j=True, **options)
    np.testing.assert_allclose(trained(updater), START - sum(nd4j_updates(name)), rtol=1e-12)


@pytest.mark.parametrize(
    ("regularizer", "pull", "score"),
    [
        (sd.L1Regularization(0.5), 0.1 * 0.5 * np.sign(START), 0.5 * 6.75),
        (sd.L2Regularization(0.5), 0.1 * 0.5 * START, 0.5 * 14.3125 / 2),
        (sd.WeightDecay(sd.FixedSchedule(0.5)), 0.1 * 0.5 * START, 0.5 * 14.3125 / 2),
        (sd.WeightDecay(0.5, apply_learning_rate=False), 0.5 * START, 0.5 * 14.3125 / 2),
        (sd.L2Regularization(0.5, least_rank=2), 0, 0),
    ],
)
def test_regularization(regularizer, pull, score, backend):
    graph = sd.SameDiff(backend=backend)
    w = graph.var("w", START)
    graph.training_config = sd.TrainingConfig(w.sum(), sd.Sgd(0.1), regularization=regularizer)
    assert graph.calc_regularization_score() == pytest.approx(score)
    assert graph.fit([{}])[regularizer.score_name] == [pytest.approx(score)]
    np.testing.assert_allclose(w.value, START - 0.1 - pull)


SCHEDULES = [
    (sd.FixedSchedule(2), {0: 2, 9: 2}),
    (sd.ExponentialSchedule(2, 0.5), {0: 2, 3: 0.25}),
    (sd.InverseSchedule(8, 0.5, 2), {0: 8, 2: 2}),
    (sd.StepSchedule(1, 0.1, 3), {2: 1, 3: 0.1, 7: 0.01}),
    (sd.SigmoidSchedule(2, -math.log(3), 5), {4: 1.5, 5: 1, 6: 0.5, 10**6: 0}),
    (sd.MapSchedule({5: 0.5, 0: 1}), {0: 1, 4: 1, 5: 0.5, 99: 0.5}),
    (sd.PolySchedule(4, 2, 10), {0: 4, 5: 1, 10: 0, 11: 0}),
    (sd.PolySchedule(4, 2, 10, nd4j=True), {0: 4, 5: 9, 10: 0}),
    (sd.CycleSchedule(10, 20), {0: 1, 3: 4, 9: 10, 12: 7, 18: 1, 19: 0.1, 23: 4}),
    (sd.CosineSchedule(3, 6, final=1), {0: 3, 2: 2.5, 3: 2, 6: 1, 9: 1}),
    (sd.RampSchedule(2, 4), {0: 0.5, 3: 2, 9: 2}),
    (sd.RampSchedule(sd.ExponentialSchedule(8, 0.5), 4), {1: 2, 4: 0.5}),
]


@pytest.mark.parametrize(("schedule", "expected"), SCHEDULES)
def test_schedule(schedule, expected):
    assert {i: schedule(i) for i in expected} == pytest.approx(expected)
    assert sd.Schedule.from_json(schedule.to_json()) == schedule


def test_a_schedule_per_epoch_ignores_the_iteration():
    graph = regression(updater=sd.Sgd(sd.ExponentialSchedule(0.5, 0.5, per="epoch")))
    assert graph.fit(examples(), 3, 8)["learning_rate"] == [0.5, 0.25, 0.125]


def test_changing_rates_and_a_short_batch_compile_nothing(backend, monkeypatch):
    graph = regression(backend, updater=sd.AdamW(sd.CosineSchedule(0.1, 9)), clip_norm=1.0)
    graph.fit_batch(examples(8))
    monkeypatch.setattr("samediff.facade.running.prepare", None)
    monkeypatch.setattr("samediff.backends.cpu.build_program", None)
    graph.fit(examples(22), 2, 8)
    before = weights(graph)
    graph.training_config = graph.training_config.replace(updater=sd.AdamW(0.0), clip_norm=2.0)
    graph.fit_batch(examples(1))
    np.testing.assert_array_equal(weights(graph), before)
    assert graph.training_state.iteration == 8


def test_a_weight_that_joins_late_gets_its_own_bias_correction():
    graph = regression(updater=sd.Adam(0.01))
    graph.convert_to_constants("b")
    graph.fit(examples(), 2, 4)
    before = graph["b"].value
    graph.convert_to_variables("b")
    graph.fit_batch(examples())
    # Adam's first step is the learning rate, whatever the gradient.
    np.testing.assert_allclose(abs(graph["b"].value - before), 0.01, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_updates_too_small_for_16_bits_add_up(dtype, backend):
    graph = sd.SameDiff(backend=backend)
    w = graph.var("w", np.ones(3, dtype))
    graph.training_config = sd.TrainingConfig(w.sum(), sd.Sgd(2**-13))
    graph.fit([{}] * 64)
    assert w.value.tolist() == [1 - 2**-7] * 3
    w.value = [4, 4, 4]
    graph.fit_batch({})
    assert w.value.tolist() == [4] * 3


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sd.Adam(-1), "learning_rate cannot be -1"),
        (lambda: sd.Adam("fast"), "learning_rate cannot be 'fast'"),
        (lambda: sd.Adam(beta2=1), "less than 1"),
        (lambda: sd.TrainingConfig(updater=sd.Adam), "Use an instance"),
        (lambda: sd.TrainingConfig(loss=3.0), "variables or their names"),
        (lambda: sd.TrainingConfig(accumulation=0), "integer from 1"),
        (lambda: sd.TrainingConfig(clip_norm=0), "None for no clipping"),
        (lambda: sd.MapSchedule({1: 0.1}), "starting at 0"),
        (lambda: sd.CosineSchedule(1, 10, per="step"), "'iteration' or 'epoch'"),
        (lambda: trained(sd.Sgd(lambda iteration, epoch: math.nan)), "finite numbers"),
    ],
)
def test_refuses_nonsense(make, words):
    with pytest.raises(ArgumentError, match=words):
        make()


def test_configuration_survives_json():
    updater = sd.Nesterovs(sd.RampSchedule(sd.MapSchedule({0: 1}), 3), nd4j=True)
    config = sd.TrainingConfig(["a", "b"], updater, regularization=[sd.WeightDecay(0.1, False)])
    assert sd.TrainingConfig.from_json(config.to_json()) == config
