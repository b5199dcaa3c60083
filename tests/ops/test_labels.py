"""Losses refuse labels that cannot be labels."""

import numpy as np
import pytest

from samediff import SameDiff, SameDiffError

LOSSES = ["sigmoid_cross_entropy", "softmax_cross_entropy", "log_loss", "hinge_loss", "log_poisson"]
CHECKED = [(name, None) for name in LOSSES] + [("weighted_cross_entropy_with_logits", 2.0)]
GUESSES = np.float32([[0.2, 0.8], [0.6, 0.4]])


@pytest.mark.parametrize(("name", "weights"), CHECKED)
def test_a_label_out_of_range_is_refused_in_gradients_too(name, weights, backend):
    graph = SameDiff(backend=backend)
    y, p = graph.placeholder("y", (None, 2)), graph.placeholder("p", (None, 2))
    loss = getattr(graph.loss, name)(y, p, weights)
    assert np.isfinite(loss.eval({y: [[0, 1.0001], [0.5, 0.5]], p: GUESSES})).all()
    for run in (loss.eval, lambda feeds: graph.calculate_gradients(feeds, [p])):
        with pytest.raises(SameDiffError, match=r"from -1 to 1.*labels first"):
            run({y: [[1, -1], [0, 1]], p: GUESSES})


@pytest.mark.parametrize("name", LOSSES)
def test_a_label_without_weight_may_be_anything(name, backend):
    graph = SameDiff(backend=backend)
    y = graph.placeholder("y", (2, 2))
    weights = [1.0, 0] if name.startswith("softmax") else [[1.0], [0]]
    loss = getattr(graph.loss, name)(y, GUESSES, weights)
    assert loss.eval({y: [[0, 1], [-100, 7]]}) == loss.eval({y: [[0, 1], [1, 0]]})


def test_labels_that_are_known_early_are_refused_alike(backend):
    with pytest.raises(SameDiffError, match="labels first"):
        SameDiff(backend=backend).loss.hinge_loss([[2.0, 1], [0, 1]], GUESSES).eval()
