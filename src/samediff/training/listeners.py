"""Hooks into `fit`, and the listeners that report, stop early and keep checkpoints."""

from __future__ import annotations

import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

from samediff.backends.explaining import Plan
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, FileError, UnknownNameError
from samediff.graph.graph import Reference
from samediff.graph.plumbing import HidesPlumbing
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.training.history import History
from samediff.training.settings import checked_count, is_number
from samediff.training.state import TrainingState

Operation: TypeAlias = Literal["training", "validation", "evaluation", "inference"]


def _no_gradients() -> Plan:
    raise ArgumentError("only training has gradients to time. Use graph.explain(feeds).")


@dataclass
class Progress:
    """Where a run of `fit`, or another operation, stands. Listeners read it."""

    graph: Any
    state: TrainingState  # has `epoch`, `iteration`, and `position` in the epoch
    operation: Operation
    epochs: range = range(0)  # all of this run's
    batches_per_epoch: int | None = None
    history: History = field(default_factory=History)  # this run's
    explain: Callable[[], Plan] = _no_gradients  # times the kernels of the latest gradients
    loss: float = math.nan  # of the latest batch
    learning_rate: float = math.nan
    values: dict[str, Array] = field(default_factory=dict)  # the required variables, by name


class Listener(HidesPlumbing):
    """Override the hooks that you need. Those that return `Listener.STOP` end training."""

    _plumbing = ("overrides",)
    STOP: ClassVar = "stop"
    # Under mpiexec, a listener that only writes or shows things runs on the first rank alone.
    first_rank_only: ClassVar[bool] = False

    def is_active(self, operation: Operation) -> bool:
        """Whether to be called in "training", "validation", "evaluation" or "inference".

        The last three have only the hooks for operations, ops and activations.
        """
        return operation == "training"

    def required_variables(self) -> Sequence[Reference]:
        """What each step is also to compute, for `at.values`."""
        return ()

    def watches_ops(self, at: Progress) -> bool:
        """Whether the next batch is to run op by op too: by default, if either hook is yours."""
        return self.overrides("pre_op_execution") or self.overrides("op_execution")

    def overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Listener, hook)

    def operation_start(self, at: Progress) -> None:
        """Before the first epoch, or the first batch of another operation."""

    def epoch_start(self, at: Progress) -> str | None:
        """Before an epoch's first batch."""

    def iteration_start(self, at: Progress) -> None:
        """Before an update's first batch."""

    def pre_op_execution(self, at: Progress, node: Node, inputs: Sequence[Any]) -> None:
        """Before each op of the forward pass, which for this is run once more, in NumPy."""

    def op_execution(self, at: Progress, node: Node, outputs: Sequence[Any]) -> None:
        """After each op of that pass."""

    def pre_update(self, at: Progress, variable: SDVariable, update: Array) -> None:
        """Before `update` is subtracted from a weight. For this, it is computed once more."""

    def activation_available(self, at: Progress, variable: SDVariable, value: Array) -> None:
        """After each batch, for each of the required variables."""

    def iteration_done(self, at: Progress) -> str | None:
        """After an update."""

    def validation_done(self, at: Progress) -> str | None:
        """After validation, whose results are in the last record of `at.history`."""

    def epoch_end(self, at: Progress) -> str | None:
        """After an epoch, which `at.state.epoch` and `at.history` already count."""

    def interrupted(self, at: Progress) -> None:
        """After Ctrl-C, between two steps. KeyboardInterrupt follows."""

    def operation_end(self, at: Progress) -> None:
        """After the last epoch or batch, or when a listener has stopped training."""

    def close(self) -> None:
        """However the call ends, even by an error."""


def active_in(operation: Operation, listeners: Iterable[Listener]) -> list[Listener]:
    for listener in (listeners := list(listeners)):
        if not isinstance(listener, Listener):
            raise ArgumentError(f"{listener!r:.60} is no instance of samediff.Listener.")
    return [each for each in listeners if each.is_active(operation)]


def relay(hook: str, listeners: Sequence[Listener], at: Progress) -> Callable[..., object]:
    """A function that calls one hook of all the listeners."""
    return lambda *details: [getattr(each, hook)(at, *details) for each in listeners]


class HistoryListener(Listener):
    """Keeps in `history` each epoch that it sees: over several calls, and when `fit` raises."""

    def __init__(self) -> None:
        self.history = History()

    def epoch_end(self, at: Progress) -> None:
        self.history.records.append(at.history.records[-1])


class ScoreListener(Listener):
    """Prints the loss to stderr every so many iterations, and each epoch's record."""

    first_rank_only = True

    def __init__(self, frequency: int = 10) -> None:
        self.frequency = checked_count("frequency", frequency)

    def iteration_done(self, at: Progress) -> None:
        if at.state.iteration % self.frequency == 0:
            print(f"iteration {at.state.iteration}: loss {at.loss:.4g}", file=sys.stderr)

    def epoch_end(self, at: Progress) -> None:
        print(epoch_summary(at), file=sys.stderr)


def epoch_summary(at: Progress) -> str:
    """The latest epoch in one line: its losses, and the first metric of training and validation."""
    record = at.history.records[-1]
    shown = ["loss", "validation_loss"]
    metrics = [name for name in record if name.startswith("validation_") and name not in shown]
    measures = (
        f"{n.replace('_', ' ')} {record[n]:.4g}" for n in shown + metrics[:1] if n in record
    )
    return f"epoch {len(at.history)}/{len(at.epochs)}: {', '.join(measures)}"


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


class CheckpointListener(Listener):
    """Saves the graph with its training state: as often as asked, and on Ctrl-C.

    `path` is a `.samediff` file, which each checkpoint replaces, or a folder for numbered ones.
    Of those it keeps all, or the last `keep_last` and every `keep_every`-th. Unless another
    interval is given, a checkpoint follows each epoch.
    """

    first_rank_only = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every_epochs: int | None = None,
        every_iterations: int | None = None,
        every_seconds: float | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
    ) -> None:
        def count(name: str, value: int | None) -> int:
            return 0 if value is None else checked_count(name, value)

        if every_seconds is not None and not (is_number(every_seconds) and every_seconds > 0):
            raise ArgumentError(f"every_seconds cannot be {every_seconds!r}. Use a number above 0.")
        if every_epochs is every_iterations is every_seconds is None:
            every_epochs = 1
        self.path = Path(path)
        if self.path.suffix == ".onnx":
            raise ArgumentError(f"{self.path} cannot hold the training state. Use .samediff.")
        self._epochs = count("every_epochs", every_epochs)
        self._iterations = count("every_iterations", every_iterations)
        self._seconds, self._saved_at = every_seconds or math.inf, time.monotonic()
        self._keep_last = count("keep_last", keep_last)
        self._keep_every = count("keep_every", keep_every)

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint, also of an earlier process; None if there is none."""
        if self.path.suffix == ".samediff":
            return self.path if self.path.exists() else None
        numbered = self._numbered()
        return numbered[max(numbered)] if numbered else None

    def operation_start(self, at: Progress) -> None:
        # Better to fail now than at the first checkpoint.
        at.graph.training_config.to_json()
        folder = self.path.parent if self.path.suffix == ".samediff" else self.path
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot make the folder {folder}: {error.strerror}.") from None
        self._saved_at = time.monotonic()

    def iteration_done(self, at: Progress) -> None:
        is_due = self._iterations and at.state.iteration % self._iterations == 0
        if is_due or time.monotonic() - self._saved_at >= self._seconds:
            self._save(at)

    def epoch_end(self, at: Progress) -> None:
        if self._epochs and at.state.epoch % self._epochs == 0:
            self._save(at)

    def interrupted(self, at: Progress) -> None:
        self._save(at)

    def _save(self, at: Progress) -> None:
        if self.path.suffix == ".samediff":
            at.graph.save(self.path)
        else:
            earlier = self._numbered()
            number = max(earlier, default=0) + 1
            at.graph.save(self.path / f"checkpoint-{number:06}.samediff")
            for n, path in earlier.items():
                is_milestone = self._keep_every and n % self._keep_every == 0
                if self._keep_last and n <= number - self._keep_last and not is_milestone:
                    path.unlink(missing_ok=True)
        self._saved_at = time.monotonic()

    def _numbered(self) -> dict[int, Path]:
        found = (re.fullmatch(r"checkpoint-(\d+)\.samediff", p.name) for p in self.path.glob("*"))
        return {int(match[1]): self.path / match[0] for match in found if match}
