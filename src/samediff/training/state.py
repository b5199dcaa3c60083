"""All that training remembers besides the weights, so that a run can stop and go on."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samediff.core.dtypes import Array, working_type
from samediff.core.errors import FileError
from samediff.graph.graph import Graph
from samediff.graph.plumbing import HidesPlumbing
from samediff.graph.variable import SDVariable, Weight
from samediff.training.evaluation.base import Tally
from samediff.training.history import History
from samediff.training.updaters.optimizers import Updater

SUM = "sum"  # the slot of accumulated gradients

_PLAIN_FIELDS = (
    *("iteration", "epoch", "batches", "pending", "pending_share"),
    *("first_epoch", "position", "order", "totals"),
)


@dataclass
class Slots:
    """The arrays kept for one weight, the updater that they suit, and when that began."""

    owner: str
    first_iteration: int
    arrays: dict[str, Weight] = field(default_factory=dict)


@dataclass
class TrainingState(HidesPlumbing):
    """Counters and updater state. They carry over between calls, and into `.samediff` files."""

    _plumbing = (
        *("batches", "pending", "pending_share", "first_epoch", "order", "totals", "slots"),
        *("best_weights", "reported", "begin_run", "end_epoch", "discard_pending", "slots_for"),
        *("tallies", "snapshot", "restored", "set_updater_state", "follow_rename"),
        *("stream", "run_number"),
    )

    iteration: int = 0  # updates made
    epoch: int = 0  # epochs finished
    batches: int = 0  # batches seen
    stream: int = 0  # each trainer of a graph has another, and so draws other random numbers
    pending: int = 0  # batches accumulated towards the next update
    pending_share: float = 0  # what those count for: their examples, or a mask's sum
    first_epoch: int = 0  # of the latest call of `fit`
    position: int = 0  # batches done in the unfinished epoch
    order: str = ""  # describes how that epoch's batches are drawn
    totals: dict[str, float] = field(default_factory=dict)  # what that epoch has measured so far
    tallies: dict[str, list[Tally]] = field(default_factory=dict, repr=False)  # its evaluations'
    history: History = field(default_factory=History)
    slots: dict[Weight, Slots] = field(default_factory=dict, repr=False)
    best_weights: dict[str, Array] = field(default_factory=dict, repr=False)
    reported: set[str] = field(default_factory=set, repr=False)  # weights named in a warning

    @property
    def run_number(self) -> int:
        """What the random ops of the next batch draw from."""
        return (self.stream << 32) + self.batches

    def begin_run(self) -> None:
        self.first_epoch, self.position, self.totals, self.best_weights = self.epoch, 0, {}, {}
        self.tallies = {}

    def end_epoch(self, record: dict[str, float]) -> None:
        self.history.records.append(record)
        self.epoch, self.position, self.totals, self.tallies = self.epoch + 1, 0, {}, {}

    def discard_pending(self) -> None:
        """Forget the gradients that are accumulated towards the next update."""
        for total in (slots.arrays[SUM] for slots in self.slots.values() if SUM in slots.arrays):
            total.array, total.version = np.zeros_like(total.array), total.version + 1
        self.pending, self.pending_share = 0, 0

    def follow_rename(self, old: str, new: str) -> None:
        if old in self.best_weights:
            self.best_weights[new] = self.best_weights.pop(old)
        if old in self.reported:
            self.reported = self.reported - {old} | {new}

    def slots_for(self, weight: Weight, updater: Updater) -> Slots:
        """The slots of `weight`, which start afresh for another kind of updater or a new shape."""
        slots = self.slots.get(weight)
        if (
            slots is None
            or slots.owner != _owner(updater)
            or any(slot.array.shape != weight.array.shape for slot in slots.arrays.values())
        ):
            slots = self.slots[weight] = Slots(_owner(updater), self.iteration)
        dtype = working_type(weight.array.dtype)
        for key, slot in slots.arrays.items():
            if slot.array.dtype != dtype:  # the weight has been converted
                slots.arrays[key] = Weight(slot.array.astype(dtype))
        return slots

    def set_updater_state(
        self, variable: SDVariable, updater: Updater, arrays: Mapping[str, Array]
    ) -> None:
        """Adopt the state that `updater` has built up for a variable since iteration 0."""
        self._adopt(variable, Slots(_owner(updater), 0), arrays.items())

    def updater_state(self, variable: SDVariable) -> dict[str, Array]:
        """Copies of the arrays that are kept for a variable."""
        slots = self.slots.get(variable.weight) if variable.weight else None
        return {key: slot.array.copy() for key, slot in slots.arrays.items()} if slots else {}

    def _adopt(self, x: SDVariable, slots: Slots, arrays: Iterable[tuple[str, Array]]) -> None:
        if x.weight is None:
            raise FileError(f"there is updater state for {x.name!r}, which stores no value.")
        shape = x.weight.array.shape
        for key, array in arrays:
            if array.size != x.weight.array.size:
                raise FileError(
                    f"the updater state {key!r} of {x.name!r} is {list(array.shape)}, "
                    f"but the weight is {list(shape)}."
                )
            slots.arrays[key] = Weight(
                np.array(array.reshape(shape), working_type(x.dtype), order="C")
            )
        self.slots[x.weight] = slots

    def snapshot(self, graph: Graph) -> tuple[dict[str, Any], dict[str, Array]]:
        """The state as JSON and as named arrays, which are not copies."""
        document = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        document |= {"history": self.history.records, "slots": {}, "best": list(self.best_weights)}
        document["stream"] = self.stream
        arrays = {f"best/{name}": array for name, array in self.best_weights.items()}
        document["tallies"] = {key: list(map(list, parts)) for key, parts in self.tallies.items()}
        for key, parts in self.tallies.items():
            for j, tally in enumerate(parts):
                arrays |= {f"tally/{key}/{j}/{name}": np.asarray(x) for name, x in tally.items()}
        for x in graph.variables:
            if x.weight is not None and (slots := self.slots.get(x.weight)):
                if any(s.array.shape != x.weight.array.shape for s in slots.arrays.values()):
                    continue
                document["slots"][x.name] = [slots.owner, slots.first_iteration, list(slots.arrays)]
                arrays |= {f"{key}/{x.name}": slot.array for key, slot in slots.arrays.items()}
        return document, arrays

    @classmethod
    def restored(
        cls, graph: Graph, document: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> TrainingState:
        try:
            state = cls(**{name: copy.copy(document[name]) for name in _PLAIN_FIELDS})
            state.stream = int(document.get("stream", 0))
            state.history = History(list(document["history"]))
            state.best_weights = {name: arrays[f"best/{name}"] for name in document["best"]}
            for key, parts in document.get("tallies", {}).items():
                state.tallies[key] = [
                    {name: arrays[f"tally/{key}/{j}/{name}"] for name in names}
                    for j, names in enumerate(parts)
                ]
            for name, (owner, first, keys) in document["slots"].items():
                found = [(key, arrays[f"{key}/{name}"]) for key in keys]
                state._adopt(graph[name], Slots(owner, first), found)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise FileError(f"the training state is damaged: {error!r}.") from None
        return state


def _owner(updater: Updater) -> str:
    return type(updater).__name__ + (" (ND4J)" if updater.nd4j else "")
