"""Numbers that change as training goes on: learning rates, momenta and coefficients."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from samediff.core.errors import ArgumentError
from samediff.training.settings import Setting, is_number

# A number, a `Schedule`, or any function of the iteration and the epoch.
Scheduled: TypeAlias = float | Callable[[int, int], float]


def value_at(scheduled: Scheduled, iteration: int, epoch: int) -> float:
    if not callable(scheduled):
        return scheduled
    try:
        value = scheduled(iteration, epoch)
    except OverflowError:
        value = math.inf
    if not is_number(value):
        raise ArgumentError(
            f"{scheduled!r:.80} gives {value!r} at iteration {iteration}, epoch {epoch}. "
            "A schedule must give finite numbers."
        )
    return value


@dataclass(frozen=True)
class WithSchedules(Setting):
    """A setting some of whose fields may be schedules. Their values are fed to each step."""

    _plumbing = (*Setting._plumbing, "scheduled_fields", "form")
    scheduled_fields: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        self._require_numbers(*(f for f in self.scheduled_fields if not callable(getattr(self, f))))
        super().__post_init__()

    @property
    def form(self) -> tuple[Any, ...]:
        """All that a compiled step depends on."""
        names = [f.name for f in dataclasses.fields(self) if f.name not in self.scheduled_fields]
        return type(self), *(getattr(self, name) for name in names)


@dataclass(frozen=True)
class Schedule(Setting):
    """A function `at(i)` of the iteration or, with `per="epoch"`, the epoch. Both count from 0."""

    per: Literal["iteration", "epoch"] = field(default="iteration", kw_only=True)

    def __post_init__(self) -> None:
        if self.per not in ("iteration", "epoch"):
            self._refuse("per", "Use 'iteration' or 'epoch'.")
        floats = (f.name for f in dataclasses.fields(self) if f.type == "float")
        self._require_numbers(*floats, least=-math.inf)
        super().__post_init__()

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return self.at(iteration if self.per == "iteration" else epoch)

    def at(self, i: int) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class FixedSchedule(Schedule):
    """The same value throughout."""

    value: float

    def at(self, i: int) -> float:
        return self.value


@dataclass(frozen=True)
class ExponentialSchedule(Schedule):
    """initial * gamma ** i"""

    initial: float
    gamma: float

    def at(self, i: int) -> float:
        return self.initial * self.gamma**i


@dataclass(frozen=True)
class InverseSchedule(Schedule):
    """initial / (1 + gamma * i) ** power"""

    initial: float
    gamma: float
    power: float

    def validate(self) -> None:
        self._require_numbers("gamma")

    def at(self, i: int) -> float:
        return self.initial / math.pow(1 + self.gamma * i, self.power)


@dataclass(frozen=True)
class StepSchedule(Schedule):
    """initial * decay_rate ** (i // step)"""

    initial: float
    decay_rate: float
    step: float

    def validate(self) -> None:
        if self.step <= 0:
            self._refuse("step", "Use a number above 0.")

    def at(self, i: int) -> float:
        return self.initial * self.decay_rate ** math.floor(i / self.step)


@dataclass(frozen=True)
class SigmoidSchedule(Schedule):
    """initial / (1 + exp(-gamma * (i - step_size)))"""

    initial: float
    gamma: float
    step_size: float

    def at(self, i: int) -> float:
        # exp overflows a little above 709, where the result is zero to any precision that counts.
        return self.initial / (1 + math.exp(min(-self.gamma * (i - self.step_size), 700)))


@dataclass(frozen=True)
class MapSchedule(Schedule):
    """The value at the largest key that is at most i. Key 0 is required."""

    values: Mapping[int, float] | tuple[tuple[int, float], ...]

    def validate(self) -> None:
        try:
            pairs = sorted((int(key), float(value)) for key, value in dict(self.values).items())
        except (TypeError, ValueError):
            pairs = []
        if not pairs or pairs[0][0] != 0:
            self._refuse("values", "Map counts to numbers, starting at 0: {0: 0.1, 100: 0.01}.")
        object.__setattr__(self, "values", tuple(pairs))

    def at(self, i: int) -> float:
        assert isinstance(self.values, tuple)
        return self.values[bisect.bisect(self.values, (i, math.inf)) - 1][1]


@dataclass(frozen=True)
class PolySchedule(Schedule):
    """initial * (1 - i / length) ** power, and 0 from `length` on. ND4J's has a plus: it grows."""

    initial: float
    power: float
    length: int
    nd4j: bool = field(default=False, kw_only=True)

    def validate(self) -> None:
        self._require_counts("length")

    def at(self, i: int) -> float:
        if i >= self.length:
            return 0.0
        return self.initial * math.pow(1 + (i if self.nd4j else -i) / self.length, self.power)


@dataclass(frozen=True)
class CycleSchedule(Schedule):
    """Each cycle rises from `initial` to `maximum`, falls back, then anneals further.

    `initial` defaults to a tenth of `maximum`, and `annealing_length` to a tenth of `length`.
    """

    maximum: float
    length: int
    initial: float | None = None
    annealing_length: int | None = None
    annealing_decay: float = 0.1

    def validate(self) -> None:
        self._require_counts("length")
        if self.initial is not None:
            self._require_numbers("initial")
        if self.annealing_length is not None:
            self._require_counts("annealing_length", least=0)
            if self.annealing_length > self.length:
                self._refuse("annealing_length", f"Use at most the length, {self.length}.")

    def at(self, i: int) -> float:
        initial = self.maximum / 10 if self.initial is None else self.initial
        tail = (self.length + 5) // 10 if self.annealing_length is None else self.annealing_length
        place, half = i % self.length, (self.length - tail) // 2
        if place < 2 * half:
            return self.maximum - (self.maximum - initial) * abs(place - half) / half
        return initial * self.annealing_decay ** (tail - (self.length - place))


@dataclass(frozen=True)
class CosineSchedule(Schedule):
    """Half a cosine wave from `initial` down to `final`, which it reaches at `length` and keeps."""

    initial: float
    length: int
    final: float = 0.0

    def validate(self) -> None:
        self._require_counts("length")

    def at(self, i: int) -> float:
        share = (1 + math.cos(math.pi * min(i / self.length, 1))) / 2
        return self.final + (self.initial - self.final) * share


@dataclass(frozen=True)
class RampSchedule(Schedule):
    """A linear warm-up: a number or another schedule, times min(1, (i + 1) / length)."""

    base: Scheduled
    length: int

    def validate(self) -> None:
        self._require_counts("length")
        if not callable(self.base):
            self._require_numbers("base")

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return value_at(self.base, iteration, epoch) * super().__call__(iteration, epoch)

    def at(self, i: int) -> float:
        return min(1, (i + 1) / self.length)
