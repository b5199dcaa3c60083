"""Training a graph, and judging it.

Most of `training` is imported by the methods that use it: a process that only runs models would
spend a tenth of `import samediff` on it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from samediff.backends.feeds import Feeds
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError
from samediff.facade.running import References, Running, as_list
from samediff.graph.graph import Reference
from samediff.graph.variable import SDVariable, VariableType
from samediff.training.adapters import adapters_in, add_adapters, merge_adapters
from samediff.training.settings import checked_count, encoded
from samediff.training.step.data_parallel import Ranks, launched_ranks
from samediff.transforms.weights import find_weights

if TYPE_CHECKING:
    from samediff.training.config import TrainingConfig
    from samediff.training.data import Data
    from samediff.training.evaluation.base import Evaluator
    from samediff.training.history import History
    from samediff.training.listeners.base import Listener, Operation
    from samediff.training.listeners.forward_passes import Compute, Observing
    from samediff.training.state import TrainingState
    from samediff.training.step.stepper import Stepper


class Training(Running):
    """The part of `SameDiff` that trains."""

    _config: TrainingConfig | None = None

    @property
    def training_config(self) -> TrainingConfig | None:
        """Assigning one with other rates or coefficients keeps the state, and compiles nothing."""
        return self._config

    @training_config.setter
    def training_config(self, config: TrainingConfig | None) -> None:
        from samediff.training.config import TrainingConfig

        if config is not None:
            if not isinstance(config, TrainingConfig):
                raise ArgumentError(f"{config!r:.60} is no TrainingConfig.", "training_config")
            self.resolve(config.losses)
        if config is None or self._config is None or config.form != self._config.form:
            self._steppers.clear()
            if self._config is not None:
                self.training_state.discard_pending()
        for stepper in self._steppers.values():
            stepper.config = config or stepper.config
        self._config = config

    @cached_property
    def training_state(self) -> TrainingState:
        """The counters, updater state and history that carry over from one call to the next."""
        from samediff.training.state import TrainingState

        return TrainingState()

    def make_trainable(self, match: str | Iterable[str] | None = None) -> list[SDVariable]:
        """Turn the model's weights, or those whose names fit a glob, into variables."""
        weights = find_weights(self, match)
        self.convert_to_variables(weights)
        return weights

    def add_lora(
        self,
        match: str | Iterable[str] | None = None,
        rank: int = 8,
        *,
        alpha: float | None = None,
        seed: int = 0,
    ) -> list[SDVariable]:
        """Freeze the weights of matmuls and convolutions, and give each a low-rank adapter.

        `match` has globs for the names of the weights or of their nodes. An adapter starts at zero,
        and is scaled by `alpha / rank`, by default 1. Returns the new variables, two for each.
        """
        return add_adapters(self, match, rank, alpha, seed)

    def merge_lora(self) -> None:
        """Add the adapters into their weights for good. Saving as ONNX does so on a copy."""
        if adapters_in(self):
            self.training_state.best_weights = {}  # they hold the adapters apart
        merge_adapters(self)

    def convert_to_constants(self, references: References) -> None:
        """Freeze stored values, so that training leaves them alone. Their updater state goes."""
        variables = self.resolve(references)
        super().convert_to_constants(variables)
        for weight in (x.weight for x in variables if x.weight):
            self.training_state.slots.pop(weight, None)

    def rename_variable(self, old: Reference, name: str) -> None:
        """The training configuration and state follow the variable to its new name."""
        variable, config = self[old], self._config
        before = variable.name

        def renamed(given: Any) -> Any:
            if isinstance(given, tuple):
                return tuple(map(renamed, given))
            is_it = isinstance(given, str) and given in self and self[given] is variable
            return name if is_it else given

        if config is not None:
            fields = ("loss", "feature_mapping", "label_mapping")
            config = config.replace(**{key: renamed(getattr(config, key)) for key in fields})
        super().rename_variable(variable, name)
        self._config = config
        if "training_state" in vars(self):
            self.training_state.follow_rename(before, name)

    def fit_batch(self, feeds: Feeds) -> float:
        """Take one training step. Returns the loss as it was before the step."""
        with self._lock.held_after_others():
            return float(self._stepper(()).take(feeds)[0])

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        seed: int = 0,
        validation: Data | None = None,
        validation_frequency: int = 1,
        evaluations: Evaluator | Iterable[Evaluator] = (),
        listeners: Listener | Iterable[Listener] = (),
        resume: bool = False,
        progress: bool | None = None,
    ) -> History:
        """Train for some epochs, and return what each of them measured.

        `data` is a dict of arrays, which is cut into batches (by default of 32, shuffled by
        `seed`), or an iterable of batches. `evaluations` judge training and validation alike.
        With `resume`, the latest run goes on from where it stood until it has had `epochs` in all.
        `progress` is shown by default if stderr is a terminal.
        """
        from samediff.training.data import Batches
        from samediff.training.evaluation.evaluator import Judge
        from samediff.training.listeners.display import ProgressBar
        from samediff.training.loop import Fitting
        from samediff.training.step.diagnosis import NotFiniteError

        mapping, ranks = self._batch_mapping(), self._ranks()
        batches, held_out = Batches(self, data, batch_size, shuffle, seed, mapping), None
        if validation is not None:
            size = batch_size if isinstance(validation, Mapping) else None
            held_out = Batches(self, validation, size, mapping=mapping)
        if progress is None:
            progress = sys.stderr is not None and sys.stderr.isatty()
        fitting = Fitting(
            graph=self,
            state=self.training_state,
            stepper=self._stepper,
            losses=self._default_losses(),
            batches=batches,
            validation=held_out,
            validation_frequency=checked_count("validation_frequency", validation_frequency),
            judge=Judge(self, _listed(evaluations)),
            listeners=[
                *self.listeners,
                *_listed(listeners),
                *([ProgressBar()] if progress else []),
            ],
            ranks=ranks,
            observing=self._observing(),
            take_run_number=lambda: next(self._run_numbers),
            lock=self._lock,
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
        *evaluations: Evaluator,
        output: Reference | None = None,
        labels: Reference | None = None,
        batch_size: int | None = None,
        listeners: Listener | Iterable[Listener] = (),
    ) -> Any:
        """Judge `output` against the data's `labels`, by default with a new `Evaluation`.

        Returns the evaluation, or a tuple of several. Unless named, the output is the only one
        that is no scalar, and the labels are the only array that it is not computed from.
        """
        from samediff.training.data import Batches
        from samediff.training.evaluation.classification import Evaluation
        from samediff.training.evaluation.evaluator import Judge

        judge = Judge(self, evaluations or [Evaluation()], output, labels)
        batches = Batches(self, data, batch_size, mapping=self._batch_mapping())
        with self._observed("evaluation", *_listed(listeners)) as compute:
            judge.run(compute, batches.of_epoch())
        return tuple(judge.evaluations) if len(evaluations) > 1 else judge.evaluations[0]

    def resume_from(self, checkpoint: Training) -> None:
        """Take over the weights, configuration and training state of a loaded checkpoint.

        This graph must have been built as the checkpoint's was, with the same names.
        """
        from samediff.training.step.batch_statistics import store_statistics

        if (config := checkpoint.training_config) and self._config:
            store_statistics(self._default_losses(), config)
        trained = [x for x in checkpoint.variables if x.variable_type is VariableType.VARIABLE]
        for x in trained:
            if x.name not in self or self[x.name].weight is None or self[x.name].shape != x.shape:
                found = self[x.name].type if x.name in self else "nothing of that name"
                raise ArgumentError(
                    f"the checkpoint has {x.name!r} {x.type}, but this graph has {found}."
                )
        self._restore_training(*checkpoint._training_snapshot())
        for x in trained:
            self[x.name].value = x.value

    def calc_regularization_score(self) -> float:
        """The sum of the configured penalties, over the trainable weights as they are now."""
        from samediff.training.step.programs import regularization_score

        weights = [x for x in self.variables if x.variable_type is VariableType.VARIABLE]
        return regularization_score(self._required_config(), self.training_state, weights)

    def _default_losses(self) -> list[SDVariable]:
        if self._config is not None and self._config.losses:
            return self.resolve(self._config.losses)
        return super()._default_losses()

    def _observing(self) -> Observing:
        from samediff.training.listeners.forward_passes import Observing

        return Observing(self._compute, self._next_run_number)

    def _observed_output(self, feeds: Feeds, outputs: References | None) -> dict[str, Array]:
        wanted = self._default_outputs() if outputs is None else as_list(outputs)
        with self._observed("inference") as compute:
            return compute(feeds, wanted)

    def _observed(self, operation: Operation, *own: Listener) -> AbstractContextManager[Compute]:
        from samediff.training.listeners.base import Progress

        at = Progress(self, self.training_state, operation)
        return self._observing().operation([*self.listeners, *own], at)

    def _required_config(self) -> TrainingConfig:
        if self._config is None:
            raise ArgumentError(
                "the graph has no training configuration. Set one first: graph.training_config = "
                "samediff.TrainingConfig(loss=..., updater=samediff.Adam(1e-3))."
            )
        return self._config

    def _batch_mapping(self) -> list[Reference]:
        config = self._config
        return [] if config is None else [*config.feature_mapping, *config.label_mapping]

    def _ranks(self) -> Ranks | None:
        return launched_ranks() if self._required_config().data_parallel else None

    @property
    def _steppers(self) -> dict[tuple[SDVariable | None, ...], Stepper]:
        return self._programs.lasting("steppers", dict)

    def _stepper(self, watched: tuple[SDVariable, ...]) -> Stepper:
        # Marking a loss is no edit, so it does not clear the steppers.
        is_named = self._config is not None and self._config.losses
        key = watched if is_named else (*watched, None, *self._losses)
        if (stepper := self._steppers.get(key)) is None:
            stepper = self._new_stepper(watched)
            self._steppers[key] = stepper  # only now, since making it may edit the graph
        return stepper

    def _new_stepper(self, watched: tuple[SDVariable, ...]) -> Stepper:
        from samediff.training.step.accumulation import SummingStepper
        from samediff.training.step.batch_statistics import store_statistics
        from samediff.training.step.stepper import Stepper
        from samediff.training.step.swapped_labels import require_labels_first

        config, losses, ranks = self._required_config(), self._default_losses(), self._ranks()
        require_labels_first(losses)
        store_statistics([*losses, *watched], config)
        kind = SummingStepper if ranks or config.accumulation > 1 else Stepper
        stepper = kind(self, config, self.training_state, losses, watched, self._prepare)
        if isinstance(stepper, SummingStepper) and ranks:
            stepper.join(ranks)
        return stepper

    def _for_export(self) -> Self:
        """The graph as other formats hold it: with adapters merged into their weights."""
        if not adapters_in(self):
            return self
        merged = self.dup()
        merged.merge_lora()
        return merged

    def _training_snapshot(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What an archive keeps of training: JSON, and named arrays."""
        if self._config is None and not self.training_state.batches:
            return {}, {}
        named = self._config.losses if self._config else ()
        if gone := [getattr(x, "name", x) for x in named if x not in self]:
            raise ArgumentError(
                f"the training configuration names the loss {gone[0]!r}, which an edit has "
                "removed. Assign another training_config, or None."
            )
        document, arrays = self.training_state.snapshot(self)
        return document | {"config": encoded(self._config)}, arrays

    def _restore_training(self, document: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        if document:
            from samediff.training.config import config_from
            from samediff.training.state import TrainingState

            saved = document.get("config")
            self.training_config = None if saved is None else config_from(saved)
            self.training_state = TrainingState.restored(self, document, arrays)
            self._steppers.clear()


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) else [items]
