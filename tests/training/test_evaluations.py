import numpy as np
import pytest
from training.small_models import examples, regression

import samediff as sd

RNG = np.random.default_rng(0)
CLASSES = RNG.integers(0, 4, 200)
ONE_HOT = np.eye(4)[CLASSES]
SCORES = np.exp(RNG.standard_normal((200, 4)) + ONE_HOT)
SCORES /= SCORES.sum(axis=1, keepdims=True)
TIED = SCORES.round(1)
# So far from zero that sums of squares would lose every digit.
TARGETS = 1e9 + RNG.standard_normal((200, 3))
GUESSES = TARGETS + RNG.normal(0.2, 0.5, (200, 3))


def filled(evaluation, labels, predictions):
    """Through every way in which an evaluation gathers: batches, JSON and merging."""
    other = evaluation.fresh().eval(labels[150:], predictions[150:])
    for i in range(0, 150, 2):
        evaluation.eval(labels[i : i + 2], predictions[i : i + 2])
    return evaluation.merge(type(other).from_json(other.to_json()))


def pr_area(m, truths, scores):
    precision, recall, _ = m.precision_recall_curve(truths, scores)
    return m.auc(recall, precision)


SAID = SCORES.argmax(axis=1)
CLASSIFIER = (sd.Evaluation(top_n=2), CLASSES, SCORES)
TWO = (sd.Evaluation(), ONE_HOT[:, 0], SCORES[:, 0])
BINARY = (sd.EvaluationBinary(0.3), ONE_HOT, SCORES)
REGRESSION = (sd.RegressionEvaluation(), TARGETS, GUESSES)
SCIKIT_LEARN = [
    (*CLASSIFIER, "accuracy", lambda m: m.accuracy_score(CLASSES, SAID)),
    (*CLASSIFIER, "top_n_accuracy", lambda m: m.top_k_accuracy_score(CLASSES, SCORES, k=2)),
    (*CLASSIFIER, "precision", lambda m: m.precision_score(CLASSES, SAID, average="macro")),
    (*CLASSIFIER, "recall", lambda m: m.recall_score(CLASSES, SAID, average="macro")),
    (*CLASSIFIER, "f1", lambda m: m.f1_score(CLASSES, SAID, average="macro")),
    (*TWO, "f1", lambda m: m.f1_score(CLASSES == 0, SCORES[:, 0] > 0.5)),
    (*TWO, "matthews_correlation", lambda m: m.matthews_corrcoef(CLASSES == 0, SCORES[:, 0] > 0.5)),
    (*BINARY, "f1", lambda m: m.f1_score(ONE_HOT, SCORES > 0.3, average="macro")),
    (*BINARY, "accuracy", lambda m: 1 - m.hamming_loss(ONE_HOT, SCORES > 0.3)),
    (*REGRESSION, "mean_squared_error", lambda m: m.mean_squared_error(TARGETS, GUESSES)),
    (*REGRESSION, "mean_absolute_error", lambda m: m.mean_absolute_error(TARGETS, GUESSES)),
    (*REGRESSION, "root_mean_squared_error", lambda m: m.root_mean_squared_error(TARGETS, GUESSES)),
    (*REGRESSION, "r_squared", lambda m: m.r2_score(TARGETS, GUESSES)),
    (
        sd.ROC(),
        CLASSES == 1,
        TIED[:, 1],
        "auroc",
        lambda m: m.roc_auc_score(CLASSES == 1, TIED[:, 1]),
    ),
    (sd.ROC(), CLASSES == 1, TIED[:, 1], "auprc", lambda m: pr_area(m, CLASSES == 1, TIED[:, 1])),
    (sd.ROCBinary(10), ONE_HOT, TIED, "auroc", lambda m: m.roc_auc_score(ONE_HOT, TIED)),
    (sd.ROCMultiClass(), CLASSES, SCORES, "auroc", lambda m: m.roc_auc_score(ONE_HOT, SCORES)),
]


@pytest.mark.parametrize(("evaluation", "labels", "predictions", "name", "oracle"), SCIKIT_LEARN)
def test_matches_scikit_learn(evaluation, labels, predictions, name, oracle):
    expected = oracle(pytest.importorskip("sklearn.metrics"))
    assert getattr(filled(evaluation.fresh(), labels, predictions), name)() == pytest.approx(
        expected
    )


def test_pearson_correlation():
    expected = np.corrcoef(TARGETS[:, 1], GUESSES[:, 1])[0, 1]
    found = filled(sd.RegressionEvaluation(), TARGETS, GUESSES).pearson_correlation(1)
    assert found == pytest.approx(expected)


def test_a_worked_example():
    # Class 3 never occurs and class 2 is never predicted, so neither counts towards precision.
    actual, said = [0, 0, 0, 1, 1, 2, 0], [0, 0, 1, 1, 0, 1, 3]
    mask = [1, 1, 1, 1, 1, 1, 0]
    evaluation = sd.Evaluation(class_names=list("abcd")).eval(actual, np.eye(4)[said], mask)
    assert evaluation.confusion_matrix[:3, :2].tolist() == [[2, 1], [1, 1], [0, 1]]
    assert evaluation.metrics() == pytest.approx(
        {"accuracy": 1 / 2, "precision": 1 / 2, "recall": 7 / 18, "f1": (2 / 3 + 2 / 5) / 3}
    )
    assert evaluation.g_measure(1) == pytest.approx(np.sqrt(1 / 6))
    assert evaluation.false_alarm_rate(0) == pytest.approx(1 / 3)
    assert "a       2      1      0      0" in evaluation.stats()


def test_every_position_of_an_image_is_an_example():
    images = SCORES.reshape(10, 5, 4, 4).transpose(0, 3, 1, 2)
    evaluation = sd.Evaluation().eval(CLASSES.reshape(10, 5, 4), images)
    assert evaluation.accuracy() == np.mean(SAID == CLASSES)


def test_calibration():
    said = np.array([0.15, 0.11, 0.95, 1.0])
    calibration = sd.EvaluationCalibration(histogram_bins=2)
    calibration.eval([0, 1, 1, 1], np.stack([1 - said, said], axis=1))
    np.testing.assert_allclose(calibration.reliability_diagram(1), [[0.13, 0.975], [0.5, 1]])
    assert calibration.probability_histogram(1).tolist() == [2, 2]
    assert calibration.residual_histogram(1).tolist() == [3, 1]
    assert calibration.calibration_error(1) == pytest.approx((0.37 + 0.025) / 2)


def test_evaluate_runs_the_graph_in_batches(backend):
    graph, data = regression(backend), examples()
    error = abs(graph.output(data)["out"] - data["y"])
    worst = sd.CustomEvaluation(lambda labels, said: abs(labels - said).max(axis=1))
    data = {"x": data["x"], "truth": data["y"]}
    errors, _ = graph.evaluate(data, sd.RegressionEvaluation(), worst, batch_size=5)
    assert errors.mean_absolute_error(0) == pytest.approx(error[:, 0].mean(), rel=1e-5)
    assert worst.value() == pytest.approx(error.max(axis=1).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: sd.Evaluation().accuracy(), "seen no examples"),
        (lambda: sd.Evaluation().eval([4], SCORES[:1]), "classes are 0 to 3"),
        (lambda: sd.Evaluation().eval(CLASSES[:5], SCORES), r"labels \[5\] do not fit"),
        (lambda: sd.Evaluation().eval([0], [[np.nan, 1]]), "hold NaN"),
        (lambda: sd.Evaluation().eval([0], [[2.5]]), "needs probabilities"),
        (lambda: sd.Evaluation().eval([0], SCORES[:1]).eval([0], [[1, 0]]), "earlier ones 4"),
        (lambda: sd.Evaluation().merge(sd.Evaluation(top_n=2)), "cannot merge"),
        (lambda: sd.ROC().eval(CLASSES, SCORES), "ROCMultiClass"),
        (lambda: sd.ROC.from_json("[]"), "no saved evaluation"),
        (lambda: regression().evaluate({"x": examples()["x"]}), "labels="),
        (lambda: regression().evaluate(examples(), labels="z"), "no array of labels"),
    ],
)
def test_misuse_is_explained(misuse, words):
    with pytest.raises(sd.SameDiffError, match=words):
        misuse()


@pytest.mark.parametrize(
    ("kind", "labels", "predictions", "words"),
    [
        (sd.EvaluationBinary, [1, 0], [0.3, -2], "threshold=0"),
        (sd.EvaluationBinary, [0.3, -2], [1, 0], "They come first"),
        (sd.ROCBinary, [0, 1, 2], [0.1, 0.5, 0.9], "found the label 2"),
        (sd.Evaluation, [[3.5, -1]], [[1, 0]], "They come first"),
        (sd.Evaluation, [[0, 0]], [[1, 0]], "name no class"),
    ],
)
def test_what_would_be_misread_is_refused(kind, labels, predictions, words):
    with pytest.raises(sd.SameDiffError, match=words):
        kind().eval(labels, predictions)


@pytest.mark.parametrize("labels", [[1, 0, 0], [1, -1, -1], [255, 0, 0]])
def test_logits_are_cut_where_asked(labels):
    assert sd.EvaluationBinary(0).eval(labels, [0.3, -0.3, 2]).accuracy() == pytest.approx(2 / 3)


def test_a_probability_that_rounding_moved_past_its_range_is_no_logit():
    predictions = np.float32([1 + 1.2e-7, -6e-8, 0.7])
    assert sd.EvaluationBinary().eval([1, 0, 0], predictions).accuracy() == pytest.approx(2 / 3)
