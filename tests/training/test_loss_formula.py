"""Losses, and accumulated gradients, do not depend on how the examples fall into batches."""

import numpy as np
import pytest

import samediff
from samediff import SameDiff, Sgd, TrainingConfig

RNG = np.random.default_rng(0)
X, Y = RNG.random((2, 12, 3), np.float32)
MASK = (RNG.random((12, 3)) * (RNG.random((12, 3)) < np.linspace(1, 0.2, 12)[:, None])).astype("f")
MASK[5:10] = 0
DATA, ERRORS = {"x": X, "y": Y, "m": MASK}, (0.5 * X - Y) ** 2


def squares(p, y):
    return (p - y) * (p - y)


def weighted(reduction):
    return lambda p, y, m: p.graph.loss.mean_squared_error(y, p, m, reduction=reduction)


# Each is a loss of predictions, labels and a mask, and its value for all the data.
LOSSES = {
    "mean": (lambda p, y, m: squares(p, y).mean(), ERRORS.mean()),
    "sum": (lambda p, y, m: 0.5 * squares(p, y).sum(), ERRORS.sum() / 2),
    "unreduced": (lambda p, y, m: squares(p, y), ERRORS.sum()),
    "by-size": (lambda p, y, m: squares(p, y).sum() / p.dim(0).astype("f"), ERRORS.sum() / 12),
    "divided-first": (lambda p, y, m: squares(p, y) / p.dim(0).astype("f"), ERRORS.sum() / 12),
    "by-count": (weighted("mean_by_nonzero_weight_count"), (ERRORS * MASK)[MASK > 0].mean()),
    "by-weight": (weighted("mean_by_weight"), np.average(ERRORS, weights=MASK)),
    "weighted-sum": (weighted("sum"), (ERRORS * MASK).sum()),
    "by-hand": (
        lambda p, y, m: (squares(p, y) * m).sum() / (m.sum() + 1e-9),
        np.average(ERRORS, weights=MASK),
    ),
    "chosen": (lambda p, y, m: squares(p, y)[y > 0.3].mean(), ERRORS[Y > 0.3].mean()),
    "penalised": (
        lambda p, y, m: squares(p, y).mean() + (p.graph["w"] ** 2).sum(),
        ERRORS.mean() + 0.75,
    ),
}
# No one factor for each batch makes their gradients add up.
NONLINEAR = {
    "root": (lambda p, y, m: squares(p, y).mean() ** 0.5, ERRORS.mean() ** 0.5),
    "dice": (
        lambda p, y, m: 1 - (2 * (p * y).sum(0) / (p + y).sum(0)).mean(),
        1 - ((X * Y).sum(0) / (X / 2 + Y).sum(0)).mean(),
    ),
    "several": (
        lambda p, y, m: [squares(p, y).sum(), weighted("mean_by_weight")(p, y, m)],
        ERRORS.sum() + np.average(ERRORS, weights=MASK),
    ),
}


def model(loss, rate=0.0, backend="reference", batch=None, has_shapes=True, **config):
    graph = SameDiff(backend=backend)
    x, y, m = (graph.placeholder(name, (batch, 3) if has_shapes else None) for name in DATA)
    p = x * graph.var("w", np.full(3, 0.5, np.float32))
    graph.training_config = TrainingConfig(loss(p, y, m), Sgd(rate), **config)
    return graph


@pytest.mark.parametrize("name", LOSSES | NONLINEAR)
def test_an_epochs_loss_is_that_of_all_its_examples(name):
    loss, expected = (LOSSES | NONLINEAR)[name]
    history = model(loss).fit(DATA, batch_size=5, shuffle=False, validation=DATA)
    assert history["loss"] + history["validation_loss"] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("name", ["sum", "by-count", "by-weight", "weighted-sum"])
def test_so_it_is_when_placeholders_have_no_shape(name):
    loss, expected = LOSSES[name]
    history = model(loss, has_shapes=False).fit(DATA, batch_size=5, validation=DATA)
    assert history["loss"] + history["validation_loss"] == pytest.approx([expected] * 2, rel=1e-5)

    whole, parts = model(loss, 0.1), model(loss, 0.1, has_shapes=False, accumulation=3)
    whole.fit_batch(DATA)
    parts.fit(DATA, batch_size=5)
    np.testing.assert_allclose(parts["w"].value, whole["w"].value, rtol=1e-5)


@pytest.mark.parametrize("batch", [None, "n", 4])
def test_so_it_is_when_compiled_and_at_a_fixed_batch_size(batch):
    loss, expected = LOSSES["by-weight"]
    history = model(loss, backend="compiled", batch=batch).fit(DATA, 1, 4, validation=DATA)
    assert history["loss"] + history["validation_loss"] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_accumulated_batches_step_as_one_batch_does(name):
    whole, parts = (model(LOSSES[name][0], 0.1, accumulation=count) for count in (1, 3))
    whole.fit(DATA, batch_size=12)
    parts.fit(DATA, batch_size=5, shuffle=False)
    np.testing.assert_allclose(parts["w"].value, whole["w"].value, rtol=1e-5)


def test_sequences_of_different_lengths_count_by_their_elements():
    graph = SameDiff(backend="reference")
    loss = (graph.placeholder("x", (None, None)) * graph.var("w", 1.0)).mean()
    graph.training_config = TrainingConfig(loss, Sgd(0.0))
    assert graph.fit([{"x": np.ones((2, 9))}, {"x": np.zeros((2, 1))}])["loss"] == [0.9]


@pytest.mark.parametrize("name", ["log_loss", "softmax_cross_entropy", "hinge_loss"])
def test_a_models_output_is_not_taken_for_the_labels(name):
    graph = model(lambda p, y, m: getattr(p.graph.loss, name)(p, y))
    with pytest.raises(samediff.SameDiffError, match="labels first"):
        graph.fit(DATA)
