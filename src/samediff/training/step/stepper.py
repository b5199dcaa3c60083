"""Takes training steps: feeds the programs, and keeps the counters."""

from __future__ import annotations

import math
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

from samediff.backends.executable import Executable
from samediff.backends.feeds import Feeds, keys_for, require_mapping
from samediff.backends.plan import Plan
from samediff.core.dtypes import Array
from samediff.core.errors import UnsupportedError
from samediff.core.types import TensorType
from samediff.graph.graph import Graph, sources_of
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.training.config import TrainingConfig
from samediff.training.state import TrainingState
from samediff.training.step.diagnosis import NotFiniteError, first_fault
from samediff.training.step.programs import Programs
from samediff.training.step.tracing import Observer, checked_feeds, trace
from samediff.training.validation import ValidationPass
from samediff.transforms.reach import describe_unreached

# Is shown each weight, with what is about to be subtracted from it.
Preview: TypeAlias = Callable[[SDVariable, Array], object] | None


class Stepper:
    """Trains one version of a graph. `config` may be replaced by another of the same form.

    `take` returns the loss, then the values of `score_names`, then those of `watched`, and
    last the terms of `formulas`.
    """

    def __init__(
        self,
        graph: Graph,
        config: TrainingConfig,
        state: TrainingState,
        weights: Sequence[SDVariable],
        losses: Sequence[SDVariable],
        watched: Sequence[SDVariable],
        prepare: Callable[[Task], Executable],
        fed_ranks: Mapping[SDVariable, int],
    ) -> None:
        self.config, self.state = config, state
        self._handle, self._prepare = graph.handle, prepare
        self._programs = Programs(config, state, weights, losses, watched, fed_ranks)
        self.score_names, self.formulas = self._programs.score_names, self._programs.formulas
        self._losses, self._fed_ranks = losses, fed_ranks
        # Without their ranks, the loss cannot be taken apart to find its formula.
        self.shapeless = [
            x for x in sources_of(losses) if isinstance(x.type, TensorType) and x.shape is None
        ]
        self._validations: dict[tuple[SDVariable, ...], ValidationPass] = {}
        self._keys: dict[tuple[Any, ...], list[Any]] = {}
        self._warn_of_unreached(weights)

    def take(self, feeds: Feeds, preview: Preview = None) -> list[Array]:
        """Learn from one batch, with an update if that is due."""
        state = self.state
        if preview is not None:
            self._show(preview, self._run(self._preview, feeds, 1, state.run_number))
        results = self._run(self._updating, feeds, 1, state.run_number)
        if not math.isfinite(results[0]):
            self._fail(self._fault(feeds, state.run_number))
        state.batches += 1
        state.iteration += 1
        return results

    def flush(self, preview: Preview = None) -> None:
        """Make an update from the batches that are accumulated, if there are any."""

    def validation(self, wanted: tuple[SDVariable, ...]) -> ValidationPass:
        if wanted not in self._validations:
            is_sum = self.config.loss_is_sum
            self._validations[wanted] = ValidationPass(
                self._losses, wanted, is_sum, self._fed_ranks, self._prepare
            )
        return self._validations[wanted]

    def trace(self, feeds: Feeds, before: Observer, after: Observer) -> None:
        """Run the forward pass of the next step op by op."""
        trace(self._programs.losses, self._checked(feeds), self.state.run_number, after, before)

    def explain(self, feeds: Feeds) -> Plan:
        """Time the kernels that compute the gradients."""
        task = self._programs.gradients_alone()
        if (explain := getattr(self._prepare(task), "explain", None)) is None:
            raise UnsupportedError("there are kernels to time only with backend='compiled'.")
        plan: Plan = explain([feeds[key] for key in self._keys_of(task, feeds)], 0)
        return plan

    @property
    def _graph(self) -> Graph:
        """The graph holds its steppers, and should not wait for a cycle to be collected."""
        return self._handle()

    @cached_property
    def _updating(self) -> Executable:
        return self._prepare(self._programs.whole_step())

    @cached_property
    def _preview(self) -> Executable:
        return self._prepare(self._programs.preview(self._updating.task))

    def _show(self, preview: Callable[[SDVariable, Array], object], updates: list[Array]) -> None:
        for w, update in zip(self._programs.gradients, updates):
            preview(self._graph[w.name], update)

    def _run(self, executable: Executable, feeds: Feeds, share: float, number: int) -> list[Array]:
        try:
            keys = self._keys[executable, *feeds]
        except (KeyError, TypeError):
            keys = self._keys_of(executable.task, require_mapping(feeds))
            self._keys[executable, *feeds] = keys
        controls = self._programs.controls(self.config, self.state, share)
        return executable([controls if key is None else feeds[key] for key in keys], number)

    def _keys_of(self, task: Task, feeds: Feeds) -> list[Any]:
        """The key in `feeds` of each input of `task`, and None for the controls."""
        fed = [x for x in task.inputs if x is not self._programs.control_input]
        keys = dict(zip(fed, keys_for(self._graph, fed, list(feeds))))
        return [keys.get(x) for x in task.inputs]

    def _checked(self, feeds: Feeds) -> dict[str, Any]:
        return checked_feeds(self._graph, self._programs.losses, feeds)

    def _fault(self, feeds: Feeds, number: int) -> str:
        return first_fault(self._programs.losses, self._checked(feeds), number)

    def _fail(self, fault: str) -> NoReturn:
        raise NotFiniteError(
            f"{fault} The weights and the updater state are as they were. "
            "Check the data, or lower the learning rate.",
            f"iteration {self.state.iteration}",
        )

    def _warn_of_unreached(self, trained: Sequence[SDVariable]) -> None:
        reached = {w.weight for w in (*self._programs.gradients, *self._programs.statistics)}
        weights = [
            x for x in trained if x.weight not in reached and x.name not in self.state.reported
        ]
        if weights:
            self.state.reported.update(x.name for x in weights)
            warnings.warn(
                f"no gradient of the loss reaches {describe_unreached(self._losses, weights)}. "
                "Training leaves them as they are. If that is meant, freeze them with "
                "convert_to_constants.",
                stacklevel=_frames_to_user(),
            )


def _frames_to_user() -> int:
    """The `stacklevel` at which the caller's warning points at code outside the package."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    names = ((level, frame.f_globals.get("__name__", "")) for level, (frame, _) in frames)
    return next((level for level, name in names if not name.startswith("samediff.")), 1)
