"""What to minimise, and how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from samediff.core.errors import ArgumentError, FileError, some_quoted
from samediff.graph.graph import Reference
from samediff.graph.variable import SDVariable
from samediff.training.settings import decoded
from samediff.training.updaters.optimizers import Adam, Updater
from samediff.training.updaters.regularization import Regularization
from samediff.training.updaters.schedules import Scheduled, WithSchedules
from samediff.transforms.globs import fits, matching


@dataclass(frozen=True)
class TrainingConfig(WithSchedules):
    """How a graph is trained. It is immutable: assign `config.replace(...)` to change it.

    loss: a variable, a name, or several that are added. By default, the graph's own.
    updater: the optimizer, or a dict of them by glob. A weight gets the first that fits its name.
    clip_norm: gradients are scaled down together so that their joint L2 norm is at most this.
    accumulation: this many batches make one update, as one large batch would.
    loss_is_sum: the loss adds over examples, so batches and shards are added and not averaged.
        By default it is read off the graph.
    batch_statistics: batch norms use each batch's statistics, and move their stored ones towards
        those by `statistics_momentum`. Otherwise the stored ones are used, and stay as they are.
    recompute: most activations are computed again in the backward pass, and not stored. The numbers
        are the same, and a step takes less memory and up to one more forward pass.
    data_parallel: under mpiexec, the ranks share each batch.
    feature_mapping, label_mapping: the placeholders that the items of a tuple batch are fed to.
    """

    _plumbing = (
        *WithSchedules._plumbing,
        *("losses", "regularizers", "updaters", "groups_of", "groups_after_rename"),
    )

    loss: Reference | Sequence[Reference] | None = None
    updater: Updater | Mapping[str, Updater] = field(default_factory=Adam)
    _: KW_ONLY
    regularization: Regularization | Sequence[Regularization] = ()
    minimize: bool = True
    clip_norm: Scheduled | None = None
    accumulation: int = 1
    loss_is_sum: bool | None = None
    batch_statistics: bool = False
    statistics_momentum: float = 0.1
    recompute: bool = False
    data_parallel: bool = True
    feature_mapping: Sequence[Reference] = ()
    label_mapping: Sequence[Reference] = ()

    def validate(self) -> None:
        if isinstance(self.updater, Mapping):
            object.__setattr__(self, "updater", dict(self.updater))
        if not self.updaters or not all(
            isinstance(glob, str) and isinstance(updater, Updater)
            for glob, updater in self._groups.items()
        ):
            self._refuse(
                "updater", "Use an instance such as samediff.Adam(1e-3), or a dict of them by glob."
            )
        for name in ("loss", "feature_mapping", "label_mapping"):
            self._require_items(name, str | SDVariable, "Use variables or their names.")
        self._require_items("regularization", Regularization, "Use, say, L2Regularization(1e-4).")
        if self.clip_norm is not None and not callable(self.clip_norm):
            self._require_numbers("clip_norm")
            if not self.clip_norm:
                self._refuse("clip_norm", "Use a number above 0, or None for no clipping.")
        self._require_counts("accumulation")
        self._require_numbers("statistics_momentum")
        if self.statistics_momentum > 1:
            self._refuse("statistics_momentum", "Use a number from 0 to 1.")

    def _require_items(self, name: str, kind: Any, advice: str) -> None:
        items = _as_tuple(value := getattr(self, name))
        if not all(isinstance(item, kind) for item in items):
            self._refuse(name, advice)
        if isinstance(value, list) or name != "loss":
            object.__setattr__(self, name, items)

    @property
    def losses(self) -> tuple[Reference, ...]:
        return _as_tuple(self.loss)

    @property
    def regularizers(self) -> tuple[Regularization, ...]:
        return _as_tuple(self.regularization)

    @property
    def _groups(self) -> Mapping[str, Updater]:
        return self.updater if isinstance(self.updater, Mapping) else {"*": self.updater}

    @cached_property
    def updaters(self) -> tuple[Updater, ...]:
        """One for each group of weights."""
        return tuple(self._groups.values())

    def groups_of(self, names: Sequence[str], trained: Sequence[str]) -> dict[str, int]:
        """Which of `updaters` each of `trained` gets. `names` has the frozen weights too."""
        found: dict[str, int] = {}
        for group, glob in enumerate(self._groups):
            fitting = matching({name: [name] for name in names}, glob, "weight")
            if glob != "*" and found.keys() >= set(fitting):
                raise ArgumentError(
                    f"earlier globs take every weight that fits {glob!r}. Put it before them.",
                    "updater",
                )
            found = dict.fromkeys(fitting, group) | found
        if left := [name for name in trained if name not in found]:
            raise ArgumentError(
                f"no glob fits {some_quoted(left)}. End with '*' to train all other weights, or "
                "freeze them with convert_to_constants.",
                "updater",
            )
        return found

    def groups_after_rename(self, names: Sequence[str], old: str, new: str) -> dict[str, Updater]:
        """Globs that give each weight the updater that it had. `names` are those of afterwards."""
        groups = dict(self._groups)
        before, after = (next((x for x in groups if fits(name, x)), None) for name in (old, new))
        if before is None or before == after:
            return groups
        groups = {new: groups[before]} | {glob: x for glob, x in groups.items() if glob != new}
        if before != "*" and not any(
            next((glob for glob in groups if fits(name, glob)), None) == before for name in names
        ):
            del groups[before]
        return groups

    @property
    def form(self) -> tuple[Any, ...]:
        return (
            self.losses,
            tuple((glob, updater.form) for glob, updater in self._groups.items()),
            tuple(regularizer.form for regularizer in self.regularizers),
            self.minimize,
            self.clip_norm is None,
            self.accumulation > 1,
            self.loss_is_sum,
            self.recompute,
            self.data_parallel,
            self.batch_statistics and (self.statistics_momentum,),
        )


def config_from(document: Any) -> TrainingConfig:
    """What a file holds. Importing this module has defined each class of ours that it may name."""
    config = decoded(document)
    if not isinstance(config, TrainingConfig):
        raise FileError(f"the training configuration is damaged: it is {config!r:.60}.")
    return config


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
