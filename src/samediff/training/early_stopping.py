"""Ends training once it has stopped getting better."""

from __future__ import annotations

import math
import re
from typing import Literal

from samediff.core.errors import ArgumentError, UnknownNameError
from samediff.graph.variable import VariableType
from samediff.training.history import History
from samediff.training.listeners import Listener, Progress
from samediff.training.settings import checked_count, is_number


class EarlyStopping(Listener):
    """Stops once `monitor` has not improved for `patience` measurements; keeps the best weights.

    `mode` says whether lower ("min") or higher ("max") is better. By default, lower is for names
    that speak of a loss or an error.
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
        self.mode = mode or ("min" if re.search("loss|error|mse|mae", monitor) else "max")

    # All that it knows is in the training state, so that a resumed run decides the same.

    def epoch_start(self, at: Progress) -> str | None:
        return self.STOP if self._since_best(at.history) >= self.patience else None

    def epoch_end(self, at: Progress) -> None:
        record = at.history.records[-1]
        if self.monitor not in record:
            if "validation_loss" in record or not self.monitor.startswith("validation_"):
                raise UnknownNameError.among("measure", self.monitor, record)
        elif self.restore_best and self._since_best(at.history) == 0:
            at.state.best_weights = {
                x.name: x.value
                for x in at.graph.variables
                if x.variable_type is VariableType.VARIABLE
            }

    def operation_end(self, at: Progress) -> None:
        for name, array in at.state.best_weights.items():
            at.graph[name].value = array

    def _since_best(self, history: History) -> int:
        best, since, sign = math.inf, 0, 1 if self.mode == "min" else -1
        for value in (sign * r[self.monitor] for r in history.records if self.monitor in r):
            best, since = (value, 0) if value < best - self.min_delta else (best, since + 1)
        return since
