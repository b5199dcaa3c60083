"""Training goes on across edits of the graph."""

import numpy as np
import pytest
from training.small_models import examples, regression, weights

import samediff


def convert(graph):
    graph.convert_data_types(dict.fromkeys("xywbv", "float64"))


def rename(graph):
    for name in ("loss", "x"):
        graph.rename_variable(name, f"new_{name}")


def replace(graph):
    product = graph["out"].producer
    graph.replace_input(product, 0, product.inputs[0] * 1)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("edit", [convert, rename, replace])
def test_an_edit_between_two_batches_of_an_update_changes_no_step(edit, is_saved, tmp_path):
    batch, found = [tuple(examples().values())], []
    for is_edited in (False, True):
        graph = regression(updater=samediff.Adam(0.1), accumulation=2)
        names = {"loss": "loss", "feature_mapping": ["x"], "label_mapping": ["y"]}
        graph.training_config = graph.training_config.replace(**names)
        for _ in range(3):
            graph.fit_batch(examples())
        if is_edited:
            edit(graph)
        if is_saved:
            graph.save(tmp_path / "run.samediff")
            graph = samediff.load(tmp_path / "run.samediff", backend="reference")
        graph.fit(batch * 3)
        found.append(weights(graph))
    np.testing.assert_allclose(*found, rtol=1e-4)


def test_the_best_weights_follow_a_new_name():
    graph, stopping = regression(updater=samediff.Sgd(0.1)), samediff.EarlyStopping("loss")
    graph.fit(examples(), 2, listeners=stopping)
    best = graph["w"].rename("first").value
    graph["first"].value = best * 0
    graph.fit(examples(), 2, listeners=stopping, resume=True)
    np.testing.assert_array_equal(graph["first"].value, best)


def test_a_loss_that_is_marked_later_is_trained(backend):
    graph = samediff.SameDiff(backend=backend)
    w = graph.var("w", 1.0)
    graph.loss_variables, graph.training_config = [w * 2], samediff.TrainingConfig()
    assert graph.fit_batch({}) == 2
    graph.loss_variables = [w * 0 + 5]
    assert graph.fit_batch({}) == 5


def test_an_archive_that_could_not_be_loaded_is_not_written(tmp_path):
    graph = regression()
    graph.remove([graph["loss"].producer])
    with pytest.raises(samediff.SameDiffError, match="Assign another training_config"):
        graph.save(tmp_path / "run.samediff")
