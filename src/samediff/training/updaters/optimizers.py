"""Updaters turn gradients into changes of weights. They are written in ops, and so are compiled.

Formulas and defaults are PyTorch's. Where ND4J's formula differs, `nd4j=True` selects it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from samediff.graph.variable import SDVariable
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.transcendental import sqrt
from samediff.training.updaters.schedules import Scheduled, WithSchedules, value_at

# A weight's updater state, under the keys that ND4J's files use.
Moments: TypeAlias = dict[str, SDVariable]
Factors: TypeAlias = tuple[float, ...]


@dataclass(frozen=True)
class Updater(WithSchedules):
    """The base of updaters. `factors` runs in Python on each step, `update` once, on a graph."""

    _plumbing = (*WithSchedules._plumbing, "initial_state", "factors", "update")
    scheduled_fields: ClassVar[tuple[str, ...]] = ("learning_rate",)

    learning_rate: Scheduled = 1e-3
    nd4j: bool = field(default=False, kw_only=True)

    def initial_state(self) -> dict[str, float]:
        """The name of each array that is kept for a weight, and what it is filled with at first."""
        return {}

    def factors(self, rate: float, t: int, iteration: int, epoch: int) -> Factors:
        """The numbers that change between steps, for the `t`-th update of a weight (from 1)."""
        return (rate,)

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        """What to subtract from the weight `w`. It replaces the entries of `state` as it goes."""
        raise NotImplementedError


def _average(state: Moments, key: str, decay: float, value: SDVariable) -> SDVariable:
    state[key] = decay * state[key] + (1 - decay) * value
    return state[key]


@dataclass(frozen=True)
class NoOp(Updater):
    """Subtracts the gradient as it is."""

    learning_rate: float = 1.0

    def validate(self) -> None:
        if self.learning_rate != 1:
            self._refuse("learning_rate", "To scale the gradient, use Sgd.")

    def update(self, w: SDVariable, g: SDVariable, state: Moments, *_: SDVariable) -> SDVariable:
        return g


@dataclass(frozen=True)
class Sgd(Updater):
    """Gradient descent, with heavy-ball momentum if asked."""

    momentum: float = 0.0

    def validate(self) -> None:
        self._require_numbers("momentum", below=1)

    def initial_state(self) -> dict[str, float]:
        return {"V": 0} if self.momentum else {}

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        if self.momentum:
            g = state["V"] = self.momentum * state["V"] + g
        return g * factors[0]


@dataclass(frozen=True)
class Nesterovs(Updater):
    """Nesterov's momentum. ND4J's keeps the learning rate inside the velocity."""

    scheduled_fields = ("learning_rate", "momentum")

    learning_rate: Scheduled = 0.1
    momentum: Scheduled = 0.9

    def initial_state(self) -> dict[str, float]:
        return {"V": 0}

    def factors(self, rate: float, t: int, iteration: int, epoch: int) -> Factors:
        return rate, value_at(self.momentum, iteration, epoch)

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        rate, momentum = factors
        carried = state["V"] * momentum
        if self.nd4j:
            state["V"] = carried - g * rate
            return carried - state["V"] * (1 + momentum)
        state["V"] = carried + g
        return (g + state["V"] * momentum) * rate


@dataclass(frozen=True)
class Adam(Updater):
    """Adam. ND4J's adds `epsilon` to the root of the second moment before correcting its bias."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def validate(self) -> None:
        self._require_numbers("beta1", "beta2", below=1)
        self._require_numbers("epsilon")

    def initial_state(self) -> dict[str, float]:
        return {"M": 0, "V": 0}

    def factors(self, rate: float, t: int, iteration: int, epoch: int) -> Factors:
        root = math.sqrt(1 - self.beta2**t)
        return rate * root / (1 - self.beta1**t), self.epsilon * (1 if self.nd4j else root)

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        step, epsilon = factors[:2]
        mean = _average(state, "M", self.beta1, g)
        return mean * step / (sqrt(self._second_moment(g, state)) + epsilon)

    def _second_moment(self, g: SDVariable, state: Moments) -> SDVariable:
        return _average(state, "V", self.beta2, g * g)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    scheduled_fields = ("learning_rate", "weight_decay")

    weight_decay: Scheduled = 0.01

    def factors(self, rate: float, t: int, iteration: int, epoch: int) -> Factors:
        decay = rate * value_at(self.weight_decay, iteration, epoch)
        return *super().factors(rate, t, iteration, epoch), decay

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        return super().update(w, g, state, *factors) + w * factors[2]


@dataclass(frozen=True)
class AMSGrad(Adam):
    """Adam that divides by the largest second moment so far."""

    def initial_state(self) -> dict[str, float]:
        return {"M": 0, "V": 0, "V_HAT": 0}

    def _second_moment(self, g: SDVariable, state: Moments) -> SDVariable:
        state["V_HAT"] = maximum(state["V_HAT"], super()._second_moment(g, state))
        return state["V_HAT"]


@dataclass(frozen=True)
class AdaMax(Adam):
    """Adam under the infinity norm. ND4J's has a fixed 1e-32 in place of `epsilon`."""

    learning_rate: Scheduled = 2e-3

    def factors(self, rate: float, t: int, iteration: int, epoch: int) -> Factors:
        return (rate / (1 - self.beta1**t),)

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        decayed = self.beta2 * state["V"]
        if self.nd4j:
            state["V"] = maximum(decayed, abs(g)) + 1e-32
        else:
            state["V"] = maximum(decayed, abs(g) + self.epsilon)
        return _average(state, "M", self.beta1, g) * factors[0] / state["V"]


@dataclass(frozen=True)
class Nadam(Adam):
    """Adam with Nesterov's momentum. ND4J's neither schedules that nor corrects the variance."""

    learning_rate: Scheduled = 2e-3
    momentum_decay: float = 4e-3

    def validate(self) -> None:
        super().validate()
        self._require_numbers("momentum_decay")

    def factors(self, rate: float, t: int, iteration: int, epoch: int) -> Factors:
        if self.nd4j:
            step = rate / (1 - self.beta1**t)
            return step * self.beta1, step * (1 - self.beta1), self.epsilon
        product = 1.0
        for i in range(1, t + 1):
            product *= self._momentum(i)
            if 1 - product == 1:
                break
        root, following = math.sqrt(1 - self.beta2**t), self._momentum(t + 1)
        return (
            rate * root * following / (1 - product * following),
            rate * root * (1 - self._momentum(t)) / (1 - product),
            self.epsilon * root,
        )

    def _momentum(self, t: int) -> float:
        return self.beta1 * (1 - math.pow(0.96, t * self.momentum_decay) / 2)

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        ahead = _average(state, "M", self.beta1, g) * factors[0] + g * factors[1]
        return ahead / (sqrt(self._second_moment(g, state)) + factors[2])


@dataclass(frozen=True)
class AdaGrad(Updater):
    """Divides by the root of the sum of squared gradients, which ND4J starts at 1e-6."""

    learning_rate: Scheduled = 1e-2
    epsilon: float = 1e-10

    def validate(self) -> None:
        self._require_numbers("epsilon")

    def initial_state(self) -> dict[str, float]:
        return {"grad": 1e-6 if self.nd4j else 0}

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        state["grad"] += g * g
        return g * factors[0] / (sqrt(state["grad"]) + self.epsilon)


@dataclass(frozen=True)
class AdaDelta(Updater):
    """Scales the gradient by the ratio of recent updates to recent gradients."""

    learning_rate: Scheduled = 1.0
    rho: float = 0.9
    epsilon: float = 1e-6

    def validate(self) -> None:
        self._require_numbers("rho", below=1)
        self._require_numbers("epsilon")

    def initial_state(self) -> dict[str, float]:
        return {"msg": 0, "msdx": 0}

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        squares = _average(state, "msg", self.rho, g * g)
        change = g * sqrt(state["msdx"] + self.epsilon) / sqrt(squares + self.epsilon)
        _average(state, "msdx", self.rho, change * change)
        return change * factors[0]


@dataclass(frozen=True)
class RmsProp(Updater):
    """Divides by the root of a running mean of squared gradients, which ND4J starts at epsilon."""

    learning_rate: Scheduled = 1e-2
    decay: float = 0.99
    epsilon: float = 1e-8

    def validate(self) -> None:
        self._require_numbers("decay", below=1)
        self._require_numbers("epsilon")

    def initial_state(self) -> dict[str, float]:
        return {"G": self.epsilon if self.nd4j else 0}

    def update(
        self, w: SDVariable, g: SDVariable, state: Moments, *factors: SDVariable
    ) -> SDVariable:
        squares = _average(state, "G", self.decay, g * g)
        return g * factors[0] / (sqrt(squares) + self.epsilon)
