"""Trains a language model's graph, through a second graph that shares its weights."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

from samediff.core.errors import ArgumentError
from samediff.facade.samediff import SameDiff
from samediff.graph.graph import sources_of
from samediff.graph.variable import SDVariable, VariableType
from samediff.language.signature import Signature
from samediff.language.tuning.examples import Encoded, Padded
from samediff.language.tuning.loss import COUNTS, IDS, LOSS, build_loss
from samediff.loading import load
from samediff.training.adapters.editing import attach, initial_factors
from samediff.training.adapters.layers import layers_in
from samediff.training.config import TrainingConfig
from samediff.training.history import History
from samediff.training.listeners.base import Listener
from samediff.training.listeners.checkpoints import CHECKPOINT_SECONDS, CheckpointListener

DEFAULT_RANK, DEFAULT_RATE = 8, 3e-4


class Tuner:
    def __init__(self, graph: SameDiff, signature: Signature) -> None:
        self._graph, self._signature = graph, signature
        self._built: tuple[int, SameDiff] | None = None

    def adapt_linear_layers(self, rank: int = DEFAULT_RANK, seed: int = 0) -> list[SDVariable]:
        """All but the head, as PEFT's "all-linear" is, and with its usual alpha."""
        logits = self._graph[self._signature.logits]
        needed, vocabulary = set(sources_of([logits])), (logits.shape or [None])[-1]
        layers = [x for x in layers_in(self._graph) if x.weight in needed and x.is_free]
        heads = [x for x in layers if x.shape[not x.has_outputs_first] == vocabulary]
        if not (layers := [x for x in layers if x not in heads[-1:]] or layers):
            raise ArgumentError("the model has no linear layer that can take an adapter.")
        return attach(self._graph, initial_factors(layers, rank, 2 * rank, seed))

    def fit(
        self,
        examples: Sequence[Encoded],
        validation: Sequence[Encoded] | None,
        config: TrainingConfig,
        checkpoint: str | os.PathLike[str] | None,
        listeners: Iterable[Listener],
        **options: Any,
    ) -> History:
        if not any(x.variable_type is VariableType.VARIABLE for x in self._graph.variables):
            self.adapt_linear_layers(seed=options["seed"])
        trainee, listeners = self._trainee(), [*self._graph.listeners, *listeners]
        if checkpoint is not None:
            saver = CheckpointListener(
                checkpoint, every_epochs=1, every_seconds=CHECKPOINT_SECONDS, trained_only=True
            )
            listeners.append(saver)
            if options["resume"] and saver.latest:
                trainee.resume_from(load(saver.latest))
                self._graph.training_state = trainee.training_state
        trainee.training_config = config.replace(loss=LOSS)
        held_out = _columns(validation) if validation else None
        return trainee.fit(_columns(examples), validation=held_out, listeners=listeners, **options)

    def _trainee(self) -> SameDiff:
        """It lasts until the model is edited, so that a second call compiles nothing."""
        graph, built = self._graph, self._built
        if not (
            built and built[0] == graph.version and built[1].training_state is graph.training_state
        ):
            trainee = SameDiff(**dataclasses.asdict(graph._runner.options))
            build_loss(trainee, graph, self._signature)
            trainee.training_state = graph.training_state
            built = self._built = graph.version, trainee
        return built[1]


def _columns(examples: Sequence[Encoded]) -> dict[str, Padded]:
    return {IDS: Padded([x.ids for x in examples]), COUNTS: Padded([x.counts for x in examples])}
