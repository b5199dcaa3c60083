"""The hooks into `fit`, and into the other operations of a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from samediff.backends.plan import Plan
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError
from samediff.graph.graph import Reference
from samediff.graph.plumbing import HidesPlumbing
from samediff.graph.variable import Node, SDVariable
from samediff.training.config import TrainingConfig
from samediff.training.history import History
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
    config: TrainingConfig | None = None  # of the trainer that is at work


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
