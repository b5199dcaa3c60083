"""What all evaluations share: accumulating, merging and JSON."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import FLOAT64, Array, as_array
from samediff.core.errors import ArgumentError, FeedError, FileError, ShapeError
from samediff.graph.graph import Reference
from samediff.ops.nn.labels import LABEL_SLACK
from samediff.training.settings import encoded

Tally: TypeAlias = dict[str, Array]

# Tallies are combined this many at a time, so that those that grow are not copied for each batch.
_MOST_TALLIES = 64


@dataclass(eq=False)
class Evaluator:
    """The base of evaluations. A subclass gives `_tally` and `metrics`.

    `output` names the graph's predictions and `labels` the key of the data's labels, where
    `evaluate` and `fit` cannot tell. Classes or columns lie along `axis` of the predictions, and
    every other axis counts examples.
    """

    _: KW_ONLY
    output: Reference | None = None
    labels: Reference | None = None
    axis: int = 1
    # Changed only in place: during an epoch the training state holds this list, for checkpoints.
    _tallies: list[Tally] = field(default_factory=list, init=False, repr=False)

    def eval(self, labels: Any, predictions: Any, mask: Any = None) -> Self:
        """Count one batch. `mask` has one entry for each example, which counts unless it is 0."""
        predictions, labels = as_array(predictions, FLOAT64), as_array(labels, FLOAT64)
        if predictions.ndim < 2:
            predictions = predictions.reshape(-1, 1)
        if not -predictions.ndim <= self.axis < predictions.ndim:
            raise ShapeError(
                f"predictions {shape_text(predictions.shape)} have no axis {self.axis}."
            )
        rows = (
            self._as_rows(labels, predictions.shape),
            self._as_rows(predictions, predictions.shape),
        )
        if mask is not None:
            kept = self._as_rows(as_array(mask, FLOAT64), predictions.shape, "mask").any(axis=1)
            rows = rows[0][kept], rows[1][kept]
        for name, array in zip(("labels", "predictions"), rows):
            if np.isnan(array).any():
                raise FeedError(f"the {name} hold NaN, so they cannot be judged.", self._name)
        self._absorb(self._tally(*rows) | {"columns": np.zeros(rows[1].shape[1], np.int64)})
        return self

    def merge(self, other: Self) -> Self:
        """Add what another evaluation of the same kind has counted."""
        if type(other) is not type(self) or other._options() != self._options():
            raise ArgumentError(
                f"it cannot merge {other!r}, which differs from {self!r}.", self._name
            )
        for tally in list(other._tallies):
            self._absorb(tally)
        return self

    def fresh(self) -> Self:
        """An evaluation like this one that has counted nothing."""
        return dataclasses.replace(self)

    def metrics(self) -> dict[str, float]:
        """The headline numbers by name, as `History` records them."""
        raise NotImplementedError

    def stats(self) -> str:
        return "\n".join(f"{name:<20}{value:.4f}" for name, value in self.metrics().items())

    def to_json(self) -> str:
        options = self._options() | {"output": self.output, "labels": self.labels}
        totals = self._totals if self._tallies else {}
        return json.dumps(
            {
                "class": self._name,
                "options": {name: encoded(value) for name, value in options.items()},
                "totals": {name: [x.shape, x.ravel().tolist()] for name, x in totals.items()},
            }
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            document = json.loads(text)
            if document["class"] != cls.__name__:
                raise FileError(f"the text holds a {document['class']}.", cls.__name__)
            result = cls(**document["options"])
            if totals := document["totals"]:
                result._absorb({name: np.reshape(x, shape) for name, (shape, x) in totals.items()})
        except (LookupError, TypeError, ValueError) as error:
            raise FileError(f"the text is no saved evaluation: {error!r}.", cls.__name__) from None
        return result

    def _tally(self, labels: Array, predictions: Array) -> Tally:
        """What is kept of a batch, given as matrices with one example a row."""
        raise NotImplementedError

    def _combined(self, tallies: Sequence[Tally]) -> Tally:
        return {name: np.sum([t[name] for t in tallies], axis=0) for name in tallies[0]}

    @property
    def _totals(self) -> Tally:
        if not self._tallies:
            raise FeedError("it has seen no examples. Call eval(labels, predictions).", self._name)
        if len(self._tallies) > 1:
            self._tallies[:] = [
                self._combined(self._tallies) | {"columns": self._tallies[0]["columns"]}
            ]
        return self._tallies[0]

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _kind(self) -> str:
        """Equal, in any process, for evaluations that count alike."""
        options = (
            getattr(x, "__name__", type(x).__name__) if callable(x) else x
            for x in self._options().values()
        )
        return f"{self._name}{list(options)}"

    def _options(self) -> dict[str, Any]:
        names = (f.name for f in dataclasses.fields(self) if f.init)
        return {name: getattr(self, name) for name in names if name not in ("output", "labels")}

    def _absorb(self, tally: Tally) -> None:
        found = len(tally["columns"])
        if self._tallies and (earlier := len(self._tallies[0]["columns"])) != found:
            raise ShapeError(f"these predictions have {found} columns, but earlier ones {earlier}.")
        self._tallies.append(tally)
        if len(self._tallies) >= _MOST_TALLIES:
            self._tallies[:] = [self._totals]

    def _as_rows(self, x: Array, shape: tuple[int, ...], name: str = "labels") -> Array:
        """A matrix from an array that has the predictions' `shape`, or one entry an example."""
        axis = self.axis % len(shape)
        before, after = shape[:axis], shape[axis + 1 :]
        if x.shape == shape:
            return np.moveaxis(x, axis, -1).reshape(-1, shape[axis])
        if x.shape in ((*before, *after), (*before, 1, *after)):
            return x.reshape(-1, 1)
        raise ShapeError(
            f"{name} {shape_text(x.shape)} do not fit predictions {shape_text(shape)}. They need "
            f"that shape or {shape_text((*before, *after))}; or else set axis=.",
            self._name,
        )

    def _require_same_columns(self, labels: Array, predictions: Array) -> None:
        if labels.shape != predictions.shape:
            raise ShapeError(
                f"it needs a label for each of the {predictions.shape[1]} columns.", self._name
            )

    def _require_probabilities(
        self, predictions: Array, advice: str = "Evaluate the output of a softmax or a sigmoid."
    ) -> None:
        if (outside := predictions[(predictions < 0) | (predictions > 1)]).size:
            raise FeedError(
                f"it needs probabilities, but found {outside[0]:.4g}. {advice}", self._name
            )

    def _truths(self, labels: Array) -> Array:
        """Yes or no, from probabilities, from -1 and 1, or from a picture's 0 and 255."""
        outside = labels[(labels < 0) | (labels > 1 + LABEL_SLACK)]
        if outside.size and not any(np.isin(labels, pair).all() for pair in ((-1, 1), (0, 255))):
            raise FeedError(
                f"found the label {outside[0]:.4g}, but labels lie from 0 to 1 here. "
                "They come first, and then the predictions.",
                self._name,
            )
        return labels > 0.5

    def _classes(self, labels: Array, count: int) -> Array:
        """Class numbers, from those or from one-hot rows."""
        if labels.shape[1] > 1:
            self._truths(labels)
            if not (labels > 0).any(axis=1).all():
                raise FeedError(
                    f"along axis {self.axis}, some one-hot labels name no class. Set axis=, or "
                    "leave such examples out, as eval's mask does.",
                    self._name,
                )
            return np.asarray(labels.argmax(axis=1))
        if (wrong := labels[(labels < 0) | (labels >= count) | (labels % 1 != 0)]).size:
            raise FeedError(
                f"found the label {wrong[0]:g}, but the classes are 0 to {count - 1}.", self._name
            )
        return labels[:, 0].astype(np.int64)


def ratio(a: Any, b: Any) -> Array:
    """a / b, which is NaN for 0 / 0."""
    with np.errstate(all="ignore"):
        return np.asarray(np.true_divide(a, b))


def picked(values: Array, index: int | None) -> float:
    """One class's or column's value; or with None, the mean of those that are defined."""
    if index is None:
        defined = values[~np.isnan(values)]
        return float(ratio(defined.sum(), defined.size))
    if not 0 <= index < len(values):
        raise ArgumentError(f"there is no class or column {index}. Use 0 to {len(values) - 1}.")
    return float(values[index])
