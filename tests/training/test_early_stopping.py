"""Which way `EarlyStopping` takes for better."""

import pytest
from training.small_models import examples, regression

import samediff
from samediff import EarlyStopping

MODES = {
    "validation_loss": "min",
    "loss/accuracy_head": "min",
    "validation_f1/error_flag": "max",
    "validation_MSE": "min",
    "meanAbsoluteError": "min",
    "validation_top_5_accuracy": "max",
}


@pytest.mark.parametrize(("name", "mode"), MODES.items())
def test_a_known_measure_gives_the_direction(name, mode):
    assert EarlyStopping(name).mode == mode


@pytest.mark.parametrize("name", ["validation_custom", "dice_loss_gap", "glossary", "neg_mse"])
def test_another_needs_a_mode(name):
    with pytest.raises(samediff.SameDiffError, match="mode='min'"):
        EarlyStopping(name)
    assert EarlyStopping(name, mode="min").mode == "min"


def test_a_loss_that_is_maximised_improves_by_rising():
    graph = regression(updater=samediff.Sgd(0.01), minimize=False)
    assert len(graph.fit(examples(), 4, listeners=EarlyStopping("loss", patience=1))) == 4
