"""Training a graph, and judging it.

Most of `training` is imported by the methods that use it: a process that only runs models would
spend a tenth of `import samediff` on it.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from samediff.backends.feeds import Feeds, ranks_fed
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, GradientError, some_quoted
from samediff.facade.part import Part
from samediff.facade.running import Runner, names_of
from samediff.graph.graph import Graph, Reference
from samediff.graph.variable import SDVariable
from samediff.training.settings import checked_count, encoded
from samediff.training.step.data_parallel import Ranks, launched_ranks
from samediff.transforms.weights import trainable

if TYPE_CHECKING:
    from samediff.training.config import TrainingConfig
    from samediff.training.data import Data
    from samediff.training.evaluation.base import Evaluator
    from samediff.training.history import History
    from samediff.training.listeners.base import Listener, Operation
    from samediff.training.listeners.forward_passes import Compute, Observing
    from samediff.training.state import TrainingState
    from samediff.training.step.stepper import Stepper


class Training(Part):
    """A configuration, its state and its steps. It trains the `chosen` variables, or else all."""

    def __init__(
        self, graph: Graph, runner: Runner, chosen: list[SDVariable] | None = None
    ) -> None:
        super().__init__(graph)
        self._runner, self.chosen = runner, chosen
        self._key = object()  # among the programs, which must not lead back to the runner
        self._config: TrainingConfig | None = None

    @property
    def config(self) -> TrainingConfig | None:
        return self._config

    @config.setter
    def config(self, config: TrainingConfig | None) -> None:
        self._config, tracking = config, self._runner.tracking
        (tracking.add if config and config.batch_statistics else tracking.discard)(self._key)

    @property
    def weights(self) -> list[SDVariable]:
        weights = trainable(self._graph)
        return weights if self.chosen is None else [*filter(set(self.chosen).__contains__, weights)]

    @property
    def _steppers(self) -> dict[Hashable, Stepper]:
        return self._runner.programs.steppers.setdefault(self._key, {})

    def drop_programs(self) -> None:
        self._runner.programs.steppers.pop(self._key, None)

    def close(self) -> None:
        """Take back all that the runner holds of it."""
        self.drop_programs()
        self._runner.tracking.discard(self._key)

    def set_config(self, config: TrainingConfig | None) -> None:
        from samediff.training.config import TrainingConfig

        if config is not None:
            if not isinstance(config, TrainingConfig):
                raise ArgumentError(f"{config!r:.60} is no TrainingConfig.", "training_config")
            self._graph.resolve(config.losses)
        if config is None or self.config is None or config.form != self.config.form:
            self.drop_programs()
            if self.config is not None:
                self.state.discard_pending()
        for stepper in self._steppers.values():
            stepper.config = config or stepper.config
        self.config = config

    @cached_property
    def state(self) -> TrainingState:
        from samediff.training.state import TrainingState

        return TrainingState()

    @property
    def has_state(self) -> bool:
        return "state" in vars(self)

    @contextmanager
    def following_rename(self, variable: SDVariable, name: str) -> Iterator[None]:
        """Around a rename, so that the configuration and the state use the new name."""
        graph, config, before = self._graph, self.config, variable.name

        def renamed(given: Any) -> Any:
            if isinstance(given, tuple):
                return tuple(map(renamed, given))
            is_it = isinstance(given, str) and given in graph and graph[given] is variable
            return name if is_it else given

        if config is not None:
            fields = ("loss", "feature_mapping", "label_mapping")
            config = config.replace(**{key: renamed(getattr(config, key)) for key in fields})
        yield
        if config is not None and isinstance(config.updater, Mapping) and variable.weight:
            stored = [x.name for x in graph.variables if x.weight]
            config = config.replace(updater=config.groups_after_rename(stored, before, name))
            self.drop_programs()
        self.config = config
        if self.has_state:
            self.state.follow_rename(before, name)

    def fit_batch(self, feeds: Feeds) -> float:
        with self._runner.lock.held_after_others():
            return float(self._stepper((), feeds).take(feeds)[0])

    def fit(
        self,
        data: Data,
        epochs: int,
        batch_size: int | None,
        shuffle: bool | None,
        *,
        seed: int,
        validation: Data | None,
        validation_frequency: int,
        evaluations: Sequence[Evaluator],
        listeners: Sequence[Listener],
        resume: bool,
        progress: bool | None,
    ) -> History:
        from samediff.training.data import Batches
        from samediff.training.evaluation.evaluator import Judge
        from samediff.training.listeners.display import ProgressBar
        from samediff.training.loop import Fitting
        from samediff.training.step.diagnosis import NotFiniteError

        mapping, ranks = self._batch_mapping(), self._ranks()
        batches, held_out = Batches(self._graph, data, batch_size, shuffle, seed, mapping), None
        if validation is not None:
            size = batch_size if isinstance(validation, Mapping) else None
            held_out = Batches(self._graph, validation, size, mapping=mapping)
        if progress is None:
            progress = sys.stderr is not None and sys.stderr.isatty()
        fitting = Fitting(
            graph=self._graph,
            config=self.required_config,
            state=self.state,
            stepper=self._stepper,
            losses=self.default_losses(),
            batches=batches,
            validation=held_out,
            validation_frequency=checked_count("validation_frequency", validation_frequency),
            judge=Judge(self._graph, list(evaluations)),
            listeners=[*listeners, *([ProgressBar()] if progress else [])],
            ranks=ranks,
            observing=self._observing(),
            take_run_number=lambda: next(self._runner.run_numbers),
            lock=self._runner.lock,
        )
        try:
            return fitting.run(checked_count("epochs", epochs, least=0), resume)
        except BaseException as error:
            # All ranks meet a loss that is not finite together, so they can go on from it.
            if ranks is not None and not isinstance(error, NotFiniteError):
                ranks.abort_at_exit()
            raise

    def evaluate(
        self,
        data: Data,
        evaluations: Sequence[Evaluator],
        output: Reference | None,
        labels: Reference | None,
        batch_size: int | None,
        listeners: Sequence[Listener],
    ) -> Any:
        from samediff.training.data import Batches
        from samediff.training.evaluation.classification import Evaluation
        from samediff.training.evaluation.evaluator import Judge

        judge = Judge(self._graph, evaluations or [Evaluation()], output, labels)
        batches = Batches(self._graph, data, batch_size, mapping=self._batch_mapping())
        with self.observed("evaluation", listeners) as compute:
            judge.run(compute, batches.of_epoch())
        return tuple(judge.evaluations) if len(evaluations) > 1 else judge.evaluations[0]

    def resume_from(self, checkpoint: Training) -> None:
        from samediff.training.step.batch_statistics import store_statistics

        if (config := checkpoint.config) and self.config:
            store_statistics(self.default_losses(), config)
        graph, saved = self._graph, checkpoint._graph
        trained = trainable(saved)
        for x in trained:
            if (
                x.name not in graph
                or graph[x.name].weight is None
                or graph[x.name].shape != x.shape
            ):
                found = graph[x.name].type if x.name in graph else "nothing of that name"
                raise ArgumentError(
                    f"the checkpoint has {x.name!r} {x.type}, but this graph has {found}."
                )
        self.restore(*checkpoint.snapshot())
        for x in trained:
            graph[x.name].value = x.value

    def regularization_score(self) -> float:
        from samediff.training.step.programs import regularization_score

        return regularization_score(self.required_config(), self.state, self.weights)

    def default_losses(self) -> list[SDVariable]:
        """What is differentiated when no loss is named."""
        if self.config is not None and self.config.losses:
            return self._graph.resolve(self.config.losses)
        if losses := self._graph.loss_variables:
            return losses
        if len(outputs := self._graph.outputs) != 1:
            found = some_quoted(names_of(outputs)) or "none"
            raise GradientError(f"no loss is named, and the outputs are {found}. Pass loss=.")
        return outputs

    def observed(
        self, operation: Operation, listeners: Sequence[Listener], training: bool = False
    ) -> AbstractContextManager[Compute]:
        from samediff.training.listeners.base import Progress

        at = Progress(self._graph, self.state, operation)
        return self._observing(training).operation(list(listeners), at)

    def _observing(self, training: bool = False) -> Observing:
        from samediff.training.listeners.forward_passes import Observing

        compute = partial(self._runner.compute, training=training)
        return Observing(compute, self._runner.next_run_number, training)

    def required_config(self) -> TrainingConfig:
        if self.config is None:
            raise ArgumentError(
                "the graph has no training configuration. Set one first: graph.training_config = "
                "samediff.TrainingConfig(loss=..., updater=samediff.Adam(1e-3))."
            )
        return self.config

    def _batch_mapping(self) -> list[Reference]:
        config = self.config
        return [] if config is None else [*config.feature_mapping, *config.label_mapping]

    def _ranks(self) -> Ranks | None:
        return launched_ranks() if self.required_config().data_parallel else None

    def _stepper(self, watched: tuple[SDVariable, ...], feeds: Feeds) -> Stepper:
        stepper = self._stepper_for(watched, {})
        if stepper.shapeless and (ranks := ranks_fed(self._graph, stepper.shapeless, feeds)):
            return self._stepper_for(watched, ranks)
        return stepper

    def _stepper_for(
        self, watched: tuple[SDVariable, ...], fed_ranks: Mapping[SDVariable, int]
    ) -> Stepper:
        key: tuple[Any, ...] = (*watched, *fed_ranks.items()) if fed_ranks else watched
        if self.config is None or not self.config.losses:
            # Marking a loss is no edit, so it does not clear the steppers.
            key = (*key, None, *self._graph.loss_variables)
        if (stepper := self._steppers.get(key)) is None:
            # Making it may edit the graph, which then has other programs.
            stepper = self._new_stepper(watched, fed_ranks)
            self._steppers[key] = stepper
        return stepper

    def _new_stepper(
        self, watched: tuple[SDVariable, ...], fed_ranks: Mapping[SDVariable, int]
    ) -> Stepper:
        from samediff.training.step.accumulation import SummingStepper
        from samediff.training.step.batch_statistics import store_statistics
        from samediff.training.step.stepper import Stepper
        from samediff.training.step.swapped_labels import require_labels_first

        config, losses, ranks = self.required_config(), self.default_losses(), self._ranks()
        require_labels_first(losses)
        store_statistics([*losses, *watched], config)
        kind = SummingStepper if ranks or config.accumulation > 1 else Stepper
        prepare = self._runner.prepare
        stepper = kind(
            self._graph, config, self.state, self.weights, losses, watched, prepare, fed_ranks
        )
        if isinstance(stepper, SummingStepper) and ranks:
            stepper.join(ranks)
        return stepper

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What an archive keeps of training: JSON, and named arrays."""
        if self.config is None and not self.state.batches:
            return {}, {}
        named = self.config.losses if self.config else ()
        if gone := [getattr(x, "name", x) for x in named if x not in self._graph]:
            raise ArgumentError(
                f"the training configuration names the loss {gone[0]!r}, which an edit has "
                "removed. Assign another training_config, or delete its entry in trainers."
            )
        document, arrays = self.state.snapshot(self._graph)
        return document | {"config": encoded(self.config)}, arrays

    def restore(self, document: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        if document:
            from samediff.training.config import config_from
            from samediff.training.state import TrainingState

            saved = document.get("config")
            self.set_config(None if saved is None else config_from(saved))
            self.state = TrainingState.restored(self._graph, document, arrays)
            self.drop_programs()


def listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) else [items]
