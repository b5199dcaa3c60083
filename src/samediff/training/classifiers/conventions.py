"""Finds how a classifier wants its pixels scaled, by trying the usual ways on some pictures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError
from samediff.graph.variable import SDVariable
from samediff.training.classifiers.batch_size import baked_batch_size, inputs_of
from samediff.training.classifiers.datasets import Examples, Rows
from samediff.training.classifiers.head import SQUASHING, class_count, logits_behind
from samediff.training.classifiers.preprocessing import Preprocessing

_SAMPLE_SIZE, _BATCH_SIZE = 160, 32
# A swing is how far a model's logits move between pictures: about 10 for a trained network. Pixels
# of 0 to 255 in place of standardised ones, or the reverse, change it up to 60 times.
_POSSIBLE_SWING, _TYPICAL_SWING = (0.4, 120), (4, 25)
_FAINT = 1 / 5  # of a typical swing under another convention
_SURE = 2.5  # standard deviations


@dataclass(frozen=True)
class _Trial:
    """The classes that were `predicted` under one convention, for pictures with these `labels`."""

    preprocessing: Preprocessing
    logits: Array
    predicted: Array
    labels: Array
    swing: float
    is_faint: bool = False

    @property
    def is_in_range(self) -> bool:
        return _POSSIBLE_SWING[0] <= self.swing <= _POSSIBLE_SWING[1] and not self.is_faint

    @property
    def hits(self) -> Array:
        return np.asarray(self.predicted == self.labels)

    @property
    def beats_chance(self) -> bool:
        chance, count = np.mean(self.predicted[:, None] == self.labels), len(self.labels)
        margin = _SURE * math.sqrt(count * chance * (1 - chance))
        return bool(self.hits.sum() > count * chance + margin or (self.hits.all() and chance < 1))

    @property
    def is_stuck(self) -> bool:
        return len(set(self.predicted)) == 1 < len(set(self.labels))

    def beats(self, other: _Trial, deviations: float) -> bool:
        """By the sign test, over the pictures that only one of them gets right."""
        wins, losses = (self.hits & ~other.hits).sum(), (other.hits & ~self.hits).sum()
        return bool(wins - losses > deviations * math.sqrt(wins + losses))


def settled_for_scoring(scores: SDVariable, examples: Examples) -> Examples:
    """For examples whose labels are the model's own classes."""
    trials = _trials(scores, examples)
    if skilled := [trial for trial in trials if trial.beats_chance]:
        return examples.preprocessed(_usual_or_best(skilled, 1))
    # Either the sample is too small to tell, or the model is simply bad, or none of them suits it.
    usual, is_alike = trials[0], len({trial.predicted.tobytes() for trial in trials}) == 1
    is_beaten = any(trial.beats(usual, 1) for trial in trials if trial.is_in_range)
    is_fit = (usual.is_in_range or is_alike) and not usual.is_stuck and not is_beaten
    if not (is_fit or _is_blind(trials)):
        raise _unsettled(usual.preprocessing, "none of the usual ways clearly suits it")
    return examples.preprocessed(usual.preprocessing)


def settled_for_tuning(scores: SDVariable, examples: Examples) -> Examples:
    """For classes that may be new to the model, whose old logits then serve as features."""
    trials = _trials(scores, examples)
    may_be_known = class_count(scores) == len(examples.classes)
    if may_be_known and (skilled := [trial for trial in trials if trial.beats_chance]):
        in_range = [trial for trial in skilled if trial.is_in_range]
        return examples.preprocessed(_usual_or_best(in_range or skilled, 1))
    probes = [
        replace(trial, predicted=_by_nearest_mean(trial.logits, trial.labels))
        for trial in trials
        if trial.is_in_range or _is_blind(trials)
    ]
    if not probes:
        raise _unsettled(trials[0].preprocessing, "none of the usual ways clearly suits it")
    return examples.preprocessed(_usual_or_best(probes, _SURE))


def settled_without_labels(
    outputs: Sequence[SDVariable], pictures: Array, preprocessing: Preprocessing
) -> Preprocessing:
    """A guess stands only if a classifier names the same classes in every way that may suit it.

    `pictures` holds paths, or their pixels.
    """
    if not preprocessing.candidates:
        return preprocessing
    scores, inputs = outputs[0], inputs_of(outputs[0])
    is_classifier = len(outputs) == 1 and scores.is_differentiable and class_count(scores) > 1
    if not is_classifier or len(inputs) != 1:
        raise _unsettled(preprocessing, "its results cannot show it")
    rows = Rows(pictures, numbers := np.arange(len(pictures)), preprocessing)
    trials = _trials(scores, Examples({inputs[0].name: rows}, numbers, []))
    first, *others = [trial for trial in trials if trial.is_in_range] or trials
    if others and first is not trials[0]:
        raise _unsettled(preprocessing, "the most usual way does not suit it")
    if any((trial.predicted != first.predicted).any() for trial in others):
        raise _unsettled(preprocessing, "its answer differs among the usual ways")
    return first.preprocessing


def _trials(scores: SDVariable, examples: Examples) -> list[_Trial]:
    sample = examples.subset(np.random.default_rng(0).permutation(len(examples))[:_SAMPLE_SIZE])
    logits, count = logits_behind(scores, SQUASHING), len(sample)
    size = baked_batch_size(inputs_of(scores)) or min(count + 2, _BATCH_SIZE)
    # Black and white follow the sample, whose own pictures may all be much alike.
    rows = np.arange(count + 2 + -(count + 2) % size) % count
    feeds = {}
    for name, x in sample.inputs.items():
        if x.preprocessing:
            feeds[name] = x.preprocessing.pixels(x.stored(slice(None)))[rows]
            feeds[name][count], feeds[name][count + 1] = 0, 255
        else:
            feeds[name] = x[rows]

    def run(convention: Preprocessing, start: int) -> Array:
        batch = {name: x[start : start + size] for name, x in feeds.items()}
        for name, x in sample.preprocessed(convention).inputs.items():
            batch[name] = x.preprocessing.values(batch[name]) if x.preprocessing else batch[name]
        return logits.eval(batch).reshape(size, -1).astype(np.float64)

    def trial(convention: Preprocessing) -> _Trial:
        found = np.concatenate([run(convention, start) for start in range(0, len(rows), size)])
        own = found[:count]
        return _Trial(convention, own, own.argmax(axis=1), sample.labels, _swing(found))

    trials = list(map(trial, sample.preprocessing.candidates if sample.preprocessing else ()))
    typical = [t.swing for t in trials if _TYPICAL_SWING[0] <= t.swing <= _TYPICAL_SWING[1]]
    return [replace(t, is_faint=t.swing < _FAINT * min(typical, default=0)) for t in trials]


def _swing(logits: Array) -> float:
    with np.errstate(invalid="ignore"):  # 16-bit floats may have overflowed
        return float(np.sqrt(np.mean(np.ptp(logits, axis=0) ** 2)))


def _is_blind(trials: Sequence[_Trial]) -> bool:
    """Whether the logits ignore the picture, as those of a head of zeros do."""
    return not any(trial.swing for trial in trials)


def _usual_or_best(trials: Sequence[_Trial], deviations: float) -> Preprocessing:
    """The most usual convention, unless the best one leads it by more than noise."""
    best = max(trials, key=lambda trial: trial.hits.sum())
    return (best if best.beats(trials[0], deviations) else trials[0]).preprocessing


def _by_nearest_mean(features: Array, labels: Array) -> Array:
    """For each example, the class whose other examples lie nearest on average."""
    classes = np.unique(labels)
    distances = np.empty((len(labels), len(classes)))
    for column, label in enumerate(classes):
        is_member = (labels == label)[:, None]
        others = is_member.sum() - is_member
        means = ((features * is_member).sum(axis=0) - features * is_member) / np.maximum(others, 1)
        found = np.linalg.norm(features - means, axis=1)
        distances[:, column] = np.where(others[:, 0], found, np.inf)
    return np.asarray(classes[distances.argmin(axis=1)])


def _unsettled(guess: Preprocessing, finding: str) -> ArgumentError:
    in_colour = (
        " Most ImageNet models take --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225, and --bgr "
        "swaps red and blue."
    )
    return ArgumentError(
        f"the model does not record how its pixels are scaled, and {finding}. Give the --mean and "
        "--std that it was trained with: --mean 0 --std 1 for pixels of 0 to 1, --mean 0.5 "
        "--std 0.5 for -1 to 1, or --mean 0 --std 1/255 for 0 to 255."
        + (in_colour if len(guess.mean) == 3 else "")
    )
