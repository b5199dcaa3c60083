"""Ends training once it has stopped getting better."""

from __future__ import annotations

import math
import re
from typing import Literal

from samediff.core.errors import ArgumentError, UnknownNameError
from samediff.graph.variable import VariableType
from samediff.training.listeners.base import Listener, Progress
from samediff.training.settings import checked_count, is_number

# The words in a measure's name that say which way is better.
_WORDS = {
    "min": "loss|error|err|mse|rmse|mae|mape|msle|logloss|nll|perplexity",
    "max": "accuracy|acc|precision|recall|f1|auroc|auprc|auc|pearson|r2|dice|iou|miou|psnr|ssim",
}


class EarlyStopping(Listener):
    """Stops once `monitor` has not improved for `patience` measurements; keeps the best weights.

    `mode` says whether lower ("min") or higher ("max") is better. It may be left out for the
    loss, the built-in metrics, and names that speak of an error, an accuracy or the like.
    """

    def __init__(
        self,
        monitor: str = "validation_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
        restore_best: bool = True,
    ) -> None:
        if mode not in ("min", "max", None):
            raise ArgumentError(f"mode cannot be {mode!r}. Use 'min' or 'max'.")
        if not is_number(min_delta) or min_delta < 0:
            raise ArgumentError(f"min_delta cannot be {min_delta!r}. Use a number from 0.")
        self.monitor, self.patience = monitor, checked_count("patience", patience)
        self.min_delta, self.restore_best = min_delta, restore_best
        measure = monitor.removeprefix("validation_").partition("/")[0]  # without its output's name
        self.mode = mode or _usual_mode(measure)
        self._follows_config = mode is None and measure == "loss"

    # All that it knows is in the training state, so that a resumed run decides the same.

    def epoch_start(self, at: Progress) -> str | None:
        return self.STOP if self._since_best(at) >= self.patience else None

    def epoch_end(self, at: Progress) -> None:
        record = at.history.records[-1]
        if self.monitor not in record:
            if "validation_loss" in record or not self.monitor.startswith("validation_"):
                raise UnknownNameError.among("measure", self.monitor, record)
        elif self.restore_best and self._since_best(at) == 0:
            at.state.best_weights = {
                x.name: x.value
                for x in at.graph.variables
                if x.variable_type is VariableType.VARIABLE
            }

    def operation_end(self, at: Progress) -> None:
        for name, array in at.state.best_weights.items():
            if name in at.graph and at.graph[name].shape == array.shape:  # unless edited since
                at.graph[name].value = array

    def _since_best(self, at: Progress) -> int:
        is_maximised = self._follows_config and at.config is not None and not at.config.minimize
        best, since, sign = math.inf, 0, -1 if self.mode == "max" or is_maximised else 1
        for value in (sign * r[self.monitor] for r in at.history.records if self.monitor in r):
            best, since = (value, 0) if value < best - self.min_delta else (best, since + 1)
        return since


def _usual_mode(measure: str) -> str:
    words = re.findall("[a-z][a-z0-9]*", re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", measure).lower())
    modes = [m for m, known in _WORDS.items() if any(re.fullmatch(known, w) for w in words)]
    if words[-1:] in (["loss"], ["error"]):  # as in "dice_loss"
        modes = ["min"]
    if len(modes) != 1 or {"neg", "negative", "minus"}.intersection(words):
        raise ArgumentError(
            f"no measure is named {measure!r} among the usual ones, so it is not known whether "
            "lower or higher is better. Pass mode='min' or mode='max'.",
            "EarlyStopping",
        )
    return modes[0]
