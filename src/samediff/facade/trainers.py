"""Several trainers on one graph, as a GAN or an actor and its critic have."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from samediff.backends.feeds import Feeds
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, FileError, UnknownNameError
from samediff.facade.part import Part
from samediff.facade.running import References, Runner, as_list, names_of
from samediff.facade.training import Training, listed
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.transforms.globs import matching
from samediff.transforms.weights import trainable

if TYPE_CHECKING:
    from samediff.facade.samediff import SameDiff
    from samediff.training.config import TrainingConfig
    from samediff.training.data import Data
    from samediff.training.evaluation.base import Evaluator
    from samediff.training.history import History
    from samediff.training.listeners.base import Listener
    from samediff.training.state import TrainingState

# A trainer's name (None for the graph's own), variables, configuration and state.
_Contents: TypeAlias = tuple[
    str | None, list[SDVariable] | None, "TrainingConfig | None", "TrainingState | None"
]


class _NoSuchTrainerError(UnknownNameError, KeyError):
    """A mapping's `get` and `pop` expect a `KeyError`."""


class Trainer:
    """Trains some of a graph's variables, and leaves the others alone. `graph.trainer` makes it."""

    def __init__(self, graph: SameDiff, name: str, training: Training) -> None:
        self.graph, self.name, self._training = graph, name, training

    @property
    def weights(self) -> list[SDVariable]:
        """The variables that it trains."""
        return self._training.weights

    @property
    def config(self) -> TrainingConfig:
        """Assigning one with other rates or coefficients keeps the state, and compiles nothing."""
        return self._training.required_config()

    @config.setter
    def config(self, config: TrainingConfig) -> None:
        self._training.set_config(config)

    @property
    def state(self) -> TrainingState:
        """Its counters, updater state and history."""
        return self._training.state

    @state.setter
    def state(self, state: TrainingState) -> None:
        self._training.state = state
        self._training.drop_programs()

    def fit_batch(self, feeds: Feeds) -> float:
        """Take one training step. Returns the loss as it was before the step."""
        return self._training.fit_batch(feeds)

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
        """As `SameDiff.fit`."""
        return self._training.fit(
            data,
            epochs,
            batch_size,
            shuffle,
            seed=seed,
            validation=validation,
            validation_frequency=validation_frequency,
            evaluations=listed(evaluations),
            listeners=[*self.graph.listeners, *listed(listeners)],
            resume=resume,
            progress=progress,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _trainer_of, (self.graph, self.name)

    def __repr__(self) -> str:
        return f"<Trainer {self.name!r} of {len(self.weights)} variables>"


def _trainer_of(graph: SameDiff, name: str) -> Trainer:
    return graph.trainers[name]


class Trainers(Part, MutableMapping[str, Trainer]):
    """A graph's `own` training, which `fit` uses, and the others by name.

    A `Trainer` keeps its graph alive, so the graph holds only the `Training` behind each.
    """

    def __init__(self, graph: Graph, runner: Runner) -> None:
        super().__init__(graph)
        self._runner, self.own = runner, Training(graph, runner)
        self._others: dict[str, Training] = {}
        # Those from a file or a copy, until the user has them.
        self._unclaimed: set[str] = set()

    def __getitem__(self, name: str) -> Trainer:
        if name not in self._others:
            raise _NoSuchTrainerError.among("trainer", name, self._others)
        return Trainer(cast("SameDiff", self._graph), name, self._others[name])

    def __setitem__(self, name: str, trainer: Trainer) -> None:
        raise ArgumentError(f"to add one, call graph.trainer(..., name={name!r}).", "trainers")

    def __delitem__(self, name: str) -> None:
        self[name]._training.close()
        del self._others[name]
        self._unclaimed.discard(name)

    def __contains__(self, name: object) -> bool:
        return name in self._others

    def __iter__(self) -> Iterator[str]:
        return iter(self._others)

    def __len__(self) -> int:
        return len(self._others)

    def __repr__(self) -> str:
        return repr(dict(self))

    @property
    def every(self) -> list[Training]:
        return [self.own, *self._others.values()]

    def make(self, config: TrainingConfig, match: References | None, name: str | None) -> Trainer:
        if config is None or not isinstance(name, str | None):
            raise ArgumentError("it takes a TrainingConfig, and a string as its name.", "trainer")
        given = as_list("*" if match is None else match)
        new = Training(self._graph, self._runner, self._variables(given))
        with self._runner.lock.held():
            new.set_config(config)
            if (saved := self._saved_like(new, name)) is not None:
                new.close()
                self._unclaimed.remove(saved)
                self._others[saved].set_config(config)
                return self[saved]
            if name is None:
                base = ", ".join(names_of(given[:3]))
                spellings = (f"{base} ({i})" if i > 1 else base for i in itertools.count(1))
                name = next(each for each in spellings if each not in self)
            new.state.stream = 1 + max((x.state.stream for x in self._others.values()), default=0)
            if name in self:
                del self[name]
            self._others[name] = new
            return self[name]

    def _variables(self, match: list[str | SDVariable]) -> list[SDVariable]:
        graph = self._graph
        stored = {x: [x.name] for x in graph.variables if x.weight is not None}
        weights, chosen = set(trainable(graph)), list[SDVariable]()
        for item in match:
            fitting = matching(stored, item, "weight") if isinstance(item, str) else [graph[item]]
            if weights.isdisjoint(fitting):
                raise ArgumentError(
                    f"{names_of([item])[0]!r} fits nothing that is trainable. "
                    "Call make_trainable() on a loaded model first.",
                    "trainer",
                )
            chosen += filter(weights.__contains__, fitting)
        if not chosen:
            raise ArgumentError("match is empty. Give globs, such as 'critic/*'.", "trainer")
        return chosen

    def _saved_like(self, new: Training, name: str | None) -> str | None:
        """An unclaimed trainer of the same variables, with this name or else the same losses."""
        from samediff.training.step.batch_statistics import is_statistic

        for saved, old in self._others.items():
            # Tracking has since made variables of statistics, which the same globs may now fit.
            differing = set(old.weights) ^ set(new.weights)
            if saved not in self._unclaimed or not all(map(is_statistic, differing)):
                continue
            if saved == name or (name is None and old.default_losses() == new.default_losses()):
                return saved
        return None

    @contextmanager
    def following_rename(self, variable: SDVariable, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            for training in self.every:
                stack.enter_context(training.following_rename(variable, name))
            yield

    # Copying and saving

    def contents(self) -> list[_Contents]:
        return [
            (name, each.chosen, each.config, each.state if each.has_state else None)
            for name, each in ((None, self.own), *self._others.items())
        ]

    def adopt(self, contents: Iterable[_Contents]) -> None:
        for name, chosen, config, state in contents:
            training = self.own if name is None else self._restored(name, chosen or [])
            training.config = config
            if state is not None:
                training.state = state

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """`Training.snapshot` of the graph's own, with those of the others inside it."""
        document, arrays = self.own.snapshot()
        for i, (name, training) in enumerate(self._others.items()):
            entry, its_arrays = training.snapshot()
            entry |= {
                "name": name,
                "weights": [x.name for x in training.chosen or () if x in self._graph],
            }
            document.setdefault("trainers", []).append(entry)
            arrays |= {f"trainers/{i}/{key}": array for key, array in its_arrays.items()}
        return document, arrays

    def restore(self, document: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self.own.restore({k: v for k, v in document.items() if k != "trainers"}, arrays)
        self._restore_others(document, arrays)

    def resume_from(self, checkpoint: Trainers) -> None:
        from samediff.training.step.batch_statistics import store_statistics

        for name, saved in checkpoint._others.items():
            if name in self._others:
                store_statistics(self._others[name].default_losses(), saved.required_config())
        self.own.resume_from(checkpoint.own)
        self._restore_others(*checkpoint.snapshot())

    def _restore_others(self, document: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        try:
            for i, entry in enumerate(document.get("trainers", ())):
                prefix = f"trainers/{i}/"
                own = {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
                chosen = self._graph.resolve(entry["weights"])
                self._restored(str(entry["name"]), chosen).restore(entry, own)
        except (LookupError, TypeError) as error:
            raise FileError(f"the list of trainers is damaged: {error!r}.") from None

    def _restored(self, name: str, chosen: list[SDVariable]) -> Training:
        """The training of this name, which a `Trainer` that the user already has goes on using."""
        if name not in self._others:
            self._others[name] = Training(self._graph, self._runner)
            self._unclaimed.add(name)
        self._others[name].chosen = chosen
        return self._others[name]
