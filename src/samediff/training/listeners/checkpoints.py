"""Saves a run as it goes, so that it can be resumed."""

from __future__ import annotations

import math
import os
import re
import time
from pathlib import Path
from typing import Any

from samediff.core.errors import ArgumentError
from samediff.formats.files import made_folder
from samediff.graph.variable import VariableType
from samediff.training.config import TrainingConfig
from samediff.training.listeners.base import Listener, Progress
from samediff.training.settings import checked_count, is_number

# How often those that make their own checkpoints do so.
CHECKPOINT_SECONDS = 120


class CheckpointListener(Listener):
    """Saves the graph with its training state: as often as asked, and on Ctrl-C.

    `path` is a `.samediff` file, which each checkpoint replaces, or a folder for numbered ones.
    Of those it keeps all, or the last `keep_last` and every `keep_every`-th. Unless another
    interval is given, a checkpoint follows each epoch.

    With `trained_only`, it leaves out the nodes and the frozen weights. Such a checkpoint is small,
    and serves only `resume_from`.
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
        trained_only: bool = False,
    ) -> None:
        def count(name: str, value: int | None) -> int:
            return 0 if value is None else checked_count(name, value)

        if every_seconds is not None and not (is_number(every_seconds) and every_seconds > 0):
            raise ArgumentError(f"every_seconds cannot be {every_seconds!r}. Use a number above 0.")
        if every_epochs is every_iterations is every_seconds is None:
            every_epochs = 1
        self.path = Path(os.path.expanduser(path))
        self._is_one_file = self.path.suffix.lower() == ".samediff"
        if self.path.suffix.lower() == ".onnx":
            raise ArgumentError(f"{self.path} cannot hold the training state. Use .samediff.")
        self._epochs = count("every_epochs", every_epochs)
        self._iterations = count("every_iterations", every_iterations)
        self._seconds, self._saved_at = every_seconds or math.inf, time.monotonic()
        self._keep_last = count("keep_last", keep_last)
        self._keep_every = count("keep_every", keep_every)
        self._trained_only = trained_only

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint, also of an earlier process; None if there is none."""
        if self._is_one_file:
            return self.path if self.path.exists() else None
        numbered = self._numbered()
        return numbered[max(numbered)] if numbered else None

    def operation_start(self, at: Progress) -> None:
        # Better to fail now than at the first checkpoint.
        for config in _configs(at.graph):
            config.to_json()
        made_folder(self.path.parent if self._is_one_file else self.path)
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
        graph = _trained_part(at.graph) if self._trained_only else at.graph
        if self._is_one_file:
            graph.save(self.path)
        else:
            earlier = self._numbered()
            number = max(earlier, default=0) + 1
            graph.save(self.path / f"checkpoint-{number:06}.samediff")
            for n, path in earlier.items():
                is_milestone = self._keep_every and n % self._keep_every == 0
                if self._keep_last and n <= number - self._keep_last and not is_milestone:
                    path.unlink(missing_ok=True)
        self._saved_at = time.monotonic()

    def _numbered(self) -> dict[int, Path]:
        found = (re.fullmatch(r"checkpoint-(\d+)\.samediff", p.name) for p in self.path.glob("*"))
        return {int(match[1]): self.path / match[0] for match in found if match}


def _configs(graph: Any) -> list[TrainingConfig]:
    configs = [graph.training_config, *(each.config for each in graph.trainers.values())]
    return [config for config in configs if config is not None]


def _trained_part(graph: Any) -> Any:
    """Shares the variables and the state. Placeholders stand for what the configuration names."""
    part = type(graph)()
    for x in graph.variables:
        if x.variable_type is VariableType.VARIABLE:
            part.add_stored(x.weight, x.variable_type, x.name)
    part.metadata.update(graph.metadata)
    if (config := graph.training_config) is not None:
        part.training_config = _config_for(part, graph, config)
        part.training_state = graph.training_state
    for name, each in graph.trainers.items():
        if weights := [part[x.name] for x in each.weights]:
            config = _config_for(part, graph, each.config)
            part.trainer(config, weights, name=name).state = each.state
    return part


def _config_for(part: Any, graph: Any, config: TrainingConfig) -> TrainingConfig:
    named = {
        field: [x.name for x in graph.resolve(getattr(config, field) or ())]
        for field in ("feature_mapping", "label_mapping")
    }
    named["loss"] = [x.name for x in graph.resolve(config.losses)]
    for name in (name for name in named["loss"] if name not in part):
        part.placeholder(name)
    return config.replace(**named)
